//! A stream's clock, which is read through Vulkan's timestamp queries.

use std::sync::Arc;
use std::time::Duration;

use ash::vk::{self, PipelineStageFlags as Stage};
use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::contract::timing::Timestamps;
use ebbtide_runtime_core::process::NativeCall;

use crate::device::Device;
use crate::error::failed;

/// The queries of one timed command, and where their readings go.
pub(super) struct Readings {
    pool: vk::QueryPool,
    count: u32,
    /// How many of the queries have been recorded.
    taken: u32,
    timestamps: Arc<Timestamps>,
    device: Arc<Device>,
}

impl Readings {
    /// Makes the queries for a command of `parts` parts. The caller must hold a [`NativeCall`].
    pub(super) fn new(
        device: &Arc<Device>,
        parts: usize,
        timestamps: &Arc<Timestamps>,
    ) -> Result<Self> {
        let count = parts as u32 + 1;
        let info = vk::QueryPoolCreateInfo::default()
            .query_type(vk::QueryType::TIMESTAMP)
            .query_count(count);
        // SAFETY: every device has pools of this type, and the count is not zero.
        let pool = unsafe { device.raw.create_query_pool(&info, None) }
            .map_err(failed("vkCreateQueryPool"))?;
        Ok(Self { pool, count, taken: 0, timestamps: timestamps.clone(), device: device.clone() })
    }

    /// Records the next reading. It is taken when all earlier commands have ended, and a barrier
    /// keeps later ones from starting sooner. Otherwise independent commands would overlap, and one
    /// would be charged for the time of another.
    ///
    /// # Safety
    /// `commands` must be open for recording, for a hardware queue that can compute. This value
    /// must be kept until they have run, and must have a query left.
    pub(super) unsafe fn take(&mut self, commands: vk::CommandBuffer) {
        let raw = &self.device.raw;
        let all = Stage::ALL_COMMANDS;
        // SAFETY: the caller promises an open command buffer and a query. The device has a clock,
        // so all its queues that can compute have timestamps.
        unsafe {
            if self.taken == 0 {
                raw.cmd_reset_query_pool(commands, self.pool, 0, self.count);
            }
            raw.cmd_write_timestamp(commands, Stage::BOTTOM_OF_PIPE, self.pool, self.taken);
            raw.cmd_pipeline_barrier(commands, all, all, Default::default(), &[], &[], &[]);
        }
        self.taken += 1;
    }
}

impl Drop for Readings {
    fn drop(&mut self) {
        let Ok(_call) = NativeCall::begin() else { return };
        // SAFETY: the value is dropped before its queries are recorded, or with their batch's
        // contents, which the device has then finished with.
        unsafe { self.device.raw.destroy_query_pool(self.pool, None) }
    }
}

/// Turns the queries of one stream into readings. The device's counter may have as few as 36 bits,
/// so this adds up the steps between one value and the next, which survive its wrapping around.
pub(super) struct Clock {
    /// The bits of a value that count.
    mask: u64,
    /// The latest value that has been read, if any has.
    latest: Option<u64>,
    /// The counts from the stream's first value to its latest.
    counts: u64,
}

impl Clock {
    /// A clock for the hardware queues of `family`. The caller must hold a [`NativeCall`].
    pub(super) fn new(device: &Device, family: u32) -> Self {
        let instance = &device.instance.raw;
        // SAFETY: the adapter is one of this instance's.
        let families =
            unsafe { instance.get_physical_device_queue_family_properties(device.adapter.raw) };
        let unused_bits = 64 - families[family as usize].timestamp_valid_bits.min(64);
        Self { mask: u64::MAX.checked_shr(unused_bits).unwrap_or(0), latest: None, counts: 0 }
    }

    /// Reports the readings of a command that has ended. Commands must come in their stream's
    /// order. If the driver fails, nothing is reported.
    pub(super) fn report(&mut self, readings: &Readings) {
        let Ok(_call) = NativeCall::begin() else { return };
        let Readings { pool, count, timestamps, device, .. } = readings;
        let mut values = vec![0u64; *count as usize];
        let flags = vk::QueryResultFlags::TYPE_64;
        // SAFETY: the pool has this many queries, and the batch that wrote them has finished.
        if unsafe { device.raw.get_query_pool_results(*pool, 0, &mut values, flags) }.is_err() {
            return;
        }
        let nanos_per_count = f64::from(device.adapter.limits.timestamp_period);
        let read = |value: u64| {
            let previous = self.latest.replace(value).unwrap_or(value);
            self.counts = self.counts.saturating_add(value.wrapping_sub(previous) & self.mask);
            Duration::from_nanos((self.counts as f64 * nanos_per_count) as u64)
        };
        timestamps.report(values.into_iter().map(read).collect());
    }
}
