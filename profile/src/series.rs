//! Samples of one memory space's use over time, kept in bounded memory.

use std::time::Duration;

/// The most intervals that a series keeps.
const MAX_INTERVALS: usize = 1024;

/// The use of one memory space, from the time of this sample until that of the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The time since the recording began.
    pub at: Duration,
    /// The most bytes that buffers held at once since the previous sample. Besides arrays, this
    /// counts aliased memory, constants, scratch memory and staging.
    pub arrays: u64,
    /// Bytes of the blocks that were allocated. If the backend has no statistics, `live`, `pending`
    /// and `cached` are all 0.
    pub live: u64,
    /// Bytes of dropped buffers that unfinished work still used, or that the collector had not yet
    /// released.
    pub pending: u64,
    /// Bytes that were free, and kept for reuse.
    pub cached: u64,
}

impl Usage {
    /// All the bytes that the allocator had taken from the driver.
    pub(crate) fn reserved(&self) -> u64 {
        self.live + self.pending + self.cached
    }

    /// Ranks samples, to choose which of an interval's to keep.
    fn fullness(&self) -> (u64, u64) {
        (self.arrays.max(self.live), self.pending)
    }
}

/// Gathers any number of [`Usage`] samples, and keeps at most 2,048 of them.
///
/// Time is divided into intervals of equal length. Each interval keeps only its fullest sample, so
/// that no spike is lost, and its last, which holds until the next interval's. Whenever there are
/// too many intervals, their length is doubled and neighbours are merged.
#[derive(Clone, Debug, Default)]
pub struct Series {
    /// An interval is 2 to this power nanoseconds long.
    scale: u32,
    /// The intervals that have a sample, in order of time.
    intervals: Vec<Interval>,
}

#[derive(Clone, Copy, Debug)]
struct Interval {
    fullest: Usage,
    last: Usage,
}

impl Series {
    /// Adds a sample, which must be no earlier than the previous one. It is skipped if it differs
    /// from that one only in its time.
    pub fn push(&mut self, sample: Usage) {
        if self.intervals.last().is_some_and(|it| Usage { at: sample.at, ..it.last } == sample) {
            return;
        }
        self.append(Interval { fullest: sample, last: sample });
        while self.intervals.len() > MAX_INTERVALS {
            self.scale += 1;
            std::mem::take(&mut self.intervals).into_iter().for_each(|it| self.append(it));
        }
    }

    /// Adds `new` at the end, or merges it into the last interval if its time falls within that.
    fn append(&mut self, new: Interval) {
        let index = |interval: &Interval| interval.last.at.as_nanos() >> self.scale;
        match self.intervals.last_mut().filter(|kept| index(kept) == index(&new)) {
            Some(kept) if kept.fullest.fullness() >= new.fullest.fullness() => kept.last = new.last,
            Some(kept) => *kept = new,
            None => self.intervals.push(new),
        }
    }

    /// The samples that have been kept, in order of time.
    pub fn samples(&self) -> Vec<Usage> {
        let mut samples: Vec<_> =
            self.intervals.iter().flat_map(|it| [it.fullest, it.last]).collect();
        samples.dedup();
        samples
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_series_stays_small_and_keeps_its_spike_and_its_end() {
        let sample = |index: u64| Usage {
            at: Duration::from_millis(index),
            live: if index == 77_777 { 1000 } else { index % 7 },
            ..Usage::default()
        };
        let mut series = Series::default();
        (0..1_000_000).for_each(|index| series.push(sample(index)));
        let samples = series.samples();
        assert!((MAX_INTERVALS / 2..=2 * MAX_INTERVALS).contains(&samples.len()));
        assert!(samples.contains(&sample(77_777)) && samples.is_sorted_by_key(|it| it.at));
        assert_eq!(samples.last(), Some(&sample(999_999)));
    }
}
