//! A shader's pipeline on one device.

use std::ffi::CString;
use std::sync::Arc;

use ash::vk;
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::{Result, error};

use crate::device::Device;
use crate::error::failed;
use crate::shader::{Binding, Needs, Shader};

/// The place of one buffer in a descriptor set.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub(crate) binding: u32,
    /// The buffer's index within the binding, which is 0 unless that is an array of buffers.
    pub(crate) element: u32,
    pub(crate) kind: vk::DescriptorType,
}

/// A compute pipeline and its layouts, which are destroyed when this is dropped.
pub(crate) struct Pipeline {
    pub(crate) raw: vk::Pipeline,
    pub(crate) layout: vk::PipelineLayout,
    /// The layout of the pipeline's only descriptor set.
    pub(crate) set_layout: vk::DescriptorSetLayout,
    /// The buffers of that set: one for each of the shader's bindings, and then the corrections if
    /// the pipeline takes them.
    pub(crate) slots: Vec<Slot>,
    /// Identifies the pipeline in caches. See [`Device::serial`].
    pub(crate) serial: u64,
    device: Arc<Device>,
}

fn slots_of(shader: &Shader, is_corrected: bool) -> Vec<Slot> {
    let uniform = vk::DescriptorType::UNIFORM_BUFFER;
    let mut slots = Vec::new();
    for elements in shader.layout.bindings.chunk_by(|a, b| a.0 == b.0) {
        let (binding, kind) = match elements[0] {
            (number, Binding::Storage { .. }) => (number, vk::DescriptorType::STORAGE_BUFFER),
            (number, Binding::Uniform(_) | Binding::UniformArray { .. }) => (number, uniform),
        };
        slots.extend((0..elements.len() as u32).map(|element| Slot { binding, element, kind }));
    }
    if is_corrected {
        slots.push(Slot { binding: shader.layout.spare_binding(), element: 0, kind: uniform });
    }
    slots
}

impl Pipeline {
    /// Makes the pipeline for `shader`, which must have passed [`Shader::check_device`] for this
    /// device.
    pub(crate) fn new(
        device: &Arc<Device>,
        shader: &Shader,
        needs: &Needs,
        is_corrected: bool,
    ) -> Result<Self> {
        let words = shader.code_for(&device.adapter, is_corrected)?;
        let _call = NativeCall::begin()?;
        let stage = vk::ShaderStageFlags::COMPUTE;
        let raw = &device.raw;
        let slots = slots_of(shader, is_corrected);
        let bindings = slots.chunk_by(|a, b| a.binding == b.binding).map(|elements| {
            vk::DescriptorSetLayoutBinding::default()
                .binding(elements[0].binding)
                .descriptor_count(elements.len() as u32)
                .descriptor_type(elements[0].kind)
                .stage_flags(stage)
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
        let flags = match needs.full_subgroups() {
            true => vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS,
            false => vk::PipelineShaderStageCreateFlags::empty(),
        };

        // The handles are filled in one by one. If a step fails, dropping `pipeline` destroys those
        // that exist by then.
        let mut pipeline = Self {
            raw: vk::Pipeline::null(),
            layout: vk::PipelineLayout::null(),
            set_layout: vk::DescriptorSetLayout::null(),
            slots,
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
            let info = vk::ShaderModuleCreateInfo::default().code(&words);
            let module =
                raw.create_shader_module(&info, None).map_err(failed("vkCreateShaderModule"))?;
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .flags(flags)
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
