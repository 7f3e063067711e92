//! Derives a kernel's [`Layout`] from a SPIR-V module.

use std::collections::{BTreeMap, HashMap};

use ebbtide_runtime_core::kernel::{Access, Param};
use ebbtide_runtime_core::{Result, ensure, error};
use rspirv::spirv::{BuiltIn, Decoration, ExecutionMode, MemoryAccess, Op, StorageClass};

use super::module::{EntryPoint, Id, Instruction, Module, invalid};
use super::types::{MatrixLayout, Types, scalar_dtype};
use super::values::Values;
use crate::shader::layout::{Binding, Block, Layout, MAX_ALIGNMENT, check_count, takes_array};

/// A variable of one binding. A binding may have several, to see its bytes as several types.
struct View {
    variable: Id,
    /// The struct that one buffer holds.
    block: Id,
    /// The number of buffers, which is 1 unless the variable is an array of them.
    count: u64,
    is_storage: bool,
}

/// A part of a block whose components have not been listed yet.
#[derive(Clone, Copy)]
struct Part {
    ty: Id,
    offset: u64,
    matrix: Option<MatrixLayout>,
}

struct Reflection<'a> {
    module: &'a Module<'a>,
    values: Values,
    types: Types,
    /// The alignment that the module assumes of addresses, for each type of pointer.
    alignments: HashMap<Id, u32>,
    layout: Layout,
}

/// Reads the layout of `entry`. It takes all the module's buffers if it is the only entry point,
/// and otherwise just those that it uses.
///
/// The layout numbers its bindings from zero. The second result has the number of each variable.
pub(super) fn reflect(
    module: &Module<'_>,
    entry: &EntryPoint<'_>,
) -> Result<(Layout, HashMap<Id, u32>)> {
    let values = Values::of(module);
    let types = Types::of(module, &values)?;
    let alignments = assumed_alignments(module);
    let mut found = Reflection { module, values, types, alignments, layout: Layout::default() };
    let used = module.used_by(entry.function)?;
    let only_entry = module.all(Op::EntryPoint).count() == 1;

    // This is the order of the parameters: by set and number, and then the push constants.
    let mut bindings = BTreeMap::<_, Vec<_>>::new();
    let mut pushed = Vec::new();
    let mut shared = Vec::new();
    for variable in module.all(Op::Variable) {
        let id = variable.id;
        let is_used = used.contains(&id);
        match variable.storage_class() {
            Some(StorageClass::StorageBuffer | StorageClass::Uniform) if is_used || only_entry => {
                let place = [Decoration::DescriptorSet, Decoration::Binding]
                    .map(|it| module.decoration(id, it).unwrap_or(0));
                bindings.entry(place).or_default().push(found.view(variable)?);
            }
            Some(StorageClass::PushConstant) if is_used || only_entry => pushed.push(variable),
            Some(StorageClass::Workgroup) if is_used => shared.push(module.target_of(id)?.1.id),
            Some(StorageClass::UniformConstant) if is_used => {
                let name = found.describe(id);
                return Err(error!(
                    Unsupported,
                    "{name} is neither a buffer nor a uniform; images and samplers are not supported"
                ));
            }
            _ => {}
        }
    }
    let mut numbers = HashMap::new();
    for (number, mut views) in (0..).zip(bindings.into_values()) {
        numbers.extend(views.iter().map(|view| (view.variable, number)));
        // Only the views that the shader uses say what it does with the buffer.
        if views.iter().any(|view| used.contains(&view.variable)) {
            views.retain(|view| used.contains(&view.variable));
        }
        found.add_binding(number, &views)?;
    }
    // A shader may declare several blocks of push constants, and can use only one.
    if let Some(variable) = pushed.iter().find(|it| used.contains(&it.id)).or(pushed.first()) {
        let block = found.block(module.target_of(variable.id)?.1.id, variable.id)?;
        found.layout.push_constants = Some(block);
    }
    found.layout.workgroup = found.workgroup_size(entry)?;
    found.layout.shared_bytes = found.shared_bytes(&shared)?;
    Ok((found.layout, numbers))
}

/// For each type of pointer, the largest alignment of a load or store through one, or through a
/// pointer to a part of its target.
fn assumed_alignments(module: &Module<'_>) -> HashMap<Id, u32> {
    // The type of the pointer that each chain of accesses starts from.
    let mut origins = HashMap::new();
    let mut alignments = HashMap::new();
    for instruction in &module.instructions {
        let origin = |origins: &HashMap<Id, Id>| {
            let pointer = instruction.operands[0];
            origins.get(&pointer).copied().or_else(|| Some(module.definition(pointer).ok()?.ty))
        };
        match (instruction.op, instruction.operands) {
            (
                Op::AccessChain
                | Op::InBoundsAccessChain
                | Op::PtrAccessChain
                | Op::CopyObject
                | Op::Bitcast,
                _,
            ) => {
                let ty = origin(&origins);
                origins.extend(ty.map(|ty| (instruction.id, ty)));
            }
            (Op::Load, &[_, access, alignment, ..])
            | (Op::Store, &[_, _, access, alignment, ..])
                if access & MemoryAccess::ALIGNED.bits() != 0 =>
            {
                let most = alignments.entry(origin(&origins).unwrap_or(0)).or_insert(1);
                *most = alignment.max(*most);
            }
            _ => {}
        }
    }
    alignments
}

