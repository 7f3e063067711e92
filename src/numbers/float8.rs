//! The 8-bit floats, which convert to and from `f32` as those of the package `ml_dtypes` do.
//!
//! One [`Format`] describes each of them. A *magnitude* is an encoding without its sign bit, and
//! the finite values rise with their magnitudes.

use std::cmp::Ordering;
use std::fmt;

/// Which encodings of a format are not finite numbers.
#[derive(Clone, Copy)]
enum Specials {
    /// The greatest exponent stands for infinity and for NaNs, as in IEEE 754.
    Ieee,
    /// The greatest magnitude is NaN.
    LastIsNan,
    /// The encoding that would be negative zero is NaN.
    NegativeZeroIsNan,
}

#[derive(Clone, Copy)]
struct Format {
    /// The mask of the sign bit, or 0 if there is none.
    sign_bit: u8,
    mantissa_bits: i32,
    bias: i32,
    specials: Specials,
}

/// Returns 2 to the power `exponent`, which must be within the range of a normal `f64`.
fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Format {
    const fn signed(mantissa_bits: i32, bias: i32, specials: Specials) -> Self {
        Self { sign_bit: 0x80, mantissa_bits, bias, specials }
    }

    const fn unsigned(mantissa_bits: i32, bias: i32) -> Self {
        Self { sign_bit: 0, mantissa_bits, bias, specials: Specials::LastIsNan }
    }

    /// Whether the least exponent stands for zero and the subnormal numbers, which need a mantissa.
    fn has_zero(self) -> bool {
        self.mantissa_bits > 0
    }

    /// The magnitude of the greatest finite value.
    fn max_finite(self) -> u8 {
        let last = !self.sign_bit;
        match self.specials {
            Specials::Ieee => last - (1 << self.mantissa_bits),
            Specials::LastIsNan => last - 1,
            Specials::NegativeZeroIsNan => last,
        }
    }

    /// The magnitude of a NaN, or the whole encoding where that is the sign bit alone.
    fn nan(self) -> u8 {
        match self.specials {
            Specials::Ieee => self.max_finite() + 1 + (1 << (self.mantissa_bits - 1)),
            Specials::LastIsNan => !self.sign_bit,
            Specials::NegativeZeroIsNan => self.sign_bit,
        }
    }

    fn decode(self, bits: u8) -> f32 {
        let magnitude = bits & !self.sign_bit;
        let absolute = match self.specials {
            Specials::NegativeZeroIsNan if bits == self.sign_bit => return f32::NAN,
            Specials::Ieee if magnitude == self.max_finite() + 1 => f32::INFINITY,
            _ if magnitude > self.max_finite() => f32::NAN,
            _ => self.value_of(magnitude) as f32,
        };
        if bits & self.sign_bit == 0 { absolute } else { -absolute }
    }

    /// The value of a finite magnitude.
    fn value_of(self, magnitude: u8) -> f64 {
        let leading_one = 1 << self.mantissa_bits;
        let exponent = i32::from(magnitude) / leading_one;
        let mantissa = i32::from(magnitude) % leading_one;
        let is_subnormal = exponent == 0 && self.has_zero();
        let steps = if is_subnormal { mantissa } else { leading_one + mantissa };
        let exponent = exponent + i32::from(is_subnormal) - self.bias;
        f64::from(steps) * power_of_two(exponent - self.mantissa_bits)
    }

    /// The magnitude that is nearest to `absolute`. It may be past that of any finite value.
    fn nearest_magnitude(self, absolute: f64) -> i32 {
        let least_exponent = i32::from(self.has_zero()) - self.bias;
        // The upper limit is past every format's range, and keeps infinity from overflowing.
        let absolute = absolute.min(power_of_two(200));
        let exponent = ((absolute.to_bits() >> 52) as i32 - 1023).max(least_exponent);
        // A mantissa that rounds up to twice the leading one carries into the exponent by itself.
        let steps = (absolute / power_of_two(exponent - self.mantissa_bits)).round_ties_even();
        (((exponent + self.bias - 1) << self.mantissa_bits) + steps as i32).max(0)
    }

    fn encode(self, value: f32) -> u8 {
        let sign = if value.is_sign_negative() { self.sign_bit } else { 0 };
        let lacks_sign = value < 0.0 && self.sign_bit == 0;
        let lacks_zero = value == 0.0 && !self.has_zero();
        if value.is_nan() || lacks_sign || lacks_zero {
            return sign | self.nan();
        }
        let magnitude = self.nearest_magnitude(value.abs().into());
        let overflows = magnitude > self.max_finite().into();
        match self.specials {
            Specials::Ieee if overflows => sign | (self.max_finite() + 1),
            _ if overflows => sign | self.nan(),
            Specials::NegativeZeroIsNan if magnitude == 0 => 0,
            _ => sign | magnitude as u8,
        }
    }
}

