//! A request that the free lists cannot meet at once: searching, growing, or explaining why not.

use std::sync::Arc;

use ebbtide_runtime_core::{Bytes, Error, ErrorKind, Frontier, MemoryStats, Point, Result, error};

use super::state::State;
use super::{Block, Ordered, Pending, Pool, PoolOptions, SlabSource, StreamOrder};

const MIN_SLAB: u64 = 2 << 20;
/// Idle slabs up to this total are never released just because the pool grows.
const FREE_CACHE: u64 = 64 << 20;

/// Why an allocation failed, and which points are worth waiting for before trying again.
#[derive(Debug)]
pub struct Shortage {
    /// What to tell the user if nothing helps.
    pub error: Error,
    /// The request, rounded up.
    pub size: u64,
    /// The pool at that moment.
    pub stats: MemoryStats,
    /// For each timeline, the first point that frees a block. It is empty unless the request could
    /// fit beside the live blocks.
    pub freeing: Vec<Point>,
    /// Empty at first. Whoever can move live blocks adds the work that keeps them in place, and
    /// [`Pool::reclaim`] waits for that too.
    pub busy: Vec<Point>,
    /// The bytes that `freeing` is about.
    pub(crate) pending_bytes: u64,
    /// Completes when the next block is freed or handed to a collector. It is given when `freeing`
    /// may be.
    pub(crate) next_free: Option<Point>,
}

impl From<Error> for Box<Shortage> {
    fn from(error: Error) -> Self {
        let (size, stats, freeing, busy, pending_bytes, next_free) = Default::default();
        Self::new(Shortage { error, size, stats, freeing, busy, pending_bytes, next_free })
    }
}

impl<S: SlabSource> Pool<S> {
    #[cold]
    pub(crate) fn allocate_slowly(
        self: &Arc<Self>,
        bytes: u64,
        stream: Option<&dyn StreamOrder>,
    ) -> Result<(Block<S::Slab>, Frontier), Box<Shortage>> {
        let PoolOptions { name, limit, max_allocation, alignment } = &self.options;
        let size = self.round(bytes).filter(|size| size <= max_allocation).ok_or_else(|| {
            error!(
                LimitExceeded,
                "{bytes} bytes is more than the {max_allocation} that one allocation of {name} \
                 may have; split the array"
            )
        })?;
        let small = self.is_small(size);
        if small && let Some(block) = self.grow_instead_of_searching(size) {
            return Ok((block, Frontier::new()));
        }
        let order = Ordered::new(stream);
        let search = || {
            let mut state = self.state.lock();
            let pending = state.settle();
            match state.take(size, small, &order, &pending) {
                Some((taken, inherited)) => Ok((Block::new(self.clone(), taken), inherited)),
                None => Err((state, pending)),
            }
        };
        match search().map_err(|(_, pending)| pending) {
            Ok(allocation) => return Ok(allocation),
            Err(pending) => pending.earliest.iter().for_each(|point| point.timeline().refresh()),
        }

        let _growth = self.growth.lock();
        // The source's last refusal, and of how many bytes.
        let mut refused: Option<(Error, u64)> = None;
        loop {
            let (mut state, pending) = match search() {
                Ok(allocation) => return Ok(allocation),
                Err(nothing) => nothing,
            };
            let preferred = match small && refused.is_none() {
                true => self.next_shared_slab(&state, size),
                false => size,
            };
            let (room, idle) = (limit - state.stats.bytes_reserved, state.idle_bytes());
            let hoarding = idle > state.stats.peak_bytes_in_use.max(FREE_CACHE);
            if idle > 0 && (room < preferred || refused.is_some() || hoarding) {
                self.release_idle(state);
                refused = None;
                continue;
            }
            if room < size || refused.as_ref().is_some_and(|&(_, bytes)| bytes == size) {
                return Err(self.shortage(
                    size,
                    &mut state,
                    pending,
                    refused.map(|(error, _)| error),
                ));
            }
            drop(state);
            let slab_size = preferred.min(room) & !(alignment - 1);
            match self.source.allocate(slab_size) {
                Ok(slab) => {
                    let taken = self.state.lock().grow(slab, slab_size, size, small);
                    return Ok((Block::new(self.clone(), taken), Frontier::new()));
                }
                Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error.into()),
                Err(error) => refused = Some((error, slab_size)),
            }
        }
    }

    /// The unused part of the newest slab is at most a sixteenth of the pool. A slab for a few large
    /// blocks would mostly be left with a long tail that fits nothing, so it is made for one.
    fn next_shared_slab(&self, state: &State<S::Slab>, size: u64) -> u64 {
        let most = (state.stats.bytes_reserved / 16).max(MIN_SLAB).min(self.max_slab);
        if size >= MIN_SLAB / 2 && most / size < 8 { size } else { most - most % size }
    }

    /// A search takes time for each pending block. When searches come too close together for that,
    /// the pool is too tight, and another slab keeps allocation at O(1) on average.
    fn grow_instead_of_searching(self: &Arc<Self>, size: u64) -> Option<Block<S::Slab>> {
        if !self.state.lock().searched_too_recently() {
            return None;
        }
        let _growth = self.growth.lock();
        let state = self.state.lock();
        let slab_size = self.next_shared_slab(&state, size);
        // The last of the limit is for requests that have no other way.
        let has_room = state.stats.bytes_reserved + slab_size <= self.options.limit / 4 * 3;
        drop(state);
        let slab = has_room.then(|| self.source.allocate(slab_size))?.ok()?;
        let taken = self.state.lock().grow(slab, slab_size, size, true);
        Some(Block::new(self.clone(), taken))
    }

    fn shortage(
        &self,
        size: u64,
        state: &mut State<S::Slab>,
        pending: Pending,
        refusal: Option<Error>,
    ) -> Box<Shortage> {
        let stats = state.snapshot(&pending);
        let cached = stats.bytes_reserved - stats.bytes_in_use - stats.bytes_pending;
        let cause = match refusal {
            Some(refusal) => format!("the driver refused ({refusal})"),
            None => format!("the limit is {}", Bytes(stats.bytes_limit)),
        };
        let error = error!(
            OutOfMemory,
            "out of memory in {}: {} requested, but {cause}; {} is live, {} pending and {} cached, \
             with a largest free block of {}. Drop some arrays, or raise the memory limit",
            self.options.name,
            Bytes(size),
            Bytes(stats.bytes_in_use),
            Bytes(stats.bytes_pending),
            Bytes(cached),
            Bytes(stats.largest_free_block_bytes),
        );
        let mut shortage = Box::<Shortage>::from(error);
        (shortage.size, shortage.stats) = (size, stats);
        if size <= stats.bytes_limit - stats.bytes_in_use {
            state.awaited = true;
            shortage.next_free = Some(self.frees.point(self.frees.completed() + 1));
            (shortage.freeing, shortage.pending_bytes) = (pending.earliest, pending.bytes);
        }
        shortage
    }
}
