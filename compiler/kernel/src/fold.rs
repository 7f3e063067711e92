//! Computes the IR's operations on constants. This is the reference for what each one means.
//!
//! A result may have bits above its type's width, which the caller drops.

use crate::ir::{Binary, Type, Unary};

pub(crate) fn unary(op: Unary, from: Type, to: Type, a: u64) -> u64 {
    let float = from.float(a);
    let signed = from.signed(a);
    match op {
        Unary::Not => a ^ 1,
        Unary::CountOnes => a.count_ones().into(),
        Unary::LeadingZeros => (a as u32).leading_zeros().into(),
        Unary::Sqrt => to.float_bits(float.sqrt()),
        Unary::Floor => to.float_bits(float.floor()),
        Unary::Ceil => to.float_bits(float.ceil()),
        Unary::RoundEven => to.float_bits(float.round_ties_even()),
        Unary::Bitcast | Unary::Resize => a,
        Unary::SignExtend => signed as u64,
        // Going through `f64` would round twice.
        Unary::SignedToFloat if to == Type::F32 => (signed as f32).to_bits().into(),
        Unary::UnsignedToFloat if to == Type::F32 => (a as f32).to_bits().into(),
        Unary::SignedToFloat => (signed as f64).to_bits(),
        Unary::UnsignedToFloat => (a as f64).to_bits(),
        Unary::FloatToSigned => float as i64 as u64,
        Unary::FloatToUnsigned => float as u64,
        Unary::FloatToFloat => to.float_bits(float),
    }
}

/// Returns `None` for operands of which the operation is undefined.
pub(crate) fn binary(op: Binary, ty: Type, a: u64, b: u64) -> Option<u64> {
    if ty.is_float() {
        return float_binary(op, ty, ty.float(a), ty.float(b));
    }
    let shift = (b < ty.bits().into()).then_some(b);
    Some(match op {
        Binary::Add => a.wrapping_add(b),
        Binary::Sub => a.wrapping_sub(b),
        Binary::Mul => a.wrapping_mul(b),
        Binary::MulHigh => a.wrapping_mul(b) >> 32,
        Binary::Div => a.checked_div(b)?,
        Binary::SignedDiv => ty.signed(a).checked_div(ty.signed(b))? as u64,
        Binary::Rem => a.checked_rem(b)?,
        Binary::And => a & b,
        Binary::Or => a | b,
        Binary::Xor => a ^ b,
        Binary::ShiftLeft => a << shift?,
        Binary::ShiftRight => a >> shift?,
        Binary::SignedShiftRight => (ty.signed(a) >> shift?) as u64,
        Binary::Equal => (a == b).into(),
        Binary::NotEqual => (a != b).into(),
        Binary::Less => (a < b).into(),
        Binary::LessEqual => (a <= b).into(),
        Binary::SignedLess => (ty.signed(a) < ty.signed(b)).into(),
        Binary::SignedLessEqual => (ty.signed(a) <= ty.signed(b)).into(),
    })
}

/// An `f64` has over twice the digits of an `f32`, so rounding to both in turn does no harm here.
fn float_binary(op: Binary, ty: Type, a: f64, b: f64) -> Option<u64> {
    Some(match op {
        Binary::Add => ty.float_bits(a + b),
        Binary::Sub => ty.float_bits(a - b),
        Binary::Mul => ty.float_bits(a * b),
        Binary::Div => ty.float_bits(a / b),
        Binary::Equal => (a == b).into(),
        Binary::NotEqual => (a != b).into(),
        Binary::Less => (a < b).into(),
        Binary::LessEqual => (a <= b).into(),
        _ => return None,
    })
}

pub(crate) fn mul_add(ty: Type, operands: [u64; 3]) -> u64 {
    let [a, b, c] = operands.map(|it| ty.float(it));
    if ty == Type::F32 {
        (a as f32).mul_add(b as f32, c as f32).to_bits().into()
    } else {
        a.mul_add(b, c).to_bits()
    }
}
