//! Manages the memory of a Vulkan queue of your own with `ebbtide-gc`, using plain `ash` and no
//! engine.
//!
//! It takes two small adapters. [`ExternalTimeline`] tells the collector how far the queue has got,
//! and [`SlabSource`] gives the pool its memory. `run` then drops blocks while the device is still
//! using them, and checks that none was reused too early.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{slice, thread};

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};
use ebbtide_gc::{
    Collector, Error, ErrorKind, ExternalTimeline, Garbage, Policy, Pool, PoolOptions, Result,
    SlabSource, Tick, Timeline, Workers,
};

const TEMPORARIES: u32 = 100;
const BYTES: u64 = 8 << 20;

struct Gpu {
    _entry: ash::Entry,
    instance: ash::Instance,
    device: ash::Device,
    memory: vk::PhysicalDeviceMemoryProperties,
    queue: vk::Queue,
    commands: vk::CommandPool,
    /// A timeline semaphore, which submission number `n` sets to `n` when it finishes.
    semaphore: vk::Semaphore,
    submitted: AtomicU64,
}

fn failed(result: vk::Result) -> Error {
    let full = [vk::Result::ERROR_OUT_OF_DEVICE_MEMORY, vk::Result::ERROR_OUT_OF_HOST_MEMORY];
    let kind = if full.contains(&result) { ErrorKind::OutOfMemory } else { ErrorKind::Driver };
    Error::new(kind, result.to_string())
}

impl Gpu {
    fn open() -> Result<Self, Box<dyn std::error::Error>> {
        // SAFETY: each object is made from live parents, with features that Vulkan 1.2 requires.
        unsafe {
            let entry = ash::Entry::load()?;
            let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
            let info = vk::InstanceCreateInfo::default().application_info(&application);
            let instance = entry.create_instance(&info, None)?;
            let physical = *instance.enumerate_physical_devices()?.first().ok_or("no device")?;
            let family = (instance.get_physical_device_queue_family_properties(physical).iter())
                .position(|family| family.queue_flags.contains(vk::QueueFlags::COMPUTE))
                .ok_or("no compute queue")? as u32;
            let queue = vk::DeviceQueueCreateInfo::default().queue_family_index(family);
            let queues = [queue.queue_priorities(&[1.0])];
            let mut wanted = vk::PhysicalDeviceVulkan12Features::default().timeline_semaphore(true);
            let info = vk::DeviceCreateInfo::default().queue_create_infos(&queues);
            let device = instance.create_device(physical, &info.push_next(&mut wanted), None)?;
            let mut timeline =
                vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
            let semaphore = vk::SemaphoreCreateInfo::default().push_next(&mut timeline);
            let commands = vk::CommandPoolCreateInfo::default().queue_family_index(family);
            Ok(Self {
                memory: instance.get_physical_device_memory_properties(physical),
                queue: device.get_device_queue(family, 0),
                commands: device.create_command_pool(&commands, None)?,
                semaphore: device.create_semaphore(&semaphore, None)?,
                submitted: AtomicU64::new(0),
                _entry: entry,
                instance,
                device,
            })
        }
    }

    /// Submits the transfer that `record` records, with a barrier after it.
    ///
    /// The barrier is needed because the pool may hand a stream a block that the stream's earlier
    /// work still uses, and without barriers a Vulkan queue does not keep its commands in order.
    ///
    /// # Safety
    ///
    /// Only one thread may submit, and what it records must stay valid until it has run.
    unsafe fn submit(&self, record: impl FnOnce(vk::CommandBuffer)) -> Result<(), vk::Result> {
        let device = &self.device;
        let semaphores = [self.semaphore];
        let ticks = [self.issued() + 1];
        let info = vk::CommandBufferAllocateInfo::default().command_pool(self.commands);
        let barrier = [vk::MemoryBarrier::default()
            .src_access_mask(Access::TRANSFER_WRITE)
            .dst_access_mask(Access::TRANSFER_READ | Access::TRANSFER_WRITE | Access::HOST_READ)];
        let from = Stage::TRANSFER;
        let to = Stage::TRANSFER | Stage::HOST;
        let flags = vk::DependencyFlags::empty();
        let mut signal = vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&ticks);
        let submit =
            vk::SubmitInfo::default().signal_semaphores(&semaphores).push_next(&mut signal);
        // SAFETY: the caller promises that no other thread uses the queue or the command pool, and
        // that what it records stays valid. The command buffer lives as long as its pool.
        unsafe {
            let commands = device.allocate_command_buffers(&info.command_buffer_count(1))?;
            device.begin_command_buffer(commands[0], &Default::default())?;
            record(commands[0]);
            device.cmd_pipeline_barrier(commands[0], from, to, flags, &barrier, &[], &[]);
            device.end_command_buffer(commands[0])?;
            device.queue_submit(
                self.queue,
                &[submit.command_buffers(&commands)],
                vk::Fence::null(),
            )?;
        }
        self.submitted.store(ticks[0], Ordering::SeqCst);
        Ok(())
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: `Slabs` holds an `Arc` of this, so the pool and its slabs are gone. Nothing else
        // uses these objects once the device is idle.
        unsafe {
            let _ = self.device.device_wait_idle();
            self.device.destroy_command_pool(self.commands, None);
            self.device.destroy_semaphore(self.semaphore, None);
            self.device.destroy_device(None);
            self.instance.destroy_instance(None);
        }
    }
}

