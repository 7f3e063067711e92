//! Derives a kernel's parameters from a shader's bindings, and checks them against a device's
//! limits.
//!
//! A storage buffer becomes one array parameter. A uniform block, or the block of push constants,
//! becomes one scalar parameter for each of its components. The [`Layout`] tells a launch where
//! each argument goes.

use ebbtide_runtime_core::kernel::{Access, MAX_PARAMS, Param};
use ebbtide_runtime_core::{DType, Result, ensure, error};
use naga::valid::FunctionInfo;
use naga::{
    AddressSpace, ArraySize, Handle, Module, ResourceBinding, ScalarKind, StorageAccess, Type,
    TypeInner,
};

use crate::adapter::Adapter;

/// Scalar arguments that are packed together in memory: a uniform block, or the push constants.
#[derive(Debug)]
pub(crate) struct Block {
    /// The size in bytes, a multiple of four.
    pub(crate) size: u32,
    /// The index of each argument, and its offset in the block.
    pub(crate) fields: Vec<(usize, u32)>,
}

/// What a launch binds to one slot of the kernel's descriptor set.
#[derive(Debug)]
pub(crate) enum Binding {
    /// A storage buffer, which is bound to an array argument.
    Storage {
        /// The index of the argument.
        argument: usize,
        /// The fewest bytes that the argument may have. The shader accesses that many unchecked.
        min_size: u32,
    },
    Uniform(Block),
}

/// A kernel's parameters, where their arguments go, and the shape of its workgroups.
#[derive(Debug, Default)]
pub(crate) struct Layout {
    pub(crate) params: Vec<Param>,
    /// Each binding, with its number in descriptor set 0, the only set.
    pub(crate) bindings: Vec<(u32, Binding)>,
    pub(crate) push_constants: Option<Block>,
    /// The number of invocations along each axis of a workgroup.
    pub(crate) workgroup: [u32; 3],
    /// The bytes of workgroup memory that the shader declares.
    pub(super) shared_bytes: u64,
}

fn dtype(scalar: naga::Scalar) -> Option<DType> {
    let family: &[_] = match scalar.kind {
        ScalarKind::Sint => &[DType::I16, DType::I32, DType::I64],
        ScalarKind::Uint => &[DType::U16, DType::U32, DType::U64],
        ScalarKind::Float => &[DType::F16, DType::F32, DType::F64],
        _ => &[],
    };
    family.iter().copied().find(|dtype| dtype.size() == usize::from(scalar.width))
}

/// For each of the module's types, by index, the dtype of its elements if they all have the same
/// one. naga lists a type after its parts, so this needs no recursion.
fn element_types(module: &Module) -> Vec<Option<DType>> {
    let mut found = Vec::<Option<DType>>::new();
    for (_, ty) in module.types.iter() {
        found.push(match &ty.inner {
            TypeInner::Atomic(scalar) => dtype(*scalar),
            TypeInner::Array { base, .. } => found[base.index()],
            TypeInner::Struct { members, .. } => {
                let parts = members.iter().map(|member| found[member.ty.index()]);
                parts.reduce(|a, b| a.filter(|_| a == b)).flatten()
            }
            other => other.scalar().and_then(dtype),
        });
    }
    found
}

/// For each of the module's types, by index, whether it is or contains an atomic.
fn atomic_types(module: &Module) -> Vec<bool> {
    let mut found = Vec::<bool>::new();
    for (_, ty) in module.types.iter() {
        found.push(match &ty.inner {
            TypeInner::Array { base, .. } => found[base.index()],
            TypeInner::Struct { members, .. } => members.iter().any(|it| found[it.ty.index()]),
            other => matches!(other, TypeInner::Atomic(_)),
        });
    }
    found
}

