//! A stream's queue. Commands go to the CUDA stream at once; a batch is those that share an event.

mod commands;
#[cfg_attr(not(ebbtide_loom), allow(unreachable_pub))]
pub mod events;

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, ptr};

use cudarc::driver::sys::{CUevent_flags, CUevent_st, CUresult, CUstream_flags, CUstream_st};
use ebbtide_runtime_core::batching::{Batcher, Hardware};
use ebbtide_runtime_core::driver::{Command, Progress, Queue, SharedKernel};
use ebbtide_runtime_core::replay::SharedSequence;
use ebbtide_runtime_core::{ErrorKind, Result, Tick, sync};

use self::events::StreamEvents;
use crate::api::{self, Raw, call, check};
use crate::device::Device;
use crate::graph::{Graph, PreparedReplay};
use crate::platform::CudaDriver;

/// The pause between looks at an event that someone waits for. Polling, unlike a blocking call,
/// lets the thread leave the driver when the process exits.
const AWAITED_PAUSE: Duration = Duration::from_micros(40);

/// A queue of the [`CudaDriver`].
pub struct CudaQueue(Batcher<NativeStream>);

struct NativeStream {
    device: Arc<Device>,
    stream: Raw<CUstream_st>,
    adopted: bool,
    events: StreamEvents<Raw<CUevent_st>>,
}

/// What has to live until a batch has ended. A graph goes before the kernels that it launches.
#[derive(Default)]
struct Batch {
    graphs: Vec<Arc<Graph>>,
    sequences: Vec<SharedSequence<CudaDriver>>,
    kernels: Vec<SharedKernel<CudaDriver>>,
}

#[inline]
fn keep<T>(kept: &mut Vec<Arc<T>>, used: &Arc<T>) {
    if !kept.last().is_some_and(|last| Arc::ptr_eq(last, used)) {
        kept.push(used.clone());
    }
}

impl CudaQueue {
    pub(crate) fn start(
        device: &Arc<Device>,
        adopted: Option<Raw<CUstream_st>>,
        progress: Arc<dyn Progress>,
    ) -> Result<Self> {
        let create = || {
            let _entered = device.enter()?;
            let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            // SAFETY: it writes one handle.
            Raw::make(|out| unsafe { call!(cuStreamCreate(out, flags)) })
        };
        let stream = adopted.map_or_else(create, Ok)?;
        let adopted = adopted.is_some();
        let native = NativeStream {
            device: device.clone(),
            stream,
            adopted,
            events: StreamEvents::default(),
        };
        Batcher::start(native, progress).map(Self)
    }
}

impl NativeStream {
    /// Makes `stream` wait for `tick`.
    ///
    /// # Safety
    /// The stream is valid, a context is current, and the tick has been flushed.
    unsafe fn precede(&self, tick: Tick, stream: Raw<CUstream_st>) -> Result<()> {
        match self.events.event_after(tick) {
            // SAFETY: the caller's promise, and events live as long as their queue.
            Some(event) => unsafe { call!(cuStreamWaitEvent(stream.0, event.0, 0)) },
            // The tick has been reached, or its event could not be recorded.
            None => self.device.check_alive(),
        }
    }

    /// Gives the stream `command`, and returns the graph of a replay.
    ///
    /// # Safety
    /// As for [`Queue::submit`], and the context is current.
    #[inline]
    unsafe fn enqueue(
        &self,
        waits: &[(&CudaQueue, Tick)],
        command: Command<'_, CudaDriver>,
    ) -> Result<Option<PreparedReplay>> {
        let Self { device, stream, .. } = self;
        // SAFETY: the caller's promise. A native does not move while its queue lives.
        unsafe {
            let mut waits = waits.iter().map(|(queue, tick)| (queue.0.hardware(), *tick));
            let mut wait = || waits.try_for_each(|(native, tick)| native.precede(tick, *stream));
            if let Command::Replay { sequence, bindings } = command {
                let queue_number = ptr::from_ref(self).addr();
                match PreparedReplay::new(device, queue_number, sequence, bindings) {
                    Ok(replay) => {
                        return wait()
                            .and_then(|()| replay.launch(stream.0))
                            .map(|()| Some(replay));
                    }
                    Err(cause) if cause.kind() == ErrorKind::DeviceLost => return Err(cause),
                    // There may be no memory for a graph, which is no reason to lose donated inputs.
                    Err(_) => {}
                }
            }
            wait().and_then(|()| self.enqueue_without_graph(command)).map(|()| None)
        }
    }

