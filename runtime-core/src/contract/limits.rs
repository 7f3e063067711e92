//! What a device allows its kernels and arrays, and the optional features that it has.

use std::fmt;

use crate::contract::kernel::MAX_PARAMS;
use crate::contract::platform::MemoryInfo;

/// What a device allows. Ebbtide refuses a kernel, launch or array that passes one of these limits,
/// before anything runs.
///
/// A field is `None` if the device has no such thing, or its backend cannot tell. A *workgroup* is
/// what CUDA calls a block, and a *subgroup* what it calls a warp.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The most threads of a workgroup along each axis.
    pub max_workgroup_size: Option<[u32; 3]>,
    /// The most threads of a workgroup in all. A CUDA kernel that uses many registers may allow
    /// fewer.
    pub max_workgroup_threads: Option<u32>,
    /// The most workgroups of a launch along each axis.
    pub max_workgroup_count: Option<[u32; 3]>,
    /// The most bytes of memory that a workgroup's threads share, static and dynamic together.
    pub max_shared_bytes: Option<u32>,
    /// How many threads run in step as a subgroup.
    pub subgroup_size: Option<u32>,
    /// The rows, the columns and the terms of a product of Vulkan's cooperative matrices, in which a
    /// subgroup multiplies 16-bit floats and sums in 32 bits. It is the largest with sides up to 16.
    pub half_matrix_size: Option<[u32; 3]>,
    /// The most arrays that one kernel can take.
    pub max_bindings: Option<u32>,
    /// The most bytes of an array or view that a kernel is given.
    pub max_binding_bytes: Option<u64>,
    /// A kernel uses a view in place if its offset is a multiple of this many bytes. Any other view
    /// works too, but is copied for the launch.
    pub binding_alignment: Option<u64>,
    /// The most bytes of one array in the default memory space. The client's memory limit, or other
    /// arrays, may leave room for less.
    pub max_array_bytes: u64,
    /// Every array that is allocated in the default memory space starts at a multiple of this many
    /// bytes.
    pub array_alignment: Option<u64>,
    /// The optional features that kernels can use.
    pub features: Vec<Feature>,
}

impl Limits {
    /// The limits that follow from a device's default memory space. They say nothing of kernels.
    pub(crate) fn of_memory(memory: &MemoryInfo) -> Self {
        let most = memory.max_allocation.min(memory.capacity);
        Self {
            // An allocation is rounded up to the alignment.
            max_array_bytes: most - most.checked_rem(memory.alignment).unwrap_or(0),
            array_alignment: Some(memory.alignment),
            ..Self::default()
        }
    }

    /// Sets the limits on bindings, for a device whose kernels take arrays by their addresses. Any
    /// array or view is then used in place, whatever its size.
    pub fn bind_by_address(&mut self) {
        self.max_bindings = Some(MAX_PARAMS as u32);
        self.max_binding_bytes = Some(self.max_array_bytes);
        self.binding_alignment = Some(1);
    }

    /// Whether kernels can use `feature`.
    pub fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }
}

/// Something that the kernels of only some devices can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Feature {
    /// Arithmetic on 16-bit floats.
    F16,
    /// Arithmetic on 64-bit floats.
    F64,
    /// Arithmetic on 64-bit integers.
    I64,
    /// Atomic operations on 64-bit integers.
    I64Atomics,
    /// Operations among the threads of a subgroup.
    Subgroups,
    /// Sums, minima and maxima over the threads of a subgroup.
    SubgroupArithmetic,
}

impl Feature {
    /// `f16`, `f64`, `i64`, `i64_atomics`, `subgroups` or `subgroup_arithmetic`.
    pub fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::F64 => "f64",
            Self::I64 => "i64",
            Self::I64Atomics => "i64_atomics",
            Self::Subgroups => "subgroups",
            Self::SubgroupArithmetic => "subgroup_arithmetic",
        }
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
