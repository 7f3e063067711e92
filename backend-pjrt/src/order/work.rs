//! One piece of work, from its issue to its end.

use std::mem;
use std::sync::Arc;

use ebbtide_runtime_core::{
    Failure, Frontier, Future, Outcome, Point, Result, Tick, Timeline, Until, after,
};
use smallvec::SmallVec;

use super::{Lane, Written};

/// A piece of work's place in the order. It must be [`run`](Self::run).
#[derive(Default)]
#[must_use]
pub struct Ticket {
    pub(super) places: SmallVec<[(Arc<Lane>, Outcome); 1]>,
    /// The writes that it reads, and that have failed or still may.
    pub(super) inputs: Vec<Outcome>,
    waits: Frontier,
    /// Its timelines know what it waits for.
    declared: bool,
    sent: bool,
}

impl Ticket {
    #[inline]
    pub(super) fn wait_for(&mut self, timeline: &Arc<Timeline>, tick: Tick) {
        if !timeline.is_settled(tick) {
            self.waits.raise(timeline, tick);
        }
    }

    /// Adds it to the waits-for graph, if user code could be what it waits for.
    #[inline]
    pub(super) fn declare_waits(&mut self, runs_user_code: bool) {
        self.declared = runs_user_code || !self.waits.is_empty();
        if self.declared {
            for (index, (lane, outcome)) in self.places.iter().enumerate() {
                let waits = if index == 0 { self.waits.to_vec() } else { vec![self.task()] };
                lane.sent.hold(outcome.tick(), waits);
                lane.done.hold(outcome.tick(), [self.task()]);
            }
        }
    }

    /// The point that the work's user code holds up.
    pub fn task(&self) -> Point {
        let (lane, outcome) = &self.places[0];
        lane.sent.point(outcome.tick())
    }

    /// Its end.
    #[inline]
    pub fn future(&self) -> Future {
        self.places[0].1.clone().into()
    }

    /// It, as the last write of a buffer.
    #[inline]
    pub fn written(&self) -> Written {
        Written { sent: Some(self.task()), done: self.places[0].1.clone() }
    }

    /// Calls `work` when its turn has come: on a worker, or here if it is `brief` and that is now.
    /// The work must [`finish`](Self::finish) the ticket. It is skipped if an input has failed.
    #[inline]
    pub fn run(mut self, brief: bool, work: impl FnOnce(Self) + Send + 'static) {
        if brief && self.waits.is_empty() {
            return self.start(work);
        }
        let (waits, workers) =
            (mem::take(&mut self.waits), self.places[0].0.done.workers().clone());
        after(&waits, Until::Settled, move || workers.spawn(move || self.start(work)));
    }

    #[inline]
    fn start(self, work: impl FnOnce(Self)) {
        if self.inputs.iter().any(|input| input.failure().is_some()) {
            drop(work);
            return self.finish(Ok(()));
        }
        work(self);
    }

    /// Says that the plugin has the work, and that its outputs exist.
    #[inline]
    pub fn mark_sent(&mut self) {
        self.sent = true;
        for (lane, outcome) in &self.places {
            if self.declared {
                lane.sent.unhold(outcome.tick());
                lane.done.unhold(outcome.tick());
            }
            lane.sent.complete(outcome.tick());
        }
    }

    /// Ends the work. This neither blocks nor runs user code.
    #[inline]
    pub fn finish(mut self, result: Result<()>) {
        let own = result.err().map(Failure::new);
        if !self.sent {
            // Readers start once it is sent, and must know by then that there is nothing to read.
            self.record_failure(own.as_ref());
            self.mark_sent();
        }
        let earlier = self.places.iter().map(|(lane, outcome)| (&lane.done, outcome.tick() - 1));
        let earlier = earlier.chain(self.inputs.iter().map(|it| (it.timeline(), it.tick())));
        let earlier = earlier.filter(|(timeline, tick)| !timeline.is_settled(*tick));
        let earlier: Frontier = earlier.map(|(timeline, tick)| timeline.point(tick)).collect();
        let retire = move || {
            self.record_failure(own.as_ref());
            self.places.iter().for_each(|(lane, outcome)| lane.done.complete(outcome.tick()));
        };
        if earlier.is_empty() { retire() } else { after(&earlier, Until::Settled, retire) }
    }

    /// An input's failure goes first, since the plugin's report of it here is only an echo.
    #[inline]
    fn record_failure(&self, own: Option<&Failure>) {
        let inherited = self.inputs.iter().find_map(Outcome::failure);
        let Some(failure) = inherited.as_ref().or(own) else { return };
        for (lane, outcome) in self.places.iter().filter(|it| it.1.fail(failure.clone())) {
            lane.book.lock().unobserved.remember(outcome.tick(), failure);
        }
    }
}
