//! The baseline in raw Vulkan, batched by hand.
//!
//! Its descriptor sets are made beforehand. Each call records one command buffer again, with
//! barriers only between dispatches that share an output, submits it once, and waits on a timeline
//! semaphore.

use std::cell::{Cell, RefCell};
use std::slice;
use std::time::Instant;

use ash::vk::{self, AccessFlags as Access, MemoryPropertyFlags, PipelineStageFlags as Stage};
use naga::back::spv;
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::{ADD, BYTES, Dispatch, ITEMS, input_bytes};

const STORAGE: vk::DescriptorType = vk::DescriptorType::STORAGE_BUFFER;
const COMPUTE: vk::PipelineBindPoint = vk::PipelineBindPoint::COMPUTE;

fn compile(code: &str) -> Vec<u32> {
    let module = naga::front::wgsl::parse_str(code).unwrap();
    let info = Validator::new(ValidationFlags::all(), Capabilities::empty()).validate(&module);
    let bounds_check_policies = BoundsCheckPolicies {
        index: BoundsCheckPolicy::Restrict,
        buffer: BoundsCheckPolicy::Restrict,
        ..Default::default()
    };
    let options =
        spv::Options { lang_version: (1, 3), bounds_check_policies, ..Default::default() };
    spv::write_vec(&module, &info.unwrap(), &options, None).unwrap()
}

/// A device with everything that the benchmark needs on it.
///
/// Every handle belongs to `device`, and lives until this is dropped. Only one thread uses it, and
/// the queue is idle between calls. The `unsafe` blocks below rely on all of that.
pub struct Ash {
    _entry: ash::Entry,
    instance: ash::Instance,
    device: ash::Device,
    memory_types: vk::PhysicalDeviceMemoryProperties,
    queue: vk::Queue,
    command_pool: vk::CommandPool,
    commands: vk::CommandBuffer,
    semaphore: vk::Semaphore,
    submitted: Cell<u64>,
    set_layout: vk::DescriptorSetLayout,
    layout: vk::PipelineLayout,
    pipeline: vk::Pipeline,
    buffers: RefCell<Vec<(vk::Buffer, vk::DeviceMemory)>>,
    descriptor_pools: RefCell<Vec<vk::DescriptorPool>>,
}

/// The outputs are ranges of one buffer. They are 256 bytes apart, which suits any device's
/// alignment.
pub struct Outputs {
    buffer: vk::Buffer,
    sets: Vec<vk::DescriptorSet>,
}

impl Ash {
    pub fn new(device_name: &str) -> Self {
        // SAFETY: each object is made from live parents, with features that Vulkan 1.2 requires,
        // and naga has validated the shader.
        unsafe {
            let entry = ash::Entry::load().unwrap();
            let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
            let info = vk::InstanceCreateInfo::default().application_info(&application);
            let instance = entry.create_instance(&info, None).unwrap();
            let is_named = |physical: &vk::PhysicalDevice| {
                let properties = instance.get_physical_device_properties(*physical);
                properties.device_name_as_c_str().unwrap().to_bytes() == device_name.as_bytes()
            };
            let physical = (instance.enumerate_physical_devices().unwrap().into_iter())
                .find(is_named)
                .unwrap_or_else(|| panic!("Vulkan has no device named {device_name:?}"));
            let family = (instance.get_physical_device_queue_family_properties(physical).iter())
                .position(|family| family.queue_flags.contains(vk::QueueFlags::COMPUTE))
                .unwrap() as u32;

            let queues = [vk::DeviceQueueCreateInfo::default()
                .queue_family_index(family)
                .queue_priorities(&[1.0])];
            let mut features =
                vk::PhysicalDeviceVulkan12Features::default().timeline_semaphore(true);
            let info = vk::DeviceCreateInfo::default()
                .queue_create_infos(&queues)
                .push_next(&mut features);
            let device = instance.create_device(physical, &info, None).unwrap();

            let info = vk::CommandPoolCreateInfo::default()
                .flags(vk::CommandPoolCreateFlags::TRANSIENT)
                .queue_family_index(family);
            let command_pool = device.create_command_pool(&info, None).unwrap();
            let info = vk::CommandBufferAllocateInfo::default()
                .command_pool(command_pool)
                .command_buffer_count(1);
            let commands = device.allocate_command_buffers(&info).unwrap()[0];
            let mut timeline =
                vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
            let info = vk::SemaphoreCreateInfo::default().push_next(&mut timeline);
            let semaphore = device.create_semaphore(&info, None).unwrap();

            let bindings = [0, 1].map(|binding| {
                vk::DescriptorSetLayoutBinding::default()
                    .binding(binding)
                    .descriptor_type(STORAGE)
                    .descriptor_count(1)
                    .stage_flags(vk::ShaderStageFlags::COMPUTE)
            });
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            let set_layout = device.create_descriptor_set_layout(&info, None).unwrap();
            let info =
                vk::PipelineLayoutCreateInfo::default().set_layouts(slice::from_ref(&set_layout));
            let layout = device.create_pipeline_layout(&info, None).unwrap();
            let code = compile(ADD);
            let info = vk::ShaderModuleCreateInfo::default().code(&code);
            let module = device.create_shader_module(&info, None).unwrap();
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .stage(vk::ShaderStageFlags::COMPUTE)
                .module(module)
                .name(c"main");
            let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(layout);
            let pipeline = device
                .create_compute_pipelines(vk::PipelineCache::null(), &[info], None)
                .unwrap()[0];
            device.destroy_shader_module(module, None);

            Self {
                memory_types: instance.get_physical_device_memory_properties(physical),
                queue: device.get_device_queue(family, 0),
                _entry: entry,
                instance,
                device,
                command_pool,
                commands,
                semaphore,
                submitted: Cell::new(0),
                set_layout,
                layout,
                pipeline,
                buffers: RefCell::default(),
                descriptor_pools: RefCell::default(),
            }
        }
    }

