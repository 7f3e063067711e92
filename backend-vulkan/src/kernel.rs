//! A loaded kernel: its pipeline on each device, and the checks that a launch must pass.
//!
//! The `shader` module compiles a kernel without any device. This module ties the result to
//! devices.

use std::fmt;
use std::sync::{Arc, OnceLock};

use ash::vk;
use ebbtide_runtime_core::driver::{Arg, Region};
use ebbtide_runtime_core::kernel::{Access, Grid};
use ebbtide_runtime_core::{Result, ensure, error};
use smallvec::SmallVec;

use crate::adapter::Adapter;
use crate::device::Device;
use crate::pipeline::Pipeline;
use crate::shader::{LengthQuery, Needs, Passing, Shader};

/// The most workgroups along each side of a folded grid. Every device allows that many.
const MAX_FOLDED_SIDE: u64 = 65_535;

/// A kernel of the [`VulkanDriver`](crate::VulkanDriver).
pub struct VulkanKernel {
    pub(crate) shader: Shader,
    /// The index of each array argument, and how it is passed.
    pub(crate) arrays: Vec<(usize, Passing)>,
    needs: Needs,
    length_queries: Vec<LengthQuery>,
    /// For each device, by id: `Ok` if it can run the shader, or else the reason why it cannot.
    device_support: Vec<Result<()>>,
    /// For each device, by id: the pipelines for plain and for corrected launches, once they have
    /// been needed.
    pipelines: Vec<[OnceLock<Pipeline>; 2]>,
}

/// How a launch is given to Vulkan. See Note [Corrected launches] in `shader/spirv/corrected.rs`.
pub(crate) struct Dispatch {
    /// The workgroups that Vulkan starts, along each axis.
    pub(crate) groups: [u32; 3],
    /// The workgroups that the launch has.
    true_groups: [u32; 3],
    /// Whether the shader needs corrections.
    pub(crate) is_corrected: bool,
}

impl Passing {
    /// Whether a kernel has to be given a copy of the argument `at`, and not the argument itself.
    ///
    /// That is so if its offset is not aligned as Vulkan or the shader requires. It is also so for
    /// a storage buffer that is written and whose length is not whole 4-byte words, because some
    /// drivers round the length up and would let the kernel write past the end. See Note [Argument
    /// copies] in `queue/scratch.rs`.
    #[inline]
    fn needs_copy<S>(self, limits: &vk::PhysicalDeviceLimits, at: Region<S>, how: Access) -> bool {
        let alignment = match self {
            Self::Storage { .. } if how.writes() && !at.len.is_multiple_of(4) => return true,
            Self::Storage { .. } => limits.min_storage_buffer_offset_alignment,
            Self::Uniform { .. } => limits.min_uniform_buffer_offset_alignment,
            Self::Address { alignment } => alignment.into(),
        };
        at.offset & (alignment - 1) != 0
    }

    /// Whether the argument `at` is passed in scratch memory, and not where it lies. That includes
    /// an empty argument, since Vulkan has no empty bindings.
    #[inline]
    pub(crate) fn uses_scratch<S>(
        self,
        limits: &vk::PhysicalDeviceLimits,
        at: Region<S>,
        how: Access,
    ) -> bool {
        at.len == 0 || self.needs_copy(limits, at, how)
    }
}

/// The region and the access of the array argument `index`.
#[inline]
pub(crate) fn array_of<S: Copy>(args: &[Arg<S>], index: usize) -> (Region<S>, Access) {
    args[index].array().expect("the engine has checked the kinds of the arguments")
}

impl VulkanKernel {
    /// Makes a kernel for the devices that `adapters` describes. If none of them can run the
    /// shader, this fails with the first one's reason.
    pub(crate) fn new(shader: Shader, adapters: &[Adapter]) -> Result<Self> {
        let needs = shader.needs()?;
        let device_support: Vec<_> =
            adapters.iter().map(|adapter| shader.check_device(&needs, adapter)).collect();
        device_support.iter().find(|it| it.is_ok()).unwrap_or(&device_support[0]).clone()?;
        Ok(Self {
            arrays: shader.layout.arrays(),
            length_queries: shader.length_queries()?,
            pipelines: adapters.iter().map(|_| Default::default()).collect(),
            shader,
            needs,
            device_support,
        })
    }

    /// Whether the device with this id can run the kernel.
    pub(crate) fn runs_on(&self, id: usize) -> bool {
        self.device_support[id].is_ok()
    }

    /// Returns one of the kernel's pipelines on `device`, whose id is `id`, and makes it on first
    /// use.
    #[inline]
    pub(crate) fn pipeline(
        &self,
        id: usize,
        device: &Arc<Device>,
        is_corrected: bool,
    ) -> Result<&Pipeline> {
        let slot = &self.pipelines[id][usize::from(is_corrected)];
        if let Some(pipeline) = slot.get() {
            return Ok(pipeline);
        }
        self.device_support[id].clone()?;
        let pipeline = Pipeline::new(device, &self.shader, &self.needs, is_corrected)?;
        Ok(slot.get_or_init(|| pipeline))
    }

