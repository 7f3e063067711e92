//! One piece of work, from the moment that it is issued until it is done.

use std::mem;
use std::sync::Arc;

use ebbtide_runtime_core::{
    Failure, Frontier, Future, Outcome, Point, Result, Tick, Timeline, Until, after,
};
use smallvec::SmallVec;

use super::stream_order::StreamOrder;

/// The last write of a buffer, as those who use the buffer next need to know it.
pub struct LastWrite {
    /// When the plugin has been given the write. It is `None` if that had happened from the start.
    pub sent: Option<Point>,
    /// When the write ends, and whether it failed.
    pub done: Outcome,
}

/// A piece of work that has its place in the order, and knows what it must wait for.
///
/// Its issuer must [`run`](Self::run) it, or finish it if it [can start](Self::can_start). Otherwise
/// its streams make no more progress.
#[derive(Default)]
#[must_use]
pub struct IssuedWork {
    /// Each stream that the work is on, with the outcome of its tick there. Only an execution on
    /// several devices has more than one.
    pub(super) ticks: SmallVec<[(Arc<StreamOrder>, Outcome); 1]>,
    /// The writes whose results the work reads, if they have failed or still may.
    pub(super) inputs: Vec<Outcome>,
    /// What must happen before the work may start.
    waits: Frontier,
    /// Whether the work is in the waits-for graph, from which it must be removed once it is sent.
    waits_declared: bool,
    sent: bool,
}

impl IssuedWork {
    #[inline]
    pub(super) fn wait_for(&mut self, timeline: &Arc<Timeline>, tick: Tick) {
        if !timeline.is_settled(tick) {
            self.waits.raise(timeline, tick);
        }
    }

    /// Adds the work to the waits-for graph, which detects deadlocks. That is needed only if the
    /// work runs user code, or waits for something and so might be waiting for user code.
    #[inline]
    pub(super) fn declare_waits(&mut self, runs_user_code: bool) {
        self.waits_declared = runs_user_code || !self.waits.is_empty();
        if self.waits_declared {
            // The first stream's `sent` tick carries the real waits, and all others wait for it.
            for (index, (stream, outcome)) in self.ticks.iter().enumerate() {
                let waits = if index == 0 { self.waits.to_vec() } else { vec![self.sent_point()] };
                stream.sent.hold(outcome.tick(), waits);
                stream.done.hold(outcome.tick(), [self.sent_point()]);
            }
        }
    }

    /// The point at which the work counts as sent. The work's user code runs as the task of this
    /// point, so that a wait in that code for anything behind it is found to be a deadlock.
    pub fn sent_point(&self) -> Point {
        let (stream, outcome) = &self.ticks[0];
        stream.sent.point(outcome.tick())
    }

    /// The work's end, and whether it failed.
    #[inline]
    pub fn outcome(&self) -> &Outcome {
        &self.ticks[0].1
    }

    /// The future of the work's end.
    #[inline]
    pub fn future(&self) -> Future {
        self.outcome().clone().into()
    }

    /// Describes the work as the last write of a buffer.
    #[inline]
    pub fn as_last_write(&self) -> LastWrite {
        LastWrite { sent: Some(self.sent_point()), done: self.outcome().clone() }
    }

    /// Whether the work has nothing to wait for, and no input that has failed. Its issuer may then
    /// do it and [`finish`](Self::finish) it, in place of calling [`run`](Self::run).
    #[inline]
    pub fn can_start(&self) -> bool {
        self.waits.is_empty() && !self.has_failed_input()
    }

    #[inline]
    fn has_failed_input(&self) -> bool {
        self.inputs.iter().any(|input| input.failure().is_some())
    }

    /// Calls `body` once all that the work waits for has happened. If `may_run_inline` is set and
    /// there is nothing to wait for, that is now and on this thread. Otherwise it is on a worker.
    ///
    /// `body` must [`finish`](Self::finish) the work. It is skipped if an input has already failed.
    #[inline]
    pub fn run(mut self, may_run_inline: bool, body: impl FnOnce(Self) + Send + 'static) {
        if may_run_inline && self.waits.is_empty() {
            return self.start(body);
        }
        let waits = mem::take(&mut self.waits);
        let workers = self.ticks[0].0.done.workers().clone();
        after(&waits, Until::Settled, move || workers.spawn(move || self.start(body)));
    }

    #[inline]
    fn start(self, body: impl FnOnce(Self)) {
        if self.has_failed_input() {
            drop(body);
            // `finish` passes the input's failure on.
            return self.finish(Ok(()));
        }
        body(self);
    }

    /// Records that the plugin has been given the work, and so that its output buffers exist.
    #[inline]
    pub fn mark_sent(&mut self) {
        self.sent = true;
        for (stream, outcome) in &self.ticks {
            if self.waits_declared {
                stream.sent.unhold(outcome.tick());
                stream.done.unhold(outcome.tick());
            }
            stream.sent.complete(outcome.tick());
        }
    }

    /// Records that the work has ended with `result`. It becomes done once its inputs and the
    /// earlier work on its streams are done. This neither blocks nor runs user code.
    #[inline]
    pub fn finish(mut self, result: Result<()>) {
        let own = result.err().map(Failure::new);
        if !self.sent {
            // Work that reads the outputs starts as soon as this is sent. It must see the failure
            // by then, because the outputs do not exist.
            self.record_failure(own.as_ref());
            self.mark_sent();
        }
        // A plugin may report the ends of its work in any order, but a timeline only rises, and an
        // input that is still running may yet fail.
        let earlier = self.ticks.iter().map(|(stream, outcome)| (&stream.done, outcome.tick() - 1));
        let earlier = earlier.chain(self.inputs.iter().map(|it| (it.timeline(), it.tick())));
        let earlier = earlier.filter(|(timeline, tick)| !timeline.is_settled(*tick));
        let earlier: Frontier = earlier.map(|(timeline, tick)| timeline.point(tick)).collect();
        let mark_done = move || {
            self.record_failure(own.as_ref());
            self.ticks.iter().for_each(|(stream, outcome)| stream.done.complete(outcome.tick()));
        };
        if earlier.is_empty() { mark_done() } else { after(&earlier, Until::Settled, mark_done) }
    }

    /// Records an input's failure if there is one, and otherwise the work's `own`. The input's
    /// comes first because the plugin's error for this work would only repeat it.
    #[inline]
    fn record_failure(&self, own: Option<&Failure>) {
        let inherited = self.inputs.iter().find_map(Outcome::failure);
        let Some(failure) = inherited.as_ref().or(own) else { return };
        for (stream, outcome) in self.ticks.iter().filter(|it| it.1.fail(failure.clone())) {
            stream.state.lock().unobserved.remember(outcome.tick(), failure);
        }
    }
}
