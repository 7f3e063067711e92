//! Derives a kernel's [`Layout`] from the WGSL or GLSL that naga has parsed.

use ebbtide_runtime_core::kernel::{Access, Param};
use ebbtide_runtime_core::{DType, Result, ensure, error};
use naga::proc::Alignment;
use naga::valid::FunctionInfo;
use naga::{
    AddressSpace, ArraySize, Handle, Module, ResourceBinding, ScalarKind, StorageAccess, Type,
    TypeInner,
};

use super::layout::{Binding, Block, Layout, check_count, takes_array};

pub(super) fn dtype(scalar: naga::Scalar) -> Option<DType> {
    let family: &[_] = match scalar.kind {
        ScalarKind::Sint => &[DType::I16, DType::I32, DType::I64],
        ScalarKind::Uint => &[DType::U16, DType::U32, DType::U64],
        ScalarKind::Float => &[DType::F16, DType::F32, DType::F64],
        ScalarKind::Bool => &[DType::Bool],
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

/// The contents of a type whose size is fixed.
#[derive(Clone, Copy, Default)]
struct Contents {
    /// How many numbers it holds.
    components: u64,
    /// Whether it is or holds an array or a matrix.
    has_arrays: bool,
}

/// The contents of each of the module's types, by index.
fn contents(module: &Module) -> Vec<Contents> {
    let mut found = Vec::<Contents>::new();
    for (_, ty) in module.types.iter() {
        let (components, has_arrays) = match ty.inner {
            TypeInner::Vector { size, .. } => (size as u64, false),
            TypeInner::Matrix { columns, rows, .. } => (columns as u64 * rows as u64, true),
            TypeInner::Array { base, size: ArraySize::Constant(length), .. } => {
                (found[base.index()].components.saturating_mul(length.get().into()), true)
            }
            TypeInner::Struct { ref members, .. } => {
                let parts = members.iter().map(|member| found[member.ty.index()]);
                let components = parts.clone().map(|it| it.components).fold(0, u64::saturating_add);
                (components, parts.clone().any(|it| it.has_arrays))
            }
            _ => (1, false),
        };
        found.push(Contents { components, has_arrays });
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
    /// The module's bindings are moved to set 0, and numbered from zero.
    ///
    /// The second result says whether bounds checks must clamp an index, where they would otherwise
    /// skip the access. That is so for a shader with atomics, for which naga can only clamp.
    pub(super) fn reflect(module: &mut Module, entry: &FunctionInfo) -> Result<(Self, bool)> {
        let only_entry = module.entry_points.len() == 1;
        let elements = element_types(module);
        let contents = contents(module);
        let globals = module
            .global_variables
            .iter()
            .filter(|(handle, _)| only_entry || !entry[*handle].is_empty());
        let mut globals: Vec<_> =
            globals.map(|(handle, global)| (handle, global.clone())).collect();
        // This is the order of the parameters: by group and number, and then the push constants.
        globals.sort_by_key(|(_, global)| (global.binding.is_none(), global.binding));

        let atomic = atomic_types(module);
        let clamps = globals.iter().any(|(_, global)| atomic[global.ty.index()]);
        let mut layout = Self::default();
        for (handle, global) in globals {
            let name = global.name.as_deref().unwrap_or("(unnamed)");
            let is_many = matches!(module.types[global.ty].inner, TypeInner::BindingArray { .. });
            let dtype = elements[global.ty.index()];
            let Contents { components, has_arrays } = contents[global.ty.index()];
            let binding = match global.space {
                AddressSpace::Private | AddressSpace::WorkGroup => continue,
                AddressSpace::Storage { access } if !is_many => {
                    let writes = access.intersects(StorageAccess::STORE | StorageAccess::ATOMIC);
                    let access = if writes { Access::ReadWrite } else { Access::Read };
                    Binding::Storage {
                        argument: layout.add_param(Param::array(dtype, access))?,
                        min_size: fixed_size(module, global.ty, clamps),
                    }
                }
                AddressSpace::Uniform if takes_array(components, has_arrays) => {
                    Binding::UniformArray {
                        argument: layout.add_param(Param::array(dtype, Access::Read))?,
                        size: fixed_size(module, global.ty, clamps),
                    }
                }
                AddressSpace::Uniform => Binding::Uniform(layout.block(module, global.ty, name)?),
                AddressSpace::Immediate => {
                    ensure!(
                        layout.push_constants.is_none(),
                        Compile,
                        "`{name}` is a second block of push constants"
                    );
                    check_count(components)?;
                    layout.push_constants = Some(layout.block(module, global.ty, name)?);
                    continue;
                }
                _ => {
                    return Err(error!(
                        Unsupported,
                        "`{name}` is neither a buffer nor a uniform; images and samplers are not supported"
                    ));
                }
            };
            let number = layout.bindings.len() as u32;
            let place = ResourceBinding { group: 0, binding: number };
            module.global_variables[handle].binding = Some(place);
            layout.bindings.push((number, binding));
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
            // A scalar or a vector counts as a matrix of one column.
            let (scalar, columns, rows, column_stride) = match module.types[ty].inner {
                TypeInner::Struct { ref members, .. } => {
                    left.extend(members.iter().rev().map(|it| (it.ty, offset + it.offset)));
                    continue;
                }
                TypeInner::Array { base, size: ArraySize::Constant(length), stride } => {
                    left.extend((0..length.get()).rev().map(|it| (base, offset + it * stride)));
                    continue;
                }
                TypeInner::Scalar(scalar) => (dtype(scalar), 1, 1, 0),
                TypeInner::Vector { size, scalar } => (dtype(scalar), 1, size as u32, 0),
                TypeInner::Matrix { columns, rows, scalar } => {
                    let stride = Alignment::from(rows) * u32::from(scalar.width);
                    (dtype(scalar), columns as u32, rows as u32, stride)
                }
                _ => (None, 0, 0, 0),
            };
            let dtype = scalar.ok_or_else(|| {
                error!(Unsupported, "the uniform `{name}` holds more than numbers")
            })?;
            for column in 0..columns {
                for row in 0..rows {
                    let offset = offset + column * column_stride + row * dtype.size() as u32;
                    block.fields.push((self.add_param(Param::Scalar(dtype))?, offset));
                }
            }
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
}
