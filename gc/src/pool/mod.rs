//! The caching pool: its interface, its locks and its fast path.
//!
//! A pool takes memory from its source in *slabs*, and hands out *blocks* of them. A *plain* slab
//! is one allocation. A *growable* one is a range of addresses whose pages are committed as needed.
//!
//! A free block is *pending* while unfinished work may still use it, and *idle* after that. The
//! pool is not told when work completes. It finds out when it *settles*, which it does only when it
//! needs to know.
//!
//! Small blocks (`small`) have plain slabs of their own, where a request takes O(1). Large blocks
//! (`large`) share growable slabs if the source has them, and plain ones otherwise, by exact best
//! fit. A request that neither can meet goes to `growth`, which gets memory in the amounts that
//! `sizing` chooses. If that fails, `shortage` explains why.

mod block;
mod evacuation;
mod extent;
mod growth;
mod large;
mod map;
mod order;
mod shortage;
mod sizing;
mod small;
mod source;
mod state;
mod supply;

use std::sync::Arc;
use std::{fmt, mem};

use ebbtide_runtime_core::sync::{Mutex, MutexGuard, Rank};
use ebbtide_runtime_core::{
    Frontier, MemoryStats, Result, Timeline, Until, Workers, after, ensure,
};

pub use self::block::Block;
pub(crate) use self::block::{AfterUnlock, UntypedBlock};
pub use self::evacuation::Evacuation;
pub use self::map::{BlockMap, BlockState, Section, SlabMap};
pub use self::order::StreamOrder;
pub use self::shortage::Shortage;
use self::sizing::Sizing;
pub use self::source::{GrowableSlabs, SlabSource};
use self::state::State;
use self::supply::give_back;

/// The options of a [`Pool`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PoolOptions {
    /// What errors call the memory.
    pub name: String,
    /// The most bytes to hold in plain slabs and committed pages. The default is no limit.
    pub limit: u64,
    /// The largest plain slab that the source can give, and so the largest block.
    pub max_allocation: u64,
    /// A power of two up to 65,536 that offsets and sizes are multiples of. The default is 256.
    pub alignment: u64,
}

impl Default for PoolOptions {
    fn default() -> Self {
        let name = "the pool".to_owned();
        Self { name, limit: u64::MAX, max_allocation: i64::MAX as u64, alignment: 256 }
    }
}

/// A cache of slabs that hands out blocks in stream order. See the [crate] documentation.
///
/// When it and its blocks are gone, each slab goes back to the source once its uses complete.
pub struct Pool<S: SlabSource> {
    state: Mutex<State<S::Slab>>,
    /// Held while the source is called, so that the limit holds and a slab on its way in or out
    /// is never mistaken for a shortage.
    growth: Mutex<()>,
    /// The timeline on which an allocation waits for the next free. It advances, under the lock of
    /// `state`, at the first free after each shortage.
    frees: Arc<Timeline>,
    source: Arc<S>,
    options: PoolOptions,
    sizing: Sizing,
    /// The size of a page, if large blocks go to growable slabs.
    page: Option<u64>,
}

impl<S: SlabSource> Pool<S> {
    /// An empty pool.
    pub fn new(source: S, options: PoolOptions) -> Result<Arc<Self>> {
        let PoolOptions { alignment, limit, max_allocation, .. } = options;
        ensure!(
            alignment.is_power_of_two() && alignment <= 1 << 16,
            InvalidSetting,
            "a pool's alignment must be a power of two up to 65536, not {alignment}"
        );
        let page = source.growable_slabs().map(|slabs| slabs.page_size());
        ensure!(
            page.is_none_or(u64::is_power_of_two),
            InvalidSetting,
            "a source's page size must be a power of two, not {}",
            page.unwrap_or_default()
        );
        let sizing = Sizing::new(limit, max_allocation, alignment);
        let mut state = State::new(sizing, alignment);
        state.stats.bytes_limit = limit;
        Ok(Arc::new(Self {
            state: Mutex::new(Rank::Pool, state),
            growth: Mutex::new(Rank::Growth, ()),
            frees: Timeline::new(&Workers::new()),
            source: Arc::new(source),
            options,
            sizing,
            page: page.and_then(|page| sizing.page(page.max(alignment))),
        }))
    }

