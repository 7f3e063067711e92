//! The element types that Rust lacks: floats of 16 and 8 bits, 4-bit integers, and complex
//! numbers.
//!
//! They only carry values to and from arrays, and have no arithmetic. The 16-bit floats wrap those
//! of the `half` crate, so that no third-party type appears in Ebbtide's public signatures.

use std::fmt;

/// Makes one of this module's types the element type of a [`DType`](crate::DType).
macro_rules! plain {
    ($type:ty, $dtype:ident) => {
        // SAFETY: the type has the layout of its dtype, with no padding. It is one `u8`, one `u16`,
        // or two floats of the same type.
        unsafe impl $crate::Element for $type {
            const DTYPE: $crate::DType = $crate::DType::$dtype;
        }
        // SAFETY: every pattern of bits is a valid value of the type.
        unsafe impl $crate::Plain for $type {}
    };
}

mod float8;
mod int4;

pub use self::float8::{
    F8E3M4, F8E4M3, F8E4M3B11Fnuz, F8E4M3Fn, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E5M3Fnu, F8E8M0Fnu,
};
pub use self::int4::{I4, U4};

/// Defines a 16-bit float, whose name is also that of its [`DType`](crate::DType).
macro_rules! half_float {
    ($(#[$doc:meta])* $name:ident, $half:ty) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
        #[repr(transparent)]
        pub struct $name($half);

        impl $name {
            /// The nearest value to `value`, with ties to even.
            pub fn from_f32(value: f32) -> Self {
                Self(<$half>::from_f32(value))
            }

            /// The same value as an `f32`. The conversion is exact.
            pub fn to_f32(self) -> f32 {
                self.0.to_f32()
            }

            /// The value with this encoding.
            pub const fn from_bits(bits: u16) -> Self {
                Self(<$half>::from_bits(bits))
            }

            /// The value's encoding.
            pub const fn to_bits(self) -> u16 {
                self.0.to_bits()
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

half_float! {
    /// An IEEE 754 half-precision number.
    F16, half::f16
}

half_float! {
    /// A bfloat16: the upper half of an `f32`.
    Bf16, half::bf16
}

/// A complex number of `f32` or `f64`, laid out as in C.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Complex<T> {
    /// The real part.
    pub re: T,
    /// The imaginary part.
    pub im: T,
}

plain!(Complex<f32>, C64);
plain!(Complex<f64>, C128);
