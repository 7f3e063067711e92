//! Submits a stream's batches to a hardware queue, and waits for them to finish.
//!
//! Each stream has a timeline semaphore, whose value is the latest tick that has finished. A batch
//! signals it with the tick of its last command, and batches of other streams wait on it. The
//! `Batcher` decides when to call the methods here.

use std::sync::Arc;

use ash::vk::{self, AccessFlags, PipelineStageFlags};
use ebbtide_runtime_core::batching::Hardware;
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{Result, Tick};
use smallvec::SmallVec;

use super::batch::Batch;
use super::clock::Clock;
use super::record::{BarrierScope, History};
use crate::device::{Device, HardwareQueue};
use crate::error::failed;

/// The timeout of each wait for a semaphore, in nanoseconds. Between two waits, the thread checks
/// whether another queue has found the device lost, or the process is exiting.
const LOSS_PERIOD: u64 = 10_000_000;

/// The device's side of one stream: its semaphore, and the hardware queue that it submits to. Other
/// streams may submit to the same hardware queue.
pub(super) struct Submitter {
    pub(super) device: Arc<Device>,
    pub(super) device_id: usize,
    /// The index of the hardware queue among the device's.
    pub(super) queue_index: usize,
    pub(super) semaphore: vk::Semaphore,
    /// Only the queue's thread locks this.
    clock: Mutex<Clock>,
}

impl Submitter {
    /// Creates the semaphore and chooses a hardware queue. The caller must hold a [`NativeCall`].
    pub(super) fn new(device: &Arc<Device>, device_id: usize, only_copies: bool) -> Result<Self> {
        let semaphore = device.timeline_semaphore()?;
        let queue_index = device.assign_queue(only_copies);
        let clock = Mutex::new(Rank::Driver, Clock::new(device, device.queues[queue_index].family));
        Ok(Self { device: device.clone(), device_id, queue_index, semaphore, clock })
    }

    #[inline]
    pub(super) fn queue(&self) -> &HardwareQueue {
        &self.device.queues[self.queue_index]
    }

    /// Waits up to `nanos` for the semaphore to reach `tick`.
    fn wait_for(&self, tick: Tick, nanos: u64) -> Result<(), vk::Result> {
        let semaphores = [self.semaphore];
        let values = [tick];
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        // SAFETY: the semaphore lives until `self` is dropped, and any thread may wait on it.
        let wait = || unsafe { self.device.raw.wait_semaphores(&info, nanos) };
        self.device.signal_lock.between_signals(wait)
    }

    /// Returns the semaphore's value.
    fn reached(&self) -> Result<Tick, vk::Result> {
        // SAFETY: the semaphore lives until `self` is dropped, and any thread may read it.
        let read = || unsafe { self.device.raw.get_semaphore_counter_value(self.semaphore) };
        self.device.signal_lock.between_signals(read)
    }
}

impl Hardware for Submitter {
    type Batch = Batch;
    type History = History;

    fn all_finished(history: &mut History) {
        history.hazards.clear();
    }

    fn open(&self, spare: Option<Batch>) -> Result<Batch> {
        self.device.check_alive()?;
        let new = || Batch::new(&self.device, self.queue().family, vk::CommandBufferLevel::PRIMARY);
        let mut batch = spare.map_or_else(new, Ok)?;
        batch.begin(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT).map(|()| batch)
    }

    fn submit(&self, batch: &mut Batch, tick: Tick) -> Result<()> {
        self.device.check_alive()?;
        let _call = NativeCall::begin()?;
        let raw = &self.device.raw;
        let queue = self.queue();
        let commands = [batch.commands];
        let (semaphores, values): (SmallVec<[_; 8]>, SmallVec<[_; 8]>) =
            batch.waits.iter().copied().unzip();
        let stages: SmallVec<[_; 8]> =
            smallvec::smallvec![PipelineStageFlags::ALL_COMMANDS; values.len()];
        let own = [self.semaphore];
        let ticks = [tick];
        let mut timeline = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&values)
            .signal_semaphore_values(&ticks);
        let info = vk::SubmitInfo::default()
            .wait_semaphores(&semaphores)
            .wait_dst_stage_mask(&stages)
            .command_buffers(&commands)
            .signal_semaphores(&own)
            .push_next(&mut timeline);
        // SAFETY: the batch is still recording, and the batcher keeps it until `tick` is reached.
        // The work that signals each awaited value has already been submitted, unless a test's
        // stall is to signal it from the host.
        let submitted = unsafe {
            if batch.writes_mapped {
                // A semaphore alone does not make writes visible to the host.
                let BarrierScope { stages, writes, .. } = BarrierScope::of(queue);
                let barrier = [vk::MemoryBarrier::default()
                    .src_access_mask(writes)
                    .dst_access_mask(AccessFlags::HOST_READ)];
                raw.cmd_pipeline_barrier(
                    batch.commands,
                    stages,
                    PipelineStageFlags::HOST,
                    Default::default(),
                    &barrier,
                    &[],
                    &[],
                );
            }
            raw.end_command_buffer(batch.commands)
                .and_then(|()| self.device.submit(queue, &[info], vk::Fence::null()))
        };
        self.device.probe.count_submit();
        self.device.note_use();
        submitted.map_err(|result| self.device.lose(failed("vkQueueSubmit")(result)))
    }

    fn wait(&self, tick: Tick) -> Result<Tick> {
        loop {
            let _call = NativeCall::begin()?;
            // A wait may succeed on a lost device, so read the counter too. On a lost device,
            // reading it fails or gives `u64::MAX`.
            let waited = self.wait_for(tick, LOSS_PERIOD).and_then(|()| {
                let reached = self.reached()?;
                Some(reached).filter(|&it| it != u64::MAX).ok_or(vk::Result::ERROR_DEVICE_LOST)
            });
            self.device.note_use();
            self.device.check_alive()?;
            match waited {
                Ok(reached) => return Ok(reached),
                Err(vk::Result::TIMEOUT) => {}
                Err(result) => return Err(self.device.lose(failed("vkWaitSemaphores")(result))),
            }
        }
    }

    fn drain(&self, last: Option<Tick>) {
        let Some(tick) = last else { return };
        // The device may only be marked as lost, and still be running the work, so wait for that.
        // If it is really lost, Vulkan ends the wait in finite time, and the work counts as ended.
        let once = || NativeCall::begin().map(|_call| self.wait_for(tick, LOSS_PERIOD));
        while let Ok(Err(vk::Result::TIMEOUT)) = once() {}
    }

    fn collect(&self, batch: &mut Batch) {
        batch.readings.iter().for_each(|readings| self.clock.lock().report(readings));
    }

    fn clear(&self, batch: &mut Batch) {
        if let Err(error) = NativeCall::begin().and_then(|_call| batch.clear()) {
            self.device.lose(error);
        }
    }
}

impl Drop for Submitter {
    fn drop(&mut self) {
        let Ok(_call) = NativeCall::begin() else { return };
        // SAFETY: the engine drops a queue only after all of the driver's queues have stopped, so
        // no batch signals or awaits the semaphore.
        unsafe { self.device.raw.destroy_semaphore(self.semaphore, None) }
    }
}
