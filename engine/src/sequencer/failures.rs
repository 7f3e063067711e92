//! What one stream records about failures. `spread` has the code that passes them on.

use std::collections::VecDeque;
use std::sync::Arc;

use ebbtide_runtime_core::{Ledger, Outcome, Tick, Timeline, Unobserved};

/// One stream's record of failures, which its lock guards.
pub(crate) struct Failures {
    /// Holds the outcome of each tick in flight.
    pub(crate) ledger: Ledger,
    /// The tick of each unfinished command, paired with each unfinished producer of one of its
    /// inputs, in the order of the ticks.
    pub(super) links: VecDeque<(Tick, Outcome)>,
    /// The failures that the stream's `synchronize` has yet to report.
    pub(super) unobserved: Unobserved,
    /// The failures that only the client's `synchronize` reports: those of the stream's earlier
    /// users, and the loss of its device.
    pub(super) inherited: Unobserved,
}

impl Failures {
    pub(super) fn new(timeline: &Arc<Timeline>) -> Self {
        Self {
            ledger: Ledger::new(timeline),
            links: VecDeque::new(),
            unobserved: Unobserved::default(),
            inherited: Unobserved::default(),
        }
    }

    /// Prepares an idle stream for reuse, so that its next user is not shown the last one's
    /// failures.
    pub(super) fn reset_for_new_user(&mut self, issued: Tick) {
        self.inherited.absorb(&mut self.unobserved);
        self.forget_links(issued);
    }

    /// Records that the command at `tick` must fail if `producer` does.
    #[inline]
    pub(crate) fn link(&mut self, tick: Tick, producer: &Outcome) {
        self.links.push_back((tick, producer.clone()));
    }

    /// Drops the links of the commands up to `completed`.
    pub(crate) fn forget_links(&mut self, completed: Tick) {
        let finished = self.links.partition_point(|&(tick, _)| tick <= completed);
        self.links.drain(..finished);
    }

    /// Whether the unfinished command at `tick` is marked as failed.
    pub(super) fn has_failed(&self, tick: Tick) -> bool {
        self.ledger.find(tick).is_some_and(|outcome| outcome.failure().is_some())
    }
}
