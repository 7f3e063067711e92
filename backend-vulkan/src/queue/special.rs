//! The two less usual things that a batch may hold: a command that is timed, and a library call.

use std::sync::Arc;

use ash::vk::{self, Handle as _};
use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::contract::timing::Timestamps;
use ebbtide_runtime_core::driver::{Arg, Command, Driver};
use ebbtide_runtime_core::process::NativeCall;

use super::batch::Batch;
use super::clock::Readings;
use super::command::{Prepared, RecordedRun};
use super::hazards::RegionAccess;
use super::prepare::Recurrence;
use super::record::Recorder;
use crate::device::Device;
use crate::error::failed;
use crate::kernel::VulkanKernel;
use crate::memory::VulkanSlab;

impl Recorder<'_> {
    /// Records `command` part by part, or after an error none of it, and times each part. A replay
    /// therefore uses none of its recorded runs.
    pub(super) fn record_timed<D>(
        &mut self,
        command: Command<'_, D>,
        timestamps: &Arc<Timestamps>,
    ) -> Result<()>
    where
        D: Driver<Slab = VulkanSlab, Kernel = VulkanKernel>,
    {
        let mut parts = Vec::new();
        command.try_for_each_part(|part| {
            self.prepare(part, Recurrence::Unlikely).map(|prepared| parts.push(prepared))
        })?;
        let readings = Readings::new(self.device, parts.len(), timestamps)?;
        self.record_between(&parts, readings);
        Ok(())
    }

    /// Records `parts`, with a reading before, between and after them.
    pub(super) fn record_between(&mut self, parts: &[Prepared], mut readings: Readings) {
        let commands = self.batch.commands;
        // SAFETY: the batch is open, and keeps the readings, which were made for this many parts.
        // The engine times no command of a queue that only copies.
        let mut read_clock = || unsafe { readings.take(commands) };
        read_clock();
        for part in parts {
            self.record(part);
            read_clock();
        }
        self.batch.readings.push(readings);
    }
}

/// Has the function of a library call record its work into a secondary command buffer for the
/// hardware queues of `family`. That buffer has a pool of its own, so no lock is held meanwhile.
///
/// If the function fails, whatever it has recorded is discarded.
pub(super) fn record_library_call(
    device: &Arc<Device>,
    family: u32,
    args: &[Arg<VulkanSlab>],
    record: &mut dyn FnMut(u64) -> bool,
) -> Result<Prepared> {
    let _call = NativeCall::begin()?;
    let mut batch = Batch::new(device, family, vk::CommandBufferLevel::SECONDARY)?;
    batch.begin(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT)?;
    if !record(batch.commands.as_raw()) {
        return Ok(Prepared::Nothing);
    }
    // SAFETY: the command buffer was begun above, and the function has finished with it.
    unsafe { device.raw.end_command_buffer(batch.commands) }
        .map_err(failed("vkEndCommandBuffer"))?;
    let accesses = (args.iter().filter_map(Arg::array))
        .filter(|(region, _)| region.len > 0)
        .map(|(region, access)| RegionAccess { region, writes: access.writes() });
    Ok(Prepared::Run(Arc::new(RecordedRun { batch, accesses: accesses.collect() })))
}
