//! Large blocks, in plain and in growable slabs.
//!
//! Note [Free ranges]: a freed block merges with its free neighbours at once, whether or not work
//! still uses any of them. The uses are recorded separately, each with exactly the bytes that it
//! covers.
//!
//! A stream that is ordered after all those uses therefore sees the same free ranges, and chooses
//! the same places, however far behind its device is. Any other request looks within a range for a
//! stretch that it may use, so a stalled block never holds back its neighbours. That search takes a
//! step for each block in flight that it passes over.

use std::collections::BTreeMap;

use ebbtide_runtime_core::Frontier;

use super::extent::{Address, Extent, ExtentSet};
use super::order::{Ordered, Pending};

#[derive(Default)]
pub(super) struct LargeBlocks {
    /// The bytes that have memory behind them and are not allocated.
    pub(super) free: ExtentSet,
    /// The parts of `free` that work may still use: the length and the uses of each, by its first
    /// address.
    in_flight: BTreeMap<Address, (u64, Frontier)>,
    /// The lengths of the allocated blocks.
    live: BTreeMap<Address, u64>,
}

impl LargeBlocks {
    pub(super) fn live_in(&self, window: Extent) -> impl Iterator<Item = Extent> {
        self.live.range(window.addresses()).map(|(&first, &len)| Extent::new(first, len))
    }

    /// The blocks in flight that start within `window`, in order.
    pub(super) fn in_flight_in(&self, window: Extent) -> impl Iterator<Item = (Extent, &Frontier)> {
        let listed = self.in_flight.range(window.addresses());
        listed.map(|(&first, (len, uses))| (Extent::new(first, *len), uses))
    }

    /// The longest stretches of a whole free range that a request may use, in order.
    pub(super) fn usable(&self, range: Extent, order: &Ordered) -> impl Iterator<Item = Extent> {
        let obstacles = self.in_flight_in(range).filter(|(_, uses)| !order.follows_all(uses));
        let obstacles = obstacles.map(|(block, _)| block).chain([Extent::new(range.after(), 0)]);
        let stretches = obstacles.scan(range.start, move |start, obstacle| {
            let start = std::mem::replace(start, obstacle.end);
            Some(Extent { start, end: obstacle.start, ..range })
        });
        stretches.filter(|stretch| stretch.len() > 0)
    }

    /// The first `size` bytes of a whole free range that a request may use. It looks no further into
    /// the range than it must.
    pub(super) fn place_in(&self, range: Extent, size: u64, order: &Ordered) -> Option<Extent> {
        let mut start = range.start;
        for (block, uses) in self.in_flight_in(range) {
            if block.start - start >= size {
                break;
            } else if !order.follows_all(uses) {
                start = block.end;
            }
        }
        (range.end - start >= size).then(|| Extent::new((range.slab, start), size))
    }

    /// Allocates free bytes, and returns the uses that they still have.
    pub(super) fn claim(&mut self, block: Extent) -> Frontier {
        self.live.insert(block.first(), block.len());
        self.withdraw(block)
    }

    /// Removes bytes from the free ranges, and returns the uses that they still have.
    pub(super) fn withdraw(&mut self, extent: Extent) -> Frontier {
        self.free.remove(extent);
        self.split_in_flight(extent.first());
        self.split_in_flight(extent.after());
        let mut inherited = Frontier::new();
        for (_, (_, uses)) in self.in_flight.extract_if(extent.addresses(), |_, _| true) {
            inherited.join(&uses);
        }
        inherited.prune();
        inherited
    }

    /// Cuts in two the block in flight that lies across `address`. Both parts keep its uses.
    fn split_in_flight(&mut self, address: Address) {
        let Some((&first, (len, uses))) = self.in_flight.range_mut(..address).next_back() else {
            return;
        };
        let block = Extent::new(first, *len);
        if block.after() > address {
            *len = address.1 - block.start;
            let rest = (block.end - address.1, uses.clone());
            self.in_flight.insert(address, rest);
        }
    }

    /// Frees an allocated block. See Note [Free ranges].
    pub(super) fn free(&mut self, block: Extent, uses: &Frontier) {
        self.live.remove(&block.first());
        self.free.insert(block);
        if !uses.is_empty() {
            self.in_flight.insert(block.first(), (block.len(), uses.clone()));
        }
    }

    /// Forgets the uses that have completed, and counts the blocks that have others.
    pub(super) fn settle(&mut self, pending: &mut Pending) {
        self.in_flight.retain(|_, (len, uses)| {
            uses.prune();
            if !uses.is_empty() {
                pending.add(*len, uses);
            }
            !uses.is_empty()
        });
    }

    /// Whether all of `extent` is one free range that had no uses at the last `settle`.
    pub(super) fn is_idle(&self, extent: Extent) -> bool {
        self.free.starting_at(extent.first()) == Some(extent)
            && self.in_flight_in(extent).next().is_none()
    }

    /// The length of the longest stretch that nothing uses.
    pub(super) fn largest_idle(&self) -> u64 {
        let mut largest = 0;
        for range in self.free.at_least(0).rev() {
            if range.len() <= largest {
                break;
            }
            largest = self.usable(range, &Ordered::HOST).map(Extent::len).fold(largest, u64::max);
        }
        largest
    }

    /// Extends `uses` by those of every free block.
    pub(super) fn all_uses(&self, uses: &mut Frontier) {
        self.in_flight.values().for_each(|(_, theirs)| uses.join(theirs));
    }
}
