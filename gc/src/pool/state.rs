//! What a pool's lock guards: its slabs, its free blocks and its statistics.

use ebbtide_runtime_core::{Frontier, MemoryStats, Timeline};

use super::arena::Arena;
use super::fit::CLEAN;
use super::{Ordered, Pending};

/// How many pending blocks a search may visit for each allocation, on average.
const SEARCH_STEPS: u64 = 16;

/// Where an allocated block is recorded.
#[derive(Clone, Copy)]
pub(super) enum Place {
    /// A node of the arena.
    Shared(u32),
    /// A whole slab.
    Own(u32),
}

/// A block that has just been allocated.
pub(super) struct Taken<S> {
    pub(super) place: Place,
    pub(super) slab: S,
    pub(super) slab_id: u32,
    pub(super) offset: u32,
    pub(super) size: u64,
}

pub(super) struct Slab<S> {
    handle: S,
    pub(super) size: u64,
    /// Its first node, if it is shared.
    pub(super) first: Option<u32>,
}

pub(super) struct State<S> {
    pub(super) arena: Arena,
    pub(super) slabs: Vec<Option<Slab<S>>>,
    /// The slabs of large blocks that have been freed, with their uses.
    pub(super) large: Vec<(u32, Frontier)>,
    /// The number of allocations from which the last search has paid for itself.
    search_paid_at: u64,
    /// An allocation has failed since the last free, and may be waiting for the next.
    pub(super) awaited: bool,
    /// Its `bytes_pending` counts only what collectors hold.
    pub(super) stats: MemoryStats,
}

impl<S: Copy> State<S> {
    pub(super) fn new() -> Self {
        let (slabs, large, stats) = Default::default();
        Self { arena: Arena::new(), slabs, large, search_paid_at: 0, awaited: false, stats }
    }

    #[inline]
    fn slab(&self, index: u32) -> &Slab<S> {
        self.slabs[index as usize].as_ref().expect("a slab outlives its blocks")
    }

    /// Counts a block as in use. A move stops here, since it is no allocation of the user's.
    #[inline]
    pub(super) fn lend(&mut self, place: Place) -> Taken<S> {
        let (slab_id, offset, size) = match place {
            Place::Shared(id) => {
                let node = self.arena.fit.node(id);
                (node.slab, node.offset, node.size.into())
            }
            Place::Own(slab) => (slab, 0, self.slab(slab).size),
        };
        self.stats.bytes_in_use += size;
        Taken { place, slab: self.slab(slab_id).handle, slab_id, offset, size }
    }

    #[inline]
    fn hand_out(&mut self, place: Place) -> Taken<S> {
        let (taken, stats) = (self.lend(place), &mut self.stats);
        stats.num_allocs += 1;
        stats.peak_bytes_in_use = stats.peak_bytes_in_use.max(stats.bytes_in_use);
        stats.largest_alloc_size = stats.largest_alloc_size.max(taken.size);
        taken
    }

    /// The O(1) way to take a small block.
    #[inline]
    pub(super) fn take_small(
        &mut self,
        size: u32,
        stream: Option<&Timeline>,
        inherited: &mut Frontier,
    ) -> Option<Taken<S>> {
        let id = self.arena.take(size, stream, inherited)?;
        Some(self.hand_out(Place::Shared(id)))
    }

    /// Takes a block if the cache has any that will do.
    pub(super) fn take(
        &mut self,
        size: u64,
        small: bool,
        order: &Ordered,
        pending: &Pending,
    ) -> Option<(Taken<S>, Frontier)> {
        if small {
            let (id, inherited) = self.arena.take_thoroughly(size as u32, order)?;
            self.search_paid_at = self.stats.num_allocs + pending.blocks / SEARCH_STEPS;
            return Some((self.hand_out(Place::Shared(id)), inherited));
        }
        let fits = self.large.iter().enumerate().filter_map(|(index, (slab, uses))| {
            let spare = self.slab(*slab).size.checked_sub(size)?;
            (spare.saturating_mul(20) < size && order.follows_all(uses)).then_some((spare, index))
        });
        let (slab, inherited) = self.large.swap_remove(fits.min()?.1);
        Some((self.hand_out(Place::Own(slab)), inherited))
    }

    /// Says yes at most once after each search.
    pub(super) fn searched_too_recently(&mut self) -> bool {
        self.stats.num_allocs < std::mem::take(&mut self.search_paid_at)
    }

