//! Ranges of bytes in slabs, and sets of them.

use std::collections::{BTreeMap, BTreeSet};

/// A slab's id, and an offset in that slab.
pub(super) type Address = (u32, u64);

/// A range of one slab's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub(super) slab: u32,
    pub(super) start: u64,
    pub(super) end: u64,
}

impl Extent {
    #[inline]
    pub(super) fn new(first: Address, len: u64) -> Self {
        let (slab, start) = first;
        Self { slab, start, end: start + len }
    }

    #[inline]
    pub(super) fn len(self) -> u64 {
        self.end - self.start
    }

    pub(super) fn first(self) -> Address {
        (self.slab, self.start)
    }

    /// The address just past its last byte.
    pub(super) fn after(self) -> Address {
        (self.slab, self.end)
    }

    pub(super) fn addresses(self) -> std::ops::Range<Address> {
        self.first()..self.after()
    }

    /// The pages that lie wholly within it, if there are any.
    pub(super) fn whole_pages(self, page: u64) -> Option<Self> {
        let start = self.start.next_multiple_of(page);
        let end = self.end - self.end % page;
        (start < end).then_some(Self { start, end, ..self })
    }
}

/// A set of bytes, as the fewest extents that cover it. It finds them by address and by length.
#[derive(Default)]
pub(super) struct ExtentSet {
    lengths: BTreeMap<Address, u64>,
    by_length: BTreeSet<(u64, Address)>,
}

impl ExtentSet {
    /// Adds bytes that are not in the set, and merges them with their neighbours.
    pub(super) fn insert(&mut self, mut extent: Extent) {
        if let Some(before) = self.ending_at(extent.first()) {
            self.unlist(before);
            extent.start = before.start;
        }
        if let Some(after) = self.starting_at(extent.after()) {
            self.unlist(after);
            extent.end = after.end;
        }
        self.list(extent);
    }

    /// Takes out bytes that are all in the set.
    pub(super) fn remove(&mut self, extent: Extent) {
        let whole = self.last_up_to(extent.first()).expect("the bytes are in the set");
        assert!(whole.slab == extent.slab && extent.end <= whole.end);
        self.unlist(whole);
        self.list(Extent { end: extent.start, ..whole });
        self.list(Extent { start: extent.end, ..whole });
    }

    fn list(&mut self, extent: Extent) {
        if extent.len() > 0 {
            self.lengths.insert(extent.first(), extent.len());
            self.by_length.insert((extent.len(), extent.first()));
        }
    }

    fn unlist(&mut self, extent: Extent) {
        self.lengths.remove(&extent.first());
        self.by_length.remove(&(extent.len(), extent.first()));
    }

    /// The last extent that starts at or before `address`.
    fn last_up_to(&self, address: Address) -> Option<Extent> {
        self.lengths.range(..=address).next_back().map(|(&first, &len)| Extent::new(first, len))
    }

    pub(super) fn starting_at(&self, address: Address) -> Option<Extent> {
        self.lengths.get(&address).map(|&len| Extent::new(address, len))
    }

    pub(super) fn ending_at(&self, address: Address) -> Option<Extent> {
        let (slab, end) = address;
        self.last_up_to((slab, end.checked_sub(1)?)).filter(|it| it.after() == address)
    }

    /// The parts of the set that lie within `window`, in order.
    pub(super) fn within(&self, window: Extent) -> impl Iterator<Item = Extent> {
        let from = self.last_up_to(window.first()).map_or(window.first(), Extent::first);
        let listed = self.lengths.range(from..window.after());
        listed.filter_map(move |(&(slab, start), &len)| {
            let end = window.end.min(start + len);
            let start = window.start.max(start);
            (slab == window.slab && start < end).then_some(Extent { slab, start, end })
        })
    }

    /// The extents of at least `len` bytes, the shortest first.
    pub(super) fn at_least(&self, len: u64) -> impl DoubleEndedIterator<Item = Extent> {
        self.by_length.range((len, (0, 0))..).map(|&(len, first)| Extent::new(first, len))
    }
}
