//! The exponential function, and those that are made from it.

use std::f64::consts::LOG2_E;

use super::pair::Pair;
use crate::format::{Float, power_of_two};
use crate::value::Value;

/// `exp(x)` in the form `2ᵏ (1 + head + tail)`.
struct Exponential<'b> {
    /// An unsigned integer whose low bits are `k`.
    k: Value<'b>,
    head: Value<'b>,
    tail: Value<'b>,
}

impl<'b> Exponential<'b> {
    /// The exponential of `x + extra`. `x` must be [clamped](Value::clamp_for_exp).
    fn of(x: Value<'b>, extra: Option<Value<'b>>, float: Float) -> Self {
        let constants = x.constants();
        // The last digit of this number is worth 1, so adding it rounds to an integer.
        let offset = 1.5 * power_of_two(float.mantissa_bits as i32);
        let shifted = x.mul_add(LOG2_E, offset);
        let k = shifted - offset;
        let head = k.mul_add(-constants.ln_2[0], x);
        let low = k * -constants.ln_2[1];
        let low = extra.map_or(low, |extra| low + extra);
        let r = head + low;
        Self { k: shifted.to_bits(), head, tail: (r * r).mul_add(r.polynomial(constants.exp), low) }
    }

    /// Multiplies by 2ᵏ in two steps, since 2ᵏ itself may be out of range.
    fn scale(&self, x: Value<'b>, float: Float) -> Value<'b> {
        let half = self.k >> 1;
        let first = x.power_of_two(half + float.bias, float);
        x * first * x.power_of_two(self.k - half + float.bias, float)
    }
}

impl<'b> Pair<'b> {
    /// The exponential of this number, with little more error than one rounding.
    pub(super) fn exp(self, float: Float) -> Value<'b> {
        let x = self.high.clamp_for_exp();
        let parts = Exponential::of(x, Some(x.eq(self.high).select(self.low, 0)), float);
        let sum = Pair::sum(x.like(1), parts.head).plus_small(parts.tail);
        parts.scale(sum.high + sum.low, float)
    }
}

impl Value<'_> {
    /// Raises e to the power of a float.
    pub fn exp(self) -> Self {
        self.float_unary("exp", |x, float| {
            let parts = Exponential::of(x.clamp_for_exp(), None, float);
            parts.scale(parts.head + parts.tail + 1, float)
        })
    }

    /// `exp(x) - 1`, which stays accurate near zero.
    pub fn expm1(self) -> Self {
        self.float_unary("expm1", |x, float| {
            // Below -40 the result rounds to -1.
            let Exponential { k, head, tail } =
                Exponential::of(x.max(-40).min(x.by_width(89, 710)), None, float);
            // Half the result is computed, since 2ᵏ may overflow where the result does not.
            let scale = x.power_of_two(k + (float.bias - 1), float);
            let result = scale.mul_add(head + tail, scale - 0.5) * 2;
            x.abs().lt(float.epsilon() / 4.0).select(x, result)
        })
    }

    /// `1 / (1 + exp(-x))`.
    pub fn logistic(self) -> Self {
        self.float_unary("logistic", |x, _| {
            let small = (-x.abs()).exp();
            x.lt(0).select(small, 1) / (small + 1)
        })
    }

    /// The hyperbolic tangent of a float.
    pub fn tanh(self) -> Self {
        self.float_unary("tanh", |x, _| {
            // Above 20 the result rounds to 1.
            let grown = (x.abs().min(20) * 2).expm1();
            (grown / (grown + 2)).copysign(x)
        })
    }

    /// The error function of a float.
    pub fn erf(self) -> Self {
        self.float_unary("erf", |x, _| {
            let constants = x.constants();
            let near = x.mul_add((x * x).polynomial(constants.erf), x);
            let beyond_one = x.abs().min(x.by_width(4, 6)) - 1;
            let far = x.like(1) - beyond_one.polynomial(constants.log_erfc).exp();
            x.abs().lt(1).select(near, far.copysign(x))
        })
    }

    /// Clamps to just past where the exponential becomes zero or infinite.
    fn clamp_for_exp(self) -> Self {
        self.clamp(self.by_width(-104, -746), self.by_width(89, 710))
    }
}
