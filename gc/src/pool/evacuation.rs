//! Emptying a slab or a part of one, so that it can go back to the source or hold a larger block.
//!
//! The pool only finds new places for the blocks. Its user copies their contents, and decides which
//! of them have moved.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, mem};

use ebbtide_runtime_core::{ErrorKind, Frontier, Result};

use super::extent::Extent;
use super::map::{BlockState, bytes_of};
use super::order::Ordered;
use super::state::{Kind, Place, State};
use super::supply::growable;
use super::{Block, Pool, SlabSource};

/// A slab that is being emptied. Until this is dropped, no request gets the slab's free blocks or
/// those that [`leave`](Self::leave) is given. Then all idle memory goes back to the source.
pub struct Evacuation<S: SlabSource> {
    pool: Arc<Pool<S>>,
    withheld: Withheld,
    /// The blocks whose contents have moved, with their uses.
    left: Vec<(Block<S::Slab>, Frontier)>,
}

/// The free blocks that an evacuation keeps from all requests.
#[derive(Default)]
struct Withheld {
    /// The nodes of small blocks.
    nodes: Vec<u32>,
    ranges: Vec<Extent>,
}

/// The bytes that are being emptied.
struct Window {
    withheld: Withheld,
    is_small: bool,
    /// How many bytes can go back to the source once the window is empty. In a growable slab only
    /// whole pages count.
    gain: u64,
}

impl<S: Copy> State<S> {
    /// Withholds the free blocks in and beside `range` of a slab from all requests.
    ///
    /// It does nothing unless all the other blocks there are allocated and come to `live` bytes,
    /// which shows that the caller knows of them all. A slab for small blocks is always taken
    /// whole.
    fn withhold(&mut self, slab: u32, range: Range<u64>, live: u64, page: u64) -> Option<Window> {
        let found = self.slabs.get(slab as usize)?.as_ref()?;
        let kind = found.kind;
        let whole = Extent::new((slab, 0), found.size);
        if let Kind::Small { first_node } = kind {
            let blocks = self.blocks_in(whole);
            if bytes_of(&blocks, BlockState::Live) != live
                || bytes_of(&blocks, BlockState::Pending) > 0
                || self.small.has_withheld_blocks(first_node)
            {
                return None;
            }
            let withheld = Withheld { nodes: self.small.withhold(first_node), ranges: Vec::new() };
            return Some(Window { withheld, is_small: true, gain: whole.len() });
        }

        // The window runs from the free range before the first block to that after the last.
        let asked = Extent { slab, start: range.start.min(range.end), end: range.end };
        let first = self.large.live_in(asked).next()?;
        let last = self.large.live_in(asked).last()?;
        let start = self.large.free.ending_at(first.first()).unwrap_or(first).start;
        let end = self.large.free.starting_at(last.after()).unwrap_or(last).end;
        let window = Extent { slab, start, end };
        let ranges: Vec<_> = self.large.free.within(window).collect();
        let free: u64 = ranges.iter().map(|it| it.len()).sum();
        let uncommitted: u64 = self.uncommitted.within(window).map(Extent::len).sum();
        if self.large.live_in(window).map(Extent::len).sum::<u64>() != live
            || self.large.in_flight_in(window).next().is_some()
            || live + free + uncommitted != window.len()
        {
            return None;
        }
        ranges.iter().for_each(|&range| _ = self.large.withdraw(range));
        let gain = match kind {
            Kind::Growable => window.whole_pages(page).map_or(0, Extent::len) - uncommitted,
            _ => window.len(),
        };
        Some(Window { withheld: Withheld { nodes: Vec::new(), ranges }, is_small: false, gain })
    }

    fn restore(&mut self, withheld: Withheld) {
        withheld.nodes.into_iter().for_each(|node| self.small.free_node(node, &[]));
        withheld.ranges.into_iter().for_each(|range| self.large.free.insert(range));
    }

    /// Takes a free block that nothing uses, from the slabs that are meant for its size.
    fn take_unused(&mut self, size: u64) -> Option<Place> {
        if self.sizing.is_small(size) {
            return self.small.take_clean(size as u32).map(|spot| Place::small(spot, size));
        }
        self.place_large(size, &Ordered::HOST).map(|block| self.claim_unused(block))
    }

    fn claim_unused(&mut self, block: Extent) -> Place {
        let uses = self.large.claim(block);
        debug_assert!(uses.is_empty());
        Place::large(block)
    }

    /// Takes adjacent blocks of these sizes from the start of bytes that nothing uses.
    fn divide(&mut self, mut unused: Extent, sizes: &[u64]) -> Vec<Place> {
        let take = |&size: &u64| {
            let block = Extent::new(unused.first(), size);
            unused.start = block.end;
            self.claim_unused(block)
        };
        sizes.iter().map(take).collect()
    }
}

impl<S: SlabSource> Pool<S> {
    /// Starts to empty the slab with this [id](Block::slab_id), whose allocated blocks have these
    /// `sizes`. For each it returns a new block that nothing uses: a free one of another slab, or
    /// else part of new memory with nothing to spare.
    ///
    /// It returns nothing if the slab has other blocks than those, if there is no room, or if the
    /// pool would not end up smaller.
    #[expect(clippy::type_complexity)]
    pub fn evacuate(
        self: &Arc<Self>,
        slab: u32,
        sizes: &[u64],
    ) -> Result<Option<(Evacuation<S>, Vec<Block<S::Slab>>)>> {
        self.evacuate_range(slab, 0..u64::MAX, sizes)
    }