/// Defines an 8-bit float, whose name is also that of its [`DType`](crate::DType).
macro_rules! float8 {
    ($(#[$doc:meta])* $name:ident, $format:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The nearest value to `value`, with ties to even. One that is out of range becomes
            /// infinite if the type has infinities, and otherwise NaN.
            pub fn from_f32(value: f32) -> Self {
                Self($format.encode(value))
            }

            /// The same value as an `f32`. The conversion is exact.
            pub fn to_f32(self) -> f32 {
                $format.decode(self.0)
            }

            /// The value with this encoding.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The value's encoding.
            pub const fn to_bits(self) -> u8 {
                self.0
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.to_f32().fmt(f)
            }
        }

        plain!($name, $name);
    };
}

float8! {
    /// An 8-bit float that has 3 bits of exponent and 4 of mantissa. It reaches 15.5, and has
    /// infinities.
    F8E3M4, Format::signed(4, 3, Specials::Ieee)
}

float8! {
    /// An 8-bit float that has 4 bits of exponent and 3 of mantissa. It reaches 240, and has
    /// infinities.
    F8E4M3, Format::signed(3, 7, Specials::Ieee)
}

float8! {
    /// An 8-bit float that has 4 bits of exponent and 3 of mantissa. It reaches 30, and has no
    /// infinity or negative zero.
    F8E4M3B11Fnuz, Format::signed(3, 11, Specials::NegativeZeroIsNan)
}

float8! {
    /// An 8-bit float that has 4 bits of exponent and 3 of mantissa. It reaches 448, and has no
    /// infinity. This is CUDA's `__nv_fp8_e4m3`.
    F8E4M3Fn, Format::signed(3, 7, Specials::LastIsNan)
}

float8! {
    /// An 8-bit float that has 4 bits of exponent and 3 of mantissa. It reaches 240, and has no
    /// infinity or negative zero.
    F8E4M3Fnuz, Format::signed(3, 8, Specials::NegativeZeroIsNan)
}

float8! {
    /// An 8-bit float that has 5 bits of exponent and 2 of mantissa. It reaches 57,344, and has
    /// infinities. This is CUDA's `__nv_fp8_e5m2`.
    F8E5M2, Format::signed(2, 15, Specials::Ieee)
}

float8! {
    /// An 8-bit float that has 5 bits of exponent and 2 of mantissa. It reaches 57,344, and has no
    /// infinity or negative zero.
    F8E5M2Fnuz, Format::signed(2, 16, Specials::NegativeZeroIsNan)
}

float8! {
    /// An 8-bit float that has 5 bits of exponent and 3 of mantissa. It reaches 114,688, and has no
    /// sign or infinity.
    F8E5M3Fnu, Format::unsigned(3, 15)
}

float8! {
    /// An 8-bit float that is a power of two, from 2⁻¹²⁷ to 2¹²⁷. It has no sign, zero or infinity.
    F8E8M0Fnu, Format::unsigned(0, 127)
}
