//! A stream's queue: turns the engine's commands into Vulkan command buffers, and submits them.
//!
//! A command is first *prepared*, which finds it memory and a descriptor set and may fail. It is
//! then *recorded* into the open batch, which cannot fail. The `Batcher` of `ebbtide-runtime-core`
//! decides when a batch is submitted, and its thread reports completions to the engine.
//!
//! # Code map
//!
//! Each module imports only those that are listed after it.
//!
//! | Module | Its job |
//! |---|---|
//! | this one | [`VulkanQueue`], which takes each command and passes it to `replay` or `prepare` |
//! | `submit` | Submits batches and waits for them, with one timeline semaphore |
//! | `special` | Records commands that are timed, and library calls |
//! | `replay` | Replays a graph's sequence of steps, from reusable command buffers where it can |
//! | `runs` | Decides which steps of a sequence are recorded together |
//! | `prepare` | Makes a prepared command out of one of the engine's |
//! | `record` | Writes a prepared command into a batch, after a barrier if it needs one |
//! | `recent` | Remembers a batch's latest prepared launches |
//! | `command` | Defines the prepared commands |
//! | `stall` | For tests: makes a batch wait for the host |
//! | `batch` | A command buffer, and what it keeps alive |
//! | `clock` | Reads the device's clock, through timestamp queries |
//! | `descriptors` | Allocates and caches descriptor sets |
//! | `hazards` | Decides whether a command needs a barrier |
//! | `scratch` | The queue's own memory, for constants and for copies of arguments |
//!
//! The engine's `Command` and `Sequence` types have the driver as a type parameter. Functions that
//! take them are generic over it, so that this module need not import `driver`, which imports it.
//! The parameter is always [`VulkanDriver`](crate::VulkanDriver).

mod batch;
mod clock;
mod command;
mod descriptors;
mod hazards;
mod prepare;
mod recent;
mod record;
mod replay;
mod runs;
mod scratch;
mod special;
mod stall;
mod submit;

use std::fmt;
use std::sync::Arc;

use ebbtide_runtime_core::batching::Batcher;
use ebbtide_runtime_core::contract::timing::Timestamps;
use ebbtide_runtime_core::driver::{Arg, Command, Driver, Progress};
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::{Result, Tick};

use self::clock::Readings;
use self::record::Recorder;
pub use self::replay::VulkanRecording;
use self::special::record_library_call;
use self::submit::Submitter;
use crate::device::Device;
use crate::kernel::VulkanKernel;
use crate::memory::VulkanSlab;

/// A queue of the [`VulkanDriver`](crate::VulkanDriver).
pub struct VulkanQueue(Batcher<Submitter>);

impl VulkanQueue {
    /// Makes a queue on `device`, and starts the thread that reports its completions to `progress`.
    /// If it `only_copies`, it may be put on a hardware queue that cannot run kernels.
    pub(crate) fn start(
        device: &Arc<Device>,
        device_id: usize,
        only_copies: bool,
        progress: Arc<dyn Progress>,
    ) -> Result<Self> {
        let _call = NativeCall::begin()?;
        Batcher::start(Submitter::new(device, device_id, only_copies)?, progress).map(Self)
    }

    /// Adds `command` to the open batch, to run after `waits`. After an error, nothing of the
    /// command has been recorded.
    ///
    /// # Safety
    /// The caller owes what the caller of `Queue::submit` does. Above all, each awaited tick must
    /// have been submitted and flushed, and the command's regions must stay valid until `tick` is
    /// reported.
    #[inline]
    pub(crate) unsafe fn enqueue<D>(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        command: Command<'_, D>,
    ) -> Result<()>
    where
        D: Driver<Slab = VulkanSlab, Kernel = VulkanKernel, Recording = VulkanRecording>,
    {
        self.with_recorder(tick, waits, |recorder| match command {
            Command::Replay { sequence, bindings } => recorder.replay(sequence, bindings),
            _ => recorder.prepare_and_record(command),
        })
    }

    /// Like [`enqueue`](Self::enqueue), and times each part of the command.
    ///
    /// # Safety
    /// The caller owes what the caller of `Queue::submit_timed` does.
    pub(crate) unsafe fn enqueue_timed<D>(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        command: Command<'_, D>,
        timestamps: &Arc<Timestamps>,
    ) -> Result<()>
    where
        D: Driver<Slab = VulkanSlab, Kernel = VulkanKernel>,
    {
        self.with_recorder(tick, waits, |recorder| recorder.record_timed(command, timestamps))
    }

    /// Calls `record` with a command buffer, and adds what it records to the open batch.
    ///
    /// # Safety
    /// The caller owes what the caller of `Queue::submit_library_call` does.
    pub(crate) unsafe fn enqueue_library_call(
        &self,
        tick: Tick,
        args: &[Arg<VulkanSlab>],
        timestamps: Option<&Arc<Timestamps>>,
        record: &mut dyn FnMut(u64) -> bool,
    ) -> Result<()> {
        let submitter @ Submitter { device, .. } = self.0.hardware();
        device.check_alive()?;
        let work = [record_library_call(device, submitter.queue().family, args, record)?];
        self.with_recorder(tick, &[], |recorder| {
            // The function may own a workspace, which its earlier calls have used too.
            recorder.history.hazards.require_barrier();
            // A call that cannot be timed still runs.
            match timestamps.and_then(|it| Readings::new(device, 1, it).ok()) {
                Some(readings) => recorder.record_between(&work, readings),
                None => recorder.record(&work[0]),
            }
            Ok(())
        })
    }

    /// Has `record` add the command at `tick` to the open batch, to run after `waits`.
    #[inline]
    fn with_recorder(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        record: impl FnOnce(&mut Recorder<'_>) -> Result<()>,
    ) -> Result<()> {
        let submitter @ Submitter { device, device_id, .. } = self.0.hardware();
        device.check_alive()?;
        let _call = NativeCall::begin()?;
        self.0.record(tick, !waits.is_empty(), |batch, history| {
            batch
                .waits
                .extend(waits.iter().map(|(queue, tick)| (queue.0.hardware().semaphore, *tick)));
            let queue = submitter.queue();
            batch.attempt(|batch| {
                record(&mut Recorder { device, device_id: *device_id, queue, batch, history })
            })
        })
    }

    /// Submits the open batch, if it has a command at or before `tick`.
    #[inline]
    pub(crate) fn flush_batch(&self, tick: Tick) {
        self.0.flush(tick);
    }

    /// Blocks until all the queue's work has ended and its thread has exited.
    pub(crate) fn stop_thread(&self) {
        self.0.stop();
    }
}

impl fmt::Debug for VulkanQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "VulkanQueue(on hardware queue {})", self.0.hardware().queue_index)
    }
}
