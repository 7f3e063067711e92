//! Converts between Ebbtide's dtypes and the numbers that PJRT and XLA have for element types.
//!
//! The two numberings differ. PJRT's is used to make buffers, and XLA's (`PrimitiveType`) appears
//! in HLO and in custom calls.

use ebbtide_pjrt_sys::Buffer_Type;
use ebbtide_pjrt_sys::xla_ffi::DataType;
use ebbtide_runtime_core::{DType, Result, ValueType, error};
use ebbtide_stablehlo::Element;
use smallvec::SmallVec;

const ELEMENT_TYPES: [(DType, Buffer_Type, DataType, Element); 25] = [
    (DType::Bool, Buffer_Type::PRED, DataType::PRED, Element::Bool),
    (DType::I8, Buffer_Type::S8, DataType::S8, Element::I8),
    (DType::I16, Buffer_Type::S16, DataType::S16, Element::I16),
    (DType::I32, Buffer_Type::S32, DataType::S32, Element::I32),
    (DType::I64, Buffer_Type::S64, DataType::S64, Element::I64),
    (DType::U8, Buffer_Type::U8, DataType::U8, Element::U8),
    (DType::U16, Buffer_Type::U16, DataType::U16, Element::U16),
    (DType::U32, Buffer_Type::U32, DataType::U32, Element::U32),
    (DType::U64, Buffer_Type::U64, DataType::U64, Element::U64),
    (DType::F16, Buffer_Type::F16, DataType::F16, Element::F16),
    (DType::F32, Buffer_Type::F32, DataType::F32, Element::F32),
    (DType::F64, Buffer_Type::F64, DataType::F64, Element::F64),
    (DType::Bf16, Buffer_Type::BF16, DataType::BF16, Element::Bf16),
    (DType::C64, Buffer_Type::C64, DataType::C64, Element::C64),
    (DType::C128, Buffer_Type::C128, DataType::C128, Element::C128),
    (DType::F8E3M4, Buffer_Type::F8E3M4, DataType::F8E3M4, Element::F8E3M4),
    (DType::F8E4M3, Buffer_Type::F8E4M3, DataType::F8E4M3, Element::F8E4M3),
    (
        DType::F8E4M3B11Fnuz,
        Buffer_Type::F8E4M3B11FNUZ,
        DataType::F8E4M3B11FNUZ,
        Element::F8E4M3B11Fnuz,
    ),
    (DType::F8E4M3Fn, Buffer_Type::F8E4M3FN, DataType::F8E4M3FN, Element::F8E4M3Fn),
    (DType::F8E4M3Fnuz, Buffer_Type::F8E4M3FNUZ, DataType::F8E4M3FNUZ, Element::F8E4M3Fnuz),
    (DType::F8E5M2, Buffer_Type::F8E5M2, DataType::F8E5M2, Element::F8E5M2),
    (DType::F8E5M2Fnuz, Buffer_Type::F8E5M2FNUZ, DataType::F8E5M2FNUZ, Element::F8E5M2Fnuz),
    (DType::F8E8M0Fnu, Buffer_Type::F8E8M0FNU, DataType::F8E8M0FNU, Element::F8E8M0Fnu),
    (DType::I4, Buffer_Type::S4, DataType::S4, Element::I4),
    (DType::U4, Buffer_Type::U4, DataType::U4, Element::U4),
];

/// XLA's number for a tuple. It appears only in HLO, so [`DataType`] has no name for it.
pub(crate) const TUPLE: i32 = 13;

/// Whether XLA keeps two elements of `dtype` in each byte, the first in the low four bits. Arrays
/// have one in each byte, and the plugin converts when it copies a whole buffer to or from the host.
pub(crate) fn is_packed(dtype: DType) -> bool {
    matches!(dtype, DType::I4 | DType::U4)
}

/// PJRT's number for `dtype`.
pub(crate) fn element_type(dtype: DType) -> Result<Buffer_Type> {
    let found = ELEMENT_TYPES.iter().find(|it| it.0 == dtype);
    found.map(|it| it.1).ok_or_else(|| error!(Unsupported, "PJRT has no {dtype}"))
}

/// The element type and the dimensions with which PJRT makes a buffer of this type.
pub(crate) fn to_pjrt(value_type: &ValueType) -> Result<(Buffer_Type, SmallVec<[i64; 4]>)> {
    Ok((
        element_type(value_type.dtype())?,
        value_type.shape().iter().map(|&dim| dim as i64).collect(),
    ))
}

/// The type of a value that XLA describes by its `PrimitiveType` and its dimensions.
pub(crate) fn from_xla(element: i32, dims: &[i64]) -> Result<ValueType> {
    let data_type = DataType(element as u32);
    if data_type == DataType::TOKEN {
        return Ok(ValueType::token());
    }
    let found = ELEMENT_TYPES.iter().find(|it| it.2 == data_type).ok_or_else(|| {
        let what = if element == TUPLE { "a tuple" } else { "of an element type without a dtype" };
        error!(Unsupported, "it is {what}, which no array can hold; convert it in the module")
    })?;
    ValueType::new(found.0, dims.iter().map(|&dim| dim as usize).collect::<Vec<_>>())
}

/// XLA's number for an element type of StableHLO. It is `INVALID` if that has no dtype.
pub(crate) fn from_stablehlo(element: Element) -> DataType {
    ELEMENT_TYPES.iter().find(|it| it.3 == element).map_or(DataType::INVALID, |it| it.2)
}
