//! A driver's queue that gathers commands into batches, because each submission to a GPU is costly.
//!
//! The driver implements [`Hardware`], which says how to open, submit and wait for a batch. A
//! [`Batcher`] decides when to do those things, and runs the thread that reports to [`Progress`].
//! The driver's [`Queue`](crate::driver::Queue) forwards `submit` to [`Batcher::record`], and
//! `flush` and `stop` to the methods of the same names.
//!
//! Note [Self-flushing]: a batch stays open only while earlier ones are in flight, and the queue's
//! thread submits it when one of those completes. So an idle device starts at once, a busy one gets
//! large batches, and nothing needs a timer or a further call.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::contract::driver::Progress;
use crate::contract::{Error, Result};
use crate::error;
use crate::time::Tick;
use crate::time::sync::{self, Condvar, JoinHandle, Mutex, Rank};

/// A batch is submitted at once unless this many are in flight. That many keep the device busy for
/// as long as it takes to give it another.
const DEPTH: usize = if cfg!(ebbtide_loom) { 1 } else { 2 };
/// A batch with this many commands is submitted, however many others are in flight.
const FULL: u32 = 256;
/// The most finished batches that are kept for use again.
const SPARES: usize = 8;

/// The part of a batching queue that talks to the device.
///
/// `all_finished`, `open` and `submit` are called under the queue's lock. `wait`, `drain`,
/// `collect` and `clear` are called on the queue's thread, under no lock.
pub trait Hardware: Send + Sync + 'static {
    /// Commands that are submitted together.
    type Batch: Send;
    /// What the driver remembers from one command to the next, across batches, such as which
    /// regions need a barrier before they are used again.
    type History: Default + Send;

    /// Called before a batch is opened while nothing is in flight, so that the history can be
    /// reset.
    fn all_finished(_history: &mut Self::History) {}
    /// Opens an empty batch. `spare` is a finished and cleared one, whose resources can be used
    /// again.
    fn open(&self, spare: Option<Self::Batch>) -> Result<Self::Batch>;
    /// Submits a batch whose last command is `tick`. An error counts as the loss of the device.
    fn submit(&self, batch: &mut Self::Batch, tick: Tick) -> Result<()>;
    /// Blocks until the batch that ends with `tick` has finished, and returns the latest tick that
    /// has. An error counts as the loss of the device.
    fn wait(&self, tick: Tick) -> Result<Tick>;
    /// Called after the device is lost. It blocks until the device can no longer touch memory.
    /// `last` is the last tick of the newest batch in flight, if any is.
    fn drain(&self, last: Option<Tick>);
    /// Takes from a finished batch what must be known before its ticks are reported, such as
    /// [timestamps](crate::contract::timing::Timestamps). Batches come in their order.
    fn collect(&self, _batch: &mut Self::Batch) {}
    /// Empties a finished batch, and releases whatever its commands kept alive.
    fn clear(&self, batch: &mut Self::Batch);
}

/// The batch that commands are being added to.
struct Open<B> {
    batch: B,
    /// The first and the last tick in the batch, if it has any command.
    ticks: Option<(Tick, Tick)>,
    commands: u32,
}

struct State<H: Hardware> {
    open: Option<Open<H::Batch>>,
    /// The submitted batches, oldest first, each with its last tick.
    in_flight: VecDeque<(Tick, H::Batch)>,
    spares: Vec<H::Batch>,
    history: H::History,
    /// Why the device is lost, if it is. Nothing is submitted after that.
    failure: Option<Error>,
    stopping: bool,
}

struct Shared<H: Hardware> {
    state: Mutex<State<H>>,
    /// Wakes the queue's thread, which sleeps on it while nothing is in flight.
    changed: Condvar,
    hardware: H,
}

/// A queue that gathers commands into batches. See Note [Self-flushing].
pub struct Batcher<H: Hardware> {
    shared: Arc<Shared<H>>,
    thread: Mutex<Option<JoinHandle>>,
}

impl<H: Hardware> Batcher<H> {
    /// Makes a queue over `hardware`, and starts its thread, which reports to `progress`.
    pub fn start(hardware: H, progress: Arc<dyn Progress>) -> Result<Self> {
        let state = State {
            open: None,
            in_flight: VecDeque::new(),
            spares: Vec::new(),
            history: H::History::default(),
            failure: None,
            stopping: false,
        };
        let state = Mutex::new(Rank::Queue, state);
        let shared = Arc::new(Shared { state, changed: Condvar::default(), hardware });
        let for_thread = shared.clone();
        let thread = sync::spawn("ebbtide-queue", move || for_thread.run_thread(&*progress))
            .map_err(|cause| error!(Unavailable, "could not start a stream's thread: {cause}"))?;
        Ok(Self { shared, thread: Mutex::new(Rank::Leaf, Some(thread)) })
    }

