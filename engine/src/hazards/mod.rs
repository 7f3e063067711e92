//! Hazard tracking: what the next use of some bytes of one buffer has to wait for, and whether
//! those bytes are valid.
//!
//! A *use* is a command or a host read. A read must follow the earlier writes of its bytes, and a
//! write must follow their earlier reads too. Uses on one stream are in order anyway, so only
//! points on other timelines turn into waits.
//!
//! Note [Whole and split]: two frontiers, of writes and of reads, always cover every unfinished use
//! of any part of the buffer. They are all that a use of the whole buffer needs for its order, and
//! all that a move or a drop needs. The first use of a part *splits* the record, and from then on
//! [`Ranges`] also says which bytes each use touches. The record is whole again after a write of
//! the whole buffer, or once a read of it finds that the work on its parts has succeeded.
//!
//! This module is the record alone. Its users hold the buffer's lock. `issue/order.rs` consults and
//! updates it for commands, `host_read.rs` does so for host reads, and `release.rs` hands what is
//! left to the collector.

mod range_map;
mod ranges;
#[cfg(all(test, not(ebbtide_loom)))]
mod tests;

use std::ops::Range;

use ebbtide_runtime_core::{Failure, Frontier, Future, Ledger, Outcome, Point, Timeline};
use smallvec::SmallVec;

use self::ranges::{Limits, Ranges, has_succeeded, is_mark};

/// The writes whose failure would be that of a read of some bytes.
pub(crate) type Producers = SmallVec<[Outcome; 1]>;

/// The first failure that has been recorded among `producers`.
pub(crate) fn failure_of(producers: &[Outcome]) -> Option<Failure> {
    producers.iter().find_map(Outcome::failure)
}

/// The latest uses of one buffer, and where to learn whether its contents are valid. See
/// Note [Whole and split].
#[derive(Default)]
pub(crate) struct Hazards {
    /// What every use of the whole buffer must follow: the writes, and before the first write, the
    /// work that still uses the block on behalf of its previous owner.
    pub(crate) writes: Frontier,
    /// The reads that a write of the whole buffer must follow as well. Only the latest of each
    /// timeline is kept.
    pub(crate) reads: Frontier,
    /// While the record is whole, the last write, until a later command finds that it has
    /// succeeded. If it fails, its failure is the *mark* of every byte, which whatever reads the
    /// buffer reports.
    pub(crate) producer: Option<Outcome>,
    /// How many writes have been issued and exports made. A copy of the buffer is current only
    /// while this number stays the same.
    pub(crate) version: u64,
    /// The length of the buffer.
    len: u64,
    /// Uses that share an aligned unit of this many bytes are ordered as if they overlapped.
    granule: u64,
    /// Whether `ranges` is in use. It is empty otherwise, and is kept only to spare an allocation.
    is_split: bool,
    ranges: Option<Box<Ranges>>,
}

impl Hazards {
    /// The record of a new buffer of `len` bytes, all of whose uses must follow `inherited`.
    #[inline]
    pub(crate) fn new(len: u64, granule: u64, inherited: Frontier) -> Self {
        Self { writes: inherited, len, granule, ..Self::default() }
    }

    /// Whether the buffer's parts have producers of their own, so that `producer` does not apply.
    #[inline]
    pub(crate) fn is_split(&self) -> bool {
        self.is_split
    }

    /// The points on other timelines that a use of the whole buffer on the timeline `own` must
    /// follow. Some may have completed already.
    #[inline]
    pub(crate) fn conflicts(&self, own: &Timeline, writing: bool) -> impl Iterator<Item = &Point> {
        let reads: &[Point] = if writing { &self.reads } else { &[] };
        self.writes.iter().chain(reads).filter(move |point| !point.is_on(own))
    }

    /// Whether any of the [`conflicts`](Self::conflicts) has yet to complete.
    #[inline(always)]
    pub(crate) fn must_wait(&self, own: &Timeline, writing: bool) -> bool {
        let is_ahead = |point: &Point| !point.is_on(own) && !point.is_complete();
        self.writes.iter().any(is_ahead) || (writing && self.reads.iter().any(is_ahead))
    }

    /// Calls `visit` with the writes that a use of `bytes` must follow. Some may have completed
    /// already, and a timeline may occur more than once.
    pub(crate) fn visit_writes(&self, bytes: &Range<u64>, visit: impl FnMut(&Point)) {
        match self.ranges_for(bytes) {
            Some(ranges) => ranges.writes.overlapping(&self.widen(bytes)).for_each(visit),
            None => self.writes.iter().for_each(visit),
        }
    }

    /// Like [`visit_writes`](Self::visit_writes), for the reads that a write must follow as well.
    pub(crate) fn visit_reads(&self, bytes: &Range<u64>, visit: impl FnMut(&Point)) {
        match self.ranges_for(bytes) {
            Some(ranges) => ranges.reads.overlapping(&self.widen(bytes)).for_each(visit),
            None => self.reads.iter().for_each(visit),
        }
    }

    /// The unfinished writes that a use of `bytes` must follow.
    pub(crate) fn unfinished_writes(&self, bytes: &Range<u64>) -> Frontier {
        let mut writes = Frontier::new();
        self.visit_writes(bytes, |point| add_if_unfinished(&mut writes, point));
        writes
    }

