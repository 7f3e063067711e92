//! What encodings mean, computed on the host with the facade's own number types.

use std::cmp::Ordering;

use ebbtide::DType::{self, *};

pub(super) const INTEGERS: [DType; 10] = [I4, U4, I8, U8, I16, U16, I32, U32, I64, U64];

macro_rules! narrow_floats {
    ($($name:ident)*) => {
        pub(super) const NARROW_FLOATS: &[DType] = &[$($name),*];

        /// The value of a float's encoding.
        pub(super) fn decode(dtype: DType, bits: u64) -> f64 {
            match dtype {
                $($name => ebbtide::$name::from_bits(bits as _).to_f32().into(),)*
                F32 => f32::from_bits(bits as u32).into(),
                _ => f64::from_bits(bits),
            }
        }

        fn encode_narrow(dtype: DType, number: f32) -> u64 {
            match dtype {
                $($name => ebbtide::$name::from_f32(number).to_bits().into(),)*
                _ => panic!("{dtype} is not a narrow float"),
            }
        }
    };
}

narrow_floats! {
    F16 Bf16 F8E3M4 F8E4M3 F8E4M3B11Fnuz F8E4M3Fn F8E4M3Fnuz F8E5M2 F8E5M2Fnuz F8E5M3Fnu F8E8M0Fnu
}

/// Returns `near`, or if that is inexact, whichever of the two `f32`s around the exact number is
/// odd. Rounding that to a narrow float gives what rounding the exact number would.
fn round_to_odd(near: f32, exact_is: Option<Ordering>) -> f32 {
    match exact_is.filter(|_| near.to_bits().is_multiple_of(2)) {
        Some(Ordering::Greater) => near.next_up(),
        Some(Ordering::Less) => near.next_down(),
        _ => near,
    }
}

/// The encoding of the float that is nearest to `number`.
pub(super) fn encode(dtype: DType, number: f64) -> u64 {
    let near = number as f32;
    match dtype {
        F64 => number.to_bits(),
        F32 => near.to_bits().into(),
        _ => encode_narrow(dtype, round_to_odd(near, number.partial_cmp(&near.into()))),
    }
}

/// Likewise, for an integer.
pub(super) fn encode_integer(dtype: DType, number: i128) -> u64 {
    let near = number as f32;
    match dtype {
        F64 => (number as f64).to_bits(),
        F32 => near.to_bits().into(),
        _ => encode_narrow(dtype, round_to_odd(near, Some(number.cmp(&(near as i128))))),
    }
}

/// Whether two floats are both NaN, or are equal and have the same sign.
pub(super) fn is_same(a: f64, b: f64) -> bool {
    a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
}

pub(super) fn width(dtype: DType) -> u32 {
    if matches!(dtype, I4 | U4) { 4 } else { 8 * dtype.size() as u32 }
}

/// The least and the greatest value of an integer dtype.
pub(super) fn limits(dtype: DType) -> (i128, i128) {
    let count = 1 << width(dtype);
    if dtype.name().starts_with('u') { (0, count - 1) } else { (-count / 2, count / 2 - 1) }
}

/// The value of an integer's encoding.
pub(super) fn integer(dtype: DType, bits: u64) -> i128 {
    let least = limits(dtype).0;
    (i128::from(bits) - least).rem_euclid(1 << width(dtype)) + least
}

/// The encoding of an integer, after it has wrapped.
pub(super) fn wrap(dtype: DType, number: i128) -> u64 {
    number.rem_euclid(1 << width(dtype)) as u64
}

/// Floats at which functions have special cases, with their neighbours and negations.
pub(super) fn special_floats(dtype: DType) -> Vec<u64> {
    let mut numbers = vec![0.0, 0.25, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 10.0, f64::INFINITY, f64::NAN];
    numbers.extend([f64::from(f32::MIN_POSITIVE), f64::MIN_POSITIVE, 2f64.powi(23), 2f64.powi(52)]);
    let mask = u64::MAX >> (64 - width(dtype));
    let bits = numbers.into_iter().flat_map(|it| [it, -it]).map(|it| encode(dtype, it));
    let mut all: Vec<_> =
        bits.flat_map(|it| [it.wrapping_sub(1) & mask, it, (it + 1) & mask]).collect();
    all.sort_unstable();
    all.dedup();
    all
}
