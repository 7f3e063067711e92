//! x

use std::sync::Arc;

use ebbtide_runtime_core::Frontier;
use ebbtide_runtime_core::driver::Driver;

use crate::buffer::{Backing, Buffer};
use crate::runtime::Space;
use crate::support::{Sharing, Usage};

/// A buffer that had a block of the space when it was surveyed.
pub(super) struct Candidate<D: Driver> {
    pub(super) buffer: Arc<Buffer<D>>,
    pub(super) slab: u32,
    /// Where in the slab its block starts.
    pub(super) offset: u64,
    /// The bytes of its block.
    pub(super) size: u64,
    pub(super) pinned: bool,
    /// Its unfinished uses, and whether a write may be among them.
    pub(super) uses: Frontier,
    pub(super) being_written: bool,
    pub(super) usage: Usage,
}

impl<D: Driver> Candidate<D> {
    /// Looks at a buffer that someone may want to move. If its exports have been released, this starts
    /// the synchronisation that a move must follow. See Note [Released exports].
    pub(super) fn of(buffer: Arc<Buffer<D>>) -> Option<Self> {
        let mut state = buffer.lock();
        let Backing::Pooled(block) = &state.backing else { return None };
        let slab = block.slab_id();
        let offset = block.offset();
        let size = block.size();
        if matches!(state.sharing, Sharing::Exported) && state.pins == 0 {
            state.sharing = Sharing::Ending(buffer.after_foreign_work());
        }
        let pinned = state.deleted || matches!(state.sharing, Sharing::Exported | Sharing::ForLife);
        let mut being_written = !state.hazards.writes.is_complete();
        let mut uses = state.hazards.unfinished();
        if let Sharing::Ending(end) = &state.sharing
            && !end.is_complete()
        {
            being_written = true;
            uses.raise(end.timeline(), end.tick());
        }
        let usage = state.usage;
        drop(state);
        Some(Self { buffer, slab, offset, size, pinned, uses, being_written, usage })
    }
}

impl<D: Driver> Space<D> {
    pub(super) fn candidates(&self) -> Vec<Candidate<D>> {
        self.movable.buffers().into_iter().filter_map(Candidate::of).collect()
    }
}
