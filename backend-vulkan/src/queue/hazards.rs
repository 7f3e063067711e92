//! Decides whether a command needs a barrier before it.
//!
//! Vulkan may run the commands of a queue at the same time, unless a barrier separates them. A
//! command needs one if it touches bytes that an earlier command wrote, or writes bytes that an
//! earlier command read. A barrier orders everything before it, so only the accesses since the last
//! barrier have to be remembered.

use ash::vk::Handle as _;

use crate::memory::SlabRegion;

/// Past this many separate spans, one barrier is cheaper than remembering them.
const MAX_SPANS: usize = 4096;

/// A region that a command touches.
#[derive(Clone, Copy)]
pub(super) struct RegionAccess {
    pub(super) region: SlabRegion,
    /// Whether the command may write the region. If not, it only reads it.
    pub(super) writes: bool,
}

impl RegionAccess {
    #[inline]
    pub(super) fn read(region: SlabRegion) -> Self {
        Self { region, writes: false }
    }

    #[inline]
    pub(super) fn write(region: SlabRegion) -> Self {
        Self { region, writes: true }
    }
}

/// A buffer's handle and an offset in it. Positions sort by buffer first, so one sorted list serves
/// all buffers.
type Position = (u64, u64);

/// The bytes of one buffer from `start` up to, but not including, `end`.
#[derive(Clone, Copy)]
struct Span {
    start: Position,
    end: Position,
}

impl Span {
    #[inline]
    fn new(buffer: u64, start: u64, end: u64) -> Self {
        Self { start: (buffer, start), end: (buffer, end) }
    }
}

/// A set of bytes, as a sorted list of spans that neither overlap nor touch.
#[derive(Default)]
struct Spans(Vec<Span>);

impl Spans {
    #[inline]
    fn overlaps(&self, span: Span) -> bool {
        let next = self.0.partition_point(|it| it.end <= span.start);
        self.0.get(next).is_some_and(|it| it.start < span.end)
    }

    /// Adds `span`, and merges it with those that it overlaps or touches.
    #[inline]
    fn insert(&mut self, span: Span) {
        if self.0.is_empty() {
            return self.0.push(span);
        }
        let first = self.0.partition_point(|it| it.end < span.start);
        let met = self.0[first..].iter().take_while(|it| it.start <= span.end).count();
        if met == 0 {
            return self.0.insert(first, span);
        }
        self.0[first] = Span {
            start: span.start.min(self.0[first].start),
            end: span.end.max(self.0[first + met - 1].end),
        };
        self.0.drain(first + 1..first + met);
    }
}

/// The bytes that a queue's commands have read and written since its last barrier.
#[derive(Default)]
pub(super) struct Hazards {
    reads: Spans,
    writes: Spans,
    /// Whether the next command needs a barrier, whatever its accesses are.
    is_barrier_due: bool,
}

impl Hazards {
    /// Forgets all accesses. That is right after a barrier, or when all the queue's work has
    /// finished.
    pub(super) fn clear(&mut self) {
        self.reads.0.clear();
        self.writes.0.clear();
        self.is_barrier_due = false;
    }

    /// Gives the next command a barrier, because it may touch memory that it does not declare.
    pub(super) fn require_barrier(&mut self) {
        self.is_barrier_due = true;
    }

    /// Adds the accesses of the next command, and returns whether the caller must place a barrier
    /// before that command.
    #[inline]
    pub(super) fn add(&mut self, accesses: impl Iterator<Item = RegionAccess> + Clone) -> bool {
        self.add_spans(accesses.map(|RegionAccess { region: at, writes }| {
            (Span::new(at.slab.buffer.as_raw(), at.offset, at.offset + at.len), writes)
        }))
    }

    /// Does the work of [`add`](Self::add). Each span comes with whether it is written.
    #[inline]
    fn add_spans(&mut self, accesses: impl Iterator<Item = (Span, bool)> + Clone) -> bool {
        let conflicts =
            |(span, writes)| self.writes.overlaps(span) || (writes && self.reads.overlaps(span));
        let barrier = self.is_barrier_due
            || self.reads.0.len() + self.writes.0.len() > MAX_SPANS
            || accesses.clone().any(conflicts);
        if barrier {
            self.clear();
        }
        for (span, writes) in accesses {
            if writes { &mut self.writes } else { &mut self.reads }.insert(span);
        }
        barrier
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_barrier_comes_exactly_when_a_byte_is_in_conflict() {
        let mut hazards = Hazards::default();
        let mut random = 1u64;
        // The reference model. For each byte of two buffers, it holds whether the byte has been
        // read, and whether it has been written, since the last barrier.
        let mut bytes = [[(false, false); 200]; 2];
        let mut barriers = 0;
        for _ in 0..50_000 {
            random = random.wrapping_mul(6364136223846793005).wrapping_add(1);
            let [buffer, start, len, kind] = [(60, 2), (50, 190), (40, 9), (30, 4)]
                .map(|(shift, below)| (random >> shift) % below);
            let end = start + len + 1;
            let writes = kind == 0;
            let span = start as usize..end as usize;
            let expected =
                bytes[buffer as usize][span.clone()].iter().any(|it| it.1 || (writes && it.0));
            assert_eq!(
                hazards.add_spans([(Span::new(buffer, start, end), writes)].into_iter()),
                expected
            );
            if expected {
                bytes = [[(false, false); 200]; 2];
                barriers += 1;
            }
            bytes[buffer as usize][span]
                .iter_mut()
                .for_each(|it| *it = (it.0 || !writes, it.1 || writes));
        }
        assert!((1_000..25_000).contains(&barriers), "{barriers}");
    }
}