impl Reflection<'_> {
    /// Names a variable in an error. GLSL's blocks often have a name only for their type.
    fn describe(&self, variable: Id) -> String {
        let of_type = || self.module.name(self.module.target_of(variable).ok()?.1.id);
        match self.module.name(variable).or_else(of_type) {
            Some(name) => format!("`{name}`"),
            None => format!("the variable %{variable}"),
        }
    }

    fn view(&self, variable: &Instruction<'_>) -> Result<View> {
        let (class, ty) = self.module.pointee(variable.ty)?;
        let (block, count) = match ty.op {
            Op::TypeArray => (ty.operands[0], self.values.number(ty.operands[1])),
            Op::TypeRuntimeArray => (ty.operands[0], None),
            _ => (ty.id, Some(1)),
        };
        let count = count.ok_or_else(|| {
            let name = self.describe(variable.id);
            error!(Unsupported, "{name} is an array of buffers with no length; give it one")
        })?;
        // Before SPIR-V 1.3, a storage buffer was a uniform with this decoration.
        let is_old_storage = self.module.decoration(block, Decoration::BufferBlock).is_some();
        let is_storage = class == StorageClass::StorageBuffer || is_old_storage;
        Ok(View { variable: variable.id, block, count, is_storage })
    }

    /// Whether `ty` is a struct of which no member may be written.
    fn is_read_only(&self, ty: &Instruction<'_>) -> bool {
        let decoration =
            |member| self.module.member_decoration(ty.id, member, Decoration::NonWritable);
        ty.op == Op::TypeStruct && (0..ty.operands.len()).all(|it| decoration(it).is_some())
    }

    /// Adds the binding `number`, which has at least one view, and a parameter for each of its
    /// buffers.
    fn add_binding(&mut self, number: u32, views: &[View]) -> Result<()> {
        let mut summaries = Vec::new();
        let mut access = Access::Read;
        for view in views {
            ensure!(
                view.is_storage == views[0].is_storage,
                Compile,
                "{} makes one binding both a uniform and a storage buffer",
                self.describe(view.variable)
            );
            summaries.push((view, self.types.get(view.block)?));
            let is_constant = self.module.decoration(view.variable, Decoration::NonWritable);
            if is_constant.is_none() && !self.is_read_only(self.module.definition(view.block)?) {
                access = Access::ReadWrite;
            }
        }
        summaries.sort_by_key(|(_, summary)| summary.extent);
        let (_, smallest) = summaries[0];
        let (view, largest) = summaries[summaries.len() - 1];
        let dtype =
            largest.dtype.filter(|_| summaries.iter().all(|it| it.1.dtype == largest.dtype));
        for _ in 0..views.iter().map(|it| it.count).fold(1, u64::max) {
            let binding = if view.is_storage {
                let argument = self.layout.add_param(Param::array(dtype, access))?;
                Binding::Storage { argument, min_size: narrow(smallest.extent)? }
            } else if takes_array(largest.components, largest.has_arrays) {
                let argument = self.layout.add_param(Param::array(dtype, Access::Read))?;
                Binding::UniformArray {
                    argument,
                    size: self.exact_size(view.block, view.variable)?,
                }
            } else {
                Binding::Uniform(self.block(view.block, view.variable)?)
            };
            self.layout.bindings.push((number, binding));
            // A uniform with no members adds no parameter, so its bindings are counted too.
            check_count(self.layout.bindings.len() as u64)?;
        }
        Ok(())
    }

    fn exact_size(&self, ty: Id, variable: Id) -> Result<u32> {
        let summary = self.types.get(ty)?;
        ensure!(
            !summary.is_inexact,
            Unsupported,
            "the length of an array in {} cannot be worked out from the shader's constants",
            self.describe(variable)
        );
        narrow(summary.extent)
    }

    /// Adds a parameter for each component of `ty`, in order, and returns the block that packs
    /// them. `variable` is named in errors.
    fn block(&mut self, ty: Id, variable: Id) -> Result<Block> {
        let size = self.exact_size(ty, variable)?;
        check_count(self.types.get(ty)?.components)?;
        let size = narrow(u64::from(size).max(1).next_multiple_of(4))?;
        let mut block = Block { size, fields: Vec::new() };
        let mut unread = vec![Part { ty, offset: 0, matrix: None }];
        while let Some(part) = unread.pop() {
            if self.types.get(part.ty)?.components == 0 {
                continue;
            }
            let ty = self.module.definition(part.ty)?;
            let argument = match scalar_dtype(ty) {
                Some(dtype) => self.layout.add_param(Param::Scalar(dtype))?,
                None if ty.op == Op::TypePointer => self.add_address(ty.id)?,
                None => {
                    unread.extend(self.parts_of(ty, part)?.into_iter().rev());
                    continue;
                }
            };
            block.fields.push((argument, narrow(part.offset)?));
        }
        Ok(block)
    }

    /// The members, elements, columns or components of `whole`, whose type is `ty`.
    fn parts_of(&self, ty: &Instruction<'_>, whole: Part) -> Result<Vec<Part>> {
        let module = self.module;
        if ty.op == Op::TypeStruct {
            let member = |(index, &member): (usize, &Id)| {
                let offset = module.member_decoration(ty.id, index, Decoration::Offset);
                let offset = whole.offset.saturating_add(offset.unwrap_or(0).into());
                Part { ty: member, offset, matrix: MatrixLayout::of_member(module, ty.id, index) }
            };
            return Ok(ty.operands.iter().enumerate().map(member).collect());
        }
        let element = self.types.get(ty.operands[0])?;
        let scalar_size = element.dtype.map_or(0, |it| it.size() as u64);
        let stride = match (ty.op, whole.matrix) {
            (Op::TypeArray, _) => module.decoration(ty.id, Decoration::ArrayStride).map(u64::from),
            (Op::TypeMatrix, None) => None,
            (Op::TypeMatrix, Some(MatrixLayout { stride, row_major: false }))
            | (Op::TypeVector, Some(MatrixLayout { stride, row_major: true })) => Some(stride),
            _ => Some(scalar_size),
        };
        let stride =
            stride.ok_or_else(|| invalid("an array or matrix in a block has no stride"))?;
        let part = |index: u64| {
            let offset = whole.offset.saturating_add(index * stride);
            Part { ty: ty.operands[0], offset, ..whole }
        };
        Ok((0..self.types.get(ty.id)?.components / element.components).map(part).collect())
    }

    /// Adds the array parameter for a member whose type is `pointer`, and returns its index.
    fn add_address(&mut self, pointer: Id) -> Result<usize> {
        let (_, target) = self.module.pointee(pointer)?;
        let access = if self.is_read_only(target) { Access::Read } else { Access::ReadWrite };
        let dtype = self.types.get(target.id)?.dtype;
        let argument = self.layout.add_param(Param::array(dtype, access))?;
        let alignment = self.alignments.get(&pointer).copied().unwrap_or(1);
        self.layout.addresses.push((argument, alignment.min(MAX_ALIGNMENT).next_power_of_two()));
        Ok(argument)
    }

    fn workgroup_size(&self, entry: &EntryPoint<'_>) -> Result<[u32; 3]> {
        let module = self.module;
        let evaluate = |ids: &[Id]| {
            let size = |&id: &Id| self.values.number(id)?.try_into().ok();
            ids.iter().map(size).collect::<Option<Vec<u32>>>()
        };
        let built_in = Some(BuiltIn::WorkgroupSize as u32);
        let mut constants = module.instructions.iter().filter(|it| it.op.is_constant());
        let constant =
            constants.find(|it| module.decoration(it.id, Decoration::BuiltIn) == built_in);
        let modes = module.all(Op::ExecutionMode).chain(module.all(Op::ExecutionModeId));
        let mut modes = modes.filter(|it| it.operands[0] == entry.function);
        // A constant that is marked as the size takes the place of any execution mode.
        let size = match constant {
            Some(constant) => self.values.parts(constant.id).and_then(evaluate),
            None => modes.find_map(|mode| match ExecutionMode::from_u32(mode.operands[1])? {
                ExecutionMode::LocalSize => Some(mode.operands[2..].to_vec()),
                ExecutionMode::LocalSizeId => evaluate(&mode.operands[2..]),
                _ => None,
            }),
        };
        let size = size.and_then(|size| <[u32; 3]>::try_from(size).ok());
        let size =
            size.ok_or_else(|| invalid("the size of its workgroups cannot be worked out"))?;
        ensure!(
            !size.contains(&0),
            Compile,
            "the size of a workgroup is {size:?}; check the shader's constants"
        );
        Ok(size)
    }

    /// The bytes that workgroup variables of these types take.
    fn shared_bytes(&self, types: &[Id]) -> Result<u64> {
        let mut total: u64 = 0;
        for &ty in types {
            let summary = self.types.get(ty)?;
            total = match self.module.decoration(ty, Decoration::Block) {
                // Blocks are views of the same memory.
                Some(_) => total.max(summary.extent),
                None => total.saturating_add(summary.natural_size.div_ceil(16).saturating_mul(16)),
            };
        }
        Ok(total)
    }
}

fn narrow(bytes: u64) -> Result<u32> {
    (bytes.try_into()).map_err(|_| error!(LimitExceeded, "a block of the shader has over 4 GiB"))
}
