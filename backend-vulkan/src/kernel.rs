//! A loaded kernel: its pipeline on each device, and the checks that a launch must pass.
//!
//! The `shader` module compiles a kernel without any device. This module ties the result to
//! devices.

use std::ffi::CString;
use std::fmt;
use std::sync::{Arc, OnceLock};

use ash::vk;
use ebbtide_runtime_core::driver::{Arg, Region};
use ebbtide_runtime_core::kernel::{Access, Grid};
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::{Result, ensure, error};

use crate::adapter::Adapter;
use crate::device::Device;
use crate::error::failed;
use crate::shader::{Binding, Shader};

/// A kernel of the [`VulkanDriver`](crate::VulkanDriver).
pub struct VulkanKernel {
    pub(crate) shader: Shader,
    /// For each device, by id: `Ok` if it can run the shader, or else the reason why it cannot.
    device_support: Vec<Result<()>>,
    /// The pipeline on each device, by id, once it has been needed.
    pipelines: Vec<OnceLock<Pipeline>>,
}

/// A compute pipeline and its layouts, which are destroyed when this is dropped.
pub(crate) struct Pipeline {
    pub(crate) raw: vk::Pipeline,
    pub(crate) layout: vk::PipelineLayout,
    /// The layout of the pipeline's only descriptor set.
    pub(crate) set_layout: vk::DescriptorSetLayout,
    /// Identifies the pipeline in caches. See [`Device::serial`].
    pub(crate) serial: u64,
    device: Arc<Device>,
}

impl Binding {
    pub(crate) fn descriptor_type(&self) -> vk::DescriptorType {
        match self {
            Self::Storage { .. } => vk::DescriptorType::STORAGE_BUFFER,
            Self::Uniform(_) => vk::DescriptorType::UNIFORM_BUFFER,
        }
    }
}

