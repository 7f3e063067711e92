//! The exact operations on floats. A narrow float is computed as an `F32`, and then rounded.

use ebbtide_runtime_core::{DType, error};

use crate::format::{Float, Specials};
use crate::integer::integer_dtype;
use crate::ir::{Type, Unary};
use crate::kernel::Target;
use crate::value::{Operand, Value};

impl<'b> Value<'b> {
    /// Whether a float is NaN.
    pub fn is_nan(self) -> Self {
        self.expect_float("is_nan");
        self.ne(self)
    }

    /// Whether a float is neither infinite nor NaN.
    pub fn is_finite(self) -> Self {
        self.expect_float("is_finite");
        self.widened().abs().lt(f64::INFINITY)
    }

    /// A float with this one's magnitude and the sign of `other`.
    pub fn copysign(self, other: impl Operand<'b>) -> Self {
        self.float_binary("copysign", self.like(other), |a, b, float| {
            a.abs().map_bits(|it| it | (b.to_bits() & float.sign_bit()))
        })
    }

    /// A signed integer that sorts as floats do in IEEE 754's total order: -NaN, -∞, …, -0, 0, …,
    /// ∞, NaN.
    pub fn total_order_key(self) -> Self {
        let Some(float) = self.expect_float("total_order_key") else { return self };
        let float_value = if float.specials == Specials::Ieee { self } else { self.widened() };
        let bits = float_value.kind().bits();
        let signed = float_value.bitcast(integer_dtype(bits, true));
        signed ^ (signed >> (bits - 1)).shift_right_logical(1)
    }

    /// Rounds a float down to an integer.
    pub fn floor(self) -> Self {
        self.rounded("floor", Unary::Floor)
    }

    /// Rounds a float up to an integer.
    pub fn ceil(self) -> Self {
        self.rounded("ceil", Unary::Ceil)
    }

    /// Rounds a float towards zero to an integer.
    pub fn trunc(self) -> Self {
        // Lavapipe's own instruction for this leaves some `float64`s as they are.
        self.float_unary("trunc", |x, _| x.abs().floor().copysign(x))
    }

    /// Rounds a float to the nearest integer, with ties to even.
    pub fn round_ties_even(self) -> Self {
        if self.dtype != DType::F64 || self.builder.target() != Target::SpirV {
            return self.rounded("round_ties_even", Unary::RoundEven);
        }
        // Lavapipe's own instruction takes a `float64` that is just past a tie for the tie.
        let whole = self.abs().floor();
        let fraction = self.abs() - whole;
        let is_odd = (whole * 0.5).floor().ne(whole * 0.5);
        let rounds_up = fraction.gt(0.5) | (fraction.eq(0.5) & is_odd);
        rounds_up.select(whole + 1, whole).copysign(self)
    }

    /// Rounds a float to the nearest integer, with ties away from zero.
    pub fn round(self) -> Self {
        self.float_unary("round", |x, _| {
            let whole = x.abs().floor();
            (x.abs() - whole).ge(0.5).select(whole + 1, whole).copysign(x)
        })
    }

    fn rounded(self, name: &str, op: Unary) -> Self {
        self.float_unary(name, |x, _| match x.builder.target() {
            // A driver may lose the sign of a zero.
            Target::SpirV => x.unary(op, x.dtype).copysign(x),
            _ => x.unary(op, x.dtype),
        })
    }

    /// Rounds a float as if it had only this many bits, with ties to even. With fewer bits of
    /// exponent than its own, it overflows to infinity and has no subnormal numbers.
    pub fn reduce_precision(self, exponent_bits: u32, mantissa_bits: u32) -> Self {
        let Some(float) = self.expect_float("reduce_precision") else { return self };
        if exponent_bits == 0 {
            self.builder.fail(error!(InvalidArgument, "reduce_precision needs an exponent"));
            return self;
        }
        if float.specials != Specials::Ieee {
            let reduced = self.widened().reduce_precision(exponent_bits, mantissa_bits);
            return reduced.convert(self.dtype);
        }
        let bits = self.to_bits();
        let mut magnitude = bits & float.magnitude_mask();
        let infinity = bits.like(float.max_finite() + 1);
        let is_nan = magnitude.gt(infinity);
        if mantissa_bits < float.mantissa_bits {
            let shift = float.mantissa_bits - mantissa_bits;
            let below_half = (1u64 << (shift - 1)) - 1;
            magnitude = (magnitude + below_half + ((magnitude >> shift) & 1)) & (u64::MAX << shift);
        }
        if exponent_bits < float.exponent_bits {
            let bias = (1 << (exponent_bits - 1)) - 1;
            let exponent = magnitude >> float.mantissa_bits;
            magnitude = exponent.gt(float.bias + bias).select(infinity, magnitude);
            magnitude = exponent.gt(float.bias - bias).select(magnitude, 0);
        }
        is_nan.select(bits, magnitude | (bits & float.sign_bit())).bitcast(self.dtype)
    }

    /// Applies `function` to an `F32` or an `F64`, which comes with its layout.
    pub(crate) fn float_unary(
        self,
        name: &str,
        function: impl FnOnce(Self, Float) -> Self,
    ) -> Self {
        let wide = self.widened();
        wide.expect_float(name).map_or(self, |float| function(wide, float).convert(self.dtype))
    }

    pub(crate) fn float_binary(
        self,
        name: &str,
        other: Self,
        function: impl FnOnce(Self, Self, Float) -> Self,
    ) -> Self {
        self.float_unary(name, |wide, float| function(wide, other.widened(), float))
    }

    /// Whether the sign bit is set.
    pub(crate) fn is_sign_negative(self, float: Float) -> Self {
        (self.to_bits() & float.sign_bit()).ne(0)
    }

    /// The value of a constant `F32` or `F64`.
    pub(crate) fn known_float(self) -> Option<f64> {
        self.known_bits().map(|bits| Type::of(self.dtype).float(bits))
    }

    pub(crate) fn float_min(self, other: Self, float: Float) -> Self {
        // Equal numbers differ at most in the sign of a zero, which a constant may settle.
        if other.known_float().is_some_and(|it| !it.is_nan() && it.to_bits() != 0) {
            return self.ge(other).select(other, self);
        }
        let wins_tie = self.eq(other) & self.is_sign_negative(float);
        (self.lt(other) | wins_tie | self.is_nan()).select(self, other)
    }

    pub(crate) fn float_max(self, other: Self, float: Float) -> Self {
        if other.known_float().is_some_and(|it| !it.is_nan() && (-it).to_bits() != 0) {
            return self.le(other).select(other, self);
        }
        let wins_tie = self.eq(other) & other.is_sign_negative(float);
        (self.gt(other) | wins_tie | self.is_nan()).select(self, other)
    }

    /// Picks the one of two things that is meant for this `F32` or `F64`.
    pub(crate) fn by_width<T>(self, single: T, double: T) -> T {
        if self.dtype == DType::F32 { single } else { double }
    }
}
