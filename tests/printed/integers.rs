//! Every operation on integers and bools, against arithmetic in `i128`.

use ebbtide::DType;
use ebbtide_kernel::Value;

use super::numbers::{INTEGERS, integer, limits, width, wrap};
use super::{Column, pairs};

/// An operation's name, how a kernel does it, and its result before that wraps.
type Case =
    (&'static str, for<'b> fn(Value<'b>, Value<'b>) -> Value<'b>, fn(DType, i128, i128) -> i128);

fn amount(dtype: DType, number: i128) -> u64 {
    wrap(dtype, number).min(width(dtype).into())
}

fn power(base: i128, exponent: i128) -> i128 {
    match exponent {
        ..0 if base.abs() != 1 => 0,
        0 => 1,
        _ => {
            let root = power(base, exponent.abs() / 2);
            root.wrapping_mul(root).wrapping_mul(if exponent % 2 == 0 { 1 } else { base })
        }
    }
}

const CASES: &[Case] = &[
    ("add", |a, b| a + b, |_, a, b| a + b),
    ("sub", |a, b| a - b, |_, a, b| a - b),
    ("mul", |a, b| a * b, |_, a, b| a.wrapping_mul(b)),
    ("div", |a, b| a / b, |_, a, b| a.checked_div(b).unwrap_or(-1)),
    ("rem", |a, b| a % b, |_, a, b| a.checked_rem(b).unwrap_or(a)),
    ("div by constants", |a, _| a / 7 + a / 4 + a % 3, |_, a, _| a / 7 + a / 4 + a % 3),
    ("pow", |a, b| a.pow(b), |_, a, b| power(a, b)),
    ("neg", |a, _| -a, |_, a, _| -a),
    ("abs", |a, _| a.abs(), |_, a, _| a.abs()),
    ("sign", |a, _| a.sign(), |_, a, _| a.signum()),
    ("min", |a, b| a.min(b), |_, a, b| a.min(b)),
    ("max", |a, b| a.max(b), |_, a, b| a.max(b)),
    ("and not", |a, b| a & !b, |_, a, b| a & !b),
    ("or, xor", |a, b| (a | b) ^ b, |_, a, b| (a | b) ^ b),
    ("shl", |a, b| a << b, |it, a, b| a << amount(it, b)),
    ("shr", |a, b| a >> b, |it, a, b| a >> amount(it, b)),
    (
        "logical shr",
        |a, b| a.shift_right_logical(b),
        |it, a, b| i128::from(wrap(it, a)) >> amount(it, b),
    ),
    (
        "arithmetic shr",
        |a, b| a.shift_right_arithmetic(b),
        |it, a, b| a << (128 - width(it)) >> (128 - width(it)) >> amount(it, b),
    ),
    (
        "rotate",
        |a, _| (a << 3) | a.shift_right_logical(width(a.dtype()) - 3),
        |it, a, _| a << 3 | i128::from(wrap(it, a)) >> (width(it) - 3),
    ),
    ("count_ones", |a, _| a.count_ones(), |it, a, _| wrap(it, a).count_ones().into()),
    (
        "leading_zeros",
        |a, _| a.leading_zeros(),
        |it, a, _| (wrap(it, a).leading_zeros() + width(it) - 64).into(),
    ),
    ("eq", |a, b| a.eq(b), |_, a, b| (a == b).into()),
    ("lt", |a, b| a.lt(b), |_, a, b| (a < b).into()),
    ("ge", |a, b| a.ge(b), |_, a, b| (a >= b).into()),
    ("a sum that wraps", |a, _| (a + 1).gt(a), |it, a, _| (a != limits(it).1).into()),
];

#[test]
fn integers_wrap_and_have_defined_divisions_and_shifts() {
    crate::run_printed(|backend| {
        for dtype in INTEGERS {
            let (min, max) = limits(dtype);
            let bits = i128::from(width(dtype));
            let mut numbers = vec![min, min + 1, max, max - 1, max / 2, max / 2 + 1, max / 3];
            numbers.extend([bits - 1, bits, bits + 1, 100, 256, 1 << 31, 1 << 32, (1 << 32) + 1]);
            numbers.extend(-8..8);
            // A 4-bit integer's high bits are left as they come, and have to be ignored.
            let [a, b] = pairs(dtype, &numbers.iter().map(|&it| it as u64).collect::<Vec<_>>());
            let results =
                backend.map(&[&a, &b], |x| CASES.iter().map(|it| it.1(x[0], x[1])).collect());
            for ((name, _, reference), result) in CASES.iter().zip(results) {
                for (row, &got) in result.bits.iter().enumerate() {
                    let [a, b] = [&a, &b].map(|it| integer(dtype, it.bits[row]));
                    let expected = wrap(dtype, reference(dtype, a, b));
                    assert_eq!(got, expected, "{name} of the {dtype}s {a} and {b}");
                }
            }
        }
    });
}

#[test]
fn any_byte_but_zero_is_true() {
    crate::run_printed(|backend| {
        let a = Column { dtype: DType::Bool, bits: vec![0, 0, 2, 255] };
        let b = Column { dtype: DType::Bool, bits: vec![0, 128, 0, 1] };
        let results = backend.map(&[&a, &b], |x| {
            let [a, b] = [x[0], x[1]];
            vec![a + b, a * b, a ^ b, !a, a.eq(b), a.lt(b), a.min(b), a.max(b)]
        });
        let text = |it: &Column| it.bits.iter().map(u64::to_string).collect::<String>();
        let expected = ["0111", "0001", "0110", "1100", "1001", "0100", "0001", "0111"];
        assert_eq!(results.iter().map(text).collect::<Vec<_>>(), expected);
    });
}
