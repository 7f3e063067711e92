//! One buffer on its way to another block. See Note [A move is a read] in the parent module.

use ebbtide_gc::Block;
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::{Frontier, Future, MemoryId, Point, Result};

use crate::buffer::{Buffer, Guard, region_of};
use crate::read::Reading;

/// Only the holder of the turn has one. Dropping it calls the move off.
pub(super) struct Transit<'a, D: Driver> {
    buffer: &'a Buffer<D>,
    home: Option<Block<D::Slab>>,
    version: u64,
    /// The copy and the end of the read, unless the buffer could not move.
    copy: Option<(Future, Point)>,
}

impl<'a, D: Driver> Transit<'a, D> {
    /// Starts to copy `buffer` to `home`, a block of `memory` that nothing uses.
    pub(super) fn start(
        buffer: &'a Buffer<D>,
        memory: MemoryId,
        home: Block<D::Slab>,
    ) -> Result<Self> {
        let dst = Buffer::unordered(&buffer.runtime, memory, region_of(&home, buffer.len));
        let mut state = buffer.lock();
        let version = state.hazards.version;
        let ready = state.may_move() && state.hazards.writes.is_complete();
        let reading = ready.then(|| Reading::begin_locked(buffer, &mut state, 0, buffer.len));
        drop(state);
        let mut transit = Self { buffer, home: Some(home), version, copy: None };
        transit.copy = reading.map(|reading| reading.copy_on_device(&dst)).transpose()?;
        Ok(transit)
    }

    /// Waits for the copy. If the new block still has the buffer's value, it returns the block, and
    /// the lock under which that is so.
    #[expect(clippy::type_complexity)]
    pub(super) fn arrive(mut self) -> Result<Option<(Guard<'a, D>, Block<D::Slab>)>> {
        if let Some((copy, read)) = &self.copy {
            copy.wait()?;
            read.wait(None)?;
        }
        let state = self.buffer.lock();
        let unchanged = state.hazards.version == self.version;
        let arrived = self.copy.is_some() && unchanged && state.may_move();
        Ok(self.home.take_if(|_| arrived).map(|home| (state, home)))
    }
}

impl<D: Driver> Drop for Transit<'_, D> {
    fn drop(&mut self) {
        if let Some(home) = self.home.take() {
            let copy = self.copy.iter().flat_map(|(copy, _)| crate::points_of(copy));
            home.free(copy.collect::<Frontier>());
        }
    }
}
