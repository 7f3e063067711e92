//! The operations on floats whose results are exact, or correctly rounded.

use ebbtide::DType;
use ebbtide_kernel::{Target, Value};

use super::numbers::{decode, encode, is_same, special_floats};
use super::{Column, pairs};

/// An operation's name, how a kernel does it, and its result before that is rounded.
type Case = (&'static str, for<'b> fn(Value<'b>, Value<'b>) -> Value<'b>, fn(f64, f64) -> f64);

fn min(a: f64, b: f64) -> f64 {
    if a.is_nan() || b.is_nan() { f64::NAN } else { std::cmp::min_by(a, b, f64::total_cmp) }
}

fn max(a: f64, b: f64) -> f64 {
    -min(-a, -b)
}

const CASES: &[Case] = &[
    ("add", |a, b| a + b, |a, b| a + b),
    ("sub", |a, b| a - b, |a, b| a - b),
    ("mul", |a, b| a * b, |a, b| a * b),
    ("rem", |a, b| a % b, |a, b| a % b),
    ("times zero", |a, _| a * 0.0, |a, _| a * 0.0),
    ("plus zero", |a, _| a + 0, |a, _| a + 0.0),
    ("neg", |a, _| -a, |a, _| -a),
    ("abs", |a, _| a.abs(), |a, _| a.abs()),
    ("sign", |a, _| a.sign(), |a, _| if a == 0.0 { a } else { a.signum() }),
    ("min", |a, b| a.min(b), min),
    ("max", |a, b| a.max(b), max),
    ("min with 0", |a, _| a.min(0), |a, _| min(a, 0.0)),
    ("max with 0", |a, _| a.max(0), |a, _| max(a, 0.0)),
    ("clamp", |a, _| a.clamp(-2, -0.0), |a, _| min(max(a, -2.0), -0.0)),
    ("floor", |a, _| a.floor(), |a, _| a.floor()),
    ("ceil", |a, _| a.ceil(), |a, _| a.ceil()),
    ("trunc", |a, _| a.trunc(), |a, _| a.trunc()),
    ("round", |a, _| a.round(), |a, _| a.round()),
    ("round_ties_even", |a, _| a.round_ties_even(), |a, _| a.round_ties_even()),
    ("eq", |a, b| a.eq(b), |a, b| (a == b).into()),
    ("ne", |a, b| a.ne(b), |a, b| (a != b).into()),
    ("lt", |a, b| a.lt(b), |a, b| (a < b).into()),
    ("not ge", |a, b| !a.ge(b), |a, b| 1.0 - f64::from(a >= b)),
    ("is_nan", |a, _| a.is_nan(), |a, _| a.is_nan().into()),
    ("is_finite", |a, _| a.is_finite(), |a, _| a.is_finite().into()),
];

#[test]
fn floats_keep_nans_infinities_and_signed_zeros() {
    crate::run_printed(|backend| {
        for dtype in [DType::F32, DType::F64, DType::F16, DType::Bf16, DType::F8E4M3Fnuz] {
            let mut random = fastrand::Rng::with_seed(1);
            let mut bits = special_floats(dtype);
            bits.extend((0..20).map(|_| random.u64(..) >> (64 - 8 * dtype.size())));
            let [a, b] = pairs(dtype, &bits);
            let results =
                backend.map(&[&a, &b], |x| CASES.iter().map(|it| it.1(x[0], x[1])).collect());
            for ((name, _, reference), result) in CASES.iter().zip(results) {
                for (row, &got) in result.bits.iter().enumerate() {
                    let got = if result.dtype == dtype { decode(dtype, got) } else { got as f64 };
                    let [a, b] =
                        [&a, &b].map(|it| backend.readings(dtype, decode(dtype, it.bits[row])));
                    let exact = a.iter().flat_map(|&a| b.map(|b| reference(a, b)));
                    // The host rounds a subnormal product that is just below the least normal `f64`
                    // up to that, while a device that flushes gives zero.
                    let may_flush = backend.target == Target::SpirV
                        && *name == "mul"
                        && (a[0] * 4.0 * b[0]).abs() < 4.0 * f64::MIN_POSITIVE;
                    let flushed = may_flush.then(|| 0f64.copysign(a[0] * b[0]));
                    let rounded = exact.flat_map(|it| backend.readings(dtype, it)).chain(flushed);
                    let mut allowed = rounded.map(|it| decode(dtype, encode(dtype, it)));
                    let is_right = allowed
                        .any(|it| backend.readings(dtype, got).iter().any(|&got| is_same(it, got)));
                    assert!(
                        is_right,
                        "{name} of the {dtype}s {:e} and {:e} is {got:e}",
                        a[0], b[0]
                    );
                }
            }
        }
    });
}

fn singles(numbers: &[f32]) -> Column {
    Column { dtype: DType::F32, bits: numbers.iter().map(|it| it.to_bits().into()).collect() }
}

#[test]
fn arithmetic_is_neither_reordered_nor_fused() {
    crate::run_printed(|backend| {
        let x = 1.0 + 2f32.powi(-12);
        let results = backend.map(&[&singles(&[x]), &singles(&[x * x])], |x| {
            vec![x[0] + (1 << 25) - (1 << 25), x[0] * x[0] - x[1]]
        });
        assert_eq!([results[0].bits[0], results[1].bits[0]], [0, 0]);
    });
}

#[test]
fn the_total_order_puts_nans_and_zeros_by_their_signs() {
    crate::run_printed(|backend| {
        for dtype in [DType::F32, DType::F64, DType::F16] {
            let [a, b] = pairs(dtype, &special_floats(dtype));
            let results =
                backend.map(&[&a, &b], |x| vec![x[0].total_order_key().lt(x[1].total_order_key())]);
            let sign = 1u64 << (8 * dtype.size() - 1);
            let rank =
                |bits: u64| if bits < sign { bits as i64 } else { -1 - (bits - sign) as i64 };
            for (row, &got) in results[0].bits.iter().enumerate() {
                assert_eq!(got == 1, rank(a.bits[row]) < rank(b.bits[row]), "{dtype}, row {row}");
            }
        }
    });
}

#[test]
fn reducing_precision_rounds_to_even_and_flushes_what_is_out_of_range() {
    crate::run_printed(|backend| {
        let ulp = 2f32.powi(-10);
        let least = 2f32.powi(-14);
        let cases = [
            (1.0 + ulp / 2.0, 1.0),
            (1.0 + 1.5 * ulp, 1.0 + 2.0 * ulp),
            ((1.0 + ulp / 2.0).next_up(), 1.0 + ulp),
            (65519.0, 65504.0),
            (-65520.0, f32::NEG_INFINITY),
            (least.next_down(), least),
            (-least / 2.0, -0.0),
            (f32::INFINITY, f32::INFINITY),
            (f32::from_bits(0x7f80_0001), f32::from_bits(0x7f80_0001)),
        ];
        let x = singles(&cases.map(|it| it.0));
        let results = backend.map(&[&x], |x| {
            vec![x[0].reduce_precision(5, 10), x[0].reduce_precision(u32::MAX, u32::MAX)]
        });
        assert_eq!(results[0].bits, singles(&cases.map(|it| it.1)).bits);
        assert_eq!(results[1].bits, x.bits);
    });
}
