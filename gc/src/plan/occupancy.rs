//! Which addresses are taken at which times.
//!
//! This is a segment tree over time. Each node stands for a span of times, and has two sets of
//! address ranges: those that are taken throughout the span, and those that are taken at some time
//! in it. Everything that conflicts with a lifetime is then in O(log n) sets, however many values
//! that is.

use std::iter;
use std::ops::Range;

/// How many sets a search looks at before it gives up, and returns the address above all that is
/// taken.
const MAX_SEARCH_STEPS: usize = 4096;

/// Ranges that neither overlap nor touch, in order.
#[derive(Clone, Default)]
struct Ranges(Vec<(u64, u64)>);

impl Ranges {
    fn insert(&mut self, start: u64, end: u64) {
        let first = self.0.partition_point(|range| range.1 < start);
        let met = self.0[first..].iter().take_while(|range| range.0 <= end).count();
        if met == 0 {
            return self.0.insert(first, (start, end));
        }
        self.0[first] = (start.min(self.0[first].0), end.max(self.0[first + met - 1].1));
        self.0.drain(first + 1..first + met);
    }

    /// The end of the last range that `start..end` meets.
    fn obstacle(&self, start: u64, end: u64) -> Option<u64> {
        let before = &self.0[..self.0.partition_point(|range| range.0 < end)];
        before.last().map(|range| range.1).filter(|&top| top > start)
    }
}

pub(super) struct Occupancy {
    leaves: usize,
    throughout: Vec<Ranges>,
    sometime: Vec<Ranges>,
}

impl Occupancy {
    pub(super) fn new(times: usize) -> Self {
        let leaves = times.next_power_of_two();
        let nodes = || vec![Ranges::default(); 2 * leaves];
        Self { leaves, throughout: nodes(), sometime: nodes() }
    }

    /// Calls `visit` with the fewest nodes whose spans make up `times`, and then with their
    /// ancestors. The second argument is true for the former, which lie wholly within `times`.
    fn nodes(leaves: usize, times: &Range<usize>, mut visit: impl FnMut(usize, bool)) {
        let start = times.start + leaves;
        let end = times.end + leaves;
        let mut left = start;
        let mut right = end;
        while left < right {
            if left % 2 == 1 {
                visit(left, true);
            }
            if right % 2 == 1 {
                visit(right - 1, true);
            }
            left = left.div_ceil(2);
            right /= 2;
        }
        for height in 1..=leaves.ilog2() {
            let is_cut = |node: usize| node << height < start || (node + 1) << height > end;
            let first = start >> height;
            let last = (end - 1) >> height;
            let ends = iter::once(first).chain((last != first).then_some(last));
            ends.filter(|&node| is_cut(node)).for_each(|node| visit(node, false));
        }
    }

    /// Marks the addresses `start..end` as taken during `times`.
    pub(super) fn take(&mut self, times: &Range<usize>, start: u64, end: u64) {
        Self::nodes(self.leaves, times, |node, is_whole| {
            self.sometime[node].insert(start, end);
            if is_whole {
                self.throughout[node].insert(start, end);
            }
        });
    }

    /// The lowest address with `bytes` free during `times`, or if that takes too long a higher one.
    pub(super) fn find(&self, times: &Range<usize>, bytes: u64) -> u64 {
        let mut sets = Vec::with_capacity(16);
        Self::nodes(self.leaves, times, |node, is_whole| {
            let set = if is_whole { &self.sometime[node] } else { &self.throughout[node] };
            sets.extend((!set.0.is_empty()).then_some(set));
        });
        // The address rises past each obstacle, until all the sets in a row have had none.
        let mut start = 0;
        let mut clear = 0;
        for set in sets.iter().cycle().take(MAX_SEARCH_STEPS) {
            match set.obstacle(start, start + bytes) {
                Some(top) => (start, clear) = (top, 0),
                None if clear + 1 == sets.len() => return start,
                None => clear += 1,
            }
        }
        sets.iter().filter_map(|set| set.0.last()).map(|range| range.1).max().unwrap_or(0)
    }
}
