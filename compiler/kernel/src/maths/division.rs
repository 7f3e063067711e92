//! Division, the remainder, and roots.
//!
//! C and CUDA divide and take square roots as IEEE 754 says. Vulkan allows an error of a few ulp,
//! so there the driver's result is corrected by its exact residual.

use ebbtide_runtime_core::DType;

use super::constants::CBRT;
use super::pair::Pair;
use crate::format::{Float, power_of_two};
use crate::ir::{Binary, Unary};
use crate::kernel::Target;
use crate::value::Value;

/// Above this magnitude, no part of an exact product is subnormal.
fn least_exact_product(float: Float) -> f64 {
    power_of_two(1 - float.bias + 2 * (float.mantissa_bits as i32 + 1))
}

impl Value<'_> {
    /// The square root of a float.
    pub fn sqrt(self) -> Self {
        self.float_unary("sqrt", |x, float| {
            if x.builder.target() != Target::SpirV {
                return x.unary(Unary::Sqrt, x.dtype);
            }
            let shift = 2 * (float.mantissa_bits as i32 + 1);
            let is_small = x.lt(least_exact_product(float));
            let (is_subnormal, raised) = x.raise_subnormal(2 * shift, float);
            let scaled = (is_small & !is_subnormal).select(x * power_of_two(2 * shift), raised);
            let rough = scaled.unary(Unary::Sqrt, x.dtype);
            let residual = Pair::product(rough, rough, float).subtracted_from(scaled);
            let root = rough + residual.rough_div(rough + rough);
            // The square of the greatest root may overflow.
            let root = root.is_finite().select(root, rough);
            let root = is_small.select(root * power_of_two(-shift), root);
            let special = (x.is_zero() | x.eq(f64::INFINITY)).select(x, f64::NAN);
            x.is_positive_and_finite(float).select(root, special)
        })
    }

    /// One over the square root of a float.
    pub fn rsqrt(self) -> Self {
        self.float_unary("rsqrt", |x, _| x.like(1) / x.sqrt())
    }

    /// The cube root of a float.
    pub fn cbrt(self) -> Self {
        self.float_unary("cbrt", |x, float| {
            let (is_small, scaled) = x.abs().raise_subnormal(54, float);
            // A third of this is the root's biased exponent, and the rest stays in `reduced`.
            let tripled = scaled.biased_exponent(float) + 2 * float.bias;
            let one = x.power_of_two(tripled % 3 + float.bias, float);
            let reduced = scaled.map_bits(|it| (it & float.mantissa_mask()) | one.to_bits());

            // Each of Newton's steps doubles the number of right digits.
            let mut root = reduced.polynomial(CBRT);
            for _ in 0..x.by_width(1, 2) {
                root = (reduced.rough_div(root * root) - root).mul_add(1.0 / 3.0, root);
            }
            let square = Pair::product(root, root, float);
            let cube = Pair::product(square.high, root, float).plus_small(square.low * root);
            root = root + cube.subtracted_from(reduced).rough_div(square.high * 3);

            root = root * x.power_of_two(tripled / 3, float);
            root = is_small.select(root * power_of_two(-18), root);
            x.abs().is_positive_and_finite(float).select(root.copysign(x), x)
        })
    }

    /// The target's own division.
    pub(super) fn rough_div(self, divisor: Self) -> Self {
        self.binary(Binary::Div, divisor)
    }

    pub(crate) fn float_div(self, divisor: Self, float: Float) -> Self {
        if self.builder.target() != Target::SpirV {
            return self.rough_div(divisor);
        }
        // A driver may multiply by the divisor's reciprocal, which must not underflow.
        let scale = divisor.abs().gt(power_of_two(float.bias - 1)).select(self.like(0.25), 1);
        let a = self * scale;
        let b = divisor * scale;
        let rough = a.rough_div(b);
        let corrected = rough + Pair::product(rough, b, float).subtracted_from(a).rough_div(b);
        let is_large = |it: Self| it.abs().gt(least_exact_product(float));
        let is_usable = is_large(a) & is_large(b) & is_large(rough) & corrected.is_finite();
        is_usable.select(corrected, rough)
    }

    /// The exact remainder, by long division of the mantissas.
    pub(crate) fn float_rem(self, divisor: Self, float: Float) -> Self {
        let builder = self.builder;
        let exponent = |x: Self| x.biased_exponent(float).carried_as(DType::I32).max(1);
        let mantissa = |x: Self| {
            let stored = x.to_bits() & float.mantissa_mask();
            x.biased_exponent(float).eq(0).select(stored, stored | (float.mantissa_mask() + 1))
        };
        let modulus = mantissa(divisor);
        let rest = builder.variable(mantissa(self) % modulus);
        let steps = builder.variable(exponent(self) - exponent(divisor));
        builder.repeat_while(
            || steps.get().gt(0),
            || {
                // An integer of the float's width has this much room above a mantissa.
                let shift = steps.get().min(float.exponent_bits);
                rest.set((rest.get() << shift.convert(modulus.dtype)) % modulus);
                steps.set(steps.get() - shift);
            },
        );
        let unit = self.power_of_two(exponent(divisor), float);
        let remainder = (rest.get().convert(self.dtype) * float.epsilon() * unit).copysign(self);
        let is_whole = self.abs().to_bits().lt(divisor.abs().to_bits());
        let is_defined = self.is_finite() & divisor.abs().gt(0);
        is_defined.select(is_whole.select(self, remainder), f64::NAN)
    }
}
