//! An opened (logical) device, with its hardware queues and the record of whether it is lost.
//!
//! Everything that is made from a device holds an `Arc` of it, except slabs, which the engine frees
//! before it drops the driver. The `memory` module adds the methods that deal with slabs.

use std::sync::{Arc, OnceLock};

use ash::vk;
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::sync::{AtomicU64, Mutex, Ordering, Rank};
use ebbtide_runtime_core::{Error, Result};

use crate::adapter::Adapter;
use crate::creation::CreationLock;
use crate::error::failed;
use crate::instance::Instance;
use crate::probe::{Probe, SignalLock};

/// A `VkDevice`, which is destroyed when this is dropped. That takes the [`CreationLock`].
pub(crate) struct Device {
    pub(crate) raw: ash::Device,
    pub(crate) adapter: Adapter,
    /// The queues that can compute, followed by at most one that is just for transfers.
    pub(crate) queues: Vec<HardwareQueue>,
    /// The number of live `VkDeviceMemory` objects, which the device limits.
    pub(crate) allocations: AtomicU64,
    pub(crate) probe: Arc<Probe>,
    pub(crate) signal_lock: SignalLock,
    pub(crate) instance: Arc<Instance>,
    /// How many streams have been given a compute queue.
    streams_made: AtomicU64,
    /// How many times [`note_use`](Self::note_use) has been called.
    uses: AtomicU64,
    next_serial: AtomicU64,
    /// The first error that lost the device.
    loss: OnceLock<Error>,
}

/// A `VkQueue`.
///
/// Any number of streams may share one without deadlock, because a batch waits only for work that
/// was submitted before it.
pub(crate) struct HardwareQueue {
    /// Vulkan lets only one thread at a time submit to a queue, hence the lock.
    pub(crate) raw: Mutex<vk::Queue>,
    pub(crate) family: u32,
    pub(crate) computes: bool,
}