    /// The unfinished reads that a write of `bytes` must follow.
    pub(crate) fn unfinished_reads(&self, bytes: &Range<u64>) -> Frontier {
        let mut reads = Frontier::new();
        self.visit_reads(bytes, |point| add_if_unfinished(&mut reads, point));
        reads
    }

    /// The last writes of `bytes`, in the order of their offsets, other than those that are known
    /// to have succeeded.
    pub(crate) fn producers_of(&self, bytes: &Range<u64>) -> impl Iterator<Item = &Outcome> {
        let whole = self.producer.iter().filter(|_| !bytes.is_empty() || self.is_whole(bytes));
        let parts = self.ranges.iter().flat_map(|it| it.producers.overlapping(bytes));
        whole.chain(parts).filter(|it| !has_succeeded(it))
    }

    /// A copy of [`producers_of`](Self::producers_of), for use once the lock has been released. A
    /// reader reports only one failure, so the copy has only the first of those that have ended.
    pub(crate) fn producers(&self, bytes: &Range<u64>) -> Producers {
        let mut has_mark = false;
        let is_needed = |it: &&Outcome| !is_mark(it) || !std::mem::replace(&mut has_mark, true);
        self.producers_of(bytes).filter(is_needed).cloned().collect()
    }

    /// The future of the last writes of `bytes`.
    #[inline]
    pub(crate) fn ready(&self, bytes: &Range<u64>) -> Future {
        match !self.is_split && self.is_whole(bytes) {
            true => self.producer.clone().map_or_else(Future::ready, Future::from),
            false => Future::join(self.producers(bytes).into_iter().map(Future::from)),
        }
    }

    /// Whether `timeline` is among the buffer's latest users. If so, one more command there keeps
    /// no further memory alive, and is not charged to the stream's run-ahead.
    #[inline]
    pub(crate) fn is_used_on(&self, timeline: &Timeline) -> bool {
        let is_on = |point: &Point| point.is_on(timeline);
        self.writes.iter().any(is_on) || self.reads.iter().any(is_on)
    }

    /// Records that `command` reads the whole buffer.
    #[inline]
    pub(crate) fn record_read(&mut self, command: &Outcome) {
        self.reads.raise(command.timeline(), command.tick());
        if self.is_split {
            self.record_read_of_all_parts(command);
        }
    }

    #[cold]
    fn record_read_of_all_parts(&mut self, command: &Outcome) {
        let ranges = self.split();
        ranges.reads.record_everywhere(command);
        ranges.tidy_if_due(command.timeline().workers());
        if ranges.is_uniform() {
            self.make_whole();
        }
    }

    /// Records that `command` writes the whole buffer.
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
        if self.is_split {
            self.make_whole();
        }
    }

    /// Records that `command` reads `bytes`.
    pub(crate) fn record_read_of(&mut self, bytes: &Range<u64>, command: &Outcome) {
        if self.is_whole(bytes) {
            return self.record_read(command);
        }
        let widened = self.widen(bytes);
        let ranges = self.split();
        ranges.reads.record(widened, command);
        ranges.tidy_if_due(command.timeline().workers());
        self.reads.raise(command.timeline(), command.tick());
    }

    /// Records that `command` writes `bytes`, which lose any mark that they had. See
    /// [`record_write`](Self::record_write) for `is_gate`.
    pub(crate) fn record_write_of(
        &mut self,
        bytes: &Range<u64>,
        command: &Outcome,
        is_gate: impl Fn(&Point) -> bool,
    ) {
        if self.is_whole(bytes) {
            return self.record_write(command, is_gate);
        }
        let widened = self.widen(bytes);
        let ranges = self.split();
        ranges.writes.record(widened, command);
        ranges.producers.set(bytes.clone(), command.clone());
        ranges.tidy_if_due(command.timeline().workers());
        self.writes.raise(command.timeline(), command.tick());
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

    #[inline]
    fn is_whole(&self, bytes: &Range<u64>) -> bool {
        bytes.start == 0 && bytes.end >= self.len
    }

    /// The detailed record, if it can tell the uses of `bytes` from those of the whole buffer.
    fn ranges_for(&self, bytes: &Range<u64>) -> Option<&Ranges> {
        self.ranges.as_deref().filter(|_| self.is_split && !self.is_whole(bytes))
    }

    /// The whole granules that `bytes` lie in.
    fn widen(&self, bytes: &Range<u64>) -> Range<u64> {
        if self.granule <= 1 || bytes.is_empty() {
            return bytes.clone();
        }
        let end = bytes.end.min(self.len).next_multiple_of(self.granule);
        bytes.start - bytes.start % self.granule..end
    }

    /// Splits the record if it is whole. All the uses so far then count as uses of every part.
    fn split(&mut self) -> &mut Ranges {
        let ranges = self.ranges.get_or_insert_with(|| Box::new(Ranges::new(Limits::default())));
        if !self.is_split {
            self.is_split = true;
            ranges.writes.everywhere.join(&self.writes);
            ranges.reads.everywhere.join(&self.reads);
            if let Some(producer) = self.producer.take() {
                ranges.producers.set(0..self.len, producer);
            }
        }
        ranges
    }

    #[cold]
    fn make_whole(&mut self) {
        self.is_split = false;
        self.ranges.iter_mut().for_each(|ranges| ranges.clear());
    }
}

fn add_if_unfinished(frontier: &mut Frontier, point: &Point) {
    if !point.is_complete() {
        frontier.raise(point.timeline(), point.tick());
    }
}
