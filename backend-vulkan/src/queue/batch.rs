//! A batch: one command buffer, and everything that must stay alive until it has run.
//!
//! A queue records its commands into primary batches, and uses each again once it has finished. A
//! recorded run of a sequence (see `replay`) is a secondary batch, which is never cleared.

use std::sync::Arc;

use ash::vk;
use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::process::NativeCall;

use super::clock::Readings;
use super::descriptors::BatchSets;
use super::recent::RecentLaunches;
use super::scratch::Constants;
use crate::device::Device;
use crate::error::failed;
use crate::memory::SlabRegion;

/// What a command buffer has bound at the moment, so that a launch can skip binding it again.
#[derive(Clone, Copy, Default)]
pub(super) struct Bound {
    pub(super) pipeline: vk::Pipeline,
    pub(super) set: vk::DescriptorSet,
}

/// A command buffer with a command pool of its own, so that it can be reset while other batches are
/// recorded.
pub(super) struct Batch {
    pub(super) commands: vk::CommandBuffer,
    /// The semaphores of other queues, and the values that they must reach before the batch starts.
    pub(super) waits: Vec<(vk::Semaphore, u64)>,
    pub(super) bound: Bound,
    /// Whether the batch writes mapped memory. If so, it must end with a barrier for the host.
    pub(super) writes_mapped: bool,
    pub(super) constants: Constants,
    pub(super) own_sets: BatchSets,
    pub(super) recent: RecentLaunches,
    /// The queries of the commands that are timed, in order.
    pub(super) readings: Vec<Readings>,
    /// The kernels, descriptor pools, scratch slabs and recorded runs that the commands use.
    kept: Vec<Arc<dyn Send + Sync>>,
    pool: vk::CommandPool,
    device: Arc<Device>,
}

impl Batch {
    /// Makes an empty batch for the hardware queues of `family`.
    pub(super) fn new(
        device: &Arc<Device>,
        family: u32,
        level: vk::CommandBufferLevel,
    ) -> Result<Self> {
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(family);
        // SAFETY: `family` is that of one of the device's hardware queues.
        let pool = unsafe { device.raw.create_command_pool(&info, None) }
            .map_err(failed("vkCreateCommandPool"))?;
        let mut batch = Self {
            commands: vk::CommandBuffer::null(),
            waits: Vec::new(),
            bound: Bound::default(),
            writes_mapped: false,
            readings: Vec::new(),
            kept: Vec::new(),
            constants: Constants::default(),
            own_sets: BatchSets::default(),
            recent: RecentLaunches::default(),
            pool,
            device: device.clone(),
        };
        let info = vk::CommandBufferAllocateInfo::default()
            .command_pool(pool)
            .level(level)
            .command_buffer_count(1);
        // SAFETY: the pool was just created, so no other thread can be using it.
        let buffers = unsafe { device.raw.allocate_command_buffers(&info) };
        batch.commands = buffers.map_err(failed("vkAllocateCommandBuffers"))?[0];
        Ok(batch)
    }

    /// Starts recording. The batch must be new, or have finished and been cleared.
    pub(super) fn begin(&mut self, usage: vk::CommandBufferUsageFlags) -> Result<()> {
        // A secondary command buffer needs this structure, and a primary one ignores it.
        let inherited = vk::CommandBufferInheritanceInfo::default();
        let info = vk::CommandBufferBeginInfo::default().flags(usage).inheritance_info(&inherited);
        // SAFETY: the command buffer of a new or cleared batch is in its initial state.
        unsafe { self.device.raw.begin_command_buffer(self.commands, &info) }
            .map_err(failed("vkBeginCommandBuffer"))
    }

    /// Empties a batch that has finished, so that it can be used again, and lets go of what it
    /// kept.
    pub(super) fn clear(&mut self) -> Result<()> {
        // SAFETY: the batcher clears a batch only after the device has reached its tick.
        unsafe { self.device.raw.reset_command_pool(self.pool, Default::default()) }
            .map_err(failed("vkResetCommandPool"))?;
        self.bound = Bound::default();
        self.writes_mapped = false;
        self.constants.rewind();
        self.own_sets.rewind();
        self.recent.clear();
        self.waits.clear();
        self.readings.clear();
        self.kept.clear();
        Ok(())
    }

    /// Keeps `object` alive until the batch has finished.
    #[inline]
    pub(super) fn keep<T: Send + Sync + 'static>(&mut self, object: &Arc<T>) {
        // Consecutive commands mostly keep the same objects. Looking at the last few avoids most
        // duplicates, and the rest do no harm.
        let is_it = |kept: &Arc<_>| std::ptr::addr_eq(Arc::as_ptr(kept), Arc::as_ptr(object));
        if !self.kept.iter().rev().take(4).any(is_it) {
            self.kept.push(object.clone());
        }
    }

    /// Calls `record`. If that fails, and so has recorded nothing, this lets go of what it has
    /// kept. The batch might otherwise stay open, with a large scratch slab, for as long as the
    /// queue gets no other command.
    #[inline]
    pub(super) fn attempt(&mut self, record: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let kept_before = self.kept.len();
        let waits_before = self.waits.len();
        record(self).inspect_err(|_| {
            // The launches and waits that were prepared for the command refer to those objects.
            self.recent.clear();
            self.waits.truncate(waits_before);
            self.kept.truncate(kept_before);
        })
    }

    /// Copies `bytes` to memory that the device can read, and that lasts until the batch has
    /// finished.
    pub(super) fn constant(&mut self, bytes: &[u8]) -> Result<SlabRegion> {
        let (region, slab) = self.constants.add(&self.device, bytes)?;
        self.keep(&slab);
        Ok(region)
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let Ok(_call) = NativeCall::begin() else { return };
        // SAFETY: a batch is dropped only before it is submitted or after its work has ended, so
        // the device is not using the pool's command buffer.
        unsafe { self.device.raw.destroy_command_pool(self.pool, None) }
    }
}
