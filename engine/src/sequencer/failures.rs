//! What one stream records about failures. `spread` has the code that passes them on.

use std::collections::VecDeque;
use std::sync::Arc;

use ebbtide_runtime_core::{Ledger, Outcome, Tick, Timeline, Unobserved};

/// The command that produces an input of another.
enum Producer {
    /// A tick of the same stream. Its outcome is in the ledger for as long as it can still fail, so
    /// the link need not hold a reference.
    Own(Tick),
    Other(Outcome),
}

/// One stream's record of failures, which its lock guards.
pub(crate) struct Failures {
    /// Holds the outcome of each tick in flight.
    pub(crate) ledger: Ledger,
    /// The tick of each unfinished command, paired with each unfinished producer of one of its
    /// inputs, in the order of the ticks.
    links: VecDeque<(Tick, Producer)>,
    /// The failures that the stream's `synchronize` has yet to report.
    pub(super) unobserved: Unobserved,
    /// The failures that only the client's `synchronize` reports: those of the stream's earlier
    /// users, and the loss of its device.
    pub(super) inherited: Unobserved,
    timeline: Arc<Timeline>,
}

impl Failures {
    pub(super) fn new(timeline: &Arc<Timeline>) -> Self {
        Self {
            ledger: Ledger::new(timeline),
            links: VecDeque::new(),
            unobserved: Unobserved::default(),
            inherited: Unobserved::default(),
            timeline: timeline.clone(),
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
        let producer = match Arc::ptr_eq(producer.timeline(), &self.timeline) {
            true => Producer::Own(producer.tick()),
            false => Producer::Other(producer.clone()),
        };
        self.links.push_back((tick, producer));
    }

    /// Drops the links of the commands up to `completed`.
    pub(crate) fn forget_links(&mut self, completed: Tick) {
        let finished = self.links.partition_point(|&(tick, _)| tick <= completed);
        self.links.drain(..finished);
    }

    /// Hands over all the links, other than those whose producer can no longer fail.
    pub(super) fn take_links(&mut self) -> Vec<(Tick, Outcome)> {
        let with_outcome = |(tick, producer)| match producer {
            Producer::Own(own) => Some((tick, self.ledger.find(own)?)),
            Producer::Other(outcome) => Some((tick, outcome)),
        };
        self.links.drain(..).filter_map(with_outcome).collect()
    }

    /// Whether the unfinished command at `tick` is marked as failed.
    pub(super) fn has_failed(&self, tick: Tick) -> bool {
        self.ledger.find(tick).is_some_and(|outcome| outcome.failure().is_some())
    }
}
