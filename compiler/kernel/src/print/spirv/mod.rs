//! Prints SPIR-V for Vulkan 1.2. This file has the structure of the code, `declarations` its types
//! and variables, `expressions` its arithmetic, and `matrices` its cooperative matrices.
//!
//! A driver may simplify floating-point arithmetic as if it were exact, unless each operation is
//! marked `NoContraction` and the entry point asks for `SignedZeroInfNanPreserve`. Both are needed.

mod declarations;
mod expressions;
mod matrices;

use std::collections::{BTreeSet, HashMap};

use ebbtide_runtime_core::{DType, Result, error};
use rspirv::binary::Assemble as _;
use rspirv::dr;
use rspirv::spirv::{
    AddressingModel, BuiltIn, Capability, ExecutionMode, ExecutionModel, FunctionControl,
    LoopControl, MemoryAccess, MemorySemantics, Op, Scope, SelectionControl, StorageClass, Word,
};

use crate::ir::{Instruction, Place, Space, Type};
use crate::kernel::Kernel;

type Printed<T = ()> = Result<T, dr::Error>;

/// The labels of a branch or a loop that has begun.
enum Block {
    /// `otherwise` is `None` once the alternative has begun.
    Branch {
        otherwise: Option<Word>,
        merge: Word,
    },
    Loop {
        header: Word,
        next: Word,
        merge: Word,
    },
}

/// One of the kernel's memories.
#[derive(Clone, Copy)]
struct Declared {
    variable: Word,
    /// It is 4 if the memory is an array of vectors, and otherwise 1.
    width: u32,
}

struct Printer<'k> {
    kernel: &'k Kernel,
    module: dr::Builder,
    /// The instruction set `GLSL.std.450`.
    glsl: Word,
    /// The widths of the floats that the kernel uses.
    float_widths: BTreeSet<u32>,
    capabilities: BTreeSet<Capability>,
    types: HashMap<DType, Word>,
    constants: HashMap<(Type, u64), Word>,
    /// The variables outside the function.
    interface: Vec<Word>,
    built_ins: HashMap<BuiltIn, Word>,
    memories: Vec<Declared>,
    /// The block of push constants, if there are scalars.
    scalars: Word,
    /// The result of each of the kernel's instructions so far.
    values: Vec<Word>,
    group_index: Word,
    thread_index: Word,
    blocks: Vec<Block>,
    /// The operands of the next instruction that takes matrices.
    matrices: Vec<matrices::Operand>,
}

/// Returns the bytes of a module whose entry point is called `entry`.
pub(crate) fn spirv(kernel: &Kernel, entry: &str) -> Result<Vec<u8>> {
    let mut module = dr::Builder::new();
    module.set_version(1, 5);
    let glsl = module.ext_inst_import("GLSL.std.450");
    let mut printer = Printer {
        kernel,
        module,
        glsl,
        float_widths: BTreeSet::new(),
        capabilities: BTreeSet::from([Capability::Shader]),
        types: HashMap::new(),
        constants: HashMap::new(),
        interface: Vec::new(),
        built_ins: HashMap::new(),
        memories: Vec::new(),
        scalars: 0,
        values: Vec::new(),
        group_index: 0,
        thread_index: 0,
        blocks: Vec::new(),
        matrices: Vec::new(),
    };
    let function =
        printer.function().map_err(|it| error!(Compile, "writing SPIR-V failed: {it}"))?;
    Ok(printer.finish(function, entry).into_iter().flat_map(u32::to_le_bytes).collect())
}