impl Device {
    /// Opens `adapter`, with all the features and queues that were chosen for it.
    pub(crate) fn open(
        _lock: &CreationLock,
        instance: &Arc<Instance>,
        adapter: &Adapter,
        probe: &Arc<Probe>,
    ) -> Result<Arc<Self>> {
        let most = adapter.families.iter().map(|family| family.queues).max().unwrap_or(0);
        let priorities = vec![1.0; most as usize];
        let queues = adapter.families.iter().map(|family| {
            let info = vk::DeviceQueueCreateInfo::default().queue_family_index(family.index);
            info.queue_priorities(&priorities[..family.queues as usize])
        });
        let queues: Vec<_> = queues.collect();
        let mut wanted = adapter.shader_features.request();
        wanted.v12.timeline_semaphore = vk::TRUE;
        wanted.extensions.extend(adapter.extensions.iter().map(|name| name.as_ptr()));
        let info = wanted.add_to(vk::DeviceCreateInfo::default().queue_create_infos(&queues));
        // SAFETY: the adapter reported every feature, extension and queue that is asked for.
        let raw = unsafe { instance.raw.create_device(adapter.raw, &info, None) }
            .map_err(failed("vkCreateDevice"))?;

        // Making a device may have registered exit handlers of the Vulkan driver's. The runtime's
        // wait for native calls has to run before those do.
        NativeCall::precede_exit_handlers();
        let indices =
            adapter.families.iter().flat_map(|it| (0..it.queues).map(move |index| (it, index)));
        let queues = indices.map(|(family, index)| HardwareQueue {
            // SAFETY: the device was created above with this many queues of this family.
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
            signal_lock: SignalLock::default(),
            instance: instance.clone(),
            streams_made: AtomicU64::new(0),
            uses: AtomicU64::new(0),
            next_serial: AtomicU64::new(0),
            loss: OnceLock::new(),
        }))
    }

    /// Chooses the hardware queue for a new stream, and returns its index in `queues`.
    ///
    /// A stream that `only_copies` gets the transfer queue, if there is one. Other streams take the
    /// compute queues in turn.
    pub(crate) fn assign_queue(&self, only_copies: bool) -> usize {
        let computing = self.queues.iter().filter(|queue| queue.computes).count();
        if only_copies && computing < self.queues.len() {
            return computing;
        }
        self.streams_made.fetch_add(1, Ordering::SeqCst) as usize % computing
    }

    /// Creates a timeline semaphore at zero. The caller must hold a [`NativeCall`].
    pub(crate) fn timeline_semaphore(&self) -> Result<vk::Semaphore> {
        let mut timeline =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut timeline);
        // SAFETY: every device is opened with timeline semaphores turned on.
        unsafe { self.raw.create_semaphore(&info, None) }.map_err(failed("vkCreateSemaphore"))
    }

    /// Submits `batches` to one of the device's hardware queues.
    ///
    /// # Safety
    /// The caller owes what `vkQueueSubmit` asks for, apart from locking the queue.
    #[inline]
    pub(crate) unsafe fn submit(
        &self,
        queue: &HardwareQueue,
        batches: &[vk::SubmitInfo<'_>],
        fence: vk::Fence,
    ) -> Result<(), vk::Result> {
        let queue = queue.raw.lock();
        // SAFETY: the queue is locked, and the caller promises the rest.
        self.signal_lock
            .between_signals(|| unsafe { self.raw.queue_submit(*queue, batches, fence) })
    }

    /// Marks the device as lost, and returns the first error that did so.
    ///
    /// Call it for any error after which a semaphore may never be signalled. From then on nothing
    /// is submitted, since new work might wait for that semaphore for ever.
    pub(crate) fn lose(&self, error: Error) -> Error {
        self.loss.get_or_init(|| error).clone()
    }

    /// Returns a new serial number, which identifies a slab or a pipeline of this device.
    ///
    /// Vulkan may reuse the handle of a destroyed object, but a serial number never recurs, so
    /// caches are keyed by it.
    pub(crate) fn serial(&self) -> u64 {
        self.next_serial.fetch_add(1, Ordering::SeqCst)
    }

    /// Counts a submit or a wait, and now and then puts the runtime's exit handler first again.
    ///
    /// Vulkan drivers and layers set themselves up during a device's first few operations, and
    /// register exit handlers as they do. [`NativeCall::note_use`] serves the same purpose, but it
    /// counts for the whole process, whose first operations may be long past when this device is
    /// opened.
    pub(crate) fn note_use(&self) {
        let uses = self.uses.fetch_add(1, Ordering::SeqCst);
        if uses < 16 || uses.is_power_of_two() {
            NativeCall::precede_exit_handlers();
        }
    }

    /// Fails with the error that lost the device, if it is lost.
    pub(crate) fn check_alive(&self) -> Result<()> {
        if self.probe.device_is_lost() {
            self.lose(failed("a call under test")(vk::Result::ERROR_DEVICE_LOST));
        }
        self.loss.get().cloned().map_or(Ok(()), Err)
    }

    /// Waits for everything that has been submitted, whether by this driver or by other code
    /// through the raw handles. Unlike `vkDeviceWaitIdle`, this needs no queue to stay locked
    /// during the wait.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.check_alive()?;
        let _call = NativeCall::begin()?;
        // An empty submit signals its fence once all earlier work on its queue has finished.
        // SAFETY: the fence is new, and is destroyed only after the wait for it has ended.
        let drain = |queue: &HardwareQueue| unsafe {
            let fence = self.raw.create_fence(&Default::default(), None)?;
            let submitted = self.submit(queue, &[], fence);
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
        let Ok(_lock) = CreationLock::take() else { return };
        // SAFETY: every queue, batch and pipeline holds an `Arc` of the device, so all are gone.
        // The engine frees its slabs before it drops the driver, which holds one too.
        unsafe { self.raw.destroy_device(None) }
    }
}
