//! An allocated block.

use std::sync::Arc;
use std::{fmt, mem};

use ebbtide_runtime_core::{Frontier, Workers};

use super::state::{Place, State, Taken};
use super::{Pool, SlabSource};

/// A range of a slab. It keeps its pool alive.
///
/// Give it back with [`free`](Self::free) or through a collector. Only its user knows what still
/// uses it, so a block that is merely dropped is leaked.
#[must_use = "a dropped block is leaked"]
pub struct Block<S> {
    slab: S,
    untyped: UntypedBlock,
}

/// A [`Block`] without the type of its slab, so that one collector can hold the blocks of any pool.
pub(crate) struct UntypedBlock {
    pool: Arc<dyn UntypedPool>,
    place: Place,
    /// The block is in a collector, so the statistics count it as pending and not as in use.
    dropped: bool,
}

/// A [`Pool`] without the type of its source.
///
/// `mark_dropped` and `take_back` return whether an allocation waits for a free. If so, the caller
/// must call `wake` once it holds no lock.
pub(crate) trait UntypedPool: Send + Sync {
    fn mark_dropped(&self, untyped: &UntypedBlock) -> bool;
    fn take_back(&self, untyped: &UntypedBlock, uses: &mut Frontier) -> bool;
    fn wake(&self);
    /// Whether this process has inherited the pool through a `fork`.
    fn is_inherited(&self) -> bool;
    /// Drops a reference. If it was the last, a worker drops the pool, since that calls the user's
    /// source.
    fn drop_off_thread(self: Arc<Self>, workers: &Workers);
}

impl<S: SlabSource> Pool<S> {
    /// Tells a waiting allocation, if there is one, that memory has been freed. If this returns
    /// true, the caller must wake `frees` after unlocking.
    #[inline]
    pub(super) fn note_free(&self, state: &mut State<S::Slab>) -> bool {
        mem::take(&mut state.awaited) && self.frees.advance(self.frees.completed() + 1)
    }
}

impl<S: SlabSource> UntypedPool for Pool<S> {
    fn mark_dropped(&self, untyped: &UntypedBlock) -> bool {
        let mut state = self.state.lock();
        state.stats.bytes_in_use -= untyped.place.size;
        state.stats.bytes_pending += untyped.place.size;
        self.note_free(&mut state)
    }

    fn take_back(&self, untyped: &UntypedBlock, uses: &mut Frontier) -> bool {
        let mut state = self.state.lock();
        match untyped.dropped {
            true => state.stats.bytes_pending -= untyped.place.size,
            false => state.stats.bytes_in_use -= untyped.place.size,
        }
        state.free(untyped.place, uses);
        self.note_free(&mut state)
    }

    fn wake(&self) {
        self.frees.wake();
    }

    fn is_inherited(&self) -> bool {
        !self.frees.workers().generation().is_current()
    }

    fn drop_off_thread(self: Arc<Self>, workers: &Workers) {
        if let Some(pool) = Arc::into_inner(self) {
            workers.spawn(move || drop(pool));
        }
    }
}

/// The part of a change to a pool that must wait until the caller holds no lock.
#[must_use]
pub(crate) struct AfterUnlock {
    pool: Arc<dyn UntypedPool>,
    wake: bool,
}

impl AfterUnlock {
    /// Wakes a waiting allocation, and lets go of the pool. This runs no user code, so a thread
    /// that observes completion may call it.
    pub(crate) fn finish(self, workers: &Workers) {
        if self.wake {
            self.pool.wake();
        }
        self.pool.drop_off_thread(workers);
    }
}

impl<S> Block<S> {
    #[inline]
    pub(super) fn new(pool: Arc<dyn UntypedPool>, taken: Taken<S>) -> Self {
        let Taken { place, slab } = taken;
        Self { slab, untyped: UntypedBlock { pool, place, dropped: false } }
    }

    /// The slab that it lies in.
    #[inline]
    pub fn slab(&self) -> &S {
        &self.slab
    }

    /// The [id](crate::SlabMap::id) of that slab.
    #[inline]
    pub fn slab_id(&self) -> u32 {
        self.untyped.place.slab
    }

    /// Where in the slab it starts: a multiple of the pool's alignment.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.untyped.place.offset
    }

    /// Its size, which is at least what was asked for.
    #[inline]
    pub fn size(&self) -> u64 {
        self.untyped.place.size
    }

    /// Returns it to the pool. Until `uses` complete, only streams ordered after them will get it.
    #[inline]
    pub fn free(self, uses: Frontier) {
        self.untyped.free(uses);
    }

    #[inline]
    pub(crate) fn into_untyped(self) -> UntypedBlock {
        self.untyped
    }

    pub(super) fn is_from<P>(&self, pool: &Arc<P>) -> bool {
        std::ptr::addr_eq(Arc::as_ptr(&self.untyped.pool), Arc::as_ptr(pool))
    }

    /// Frees the block into `state`, which is its own pool's, locked. The caller must have another
    /// reference to that pool, so that this does not drop it.
    pub(super) fn free_into(self, state: &mut State<S>, mut uses: Frontier)
    where
        S: Copy,
    {
        state.stats.bytes_in_use -= self.untyped.place.size;
        state.free(self.untyped.place, &mut uses);
    }
}

impl UntypedBlock {
    pub(crate) fn is_inherited(&self) -> bool {
        self.pool.is_inherited()
    }

    #[inline]
    pub(crate) fn free(self, uses: Frontier) {
        let AfterUnlock { pool, wake } = self.free_under_lock(uses);
        if wake {
            pool.wake();
        }
    }

    #[inline]
    pub(crate) fn free_under_lock(self, mut uses: Frontier) -> AfterUnlock {
        if !uses.is_empty() {
            uses.prune();
        }
        AfterUnlock { wake: self.pool.take_back(&self, &mut uses), pool: self.pool }
    }

    /// Counts the block as pending, and no longer as in use.
    ///
    /// This may wake an allocation, which then looks for the block in the collector. So the caller
    /// must hold the collector's lock, and store the block before unlocking.
    pub(crate) fn mark_dropped(&mut self) -> Option<AfterUnlock> {
        let wake = !self.dropped && self.pool.mark_dropped(self);
        self.dropped = true;
        wake.then(|| AfterUnlock { pool: self.pool.clone(), wake })
    }
}

impl<S: fmt::Debug> fmt::Debug for Block<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} bytes at {} of {:?})", self.size(), self.offset(), self.slab)
    }
}
