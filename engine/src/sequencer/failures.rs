//! One stream's part in failures. See Note [Spreading failure] in `roster`.

use std::collections::VecDeque;
use std::sync::Arc;

use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::sync;
use ebbtide_runtime_core::{Error, Failure, Ledger, Outcome, Tick, Timeline};

use super::Sequencer;

/// The most distinct causes that each user of a stream has kept for `synchronize`. Futures and arrays report later
/// ones all the same.
const MAX_UNOBSERVED: usize = 64;

pub(super) struct Failures {
    pub(super) ledger: Ledger,
    /// Each unfinished command, with each unfinished command that produces one of its inputs.
    links: VecDeque<(Tick, Outcome)>,
    unobserved: Vec<(Tick, Failure)>,
    /// Ticks up to this belong to an earlier user of the stream.
    inherited: Tick,
}

impl Failures {
    pub(super) fn new(timeline: &Arc<Timeline>) -> Self {
        let (links, unobserved) = Default::default();
        Self { ledger: Ledger::new(timeline), links, unobserved, inherited: 0 }
    }

    pub(super) fn start_afresh(&mut self, issued: Tick) {
        self.inherited = issued;
        self.unobserved.truncate(MAX_UNOBSERVED);
        self.forget_links(issued);
    }

    #[inline]
    pub(super) fn link(&mut self, tick: Tick, producer: &Outcome) {
        self.links.push_back((tick, producer.clone()));
    }

    pub(super) fn forget_links(&mut self, completed: Tick) {
        let finished = self.links.partition_point(|&(tick, _)| tick <= completed);
        self.links.drain(..finished);
    }

    pub(super) fn has_failed(&self, tick: Tick) -> bool {
        self.ledger.find(tick).is_some_and(|outcome| outcome.failure().is_some())
    }

    fn remember(&mut self, tick: Tick, failure: &Failure) {
        self.unobserved.retain(|(_, failure)| !failure.is_observed());
        let repeats =
            |(at, known): &&mut (Tick, Failure)| *at > self.inherited && known.is(failure);
        if let Some((first, _)) = self.unobserved.iter_mut().find(repeats) {
            *first = tick.min(*first);
        } else if self.unobserved.iter().filter(|it| it.0 > self.inherited).count() < MAX_UNOBSERVED
        {
            self.unobserved.push((tick, failure.clone()));
        }
    }
}

impl<D: Driver> Sequencer<D> {
    /// Marks an unfinished command as failed, unless it has an earlier cause.
    pub(super) fn doom_locked(&self, failures: &mut Failures, tick: Tick, failure: Failure) {
        if failures.ledger.find(tick).is_some_and(|outcome| outcome.fail(failure.clone())) {
            sync::raise(&self.reporter.last_doomed, tick);
            failures.remember(tick, &failure);
        }
    }

    pub(crate) fn doom(&self, tick: Tick, failure: Failure) {
        self.doom_locked(&mut self.state.lock().failures, tick, failure);
    }

    /// Marks the commands whose producers have failed, and says whether there were any.
    pub(crate) fn inherit_failures(&self) -> bool {
        let failures = &mut self.state.lock().failures;
        let (mut links, mut any) = (std::mem::take(&mut failures.links), false);
        links.retain(|(tick, producer)| {
            let Some(failure) = producer.failure() else { return true };
            self.doom_locked(failures, *tick, failure);
            any = true;
            false
        });
        failures.links = links;
        any
    }

    pub(crate) fn has_unobserved(&self) -> bool {
        self.state.lock().failures.unobserved.iter().any(|(_, failure)| !failure.is_observed())
    }

    pub(crate) fn note_loss(&self, failure: &Failure) {
        self.state.lock().failures.unobserved.push((0, failure.clone()));
    }

    /// Takes the earliest failure up to `tick` that the user has not seen.
    pub(crate) fn take_unobserved(&self, tick: Tick, earlier_users_too: bool) -> Option<Error> {
        let failures = &mut self.state.lock().failures;
        let first = if earlier_users_too { 0 } else { failures.inherited + 1 };
        failures.unobserved.sort_by_key(|&(tick, _)| tick);
        let mut due = failures.unobserved.iter().filter(|(at, _)| (first..=tick).contains(at));
        let error = due.find_map(|(_, failure)| failure.observe_first());
        failures.unobserved.retain(|(_, failure)| !failure.is_observed());
        error
    }
}
