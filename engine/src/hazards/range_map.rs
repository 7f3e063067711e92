//! A map from ranges of bytes to values, which knows nothing of what the values mean.

use std::ops::Range;

/// A small map is tidied once in this many uses.
const LEAST_INTERVAL: usize = 64;

/// The value of one range, which is never empty.
struct Entry<V> {
    bytes: Range<u64>,
    value: V,
}

/// Gives values to some of a buffer's bytes.
///
/// It is a sorted vector and not a tree, because a vector keeps its capacity. So a program whose
/// views come and go at a steady rate makes no allocation here.
pub(super) struct RangeMap<V> {
    /// These are in rising order and do not overlap. There may be gaps between them.
    entries: Vec<Entry<V>>,
    /// How many more calls of [`is_due`](Self::is_due) will return false.
    countdown: usize,
}

impl<V: Clone> RangeMap<V> {
    pub(super) fn new() -> Self {
        Self { entries: Vec::new(), countdown: LEAST_INTERVAL }
    }

    /// The number of ranges.
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn clear(&mut self) {
        self.entries.clear();
        self.countdown = self.countdown.min(LEAST_INTERVAL);
    }

    /// The values of the ranges that share a byte with `bytes`, in rising order.
    pub(super) fn overlapping(&self, bytes: &Range<u64>) -> impl Iterator<Item = &V> {
        let first = self.entries.partition_point(|it| it.bytes.end <= bytes.start);
        let rest = if bytes.is_empty() { &[] } else { &self.entries[first..] };
        rest.iter().take_while(|it| it.bytes.start < bytes.end).map(|it| &it.value)
    }

    /// Gives `value` to all of `bytes`, in place of what they had.
    pub(super) fn set(&mut self, bytes: Range<u64>, value: V) {
        if !bytes.is_empty() {
            let first = self.cut(bytes.start);
            let end = self.cut(bytes.end);
            self.entries.splice(first..end, [Entry { bytes, value }]);
        }
    }

    /// Applies `change` to the value of each of `bytes`. Those that have none start from the
    /// default.
    pub(super) fn update(&mut self, bytes: Range<u64>, mut change: impl FnMut(&mut V))
    where
        V: Default,
    {
        if bytes.is_empty() {
            return;
        }
        let mut index = self.cut(bytes.start);
        self.cut(bytes.end);
        let mut done = bytes.start;
        while done < bytes.end {
            let next = self.entries.get(index).map_or(bytes.end, |it| it.bytes.start);
            if done < next {
                let gap = Entry { bytes: done..next.min(bytes.end), value: V::default() };
                self.entries.insert(index, gap);
            }
            change(&mut self.entries[index].value);
            done = self.entries[index].bytes.end;
            index += 1;
        }
    }

    /// Splits the range that lies on both sides of `offset`, if one does. Returns the index of the
    /// first range that starts at `offset` or later.
    fn cut(&mut self, offset: u64) -> usize {
        let index = self.entries.partition_point(|it| it.bytes.end <= offset);
        let Some(head) = self.entries.get_mut(index).filter(|it| it.bytes.start < offset) else {
            return index;
        };
        let tail = Entry { bytes: offset..head.bytes.end, value: head.value.clone() };
        head.bytes.end = offset;
        self.entries.insert(index + 1, tail);
        index + 1
    }

    /// Counts one use of the map, and returns whether it is time to [`tidy`](Self::tidy) it. The
    /// interval grows with the map, so tidying costs a constant amount for each use.
    pub(super) fn is_due(&mut self) -> bool {
        self.countdown = self.countdown.saturating_sub(1);
        self.countdown == 0
    }

    /// Forgets the ranges that `keep` refuses, and then brings the number of those that `may_merge`
    /// accepts down towards `limit`.
    ///
    /// It does that by merging neighbours that are both accepted, the closest first. The merged
    /// range covers both and the gap between them, and `merge` adds the second's value to the
    /// first's.
    pub(super) fn tidy(
        &mut self,
        limit: usize,
        mut keep: impl FnMut(&mut V) -> bool,
        may_merge: impl Fn(&V) -> bool,
        merge: impl Fn(&mut V, &V),
    ) {
        self.entries.retain_mut(|it| keep(&mut it.value));
        if self.len() > limit {
            let mut joins = self.closest_neighbours(limit, may_merge).into_iter();
            self.entries.dedup_by(|second, first| {
                let join = joins.next().expect("there is one for each pair of neighbours");
                if join {
                    first.bytes.end = second.bytes.end;
                    merge(&mut first.value, &second.value);
                }
                join
            });
        }
        self.countdown = LEAST_INTERVAL.max(self.len() / 2);
    }

    /// Says for each pair of neighbours whether [`tidy`](Self::tidy) merges them.
    fn closest_neighbours(&self, limit: usize, may_merge: impl Fn(&V) -> bool) -> Vec<bool> {
        let accepted: Vec<_> = self.entries.iter().map(|it| may_merge(&it.value)).collect();
        let excess = accepted.iter().filter(|&&it| it).count().saturating_sub(limit);
        let mut joins = vec![false; self.len() - 1];
        let mut pairs: Vec<_> =
            (0..joins.len()).filter(|&index| accepted[index] && accepted[index + 1]).collect();
        let gap =
            |index: usize| self.entries[index + 1].bytes.start - self.entries[index].bytes.end;
        pairs.sort_by_key(|&index| gap(index));
        pairs.into_iter().take(excess).for_each(|index| joins[index] = true);
        joins
    }
}
