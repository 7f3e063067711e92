//! Sine, cosine, tangent and arctangent.
//!
//! An angle of any size is reduced by Payne and Hanek's method: its mantissa is multiplied, as an
//! integer, by just those bits of 2/π that decide the product modulo 4. That takes only 32-bit
//! integers, and no branch.

use std::f64::consts::FRAC_PI_4;

use ebbtide_runtime_core::DType;

use super::constants::TWO_OVER_PI;
use super::pair::Pair;
use crate::format::{Float, power_of_two};
use crate::value::{Operand, Value};

/// The magnitude of an angle, as a whole number of quarter turns and a rest of at most π/4.
struct Angle<'b> {
    /// The number of quarter turns modulo 4, as a `U32`.
    quarters: Value<'b>,
    /// The sine and the cosine of the rest. They are NaN if the angle is not finite.
    sin: Value<'b>,
    cos: Value<'b>,
}

impl<'b> Angle<'b> {
    fn of(x: Value<'b>, float: Float) -> Self {
        let constants = x.constants();
        let x = x.abs();
        let (quarters, fraction) = quarter_turns(x, float);
        let rest = fraction.times(Pair::constant(x, constants.half_pi), float).normalized();
        let is_small = x.lt(FRAC_PI_4);
        let high = is_small.select(x, x.is_finite().select(rest.high, f64::NAN));
        let low = is_small.select(x.like(0), rest.low);
        let square = high * high;
        Self {
            quarters: is_small.select(quarters.like(0), quarters),
            sin: high + (high * square).mul_add(square.polynomial(constants.sin), low),
            cos: square.mul_add(square.polynomial(constants.cos), -(high * low)) + 1,
        }
    }

    /// The sine of the angle that is `more` quarter turns larger.
    fn sin_after(&self, more: u32) -> Value<'b> {
        let quarters = self.quarters + more;
        let value = (quarters & 1).eq(0).select(self.sin, self.cos);
        (quarters & 2).eq(0).select(value, -value)
    }
}

/// Returns `x / (π/2)` as the nearest integer modulo 4, and the rest. `x` must be at least ½.
fn quarter_turns<'b>(x: Value<'b>, float: Float) -> (Value<'b>, Pair<'b>) {
    // The product is a fixed-point number with two bits before the point. An `F32` can come within
    // 2⁻³⁰ of a multiple of π/2, and an `F64` within 2⁻⁶², so it has to be this long.
    let mantissa = (x.to_bits() & float.mantissa_mask()) | (float.mantissa_mask() + 1);
    let mantissa = match x.dtype {
        DType::F32 => vec![mantissa],
        _ => mantissa.words().to_vec(),
    };
    let mut words = low_product(&mantissa, &bits_of_two_over_pi(x, x.by_width(3, 6), float));
    words.reverse();
    words.truncate(x.by_width(2, 4));

    let rounded = words[0] + (1 << 29);
    words[0] = (rounded & ((1 << 30) - 1)) - (1 << 29);
    // A negative rest is complemented, so that the terms below do not cancel.
    let complement = words[0].shift_right_arithmetic(31);
    let piece_bits: u32 = x.by_width(16, 32);
    let mut sum = Pair::constant(x, [0.0; 2]);
    for (index, word) in (0..).zip(words) {
        for shift in (0..32).step_by(piece_bits as usize).rev() {
            let piece = ((word ^ complement) >> shift) & (u32::MAX >> (32 - piece_bits));
            let term = piece.convert(x.dtype) * power_of_two(shift - 30 - 32 * index);
            sum = Pair::sum(sum.high, term).plus_small(sum.low);
        }
    }
    let sign = complement.eq(0).select(x.like(1), -1);
    (rounded >> 30, Pair { high: sum.high * sign, low: sum.low * sign })
}

