//! The queue behind one of the engine's streams: it gives commands to a CUDA stream, and reports
//! when they have completed.
//!
//! A command goes to the CUDA stream at once, on the thread that submits it. A *batch* here is only
//! a run of commands that share the event after them. The [`Batcher`] decides where a batch ends,
//! and runs the queue's thread, which polls the events and reports to the engine. Under it,
//! [`NativeStream`] makes the calls of CUDA.

mod clock;
mod commands;
#[cfg_attr(not(ebbtide_loom), allow(unreachable_pub))]
pub mod events;
mod sharing;
mod special;

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, ptr};

use cudarc::driver::sys::{CUevent_st, CUstream_flags, CUstream_st};
use ebbtide_runtime_core::batching::{Batcher, Hardware};
use ebbtide_runtime_core::contract::timing::Timestamps;
use ebbtide_runtime_core::driver::{Arg, Command, Progress, Queue, SharedKernel};
use ebbtide_runtime_core::replay::SharedSequence;
use ebbtide_runtime_core::sync::parking::Mutex;
use ebbtide_runtime_core::sync::{AtomicBool, Ordering, Rank};
use ebbtide_runtime_core::{Error, ErrorKind, Result, Tick, sync};

use self::clock::{Clock, Readings};
use self::events::StreamEvents;
use self::sharing::check_not_captured;
use crate::api::{Raw, call};
use crate::device::{Device, is_complete};
use crate::graph::{Graph, PreparedReplay};
use crate::memory::CudaSlab;
use crate::platform::CudaDriver;

/// The pause between polls of an event that someone waits for. The thread polls, where it could
/// block in the driver, so that it is out of the driver when the process exits.
const AWAITED_PAUSE: Duration = Duration::from_micros(40);

/// A queue of the [`CudaDriver`].
pub struct CudaQueue(Batcher<NativeStream>);

/// A CUDA stream and its events.
struct NativeStream {
    device: Arc<Device>,
    stream: Raw<CUstream_st>,
    /// Whether the stream belongs to other code, which also queues work there and destroys it.
    adopted: bool,
    /// Whether other code has the stream's handle. See Note [Shared streams] in `sharing.rs`.
    shared: AtomicBool,
    /// The code of a command that was refused half way, until the engine's barrier takes it over.
    queued_part: Mutex<Option<Batch>>,
    events: StreamEvents<Raw<CUevent_st>>,
    /// Only the queue's thread locks this.
    clock: Mutex<Clock>,
}

/// What has to stay alive until a batch has ended. The order of the fields matters: a graph is
/// destroyed before the kernels that it launches.
#[derive(Default)]
struct Batch {
    graphs: Vec<Arc<Graph>>,
    sequences: Vec<SharedSequence<CudaDriver>>,
    kernels: Vec<SharedKernel<CudaDriver>>,
    /// The events of the commands that are timed, in order.
    readings: Vec<Readings>,
}

impl Batch {
    /// Keeps the kernel or the sequence that `command` runs.
    #[inline]
    fn keep_code_of(&mut self, command: Command<'_, CudaDriver>) {
        match command {
            Command::Launch { kernel, .. } => keep(&mut self.kernels, kernel),
            Command::Replay { sequence, .. } => keep(&mut self.sequences, sequence),
            _ => {}
        }
    }
}

/// Adds `used` to `kept`, unless it is the last entry already, as it is for repeated launches.
#[inline]
fn keep<T>(kept: &mut Vec<Arc<T>>, used: &Arc<T>) {
    if !kept.last().is_some_and(|last| Arc::ptr_eq(last, used)) {
        kept.push(used.clone());
    }
}

impl CudaQueue {
    /// Starts a queue on the `adopted` stream of other code, or else on a new stream.
    pub(crate) fn start(
        device: &Arc<Device>,
        adopted: Option<Raw<CUstream_st>>,
        progress: Arc<dyn Progress>,
    ) -> Result<Self> {
        let create = || {
            let _entered = device.enter()?;
            let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            // SAFETY: the context is current, and the call only writes one handle.
            Raw::make(|out| unsafe { call!(cuStreamCreate(out, flags)) })
        };
        let stream = adopted.map_or_else(create, Ok)?;
        let adopted = adopted.is_some();
        let native = NativeStream {
            device: device.clone(),
            stream,
            adopted,
            shared: AtomicBool::new(adopted),
            queued_part: Mutex::new(Rank::Driver, None),
            events: StreamEvents::default(),
            clock: Mutex::new(Rank::Driver, Clock::default()),
        };
        Batcher::start(native, progress).map(Self)
    }
}

impl NativeStream {
    /// Makes the later work of `stream` wait until this stream has reached `tick`.
    ///
    /// # Safety
    /// `stream` must be live, a context must be current, and the tick must have been flushed.
    unsafe fn precede(&self, tick: Tick, stream: Raw<CUstream_st>) -> Result<()> {
        match self.events.event_after(tick) {
            // SAFETY: the caller promises a live stream and a current context, and events live as
            // long as their queue.
            Some(event) => unsafe { call!(cuStreamWaitEvent(stream.0, event.0, 0)) },
            // Either the tick has been reached, or recording its event failed and lost the device.
            None => self.device.check_alive(),
        }
    }

