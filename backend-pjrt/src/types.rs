//! Element types, as PJRT and XLA number them.

use ebbtide_runtime_core::{DType, Result, ValueType, error};
use smallvec::SmallVec;

/// Each dtype with its `PJRT_Buffer_Type` and XLA's `PrimitiveType`.
const NUMBERS: [(DType, u32, i32); 15] = [
    (DType::Bool, 1, 1),
    (DType::I8, 2, 2),
    (DType::I16, 3, 3),
    (DType::I32, 4, 4),
    (DType::I64, 5, 5),
    (DType::U8, 6, 6),
    (DType::U16, 7, 7),
    (DType::U32, 8, 8),
    (DType::U64, 9, 9),
    (DType::F16, 10, 10),
    (DType::F32, 11, 11),
    (DType::F64, 12, 12),
    (DType::Bf16, 13, 16),
    (DType::C64, 14, 15),
    (DType::C128, 15, 18),
];

pub(crate) const TUPLE: i32 = 13;
const TOKEN: i32 = 17;

/// The `PJRT_Buffer_Type` and the dimensions.
pub(crate) fn to_pjrt(value_type: &ValueType) -> Result<(u32, SmallVec<[i64; 4]>)> {
    let dtype = value_type.dtype();
    let found = NUMBERS.iter().find(|it| it.0 == dtype);
    let found = found.ok_or_else(|| error!(Unsupported, "PJRT has no {dtype}"))?;
    Ok((found.1, value_type.shape().iter().map(|&dim| dim as i64).collect()))
}

pub(crate) fn from_xla(element: i32, dims: &[i64]) -> Result<ValueType> {
    if element == TOKEN {
        return Ok(ValueType::token());
    }
    let found = NUMBERS.iter().find(|it| it.2 == element).ok_or_else(|| {
        let what = if element == TUPLE { "a tuple" } else { "of an element type without a dtype" };
        error!(Unsupported, "it is {what}, which no array can hold; convert it in the module")
    })?;
    ValueType::new(found.0, dims.iter().map(|&dim| dim as usize).collect::<Vec<_>>())
}