impl Pipeline {
    /// Makes the pipeline for `shader`, which must have passed [`Shader::check_device`] for this
    /// device.
    fn new(device: &Arc<Device>, shader: &Shader) -> Result<Self> {
        let _call = NativeCall::begin()?;
        let stage = vk::ShaderStageFlags::COMPUTE;
        let raw = &device.raw;
        let bindings = shader.layout.bindings.iter().map(|(number, binding)| {
            let slot =
                vk::DescriptorSetLayoutBinding::default().binding(*number).descriptor_count(1);
            slot.descriptor_type(binding.descriptor_type()).stage_flags(stage)
        });
        let bindings: Vec<_> = bindings.collect();
        let set_info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
        let constants = shader.layout.push_constants.as_ref();
        let constants = constants.map(|block| vk::PushConstantRange {
            stage_flags: stage,
            offset: 0,
            size: block.size,
        });
        let entry = CString::new(&*shader.entry)
            .map_err(|_| error!(Compile, "the entry's name has a NUL"))?;

        // The handles are filled in one by one. If a step fails, dropping `pipeline` destroys those
        // that exist by then.
        let mut pipeline = Self {
            raw: vk::Pipeline::null(),
            layout: vk::PipelineLayout::null(),
            set_layout: vk::DescriptorSetLayout::null(),
            serial: device.serial(),
            device: device.clone(),
        };
        // SAFETY: the layout was read from the shader itself, and is within the device's limits.
        // The SPIR-V is valid, because either naga wrote it or the user vouched for it.
        unsafe {
            pipeline.set_layout = raw
                .create_descriptor_set_layout(&set_info, None)
                .map_err(failed("vkCreateDescriptorSetLayout"))?;
            let sets = [pipeline.set_layout];
            let info = vk::PipelineLayoutCreateInfo::default()
                .set_layouts(&sets)
                .push_constant_ranges(constants.as_slice());
            pipeline.layout = raw
                .create_pipeline_layout(&info, None)
                .map_err(failed("vkCreatePipelineLayout"))?;
            let info = vk::ShaderModuleCreateInfo::default().code(&shader.words);
            let module =
                raw.create_shader_module(&info, None).map_err(failed("vkCreateShaderModule"))?;
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .stage(stage)
                .module(module)
                .name(&entry);
            let info =
                vk::ComputePipelineCreateInfo::default().stage(stage).layout(pipeline.layout);
            let made = raw.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            raw.destroy_shader_module(module, None);
            pipeline.raw =
                made.map_err(|(_, result)| failed("vkCreateComputePipelines")(result))?[0];
        }
        Ok(pipeline)
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        let Ok(_call) = NativeCall::begin() else { return };
        // SAFETY: a batch keeps its kernels alive until it has completed, so no work uses the
        // pipeline. These calls accept the null handles that a failed `new` leaves.
        unsafe {
            self.device.raw.destroy_pipeline(self.raw, None);
            self.device.raw.destroy_pipeline_layout(self.layout, None);
            self.device.raw.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}

/// Whether a kernel has to be given a copy of the argument `at`, and not the argument itself.
///
/// That is so if its offset is not aligned for a binding. It is also so if it is written and its
/// length is not whole 4-byte words, because some drivers round the length up and would let the
/// kernel write past the end. See Note [Argument copies] in `queue/scratch.rs`.
#[inline]
pub(crate) fn needs_copy<S>(
    limits: &vk::PhysicalDeviceLimits,
    at: Region<S>,
    access: Access,
) -> bool {
    at.offset & (limits.min_storage_buffer_offset_alignment - 1) != 0
        || (access.writes() && !at.len.is_multiple_of(4))
}

impl VulkanKernel {
    /// Makes a kernel for the devices that `adapters` describes. If none of them can run the
    /// shader, this fails with the first one's reason.
    pub(crate) fn new(shader: Shader, adapters: &[Adapter]) -> Result<Self> {
        let device_support: Vec<_> =
            adapters.iter().map(|adapter| shader.check_device(adapter)).collect();
        device_support.iter().find(|it| it.is_ok()).unwrap_or(&device_support[0]).clone()?;
        Ok(Self {
            pipelines: adapters.iter().map(|_| OnceLock::new()).collect(),
            shader,
            device_support,
        })
    }

    /// Whether the device with this id can run the kernel.
    pub(crate) fn runs_on(&self, id: usize) -> bool {
        self.device_support[id].is_ok()
    }

    /// Returns the kernel's pipeline on `device`, whose id is `id`, and makes it on first use.
    #[inline]
    pub(crate) fn pipeline(&self, id: usize, device: &Arc<Device>) -> Result<&Pipeline> {
        if let Some(pipeline) = self.pipelines[id].get() {
            return Ok(pipeline);
        }
        self.device_support[id].clone()?;
        let pipeline = Pipeline::new(device, &self.shader)?;
        Ok(self.pipelines[id].get_or_init(|| pipeline))
    }

    /// Returns the number of workgroups along each axis for a launch of `grid`. A plain count of
    /// items is laid along the x axis, and rounded up to whole workgroups.
    #[inline]
    pub(crate) fn groups(&self, grid: Grid) -> Result<[u64; 3]> {
        let name = &self.shader.entry;
        let [x, y, z] = self.shader.layout.workgroup;
        match grid {
            Grid::Items(items) if (y, z) == (1, 1) => Ok([items.div_ceil(x.into()), 1, 1]),
            Grid::Groups(groups) => Ok(groups.map(u64::from)),
            _ => Err(error!(
                InvalidArgument,
                "`{name}` fixes its workgroups at {x}×{y}×{z}; give it `Grid::Groups`"
            )),
        }
    }

    /// Refuses a launch that passes a limit of the device, that has an array smaller than the
    /// shader assumes, or that has an argument which must be copied and overlaps another.
    #[inline]
    pub(crate) fn check_launch<S: Copy + PartialEq>(
        &self,
        adapter: &Adapter,
        grid: Grid,
        args: &[Arg<S>],
    ) -> Result<()> {
        let name = &self.shader.entry;
        let limits = &adapter.limits;
        for (groups, most) in
            self.groups(grid)?.into_iter().zip(limits.max_compute_work_group_count)
        {
            ensure!(
                groups <= most.into(),
                LimitExceeded,
                "`{name}` would have {groups} workgroups along one axis, and {} allows {most}; \
                 use larger workgroups, a second axis, or slices",
                adapter.name
            );
        }
        for (_, binding) in &self.shader.layout.bindings {
            let &Binding::Storage { argument, min_size } = binding else { continue };
            let Arg::Array(region, access) = args[argument] else { continue };
            let len = region.len;
            let most = limits.max_storage_buffer_range;
            ensure!(
                len <= most.into(),
                LimitExceeded,
                "argument {argument} of `{name}` has {len} bytes, and {} binds at most {most}; launch on slices",
                adapter.name
            );
            ensure!(
                len >= min_size.into(),
                InvalidArgument,
                "argument {argument} of `{name}` has {len} bytes, and needs {min_size}"
            );
            // A copy is separate memory. Writes to it would not show through an overlapping
            // argument, nor that argument's writes in the copy.
            if needs_copy(limits, region, access) {
                let conflicts = |(index, other): (usize, &Arg<S>)| {
                    matches!(other, Arg::Array(at, how) if index != argument
                        && (access.writes() || how.writes())
                        && at.slab == region.slab
                        && at.offset.max(region.offset) < (at.offset + at.len).min(region.offset + len))
                };
                ensure!(
                    !args.iter().enumerate().any(conflicts),
                    Unsupported,
                    "argument {argument} of `{name}` is not aligned for binding, so it cannot overlap another"
                );
            }
        }
        Ok(())
    }
}

impl fmt::Debug for VulkanKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "VulkanKernel({})", self.shader.entry)
    }
}