    fn buffer(&self, bytes: u64, flags: MemoryPropertyFlags) -> (vk::Buffer, vk::DeviceMemory) {
        let usage = vk::BufferUsageFlags::STORAGE_BUFFER
            | vk::BufferUsageFlags::TRANSFER_SRC
            | vk::BufferUsageFlags::TRANSFER_DST;
        // SAFETY: the memory has the size and a type that the buffer asks for.
        unsafe {
            let info = vk::BufferCreateInfo::default().size(bytes).usage(usage);
            let buffer = self.device.create_buffer(&info, None).unwrap();
            let needs = self.device.get_buffer_memory_requirements(buffer);
            let (index, _) = (0..)
                .zip(self.memory_types.memory_types_as_slice())
                .find(|(index, kind)| {
                    needs.memory_type_bits >> index & 1 == 1 && kind.property_flags.contains(flags)
                })
                .unwrap();
            let info = vk::MemoryAllocateInfo::default()
                .allocation_size(needs.size)
                .memory_type_index(index);
            let memory = self.device.allocate_memory(&info, None).unwrap();
            self.device.bind_buffer_memory(buffer, memory, 0).unwrap();
            self.buffers.borrow_mut().push((buffer, memory));
            (buffer, memory)
        }
    }

    /// Records commands, submits them and waits. The wait orders each call after the one before.
    fn run(&self, record: impl FnOnce(&ash::Device, vk::CommandBuffer)) -> Instant {
        let device = &self.device;
        let commands = [self.commands];
        let semaphores = [self.semaphore];
        self.submitted.update(|tick| tick + 1);
        let ticks = [self.submitted.get()];
        // SAFETY: the previous submission has finished, and the semaphore's value only grows.
        unsafe {
            device.reset_command_pool(self.command_pool, Default::default()).unwrap();
            let once = vk::CommandBufferBeginInfo::default()
                .flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
            device.begin_command_buffer(self.commands, &once).unwrap();
            record(device, self.commands);
            device.end_command_buffer(self.commands).unwrap();
            let mut signal =
                vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&ticks);
            let submit = vk::SubmitInfo::default()
                .command_buffers(&commands)
                .signal_semaphores(&semaphores)
                .push_next(&mut signal);
            device.queue_submit(self.queue, &[submit], vk::Fence::null()).unwrap();
            let enqueued = Instant::now();
            let wait = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&ticks);
            device.wait_semaphores(&wait, u64::MAX).unwrap();
            enqueued
        }
    }

    /// Records a barrier that orders the accesses `to` after the accesses `from`.
    ///
    /// # Safety
    ///
    /// The command buffer must be recording.
    unsafe fn barrier(&self, from: (Stage, Access), to: (Stage, Access)) {
        let memory = [vk::MemoryBarrier::default().src_access_mask(from.1).dst_access_mask(to.1)];
        let flags = vk::DependencyFlags::empty();
        // SAFETY: the caller promises that the command buffer is recording.
        unsafe {
            self.device.cmd_pipeline_barrier(self.commands, from.0, to.0, flags, &memory, &[], &[]);
        }
    }
}

impl Dispatch for Ash {
    const NAME: &str = "ash";
    type Outputs = Outputs;

