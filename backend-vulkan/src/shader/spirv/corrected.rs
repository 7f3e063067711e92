//! Rewrites a shader to take its grid and the lengths of its arrays from the host.
//!
//! Note [Corrected launches]: two kinds of launch cannot be described to Vulkan as they are.
//!
//! - A device may allow only 65,535 workgroups along an axis. A longer row is *folded* into a
//!   rectangle, which has a few workgroups too many.
//! - A binding cannot be empty, and some drivers round its length up to four bytes. The shader
//!   would then see an element that does not exist, and its bounds checks would let it be read.
//!
//! Such a launch runs a second pipeline, with a rewritten shader and one more uniform block, the
//! *corrections*. A new entry function works out the built-in variables that the true grid would
//! have, and calls the old one unless its workgroup is one too many. Each query of an array's
//! length becomes a read of the corrections. All other launches run the shader as it was written.

use std::collections::HashMap;

use ebbtide_runtime_core::{Result, error};
use rspirv::spirv::{BuiltIn, Decoration, ExecutionModel, Op, StorageClass};

use super::module::{EntryPoint, Id, Instruction, Module, Writer, encode, invalid};
use crate::shader::layout::{Binding, Layout};

/// The corrections are 32-bit words. The first three count the true grid's workgroups. The next is
/// the length of a folded row, or 0. Then comes the answer to each [`LengthQuery`].
const GRID_WORDS: usize = 4;

/// A shader's question of how many elements the last array of a buffer has.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LengthQuery {
    /// The index of the argument that the buffer is bound to.
    pub(crate) argument: usize,
    offset: u32,
    stride: u32,
}

impl LengthQuery {
    /// The answer for an argument of `bytes` bytes.
    #[inline]
    pub(crate) fn answer(self, bytes: u64) -> u32 {
        (bytes.saturating_sub(self.offset.into()) / u64::from(self.stride)) as u32
    }

    /// What `instruction` asks, if it asks for the length of a binding with one buffer.
    fn of(module: &Module<'_>, layout: &Layout, instruction: &Instruction<'_>) -> Option<Self> {
        let (Op::ArrayLength, &[variable, member]) = (instruction.op, instruction.operands) else {
            return None;
        };
        let number = module.decoration(variable, Decoration::Binding)?;
        let (_, Binding::Storage { argument, .. }) =
            layout.bindings.iter().find(|(it, _)| *it == number)?
        else {
            return None;
        };
        let (_, block) = module.target_of(variable).ok()?;
        let array = *block.operands.get(member as usize)?;
        Some(Self {
            argument: *argument,
            offset: module.member_decoration(block.id, member as usize, Decoration::Offset)?,
            stride: module.decoration(array, Decoration::ArrayStride).filter(|&it| it > 0)?,
        })
    }
}

/// The distinct queries of the module `words`, in the order that the corrections answer them.
pub(in crate::shader) fn length_queries(
    words: &[u32],
    layout: &Layout,
) -> Result<Vec<LengthQuery>> {
    Ok(queries_of(&Module::parse(words)?, layout))
}

fn queries_of(module: &Module<'_>, layout: &Layout) -> Vec<LengthQuery> {
    let queries = module.all(Op::ArrayLength).filter_map(|it| LengthQuery::of(module, layout, it));
    let mut queries: Vec<_> = queries.collect();
    queries.sort_unstable();
    queries.dedup();
    queries
}

/// What is added to a module, section by section.
struct Additions<'a> {
    module: &'a Module<'a>,
    /// The new module. Until the additions are complete, it only gives out ids.
    out: Writer,
    decorations: Vec<u32>,
    declarations: Vec<u32>,
    /// The new entry function.
    code: Vec<u32>,
    /// The new variables that hold built-in values.
    inputs: Vec<Id>,
    uint: Id,
}

/// The variable that holds the corrections.
struct Corrections {
    variable: Id,
    /// The type of a pointer to one word.
    word_pointer: Id,
    /// The constant that is each word's index.
    indices: Vec<Id>,
}

impl Corrections {
    /// The instructions that load the word `index`, whose type is `ty`, as the result `id`.
    fn load(&self, out: &mut Writer, index: usize, ty: Id, id: Id) -> Vec<u32> {
        let pointer = out.new_id();
        let mut words = Vec::new();
        let operands = [self.word_pointer, pointer, self.variable, self.indices[index]];
        encode(&mut words, Op::AccessChain, &operands);
        encode(&mut words, Op::Load, &[ty, id, pointer]);
        words
    }
}

