//! Hazard tracking: what the next use of one buffer has to wait for.
//!
//! A *use* is a command or a host read. A read must follow the last write, and a write must follow
//! the last write and all reads since. Uses on one stream are in order anyway, so only points on
//! other timelines turn into waits. Hazards are kept for the buffer as a whole, so two uses of
//! disjoint ranges still conflict.
//!
//! This module is the record alone. Its users hold the buffer's lock. `issue/order.rs` consults and
//! updates it for commands, `host_read.rs` does so for host reads, and `release.rs` hands what is
//! left to the collector.

use ebbtide_runtime_core::{Frontier, Ledger, Outcome, Point, Timeline};

/// The latest uses of one buffer, and where to learn whether its contents are valid.
#[derive(Default)]
pub(crate) struct Hazards {
    /// What every use must follow: the last write, or before the first write, the work that still
    /// uses the block on behalf of its previous owner.
    pub(crate) writes: Frontier,
    /// The reads that a write must follow as well. Only the latest of each timeline is kept.
    pub(crate) reads: Frontier,
    /// The last write, until a later command finds that it has succeeded. If it fails, its failure
    /// is the buffer's *failure mark*, which everything that reads the buffer reports.
    pub(crate) producer: Option<Outcome>,
    /// How many writes have been issued and exports made. A copy of the buffer is current only
    /// while this number stays the same.
    pub(crate) version: u64,
}

impl Hazards {
    /// The points on other timelines that a use on the timeline `own` must follow. Some may have
    /// completed already.
    #[inline]
    pub(crate) fn conflicts(&self, own: &Timeline, writing: bool) -> impl Iterator<Item = &Point> {
        let reads: &[Point] = if writing { &self.reads } else { &[] };
        self.writes.iter().chain(reads).filter(move |point| !point.is_on(own))
    }

    /// Whether `timeline` is among the buffer's latest users. If so, one more command there keeps
    /// no further memory alive, and is not charged to the stream's run-ahead.
    #[inline]
    pub(crate) fn is_used_on(&self, timeline: &Timeline) -> bool {
        self.writes.iter().chain(self.reads.iter()).any(|point| point.is_on(timeline))
    }

    /// Records that `command` reads the buffer.
    #[inline]
    pub(crate) fn record_read(&mut self, command: &Outcome) {
        self.reads.raise(command.timeline(), command.tick());
    }

    /// Records that `command` writes the buffer.
    ///
    /// The write completes after the uses that it waits for, so it stands for them and they are
    /// forgotten. The exception is a use for which `is_gate` is true, which the command waits for
    /// on the host. If that use's device is lost, the write is skipped and completes, although the
    /// use may still be running. So it stays on record, and keeps the memory from being reused.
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

    /// All the work that may still touch the memory, including some that has completed.
    #[inline]
    pub(crate) fn into_uses(self) -> Frontier {
        let mut uses = self.writes;
        uses.join(&self.reads);
        uses
    }
}
