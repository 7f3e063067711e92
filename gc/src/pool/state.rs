//! What a pool's lock guards: its slabs, its free blocks and its statistics.

use ebbtide_runtime_core::{Frontier, MemoryStats, Point, Timeline};

use super::extent::{Extent, ExtentSet};
use super::large::LargeBlocks;
use super::order::{Ordered, Pending};
use super::sizing::Sizing;
use super::small::{SmallBlocks, SmallPlace};

/// How many pending blocks a search may visit for each allocation, on average.
const SEARCH_STEPS: u64 = 16;

/// Where an allocated block is.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) offset: u64,
    pub(super) size: u64,
    pub(super) slab: u32,
    /// The block's node among the small blocks, or `LARGE` for a large block.
    node: u32,
}

const LARGE: u32 = u32::MAX;

impl Place {
    #[inline]
    pub(super) fn small(spot: SmallPlace, size: u64) -> Self {
        Self { offset: spot.offset.into(), size, slab: spot.slab, node: spot.node }
    }

    pub(super) fn large(block: Extent) -> Self {
        Self { offset: block.start, size: block.len(), slab: block.slab, node: LARGE }
    }
}

/// A block that has just been allocated.
pub(super) struct Taken<S> {
    pub(super) place: Place,
    pub(super) slab: S,
}

pub(super) struct Slab<S> {
    pub(super) handle: S,
    /// Its bytes, or for a growable slab its addresses.
    pub(super) size: u64,
    pub(super) kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// A plain slab for small blocks.
    Small {
        first_node: u32,
    },
    /// A plain slab for large blocks.
    Large {
        /// The bytes of the new slabs that were made for requests which this slab could have met,
        /// in order to keep it whole. See [`Sizing::budget_to_keep_whole`].
        spent_to_keep_whole: u64,
        /// The live bytes in the rest of the pool, when this slab last took a block of over half
        /// its size.
        live_beside: u64,
    },
    Growable,
}

pub(super) struct State<S> {
    pub(super) sizing: Sizing,
    /// The slabs by id. The id of a slab that has gone back to the source is used again.
    pub(super) slabs: Vec<Option<Slab<S>>>,
    pub(super) small: SmallBlocks,
    pub(super) large: LargeBlocks,
    /// The pages of growable slabs that have no memory behind them.
    pub(super) uncommitted: ExtentSet,
    /// The part of `bytes_reserved` that is in slabs for small blocks.
    pub(super) small_bytes: u64,
    /// Whether idle slabs have ever been [traded](Sizing::trade).
    pub(super) has_traded: bool,
    /// The idle bytes of one kind of block that have gone back to the source to make way for the
    /// other kind. See [`Sizing::has_too_much_idle`].
    pub(super) returned_for_other_kind: u64,
    /// A search of the small blocks takes a step for each pending one. This is the value of
    /// `num_allocs` from which the last search has cost at most `SEARCH_STEPS` for each allocation.
    search_paid_at: u64,
    /// An allocation has failed since the last free, and may be waiting for the next.
    pub(super) awaited: bool,
    /// Here `bytes_pending` counts only what collectors hold. `snapshot` adds the pool's own
    /// pending blocks.
    pub(super) stats: MemoryStats,
}

impl<S: Copy> State<S> {
    pub(super) fn new(sizing: Sizing, alignment: u64) -> Self {
        Self {
            sizing,
            slabs: Vec::new(),
            small: SmallBlocks::new(alignment),
            large: LargeBlocks::default(),
            uncommitted: ExtentSet::default(),
            small_bytes: 0,
            has_traded: false,
            returned_for_other_kind: 0,
            search_paid_at: 0,
            awaited: false,
            stats: MemoryStats::default(),
        }
    }

    #[inline]
    pub(super) fn slab(&self, id: u32) -> &Slab<S> {
        self.slabs[id as usize].as_ref().expect("a slab outlives its blocks")
    }

    /// Every slab, as the extent of all its bytes and its kind.
    pub(super) fn all_slabs(&self) -> impl Iterator<Item = (Extent, Kind)> {
        let present = (0..).zip(&self.slabs).filter_map(|(id, slab)| Some((id, slab.as_ref()?)));
        present.map(|(id, slab)| (Extent::new((id, 0), slab.size), slab.kind))
    }

    /// How many more bytes the limit allows the pool to take.
    pub(super) fn room(&self) -> u64 {
        self.stats.bytes_limit - self.stats.bytes_reserved
    }

    /// Counts a block as in use. A block that is the target of a move needs only this, since it is
    /// no allocation of the user's.
    #[inline]
    pub(super) fn lend(&mut self, place: Place) -> Taken<S> {
        self.stats.bytes_in_use += place.size;
        Taken { place, slab: self.slab(place.slab).handle }
    }

