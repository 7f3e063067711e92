//! The caching pool: its interface, its locks and its fast path.

mod arena;
mod bins;
mod block;
mod evacuation;
mod fit;
mod growth;
mod map;
mod state;

use std::sync::Arc;
use std::{fmt, mem};

use ebbtide_runtime_core::sync::{Mutex, MutexGuard, Rank};
use ebbtide_runtime_core::{
    Frontier, MemoryStats, Point, Result, Tick, Timeline, Until, Workers, after, ensure, process,
};

pub use self::block::Block;
pub(crate) use self::block::{Aftermath, Lease};
pub use self::evacuation::Evacuation;
pub use self::growth::Shortage;
pub use self::map::{BlockMap, BlockState, SlabMap};
use self::state::State;

const MAX_SLAB: u64 = 32 << 20;

/// Where a pool gets its memory. It is never called under the lock that freeing a block takes, and
/// must not call the pool.
pub trait SlabSource: Send + Sync + 'static {
    /// Names a slab: a device pointer or a buffer handle, say.
    type Slab: Copy + Send + 'static;

    /// Allocates a slab. Fails with `OutOfMemory` where freeing others might help.
    fn allocate(&self, bytes: u64) -> Result<Self::Slab>;

    /// Frees a slab, all of whose uses have completed.
    fn free(&self, slab: Self::Slab, bytes: u64);
}

/// The stream that a block is wanted for. A [`Timeline`] is one that follows only its own work.
pub trait StreamOrder {
    /// The stream's timeline.
    fn timeline(&self) -> &Arc<Timeline>;

    /// The points of other timelines that the stream's next work will follow in any case.
    fn ordered_after(&self) -> Frontier {
        Frontier::new()
    }
}

impl StreamOrder for Arc<Timeline> {
    #[inline]
    fn timeline(&self) -> &Arc<Timeline> {
        self
    }
}

/// All that a request is ordered after.
struct Ordered(Frontier);

impl Ordered {
    fn new(stream: Option<&dyn StreamOrder>) -> Self {
        Self(stream.map_or_else(Frontier::new, |stream| {
            let mut after = stream.ordered_after();
            after.raise(stream.timeline(), Tick::MAX);
            after
        }))
    }

    fn follows(&self, point: &Point) -> bool {
        self.0.covers(point)
    }

    fn follows_all(&self, uses: &Frontier) -> bool {
        uses.iter().all(|point| self.follows(point))
    }
}

/// Free blocks that are still in flight.
#[derive(Default)]
struct Pending {
    bytes: u64,
    blocks: u64,
    /// For each timeline, the first point whose completion brings one closer to reuse.
    earliest: Vec<Point>,
}

impl Pending {
    fn add(&mut self, bytes: u64, uses: &[Point]) {
        self.bytes += bytes;
        self.blocks += 1;
        for point in uses {
            match self.earliest.iter_mut().find(|known| known.is_on(point.timeline())) {
                Some(known) if known.tick() > point.tick() => *known = point.clone(),
                Some(_) => {}
                None => self.earliest.push(point.clone()),
            }
        }
    }
}

/// The options of a [`Pool`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PoolOptions {
    /// What errors call the memory.
    pub name: String,
    /// The most bytes to hold in slabs. The default is no limit.
    pub limit: u64,
    /// The largest slab that the source can give.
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
    /// Advances, under the lock, at the first free after each shortage.
    frees: Arc<Timeline>,
    source: Arc<S>,
    options: PoolOptions,
    /// The size of the largest shared slab. Requests over half of it get their own.
    max_slab: u64,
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
        let max_slab = 1 << (limit / 16).min(max_allocation).clamp(alignment, MAX_SLAB).ilog2();
        let mut state = State::new();
        state.stats.bytes_limit = limit;
        let (state, growth) = (Mutex::new(Rank::Pool, state), Mutex::new(Rank::Growth, ()));
        let frees = Timeline::new(&Workers::new());
        Ok(Arc::new(Self { state, growth, frees, source: Arc::new(source), options, max_slab }))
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
        self.try_allocate(bytes, stream).map_err(|shortage| shortage.error)
    }

    /// Like [`allocate`](Self::allocate), with the facts of a failure.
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

    #[inline]
    pub(crate) fn allocate_quickly(
        self: &Arc<Self>,
        bytes: u64,
        stream: Option<&dyn StreamOrder>,
    ) -> Option<(Block<S::Slab>, Frontier)> {
        let size = self.round(bytes).filter(|&size| self.is_small(size))?;
        let timeline = stream.map(|stream| &**stream.timeline());
        let mut inherited = Frontier::new();
        let taken = self.state.lock().take_small(size as u32, timeline, &mut inherited)?;
        Some((Block::new(self.clone(), taken), inherited))
    }

    #[inline]
    fn round(&self, bytes: u64) -> Option<u64> {
        let mask = self.options.alignment - 1;
        Some(bytes.max(1).checked_add(mask)? & !mask)
    }

    #[inline]
    fn is_small(&self, size: u64) -> bool {
        size <= self.max_slab / 2
    }

    /// The caller holds the growth lock.
    fn release_idle(&self, mut state: MutexGuard<'_, State<S::Slab>>) -> u64 {
        let idle = state.remove_idle();
        drop(state);
        return_slabs(&*self.source, idle)
    }

    /// Asks external timelines about the blocks that they hold.
    fn refresh(&self) {
        let pending = self.state.lock().settle();
        pending.earliest.iter().for_each(|point| point.timeline().refresh());
    }

    /// Returns to the source every slab that is wholly free and no longer in flight, and says how
    /// many bytes that was.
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

fn return_slabs<S: SlabSource>(source: &S, slabs: Vec<(S::Slab, u64)>) -> u64 {
    let slabs = slabs.into_iter().take_while(|_| !process::is_exiting());
    slabs.inspect(|&(slab, bytes)| source.free(slab, bytes)).map(|(_, bytes)| bytes).sum()
}

impl<S: SlabSource> Drop for Pool<S> {
    fn drop(&mut self) {
        if !self.frees.workers().generation().is_current() {
            return;
        }
        let mut state = mem::replace(&mut *self.state.lock(), State::new());
        state.settle();
        return_slabs(&*self.source, state.remove_idle());
        let uses = state.all_uses();
        let Some(workers) = uses.first().map(|point| point.timeline().workers().clone()) else {
            return;
        };
        let source = self.source.clone();
        let finish = move || {
            state.settle();
            return_slabs(&*source, state.remove_idle());
        };
        after(&uses, Until::Complete, move || workers.spawn(finish));
    }
}

impl<S: SlabSource> fmt::Debug for Pool<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.options).finish()
    }
}
