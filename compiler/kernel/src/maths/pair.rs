//! Numbers with twice the digits of a float, as unrounded sums of two.

use crate::format::Float;
use crate::kernel::Target;
use crate::value::Value;

/// The number `high + low`, where `low` is much the smaller.
#[derive(Clone, Copy)]
pub(super) struct Pair<'b> {
    pub(super) high: Value<'b>,
    pub(super) low: Value<'b>,
}

impl<'b> Pair<'b> {
    /// The exact sum. `large` must be zero, or at least as large as `small` in magnitude.
    pub(super) fn sum(large: Value<'b>, small: Value<'b>) -> Self {
        let high = large + small;
        Self { high, low: small - (high - large) }
    }

    /// The product, which is exact or very nearly so, unless a part of it underflows.
    pub(super) fn product(a: Value<'b>, b: Value<'b>, float: Float) -> Self {
        let high = a * b;
        if a.builder.target() != Target::SpirV {
            return Self { high, low: a.mul_add(b, -high) };
        }
        // The driver may round any product, so this multiplies halves whose products need none.
        let upper =
            |x: Value<'b>| x.map_bits(|it| it & (u64::MAX << (float.mantissa_bits / 2 + 1)));
        let a_high = upper(a);
        let b_high = upper(b);
        let a_low = a - a_high;
        let b_low = b - b_high;
        Self { high, low: a_high * b_high - high + a_high * b_low + a_low * b_high + a_low * b_low }
    }

    /// The constant `parts`, in the dtype of `like`.
    pub(super) fn constant(like: Value<'b>, parts: [f64; 2]) -> Self {
        Self { high: like.like(parts[0]), low: like.like(parts[1]) }
    }

    pub(super) fn times(self, other: Self, float: Float) -> Self {
        let Self { high, low } = Self::product(self.high, other.high, float);
        Self { high, low: self.high.mul_add(other.low, self.low.mul_add(other.high, low)) }
    }

    /// Adds a number that is about as small as `low`.
    pub(super) fn plus_small(self, small: Value<'b>) -> Self {
        Self { high: self.high, low: self.low + small }
    }

    /// The same number, with a `high` that is the nearest float to it.
    pub(super) fn normalized(self) -> Self {
        Self::sum(self.high, self.low)
    }

    /// `minuend` less this number, where the two are close.
    pub(super) fn subtracted_from(self, minuend: Value<'b>) -> Value<'b> {
        minuend - self.high - self.low
    }
}