    /// Queues `waits` and then `command` on the stream. For a replay that runs as a graph, returns
    /// what must stay alive until it has ended.
    ///
    /// # Safety
    /// The caller owes what the caller of [`Queue::submit`] does, and the context must be current.
    #[inline]
    unsafe fn enqueue(
        &self,
        waits: &[(&CudaQueue, Tick)],
        command: Command<'_, CudaDriver>,
    ) -> Result<Option<PreparedReplay>> {
        for (queue, tick) in waits {
            // SAFETY: the caller promises a current context and flushed waits.
            unsafe { queue.0.hardware().precede(*tick, self.stream) }?;
        }
        if let Command::Replay { sequence, bindings } = command {
            // This value does not move while its queue lives, so no other live queue has its
            // address.
            let queue_number = ptr::from_ref(self).addr();
            // SAFETY: the caller promises a current context, valid regions and calls that do not
            // overlap.
            let launched = unsafe {
                PreparedReplay::new(&self.device, queue_number, sequence, bindings)
                    .and_then(|replay| replay.launch(self.stream.0).map(|()| replay))
            };
            match launched {
                Ok(replay) => {
                    sequence.recording.note_launch();
                    return Ok(Some(replay));
                }
                Err(cause) if cause.kind() == ErrorKind::DeviceLost => return Err(cause),
                // There may be no memory for a graph. Failing would lose the execution's donated
                // inputs, so fall back on queueing the steps one by one.
                Err(cause) => sequence.recording.note_fallback(cause),
            }
        }
        // SAFETY: our caller owes the same promises.
        unsafe { self.enqueue_without_graph(command) }.map(|()| None)
    }

    /// Queues `command` with plain calls of the driver, and so a replay step by step. After an
    /// error, a part of a replay or of a fill may be queued.
    ///
    /// # Safety
    /// The caller owes what the caller of [`enqueue`](Self::enqueue) does.
    #[inline]
    unsafe fn enqueue_without_graph(&self, command: Command<'_, CudaDriver>) -> Result<()> {
        let Self { device, stream, .. } = self;
        // SAFETY: the caller promises a current context and valid regions, and a step's regions lie
        // within the bindings.
        unsafe {
            match command {
                Command::Fill { dst, value } => commands::fill(device, stream.0, dst, value),
                Command::Copy { src, dst } => commands::copy(stream.0, src, dst),
                Command::Launch { kernel, grid, args } => {
                    commands::launch(device, stream.0, kernel, grid, args)
                }
                Command::Replay { sequence, bindings } => {
                    sequence.steps().iter().try_for_each(|step| {
                        step.bind(bindings, |command| self.enqueue_without_graph(command))
                    })
                }
                Command::Barrier => Ok(()),
                ref unknown => Err(unknown.unsupported()),
            }
        }
    }

    /// The latest tick that the stream has reached. It does not block.
    fn poll(&self) -> Result<Tick> {
        self.device.check_alive()?;
        let _entered = self.device.enter()?;
        // SAFETY: the event is live, since events are destroyed only with their queue.
        self.events.poll(|event| unsafe { is_complete(event) })
    }

    /// Deals with the driver's refusal of `command`, and returns the error for the engine.
    #[cold]
    fn refused(&self, command: Command<'_, CudaDriver>, cause: Error) -> Error {
        if cause.kind() == ErrorKind::DeviceLost {
            return self.device.lose(cause);
        }
        // These take several calls of the driver, and the earlier ones cannot be taken back.
        if matches!(command, Command::Replay { .. } | Command::Fill { .. }) {
            let mut part = Batch::default();
            part.keep_code_of(command);
            *self.queued_part.lock() = Some(part);
        }
        cause
    }
}

impl Queue<CudaDriver> for CudaQueue {
    unsafe fn submit(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        command: Command<'_, CudaDriver>,
    ) -> Result<()> {
        if let Command::Replay { sequence, bindings } = command
            && let [step] = sequence.steps()
        {
            // A graph would only make a single command slower.
            // SAFETY: the step's regions lie within the bindings, so the caller's promises cover
            // it.
            return step.bind(bindings, |command| unsafe { self.submit(tick, waits, command) });
        }
        let native @ NativeStream { device, .. } = self.0.hardware();
        device.check_alive()?;
        native.check_not_captured()?;
        let _entered = device.enter_to_queue()?;
        if !waits.is_empty() {
            // End the open batch here. If earlier commands shared an event with this one, they
            // would not be reported until its waits were over.
            self.0.flush(tick);
        }
        // This runs outside the batcher's lock, since the driver blocks when its own queue is full.
        // SAFETY: our caller owes the same promises for `waits` and `command`, and the context is
        // current.
        let replay = unsafe { native.enqueue(waits, command) }
            .map_err(|cause| native.refused(command, cause))?;
        let part = match command {
            Command::Barrier => native.queued_part.lock().take(),
            _ => None,
        };
        // Add the command to the open batch. This fails only once the device is lost.
        self.0.record(tick, false, |batch, ()| {
            if let Some(replay) = replay {
                replay.into_graphs().for_each(|graph| keep(&mut batch.graphs, &graph));
            }
            if let Some(part) = part {
                batch.sequences.extend(part.sequences);
            }
            batch.keep_code_of(command);
            Ok(())
        })?;
        self.flush_if_shared(tick);
        Ok(())
    }