/// The `count` words of 2/π that matter for `x`, from the lowest. Higher bits would add multiples
/// of 4 to the product.
fn bits_of_two_over_pi<'b>(x: Value<'b>, count: usize, float: Float) -> Vec<Value<'b>> {
    let exponent = x.biased_exponent(float).max(float.bias - 1);
    // The mantissa's last bit is worth 2ᵉ, so the first bit that matters is the one worth 2¹⁻ᵉ.
    let start = exponent - (float.bias + float.mantissa_bits as i32 - 62);
    let first = start >> 5;
    let shift = start & 31;
    let word = |offset: usize| {
        if x.dtype == DType::F64 {
            return x.builder.table(DType::U32, TWO_OVER_PI).load(first + offset);
        }
        // For an `F32`, `first` is from 1 to 5, and choosing is faster than looking up.
        let choose =
            |other, at: usize| first.eq(at).select(first.like(TWO_OVER_PI[at + offset]), other);
        (2..=5).fold(first.like(TWO_OVER_PI[1 + offset]), choose)
    };
    let joined = |i| (word(i) << shift) | (word(i + 1) >> 1 >> (shift ^ 31));
    (0..count).rev().map(joined).collect()
}

/// The product of two numbers in words of 32 bits, from the lowest, cut to the length of `b`.
fn low_product<'b>(a: &[Value<'b>], b: &[Value<'b>]) -> Vec<Value<'b>> {
    let mut product = vec![b[0].like(0); b.len()];
    for (offset, &factor) in a.iter().enumerate() {
        let mut carry = factor.like(0);
        for (sum, &word) in product[offset..].iter_mut().zip(b) {
            let mut high = factor.mul_high(word);
            let mut low = factor * word;
            for addend in [*sum, carry].into_iter().filter(|it| it.known_bits() != Some(0)) {
                low = low + addend;
                high = high + low.lt(addend).convert(DType::U32);
            }
            *sum = low;
            carry = high;
        }
    }
    product
}

impl<'b> Value<'b> {
    /// The sine of a float, in radians.
    pub fn sin(self) -> Self {
        self.float_unary("sin", |x, float| Angle::of(x, float).sin_after(0).times_sign(x, float))
    }

    /// The cosine of a float, in radians.
    pub fn cos(self) -> Self {
        self.float_unary("cos", |x, float| Angle::of(x, float).sin_after(1))
    }

    /// The tangent of a float, in radians.
    pub fn tan(self) -> Self {
        self.float_unary("tan", |x, float| {
            let Angle { quarters, sin, cos } = Angle::of(x, float);
            let is_even = (quarters & 1).eq(0);
            (is_even.select(sin, -cos) / is_even.select(cos, sin)).times_sign(x, float)
        })
    }

    /// The angle of the point whose y is this float, from -π to π.
    pub fn atan2(self, x: impl Operand<'b>) -> Self {
        self.float_binary("atan2", self.like(x), |y, x, float| {
            let constants = y.constants();
            let is_steep = y.abs().gt(x.abs());
            let short = is_steep.select(x.abs(), y.abs());
            let long = is_steep.select(y.abs(), x.abs());
            // Two zeros count as the slope 0, and two infinities as 1.
            let slope = short.eq(long).select(short.ne(0).convert(y.dtype), short / long);
            let square = slope * slope;
            let angle = (slope * square).mul_add(square.polynomial(constants.atan), slope);

            let [high, low] = constants.half_pi;
            let is_left = x.is_sign_negative(float);
            let quarters = is_steep.select(y.like(1), is_left.select(y.like(2), 0));
            let signed = (is_steep ^ is_left).select(-angle, angle);
            quarters.mul_add(high, quarters.mul_add(low, signed)).copysign(y)
        })
    }

    /// Negates this float if the sign bit of `other` is set.
    fn times_sign(self, other: Self, float: Float) -> Self {
        self.map_bits(|it| it ^ (other.to_bits() & float.sign_bit()))
    }
}
