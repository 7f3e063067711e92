//! The functions of complex numbers, in terms of real ones. Their branch cuts are those of C.

use ebbtide_kernel::Value;

use crate::number::Number;

/// Divides by Smith's method, which scales by the divisor's greater part so that nothing overflows.
pub(crate) fn divide<'b>(top: Number<'b>, bottom: Number<'b>) -> Number<'b> {
    let is_flat = bottom.re.abs().ge(bottom.imaginary().abs());
    // Turning both numbers by a right angle keeps their quotient, and swaps the divisor's parts.
    let top = top.when(is_flat, times_i(top));
    let bottom = bottom.when(is_flat, times_i(bottom));
    let ratio = bottom.imaginary() / bottom.re;
    let scale = bottom.re + bottom.imaginary() * ratio;
    let re = (top.re + top.imaginary() * ratio) / scale;
    let im = (top.imaginary() - top.re * ratio) / scale;
    // The ratio is NaN if both parts are zero or infinite, and then the real part alone will do.
    let is_extreme = bottom.is_zero() | bottom.imaginary().abs().eq(f64::INFINITY);
    top.map(|part| part / bottom.re).when(is_extreme, Number::complex(re, im))
}

fn times_i(z: Number<'_>) -> Number<'_> {
    Number::complex(-z.imaginary(), z.re)
}

/// `exp(x) * factor`, which may be finite even if `exp(x)` is not, and is zero if `factor` is.
fn exp_times<'b>(x: Value<'b>, factor: Value<'b>) -> Value<'b> {
    let whole = x.exp();
    let half = (x * 0.5).exp();
    let product = whole.is_finite().select(whole * factor, half * factor * half);
    factor.eq(0).select(factor, product)
}

pub(crate) fn exp(z: Number<'_>) -> Number<'_> {
    let angle = z.imaginary();
    Number::complex(exp_times(z.re, angle.cos()), exp_times(z.re, angle.sin()))
}

pub(crate) fn expm1(z: Number<'_>) -> Number<'_> {
    let angle = z.imaginary();
    let half_sine = (angle * 0.5).sin();
    let re = z.re.expm1() * angle.cos() - half_sine * half_sine * 2;
    Number::complex(re, exp_times(z.re, angle.sin()))
}

pub(crate) fn log(z: Number<'_>) -> Number<'_> {
    let greater = z.re.abs().max(z.imaginary().abs());
    let lesser = z.re.abs().min(z.imaginary().abs());
    // Near the unit circle, the logarithm of the absolute value would lose its digits.
    let near_one = ((greater - 1) * (greater + 1) + lesser * lesser).log1p() * 0.5;
    let re = (greater.gt(0.5) & greater.lt(2)).select(near_one, z.abs().log());
    Number::complex(re, z.imaginary().atan2(z.re))
}

pub(crate) fn log1p(z: Number<'_>) -> Number<'_> {
    let im = z.imaginary();
    let plain = log(Number::complex(z.re + 1, im));
    let near_zero = (z.re * (z.re + 2) + im * im).log1p() * 0.5;
    Number { re: z.re.abs().max(im.abs()).lt(0.5).select(near_zero, plain.re), ..plain }
}

pub(crate) fn sqrt(z: Number<'_>) -> Number<'_> {
    let im = z.imaginary();
    let greater = (z.re.abs() * 0.5 + z.map(|part| part * 0.5).abs()).sqrt();
    let lesser = im.abs() / (greater * 2);
    let lesser = (greater.eq(0) | im.abs().eq(f64::INFINITY)).select(greater, lesser);
    let is_left = z.re.lt(0);
    Number::complex(is_left.select(lesser, greater), is_left.select(greater, lesser).copysign(im))
}

/// The hyperbolic sine and cosine of a real number.
fn sinh_and_cosh(x: Value<'_>) -> (Value<'_>, Value<'_>) {
    let rising = x.expm1() * 0.5;
    let falling = (-x).expm1() * 0.5;
    (rising - falling, rising + falling + 1)
}

/// A product that is zero if `factor` is, even if `size` has overflowed.
fn scaled<'b>(factor: Value<'b>, size: Value<'b>) -> Value<'b> {
    factor.eq(0).select(factor * size.sign(), factor * size)
}

pub(crate) fn sin(z: Number<'_>) -> Number<'_> {
    let (sinh, cosh) = sinh_and_cosh(z.imaginary());
    Number::complex(scaled(z.re.sin(), cosh), z.re.cos() * sinh)
}

pub(crate) fn cos(z: Number<'_>) -> Number<'_> {
    let (sinh, cosh) = sinh_and_cosh(z.imaginary());
    Number::complex(z.re.cos() * cosh, -scaled(z.re.sin(), sinh))
}

/// Kahan's formula, which has no cancellation near the poles.
pub(crate) fn tanh(z: Number<'_>) -> Number<'_> {
    let tangent = z.imaginary().tan();
    let secant_squared = tangent * tangent + 1;
    let (sinh, cosh) = sinh_and_cosh(z.re);
    let scale = secant_squared * sinh * sinh + 1;
    let near = Number::complex(secant_squared * cosh * sinh / scale, tangent / scale);
    let far = Number::complex(z.re.sign(), tangent / secant_squared * 4 * (z.re.abs() * -2).exp());
    far.when(z.re.abs().gt(20), near)
}

pub(crate) fn tan(z: Number<'_>) -> Number<'_> {
    -times_i(tanh(times_i(z)))
}

pub(crate) fn pow<'b>(base: Number<'b>, exponent: Number<'b>) -> Number<'b> {
    let one = base.like(1);
    let power = exp(exponent * log(base)).or_zero(!(base.is_zero() & exponent.re.gt(0)));
    one.when(exponent.is_zero() | base.equals(one), power)
}

pub(crate) fn atan2<'b>(y: Number<'b>, x: Number<'b>) -> Number<'b> {
    -times_i(log((x + times_i(y)) / sqrt(x * x + y * y)))
}

pub(crate) fn sign(z: Number<'_>) -> Number<'_> {
    z.when(z.is_zero(), z / z.abs().into())
}

/// Whether `a` comes before `b`, by their real parts and then by their imaginary ones.
pub(crate) fn is_less<'b>(a: Number<'b>, b: Number<'b>) -> Value<'b> {
    a.re.lt(b.re) | (a.re.eq(b.re) & a.imaginary().lt(b.imaginary()))
}
