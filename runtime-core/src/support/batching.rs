//! For drivers: when a queue's commands are gathered into batches, apart from how.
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

/// With this many batches in flight, the device has work for as long as it takes to give it more.
const DEPTH: usize = if cfg!(ebbtide_loom) { 1 } else { 2 };
/// A batch this full is submitted in any case.
const FULL: u32 = 256;
/// The most finished batches that are kept for use again.
const SPARES: usize = 8;

/// The device's side of a queue.
pub trait Hardware: Send + Sync + 'static {
    /// Commands that are submitted together.
    type Batch: Send;
    /// What recording remembers from one batch to the next.
    type History: Default + Send;

    /// Tells the history that nothing is in flight.
    fn all_finished(_history: &mut Self::History) {}
    /// Opens a batch, perhaps in a spare one.
    fn open(&self, spare: Option<Self::Batch>) -> Result<Self::Batch>;
    /// Submits a batch that reaches `tick`. An error loses the device.
    fn submit(&self, batch: &mut Self::Batch, tick: Tick) -> Result<()>;
    /// Blocks until `tick` is reached, and returns the latest that is. An error loses the device.
    fn wait(&self, tick: Tick) -> Result<Tick>;
    /// After a loss, blocks until all work has ended one way or another. `last` is the tick of the
    /// last batch in flight.
    fn drain(&self, last: Option<Tick>);
    /// Empties a finished batch.
    fn clear(&self, batch: &mut Self::Batch);
}

struct Open<B> {
    batch: B,
    /// Its first and last ticks, if it has any command.
    ticks: Option<(Tick, Tick)>,
    commands: u32,
}

struct State<H: Hardware> {
    open: Option<Open<H::Batch>>,
    in_flight: VecDeque<(Tick, H::Batch)>,
    spares: Vec<H::Batch>,
    history: H::History,
    failure: Option<Error>,
    stopping: bool,
}

struct Shared<H: Hardware> {
    state: Mutex<State<H>>,
    changed: Condvar,
    hardware: H,
}

/// A queue that gathers commands into batches. See Note [Self-flushing].
pub struct Batcher<H: Hardware> {
    shared: Arc<Shared<H>>,
    thread: Mutex<Option<JoinHandle>>,
}

impl<H: Hardware> Batcher<H> {
    /// Starts the thread that reports to `progress`.
    pub fn start(hardware: H, progress: Arc<dyn Progress>) -> Result<Self> {
        let (open, in_flight, spares, history, failure, stopping) = Default::default();
        let state =
            Mutex::new(Rank::Queue, State { open, in_flight, spares, history, failure, stopping });
        let shared = Arc::new(Shared { state, changed: Condvar::default(), hardware });
        let watched = shared.clone();
        let thread = sync::spawn("ebbtide-queue", move || watched.watch(&*progress))
            .map_err(|cause| error!(Unavailable, "could not start a stream's thread: {cause}"))?;
        Ok(Self { shared, thread: Mutex::new(Rank::Leaf, Some(thread)) })
    }

    /// The device's side.
    pub fn hardware(&self) -> &H {
        &self.shared.hardware
    }

    /// Adds the command at `tick`. One that `waits` starts a batch, so that it delays no earlier one.
    #[inline]
    pub fn record(
        &self,
        tick: Tick,
        waits: bool,
        record: impl FnOnce(&mut H::Batch, &mut H::History) -> Result<()>,
    ) -> Result<()> {
        let (shared, state) = (&self.shared, &mut *self.shared.state.lock());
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

    /// Submits the open batch if it has anything up to `tick`.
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
    /// Submits the open batch. A failure is left for the thread to report.
    fn close(&self, state: &mut State<H>) {
        let ready = |open: &mut Open<_>| open.ticks.is_some() && state.failure.is_none();
        let Some(Open { mut batch, ticks: Some((_, last)), .. }) = state.open.take_if(ready) else {
            return;
        };
        match self.hardware.submit(&mut batch, last) {
            Ok(()) => state.in_flight.push_back((last, batch)),
            Err(error) => {
                // The device may have got it all the same, so it is kept until the queue has gone.
                state.spares.push(batch);
                state.failure = Some(error);
            }
        }
        if state.in_flight.len() <= 1 {
            self.changed.notify_one();
        }
    }

    fn watch(&self, progress: &dyn Progress) {
        let Err(error) = self.follow(progress) else { return };
        let mut state = self.state.lock();
        state.failure.get_or_insert_with(|| error.clone());
        let last = state.in_flight.back().map(|&(tick, _)| tick);
        drop(state);
        progress.lose(error);
        self.hardware.drain(last);
    }

    fn follow(&self, progress: &dyn Progress) -> Result<()> {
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
            if state.in_flight.len() < DEPTH {
                self.close(&mut state);
            }
            drop(state);
            progress.complete(reached);
            finished.iter_mut().for_each(|batch| self.hardware.clear(batch));

            state = self.state.lock();
            let room = SPARES.saturating_sub(state.spares.len());
            state.spares.extend(finished.drain(..).take(room));
        }
    }
}