    /// Counts a block as in use, and as an allocation of the user's.
    #[inline]
    pub(super) fn hand_out(&mut self, place: Place) -> Taken<S> {
        let taken = self.lend(place);
        let stats = &mut self.stats;
        stats.num_allocs += 1;
        stats.peak_bytes_in_use = stats.peak_bytes_in_use.max(stats.bytes_in_use);
        stats.largest_alloc_size = stats.largest_alloc_size.max(place.size);
        taken
    }

    /// The O(1) way to take a small block.
    #[inline(always)]
    pub(super) fn take_small(
        &mut self,
        size: u64,
        stream: Option<&Timeline>,
    ) -> Option<(Taken<S>, Option<Point>)> {
        let (spot, last_use) = self.small.take(size as u32, stream)?;
        Some((self.hand_out(Place::small(spot, size)), last_use))
    }

    /// Takes a small block if any run of free ones will do, given what the last `settle` returned.
    pub(super) fn search_small(
        &mut self,
        size: u64,
        order: &Ordered,
        pending: &Pending,
    ) -> Option<(Taken<S>, Frontier)> {
        let (spot, inherited) = self.small.take_thoroughly(size as u32, order)?;
        self.search_paid_at = self.stats.num_allocs + pending.blocks / SEARCH_STEPS;
        Some((self.hand_out(Place::small(spot, size)), inherited))
    }

    /// Whether the last search has yet to pay for itself. This returns true at most once after each
    /// search.
    pub(super) fn searched_too_recently(&mut self) -> bool {
        self.stats.num_allocs < std::mem::take(&mut self.search_paid_at)
    }

    /// Whether a free range lies in a slab that a request of `size` should rather stay out of.
    pub(super) fn is_kept_whole(&self, range: Extent, size: u64) -> bool {
        let slab = self.slab(range.slab);
        let Kind::Large { spent_to_keep_whole, live_beside } = slab.kind else { return false };
        // Otherwise the slab that is made in its place would be kept whole too, and so on without end.
        if slab.size / 2 <= self.sizing.roomy_slab(size, self.stats.bytes_reserved, 0) {
            return false;
        }
        // What was spent counts against the budget only as far as those blocks are still alive.
        let spent = spent_to_keep_whole.min(self.stats.bytes_in_use.saturating_sub(live_beside));
        let is_free = range.len() == slab.size;
        spent + size < self.sizing.budget_to_keep_whole(slab.size, is_free, size)
    }

    /// The best fit for `size` among the large blocks, leaving the slabs that are kept whole.
    ///
    /// A range that can be extended by committing pages is used last, since it can serve any size.
    pub(super) fn place_large(&self, size: u64, order: &Ordered) -> Option<Extent> {
        let mut extensible = None;
        for range in self.large.free.at_least(size) {
            if self.is_kept_whole(range, size) {
                continue;
            }
            let Some(block) = self.large.place_in(range, size, order) else { continue };
            if self.uncommitted.starting_at(range.after()).is_none() {
                return Some(block);
            }
            extensible = extensible.or(Some(block));
        }
        extensible
    }

    /// The best fit for `size` among the large blocks, for a request that has no other way.
    pub(super) fn place_anywhere(&self, size: u64, order: &Ordered) -> Option<Extent> {
        self.large.free.at_least(size).find_map(|range| self.large.place_in(range, size, order))
    }

    pub(super) fn take_large(&mut self, block: Extent) -> (Taken<S>, Frontier) {
        if let Some(Slab { size, kind: Kind::Large { live_beside, .. }, .. }) =
            &mut self.slabs[block.slab as usize]
            && block.len() > *size / 2
        {
            *live_beside = self.stats.bytes_in_use;
        }
        let inherited = self.large.claim(block);
        (self.hand_out(Place::large(block)), inherited)
    }

    /// Frees a block, and may take its `uses`.
    #[inline]
    pub(super) fn free(&mut self, place: Place, uses: &mut Frontier) {
        let Place { offset, size, slab, node } = place;
        match node {
            LARGE => self.large.free(Extent::new((slab, offset), size), uses),
            _ => {
                self.small.free(SmallPlace { node, slab, offset: offset as u32 }, size as u32, uses)
            }
        }
    }

    /// Notes which free blocks have completed, and returns what holds the others.
    pub(super) fn settle(&mut self) -> Pending {
        let mut pending = Pending::default();
        self.small.settle(&mut pending);
        self.large.settle(&mut pending);
        pending
    }

    /// The statistics, given what the last `settle` returned.
    pub(super) fn snapshot(&self, pending: &Pending) -> MemoryStats {
        let mut stats = self.stats;
        stats.bytes_pending += pending.bytes;
        stats.largest_free_block_bytes = self.small.largest_idle().max(self.large.largest_idle());
        stats
    }

    /// The uses of all free blocks.
    pub(super) fn all_uses(&self) -> Frontier {
        let mut uses = Frontier::new();
        self.small.all_uses(&mut uses);
        self.large.all_uses(&mut uses);
        uses
    }
}
