//! The maths library, written once in the IR for both `F32` and `F64`.
//!
//! It asks a target only for addition and multiplication that are correctly rounded, and for a
//! rough quotient and square root. It is right whether or not `mul_add` rounds its product, and no
//! normal result depends on a subnormal step. Only the remainder has a loop, and nothing else has a
//! branch, so a C compiler can vectorise a loop over items.

mod constants;
mod division;
mod exponential;
mod logarithm;
mod pair;
mod trigonometry;

use ebbtide_runtime_core::DType;

use crate::format::{Float, power_of_two};
use crate::value::Value;

/// The constants for one width of float. A pair is the sum of its two numbers, and a polynomial's
/// coefficients start with the constant one.
struct Constants {
    /// The first number is short enough that its product with any exponent is exact.
    ln_2: [f64; 2],
    half_pi: [f64; 2],
    two_thirds: [f64; 2],
    /// `exp(r) = 1 + r + r² p(r)`, for `|r| ≤ ln(2) / 2`.
    exp: &'static [f64],
    /// `2 atanh(s) = 2 s + s³ p(s²)`, for `|s| ≤ 0.172`.
    log: &'static [f64],
    /// `2 atanh(s) = 2 s + ⅔ s³ + s⁵ p(s²)`, with the extra digits that a power needs.
    long_log: &'static [f64],
    /// `sin(r) = r + r³ p(r²)`, for `|r| ≤ π/4`.
    sin: &'static [f64],
    /// `cos(r) = 1 + r² p(r²)`, likewise.
    cos: &'static [f64],
    /// `atan(t) = t + t³ p(t²)`, for `|t| ≤ 1`.
    atan: &'static [f64],
    /// `erf(x) = x + x p(x²)`, for `|x| ≤ 1`.
    erf: &'static [f64],
    /// `ln(1 - erf(x)) = p(x - 1)`, from 1 to where `erf` rounds to 1.
    log_erfc: &'static [f64],
}

impl Value<'_> {
    fn constants(self) -> &'static Constants {
        self.by_width(&constants::SINGLE, &constants::DOUBLE)
    }

    /// Evaluates a polynomial at this value, by Horner's rule.
    fn polynomial(self, coefficients: &[f64]) -> Self {
        let terms = coefficients.iter().rev().map(|&it| self.like(it));
        terms.reduce(|sum, term| sum.mul_add(self, term)).unwrap_or(self)
    }

    /// The field of this float's exponent, as a `U32`.
    fn biased_exponent(self, float: Float) -> Self {
        (self.abs().to_bits() >> float.mantissa_bits).convert(DType::U32)
    }

    /// The float of this one's dtype whose exponent's field is the low bits of `biased`.
    fn power_of_two(self, biased: Self, float: Float) -> Self {
        (biased.convert(self.to_bits().dtype) << float.mantissa_bits).bitcast(self.dtype)
    }

    // The three methods below go by a float's bits. A driver that flushes subnormal numbers may
    // take one for zero in one operation and not in the next, which mixes up a formula's cases.

    fn is_zero(self) -> Self {
        self.abs().to_bits().eq(0)
    }

    fn is_positive_and_finite(self, float: Float) -> Self {
        (self.to_bits() - 1).lt(float.max_finite())
    }

    /// Whether this positive number is subnormal, and if so its product with 2 to the power
    /// `shift`. Otherwise the second result is the number itself.
    fn raise_subnormal(self, shift: i32, float: Float) -> (Self, Self) {
        let is_subnormal = self.to_bits().le(float.mantissa_mask());
        let fraction = self.map_bits(|it| it | self.like(1).to_bits()) - 1;
        (is_subnormal, is_subnormal.select(fraction * power_of_two(shift + 1 - float.bias), self))
    }
}
