//! What one buffer's next use has to wait for.

use ebbtide_runtime_core::{Frontier, Ledger, Outcome, Point, Timeline};

#[derive(Default)]
pub(crate) struct Hazards {
    /// What any use follows: the last write, or the uses of the block's previous life.
    pub(crate) writes: Frontier,
    /// What a write follows too.
    pub(crate) reads: Frontier,
    /// The last write, until it is known to have succeeded.
    pub(crate) producer: Option<Outcome>,
    /// How many writes and exports there have been.
    pub(crate) version: u64,
}

impl Hazards {
    /// The points of other timelines that a use on `own` conflicts with.
    #[inline]
    pub(crate) fn conflicts(&self, own: &Timeline, writing: bool) -> impl Iterator<Item = &Point> {
        let reads: &[Point] = if writing { &self.reads } else { &[] };
        self.writes.iter().chain(reads).filter(move |point| !point.is_on(own))
    }

    /// Whether `timeline` is among the latest users, so that one more use there pins nothing new.
    #[inline]
    pub(crate) fn is_used_on(&self, timeline: &Timeline) -> bool {
        self.writes.iter().chain(self.reads.iter()).any(|point| point.is_on(timeline))
    }

    #[inline]
    pub(crate) fn record_read(&mut self, command: &Outcome) {
        self.reads.raise(command.timeline(), command.tick());
    }

    /// A write stands for the uses that it waited for, so they are forgotten. That does not go for
    /// `gates`: if their device is lost the write is skipped and completes, while they never do.
    #[inline]
    pub(crate) fn record_write(&mut self, command: &Outcome, is_gate: impl Fn(&Point) -> bool) {
        let keep = |point: &Point| point.is_on(command.timeline()) || is_gate(point);
        self.reads.retain(keep);
        self.writes.retain(keep);
        self.writes.raise(command.timeline(), command.tick());
        Ledger::assign(&mut self.producer, command);
        self.version += 1;
    }

    /// The uses that have not completed.
    pub(crate) fn unfinished(&self) -> Frontier {
        self.writes
            .iter()
            .chain(self.reads.iter())
            .filter(|it| !it.is_complete())
            .cloned()
            .collect()
    }

    /// Everything that may still touch the memory.
    #[inline]
    pub(crate) fn into_uses(self) -> Frontier {
        let mut uses = self.writes;
        uses.join(&self.reads);
        uses
    }
}