    /// # Safety
    /// As for [`queue`](Self::queue).
    #[inline]
    unsafe fn enqueue_without_graph(&self, command: Command<'_, CudaDriver>) -> Result<()> {
        let Self { device, stream, .. } = self;
        // SAFETY: the caller's promise. A step's regions lie within the bindings.
        unsafe {
            match command {
                Command::Fill { dst, value } => commands::fill(device, stream.0, dst, value),
                Command::Copy { src, dst } => commands::copy(stream.0, src, dst),
                Command::Launch { kernel, grid, args } => {
                    commands::launch(device, stream.0, kernel, grid, args)
                }
                Command::Replay { sequence, bindings } => {
                    sequence.steps().iter().enumerate().try_for_each(|(index, step)| {
                        let queued =
                            step.bind(bindings, |command| self.enqueue_without_graph(command));
                        // An error promises that nothing was queued, unless it is a loss.
                        queued.map_err(|cause| if index == 0 { cause } else { device.lose(cause) })
                    })
                }
                Command::Barrier => Ok(()),
                ref unknown => Err(unknown.unsupported()),
            }
        }
    }

    fn poll(&self) -> Result<Tick> {
        self.device.check_alive()?;
        let _entered = self.device.enter()?;
        // SAFETY: the event has been recorded.
        self.events.poll(|event| match unsafe { api::cuEventQuery(event.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        })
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
            // SAFETY: the caller's promise. A graph would only make one command slower.
            return step.bind(bindings, |command| unsafe { self.submit(tick, waits, command) });
        }
        let native @ NativeStream { device, adopted, .. } = self.0.hardware();
        device.check_alive()?;
        let _entered = device.enter_to_queue()?;
        if !waits.is_empty() {
            // Earlier commands need not share an event with one that waits.
            self.0.flush(tick);
        }
        // Outside the batcher's lock, since the driver blocks when its own queue is full.
        // SAFETY: the caller's promise, and the context is current.
        let replay = unsafe { native.enqueue(waits, command) }
            .map_err(|it| if it.kind() == ErrorKind::DeviceLost { device.lose(it) } else { it })?;
        // This fails only once the device is lost.
        self.0.record(tick, false, |batch, ()| {
            if let Some(replay) = replay {
                replay.into_graphs().for_each(|graph| keep(&mut batch.graphs, &graph));
            }
            match command {
                Command::Launch { kernel, .. } => keep(&mut batch.kernels, kernel),
                Command::Replay { sequence, .. } => keep(&mut batch.sequences, sequence),
                _ => {}
            }
            Ok(())
        })?;
        if *adopted {
            // Its owner may destroy it as soon as the command has run, or queue long work there.
            self.0.flush(tick);
        }
        Ok(())
    }

    fn flush(&self, tick: Tick) {
        self.0.flush(tick);
        self.0.hardware().events.note_waiter(tick);
    }

    fn native_handle(&self) -> Result<u64> {
        Ok(self.0.hardware().stream.number())
    }

    unsafe fn precede(&self, tick: Tick, handle: u64) -> Result<()> {
        let native = self.0.hardware();
        // The handles of the default streams mean those of the current context.
        let _entered = native.device.enter_to_queue()?;
        // SAFETY: the caller's promise.
        unsafe { native.precede(tick, Raw::from_number(handle)) }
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

    fn submit(&self, _batch: &mut Self::Batch, tick: Tick) -> Result<()> {
        let create = || {
            let _entered = self.device.enter()?;
            let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
            // SAFETY: it writes one handle.
            Raw::make(|out| unsafe { call!(cuEventCreate(out, flags)) })
        };
        let record = |event: Raw<CUevent_st>| {
            let _entered = self.device.enter_to_queue()?;
            // SAFETY: the stream has a tick in flight, so it is valid even if it is other code's.
            unsafe { call!(cuEventRecord(event.0, self.stream.0)) }
        };
        self.events.add(tick, create, record).map_err(|cause| self.device.lose(cause))
    }

    fn wait(&self, tick: Tick) -> Result<Tick> {
        let mut polled = Ok(0);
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
        // Commands with no event behind them may be running too. After a sticky error nothing is.
        let _ = self.device.synchronize();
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
        // SAFETY: nothing uses them any more, and the driver lets work in flight end first.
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