    /// Adds a new slab, and takes a block of `size` from it.
    pub(super) fn grow(&mut self, handle: S, slab_size: u64, size: u64, small: bool) -> Taken<S> {
        if !small {
            let index = self.add_slab(handle, slab_size, |_, _| None);
            return self.hand_out(Place::Own(index));
        }
        let first = self.add_shared(handle, slab_size);
        if let Some(rest) = self.arena.fit.split(first, size as u32) {
            self.arena.free(rest, &[]);
        }
        self.hand_out(Place::Shared(first))
    }

    /// Adds a shared slab as one allocated block, and returns its node.
    pub(super) fn add_shared(&mut self, handle: S, size: u64) -> u32 {
        let first = |arena: &mut Arena, index| Some(arena.fit.add_slab(index, size as u32));
        let index = self.add_slab(handle, size, first);
        self.slab(index).first.expect("it is shared")
    }

    fn add_slab(
        &mut self,
        handle: S,
        size: u64,
        first: impl FnOnce(&mut Arena, u32) -> Option<u32>,
    ) -> u32 {
        let index = self.slabs.iter().position(Option::is_none).unwrap_or_else(|| {
            self.slabs.push(None);
            self.slabs.len() - 1
        });
        self.slabs[index] =
            Some(Slab { handle, size, first: first(&mut self.arena, index as u32) });
        let stats = &mut self.stats;
        stats.bytes_reserved += size;
        stats.peak_bytes_reserved = stats.peak_bytes_reserved.max(stats.bytes_reserved);
        index as u32
    }

    #[inline]
    pub(super) fn free(&mut self, place: Place, uses: &Frontier) {
        match place {
            Place::Shared(id) => self.arena.free(id, uses),
            Place::Own(slab) => self.large.push((slab, uses.clone())),
        }
    }

    /// Notes which free blocks have completed, and returns what holds the others.
    pub(super) fn settle(&mut self) -> Pending {
        let mut pending = Pending::default();
        self.arena.settle(&mut pending);
        self.large.iter_mut().for_each(|(_, uses)| uses.prune());
        for (slab, uses) in self.large.iter().filter(|(_, uses)| !uses.is_empty()) {
            pending.add(self.slab(*slab).size, uses);
        }
        pending
    }

    /// The slabs that were wholly free and complete at the last `settle`.
    fn idle(&self) -> impl Iterator<Item = u32> {
        let is_idle =
            |slab: &Slab<S>| slab.first.is_some_and(|first| self.arena.fit.is_idle(first));
        let shared =
            (0..).zip(&self.slabs).filter(move |(_, slab)| slab.as_ref().is_some_and(is_idle));
        let large = self.large.iter().filter(|(_, uses)| uses.is_empty());
        shared.map(|(index, _)| index).chain(large.map(|&(slab, _)| slab))
    }

    pub(super) fn idle_bytes(&self) -> u64 {
        self.idle().map(|slab| self.slab(slab).size).sum()
    }

    /// Forgets the idle slabs, and returns them with their sizes.
    pub(super) fn remove_idle(&mut self) -> Vec<(S, u64)> {
        let idle: Vec<_> = self.idle().collect();
        self.large.retain(|(_, uses)| !uses.is_empty());
        let remove = |index: u32| {
            let slab = self.slabs[index as usize].take()?;
            if let Some(first) = slab.first {
                self.arena.fit.remove_slab(first);
            }
            self.stats.bytes_reserved -= slab.size;
            Some((slab.handle, slab.size))
        };
        idle.into_iter().filter_map(remove).collect()
    }

    /// The statistics, given what the last `settle` returned.
    pub(super) fn snapshot(&self, pending: &Pending) -> MemoryStats {
        let mut stats = self.stats;
        stats.bytes_pending += pending.bytes;
        let shared = u64::from(self.arena.fit.largest(CLEAN));
        let idle = self.idle().map(|slab| self.slab(slab).size);
        stats.largest_free_block_bytes = idle.fold(shared, u64::max);
        stats
    }

    /// The uses of all free blocks.
    pub(super) fn all_uses(&self) -> Frontier {
        let mut uses = Frontier::new();
        self.arena.all_uses(&mut uses);
        self.large.iter().for_each(|(_, large)| uses.join(large));
        uses
    }
}
