//! A stream's queue: a timeline semaphore, and batches on one of the device's hardware queues.

mod batch;
mod descriptors;
mod hazards;
mod prepare;
mod record;
mod replay;
mod runs;
mod scratch;

use std::fmt;
use std::sync::Arc;

use ash::vk::{self, AccessFlags, PipelineStageFlags};
use ebbtide_runtime_core::batching::{Batcher, Hardware};
use ebbtide_runtime_core::driver::{Command, Progress, Queue};
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::{Result, Tick};
use smallvec::SmallVec;

use self::batch::Batch;
use self::record::{History, Recorder};
pub use self::replay::VulkanRecording;
use crate::device::{Device, HardwareQueue};
use crate::{VulkanDriver, failed};

/// While work is in flight, how often in nanoseconds to look whether another queue has found the
/// device lost, or the process is exiting.
const LOSS_PERIOD: u64 = 10_000_000;

/// A queue of the [`VulkanDriver`].
pub struct VulkanQueue(Batcher<Lane>);

/// One stream's share of a hardware queue.
struct Lane {
    device: Arc<Device>,
    device_id: usize,
    queue: usize,
    semaphore: vk::Semaphore,
}

impl VulkanQueue {
    pub(crate) fn start(
        device: &Arc<Device>,
        device_id: usize,
        only_copies: bool,
        progress: Arc<dyn Progress>,
    ) -> Result<Self> {
        let _call = NativeCall::begin()?;
        let mut timeline =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut timeline);
        // SAFETY: the device has timeline semaphores on.
        let semaphore = unsafe { device.raw.create_semaphore(&info, None) }
            .map_err(failed("vkCreateSemaphore"))?;
        let lane = Lane {
            device: device.clone(),
            device_id,
            queue: device.assign_queue(only_copies),
            semaphore,
        };
        Batcher::start(lane, progress).map(Self)
    }
}

impl Queue<VulkanDriver> for VulkanQueue {
    unsafe fn submit(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        command: Command<'_, VulkanDriver>,
    ) -> Result<()> {
        let lane @ Lane { device, device_id, .. } = self.0.hardware();
        device.check_alive()?;
        let _call = NativeCall::begin()?;
        self.0.record(tick, !waits.is_empty(), |batch, history| {
            batch
                .waits
                .extend(waits.iter().map(|(queue, tick)| (queue.0.hardware().semaphore, *tick)));
            Recorder { device, device_id: *device_id, queue: lane.queue(), batch, history }
                .command(command)
        })
    }

    fn flush(&self, tick: Tick) {
        self.0.flush(tick);
    }

    fn stop(&self) {
        self.0.stop();
    }
}

impl Lane {
    fn queue(&self) -> &HardwareQueue {
        &self.device.queues[self.queue]
    }

    fn wait_for(&self, tick: Tick, nanos: u64) -> Result<(), vk::Result> {
        let (semaphores, values) = ([self.semaphore], [tick]);
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        // SAFETY: the semaphore is alive.
        unsafe { self.device.raw.wait_semaphores(&info, nanos) }
    }
}

impl Hardware for Lane {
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
        let (raw, queue, commands) = (&self.device.raw, self.queue(), [batch.commands]);
        let (semaphores, values): (SmallVec<[_; 8]>, SmallVec<[_; 8]>) =
            batch.waits.iter().copied().unzip();
        let stages: SmallVec<[_; 8]> =
            smallvec::smallvec![PipelineStageFlags::ALL_COMMANDS; values.len()];
        let (own, ticks) = ([self.semaphore], [tick]);
        let mut timeline = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&values)
            .signal_semaphore_values(&ticks);
        let info = vk::SubmitInfo::default()
            .wait_semaphores(&semaphores)
            .wait_dst_stage_mask(&stages)
            .command_buffers(&commands)
            .signal_semaphores(&own)
            .push_next(&mut timeline);
        // SAFETY: the batch is open, and is kept until the tick is reached. The queue is locked, and
        // every awaited value has been submitted.
        let submitted = unsafe {
            if batch.writes_mapped {
                // A semaphore alone does not make writes visible to the host.
                let ((stages, _, writes), host) =
                    (record::scope(queue.computes), PipelineStageFlags::HOST);
                let barrier = [vk::MemoryBarrier::default()
                    .src_access_mask(writes)
                    .dst_access_mask(AccessFlags::HOST_READ)];
                raw.cmd_pipeline_barrier(
                    batch.commands,
                    stages,
                    host,
                    Default::default(),
                    &barrier,
                    &[],
                    &[],
                );
            }
            raw.end_command_buffer(batch.commands)
                .and_then(|()| raw.queue_submit(*queue.raw.lock(), &[info], vk::Fence::null()))
        };
        self.device.probe.count_submit();
        self.device.note_use();
        submitted.map_err(|result| self.device.lose(failed("vkQueueSubmit")(result)))
    }

    fn wait(&self, tick: Tick) -> Result<Tick> {
        loop {
            let _call = NativeCall::begin()?;
            // A wait may succeed on a lost device; the counter tells.
            let waited = self.wait_for(tick, LOSS_PERIOD).and_then(|()| {
                // SAFETY: the semaphore is alive.
                let reached =
                    unsafe { self.device.raw.get_semaphore_counter_value(self.semaphore) }?;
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
        // On a device that is really lost this fails in finite time, and the work counts as ended.
        let once = || NativeCall::begin().map(|_call| self.wait_for(tick, LOSS_PERIOD));
        while let Ok(Err(vk::Result::TIMEOUT)) = once() {}
    }

    fn clear(&self, batch: &mut Batch) {
        if let Err(error) = NativeCall::begin().and_then(|_call| batch.clear()) {
            self.device.lose(error);
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let Ok(_call) = NativeCall::begin() else { return };
        // SAFETY: all of the driver's queues have stopped, so nothing signals or awaits it.
        unsafe { self.device.raw.destroy_semaphore(self.semaphore, None) }
    }
}

impl fmt::Debug for VulkanQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "VulkanQueue(on hardware queue {})", self.0.hardware().queue)
    }
}
