//! Converts between the facade's types, PJRT's and StableHLO's.

use ebbtide::{DType, Result, ValueType};
use ebbtide_pjrt_sys::Buffer_Type;
use ebbtide_runtime_core::error;
use ebbtide_stablehlo::{Element, Type};

const ELEMENT_TYPES: [(DType, Buffer_Type, Element); 25] = [
    (DType::F32, Buffer_Type::F32, Element::F32),
    (DType::Bool, Buffer_Type::PRED, Element::Bool),
    (DType::I4, Buffer_Type::S4, Element::I4),
    (DType::I8, Buffer_Type::S8, Element::I8),
    (DType::I16, Buffer_Type::S16, Element::I16),
    (DType::I32, Buffer_Type::S32, Element::I32),
    (DType::I64, Buffer_Type::S64, Element::I64),
    (DType::U4, Buffer_Type::U4, Element::U4),
    (DType::U8, Buffer_Type::U8, Element::U8),
    (DType::U16, Buffer_Type::U16, Element::U16),
    (DType::U32, Buffer_Type::U32, Element::U32),
    (DType::U64, Buffer_Type::U64, Element::U64),
    (DType::F16, Buffer_Type::F16, Element::F16),
    (DType::Bf16, Buffer_Type::BF16, Element::Bf16),
    (DType::F64, Buffer_Type::F64, Element::F64),
    (DType::C64, Buffer_Type::C64, Element::C64),
    (DType::C128, Buffer_Type::C128, Element::C128),
    (DType::F8E3M4, Buffer_Type::F8E3M4, Element::F8E3M4),
    (DType::F8E4M3, Buffer_Type::F8E4M3, Element::F8E4M3),
    (DType::F8E4M3B11Fnuz, Buffer_Type::F8E4M3B11FNUZ, Element::F8E4M3B11Fnuz),
    (DType::F8E4M3Fn, Buffer_Type::F8E4M3FN, Element::F8E4M3Fn),
    (DType::F8E4M3Fnuz, Buffer_Type::F8E4M3FNUZ, Element::F8E4M3Fnuz),
    (DType::F8E5M2, Buffer_Type::F8E5M2, Element::F8E5M2),
    (DType::F8E5M2Fnuz, Buffer_Type::F8E5M2FNUZ, Element::F8E5M2Fnuz),
    (DType::F8E8M0Fnu, Buffer_Type::F8E8M0FNU, Element::F8E8M0Fnu),
];

/// PJRT's number for `dtype`.
pub(crate) fn to_pjrt(dtype: DType) -> Result<Buffer_Type> {
    let found = ELEMENT_TYPES.iter().find(|it| it.0 == dtype);
    found.map(|it| it.1).ok_or_else(|| error!(Unsupported, "PJRT has no {dtype}"))
}

/// The type of an array that the host describes.
pub(crate) fn from_pjrt(element: Buffer_Type, dims: &[i64]) -> Result<ValueType> {
    if element == Buffer_Type::TOKEN {
        return Ok(ValueType::token());
    }
    let found = ELEMENT_TYPES.iter().find(|it| it.1 == element).ok_or_else(|| {
        let name = match element {
            Buffer_Type::S2 => "int2".to_owned(),
            Buffer_Type::U2 => "uint2".to_owned(),
            Buffer_Type::F4E2M1FN => "float4_e2m1fn".to_owned(),
            Buffer_Type(number) => format!("PJRT's element type {number}"),
        };
        error!(Unsupported, "Ebbtide has no arrays of {name}")
    })?;
    let shape: Result<Vec<_>, _> = dims.iter().map(|&dim| usize::try_from(dim)).collect();
    let shape = shape.map_err(|_| error!(InvalidArgument, "no array has the shape {dims:?}"))?;
    ValueType::new(found.0, shape)
}

/// The type of a module's value.
pub(crate) fn from_stablehlo(ty: &Type) -> Result<ValueType> {
    if *ty == Type::Token {
        return Ok(ValueType::token());
    }
    let refusal = || error!(Unsupported, "no array can hold a {ty}");
    let tensor = ty.as_tensor().ok_or_else(refusal)?;
    let found = ELEMENT_TYPES.iter().find(|it| it.2 == tensor.element).ok_or_else(refusal)?;
    ValueType::new(found.0, &tensor.dims)
}
