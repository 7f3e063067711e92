//! A kernel's parameters, and where a launch puts each argument.
//!
//! A storage buffer is one array parameter. A uniform block, or the block of push constants, is one
//! parameter for each of its components: a scalar for a number, and an array for a pointer.

use ebbtide_runtime_core::kernel::{MAX_PARAMS, Param};
use ebbtide_runtime_core::{DType, Result, ensure};

use crate::adapter::Adapter;

/// The largest alignment that an address is given, which is that of scratch memory.
pub(super) const MAX_ALIGNMENT: u32 = crate::choices::MAX_ALIGNMENT as u32;

/// Whether a uniform with this many `components` is one array parameter, since a scalar for each
/// would leave too few of a kernel's parameters. `has_arrays` is true of matrices too.
pub(super) fn takes_array(components: u64, has_arrays: bool) -> bool {
    has_arrays && components > MAX_PARAMS as u64 / 2
}

/// Refuses a shader that has `count` parameters, if that is too many.
pub(super) fn check_count(count: u64) -> Result<()> {
    ensure!(count <= MAX_PARAMS as u64, LimitExceeded, "a shader has over {MAX_PARAMS} parameters");
    Ok(())
}

/// Arguments that are packed together in memory: a uniform block, or the push constants.
#[derive(Debug)]
pub(crate) struct Block {
    /// The size in bytes, a multiple of four.
    pub(crate) size: u32,
    /// The index of each argument, and its offset in the block. An array stands for its address.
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
    /// A uniform block, which is bound to the first `size` bytes of an array argument.
    UniformArray {
        argument: usize,
        size: u32,
    },
}

/// How an array argument reaches the shader.
#[derive(Clone, Copy)]
pub(crate) enum Passing {
    Storage { min_size: u32 },
    Uniform { size: u32 },
    Address { alignment: u32 },
}

/// A kernel's parameters, where their arguments go, and the shape of its workgroups.
#[derive(Debug, Default)]
pub(crate) struct Layout {
    pub(crate) params: Vec<Param>,
    /// Each binding, with its number in descriptor set 0, the only set. Neighbours with the same
    /// number are the elements of an array of buffers.
    pub(crate) bindings: Vec<(u32, Binding)>,
    pub(crate) push_constants: Option<Block>,
    /// The index of each array argument whose address is a field of a block, and the alignment that
    /// the shader assumes of it, which is a power of two.
    pub(crate) addresses: Vec<(usize, u32)>,
    /// The number of invocations along each axis of a workgroup.
    pub(crate) workgroup: [u32; 3],
    /// The bytes of workgroup memory that the shader declares.
    pub(super) shared_bytes: u64,
}

impl Layout {
    /// Adds a parameter, and returns its index.
    pub(super) fn add_param(&mut self, param: Param) -> Result<usize> {
        self.params.push(param);
        check_count(self.params.len() as u64).map(|()| self.params.len() - 1)
    }

    /// The index of each array argument, and how it is passed.
    pub(crate) fn arrays(&self) -> Vec<(usize, Passing)> {
        let bound = self.bindings.iter().filter_map(|(_, binding)| match *binding {
            Binding::Storage { argument, min_size } => {
                Some((argument, Passing::Storage { min_size }))
            }
            Binding::UniformArray { argument, size } => Some((argument, Passing::Uniform { size })),
            Binding::Uniform(_) => None,
        });
        let address =
            |&(argument, alignment): &(usize, u32)| (argument, Passing::Address { alignment });
        bound.chain(self.addresses.iter().map(address)).collect()
    }

    /// The lowest number that no binding has.
    pub(crate) fn spare_binding(&self) -> u32 {
        let is_spare = |number: &u32| self.bindings.iter().all(|(taken, _)| taken != number);
        (0..).find(is_spare).expect("there are fewer bindings than numbers")
    }

    /// Whether the push constants hold an f16.
    pub(super) fn pushes_halves(&self) -> bool {
        let is_half = |&(index, _): &(usize, u32)| self.params[index] == Param::Scalar(DType::F16);
        self.push_constants.as_ref().is_some_and(|block| block.fields.iter().any(is_half))
    }

    /// Refuses a device whose limits the shader passes. A pipeline that `is_corrected` has one more
    /// uniform block.
    pub(super) fn check_limits(&self, adapter: &Adapter, is_corrected: bool) -> Result<()> {
        let limits = &adapter.limits;
        let [x, y, z] = self.workgroup.map(u64::from);
        let uniforms = self.bindings.iter().filter_map(|(_, binding)| match binding {
            Binding::Uniform(block) => Some(u64::from(block.size)),
            Binding::UniformArray { size, .. } => Some(u64::from(*size)),
            Binding::Storage { .. } => None,
        });
        let all = self.bindings.len() as u64 + u64::from(is_corrected);
        let uniform_count = uniforms.clone().count() as u64 + u64::from(is_corrected);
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
        ensure!(
            !self.pushes_halves() || adapter.shader_features.has("storagePushConstant16"),
            Unsupported,
            "{name} has no f16 push constants"
        );
        Ok(())
    }
}
