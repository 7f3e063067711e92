//! A command buffer, and everything that must live until it has run.

use std::sync::Arc;

use ash::vk;
use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::driver::Region;
use ebbtide_runtime_core::process::NativeCall;

use super::descriptors::SpareSets;
use super::scratch::Constants;
use crate::device::Device;
use crate::{VulkanSlab, failed};

pub(crate) struct Batch {
    pub(crate) commands: vk::CommandBuffer,
    pub(crate) waits: Vec<(vk::Semaphore, u64)>,
    pub(crate) bound: (vk::Pipeline, vk::DescriptorSet),
    /// It writes memory that the host may read.
    pub(crate) writes_mapped: bool,
    pub(super) constants: Constants,
    pub(super) spare_sets: SpareSets,
    kept: Vec<Arc<dyn Send + Sync>>,
    pool: vk::CommandPool,
    device: Arc<Device>,
}

impl Batch {
    pub(crate) fn new(
        device: &Arc<Device>,
        family: u32,
        level: vk::CommandBufferLevel,
    ) -> Result<Self> {
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(family);
        // SAFETY: the device has this family.
        let pool = unsafe { device.raw.create_command_pool(&info, None) }
            .map_err(failed("vkCreateCommandPool"))?;
        let (commands, waits, bound, writes_mapped, kept, constants, spare_sets) =
            Default::default();
        let mut batch = Self {
            commands,
            waits,
            bound,
            writes_mapped,
            kept,
            constants,
            spare_sets,
            pool,
            device: device.clone(),
        };
        let info = vk::CommandBufferAllocateInfo::default()
            .command_pool(pool)
            .level(level)
            .command_buffer_count(1);
        // SAFETY: the pool is ours alone.
        let buffers = unsafe { device.raw.allocate_command_buffers(&info) };
        batch.commands = buffers.map_err(failed("vkAllocateCommandBuffers"))?[0];
        Ok(batch)
    }

    /// Starts recording. The batch is new, or has finished and been cleared.
    pub(crate) fn begin(&mut self, usage: vk::CommandBufferUsageFlags) -> Result<()> {
        // Only a secondary buffer reads it.
        let inherited = vk::CommandBufferInheritanceInfo::default();
        let info = vk::CommandBufferBeginInfo::default().flags(usage).inheritance_info(&inherited);
        // SAFETY: the buffer is in its initial state.
        unsafe { self.device.raw.begin_command_buffer(self.commands, &info) }
            .map_err(failed("vkBeginCommandBuffer"))
    }

    /// Makes a finished batch as good as new.
    pub(crate) fn clear(&mut self) -> Result<()> {
        // SAFETY: the device has finished with the batch.
        unsafe { self.device.raw.reset_command_pool(self.pool, Default::default()) }
            .map_err(failed("vkResetCommandPool"))?;
        (self.bound, self.writes_mapped) = Default::default();
        self.constants.rewind();
        self.spare_sets.rewind();
        self.waits.clear();
        self.kept.clear();
        Ok(())
    }

    /// Holds `object` until the batch has finished.
    #[inline]
    pub(crate) fn keep<T: Send + Sync + 'static>(&mut self, object: &Arc<T>) {
        let is_it = |kept: &Arc<_>| std::ptr::addr_eq(Arc::as_ptr(kept), Arc::as_ptr(object));
        if !self.kept.iter().rev().take(4).any(is_it) {
            self.kept.push(object.clone());
        }
    }

    /// Memory that holds `bytes` until the batch has finished.
    pub(crate) fn constant(&mut self, bytes: &[u8]) -> Result<Region<VulkanSlab>> {
        let (region, slab) = self.constants.add(&self.device, bytes)?;
        self.keep(&slab);
        Ok(region)
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let Ok(_call) = NativeCall::begin() else { return };
        // SAFETY: a batch is dropped before it is submitted, or after its work has ended.
        unsafe { self.device.raw.destroy_command_pool(self.pool, None) }
    }
}
