//! Passing a failure on to the commands that depend on it.
//!
//! Note [Spreading failure]: each stream remembers, for its unfinished commands, which earlier ones
//! produced their inputs. A failure is recorded, then passed along those links, and only then may the
//! failed tick complete. A command issued meanwhile either sees the mark on its input or is found by
//! the next pass. Links are indexed only once something fails, so success costs no bookkeeping at
//! completion, and each link is handled once however many failures there are.

use std::sync::Arc;

use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::{Error, Failure, Outcome, Point, Tick, sync};

use super::dependants::{Dependant, Dependants, ProducerKey, producer_key};
use super::failures::Failures;
use super::state::Sequencer;
use super::table::{StreamTable, TableState};

impl<D: Driver> StreamTable<D> {
    /// Fails a command that has not completed, and all that depends on its data.
    pub(crate) fn fail(&self, stream: &Sequencer<D>, tick: Tick, error: Error) {
        let TableState { all, dependants, .. } = &mut *self.streams.lock();
        let failure = Failure::new(error);
        if stream.mark_failed(tick, failure.clone()) {
            spread(dependants, all, &stream.timeline.point(tick), failure);
        }
    }

    /// Like [`fail`](Self::fail), for a producer that is on no stream.
    pub(crate) fn fail_source(&self, source: &Outcome, failure: Failure) {
        let TableState { all, dependants, .. } = &mut *self.streams.lock();
        if source.fail(failure.clone()) {
            spread(dependants, all, &source.point(), failure);
        }
    }
}

fn spread<D: Driver>(
    dependants: &mut Dependants<Sequencer<D>>,
    streams: &[Arc<Sequencer<D>>],
    source: &Point,
    cause: Failure,
) {
    let mut failed = vec![(producer_key(source.timeline(), source.tick()), cause)];
    loop {
        for stream in streams {
            for (tick, input) in stream.take_links() {
                match input.failure() {
                    Some(cause) => failed.extend(fail_dependant(stream, tick, cause)),
                    None => dependants.add(&input, stream, tick),
                }
            }
        }
        if failed.is_empty() {
            return dependants.sweep(|it| {
                it.stream.upgrade().is_some_and(|stream| !stream.timeline.is_settled(it.tick))
            });
        }
        while let Some((source, cause)) = failed.pop() {
            for Dependant { stream, tick, .. } in dependants.remove(&source) {
                failed.extend(
                    stream.upgrade().and_then(|it| fail_dependant(&it, tick, cause.clone())),
                );
            }
        }
    }
}

fn fail_dependant<D: Driver>(
    stream: &Sequencer<D>,
    tick: Tick,
    cause: Failure,
) -> Option<(ProducerKey, Failure)> {
    stream.mark_failed(tick, cause.clone()).then(|| (producer_key(&stream.timeline, tick), cause))
}

impl<D: Driver> Sequencer<D> {
    pub(super) fn fail(&self, tick: Tick, error: Error) {
        if let Some(stream_table) = self.context.stream_table.upgrade() {
            stream_table.fail(self, tick, error);
        }
    }

    /// Marks an unfinished command as failed. Returns false if it has an earlier cause.
    pub(crate) fn mark_failed_locked(
        &self,
        failures: &mut Failures,
        tick: Tick,
        failure: Failure,
    ) -> bool {
        let is_first = failures.ledger.find(tick).is_some_and(|it| it.fail(failure.clone()));
        if is_first {
            sync::raise(&self.reporter.last_failed, tick);
            failures.unobserved.remember(tick, &failure);
        }
        is_first
    }

    fn mark_failed(&self, tick: Tick, failure: Failure) -> bool {
        self.mark_failed_locked(&mut self.state.lock().failures, tick, failure)
    }

    /// Hands over the links of unfinished commands that have been made since the last call.
    fn take_links(&self) -> Vec<(Tick, Outcome)> {
        let failures = &mut self.state.lock().failures;
        failures.forget_links(self.timeline.completed());
        failures.links.drain(..).collect()
    }
}
