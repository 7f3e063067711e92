//! The sizes and the elements of a module's types.
//!
//! A module lists a type after its parts, so one pass without recursion measures all of them.

use std::collections::HashMap;

use ebbtide_runtime_core::{DType, Result, ensure};
use rspirv::spirv::{Decoration, FPEncoding, Op};

use super::module::{Id, Instruction, Module, invalid};
use super::values::Values;

/// The dtype of `ty`, if it is a boolean or a number.
pub(super) fn scalar_dtype(ty: &Instruction<'_>) -> Option<DType> {
    Some(match (ty.op, ty.operands) {
        (Op::TypeBool, _) => DType::Bool,
        (Op::TypeInt, [8, 0]) => DType::U8,
        (Op::TypeInt, [16, 0]) => DType::U16,
        (Op::TypeInt, [32, 0]) => DType::U32,
        (Op::TypeInt, [64, 0]) => DType::U64,
        (Op::TypeInt, [8, 1]) => DType::I8,
        (Op::TypeInt, [16, 1]) => DType::I16,
        (Op::TypeInt, [32, 1]) => DType::I32,
        (Op::TypeInt, [64, 1]) => DType::I64,
        (Op::TypeFloat, [16]) => DType::F16,
        (Op::TypeFloat, [32]) => DType::F32,
        (Op::TypeFloat, [64]) => DType::F64,
        (Op::TypeFloat, &[_, encoding]) => match FPEncoding::from_u32(encoding)? {
            FPEncoding::BFloat16KHR => DType::Bf16,
            FPEncoding::Float8E4M3EXT => DType::F8E4M3Fn,
            FPEncoding::Float8E5M2EXT => DType::F8E5M2,
        },
        _ => return None,
    })
}

/// What is known of one type. Its numbers saturate.
#[derive(Clone, Copy, Default)]
pub(super) struct Summary {
    /// The dtype of its components, if they all have the same one.
    pub(super) dtype: Option<DType>,
    /// How many numbers and pointers it holds.
    pub(super) components: u64,
    /// Whether it is or holds an array or a matrix.
    pub(super) has_arrays: bool,
    /// Whether it holds an array whose length could not be worked out. That counts as 1 here.
    pub(super) is_inexact: bool,
    /// Its bytes in a buffer, by its offsets and strides. An array with no fixed length has none.
    pub(super) extent: u64,
    /// Its bytes in workgroup memory, where Vulkan counts by the rules of std430.
    pub(super) natural_size: u64,
    natural_alignment: u64,
}

impl Summary {
    fn scalar(dtype: DType) -> Self {
        let size = if dtype == DType::Bool { 4 } else { dtype.size() as u64 };
        let sizes = Self { extent: size, natural_size: size, ..Self::default() };
        Self { dtype: Some(dtype), components: 1, natural_alignment: size, ..sizes }
    }

    /// A row of `count` of this type, which in a buffer are `stride` bytes apart.
    fn repeated(self, count: u64, stride: u64) -> Self {
        Self {
            components: self.components.saturating_mul(count),
            extent: stride.saturating_mul(count),
            natural_size: self.align(self.natural_size).saturating_mul(count),
            ..self
        }
    }

    /// Rounds `offset` up to this type's alignment in workgroup memory.
    fn align(self, offset: u64) -> u64 {
        offset.checked_next_multiple_of(self.natural_alignment.max(1)).unwrap_or(u64::MAX)
    }
}

/// How a member of a struct lays out the matrices that it is or holds.
#[derive(Clone, Copy)]
pub(super) struct MatrixLayout {
    /// The bytes from one column to the next, or if `row_major` from one row to the next.
    pub(super) stride: u64,
    pub(super) row_major: bool,
}

impl MatrixLayout {
    pub(super) fn of_member(module: &Module<'_>, ty: Id, member: usize) -> Option<Self> {
        let decoration = |it| module.member_decoration(ty, member, it);
        Some(Self {
            stride: decoration(Decoration::MatrixStride)?.into(),
            row_major: decoration(Decoration::RowMajor).is_some(),
        })
    }
}