    /// Like [`evacuate`](Self::evacuate), for the blocks that start in `range` of the slab. They may
    /// move to other parts of the same slab.
    #[doc(hidden)]
    #[expect(clippy::type_complexity)]
    pub fn evacuate_range(
        self: &Arc<Self>,
        slab: u32,
        range: Range<u64>,
        sizes: &[u64],
    ) -> Result<Option<(Evacuation<S>, Vec<Block<S::Slab>>)>> {
        let valid = |&size: &u64| self.round(size) == Some(size);
        let live = sizes.iter().try_fold(0u64, |sum, &size| sum.checked_add(size));
        let Some(live) = live.filter(|_| sizes.iter().all(valid)) else { return Ok(None) };
        let mut largest_first: Vec<_> = (0..sizes.len()).collect();
        largest_first.sort_by_key(|&index| Reverse(sizes[index]));

        let _growth = self.growth.lock();
        let mut state = self.state.lock();
        state.settle();
        let Some(window) = state.withhold(slab, range, live, self.page.unwrap_or(1)) else {
            return Ok(None);
        };
        let mut places = vec![None; sizes.len()];
        for index in largest_first {
            places[index] = state.take_unused(sizes[index]);
        }
        drop(state);
        let unplaced = sizes.iter().zip(&places).filter(|(_, place)| place.is_none());
        let unplaced: Vec<_> = unplaced.map(|(&size, _)| size).collect();
        let grown = self.grow_for(&unplaced, &window);

        let mut state = self.state.lock();
        let mut new_places = match grown {
            Ok(Some(places)) => places.into_iter(),
            refused => {
                // The places and the window are given back. No request has failed for want of them
                // meanwhile, since a request fails only under the growth lock.
                places
                    .into_iter()
                    .flatten()
                    .for_each(|place| state.free(place, &mut Frontier::new()));
                state.restore(window.withheld);
                let failure = refused.err().filter(|error| error.kind() != ErrorKind::OutOfMemory);
                return failure.map_or(Ok(None), Err);
            }
        };
        let places = places.into_iter().filter_map(|place| place.or_else(|| new_places.next()));
        let blocks = places.map(|place| Block::new(self.clone(), state.lend(place))).collect();
        Ok(Some((
            Evacuation { pool: self.clone(), withheld: window.withheld, left: Vec::new() },
            blocks,
        )))
    }

    /// Gets new memory for blocks of these sizes, if it is less than emptying `window` gains and the
    /// limit has room. The caller holds the growth lock.
    fn grow_for(&self, sizes: &[u64], window: &Window) -> Result<Option<Vec<Place>>> {
        let total: u64 = sizes.iter().sum();
        if total == 0 {
            return Ok((window.gain > 0).then(Vec::new));
        }
        let state = self.state.lock();
        let most = state.room().min(window.gain.saturating_sub(1));
        let page = self.page.filter(|_| !window.is_small);
        let extension = page.and_then(|page| state.extension(total, &Ordered::HOST, page));
        if let Some(extension) = extension {
            if extension.needed > most {
                return Ok(None);
            }
            let pages = Extent::new(extension.gap.first(), extension.needed);
            let slab = state.slab(pages.slab).handle;
            drop(state);
            growable(&*self.source).commit(slab, pages.start, pages.len())?;
            let mut state = self.state.lock();
            state.add_pages(pages);
            // Another thread may have taken the free bytes beside the new pages meanwhile.
            let unused = state.place_anywhere(total, &Ordered::HOST);
            return Ok(unused.map(|unused| state.divide(unused, sizes)));
        }
        drop(state);
        if total > most.min(self.options.max_allocation) {
            return Ok(None);
        }
        let slab = self.source.allocate(total)?;
        let mut state = self.state.lock();
        if !window.is_small {
            let whole = state.add_large_slab(slab, total);
            return Ok(Some(state.divide(whole, sizes)));
        }
        let mut node = state.add_small_slab(slab, total);
        let take = |&size: &u64| {
            let spot = state.small.take_from(node, size as u32);
            node = state.small.next(spot);
            Place::small(spot, size)
        };
        Ok(Some(sizes.iter().map(take).collect()))
    }
}

impl<S: SlabSource> Evacuation<S> {
    /// Frees a block whose contents have moved, once the evacuation is over.
    pub fn leave(&mut self, block: Block<S::Slab>, uses: Frontier) {
        self.left.push((block, uses));
    }
}

impl<S: SlabSource> Drop for Evacuation<S> {
    fn drop(&mut self) {
        let pool = &self.pool;
        let (ours, foreign): (Vec<_>, Vec<_>) =
            mem::take(&mut self.left).into_iter().partition(|(block, _)| block.is_from(pool));
        foreign.into_iter().for_each(|(block, uses)| block.free(uses));

        // All this happens under one hold of the lock, so that no request takes a block of the slab
        // between its last free and its return to the source.
        let growth = pool.growth.lock();
        let mut state = pool.state.lock();
        state.restore(mem::take(&mut self.withheld));
        ours.into_iter().for_each(|(block, uses)| block.free_into(&mut state, uses));
        state.settle();
        let wake = pool.note_free(&mut state);
        pool.release_idle(state);
        drop(growth);
        if wake {
            pool.frees.wake();
        }
    }
}

impl<S: SlabSource> fmt::Debug for Evacuation<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Evacuation({} blocks left behind)", self.left.len())
    }
}
