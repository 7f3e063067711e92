//! Conversions between every two dtypes, and bit casts.

use std::sync::LazyLock;

use ebbtide::DType;

use super::numbers::{
    INTEGERS, NARROW_FLOATS, decode, encode, encode_integer, integer, is_same, limits,
    special_floats, width, wrap,
};
use super::{Backend, Column};

fn floats() -> impl Iterator<Item = DType> {
    NARROW_FLOATS.iter().copied().chain([DType::F32, DType::F64])
}

/// The numbers at which a conversion's result changes: the limits of the integers, and the points
/// halfway between narrow floats. Of the 16-bit floats' it has a sample, and all near their ends.
fn find_boundaries() -> Vec<f64> {
    let mut numbers: Vec<_> = (0..=64).map(|it| 2f64.powi(it)).collect();
    for &dtype in NARROW_FLOATS {
        let all = (0..1 << width(dtype)).map(|bits| decode(dtype, bits));
        let mut values: Vec<_> = all.filter(|it| it.is_sign_positive() && it.is_finite()).collect();
        let last = values.len() - 1;
        values.push(2.0 * values[last] - values[last - 1]);
        let is_chosen = |&i: &usize| i < 256 || i + 4 > last || i % 101 == 0;
        numbers.extend((0..=last).filter(is_chosen).map(|i| (values[i] + values[i + 1]) / 2.0));
    }
    numbers.sort_by(f64::total_cmp);
    numbers.dedup();
    numbers.iter().flat_map(|&it| [it, -it]).collect()
}

/// Every encoding of a dtype of one byte, and for a wider one those around each boundary.
fn samples(dtype: DType) -> Column {
    let mask = u64::MAX >> (64 - 8 * dtype.size());
    let around = |bits: u64| [bits.wrapping_sub(1), bits, bits.wrapping_add(1)].map(|it| it & mask);
    static BOUNDARIES: LazyLock<Vec<f64>> = LazyLock::new(find_boundaries);
    let boundaries = BOUNDARIES.iter().copied();
    let bits = match dtype {
        _ if dtype.size() == 1 => (0..=mask).collect(),
        DType::F16 | DType::Bf16 | DType::F32 | DType::F64 => boundaries
            .flat_map(|it| around(encode(dtype, it)))
            .chain(special_floats(dtype))
            .collect(),
        _ => boundaries.flat_map(|it| around(it as i128 as u64)).collect(),
    };
    Column { dtype, bits }
}

/// Converts samples of `from` to other dtypes, and has `is_right` judge each result.
fn check(backend: &Backend, from: DType, is_right: impl Fn(u64, DType, u64) -> bool) {
    let column = samples(from);
    // A narrow source is first widened, so a few of the floats show all that is its own.
    let is_telling = |to: &DType| from.size() >= 4 || to.size() > 1 || *to == DType::F8E4M3Fn;
    let all = floats().filter(is_telling).chain(INTEGERS).chain([DType::Bool]);
    for result in backend.map(&[&column], |x| all.map(|to| x[0].convert(to)).collect()) {
        let to = result.dtype;
        for (&bits, &got) in column.bits.iter().zip(&result.bits) {
            assert!(is_right(bits, to, got), "the {from} {bits:#x} became the {to} {got:#x}");
        }
    }
}

#[test]
fn a_float_rounds_once_to_any_float_and_saturates_to_any_integer() {
    crate::run_printed(|backend| {
        for from in floats() {
            check(backend, from, |bits, to, got| {
                let is_right_for = |number: f64| match to {
                    DType::Bool => got == u64::from(number != 0.0),
                    _ if INTEGERS.contains(&to) => {
                        got == wrap(to, (number as i128).clamp(limits(to).0, limits(to).1))
                    }
                    _ => is_same(decode(to, got), decode(to, encode(to, number))),
                };
                // Only these conversions are left to the device, which may flush either side.
                let is_native = matches!(to, DType::F32 | DType::F64 | DType::Bool);
                let number = decode(from, bits);
                is_right_for(number)
                    || (is_native && is_right_for(backend.readings(DType::F32, number)[1]))
            });
        }
    });
}

#[test]
fn an_integer_rounds_once_to_any_float_and_wraps_to_any_integer() {
    crate::run_printed(|backend| {
        for from in INTEGERS.into_iter().chain([DType::Bool]) {
            check(backend, from, |bits, to, got| {
                let number =
                    if from == DType::Bool { bits.min(1).into() } else { integer(from, bits) };
                match to {
                    DType::Bool => got == u64::from(number != 0),
                    _ if INTEGERS.contains(&to) => got == wrap(to, number),
                    _ => is_same(decode(to, got), decode(to, encode_integer(to, number))),
                }
            });
        }
    });
}

#[test]
fn a_bit_cast_keeps_every_bit_even_of_a_nan() {
    crate::run_printed(|backend| {
        for from in [DType::U4, DType::I8, DType::I16, DType::F32, DType::F64] {
            let column = samples(from);
            let peers = floats().chain(INTEGERS).filter(|&it| width(it) == width(from));
            let results = backend.map(&[&column], |x| {
                peers.flat_map(|to| [x[0].bitcast(to), x[0].bitcast(to).bitcast(from)]).collect()
            });
            let expected: Vec<_> = column.bits.iter().map(|&it| wrap(from, it.into())).collect();
            for (index, result) in results.iter().enumerate() {
                assert!(result.bits == expected, "cast {index}, of {from} to {}", result.dtype);
            }
        }
    });
}