pub(super) struct Types(HashMap<Id, Summary>);

impl Types {
    pub(super) fn of(module: &Module<'_>, values: &Values) -> Result<Self> {
        let mut types = Self(HashMap::new());
        for mut ty in module.instructions.iter().filter(|it| it.op.is_type()) {
            // A struct may hold a pointer that is so far only announced.
            if ty.op == Op::TypeForwardPointer {
                module.pointee(ty.operands[0])?;
                ty = module.definition(ty.operands[0])?;
            }
            types.0.insert(ty.id, types.summarize(module, values, ty)?);
        }
        Ok(types)
    }

    pub(super) fn get(&self, ty: Id) -> Result<Summary> {
        let found = self.0.get(&ty).copied();
        found.ok_or_else(|| invalid(format_args!("the id {ty} is not a type where it is used")))
    }

    fn summarize(
        &self,
        module: &Module<'_>,
        values: &Values,
        ty: &Instruction<'_>,
    ) -> Result<Summary> {
        let operands = ty.operands;
        Ok(match ty.op {
            Op::TypePointer => Summary::scalar(DType::U64),
            Op::TypeVector => {
                let component = self.get(operands[0])?;
                let count = u64::from(operands[1]);
                let natural_alignment =
                    component.natural_alignment.saturating_mul(count.next_power_of_two());
                Summary { natural_alignment, ..component.repeated(count, component.extent) }
            }
            Op::TypeMatrix => {
                let column = self.get(operands[0])?;
                Summary { has_arrays: true, ..column.repeated(operands[1].into(), column.extent) }
            }
            Op::TypeArray => {
                let length = values.number(operands[1]);
                ensure!(
                    length.is_none_or(|it| (1..=i32::MAX as u64).contains(&it)),
                    Compile,
                    "the length of an array is not positive; check the shader's constants"
                );
                let element = self.get(operands[0])?;
                let stride = module.decoration(ty.id, Decoration::ArrayStride).unwrap_or(0);
                let array = element.repeated(length.unwrap_or(1), stride.into());
                let is_inexact = element.is_inexact || length.is_none();
                Summary { has_arrays: true, is_inexact, ..array }
            }
            Op::TypeRuntimeArray => {
                Summary { has_arrays: true, ..self.get(operands[0])?.repeated(0, 0) }
            }
            Op::TypeStruct => self.summarize_struct(module, ty)?,
            _ => scalar_dtype(ty).map(Summary::scalar).unwrap_or_default(),
        })
    }

    fn summarize_struct(&self, module: &Module<'_>, ty: &Instruction<'_>) -> Result<Summary> {
        let mut whole = Summary::default();
        for (index, &member) in ty.operands.iter().enumerate() {
            let part = self.get(member)?;
            let definition = module.definition(member)?;
            let extent = match MatrixLayout::of_member(module, ty.id, index) {
                Some(layout) if definition.op == Op::TypeMatrix => {
                    let rows = self.get(definition.operands[0])?.components;
                    let columns = definition.operands[1].into();
                    layout.stride.saturating_mul(if layout.row_major { rows } else { columns })
                }
                _ => part.extent,
            };
            let offset = module.member_decoration(ty.id, index, Decoration::Offset).unwrap_or(0);
            whole = Summary {
                dtype: part.dtype.filter(|_| index == 0 || whole.dtype == part.dtype),
                components: whole.components.saturating_add(part.components),
                has_arrays: whole.has_arrays || part.has_arrays,
                is_inexact: whole.is_inexact || part.is_inexact,
                extent: whole.extent.max(extent.saturating_add(offset.into())),
                natural_size: part.align(whole.natural_size).saturating_add(part.natural_size),
                natural_alignment: whole.natural_alignment.max(part.natural_alignment),
            };
        }
        Ok(Summary { natural_size: whole.align(whole.natural_size), ..whole })
    }
}
