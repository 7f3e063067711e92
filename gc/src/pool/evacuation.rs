//! Emptying a shared slab, so that it can go back to the source.
//!
//! The pool only finds the room. Its user copies the contents, and decides what has moved.

use std::cmp::Reverse;
use std::sync::Arc;
use std::{fmt, mem};

use ebbtide_runtime_core::{ErrorKind, Frontier, Result};

use super::fit::{CLEAN, USED};
use super::state::{Place, State};
use super::{Block, Pool, SlabSource};

/// A slab that is being emptied. Until this is dropped, no request gets the slab's free blocks or
/// those that [`leave`](Self::leave) is given. Then the slab goes back to the source if it is idle.
pub struct Evacuation<S: SlabSource> {
    pool: Arc<Pool<S>>,
    /// The free blocks that are kept off the lists.
    plugs: Vec<u32>,
    left: Vec<(Block<S::Slab>, Frontier)>,
}

impl<S: Copy> State<S> {
    /// Takes the free blocks of a shared slab off the lists, if all its others are allocated and
    /// come to `live` bytes. Also returns the slab's size.
    fn plug(&mut self, slab: u32, live: u64) -> Option<(Vec<u32>, u64)> {
        let slab = self.slabs.get(slab as usize)?.as_ref()?;
        let fit = &mut self.arena.fit;
        let (free, others): (Vec<_>, Vec<_>) =
            fit.blocks(slab.first?).partition(|&id| fit.list_of(id) == CLEAN);
        let allocated = |&id: &u32| (fit.list_of(id) == USED).then(|| u64::from(fit.node(id).size));
        if others.iter().map(allocated).sum::<Option<u64>>()? != live {
            return None;
        }
        free.iter().for_each(|&id| fit.plug(id));
        Some((free, slab.size))
    }
}

impl<S: SlabSource> Pool<S> {
    /// Starts to empty the shared slab with this [id](Block::slab_id), whose allocated blocks have
    /// these `sizes`. For each it returns a new block that nothing uses: a free one of another slab,
    /// or else part of one new slab with no byte to spare.
    ///
    /// It returns nothing if the slab has other blocks than those, if there is no room, or if the
    /// pool would not end up smaller.
    #[expect(clippy::type_complexity)]
    pub fn evacuate(
        self: &Arc<Self>,
        slab: u32,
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
        let Some((plugs, slab_size)) = state.plug(slab, live) else { return Ok(None) };
        let mut homes = vec![None; sizes.len()];
        for index in largest_first {
            homes[index] = state.arena.take_clean(sizes[index] as u32);
        }
        let homeless = sizes.iter().zip(&homes).filter(|(_, home)| home.is_none());
        let rest: u64 = homeless.map(|(size, _)| size).sum();
        let room = self.options.limit - state.stats.bytes_reserved;
        drop(state);
        let possible = rest < slab_size && rest <= room;
        let grown = (possible && rest > 0).then(|| self.source.allocate(rest)).transpose();

        let mut state = self.state.lock();
        let new_slab = match grown {
            Ok(new_slab) if possible => new_slab,
            refused => {
                // The growth lock has kept anyone from taking the lack of these for a shortage.
                let taken = homes.into_iter().flatten().chain(plugs);
                taken.for_each(|id| state.arena.free(id, &[]));
                let failure = refused.err().filter(|error| error.kind() != ErrorKind::OutOfMemory);
                return failure.map_or(Ok(None), Err);
            }
        };
        let mut spare = new_slab.map(|handle| state.add_shared(handle, rest));
        let blocks = sizes.iter().zip(homes).map(|(&size, home)| {
            let id = home.unwrap_or_else(|| {
                let id = spare.expect("the new slab has room for all the rest");
                spare = state.arena.fit.split(id, size as u32);
                id
            });
            Block::new(self.clone(), state.lend(Place::Shared(id)))
        });
        Ok(Some((Evacuation { pool: self.clone(), plugs, left: Vec::new() }, blocks.collect())))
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

        // One step, so that no request lands in the slab between its last free and its return.
        let growth = pool.growth.lock();
        let mut state = pool.state.lock();
        self.plugs.iter().for_each(|&id| state.arena.free(id, &[]));
        ours.into_iter().for_each(|(block, uses)| block.free_into(&mut state, &uses));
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