    /// The [`Hardware`] that the queue was started with.
    pub fn hardware(&self) -> &H {
        &self.shared.hardware
    }

    /// Adds the command at `tick` to the open batch, by calling `record` under the queue's lock.
    ///
    /// Set `waits` if the command waits for another queue. It then starts a new batch, so that its
    /// wait delays no earlier command.
    #[inline]
    pub fn record(
        &self,
        tick: Tick,
        waits: bool,
        record: impl FnOnce(&mut H::Batch, &mut H::History) -> Result<()>,
    ) -> Result<()> {
        let shared = &self.shared;
        let state = &mut *self.shared.state.lock();
        if waits {
            shared.close(state);
        }
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let open = match &mut state.open {
            Some(open) => open,
            none => {
                if state.in_flight.is_empty() {
                    H::all_finished(&mut state.history);
                }
                none.insert(Open {
                    batch: shared.hardware.open(state.spares.pop())?,
                    ticks: None,
                    commands: 0,
                })
            }
        };
        record(&mut open.batch, &mut state.history)?;
        open.ticks = Some((open.ticks.map_or(tick, |(first, _)| first), tick));
        open.commands += 1;
        if open.commands >= FULL || state.in_flight.len() < DEPTH {
            shared.close(state);
        }
        Ok(())
    }

    /// Submits the open batch, if it has any command up to `tick`.
    pub fn flush(&self, tick: Tick) {
        let state = &mut *self.shared.state.lock();
        if state.open.as_ref().and_then(|open| open.ticks).is_some_and(|(first, _)| first <= tick) {
            self.shared.close(state);
        }
    }

    fn ask_to_stop(&self) {
        self.shared.state.lock().stopping = true;
        self.shared.changed.notify_one();
    }

    /// Blocks until all work has ended and the thread has gone.
    pub fn stop(&self) {
        self.ask_to_stop();
        let thread = self.thread.lock().take();
        let _ = thread.map(JoinHandle::join);
    }
}

impl<H: Hardware> Drop for Batcher<H> {
    fn drop(&mut self) {
        self.ask_to_stop();
    }
}

impl<H: Hardware> Shared<H> {
    /// Submits the open batch, if it has a command. A failure is left for the queue's thread to
    /// report, since the caller may not call [`Progress`].
    fn close(&self, state: &mut State<H>) {
        let ready = |open: &mut Open<_>| open.ticks.is_some() && state.failure.is_none();
        let Some(Open { mut batch, ticks: Some((_, last)), .. }) = state.open.take_if(ready) else {
            return;
        };
        match self.hardware.submit(&mut batch, last) {
            Ok(()) => state.in_flight.push_back((last, batch)),
            Err(error) => {
                // The device may have received the batch despite the error, so it must not be
                // destroyed before the queue is. No spare is opened again after a failure.
                state.spares.push(batch);
                state.failure = Some(error);
            }
        }
        // With more batches in flight, the thread is waiting for the device and not on `changed`.
        if state.in_flight.len() <= 1 {
            self.changed.notify_one();
        }
    }

    /// The body of the queue's thread.
    fn run_thread(&self, progress: &dyn Progress) {
        let Err(error) = self.report_completions(progress) else { return };
        let mut state = self.state.lock();
        state.failure.get_or_insert_with(|| error.clone());
        let last = state.in_flight.back().map(|&(tick, _)| tick);
        drop(state);
        progress.lose(error);
        self.hardware.drain(last);
    }

    /// Reports each batch as it finishes, until the queue is stopped. An error means that the
    /// device is lost.
    fn report_completions(&self, progress: &dyn Progress) -> Result<()> {
        let mut finished = Vec::new();
        let mut state = self.state.lock();
        loop {
            if let Some(failure) = &state.failure {
                return Err(failure.clone());
            }
            let Some(&(oldest, _)) = state.in_flight.front() else {
                if state.stopping {
                    return Ok(());
                }
                state = self.changed.wait(state, None);
                continue;
            };
            drop(state);
            let reached = self.hardware.wait(oldest)?;

            state = self.state.lock();
            while let Some((_, batch)) = state.in_flight.pop_front_if(|(tick, _)| *tick <= reached)
            {
                finished.push(batch);
            }
            // See Note [Self-flushing].
            if state.in_flight.len() < DEPTH {
                self.close(&mut state);
            }
            drop(state);
            finished.iter_mut().for_each(|batch| self.hardware.collect(batch));
            progress.complete(reached);
            finished.iter_mut().for_each(|batch| self.hardware.clear(batch));

            state = self.state.lock();
            let room = SPARES.saturating_sub(state.spares.len());
            state.spares.extend(finished.drain(..).take(room));
        }
    }
}
