//! Passing a failure on to the commands that depend on the failed command's data.
//!
//! Note [Spreading failure]: each stream keeps *links*, which say for each unfinished command which
//! earlier commands produce its inputs. A failure is first recorded, then passed along the links,
//! and only then may the failed tick complete. A command that is issued meanwhile either sees the
//! failure on its input, or adds a link that the next pass finds. Links are indexed by producer
//! only once something fails. So success costs no bookkeeping at completion, and each link is
//! handled once however many failures there are.

use std::sync::Arc;

use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::{Error, Failure, Outcome, Point, Tick, sync};

use super::dependants::{Dependant, Dependants, ProducerKey, producer_key};
use super::failures::Failures;
use super::state::Sequencer;
use super::table::{StreamTable, TableState};

impl<D: Driver> StreamTable<D> {
    /// Fails the unfinished command at `tick` of `stream`, and all that depends on its data.
    pub(crate) fn fail(&self, stream: &Sequencer<D>, tick: Tick, error: Error) {
        let TableState { all, dependants, .. } = &mut *self.streams.lock();
        let failure = Failure::new(error);
        if stream.mark_failed(tick, failure.clone()) {
            spread(dependants, all, &stream.timeline.point(tick), failure);
        }
    }

    /// Like [`fail`](Self::fail), for a producer that is on no stream, such as a read in the
    /// background.
    pub(crate) fn fail_source(&self, source: &Outcome, failure: Failure) {
        let TableState { all, dependants, .. } = &mut *self.streams.lock();
        if source.fail(failure.clone()) {
            spread(dependants, all, &source.point(), failure);
        }
    }
}

/// Passes on the failure that `source` has just been given. It alternates between collecting the
/// streams' new links and failing dependants, until a pass finds nothing more to fail. See
/// Note [Spreading failure].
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

/// Marks a command as failed. Unless it had failed already, returns it as a producer whose own
/// dependants must fail in turn.
fn fail_dependant<D: Driver>(
    stream: &Sequencer<D>,
    tick: Tick,
    cause: Failure,
) -> Option<(ProducerKey, Failure)> {
    stream.mark_failed(tick, cause.clone()).then(|| (producer_key(&stream.timeline, tick), cause))
}

impl<D: Driver> Sequencer<D> {
    /// Fails this stream's unfinished command at `tick`, and all that depends on its data. The
    /// caller holds no lock.
    pub(crate) fn fail(&self, tick: Tick, error: Error) {
        if let Some(stream_table) = self.context.stream_table.upgrade() {
            stream_table.fail(self, tick, error);
        }
    }

    /// Marks an unfinished command as failed, without spreading the failure. Returns false if the
    /// command had failed already. `failures` is this stream's, under its lock.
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

    /// Hands over the links that have been made since the last call, other than those of commands
    /// that have finished.
    fn take_links(&self) -> Vec<(Tick, Outcome)> {
        let failures = &mut self.state.lock().failures;
        failures.forget_links(self.timeline.completed());
        failures.take_links()
    }
}
