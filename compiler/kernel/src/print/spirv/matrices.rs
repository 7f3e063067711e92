//! Cooperative matrices. They need Vulkan's own memory model, in which an access has to say that
//! other threads may see it.

use ebbtide_runtime_core::DType;
use rspirv::spirv::{
    Capability, CooperativeMatrixLayout as Layout, CooperativeMatrixUse as Use, MemoryAccess,
    MemoryModel, Scope, Word,
};

use super::{Printed, Printer};
use crate::ir::{Place, Space, Type};

/// The first element of a matrix, and the distance between its rows.
pub(super) type Operand = (Place, u64);

impl Printer<'_> {
    pub(super) fn has_matrices(&self) -> bool {
        self.kernel.memories.iter().any(|it| matches!(it.space, Space::Accumulator(_)))
    }

    pub(super) fn memory_model(&mut self) -> MemoryModel {
        if !self.has_matrices() {
            return MemoryModel::GLSL450;
        }
        self.module.extension("SPV_KHR_cooperative_matrix");
        self.capabilities.extend([
            Capability::CooperativeMatrixKHR,
            Capability::Float16,
            Capability::VulkanMemoryModel,
        ]);
        MemoryModel::Vulkan
    }

    /// The flags of an access to the memory with this index.
    pub(super) fn flags(&self, memory: usize) -> Option<MemoryAccess> {
        let space = &self.kernel.memories[memory].space;
        let is_seen = matches!(space, Space::Shared | Space::Output | Space::Result);
        (is_seen && self.has_matrices()).then_some(MemoryAccess::NON_PRIVATE_POINTER)
    }

    pub(super) fn matrix_type(&mut self, [rows, columns, depth]: [u32; 3], usage: Use) -> Word {
        let (element, sides) = match usage {
            Use::MatrixAKHR => (self.module.type_float(16, None), [rows, depth]),
            Use::MatrixBKHR => (self.module.type_float(16, None), [depth, columns]),
            Use::MatrixAccumulatorKHR => (self.element_type(DType::F32), [rows, columns]),
        };
        let [scope, rows, columns, usage] =
            [Scope::Subgroup as u32, sides[0], sides[1], usage as u32]
                .map(|it| self.constant(Type::I32, it.into()));
        self.module.type_cooperative_matrix_khr(element, scope, rows, columns, usage)
    }

    /// The address, the layout and the stride of an operand.
    fn locate(&mut self, (place, pitch): Operand, layout: Layout) -> Printed<[Word; 3]> {
        let address = self.address(place.memory, self.values[place.index])?;
        Ok([address, self.constant(Type::I32, layout as u64), self.constant(Type::I32, pitch)])
    }

    /// Does an `Accumulate` or a `StoreSums`, whose operands have just been passed.
    pub(super) fn use_accumulator(&mut self) -> Printed {
        let operands = std::mem::take(&mut self.matrices);
        let memory = operands[0].0.memory;
        let Space::Accumulator(size) = self.kernel.memories[memory].space else {
            unreachable!("the builder passes the accumulator first")
        };
        let variable = self.memories[memory].variable;
        let ty = self.matrix_type(size, Use::MatrixAccumulatorKHR);
        let sums = self.module.load(ty, None, variable, None, [])?;
        let flags = Some(MemoryAccess::NON_PRIVATE_POINTER);
        let [_, lhs, rhs] = operands[..] else {
            let [address, layout, stride] = self.locate(operands[1], Layout::RowMajorKHR)?;
            let stride = Some(stride);
            return self.module.cooperative_matrix_store_khr(
                address,
                sums,
                layout,
                stride,
                flags,
                [],
            );
        };
        let mut load = |operand, usage, layout| {
            let ty = self.matrix_type(size, usage);
            let [address, layout, stride] = self.locate(operand, layout)?;
            self.module.cooperative_matrix_load_khr(
                ty,
                None,
                address,
                layout,
                Some(stride),
                flags,
                [],
            )
        };
        let lhs = load(lhs, Use::MatrixAKHR, Layout::RowMajorKHR)?;
        let rhs = load(rhs, Use::MatrixBKHR, Layout::ColumnMajorKHR)?;
        let sums = self.module.cooperative_matrix_mul_add_khr(ty, None, lhs, rhs, sums, None)?;
        self.module.store(variable, sums, None, [])
    }
}