    fn outputs(&self, count: usize) -> Outputs {
        let (x, _) = self.buffer(BYTES, MemoryPropertyFlags::DEVICE_LOCAL);
        let (buffer, _) = self.buffer(count as u64 * BYTES, MemoryPropertyFlags::DEVICE_LOCAL);
        // SAFETY: both writes cover exactly their buffer.
        self.run(|device, commands| unsafe {
            device.cmd_update_buffer(commands, x, 0, &input_bytes());
            device.cmd_fill_buffer(commands, buffer, 0, vk::WHOLE_SIZE, 0);
        });
        let sizes = [vk::DescriptorPoolSize { ty: STORAGE, descriptor_count: 2 * count as u32 }];
        let layouts = vec![self.set_layout; count];
        // SAFETY: the pool has room for the sets, and each range is aligned and inside its buffer.
        unsafe {
            let info =
                vk::DescriptorPoolCreateInfo::default().max_sets(count as u32).pool_sizes(&sizes);
            let pool = self.device.create_descriptor_pool(&info, None).unwrap();
            self.descriptor_pools.borrow_mut().push(pool);
            let info = vk::DescriptorSetAllocateInfo::default()
                .descriptor_pool(pool)
                .set_layouts(&layouts);
            let sets = self.device.allocate_descriptor_sets(&info).unwrap();
            for (index, &set) in (0..).zip(&sets) {
                let ranges = [(x, 0), (buffer, index * BYTES)].map(|(buffer, offset)| {
                    vk::DescriptorBufferInfo { buffer, offset, range: BYTES }
                });
                let write = vk::WriteDescriptorSet::default()
                    .dst_set(set)
                    .descriptor_type(STORAGE)
                    .buffer_info(&ranges);
                self.device.update_descriptor_sets(&[write], &[]);
            }
            Outputs { buffer, sets }
        }
    }

    fn add(&self, outputs: &Outputs, repeats: usize) -> Instant {
        let written = (Stage::COMPUTE_SHADER, Access::SHADER_WRITE);
        let updated = (Stage::COMPUTE_SHADER, Access::SHADER_READ | Access::SHADER_WRITE);
        // SAFETY: the sets match the pipeline, and a barrier separates any two writes of one
        // output.
        self.run(|device, commands| unsafe {
            device.cmd_bind_pipeline(commands, COMPUTE, self.pipeline);
            for &set in &outputs.sets {
                device.cmd_bind_descriptor_sets(commands, COMPUTE, self.layout, 0, &[set], &[]);
                for repeat in 0..repeats {
                    if repeat > 0 {
                        self.barrier(written, updated);
                    }
                    device.cmd_dispatch(commands, 1, 1, 1);
                }
            }
        })
    }

    fn read(&self, outputs: &Outputs) -> Vec<f32> {
        let size = outputs.sets.len() as u64 * BYTES;
        let (host, memory) = self
            .buffer(size, MemoryPropertyFlags::HOST_VISIBLE | MemoryPropertyFlags::HOST_COHERENT);
        // SAFETY: both buffers have `size` bytes.
        self.run(|device, commands| unsafe {
            let all = vk::BufferCopy::default().size(size);
            device.cmd_copy_buffer(commands, outputs.buffer, host, &[all]);
            self.barrier(
                (Stage::TRANSFER, Access::TRANSFER_WRITE),
                (Stage::HOST, Access::HOST_READ),
            );
        });
        // SAFETY: the memory is coherent, and the copy that filled it has finished.
        unsafe {
            let values = self.device.map_memory(memory, 0, size, Default::default()).unwrap();
            slice::from_raw_parts(values.cast(), outputs.sets.len() * ITEMS).to_vec()
        }
    }
}

impl Drop for Ash {
    fn drop(&mut self) {
        let device = &self.device;
        // SAFETY: the device is idle, and children go before their parents.
        unsafe {
            let _ = device.device_wait_idle();
            for pool in self.descriptor_pools.take() {
                device.destroy_descriptor_pool(pool, None);
            }
            for (buffer, memory) in self.buffers.take() {
                device.destroy_buffer(buffer, None);
                device.free_memory(memory, None);
            }
            device.destroy_pipeline(self.pipeline, None);
            device.destroy_pipeline_layout(self.layout, None);
            device.destroy_descriptor_set_layout(self.set_layout, None);
            device.destroy_semaphore(self.semaphore, None);
            device.destroy_command_pool(self.command_pool, None);
            device.destroy_device(None);
            self.instance.destroy_instance(None);
        }
    }
}
