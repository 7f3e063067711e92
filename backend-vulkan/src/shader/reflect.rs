//! A shader's bindings, as a kernel's parameters.

use ebbtide_runtime_core::kernel::{Access, MAX_PARAMS, Param};
use ebbtide_runtime_core::{DType, Result, ensure, error};
use naga::valid::FunctionInfo;
use naga::{
    AddressSpace, ArraySize, Handle, Module, ResourceBinding, ScalarKind, StorageAccess, Type,
    TypeInner,
};

use crate::adapter::Adapter;

/// Scalar arguments that lie together in memory.
#[derive(Debug)]
pub(crate) struct Block {
    pub(crate) size: u32,
    /// The index of each argument, and its offset.
    pub(crate) fields: Vec<(usize, u32)>,
}

#[derive(Debug)]
pub(crate) enum Binding {
    /// An array argument, which must have the bytes that the shader takes for granted.
    Storage {
        argument: usize,
        min_size: u32,
    },
    Uniform(Block),
}

#[derive(Debug, Default)]
pub(crate) struct Layout {
    pub(crate) params: Vec<Param>,
    /// With their numbers in set 0.
    pub(crate) bindings: Vec<(u32, Binding)>,
    pub(crate) push_constants: Option<Block>,
    pub(crate) workgroup: [u32; 3],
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

/// For every type, the one dtype that all of it is made of, if there is one. Types come after their
/// parts, so this needs no recursion.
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

/// For every type, whether any of it is atomic.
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

/// The bytes of a type that bounds checks do not cover: all but a runtime-sized tail, or where they
/// `clamp`, all up to that tail's first element.
fn fixed_size(module: &Module, ty: Handle<Type>, clamp: bool) -> u32 {
    let is_open = |ty: Handle<Type>| {
        !clamp
            && matches!(module.types[ty].inner, TypeInner::Array { size: ArraySize::Dynamic, .. })
    };
    match &module.types[ty].inner {
        _ if is_open(ty) => 0,
        TypeInner::Struct { members, span } => {
            members.last().filter(|it| is_open(it.ty)).map_or(*span, |it| it.offset)
        }
        other => other.size(module.to_ctx()),
    }
}

impl Layout {
    /// Reads the bindings of an entry point: all the module's, or with several entry points those
    /// that it uses. With `renumber`, for a module that naga will write, it moves them all to set 0.
    ///
    /// It also says whether an index out of bounds must be clamped, not skipped: naga can do nothing
    /// else for atomics.
    pub(super) fn reflect(
        module: &mut Module,
        entry: &FunctionInfo,
        renumber: bool,
    ) -> Result<(Self, bool)> {
        let (only_entry, elements) = (module.entry_points.len() == 1, element_types(module));
        let globals = module
            .global_variables
            .iter()
            .filter(|(handle, _)| only_entry || !entry[*handle].is_empty());
        let mut globals: Vec<_> =
            globals.map(|(handle, global)| (handle, global.clone())).collect();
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

    /// Adds a scalar parameter for each component of `ty`, in order.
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

    /// Reads what is known only once overrides have their values.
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

    pub(super) fn check_limits(&self, adapter: &Adapter) -> Result<()> {
        let (limits, [x, y, z]) = (&adapter.limits, self.workgroup.map(u64::from));
        let uniforms = self.bindings.iter().filter_map(|(_, binding)| match binding {
            Binding::Uniform(block) => Some(u64::from(block.size)),
            Binding::Storage { .. } => None,
        });
        let (all, uniform_count) = (self.bindings.len() as u64, uniforms.clone().count() as u64);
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