impl Additions<'_> {
    /// Declares a new type.
    fn new_type(&mut self, op: Op, operands: &[u32]) -> Id {
        let id = self.out.new_id();
        encode(&mut self.declarations, op, &[&[id], operands].concat());
        id
    }

    /// Finds or declares a scalar or vector type. A module may not declare one twice.
    fn only_type(&mut self, op: Op, operands: &[u32]) -> Id {
        let old = self.module.all(op).find(|it| it.operands == operands).map(|it| it.id);
        old.unwrap_or_else(|| self.new_type(op, operands))
    }

    /// Declares a constant or a variable.
    fn declare(&mut self, op: Op, ty: Id, operands: &[u32]) -> Id {
        let id = self.out.new_id();
        encode(&mut self.declarations, op, &[&[ty, id], operands].concat());
        id
    }

    fn variable(&mut self, class: StorageClass, ty: Id) -> Id {
        let pointer = self.new_type(Op::TypePointer, &[class as u32, ty]);
        self.declare(Op::Variable, pointer, &[class as u32])
    }

    fn decorate(&mut self, id: Id, decoration: Decoration, operands: &[u32]) {
        let operands = [&[id, decoration as u32], operands].concat();
        encode(&mut self.decorations, Op::Decorate, &operands);
    }

    /// Adds an instruction with a result to the new entry function.
    fn compute(&mut self, op: Op, ty: Id, operands: &[u32]) -> Id {
        let id = self.out.new_id();
        encode(&mut self.code, op, &[&[ty, id], operands].concat());
        id
    }

    /// Declares an input for `built_in`, and loads it.
    fn load_built_in(&mut self, built_in: u32, ty: Id) -> Id {
        let variable = self.variable(StorageClass::Input, ty);
        self.decorate(variable, Decoration::BuiltIn, &[built_in]);
        self.inputs.push(variable);
        self.compute(Op::Load, ty, &[variable])
    }

    /// Declares corrections of `count` words, as the binding `number`.
    fn corrections(&mut self, count: usize, number: u32) -> Corrections {
        let block = self.new_type(Op::TypeStruct, &vec![self.uint; count]);
        self.decorate(block, Decoration::Block, &[]);
        let mut indices = Vec::new();
        for index in 0..count as u32 {
            let offset = [block, index, Decoration::Offset as u32, 4 * index];
            encode(&mut self.decorations, Op::MemberDecorate, &offset);
            indices.push(self.declare(Op::Constant, self.uint, &[index]));
        }
        let variable = self.variable(StorageClass::Uniform, block);
        self.decorate(variable, Decoration::DescriptorSet, &[0]);
        self.decorate(variable, Decoration::Binding, &[number]);
        let word_pointer =
            self.new_type(Op::TypePointer, &[StorageClass::Uniform as u32, self.uint]);
        Corrections { variable, word_pointer, indices }
    }

    /// Works out the built-in variables of the true grid. Returns the value of each, of the type
    /// `vector`, and whether this workgroup is part of that grid.
    fn unfold(
        &mut self,
        corrections: &Corrections,
        workgroup: [u32; 3],
        vector: Id,
    ) -> (HashMap<u32, Id>, Id) {
        let uint = self.uint;
        let [count_x, count_y, count_z, row] = [0, 1, 2, 3].map(|index| {
            let id = self.out.new_id();
            self.code.extend(corrections.load(&mut self.out, index, uint, id));
            id
        });
        let folded = self.load_built_in(BuiltIn::WorkgroupId as u32, vector);
        let local = self.load_built_in(BuiltIn::LocalInvocationId as u32, vector);
        let [x, y, z] =
            [0, 1, 2].map(|axis| self.compute(Op::CompositeExtract, uint, &[folded, axis]));
        // In a folded grid `count_y` is 1, and in any other `row` is 0.
        let earlier = self.compute(Op::IMul, uint, &[y, row]);
        let x = self.compute(Op::IAdd, uint, &[earlier, x]);
        let y = self.compute(Op::UMod, uint, &[y, count_y]);
        let group = self.compute(Op::CompositeConstruct, vector, &[x, y, z]);
        let counts = self.compute(Op::CompositeConstruct, vector, &[count_x, count_y, count_z]);
        let size = workgroup.map(|it| self.declare(Op::Constant, uint, &[it]));
        let size = self.declare(Op::ConstantComposite, vector, &size);
        let first = self.compute(Op::IMul, vector, &[group, size]);
        let global = self.compute(Op::IAdd, vector, &[first, local]);
        let boolean = self.only_type(Op::TypeBool, &[]);
        let values = [
            (BuiltIn::WorkgroupId as u32, group),
            (BuiltIn::NumWorkgroups as u32, counts),
            (BuiltIn::LocalInvocationId as u32, local),
            (BuiltIn::GlobalInvocationId as u32, global),
        ];
        (values.into(), self.compute(Op::ULessThan, boolean, &[x, count_x]))
    }

    /// Writes the new entry function, and returns its id. The inputs of the old `entry` become
    /// private variables, which the new one sets.
    fn entry_function(
        &mut self,
        entry: &EntryPoint<'_>,
        corrections: &Corrections,
        workgroup: [u32; 3],
    ) -> Result<Id> {
        let module = self.module;
        let old = module.definition(entry.function)?;
        let function = self.compute(Op::Function, old.ty, old.operands);
        let [start, call, end] = [(); 3].map(|()| self.out.new_id());
        encode(&mut self.code, Op::Label, &[start]);
        let vector = self.only_type(Op::TypeVector, &[self.uint, 3]);
        let (values, is_inside) = self.unfold(corrections, workgroup, vector);
        for &variable in entry.interface {
            let (StorageClass::Input, ty) = module.target_of(variable)? else { continue };
            let built_in = module.decoration(variable, Decoration::BuiltIn).ok_or_else(|| {
                error!(Unsupported, "this launch needs each built-in to be a variable of its own")
            })?;
            let value = match values.get(&built_in) {
                Some(&value) if ty.id == vector => value,
                Some(&value) => self.compute(Op::Bitcast, ty.id, &[value]),
                None => self.load_built_in(built_in, ty.id),
            };
            encode(&mut self.code, Op::Store, &[variable, value]);
        }
        encode(&mut self.code, Op::SelectionMerge, &[end, 0]);
        encode(&mut self.code, Op::BranchConditional, &[is_inside, call, end]);
        encode(&mut self.code, Op::Label, &[call]);
        self.compute(Op::FunctionCall, old.ty, &[entry.function]);
        encode(&mut self.code, Op::Branch, &[end]);
        encode(&mut self.code, Op::Label, &[end]);
        encode(&mut self.code, Op::Return, &[]);
        encode(&mut self.code, Op::FunctionEnd, &[]);
        Ok(function)
    }
}