    /// Allocates at least `bytes` without waiting for any device.
    ///
    /// For a `stream`, the block may still be in use by work that the stream is ordered after. That
    /// work is returned: any other stream must wait for it, and it counts among the block's uses.
    /// With no stream nothing uses the block, so the host may touch it at once.
    #[inline]
    pub fn allocate(
        self: &Arc<Self>,
        bytes: u64,
        stream: Option<&dyn StreamOrder>,
    ) -> Result<(Block<S::Slab>, Frontier)> {
        self.try_allocate(bytes, stream).map_err(|shortage| shortage.into_error())
    }

    /// Like [`allocate`](Self::allocate), but a failure also says what is worth waiting for.
    #[inline]
    #[doc(hidden)]
    pub fn try_allocate(
        self: &Arc<Self>,
        bytes: u64,
        stream: Option<&dyn StreamOrder>,
    ) -> Result<(Block<S::Slab>, Frontier), Box<Shortage>> {
        match self.allocate_quickly(bytes, stream) {
            Some(allocation) => Ok(allocation),
            None => self.allocate_slowly(bytes, stream),
        }
    }

    /// The O(1) path, for a small request that a free block can meet.
    #[inline(always)]
    pub(crate) fn allocate_quickly(
        self: &Arc<Self>,
        bytes: u64,
        stream: Option<&dyn StreamOrder>,
    ) -> Option<(Block<S::Slab>, Frontier)> {
        let size = self.round(bytes).filter(|&size| self.sizing.is_small(size))?;
        let timeline = stream.map(|stream| &**stream.timeline());
        let (taken, last_use) = self.state.lock().take_small(size, timeline)?;
        Some((Block::new(self.clone(), taken), last_use.map_or_else(Frontier::new, Frontier::from)))
    }

    /// Rounds a request up to the alignment. It returns `None` if that overflows.
    #[inline]
    fn round(&self, bytes: u64) -> Option<u64> {
        let mask = self.options.alignment - 1;
        Some(bytes.max(1).checked_add(mask)? & !mask)
    }

    /// Gives the source all the memory that was idle at the last `settle`, and returns its bytes.
    /// The caller must hold the growth lock.
    fn release_idle(&self, mut state: MutexGuard<'_, State<S::Slab>>) -> u64 {
        let surplus = state.let_go_of_all(self.page);
        state.small.free_records();
        drop(state);
        give_back(&*self.source, surplus)
    }

    /// Polls the external timelines that pending blocks wait for. That calls user code, so it
    /// happens under no lock.
    fn refresh(&self) {
        let pending = self.state.lock().settle();
        pending.earliest.iter().for_each(|point| point.timeline().refresh());
    }

    /// Returns to the source every plain slab and every page that is wholly free and no longer in
    /// flight, and says how many bytes that was.
    pub fn trim(&self) -> u64 {
        self.refresh();
        let _growth = self.growth.lock();
        let mut state = self.state.lock();
        state.settle();
        self.release_idle(state)
    }

    /// The work that still uses free blocks.
    pub fn pending(&self) -> Frontier {
        let mut uses = self.state.lock().all_uses();
        uses.prune();
        uses
    }

    /// A snapshot of the statistics.
    pub fn stats(&self) -> MemoryStats {
        self.refresh();
        let mut state = self.state.lock();
        let pending = state.settle();
        state.snapshot(&pending)
    }
}

impl<S: SlabSource> Drop for Pool<S> {
    fn drop(&mut self) {
        if !self.frees.workers().generation().is_current() {
            return;
        }
        // What is idle goes back now. The rest goes back, on a worker, when all its uses have
        // completed.
        let empty = State::new(self.sizing, self.options.alignment);
        let mut state = mem::replace(&mut *self.state.lock(), empty);
        let page = self.page;
        state.settle();
        give_back(&*self.source, state.let_go_of_all(page));
        let uses = state.all_uses();
        let Some(workers) = uses.first().map(|point| point.timeline().workers().clone()) else {
            return;
        };
        let source = self.source.clone();
        let finish = move || {
            state.settle();
            give_back(&*source, state.let_go_of_all(page));
        };
        after(&uses, Until::Complete, move || workers.spawn(finish));
    }
}

impl<S: SlabSource> fmt::Debug for Pool<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.options).finish()
    }
}