    #[inline]
    fn check_ready(&self) -> Result<()> {
        self.0.hardware().check_not_captured()
    }

    fn has_queued_part(&self) -> bool {
        self.0.hardware().queued_part.lock().is_some()
    }

    unsafe fn submit_timed(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        command: Command<'_, CudaDriver>,
        timestamps: &Arc<Timestamps>,
    ) -> Result<()> {
        // SAFETY: our caller owes the same promises.
        unsafe { self.enqueue_timed(tick, waits, command, timestamps) }
    }

    unsafe fn submit_library_call(
        &self,
        tick: Tick,
        _args: &[Arg<CudaSlab>],
        timestamps: Option<&Arc<Timestamps>>,
        enqueue: &mut dyn FnMut(u64) -> bool,
    ) -> Result<()> {
        // SAFETY: our caller owes the same promises.
        unsafe { self.enqueue_library_call(tick, timestamps, enqueue) }
    }

    fn flush(&self, tick: Tick) {
        self.0.flush(tick);
        self.0.hardware().events.note_waiter(tick);
    }

    fn native_handle(&self) -> Result<u64> {
        let native = self.0.hardware();
        native.shared.store(true, Ordering::SeqCst);
        // A command that has missed the flag is in the open batch by now.
        self.0.flush(Tick::MAX);
        Ok(native.stream.number())
    }

    unsafe fn precede(&self, tick: Tick, handle: u64) -> Result<()> {
        let native = self.0.hardware();
        // `handle` may name a default stream, which means that of the current context.
        let _entered = native.device.enter_to_queue()?;
        let stream = Raw::from_number(handle);
        // SAFETY: the caller promises a live stream and a flushed tick, and the context is current.
        unsafe { check_not_captured(stream).and_then(|()| native.precede(tick, stream)) }
    }

    fn stop(&self) {
        self.0.stop();
    }
}

impl Hardware for NativeStream {
    type Batch = Batch;
    type History = ();

    fn open(&self, spare: Option<Self::Batch>) -> Result<Self::Batch> {
        Ok(spare.unwrap_or_default())
    }

    /// The batch's commands are on the stream already, so this only records an event after them.
    fn submit(&self, _batch: &mut Self::Batch, tick: Tick) -> Result<()> {
        let create = || self.device.create_event();
        let record = |event: Raw<CUevent_st>| {
            let _entered = self.device.enter_to_queue()?;
            // SAFETY: the event is live. So is the stream, even an adopted one, whose owner must
            // keep it while it has a tick that has not been reported.
            unsafe { call!(cuEventRecord(event.0, self.stream.0)) }
        };
        self.events.add(tick, create, record).map_err(|cause| self.device.lose(cause))
    }

    /// Polls until `tick` is reached. While nobody waits, the polls are far apart (Note [Pacing]).
    /// Once someone does, the thread spins briefly, and then polls at short intervals.
    fn wait(&self, tick: Tick) -> Result<Tick> {
        let mut polled = Ok(0);
        // Returns true when the wait is over: the tick has been reached, or the poll has failed.
        let mut poll_once = || {
            polled = self.poll();
            !polled.as_ref().is_ok_and(|&reached| reached < tick)
        };
        let mut spun = false;
        loop {
            let is_awaited = self.events.pause();
            let ended = if !is_awaited {
                poll_once()
            } else if !spun {
                spun = true;
                sync::spin_until(&mut poll_once)
            } else {
                sync::sleep(AWAITED_PAUSE);
                poll_once()
            };
            if ended {
                return polled.map_err(|cause| self.device.lose(cause));
            }
        }
    }

    fn drain(&self, _last: Option<Tick>) {
        // Commands with no event after them may be running too, so wait for the whole context.
        // After a sticky error this fails, but then nothing is running.
        let _ = self.device.synchronize();
    }

    fn collect(&self, batch: &mut Self::Batch) {
        batch.readings.drain(..).for_each(|readings| self.clock.lock().report(readings));
    }

    fn clear(&self, batch: &mut Self::Batch) {
        batch.graphs.clear();
        batch.sequences.clear();
        batch.kernels.clear();
    }
}

impl Drop for NativeStream {
    fn drop(&mut self) {
        let Ok(_entered) = self.device.enter() else { return };
        // SAFETY: nothing uses the events or the stream any more, and the driver lets work in
        // flight end before it destroys either.
        unsafe {
            self.events
                .take_all()
                .into_iter()
                .for_each(|event| _ = call!(cuEventDestroy_v2(event.0)));
            if !self.adopted {
                let _ = call!(cuStreamDestroy_v2(self.stream.0));
            }
        }
    }
}

impl fmt::Debug for CudaQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaQueue({:p})", self.0.hardware().stream.0)
    }
}
