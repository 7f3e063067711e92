//! A module's types, constants and variables, and the capabilities that they need.

use ebbtide_runtime_core::DType;
use rspirv::dr::{self, Operand};
use rspirv::spirv::{
    BuiltIn, Capability, CooperativeMatrixUse, Decoration, Op, StorageClass, Word,
};

use super::{Declared, Printed, Printer};
use crate::format::Kind;
use crate::ir::{Expr, Instruction, Memory, Space, Type};

pub(super) fn storage_class(space: &Space) -> StorageClass {
    match space {
        Space::Input | Space::Output | Space::Result => StorageClass::StorageBuffer,
        Space::Shared => StorageClass::Workgroup,
        Space::Local | Space::Variable | Space::Accumulator(_) => StorageClass::Function,
        Space::Table(_) => StorageClass::Private,
    }
}

/// The operation that converts either way between an element and the type that carries it.
pub(super) fn conversion(element: DType) -> Option<Op> {
    match element {
        DType::I8 | DType::I16 => Some(Op::SConvert),
        DType::U8 | DType::U16 => Some(Op::UConvert),
        DType::I32 | DType::I64 => Some(Op::Bitcast),
        _ => None,
    }
}

impl Printer<'_> {
    pub(super) fn value_type(&mut self, ty: Type) -> Word {
        self.element_type(match ty {
            Type::Bool => DType::Bool,
            Type::I32 => DType::U32,
            Type::I64 => DType::U64,
            Type::F32 => DType::F32,
            Type::F64 => DType::F64,
        })
    }

    /// Integers of under 32 bits are only loaded and stored, which more devices can do than compute
    /// with them.
    pub(super) fn element_type(&mut self, element: DType) -> Word {
        if let Some(&known) = self.types.get(&element) {
            return known;
        }
        let kind = Kind::of(element);
        self.capabilities.extend(match kind.bits() {
            8 => Some(Capability::StorageBuffer8BitAccess),
            16 => Some(Capability::StorageBuffer16BitAccess),
            64 if element == DType::F64 => Some(Capability::Float64),
            64 => Some(Capability::Int64),
            _ => None,
        });
        let id = match kind {
            Kind::Integer(integer) => self.module.type_int(integer.bits, integer.is_signed.into()),
            Kind::Float(float) => {
                self.float_widths.insert(float.bits);
                self.module.type_float(float.bits, None)
            }
            _ => self.module.type_bool(),
        };
        self.types.insert(element, id);
        id
    }

    pub(super) fn constant(&mut self, ty: Type, bits: u64) -> Word {
        if let Some(&known) = self.constants.get(&(ty, bits)) {
            return known;
        }
        let type_id = self.value_type(ty);
        let id = match ty.bits() {
            1 if bits == 1 => self.module.constant_true(type_id),
            1 => self.module.constant_false(type_id),
            32 => self.module.constant_bit32(type_id, bits as u32),
            _ => self.module.constant_bit64(type_id, bits),
        };
        self.constants.insert((ty, bits), id);
        id
    }

    fn variable(&mut self, class: StorageClass, pointee: Word, initial: Option<Word>) -> Word {
        let pointer = self.module.type_pointer(None, class, pointee);
        if class == StorageClass::Function {
            return self.module.variable(pointer, None, class, initial);
        }
        let id = self.module.id();
        let operands =
            [Operand::StorageClass(class)].into_iter().chain(initial.map(Operand::IdRef));
        let variable =
            dr::Instruction::new(Op::Variable, Some(pointer), Some(id), operands.collect());
        self.module.module_mut().types_global_values.push(variable);
        self.interface.push(id);
        id
    }

    /// A struct for a buffer or for push constants. Each member comes with its offset.
    fn block_type(&mut self, members: &[(Word, u32)]) -> Word {
        let block = self.module.id();
        self.module.type_struct_id(Some(block), members.iter().map(|it| it.0));
        self.module.decorate(block, Decoration::Block, []);
        for (member, &(_, offset)) in (0..).zip(members) {
            self.module.member_decorate(block, member, Decoration::Offset, [offset.into()]);
        }
        block
    }

    pub(super) fn declare_memories(&mut self) {
        let mut bindings = 0..;
        for (index, memory) in self.kernel.memories.iter().enumerate() {
            let width = if self.kernel.has_fours(index) { 4 } else { 1 };
            let variable = match memory.is_argument().then(|| bindings.next()).flatten() {
                Some(binding) => self.declare_buffer(memory, width, binding),
                None => self.declare_own_memory(memory, width),
            };
            let is_marked_at_each_use = self.flags(index).is_some();
            let is_written = memory.is_argument() && !memory.is_read_only();
            if is_written && !is_marked_at_each_use && self.passes_data_through(index) {
                self.module.decorate(variable, Decoration::Coherent, []);
            }
            self.memories.push(Declared { variable, width });
        }
    }

    /// Whether a thread may read from the memory with this index what another has written.
    fn passes_data_through(&self, memory: usize) -> bool {
        let reads = |instruction: &Instruction| match instruction {
            Instruction::Let(_, Expr::Load(it) | Expr::LoadFour(it)) => it.memory == memory,
            _ => false,
        };
        let instructions = &self.kernel.instructions;
        instructions.contains(&Instruction::Barrier) && instructions.iter().any(reads)
    }

    /// The type of an `element`, or of a vector of `width` of them.
    pub(super) fn vector_type(&mut self, element: DType, width: u32) -> Word {
        let scalar = self.element_type(element);
        if width == 1 { scalar } else { self.module.type_vector(scalar, width) }
    }

    /// The array's length is in its type, so the backend refuses a launch with a shorter one.
    fn declare_buffer(&mut self, memory: &Memory, width: u32, binding: u32) -> Word {
        let element = self.vector_type(memory.element, width);
        let array = self.module.id();
        if memory.len == 0 {
            self.module.type_runtime_array_id(Some(array), element);
        } else {
            let len = self.constant(Type::I32, memory.len / u64::from(width));
            self.module.type_array_id(Some(array), element, len);
        }
        let stride = memory.element.size() as u32 * width;
        self.module.decorate(array, Decoration::ArrayStride, [stride.into()]);
        let block = self.block_type(&[(array, 0)]);
        let variable = self.variable(StorageClass::StorageBuffer, block, None);
        self.module.decorate(variable, Decoration::DescriptorSet, [0u32.into()]);
        self.module.decorate(variable, Decoration::Binding, [binding.into()]);
        if memory.is_read_only() {
            self.module.member_decorate(block, 0, Decoration::NonWritable, []);
            self.module.decorate(variable, Decoration::NonWritable, []);
        }
        variable
    }

    fn declare_own_memory(&mut self, memory: &Memory, width: u32) -> Word {
        let mut pointee = self.vector_type(memory.element, width);
        if let Space::Accumulator(size) = memory.space {
            pointee = self.matrix_type(size, CooperativeMatrixUse::MatrixAccumulatorKHR);
        } else if memory.space != Space::Variable {
            // The type must be a new one, since an equal type of a buffer has a stride.
            let len = self.constant(Type::I32, memory.len / u64::from(width));
            let array = self.module.id();
            pointee = self.module.type_array_id(Some(array), pointee, len);
        }
        let initial = match &memory.space {
            Space::Shared => None,
            Space::Table(bits) => {
                let ty = Type::of(memory.element);
                let items: Vec<_> = bits.iter().map(|&it| self.constant(ty, it)).collect();
                Some(self.module.constant_composite(pointee, items))
            }
            _ => Some(self.module.constant_null(pointee)),
        };
        self.variable(storage_class(&memory.space), pointee, initial)
    }

    pub(super) fn declare_scalars(&mut self) {
        let mut members = Vec::new();
        let mut end = 0u32;
        for &dtype in &self.kernel.scalars {
            let offset = end.next_multiple_of(dtype.size() as u32);
            members.push((self.element_type(dtype), offset));
            end = offset + dtype.size() as u32;
        }
        if !members.is_empty() {
            let block = self.block_type(&members);
            self.scalars = self.variable(StorageClass::PushConstant, block, None);
        }
    }

    /// Reads a built-in integer that tells of subgroups.
    pub(super) fn subgroup_built_in(&mut self, name: BuiltIn) -> Printed<Word> {
        self.capabilities.insert(Capability::GroupNonUniform);
        let word = self.value_type(Type::I32);
        let variable = self.built_ins.get(&name).copied().unwrap_or_else(|| {
            let variable = self.variable(StorageClass::Input, word, None);
            self.module.decorate(variable, Decoration::BuiltIn, [Operand::BuiltIn(name)]);
            variable
        });
        self.built_ins.insert(name, variable);
        self.module.load(word, None, variable, None, [])
    }

    /// Reads the x and the y of a built-in vector.
    pub(super) fn built_in(&mut self, name: BuiltIn) -> Printed<[Word; 2]> {
        let word = self.value_type(Type::I32);
        let vector_type = self.module.type_vector(word, 3);
        let variable = self.variable(StorageClass::Input, vector_type, None);
        self.module.decorate(variable, Decoration::BuiltIn, [Operand::BuiltIn(name)]);
        let vector = self.module.load(vector_type, None, variable, None, [])?;
        let x = self.module.composite_extract(word, None, vector, [0])?;
        Ok([x, self.module.composite_extract(word, None, vector, [1])?])
    }
}
