//! x

use std::collections::VecDeque;
use std::sync::Arc;

use ebbtide_runtime_core::{Ledger, Outcome, Tick, Timeline, Unobserved};

pub(crate) struct Failures {
    pub(crate) ledger: Ledger,
    /// Each unfinished command, with each unfinished command that produces one of its inputs.
    pub(super) links: VecDeque<(Tick, Outcome)>,
    pub(super) unobserved: Unobserved,
    /// What only the client reports: the failures of the stream's earlier users, and a device's loss.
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

    pub(super) fn reset_for_new_user(&mut self, issued: Tick) {
        self.inherited.absorb(&mut self.unobserved);
        self.forget_links(issued);
    }

    #[inline]
    pub(crate) fn link(&mut self, tick: Tick, producer: &Outcome) {
        self.links.push_back((tick, producer.clone()));
    }

    pub(crate) fn forget_links(&mut self, completed: Tick) {
        let finished = self.links.partition_point(|&(tick, _)| tick <= completed);
        self.links.drain(..finished);
    }

    pub(super) fn has_failed(&self, tick: Tick) -> bool {
        self.ledger.find(tick).is_some_and(|outcome| outcome.failure().is_some())
    }
}
