//! Logarithms and powers.
//!
//! A number is split as `2ᵏ (1 + f)`, with `1 + f` between `1/√2` and `√2`. Then
//! `ln(1 + f) = 2 atanh(s)`, where `s = f / (2 + f)`.

use std::f64::consts::FRAC_1_SQRT_2;

use ebbtide_runtime_core::DType;

use super::pair::Pair;
use crate::format::{Float, power_of_two};
use crate::value::Value;

impl<'b> Value<'b> {
    /// The natural logarithm of a float.
    pub fn log(self) -> Self {
        self.float_unary("log", |x, float| x.log_plus(None, float))
    }

    /// `log(1 + x)`, which stays accurate near zero.
    pub fn log1p(self) -> Self {
        self.float_unary("log1p", |x, float| {
            let sum = x + 1;
            // What the sum has lost changes its logarithm by this much.
            let lost = sum.lt(1.0 / float.epsilon()).select((x - (sum - 1)) / sum, 0);
            x.abs().lt(float.epsilon() / 4.0).select(x, sum.log_plus(Some(lost), float))
        })
    }

    /// Returns `k` and `f` of a positive finite number.
    fn split_for_log(self, float: Float) -> (Self, Self) {
        let (is_small, normal) = self.raise_subnormal(54, float);
        let least = self.like(FRAC_1_SQRT_2).to_bits();
        // The sum carries into the exponent if the mantissa is at least √2.
        let bits = normal.to_bits() + (self.like(1).to_bits() - least);
        let exponent = (bits >> float.mantissa_bits).convert(DType::I32).convert(self.dtype);
        let k = exponent - is_small.select(self.like(float.bias + 54), float.bias);
        (k, ((bits & float.mantissa_mask()) + least).bitcast(self.dtype) - 1)
    }

    /// The logarithm, with a small `extra` added before it is rounded.
    fn log_plus(self, extra: Option<Self>, float: Float) -> Self {
        let constants = self.constants();
        let (k, f) = self.split_for_log(float);
        let s = f.rough_div(f + 2);
        let square = s * s;
        let low = k * constants.ln_2[1];
        let low = extra.map_or(low, |extra| low + extra);
        // Since `2 s = f - s f`, the largest term is the exact `f`.
        let rest = s.mul_add(square * square.polynomial(constants.log) - f, low);
        let result = k.mul_add(constants.ln_2[0], f + rest);

        let special = self.eq(f64::INFINITY).select(self, f64::NAN);
        let special = self.is_zero().select(self.like(f64::NEG_INFINITY), special);
        self.is_positive_and_finite(float).select(result, special)
    }

    /// The logarithm of a positive finite number, with about a dozen more bits than a float has.
    fn long_log(self, float: Float) -> Pair<'b> {
        let constants = self.constants();
        let (k, f) = self.split_for_log(float);
        let divisor = Pair::sum(self.like(2), f);
        let rough = f.rough_div(divisor.high);
        let product = Pair::product(rough, divisor.high, float).plus_small(rough * divisor.low);
        let s = Pair::sum(rough, product.subtracted_from(f).rough_div(divisor.high));

        let square = s.times(s, float);
        let two_thirds = Pair::constant(self, constants.two_thirds);
        let tail = square.high * square.high.polynomial(constants.long_log);
        let factor = Pair::sum(two_thirds.high, tail).plus_small(two_thirds.low);
        let cubic = square.times(s, float).times(factor, float);
        let fraction = Pair::sum(s.high * 2, cubic.high).plus_small(s.low.mul_add(2, cubic.low));
        let total = Pair::sum(k * constants.ln_2[0], fraction.high);
        total.plus_small(k.mul_add(constants.ln_2[1], fraction.low)).normalized()
    }

    pub(crate) fn float_pow(self, exponent: Self, float: Float) -> Self {
        let base = self.abs();
        // Past this limit every power but that of 1 is zero or infinite. It is an even integer.
        let limit = power_of_two(float.mantissa_bits as i32 + 12);
        let y = exponent.clamp(-limit, limit);
        let log = base.long_log(float);
        let power = Pair::product(log.high, y, float).plus_small(log.low * y).exp(float);

        let extreme =
            (base.is_zero() ^ y.is_sign_negative(float)).select(self.like(0), f64::INFINITY);
        let is_ordinary = base.is_positive_and_finite(float);
        let magnitude = is_ordinary.select(power, extreme);
        let is_integer = y.floor().eq(y);
        let is_odd = is_integer & (y * 0.5).floor().ne(y * 0.5);
        let result = is_odd.select(magnitude.copysign(self), magnitude);
        let is_complex = self.is_sign_negative(float) & is_ordinary & !is_integer;
        let result = (is_complex | self.is_nan() | y.is_nan()).select(self.like(f64::NAN), result);
        (self.eq(1) | y.eq(0)).select(self.like(1), result)
    }
}
