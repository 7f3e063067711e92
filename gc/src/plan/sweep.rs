//! One pass over the steps, which places temporaries as an allocator would.

use std::collections::{BTreeMap, BTreeSet};

use super::placement::Lifetime;

/// Each step at which a value begins or ends, in order, with whether it ends and its index.
pub(super) fn events<'a>(values: impl Iterator<Item = &'a Lifetime>) -> Vec<(usize, bool, usize)> {
    let both = |(index, it): (usize, &Lifetime)| [(it.first, false, index), (it.last, true, index)];
    let mut events: Vec<_> =
        values.enumerate().filter(|it| it.1.bytes > 0).flat_map(both).collect();
    events.sort_unstable();
    events
}

/// The free ranges below `top`, none of which touches it or another.
#[derive(Default)]
struct Gaps {
    by_start: BTreeMap<u64, u64>,
    by_size: BTreeSet<(u64, u64)>,
    top: u64,
}

impl Gaps {
    fn add(&mut self, start: u64, bytes: u64) {
        self.by_start.insert(start, bytes);
        self.by_size.insert((bytes, start));
    }

    /// Removes the gap at `start`, if there is one, and returns its size.
    fn remove(&mut self, start: u64) -> u64 {
        let removed = self.by_start.remove(&start);
        removed.inspect(|&bytes| _ = self.by_size.remove(&(bytes, start))).unwrap_or(0)
    }

    fn take(&mut self, bytes: u64) -> u64 {
        let Some(&(size, start)) = self.by_size.range((bytes, 0)..).next() else {
            self.top += bytes;
            return self.top - bytes;
        };
        self.remove(start);
        if size > bytes {
            self.add(start + bytes, size - bytes);
        }
        start
    }

    fn give_back(&mut self, mut start: u64, bytes: u64) {
        let end = start + bytes + self.remove(start + bytes);
        if let Some((&before, &size)) = self.by_start.range(..start).next_back()
            && before + size == start
        {
            start -= self.remove(before);
        }
        match end == self.top {
            true => self.top = start,
            false => self.add(start, end - start),
        }
    }
}

/// Each temporary's offset, when it takes the smallest gap that fits as it begins.
pub(super) fn offsets(temporaries: &[Lifetime], alignment: u64) -> Vec<u64> {
    let mut gaps = Gaps::default();
    let mut offsets = vec![0; temporaries.len()];
    for (_, ends, index) in events(temporaries.iter()) {
        let bytes = temporaries[index].bytes.next_multiple_of(alignment);
        match ends {
            true => gaps.give_back(offsets[index], bytes),
            false => offsets[index] = gaps.take(bytes),
        }
    }
    offsets
}
