//! Spilling: choosing the buffers that go to pinned host memory, and moving them there and back.
//! Note [Choosing victims] in `support/usage.rs` explains the choice.

use std::cmp::Reverse;

use ebbtide_gc::Block;
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::sync::Ordering;
use ebbtide_runtime_core::{ErrorKind, MemoryId, MemoryKind, Point, Result};

use super::candidates::Candidate;
use super::pending_move::PendingMove;
use crate::buffer::{Backing, Buffer, BufferGuard, HostCopy, region_of};
use crate::runtime::Handle;

/// The result of looking for buffers to spill.
pub(super) enum Choice<D: Driver> {
    /// Spill these idle buffers.
    Spill(Vec<Candidate<D>>),
    /// Wait for this work, which the best victim has to finish first.
    Await(Vec<Point>),
    /// None is idle. These are the busy ones, none of which is worth a brief wait.
    AllBusy(Vec<Candidate<D>>),
}

impl<D: Driver> Handle<D> {
    /// Picks the coldest idle buffers, until they have `bytes` in all or there are no more.
    ///
    /// If `may_wait`, it does not pass over a colder buffer that is busy on a stream which is not
    /// stalled. It stops there, and if it has picked nothing yet, asks the caller to wait for that
    /// buffer.
    pub(super) fn choose_victims(
        &self,
        mut candidates: Vec<Candidate<D>>,
        bytes: u64,
        may_wait: bool,
    ) -> Choice<D> {
        let now = self.usage_clock.load(Ordering::SeqCst);
        candidates.sort_by_key(|candidate| Reverse(candidate.usage.coldness(now)));
        let mut victims = Vec::new();
        let mut busy = Vec::new();
        let mut found = 0;
        for candidate in candidates {
            if candidate.uses.is_empty() {
                found += candidate.size;
                victims.push(candidate);
                if found >= bytes {
                    break;
                }
            } else if !may_wait || candidate.uses.iter().any(|point| self.stalls.is_stalled(point))
            {
                busy.push(candidate);
            } else if victims.is_empty() {
                candidate.buffer.lock().move_requested = true;
                return Choice::Await(candidate.uses.to_vec());
            } else {
                break;
            }
        }
        if victims.is_empty() { Choice::AllBusy(busy) } else { Choice::Spill(victims) }
    }

    /// Moves `victims` to the host, except any that are written, exported or deleted meanwhile. The
    /// caller must hold the move lock.
    pub(super) fn spill(&self, victims: &[Candidate<D>]) -> Result<()> {
        let mut pending_moves = Vec::new();
        for Candidate { buffer, .. } in victims {
            if !buffer.spill_without_copying() {
                buffer.free_host_copy();
                let new_block = match self.allocate_on_host(buffer) {
                    // The host is full, but the buffers that are already on their way may be
                    // enough.
                    Err(_) if !pending_moves.is_empty() => break,
                    new_block => new_block?,
                };
                pending_moves
                    .push((buffer, PendingMove::start(buffer, buffer.spill_space(), new_block)?));
            }
        }
        for (buffer, pending_move) in pending_moves {
            let Some((state, new_block)) = pending_move.finish()? else {
                buffer.lock().move_requested = true;
                continue;
            };
            buffer.leave_device(state, new_block);
            buffer.move_stats().moved_out.fetch_add(buffer.len, Ordering::SeqCst);
        }
        Ok(())
    }

    /// Allocates a block for `buffer` in its spill space. The caller holds the move lock, so this
    /// may trim but must not wait for pending frees.
    fn allocate_on_host(&self, buffer: &Buffer<D>) -> Result<Block<D::Slab>> {
        let host = self.known_space(buffer.spill_space());
        let allocated = host.pool.allocate(buffer.len, None).or_else(|error| match error.kind() {
            ErrorKind::OutOfMemory => {
                self.trim().and_then(|_| host.pool.allocate(buffer.len, None))
            }
            _ => Err(error),
        });
        allocated.map(|(block, _)| block).map_err(|error| error.within("spilling an array"))
    }
}

impl<D: Driver> Buffer<D> {
    /// A new buffer of the space `memory` that starts on the host, for an execution in segments to
    /// write there.
    pub(crate) fn spilled(runtime: &Handle<D>, memory: MemoryId, len: u64) -> Result<Self> {
        let host = MemoryId { kind: MemoryKind::PinnedHost, ..memory };
        let (block, inherited) = runtime.allocate(host, len, None)?;
        let region = region_of(&block, len);
        let buffer = Self::new(runtime, memory, region, Backing::Spilled(block), inherited);
        buffer.move_stats().spilled.fetch_add(len, Ordering::SeqCst);
        Ok(buffer)
    }

    /// Spills the buffer if its host copy is still current, and returns whether it did.
    fn spill_without_copying(&self) -> bool {
        let mut state = self.lock();
        let current = state.may_move().then_some(state.hazards.version);
        let copy = state.host_copy.take_if(|copy| Some(copy.version) == current);
        copy.map(|copy| self.leave_device(state, copy.block)).is_some()
    }

    /// Switches the buffer to `new_block` on the host, which holds its value, and frees its old
    /// block.
    fn leave_device(&self, mut state: BufferGuard<'_, D>, new_block: Block<D::Slab>) {
        let (old, uses) = state.replace_block(new_block, Backing::Spilled);
        self.move_stats().spilled.fetch_add(self.len, Ordering::SeqCst);
        drop(state);
        old.free(uses);
    }

    /// Restores a spilled buffer to `new_block`, a block of its own space that nothing uses, and
    /// keeps the old block as its host copy. The caller must hold the move lock. Commands and
    /// exports of a spilled buffer need that lock too, so only a delete, or an unfinished write
    /// by an execution in segments, can call the move off.
    pub(super) fn return_to(&self, new_block: Block<D::Slab>) -> Result<()> {
        if let Some((mut state, new_block)) =
            PendingMove::start(self, self.memory, new_block)?.finish()?
        {
            let (block, _) = state.replace_block(new_block, Backing::Pooled);
            state.host_copy = Some(Box::new(HostCopy { block, version: state.hazards.version }));
            self.move_stats().spilled.fetch_sub(self.len, Ordering::SeqCst);
            self.move_stats().moved_in.fetch_add(self.len, Ordering::SeqCst);
        }
        Ok(())
    }
}
