//! The detailed record of a buffer that is used through views: which work uses which bytes, and
//! which write produced each byte.
//!
//! Note [Bounded ranges]: the record does not grow with the number of views that a program has
//! made. Every so often it forgets the work that has succeeded, and merges what is still too much.
//! Order and failure are kept apart, because merging does different harm to each.
//!
//! - Merging the uses of two ranges makes later work on either wait for both. That costs only time,
//!   and only until those uses have completed. So the limit is low.
//! - Merging the producers of two ranges would make the failure of one spoil the other. So an
//!   unfinished producer is never merged. The bound on run-ahead limits how many there are.
//! - A producer that has failed is a *mark*, and stays until its bytes are overwritten. Merging two
//!   marks loses no failed byte, but it spoils the healthy bytes between them. So the limit is
//!   high, and marks that touch are the first to be merged.

use std::ops::Range;

use ebbtide_runtime_core::{Frontier, Outcome, Point, Workers};

use super::range_map::RangeMap;

/// How many ranges a tidying leaves. `docs/guide.md` gives these numbers to users.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// The limit on ranges with unfinished writes, and likewise on those with unfinished reads.
    pub(super) uses: usize,
    /// The limit on ranges that are marked as failed.
    pub(super) marks: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { uses: 1 << 10, marks: 1 << 16 }
    }
}

/// Either the writes or the reads of a buffer. A use is forgotten only when it has completed.
pub(super) struct UsesByRange {
    /// The uses of the whole buffer.
    pub(super) everywhere: Frontier,
    /// The uses of parts of it.
    pub(super) parts: RangeMap<Frontier>,
}

impl UsesByRange {
    fn new() -> Self {
        Self { everywhere: Frontier::new(), parts: RangeMap::new() }
    }

    /// The uses of the whole buffer, and of any of `bytes`. A timeline may occur more than once.
    pub(super) fn overlapping(&self, bytes: &Range<u64>) -> impl Iterator<Item = &Point> {
        self.everywhere.iter().chain(self.parts.overlapping(bytes).flat_map(|it| it.iter()))
    }

    /// Records that `command` uses `bytes`.
    pub(super) fn record(&mut self, bytes: Range<u64>, command: &Outcome) {
        self.parts.update(bytes, |uses| add_use(uses, command));
    }

    /// Records that `command` uses the whole buffer.
    pub(super) fn record_everywhere(&mut self, command: &Outcome) {
        add_use(&mut self.everywhere, command);
    }

    fn tidy_if_due(&mut self, limit: usize, workers: &Workers) {
        if self.parts.is_due() {
            let is_unfinished = |uses: &mut Frontier| {
                uses.condense(workers);
                !uses.is_empty()
            };
            self.parts.tidy(limit, is_unfinished, |_| true, |first, second| first.join(second));
        }
    }
}

/// Adds `command` to `uses`. Each host read has a timeline of its own, so before the frontier gains
/// a timeline, this keeps it from growing without bound.
fn add_use(uses: &mut Frontier, command: &Outcome) {
    let timeline = command.timeline();
    if !uses.iter().any(|point| point.is_on(timeline)) {
        uses.condense(timeline.workers());
    }
    uses.raise(timeline, command.tick());
}

/// What is known about each part of a buffer. See Note [Bounded ranges].
pub(super) struct Ranges {
    pub(super) writes: UsesByRange,
    pub(super) reads: UsesByRange,
    /// The last write of each byte. A byte that has none is valid.
    pub(super) producers: RangeMap<Outcome>,
    limits: Limits,
}

impl Ranges {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            writes: UsesByRange::new(),
            reads: UsesByRange::new(),
            producers: RangeMap::new(),
            limits,
        }
    }

    /// Whether nothing sets one part of the buffer apart from another.
    pub(super) fn is_uniform(&self) -> bool {
        self.writes.parts.is_empty() && self.reads.parts.is_empty() && self.producers.is_empty()
    }

    /// Forgets everything, and keeps the memory for the next use of a view.
    pub(super) fn clear(&mut self) {
        for uses in [&mut self.writes, &mut self.reads] {
            uses.everywhere.retain(|_| false);
            uses.parts.clear();
        }
        self.producers.clear();
    }

    /// Keeps the record within its bounds. Call it once for each use that is recorded.
    pub(super) fn tidy_if_due(&mut self, workers: &Workers) {
        self.writes.tidy_if_due(self.limits.uses, workers);
        self.reads.tidy_if_due(self.limits.uses, workers);
        if self.producers.is_due() {
            // Two marks that are merged report the cause of the first.
            self.producers.tidy(self.limits.marks, |it| !has_succeeded(it), is_mark, |_, _| {});
        }
    }
}

/// Whether `producer` has ended well, so that its bytes need no record.
pub(super) fn has_succeeded(producer: &Outcome) -> bool {
    let timeline = producer.timeline();
    // Check for completion first, since a failure is recorded before its tick completes.
    timeline.is_complete(producer.tick())
        && producer.failure().is_none()
        && timeline.loss(producer.tick()).is_none()
}

/// Whether `producer` has ended with a failure.
pub(super) fn is_mark(producer: &Outcome) -> bool {
    producer.timeline().is_complete(producer.tick()) && producer.failure().is_some()
}