impl ExternalTimeline for Gpu {
    fn issued(&self) -> Tick {
        self.submitted.load(Ordering::SeqCst)
    }

    fn completed(&self) -> Result<Tick> {
        // SAFETY: the semaphore is a live timeline, which any thread may read.
        unsafe { self.device.get_semaphore_counter_value(self.semaphore) }.map_err(failed)
    }
}

/// A buffer with memory of its own, which the host can map.
#[derive(Clone, Copy)]
struct Slab {
    buffer: vk::Buffer,
    memory: vk::DeviceMemory,
}

/// Where the pool gets its memory.
struct Slabs(Arc<Gpu>);

impl SlabSource for Slabs {
    type Slab = Slab;

    fn allocate(&self, bytes: u64) -> Result<Self::Slab> {
        let Gpu { device, memory, .. } = &*self.0;
        let usage = vk::BufferUsageFlags::TRANSFER_SRC | vk::BufferUsageFlags::TRANSFER_DST;
        let host = vk::MemoryPropertyFlags::HOST_VISIBLE | vk::MemoryPropertyFlags::HOST_COHERENT;
        // SAFETY: the memory has the size and a type that the buffer asks for.
        unsafe {
            let info = vk::BufferCreateInfo::default().size(bytes).usage(usage);
            let buffer = device.create_buffer(&info, None).map_err(failed)?;
            let needs = device.get_buffer_memory_requirements(buffer);
            let index = (0..memory.memory_type_count)
                .filter(|index| needs.memory_type_bits & (1 << index) != 0)
                .find(|&index| memory.memory_types[index as usize].property_flags.contains(host))
                .expect("Vulkan offers coherent host memory for every buffer");
            let info = vk::MemoryAllocateInfo::default().allocation_size(needs.size);
            let memory = device.allocate_memory(&info.memory_type_index(index), None);
            let bound = memory.and_then(|memory| device.bind_buffer_memory(buffer, memory, 0));
            let slab = Slab { buffer, memory: memory.unwrap_or_default() };
            bound.inspect_err(|_| self.free(slab, bytes)).map(|()| slab).map_err(failed)
        }
    }

    fn free(&self, slab: Slab, _bytes: u64) {
        // SAFETY: the pool frees a slab once, after all of its uses have completed.
        unsafe {
            self.0.device.destroy_buffer(slab.buffer, None);
            self.0.device.free_memory(slab.memory, None);
        }
    }
}

fn run(gpu: &Arc<Gpu>) -> Result<(), Box<dyn std::error::Error>> {
    let stream = Timeline::external(&Workers::new(), gpu.clone());
    let mut options = PoolOptions::default();
    options.limit = 64 << 20;
    let pool = Pool::new(Slabs(gpu.clone()), options)?;
    let collector = Collector::builder(Policy::Immediate).build();
    let allocate = |bytes| pool.allocate_or_reclaim(bytes, Some(&stream), &collector, &[]);
    let (results, _) = allocate(4 * u64::from(TEMPORARIES))?;
    let device = &gpu.device;
    let &Slab { buffer: results_buffer, memory: results_memory } = results.slab();

    // This makes 800 MiB of temporaries under a limit of 64 MiB. Each is filled with its index, and
    // its last word is copied to `results`.
    for index in 0..TEMPORARIES {
        let (block, mut uses) = allocate(BYTES)?;
        let buffer = block.slab().buffer;
        let start = block.offset();
        let dst_offset = results.offset() + 4 * u64::from(index);
        let word = [vk::BufferCopy { src_offset: start + BYTES - 4, dst_offset, size: 4 }];
        // SAFETY: only this thread submits. `results` outlives all the work, and the collector
        // keeps `block` from being freed until its uses have finished.
        unsafe {
            gpu.submit(|commands| device.cmd_fill_buffer(commands, buffer, start, BYTES, index))?;
            gpu.submit(|commands| device.cmd_copy_buffer(commands, buffer, results_buffer, &word))?;
        }
        // Give the block up while the device may still be using it, and say which work that is.
        uses.join(&[stream.latest()]);
        collector.add(Garbage::block(block, uses));
    }
    stream.latest().wait(None)?;

    // SAFETY: the memory is coherent and holds `results`, whose copies have all finished.
    let words = unsafe {
        let at = device.map_memory(
            results_memory,
            results.offset(),
            results.size(),
            Default::default(),
        )?;
        slice::from_raw_parts(at.cast::<u32>(), TEMPORARIES as usize).to_vec()
    };
    assert_eq!(words, Vec::from_iter(0..TEMPORARIES), "a temporary was reused too early");
    results.free(Default::default());
    collector.wait(None)?;
    pool.trim();
    println!("{:#?}", pool.stats());
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let gpu = Arc::new(Gpu::open()?);
    run(&gpu)?;
    // A worker thread drops the timeline's handle to `gpu`. Wait for that, so that this thread
    // destroys the device, and no other is inside the Vulkan driver when the process exits.
    while Arc::strong_count(&gpu) > 1 {
        thread::yield_now();
    }
    Ok(())
}