/// Returns how many bytes a buffer of type `ty` must have, because bounds checks do not protect
/// them.
///
/// That is everything before a final array whose length is set at run time. If the checks `clamp`
/// an index, they send it to an element that has to exist, so that array's first element counts
/// too.
fn fixed_size(module: &Module, ty: Handle<Type>, clamp: bool) -> u32 {
    let may_be_empty = |ty: Handle<Type>| {
        !clamp
            && matches!(module.types[ty].inner, TypeInner::Array { size: ArraySize::Dynamic, .. })
    };
    match &module.types[ty].inner {
        _ if may_be_empty(ty) => 0,
        TypeInner::Struct { members, span } => {
            members.last().filter(|it| may_be_empty(it.ty)).map_or(*span, |it| it.offset)
        }
        other => other.size(module.to_ctx()),
    }
}

impl Layout {
    /// Reads the layout of the entry point `entry`. It takes all the module's bindings if it is the
    /// only entry point, and otherwise just those that it uses.
    ///
    /// Pass `renumber` for a module that naga will write out. Its bindings are then moved to set 0,
    /// and numbered from zero.
    ///
    /// The second result says whether bounds checks must clamp an index, where they would otherwise
    /// skip the access. That is so for a shader with atomics, for which naga can only clamp.
    pub(super) fn reflect(
        module: &mut Module,
        entry: &FunctionInfo,
        renumber: bool,
    ) -> Result<(Self, bool)> {
        let only_entry = module.entry_points.len() == 1;
        let elements = element_types(module);
        let globals = module
            .global_variables
            .iter()
            .filter(|(handle, _)| only_entry || !entry[*handle].is_empty());
        let mut globals: Vec<_> =
            globals.map(|(handle, global)| (handle, global.clone())).collect();
        // This is the order of the parameters: by group and number, and then the push constants.
        globals.sort_by_key(|(_, global)| (global.binding.is_none(), global.binding));

        let atomic = atomic_types(module);
        let clamps = renumber && globals.iter().any(|(_, global)| atomic[global.ty.index()]);
        let mut layout = Self::default();
        for (handle, global) in globals {
            let name = global.name.as_deref().unwrap_or("(unnamed)");
            let is_many = matches!(module.types[global.ty].inner, TypeInner::BindingArray { .. });
            let binding = match global.space {
                AddressSpace::Private | AddressSpace::WorkGroup => continue,
                AddressSpace::Storage { access } if !is_many => {
                    let writes = access.intersects(StorageAccess::STORE | StorageAccess::ATOMIC);
                    let access = if writes { Access::ReadWrite } else { Access::Read };
                    layout.params.push(Param::array(elements[global.ty.index()], access));
                    Binding::Storage {
                        argument: layout.params.len() - 1,
                        min_size: fixed_size(module, global.ty, clamps),
                    }
                }
                AddressSpace::Uniform => Binding::Uniform(layout.block(module, global.ty, name)?),
                AddressSpace::Immediate => {
                    ensure!(
                        layout.push_constants.is_none(),
                        Compile,
                        "`{name}` is a second block of push constants"
                    );
                    layout.push_constants = Some(layout.block(module, global.ty, name)?);
                    continue;
                }
                _ => return Err(error!(Unsupported, "`{name}` is neither a buffer nor a uniform")),
            };
            let mut place = global.binding.unwrap_or(ResourceBinding { group: 0, binding: 0 });
            if renumber {
                place = ResourceBinding { group: 0, binding: layout.bindings.len() as u32 };
                module.global_variables[handle].binding = Some(place);
            }
            let is_free =
                place.group == 0 && layout.bindings.iter().all(|it| it.0 != place.binding);
            ensure!(is_free, Unsupported, "`{name}` needs a binding of its own in set 0");
            layout.bindings.push((place.binding, binding));
        }
        Ok((layout, clamps))
    }

