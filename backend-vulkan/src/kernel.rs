//! A loaded kernel: its pipeline on each device, and the limits of its launches.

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
use crate::failed;
use crate::shader::{Binding, Shader};

/// A kernel of the [`VulkanDriver`](crate::VulkanDriver).
pub struct VulkanKernel {
    pub(crate) shader: Shader,
    /// For each device, why the shader cannot run there, if it cannot.
    pub(crate) fitness: Vec<Result<()>>,
    pipelines: Vec<OnceLock<Pipeline>>,
}

pub(crate) struct Pipeline {
    pub(crate) raw: vk::Pipeline,
    pub(crate) layout: vk::PipelineLayout,
    pub(crate) set_layout: vk::DescriptorSetLayout,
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
    /// The shader is valid for the device.
    fn new(device: &Arc<Device>, shader: &Shader) -> Result<Self> {
        let _call = NativeCall::begin()?;
        let (stage, raw) = (vk::ShaderStageFlags::COMPUTE, &device.raw);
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

        // Whatever exists of it is destroyed if a later step fails.
        let (null, layout, set_layout) = Default::default();
        let mut pipeline =
            Self { raw: null, layout, set_layout, serial: device.serial(), device: device.clone() };
        // SAFETY: the layout is the shader's own and within the device's limits, and the module is
        // valid: naga made it, or the user vouched for it.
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
        // SAFETY: a batch holds its kernels until it has completed. Null handles are allowed.
        unsafe {
            self.device.raw.destroy_pipeline(self.raw, None);
            self.device.raw.destroy_pipeline_layout(self.layout, None);
            self.device.raw.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}

/// Whether an argument has to be bound as a copy: its offset is not aligned, or some drivers would
/// round its length up to a word and let the kernel write past it.
#[inline]
pub(crate) fn needs_stand_in<S>(
    limits: &vk::PhysicalDeviceLimits,
    at: Region<S>,
    access: Access,
) -> bool {
    at.offset & (limits.min_storage_buffer_offset_alignment - 1) != 0
        || (access.writes() && !at.len.is_multiple_of(4))
}

impl VulkanKernel {
    /// Fails unless the shader can run on some device.
    pub(crate) fn new(shader: Shader, adapters: &[Adapter]) -> Result<Self> {
        let fitness: Vec<_> = adapters.iter().map(|adapter| shader.check_fit(adapter)).collect();
        fitness.iter().find(|it| it.is_ok()).unwrap_or(&fitness[0]).clone()?;
        Ok(Self { pipelines: adapters.iter().map(|_| OnceLock::new()).collect(), shader, fitness })
    }

    /// Its pipeline on the device with this id, made on first use.
    #[inline]
    pub(crate) fn pipeline(&self, id: usize, device: &Arc<Device>) -> Result<&Pipeline> {
        if let Some(pipeline) = self.pipelines[id].get() {
            return Ok(pipeline);
        }
        self.fitness[id].clone()?;
        let pipeline = Pipeline::new(device, &self.shader)?;
        Ok(self.pipelines[id].get_or_init(|| pipeline))
    }

    /// The workgroups along each axis. Items lie along the first.
    #[inline]
    pub(crate) fn groups(&self, grid: Grid) -> Result<[u64; 3]> {
        let (name, [x, y, z]) = (&self.shader.entry, self.shader.layout.workgroup);
        match grid {
            Grid::Items(items) if (y, z) == (1, 1) => Ok([items.div_ceil(x.into()), 1, 1]),
            Grid::Groups(groups) => Ok(groups.map(u64::from)),
            _ => Err(error!(
                InvalidArgument,
                "`{name}` fixes its workgroups at {x}×{y}×{z}; give it `Grid::Groups`"
            )),
        }
    }

    #[inline]
    pub(crate) fn check_launch<S: Copy + PartialEq>(
        &self,
        adapter: &Adapter,
        grid: Grid,
        args: &[Arg<S>],
    ) -> Result<()> {
        let (name, limits) = (&self.shader.entry, &adapter.limits);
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
            let (len, most) = (region.len, limits.max_storage_buffer_range);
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
            if needs_stand_in(limits, region, access) {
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
