//! Moving one buffer to another block. See Note [A move is a read] in `moves/mod.rs`.

use ebbtide_gc::Block;
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::{Frontier, MemoryId, Result};

use crate::buffer::{Buffer, BufferGuard, region_of};
use crate::host_read::{DeviceCopy, HostRead};
use crate::support::points_of;

/// A move that has begun. Only the holder of the move lock may have one. Dropping it calls the move
/// off, and frees the new block.
pub(super) struct PendingMove<'a, D: Driver> {
    buffer: &'a Buffer<D>,
    /// The destination, until `finish` hands it over.
    new_block: Option<Block<D::Slab>>,
    /// The buffer's version when the move began.
    version: u64,
    /// The copy, or `None` if the buffer was not ready to move.
    copy: Option<DeviceCopy>,
}

impl<'a, D: Driver> PendingMove<'a, D> {
    /// Starts to copy `buffer` to `new_block`, which is a block of `memory` that nothing uses. If
    /// the buffer may not move or is being written, nothing is copied and `finish` returns `None`.
    pub(super) fn start(
        buffer: &'a Buffer<D>,
        memory: MemoryId,
        new_block: Block<D::Slab>,
    ) -> Result<Self> {
        let dst = Buffer::unordered(&buffer.runtime, memory, region_of(&new_block, buffer.len));
        let mut state = buffer.lock();
        let version = state.hazards.version;
        let ready = state.may_move() && state.hazards.writes.is_complete();
        let host_read = ready.then(|| HostRead::begin_locked(buffer, &mut state, 0, buffer.len));
        drop(state);
        let mut pending_move = Self { buffer, new_block: Some(new_block), version, copy: None };
        pending_move.copy =
            host_read.map(|host_read| host_read.copy_on_device(&dst)).transpose()?;
        Ok(pending_move)
    }

    /// Waits for the copy. If the new block holds the buffer's current value and the buffer may
    /// still move, returns the buffer's lock and the block. The caller must switch the buffer to
    /// the block before it releases that lock.
    #[expect(clippy::type_complexity)]
    pub(super) fn finish(mut self) -> Result<Option<(BufferGuard<'a, D>, Block<D::Slab>)>> {
        if let Some(copy) = &self.copy {
            copy.future.wait()?;
            copy.read_end.wait(None)?;
        }
        let state = self.buffer.lock();
        let unchanged = state.hazards.version == self.version;
        let succeeded = self.copy.is_some() && unchanged && state.may_move();
        Ok(self.new_block.take_if(|_| succeeded).map(|new_block| (state, new_block)))
    }
}

impl<D: Driver> Drop for PendingMove<'_, D> {
    fn drop(&mut self) {
        if let Some(new_block) = self.new_block.take() {
            let copy = self.copy.iter().flat_map(|copy| points_of(&copy.future));
            new_block.free(copy.collect::<Frontier>());
        }
    }
}