    /// Adds a scalar parameter for each component of `ty`, in order, and returns the block that
    /// packs them. `name` is the variable's name, for error messages.
    fn block(&mut self, module: &Module, ty: Handle<Type>, name: &str) -> Result<Block> {
        let mut block = Block {
            size: module.types[ty].inner.size(module.to_ctx()).next_multiple_of(4),
            fields: Vec::new(),
        };
        let mut left = vec![(ty, 0)];
        while let Some((ty, offset)) = left.pop() {
            let (scalar, count) = match &module.types[ty].inner {
                TypeInner::Struct { members, .. } => {
                    left.extend(
                        members.iter().rev().map(|member| (member.ty, offset + member.offset)),
                    );
                    continue;
                }
                TypeInner::Scalar(scalar) => (dtype(*scalar), 1),
                TypeInner::Vector { size, scalar } => (dtype(*scalar), *size as u32),
                _ => (None, 0),
            };
            let dtype = scalar.ok_or_else(|| {
                error!(Unsupported, "the uniform `{name}` has more than scalars and vectors; make it a storage buffer")
            })?;
            for component in 0..count {
                block.fields.push((self.params.len(), offset + component * dtype.size() as u32));
                self.params.push(Param::Scalar(dtype));
            }
            ensure!(
                self.params.len() <= MAX_PARAMS,
                LimitExceeded,
                "a shader has over {MAX_PARAMS} parameters"
            );
        }
        Ok(block)
    }

    /// Reads the workgroup's size and memory. Both may depend on `override` constants, so those
    /// must already have their values.
    pub(super) fn measure_workgroup(&mut self, module: &Module, entry: &str) {
        let entry = module.entry_points.iter().find(|it| it.name == entry);
        self.workgroup = entry.map_or([1; 3], |entry| entry.workgroup_size);
        let shared =
            module.global_variables.iter().filter(|(_, it)| it.space == AddressSpace::WorkGroup);
        let size = |ty: Handle<Type>| {
            u64::from(module.types[ty].inner.size(module.to_ctx())).next_multiple_of(16)
        };
        self.shared_bytes = shared.map(|(_, global)| size(global.ty)).sum();
    }

    /// Refuses a device whose limits the shader passes.
    pub(super) fn check_limits(&self, adapter: &Adapter) -> Result<()> {
        let limits = &adapter.limits;
        let [x, y, z] = self.workgroup.map(u64::from);
        let uniforms = self.bindings.iter().filter_map(|(_, binding)| match binding {
            Binding::Uniform(block) => Some(u64::from(block.size)),
            Binding::Storage { .. } => None,
        });
        let all = self.bindings.len() as u64;
        let uniform_count = uniforms.clone().count() as u64;
        let pushed = self.push_constants.as_ref();
        let needs = [
            ("workgroup size in x", x, limits.max_compute_work_group_size[0]),
            ("workgroup size in y", y, limits.max_compute_work_group_size[1]),
            ("workgroup size in z", z, limits.max_compute_work_group_size[2]),
            (
                "workgroup size",
                (x * y).saturating_mul(z),
                limits.max_compute_work_group_invocations,
            ),
            ("bytes of workgroup memory", self.shared_bytes, limits.max_compute_shared_memory_size),
            (
                "storage buffers",
                all - uniform_count,
                limits.max_per_stage_descriptor_storage_buffers,
            ),
            ("uniform blocks", uniform_count, limits.max_per_stage_descriptor_uniform_buffers),
            ("bindings", all, limits.max_per_stage_resources),
            (
                "bytes in a uniform block",
                uniforms.max().unwrap_or(0),
                limits.max_uniform_buffer_range,
            ),
            (
                "bytes of push constants",
                pushed.map_or(0, |it| it.size.into()),
                limits.max_push_constants_size,
            ),
        ];
        let name = &adapter.name;
        for (what, needed, most) in needs {
            ensure!(
                needed <= most.into(),
                LimitExceeded,
                "{what}: the shader has {needed}, and {name} allows {most}"
            );
        }
        let is_half = |&(index, _): &(usize, u32)| self.params[index] == Param::Scalar(DType::F16);
        let halves = pushed.is_some_and(|block| block.fields.iter().any(is_half));
        ensure!(
            !halves || adapter.features.push_constants16,
            Unsupported,
            "{name} has no f16 push constants"
        );
        Ok(())
    }
}
