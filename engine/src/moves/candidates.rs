//! Snapshots of the buffers that could move, from which spilling and defragmenting choose.
//!
//! A snapshot may be out of date at once. That is safe, because each move checks its buffer again
//! under the buffer's lock.

use std::sync::Arc;

use ebbtide_runtime_core::Frontier;
use ebbtide_runtime_core::driver::Driver;

use crate::buffer::{Backing, Buffer};
use crate::runtime::Space;
use crate::support::{Sharing, Usage};

/// A buffer that had a block of its own space when it was looked at, and its state at that time.
pub(super) struct Candidate<D: Driver> {
    pub(super) buffer: Arc<Buffer<D>>,
    /// The number of the slab that its block is in.
    pub(super) slab: u32,
    /// Where in the slab its block starts.
    pub(super) offset: u64,
    /// The size of its block, which may be more than the buffer's length.
    pub(super) size: u64,
    /// Whether it cannot move, because other code has its address or it has been deleted.
    pub(super) pinned: bool,
    /// Its unfinished uses, including the work of a released export's consumer.
    pub(super) uses: Frontier,
    /// Whether a write may be among `uses`.
    pub(super) being_written: bool,
    pub(super) usage: Usage,
}

impl<D: Driver> Candidate<D> {
    /// Looks at a buffer, and returns `None` if it is spilled or has given up its block. If its
    /// exports have all been released, this starts the synchronisation that a move must follow. See
    /// Note [Released exports] in `support/sharing.rs`.
    pub(super) fn of(buffer: Arc<Buffer<D>>) -> Option<Self> {
        let mut state = buffer.lock();
        let Backing::Pooled(block) = &state.backing else { return None };
        let slab = block.slab_id();
        let offset = block.offset();
        let size = block.size();
        if matches!(state.sharing, Sharing::Unbounded(_)) && state.pins == 0 {
            state.sharing.bound(buffer.after_foreign_work());
        }
        let pinned =
            state.deleted || state.pins > 0 || matches!(state.sharing, Sharing::ForLife(_));
        let mut being_written = !state.hazards.writes.is_complete();
        let mut uses = state.hazards.unfinished();
        if let Sharing::Ending(ends) = &state.sharing
            && !ends.is_complete()
        {
            being_written = true;
            uses.join(ends);
        }
        let usage = state.usage;
        drop(state);
        Some(Self { buffer, slab, offset, size, pinned, uses, being_written, usage })
    }
}

impl<D: Driver> Space<D> {
    /// Looks at all the movable buffers of this space.
    ///
    /// The result keeps a buffer alive even if the user drops it. So keep the result only while
    /// holding the move lock, for which an allocation waits before it fails.
    pub(super) fn candidates(&self) -> Vec<Candidate<D>> {
        self.movable.buffers().into_iter().filter_map(Candidate::of).collect()
    }
}
