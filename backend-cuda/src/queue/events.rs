//! A stream's CUDA events, and how soon the queue's thread polls them.
//!
//! An event that is recorded on a stream completes when all the earlier work there has. Each batch
//! ends with one. The queue's thread polls them to learn which tick has been reached, and other
//! streams wait for them to follow this one. Completed events are used again.
//!
//! Note [Pacing]: recording an event costs about as much as a launch, and the open batch gets one
//! whenever the thread has seen an earlier event complete. So while nobody waits, the thread pauses
//! before each poll, and a run of short launches shares few events. A wait for a tick ends the
//! pause.

use std::collections::VecDeque;
use std::time::Duration;

use ebbtide_runtime_core::sync::Rank;
use ebbtide_runtime_core::sync::parking::{Condvar, Mutex};
use ebbtide_runtime_core::{Result, Tick};

/// The pause before each poll while nobody waits. See Note [Pacing].
const UNAWAITED_PAUSE: Duration = Duration::from_micros(500);

/// The events of one stream. Their type `E` is a parameter so that a loom model can use numbers.
pub struct StreamEvents<E> {
    state: Mutex<State<E>>,
    /// Ends the pause of the queue's thread.
    waiter_arrived: Condvar,
}

struct State<E> {
    /// The events that have not been seen to complete, oldest first, each with the last tick before
    /// it.
    in_flight: VecDeque<(Tick, E)>,
    /// Events that are free to be recorded again.
    spares: Vec<E>,
    /// The latest tick that is known to have completed.
    reached: Tick,
    /// The latest tick that anyone has waited for.
    awaited: Tick,
}

impl<E> Default for StreamEvents<E> {
    fn default() -> Self {
        let state =
            State { in_flight: VecDeque::new(), spares: Vec::new(), reached: 0, awaited: 0 };
        Self { state: Mutex::new(Rank::Driver, state), waiter_arrived: Condvar::default() }
    }
}

impl<E: Copy> StreamEvents<E> {
    /// Records an event after `tick`: takes a spare event or else calls `create`, and passes it to
    /// `record`. Both closures run without the lock. Calls of this method must not overlap.
    pub fn add(
        &self,
        tick: Tick,
        create: impl FnOnce() -> Result<E>,
        record: impl FnOnce(E) -> Result<()>,
    ) -> Result<()> {
        let spare = self.state.lock().spares.pop();
        let event = spare.map_or_else(create, Ok)?;
        let recorded = record(event);
        let mut state = self.state.lock();
        match recorded {
            Ok(()) => state.in_flight.push_back((tick, event)),
            Err(_) => state.spares.push(event),
        }
        recorded
    }

    /// The first event that was recorded after `tick`, or none if the tick has been reached or has
    /// no event. The caller must have flushed the tick.
    ///
    /// The event may complete and be recorded again before the caller waits for it. That is
    /// harmless: it is then further along the same stream, and so still after `tick`.
    pub fn event_after(&self, tick: Tick) -> Option<E> {
        let state = self.state.lock();
        let unreached = state.in_flight.iter().filter(|_| state.reached < tick);
        unreached.copied().find(|&(at, _)| at >= tick).map(|(_, event)| event)
    }

    /// Makes spares of the events that have completed, and returns the latest tick that has been
    /// reached. Only the queue's thread may call this, so the oldest event stays in place while
    /// `is_complete` runs without the lock.
    pub fn poll(&self, is_complete: impl Fn(E) -> Result<bool>) -> Result<Tick> {
        let mut state = self.state.lock();
        while let Some(&(tick, event)) = state.in_flight.front() {
            drop(state);
            let complete = is_complete(event)?;
            state = self.state.lock();
            if !complete {
                break;
            }
            state.in_flight.pop_front();
            state.spares.push(event);
            state.reached = tick;
        }
        Ok(state.reached)
    }

    /// Notes that someone waits for `tick`, and ends the pause of the queue's thread. See
    /// Note [Pacing].
    pub fn note_waiter(&self, tick: Tick) {
        let mut state = self.state.lock();
        let had_no_waiter = state.awaited <= state.reached;
        state.awaited = state.awaited.max(tick);
        if had_no_waiter && tick > state.reached {
            drop(state);
            self.waiter_arrived.notify_one();
        }
    }

    /// Pauses, unless or until someone waits for a tick that has not been reached. Returns whether
    /// someone does.
    pub fn pause(&self) -> bool {
        let mut state = self.state.lock();
        if state.awaited <= state.reached {
            state = self.waiter_arrived.wait(state, Some(UNAWAITED_PAUSE));
        }
        state.awaited > state.reached
    }

    /// Takes every event out, in flight or spare, so that the caller can destroy them.
    pub fn take_all(&self) -> Vec<E> {
        let state = &mut *self.state.lock();
        state.in_flight.drain(..).map(|(_, event)| event).chain(state.spares.drain(..)).collect()
    }
}