impl Printer<'_> {
    fn function(&mut self) -> Printed<Word> {
        let void = self.module.type_void();
        let signature = self.module.type_function(void, []);
        let function = self.module.begin_function(void, None, FunctionControl::NONE, signature)?;
        self.module.begin_block(None)?;
        self.declare_memories();
        self.declare_scalars();

        // A large launch has several rows of workgroups, and the last row may have some to spare.
        [self.thread_index, _] = self.built_in(BuiltIn::LocalInvocationId)?;
        let [column, row] = self.built_in(BuiltIn::WorkgroupId)?;
        let row_length = self.constant(Type::I32, self.kernel.groups_in_row());
        let row_start = self.operation(Op::IMul, Type::I32, &[row, row_length])?;
        self.group_index = self.operation(Op::IAdd, Type::I32, &[row_start, column])?;
        let groups = self.constant(Type::I32, self.kernel.groups);
        let is_needed = self.operation(Op::ULessThan, Type::Bool, &[self.group_index, groups])?;
        self.begin_branch(is_needed)?;
        for &instruction in &self.kernel.instructions {
            let value = self.instruction(instruction)?;
            self.values.push(value);
        }
        self.end_block()?;
        self.module.ret()?;
        self.module.end_function()?;
        Ok(function)
    }

    fn finish(mut self, function: Word, entry: &str) -> Vec<u32> {
        let model = self.memory_model();
        let module = &mut self.module;
        module.memory_model(AddressingModel::Logical, model);
        module.entry_point(ExecutionModel::GLCompute, function, entry, &self.interface);
        module.execution_mode(function, ExecutionMode::LocalSize, [self.kernel.threads, 1, 1]);
        for width in self.float_widths {
            self.capabilities.insert(Capability::SignedZeroInfNanPreserve);
            module.execution_mode(function, ExecutionMode::SignedZeroInfNanPreserve, [width]);
        }
        self.capabilities.into_iter().for_each(|it| module.capability(it));
        self.module.module().assemble()
    }

    /// Returns the instruction's result, or 0 if it has none.
    fn instruction(&mut self, instruction: Instruction) -> Printed<Word> {
        match instruction {
            Instruction::Let(ty, expr) => return self.expression(ty, expr),
            Instruction::Store(place, value) => self.store(place, self.values[value])?,
            Instruction::StoreFour(place, lanes) => {
                let (address, ty) = self.address_of_four(place)?;
                let vector =
                    self.module.composite_construct(ty, None, lanes.map(|it| self.values[it]))?;
                self.module.store(address, vector, self.flags(place.memory), [])?;
            }
            Instruction::Matrix(place, [pitch, _]) => self.matrices.push((place, pitch)),
            Instruction::Multiply(_) => unreachable!("the builder refuses it"),
            Instruction::Accumulate | Instruction::StoreSums => self.use_accumulator()?,
            Instruction::Barrier => {
                let mut semantics = MemorySemantics::ACQUIRE_RELEASE
                    | MemorySemantics::WORKGROUP_MEMORY
                    | MemorySemantics::UNIFORM_MEMORY;
                if self.has_matrices() {
                    semantics |= MemorySemantics::MAKE_AVAILABLE | MemorySemantics::MAKE_VISIBLE;
                }
                let semantics = self.constant(Type::I32, semantics.bits().into());
                let scope = self.constant(Type::I32, Scope::Workgroup as u64);
                self.module.control_barrier(scope, scope, semantics)?;
            }
            Instruction::If(condition) => self.begin_branch(self.values[condition])?,
            Instruction::Else => self.begin_alternative()?,
            Instruction::Loop => {
                let [header, body, next, merge] = [(); 4].map(|()| self.module.id());
                self.continue_at(header, header)?;
                self.module.loop_merge(merge, next, LoopControl::NONE, [])?;
                self.continue_at(body, body)?;
                self.blocks.push(Block::Loop { header, next, merge });
            }
            Instruction::BreakUnless(condition) => {
                let Some(&Block::Loop { merge, .. }) = self.blocks.last() else {
                    unreachable!("the builder puts a break only in a loop's own block")
                };
                let rest = self.module.id();
                self.module.branch_conditional(self.values[condition], rest, merge, [])?;
                self.module.begin_block(Some(rest))?;
            }
            Instruction::End => self.end_block()?,
        }
        Ok(0)
    }

    /// Jumps to `target`, and begins the code with the label `label`.
    fn continue_at(&mut self, target: Word, label: Word) -> Printed {
        self.module.branch(target)?;
        self.module.begin_block(Some(label)).map(drop)
    }

    fn begin_branch(&mut self, condition: Word) -> Printed {
        let [then, otherwise, merge] = [(); 3].map(|()| self.module.id());
        self.module.selection_merge(merge, SelectionControl::NONE)?;
        self.module.branch_conditional(condition, then, otherwise, [])?;
        self.blocks.push(Block::Branch { otherwise: Some(otherwise), merge });
        self.module.begin_block(Some(then)).map(drop)
    }

    /// Begins the alternative of the innermost block, if that is a branch which has none yet.
    fn begin_alternative(&mut self) -> Printed {
        if let Some(Block::Branch { otherwise, merge }) = self.blocks.last_mut()
            && let Some(label) = otherwise.take()
        {
            let merge = *merge;
            self.continue_at(merge, label)?;
        }
        Ok(())
    }

    fn end_block(&mut self) -> Printed {
        self.begin_alternative()?;
        match self.blocks.pop() {
            Some(Block::Branch { merge, .. }) => self.continue_at(merge, merge),
            Some(Block::Loop { header, next, merge }) => {
                self.continue_at(next, next)?;
                self.continue_at(header, merge)
            }
            None => unreachable!("the builder closes only blocks that it has opened"),
        }
    }

    /// The address of the element at `index` of a memory.
    fn address(&mut self, memory: usize, index: Word) -> Printed<Word> {
        let Declared { variable, width } = self.memories[memory];
        if self.kernel.memories[memory].space == Space::Variable {
            return Ok(variable);
        }
        let element = self.element_type(self.kernel.memories[memory].element);
        if width == 1 {
            return self.access(memory, element, &[index]);
        }
        let width = self.constant(Type::I32, width.into());
        let vector = self.operation(Op::UDiv, Type::I32, &[index, width])?;
        let lane = self.operation(Op::UMod, Type::I32, &[index, width])?;
        self.access(memory, element, &[vector, lane])
    }

    /// The address and the type of a vector.
    fn address_of_four(&mut self, place: Place) -> Printed<(Word, Word)> {
        let ty = self.vector_type(DType::F32, 4);
        Ok((self.access(place.memory, ty, &[self.values[place.index]])?, ty))
    }

    /// The address of the part of a memory's array that `indices` lead to, which is a `ty`.
    fn access(&mut self, memory: usize, ty: Word, indices: &[Word]) -> Printed<Word> {
        let class = declarations::storage_class(&self.kernel.memories[memory].space);
        let member = (class == StorageClass::StorageBuffer).then(|| self.constant(Type::I32, 0));
        let pointer = self.module.type_pointer(None, class, ty);
        let path = member.into_iter().chain(indices.iter().copied());
        self.module.access_chain(pointer, None, self.memories[memory].variable, path)
    }

    fn load(&mut self, ty: Type, place: Place) -> Printed<Word> {
        let mut index = self.values[place.index];
        let guard = place.guard.map(|it| self.values[it]);
        if let Some(guard) = guard {
            // A memory that is accessed has a first element, and reading that spares a branch.
            let first = self.constant(Type::I32, 0);
            index = self.operation(Op::Select, Type::I32, &[guard, index, first])?;
        }
        let address = self.address(place.memory, index)?;
        let element = self.kernel.memories[place.memory].element;
        let value = self.read(address, element, self.flags(place.memory))?;
        let Some(guard) = guard else { return Ok(value) };
        let zero = self.constant(ty, 0);
        self.operation(Op::Select, ty, &[guard, value, zero])
    }

    /// Loads an `element`, and converts it to the type that carries it.
    fn read(
        &mut self,
        address: Word,
        element: DType,
        flags: Option<MemoryAccess>,
    ) -> Printed<Word> {
        let stored_type = self.element_type(element);
        let stored = self.module.load(stored_type, None, address, flags, [])?;
        match declarations::conversion(element) {
            Some(op) => self.operation(op, Type::of(element), &[stored]),
            None => Ok(stored),
        }
    }

    fn store(&mut self, place: Place, mut value: Word) -> Printed {
        if let Some(guard) = place.guard {
            self.begin_branch(self.values[guard])?;
        }
        let element = self.kernel.memories[place.memory].element;
        if let Some(op) = declarations::conversion(element) {
            let stored_type = self.element_type(element);
            value = self.typed_operation(op, stored_type, &[value])?;
        }
        let address = self.address(place.memory, self.values[place.index])?;
        self.module.store(address, value, self.flags(place.memory), [])?;
        if place.guard.is_some() { self.end_block() } else { Ok(()) }
    }
}
