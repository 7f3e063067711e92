//! Sweeps the maths library, and measures its errors against the host's `f64` functions.

use std::f64::consts::{FRAC_PI_2, LN_2};

use ebbtide::DType;
use ebbtide_kernel::Value;

use super::numbers::{decode, encode, is_same, special_floats};
use super::{Backend, Column, pairs};

const MAX_ULPS: f64 = 4.0;

/// The random arguments of each kind.
const SAMPLES: usize = 8000;

/// A function's name, how a kernel computes it, and how the host does.
type Case = (&'static str, for<'b> fn(Value<'b>, Value<'b>) -> Value<'b>, fn(f64, f64) -> f64);

// SAFETY: this is the C library's function, which takes any number.
unsafe extern "C" {
    safe fn erf(x: f64) -> f64;
}

fn logistic(x: f64) -> f64 {
    if x < 0.0 { x.exp() / (1.0 + x.exp()) } else { 1.0 / (1.0 + (-x).exp()) }
}

/// C leaves a signalling NaN's power open, so this quiets both.
fn pow(x: f64, y: f64) -> f64 {
    let quiet = |it: f64| if it.is_nan() { f64::NAN } else { it };
    if x == 1.0 || y == 0.0 { 1.0 } else { quiet(x).powf(quiet(y)) }
}

const UNARY: &[Case] = &[
    ("exp", |x, _| x.exp(), |x, _| x.exp()),
    ("expm1", |x, _| x.expm1(), |x, _| x.exp_m1()),
    ("log", |x, _| x.log(), |x, _| x.ln()),
    ("log1p", |x, _| x.log1p(), |x, _| x.ln_1p()),
    ("logistic", |x, _| x.logistic(), |x, _| logistic(x)),
    ("tanh", |x, _| x.tanh(), |x, _| x.tanh()),
    ("erf", |x, _| x.erf(), |x, _| erf(x)),
    ("sin", |x, _| x.sin(), |x, _| x.sin()),
    ("cos", |x, _| x.cos(), |x, _| x.cos()),
    ("tan", |x, _| x.tan(), |x, _| x.tan()),
    ("sqrt", |x, _| x.sqrt(), |x, _| x.sqrt()),
    ("rsqrt", |x, _| x.rsqrt(), |x, _| 1.0 / x.sqrt()),
    ("cbrt", |x, _| x.cbrt(), |x, _| x.cbrt()),
];

const BINARY: &[Case] = &[
    ("div", |x, y| x / y, |x, y| x / y),
    ("pow", |x, y| x.pow(y), pow),
    ("atan2", |y, x| y.atan2(x), f64::atan2),
];

/// The error of `got`, in units of the last place of `exact` as a `dtype`. A zero, an infinity or a
/// NaN has to be matched exactly.
fn ulps(dtype: DType, got: f64, exact: f64) -> f64 {
    let bits = encode(dtype, exact.abs());
    let rounded = decode(dtype, bits).copysign(exact);
    if exact == 0.0 || !rounded.is_finite() || !got.is_finite() {
        return if is_same(got, rounded) { 0.0 } else { f64::INFINITY };
    }
    let below = if rounded.abs() > exact.abs() { bits - 1 } else { bits };
    let below = if decode(dtype, below + 1).is_finite() { below } else { below - 1 };
    (got - exact).abs() / (decode(dtype, below + 1) - decode(dtype, below))
}

fn sweep(backend: &Backend, cases: &[Case], x: &Column, y: &Column) {
    let dtype = x.dtype;
    let results =
        backend.map(&[x, y], |it| cases.iter().map(|case| case.1(it[0], it[1])).collect());
    let mut failures = Vec::new();
    for ((name, _, reference), result) in cases.iter().zip(results) {
        let measure = |row: usize| {
            let got = decode(dtype, result.bits[row]);
            let [x, y] = [x, y].map(|it| backend.readings(dtype, decode(dtype, it.bits[row])));
            let exact = x.iter().flat_map(|&x| y.map(|y| reference(x, y)));
            let errors =
                exact.flat_map(|it| backend.readings(dtype, it)).map(|it| ulps(dtype, got, it));
            (errors.fold(f64::INFINITY, f64::min), x[0], y[0], got)
        };
        let worst = (0..x.bits.len()).map(measure).max_by(|a, b| a.0.total_cmp(&b.0));
        let (error, x, y, got) = worst.unwrap();
        let line = format!("{dtype} {name}: {error:.2} ulp at ({x:e}, {y:e}), where it is {got:e}");
        println!("{line}");
        // A narrow float is rounded from a far more precise result.
        if error > if dtype.size() < 4 { 0.51 } else { MAX_ULPS } {
            failures.push(line);
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

fn random_bits(dtype: DType, random: &mut fastrand::Rng) -> u64 {
    random.u64(..) >> (64 - 8 * dtype.size())
}

fn within(limit: f64, random: &mut fastrand::Rng) -> f64 {
    (2.0 * random.f64() - 1.0) * limit
}

/// The logarithm of the greatest float.
fn log_limit(dtype: DType) -> f64 {
    LN_2 * if dtype == DType::F32 { 128.0 } else { 1024.0 }
}

#[test]
fn functions_of_one_float_are_within_four_ulp() {
    crate::run_printed(|backend| {
        for dtype in [DType::F32, DType::F64] {
            let random = &mut fastrand::Rng::with_seed(1);
            // This `f32` is the closest to a multiple of π/2.
            let mut numbers = vec![16367173.0 * 2f64.powi(72)];
            numbers.extend((1..2000).map(|it| f64::from(it) * FRAC_PI_2));
            for limit in [1.0, 8.0, 1.2 * log_limit(dtype)] {
                numbers.extend((0..SAMPLES).map(|_| within(limit, random)));
            }
            for _ in 0..SAMPLES / 4 {
                let small = within(2f64.powi(-random.i32(0..60)), random);
                numbers.extend([small, 1.0 + small, small - 1.0]);
            }
            let mut bits = special_floats(dtype);
            bits.extend(numbers.into_iter().map(|it| encode(dtype, it)));
            bits.extend((0..SAMPLES).map(|_| random_bits(dtype, random)));
            let x = Column { dtype, bits };
            sweep(backend, UNARY, &x, &x);
        }
    });
}

/// The C library is 8 ulp off here, so the expected value is from exact rational arithmetic.
#[test]
fn the_float64_closest_to_a_multiple_of_half_pi_has_the_right_cosine() {
    crate::run_printed(|backend| {
        let angle = 6381956970095103.0 * 2f64.powi(797);
        let x = Column { dtype: DType::F64, bits: vec![angle.to_bits()] };
        let cosine = f64::from_bits(backend.map(&[&x], |x| vec![x[0].cos()])[0].bits[0]);
        assert!(ulps(DType::F64, cosine, -4.687165924254628e-19) <= 1.0, "{cosine:e}");
    });
}

#[test]
fn functions_of_two_floats_are_within_four_ulp() {
    crate::run_printed(|backend| {
        for dtype in [DType::F32, DType::F64] {
            let random = &mut fastrand::Rng::with_seed(2);
            let [mut x, mut y] = pairs(dtype, &special_floats(dtype));
            for _ in 0..SAMPLES {
                x.bits.push(random_bits(dtype, random));
                y.bits.push(random_bits(dtype, random));
                // A power is hardest where its base is near 1 and its result is extreme.
                let base = 1.0 + within(2f64.powi(-random.i32(0..8)), random);
                let exponent = within(log_limit(dtype), random) / base.ln();
                let whole = within(30.0, random).round();
                let near = [within(4.0, random), within(4.0, random)];
                for [a, b] in [[base, exponent], [within(20.0, random), whole], near] {
                    x.bits.push(encode(dtype, a));
                    y.bits.push(encode(dtype, b));
                }
            }
            sweep(backend, BINARY, &x, &y);
        }
    });
}

#[test]
fn functions_of_a_float16_round_to_the_nearest() {
    crate::run_printed(|backend| {
        let x = Column { dtype: DType::F16, bits: (0..1 << 16).step_by(7).collect() };
        sweep(backend, UNARY, &x, &x);
    });
}

#[test]
fn whole_powers_roots_and_quotients_are_exact() {
    crate::run_printed(|backend| {
        for dtype in [DType::F32, DType::F64] {
            let x = Column { dtype, bits: (1..=255).map(|it| encode(dtype, it.into())).collect() };
            let results = backend.map(&[&x], |x| {
                let x = x[0];
                vec![x.pow(1), x.pow(2).sqrt(), x.pow(3).cbrt(), x * x / x, x * 49 / 49]
            });
            results.iter().for_each(|it| assert_eq!(it.bits, x.bits, "{dtype}"));
        }
    });
}
