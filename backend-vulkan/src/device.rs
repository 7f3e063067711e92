//! A logical device and its hardware queues.

use std::sync::{Arc, OnceLock};

use ash::{ext, vk};
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::sync::{AtomicU64, Mutex, Ordering, Rank};
use ebbtide_runtime_core::{Error, Result};

use crate::adapter::Adapter;
use crate::instance::Instance;
use crate::{Probe, failed};

pub(crate) struct Device {
    pub(crate) raw: ash::Device,
    pub(crate) adapter: Adapter,
    /// Those that compute come first.
    pub(crate) queues: Vec<HardwareQueue>,
    /// Live `VkDeviceMemory` objects, of which a device allows only so many.
    pub(crate) allocations: AtomicU64,
    pub(crate) probe: Arc<Probe>,
    pub(crate) instance: Arc<Instance>,
    streams_made: AtomicU64,
    steps: AtomicU64,
    serials: AtomicU64,
    loss: OnceLock<Error>,
}

/// Any number of streams may share one: each waits only for work that was submitted earlier.
pub(crate) struct HardwareQueue {
    pub(crate) raw: Mutex<vk::Queue>,
    pub(crate) family: u32,
    pub(crate) computes: bool,
}

impl Device {
    pub(crate) fn open(
        instance: &Arc<Instance>,
        adapter: &Adapter,
        probe: &Arc<Probe>,
    ) -> Result<Arc<Self>> {
        let has = adapter.features;
        let most = adapter.families.iter().map(|family| family.queues).max().unwrap_or(0);
        let priorities = vec![1.0; most as usize];
        let queues = adapter.families.iter().map(|family| {
            let info = vk::DeviceQueueCreateInfo::default().queue_family_index(family.index);
            info.queue_priorities(&priorities[..family.queues as usize])
        });
        let queues: Vec<_> = queues.collect();
        let extensions = has.budget.then_some(ext::memory_budget::NAME.as_ptr());
        let core = vk::PhysicalDeviceFeatures::default()
            .shader_float64(has.float64)
            .shader_int64(has.int64);
        let mut v11 = vk::PhysicalDeviceVulkan11Features::default()
            .storage_buffer16_bit_access(has.float16)
            .uniform_and_storage_buffer16_bit_access(has.float16)
            .storage_push_constant16(has.push_constants16);
        let mut v12 = vk::PhysicalDeviceVulkan12Features::default()
            .timeline_semaphore(true)
            .shader_float16(has.float16)
            .shader_buffer_int64_atomics(has.int64_atomics)
            .shader_shared_int64_atomics(has.int64_atomics)
            .shader_subgroup_extended_types(has.subgroup_types)
            .buffer_device_address(has.addresses);
        let info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(extensions.as_slice())
            .enabled_features(&core)
            .push_next(&mut v11)
            .push_next(&mut v12);
        // SAFETY: the adapter reported every feature, extension and queue that is asked for.
        let raw = unsafe { instance.raw.create_device(adapter.raw, &info, None) }
            .map_err(failed("vkCreateDevice"))?;

        NativeCall::precede_exit_handlers();
        let indices =
            adapter.families.iter().flat_map(|it| (0..it.queues).map(move |index| (it, index)));
        let queues = indices.map(|(family, index)| HardwareQueue {
            // SAFETY: the device was made with this queue.
            raw: Mutex::new(Rank::Driver, unsafe { raw.get_device_queue(family.index, index) }),
            family: family.index,
            computes: family.computes,
        });
        Ok(Arc::new(Self {
            queues: queues.collect(),
            raw,
            adapter: adapter.clone(),
            allocations: AtomicU64::new(0),
            probe: probe.clone(),
            instance: instance.clone(),
            streams_made: AtomicU64::new(0),
            steps: AtomicU64::new(0),
            serials: AtomicU64::new(0),
            loss: OnceLock::new(),
        }))
    }

    /// The index of the hardware queue for a new stream. Streams take the compute queues in turn.
    pub(crate) fn assign_queue(&self, only_copies: bool) -> usize {
        let computing = self.queues.iter().filter(|queue| queue.computes).count();
        if only_copies && computing < self.queues.len() {
            return computing;
        }
        self.streams_made.fetch_add(1, Ordering::SeqCst) as usize % computing
    }

    /// Notes an error after which a semaphore will never be signalled, so that nothing more is
    /// submitted that might wait for it.
    pub(crate) fn lose(&self, error: Error) -> Error {
        self.loss.get_or_init(|| error).clone()
    }

    /// A number that no other object of this device ever has.
    pub(crate) fn serial(&self) -> u64 {
        self.serials.fetch_add(1, Ordering::SeqCst)
    }

    /// Notes a step of work. Drivers and layers set themselves up bit by bit over the first ones.
    /// [`NativeCall::note_use`] counts for the process, whose first steps may be long past by now.
    pub(crate) fn note_use(&self) {
        let steps = self.steps.fetch_add(1, Ordering::SeqCst);
        if steps < 16 || steps.is_power_of_two() {
            NativeCall::precede_exit_handlers();
        }
    }

    pub(crate) fn check_alive(&self) -> Result<()> {
        if self.probe.device_is_lost() {
            self.lose(failed("a call under test")(vk::Result::ERROR_DEVICE_LOST));
        }
        self.loss.get().cloned().map_or(Ok(()), Err)
    }

    /// Waits for everything that has been submitted, by us or through the raw handles. Unlike
    /// `vkDeviceWaitIdle`, it keeps no queue locked meanwhile.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.check_alive()?;
        let _call = NativeCall::begin()?;
        // SAFETY: the queue is locked for the submit, and the fence outlives its use.
        let drain = |queue: &HardwareQueue| unsafe {
            let fence = self.raw.create_fence(&Default::default(), None)?;
            let submitted = self.raw.queue_submit(*queue.raw.lock(), &[], fence);
            let waited =
                submitted.and_then(|()| self.raw.wait_for_fences(&[fence], true, u64::MAX));
            self.raw.destroy_fence(fence, None);
            waited
        };
        self.queues.iter().try_for_each(drain).map_err(failed("waiting for the device"))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let Ok(_call) = NativeCall::begin() else { return };
        // SAFETY: every queue, batch and pipeline holds the device, and the driver outlives its slabs.
        unsafe { self.raw.destroy_device(None) }
    }
}