    /// Works out the workgroups for a launch of `grid`. A plain count of items is laid along the x
    /// axis, and rounded up to whole workgroups.
    #[inline]
    fn dispatch(&self, adapter: &Adapter, grid: Grid) -> Result<Dispatch> {
        let name = &self.shader.entry;
        let most = adapter.limits.max_compute_work_group_count;
        let [x, y, z] = self.shader.layout.workgroup;
        let groups = match grid {
            Grid::Items(items) if (y, z) == (1, 1) => match items.div_ceil(x.into()) {
                count if count <= most[0].into() => [count as u32, 1, 1],
                count => return self.folded(count),
            },
            Grid::Groups(groups) => groups,
            _ => {
                return Err(error!(
                    InvalidArgument,
                    "`{name}` fixes its workgroups at {x}×{y}×{z}; give it `Grid::Groups`, \
                     which in Python is `grid=`"
                ));
            }
        };
        for (groups, most) in groups.into_iter().zip(most) {
            ensure!(
                groups <= most,
                LimitExceeded,
                "`{name}` would have {groups} workgroups along one axis, and {} allows {most}; \
                 launch it by size, or use larger workgroups or a second axis",
                adapter.name
            );
        }
        Ok(Dispatch { groups, true_groups: groups, is_corrected: false })
    }

    /// Folds a row of `count` workgroups into the rectangle with the fewest rows.
    fn folded(&self, count: u64) -> Result<Dispatch> {
        let width = self.shader.layout.workgroup[0];
        let most = ((1 << 32) / u64::from(width)).min(MAX_FOLDED_SIDE * MAX_FOLDED_SIDE);
        ensure!(
            count <= most,
            LimitExceeded,
            "`{}` would have {count} workgroups, and since a shader numbers its invocations with \
             32 bits, the limit is {most}; launch on slices",
            self.shader.entry
        );
        let rows = count.div_ceil(MAX_FOLDED_SIDE);
        let groups = [count.div_ceil(rows) as u32, rows as u32, 1];
        Ok(Dispatch { groups, true_groups: [count as u32, 1, 1], is_corrected: true })
    }

    /// The uniform block for a launch that needs corrections.
    pub(crate) fn corrections<S: Copy>(
        &self,
        dispatch: &Dispatch,
        args: &[Arg<S>],
    ) -> SmallVec<[u8; 128]> {
        let row = if dispatch.groups == dispatch.true_groups { 0 } else { dispatch.groups[0] };
        let answer = |query: &LengthQuery| query.answer(array_of(args, query.argument).0.len);
        let grid = dispatch.true_groups.into_iter().chain([row]);
        grid.chain(self.length_queries.iter().map(answer)).flat_map(u32::to_ne_bytes).collect()
    }

    /// Returns how a launch is given to Vulkan. Refuses one that passes a limit of the device, that
    /// has an array smaller than the shader assumes, or that has an argument which must be copied
    /// and overlaps another.
    #[inline]
    pub(crate) fn check_launch<S: Copy + PartialEq>(
        &self,
        adapter: &Adapter,
        grid: Grid,
        args: &[Arg<S>],
    ) -> Result<Dispatch> {
        let mut dispatch = self.dispatch(adapter, grid)?;
        for &(argument, passing) in &self.arrays {
            self.check_array(adapter, args, argument, passing)?;
        }
        dispatch.is_corrected |= self.length_queries.iter().any(|query| {
            let len = array_of(args, query.argument).0.len;
            let rounded = len.max(1).next_multiple_of(4);
            rounded != len && query.answer(rounded) != query.answer(len)
        });
        Ok(dispatch)
    }

    #[inline]
    fn check_array<S: Copy + PartialEq>(
        &self,
        adapter: &Adapter,
        args: &[Arg<S>],
        argument: usize,
        passing: Passing,
    ) -> Result<()> {
        let name = &self.shader.entry;
        let limits = &adapter.limits;
        let (region, access) = array_of(args, argument);
        let len = region.len;
        let (least, most) = match passing {
            Passing::Storage { min_size } => (min_size, limits.max_storage_buffer_range.into()),
            Passing::Uniform { size } => (size, u64::MAX),
            Passing::Address { .. } => (0, u64::MAX),
        };
        ensure!(
            len <= most,
            LimitExceeded,
            "argument {argument} of `{name}` has {len} bytes, and {} binds at most {most}; launch \
             on slices",
            adapter.name
        );
        ensure!(
            len >= least.into(),
            InvalidArgument,
            "argument {argument} of `{name}` has {len} bytes, and needs {least}"
        );
        // A copy is separate memory. Writes to it would not show through an overlapping argument,
        // nor that argument's writes in the copy.
        if passing.needs_copy(limits, region, access) {
            let conflicts = |(index, other): (usize, &Arg<S>)| {
                matches!(other, Arg::Array(at, how) if index != argument
                    && (access.writes() || how.writes())
                    && at.slab == region.slab
                    && at.offset.max(region.offset) < (at.offset + at.len).min(region.offset + len))
            };
            ensure!(
                !args.iter().enumerate().any(conflicts),
                Unsupported,
                "argument {argument} of `{name}` is not aligned for binding, so it cannot overlap \
                 another"
            );
        }
        Ok(())
    }
}

impl fmt::Debug for VulkanKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "VulkanKernel({})", self.shader.entry)
    }
}