/// Rewrites the entry point `entry` of the module `words` for corrected launches. It is the only
/// entry point of the result, and reads the corrections from [`Layout::spare_binding`].
pub(in crate::shader) fn rewrite(words: &[u32], entry: &str, layout: &Layout) -> Result<Vec<u32>> {
    let module = Module::parse(words)?;
    let entry = (module.entry_points().find(|it| it.name == entry))
        .ok_or_else(|| invalid("its entry point is missing"))?;
    let queries = queries_of(&module, layout);
    let mut new = Additions {
        module: &module,
        out: module.writer(),
        decorations: Vec::new(),
        declarations: Vec::new(),
        code: Vec::new(),
        inputs: Vec::new(),
        uint: 0,
    };
    new.uint = new.only_type(Op::TypeInt, &[32, 0]);
    let corrections = new.corrections(GRID_WORDS + queries.len(), layout.spare_binding());
    let function = new.entry_function(&entry, &corrections, layout.workgroup)?;
    let Additions { mut out, mut decorations, mut declarations, code, inputs, .. } = new;

    // From SPIR-V 1.4 on, an entry point lists all its variables, and not only its inputs.
    let mut interface = inputs;
    if module.version() >= (1, 4) {
        interface.extend(entry.interface.iter().chain([&corrections.variable]));
    }
    let compute = ExecutionModel::GLCompute as u32;
    let mut declaration = Some([&[compute, function], entry.name_words, &interface].concat());
    let is_input = |it: &Instruction<'_>| it.storage_class() == Some(StorageClass::Input);
    for instruction in &module.instructions {
        let &Instruction { op, ty, id, operands, .. } = instruction;
        // Each list is empty once it has been placed.
        if op.is_annotation() || op.is_type() {
            out.words.append(&mut decorations);
        } else if op == Op::Function {
            out.words.append(&mut declarations);
        }
        match op {
            Op::EntryPoint => declaration.take().into_iter().for_each(|it| out.push(op, &it)),
            Op::ExecutionMode | Op::ExecutionModeId if operands[0] != entry.function => {}
            Op::ExecutionMode | Op::ExecutionModeId => {
                out.push(op, &[&[function], &operands[1..]].concat());
            }
            Op::Decorate if module.definition(operands[0]).is_ok_and(is_input) => {}
            _ if is_input(instruction) => {
                let private = StorageClass::Private as u32;
                out.copy_with(instruction, &[&[private], &operands[1..]].concat());
            }
            _ if let Some(query) = LengthQuery::of(&module, layout, instruction) => {
                let index = GRID_WORDS + queries.partition_point(|it| *it < query);
                let load = corrections.load(&mut out, index, ty, id);
                out.words.extend(load);
            }
            _ => out.copy(instruction),
        }
    }
    out.words.extend(code);
    Ok(out.words)
}
