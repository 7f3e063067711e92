//! A stream's events, and how soon its thread looks at them.
//!
//! Note [Pacing]: an event costs about as much as a launch, and one is recorded whenever the thread
//! has seen an earlier one complete. So while nobody waits, the thread pauses before each look, and
//! a run of short launches shares few events. A wait for a tick ends the pause.

use std::collections::VecDeque;
use std::time::Duration;

use ebbtide_runtime_core::sync::{Condvar, Mutex, Rank};
use ebbtide_runtime_core::{Result, Tick};

const UNAWAITED_PAUSE: Duration = Duration::from_micros(500);

/// The events `E` of one stream.
pub struct StreamEvents<E> {
    state: Mutex<State<E>>,
    waiter_arrived: Condvar,
}

struct State<E> {
    in_flight: VecDeque<(Tick, E)>,
    spares: Vec<E>,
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
    /// Has `record` put a spare event, or a new one, behind `tick`. Calls do not overlap.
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

    /// An event behind `tick`, which has one, or none if it has been reached. Should the event be
    /// used again before the caller waits for it, that is further along the same stream.
    pub fn event_after(&self, tick: Tick) -> Option<E> {
        let state = self.state.lock();
        let unreached = state.in_flight.iter().filter(|_| state.reached < tick);
        unreached.copied().find(|&(at, _)| at >= tick).map(|(_, event)| event)
    }

    /// Retires the events that have completed, and returns the latest tick that is reached. Only
    /// the stream's thread calls it.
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

    /// Notes that someone waits for `tick`. See Note [Pacing].
    pub fn note_waiter(&self, tick: Tick) {
        let mut state = self.state.lock();
        let had_no_waiter = state.awaited <= state.reached;
        state.awaited = state.awaited.max(tick);
        if had_no_waiter && tick > state.reached {
            drop(state);
            self.waiter_arrived.notify_one();
        }
    }

    /// Pauses unless someone waits, and says whether someone does.
    pub fn pause(&self) -> bool {
        let mut state = self.state.lock();
        if state.awaited <= state.reached {
            state = self.waiter_arrived.wait(state, Some(UNAWAITED_PAUSE));
        }
        state.awaited > state.reached
    }

    /// Takes every event.
    pub fn take_all(&self) -> Vec<E> {
        let state = &mut *self.state.lock();
        state.in_flight.drain(..).map(|(_, event)| event).chain(state.spares.drain(..)).collect()
    }
}
