//! StableHLO's types and constants, as the runtime has them.

use std::rc::Rc;

use ebbtide_kernel::DType;
use ebbtide_runtime_core::error;
use ebbtide_stablehlo::{Element, Literal, Type};

use crate::flow::{ConstantKey, Dataflow, Tensor};
use crate::number::real_dtype;

/// The tensors and tokens that a type consists of, in order.
pub(super) fn leaves(ty: &Type) -> Vec<&Type> {
    match ty {
        Type::Tuple(elements) => elements.iter().flat_map(leaves).collect(),
        _ => vec![ty],
    }
}

fn dtype_of(element: Element) -> Option<DType> {
    Some(match element {
        Element::Bool => DType::Bool,
        Element::I4 => DType::I4,
        Element::I8 => DType::I8,
        Element::I16 => DType::I16,
        Element::I32 => DType::I32,
        Element::I64 => DType::I64,
        Element::U4 => DType::U4,
        Element::U8 => DType::U8,
        Element::U16 => DType::U16,
        Element::U32 => DType::U32,
        Element::U64 => DType::U64,
        Element::F8E3M4 => DType::F8E3M4,
        Element::F8E4M3 => DType::F8E4M3,
        Element::F8E4M3Fn => DType::F8E4M3Fn,
        Element::F8E4M3Fnuz => DType::F8E4M3Fnuz,
        Element::F8E4M3B11Fnuz => DType::F8E4M3B11Fnuz,
        Element::F8E5M2 => DType::F8E5M2,
        Element::F8E5M2Fnuz => DType::F8E5M2Fnuz,
        Element::F8E8M0Fnu => DType::F8E8M0Fnu,
        Element::Bf16 => DType::Bf16,
        Element::F16 => DType::F16,
        Element::F32 => DType::F32,
        Element::F64 => DType::F64,
        Element::C64 => DType::C64,
        Element::C128 => DType::C128,
        _ => return None,
    })
}

/// The dtype and shape of a tensor or a token. An element type that has no dtype is an error.
pub(super) fn tensor_type(flow: &mut Dataflow, ty: &Type) -> (DType, Rc<[usize]>) {
    let Some(tensor) = ty.as_tensor() else { return (DType::Bool, Rc::new([0])) };
    flow.spend(1 + tensor.rank());
    let dtype = dtype_of(tensor.element).unwrap_or_else(|| {
        flow.fail(error!(Unsupported, "the compiler has no type {}", tensor.element.name()));
        DType::Bool
    });
    (dtype, tensor.dims[..].into())
}

pub(super) fn constant(flow: &mut Dataflow, literal: &Literal, dtype: DType) -> Tensor {
    let dims = &literal.ty().dims;
    if dims.contains(&0) {
        return flow.zeros(dtype, dims);
    }
    if !literal.is_splat() {
        let key = ConstantKey::Literal(literal.bytes().as_ptr().addr());
        return flow.constant(key, dtype, dims, |bytes| bytes.copy_from_slice(literal.bytes()));
    }
    let mut bits = [0; 2];
    for (part, bytes) in bits.iter_mut().zip(literal.bytes().chunks(real_dtype(dtype).size())) {
        *part = bytes.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte));
    }
    flow.splat(dtype, dims, bits)
}
