//! Spilling: which buffers go to the host, and their ways out and back.
//!
//! Note [Victims]: the best victim is the buffer whose next use is furthest off. A program repeats
//! itself, so that use is expected one *period* after the last, where the period is the longest
//! recent gap between the buffer's uses. The victim is the buffer that is furthest from its expected
//! use, in either direction. In a cyclic sweep that is the one just used, so most of the others stay.
//! A buffer that is overdue, or has been used only once, gets colder with age, as under LRU.

use std::cmp::Reverse;

use ebbtide_gc::Block;
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::sync::Ordering;
use ebbtide_runtime_core::{ErrorKind, Point, Result};

use super::candidates::Candidate;
use super::pending_move::PendingMove;
use crate::buffer::{Backing, Buffer, BufferGuard, HostCopy};
use crate::runtime::Handle;

/// What to do about a lack of memory.
pub(super) enum Choice<D: Driver> {
    Spill(Vec<Candidate<D>>),
    /// The best victim has this work to finish first.
    Await(Vec<Point>),
    /// All that could go are busy.
    AllBusy(Vec<Candidate<D>>),
}

impl<D: Driver> Handle<D> {
    /// Picks idle buffers of about `bytes` in all. If `patient`, it would sooner wait for a colder
    /// one whose work is getting on.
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

    /// Moves `victims` to the host, except those that are written meanwhile. The caller has the turn.
    pub(super) fn spill(&self, victims: &[Candidate<D>]) -> Result<()> {
        let mut pending_moves = Vec::new();
        for Candidate { buffer, .. } in victims {
            if !buffer.spill_without_copying() {
                buffer.free_host_copy();
                let new_block = match self.allocate_on_host(buffer) {
                    // Those on their way may be enough.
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

    /// It waits for no work, since the caller has the turn.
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
    /// Spills it, if the host still has its value, and says whether it did.
    fn spill_without_copying(&self) -> bool {
        let mut state = self.lock();
        let current = state.may_move().then_some(state.hazards.version);
        let copy = state.host_copy.take_if(|copy| Some(copy.version) == current);
        copy.map(|copy| self.leave_device(state, copy.block)).is_some()
    }

    fn leave_device(&self, mut state: BufferGuard<'_, D>, new_block: Block<D::Slab>) {
        let (old, uses) = state.replace_block(new_block, Backing::Spilled);
        self.move_stats().spilled.fetch_add(self.len, Ordering::SeqCst);
        drop(state);
        old.free(uses);
    }

    /// Copies a spilled buffer to `home`, a block of its own space that nothing uses. The caller has
    /// the turn, so nothing but a delete can come between.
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
