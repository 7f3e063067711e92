//! Allocating blocks, for new buffers and for spilled ones that a command needs again.
//!
//! Nearly every allocation is met by the pool at once. The rest go through three nested loops:
//!
//! 1. `Runtime::reclaim` waits for as long as it takes, trims, and calls the user's hook.
//! 2. `retry_with_move_lock` takes the move lock for each attempt, and waits briefly between
//!    attempts.
//! 3. `allocate_by_moving` alternates between asking the pool and making room.

use std::time::Duration;

use ebbtide_gc::{Block, Shortage, StreamOrder};
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::{ErrorKind, Frontier, MemoryId, Result, check_interrupt, sync};

use super::decide::Situation;
use super::make_room::{Budget, Obstacle};
use crate::buffer::{Backing, Buffer, region_of};
use crate::runtime::{Handle, Space};
use crate::support::MoveGuard;

/// How often one attempt may move buffers and ask the pool again. There has to be a limit, since
/// other threads may keep taking the memory that it frees.
const MAX_MOVE_ROUNDS: usize = 1000;
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// A block, and the work that still uses it on behalf of its previous owner.
type Allocation<D> = (Block<<D as Driver>::Slab>, Frontier);

impl<D: Driver> Buffer<D> {
    /// Allocates a buffer of `len` bytes. For a `stream`, the block may still be in use by work
    /// that the stream is already ordered after. With no stream, nothing uses the block, and the
    /// host may touch it at once.
    #[inline(always)]
    pub(crate) fn allocate(
        runtime: &Handle<D>,
        memory: MemoryId,
        len: u64,
        stream: Option<&dyn StreamOrder>,
        backing: fn(Block<D::Slab>) -> Backing<D>,
    ) -> Result<Self> {
        let (block, inherited) = runtime.allocate(memory, len, stream)?;
        Ok(Self::new(runtime, memory, region_of(&block, len), backing(block), inherited))
    }
}

impl<D: Driver> Handle<D> {
    /// Allocates a block, moving buffers or waiting if the pool cannot give one at once.
    #[inline]
    pub(crate) fn allocate(
        &self,
        memory: MemoryId,
        bytes: u64,
        stream: Option<&dyn StreamOrder>,
    ) -> Result<Allocation<D>> {
        self.check_usable(memory.device)?;
        let space = self.space(memory)?;
        space.pool.try_allocate(bytes, stream).or_else(|shortage| {
            if shortage.error.kind() != ErrorKind::OutOfMemory {
                return Err(shortage.error);
            } else if !space.is_movable() {
                return self.reclaim(space, || space.pool.try_allocate(bytes, stream));
            }
            // If no move can help yet, skip the first attempt under the move lock, and go straight
            // to waiting and trimming.
            let situation = Situation::new(shortage.size, &shortage.stats, space.spills);
            let known = Some(shortage).filter(|_| !situation.moves_might_help());
            if known.is_none() {
                space.collector.expedite()?;
            }
            let allocate_by_moving =
                |budget: &mut _| self.allocate_by_moving(space, bytes, stream, &[], budget);
            self.retry_with_move_lock(space, known, allocate_by_moving)
                .map(|(allocation, _move_guard)| allocation)
        })
    }

    /// Restores those of `buffers` that are spilled, and returns the move lock. None of `buffers`
    /// can be spilled until that is dropped. They must be sorted by lock order.
    ///
    /// A buffer that an execution is writing on the host cannot move, so this waits for that
    /// execution. See Note [Spilled writes] in `issue/series.rs`.
    #[cold]
    pub(crate) fn restore_spilled(&self, buffers: &[&Buffer<D>]) -> Result<MoveGuard> {
        loop {
            for buffer in buffers {
                let state = buffer.lock();
                let writes = state.is_spilled().then(|| state.hazards.writes.clone());
                drop(state);
                writes.unwrap_or_default().iter().try_for_each(|write| write.wait(None))?;
            }
            let move_guard = self.restore_unwritten(buffers)?;
            // Another execution may have been issued before this thread got the lock.
            if !buffers.iter().any(|buffer| buffer.lock().is_spilled()) {
                return Ok(move_guard);
            }
        }
    }

    /// Like [`restore_spilled`](Self::restore_spilled), but a buffer that is being written stays on
    /// the host.
    fn restore_unwritten(&self, buffers: &[&Buffer<D>]) -> Result<MoveGuard> {
        let mut memory = buffers[0].memory;
        for buffer in buffers {
            let state = buffer.lock();
            memory = if state.is_spilled() { buffer.memory } else { memory };
            // Give an allocation that wants to move the buffer its chance. See Note [Move requests]
            // in `make_room.rs`.
            let earlier =
                if state.move_requested { state.hazards.unfinished() } else { Frontier::new() };
            drop(state);
            self.stalls.wait_unless_stalled(&earlier)?;
        }
        let restore = |budget: &mut _| {
            for buffer in buffers.iter().filter(|buffer| buffer.lock().is_spilled()) {
                let space = self.known_space(buffer.memory);
                buffer.return_to(
                    self.allocate_by_moving(space, buffer.len, None, buffers, budget)?.0,
                )?;
            }
            buffers.iter().for_each(|buffer| buffer.lock().move_requested = false);
            Ok(())
        };
        self.retry_with_move_lock(self.known_space(memory), None, restore)
            .map(|((), move_guard)| move_guard)
    }

    /// Repeats `attempt`, each time under the move lock, and waits between attempts without the
    /// lock. Returns the result with the lock still held. If a shortage is already `known`, it
    /// stands for the first attempt.
    #[cold]
    fn retry_with_move_lock<R>(
        &self,
        space: &Space<D>,
        mut known: Option<Box<Shortage>>,
        mut attempt: impl FnMut(&mut Budget) -> Result<R, Obstacle>,
    ) -> Result<(R, MoveGuard)> {
        let mut budget = Budget { brief_waits: 64, polls: 10_000, may_repack_through_host: true };
        self.reclaim(space, || {
            known.take().map_or(Ok(()), Err)?;
            loop {
                let move_guard = self.move_lock.acquire(&self.workers)?;
                let obstacle = match move_guard.run(|| attempt(&mut budget)) {
                    Ok(result) => return Ok((result, move_guard)),
                    Err(obstacle) => obstacle,
                };
                drop(move_guard);
                match obstacle {
                    Obstacle::Work(points) => {
                        budget.brief_waits -= 1;
                        self.stalls.wait_briefly(&points)?;
                    }
                    Obstacle::UnlistedBlock(_) if budget.polls > 0 => {
                        budget.polls -= 1;
                        check_interrupt()?;
                        sync::sleep(POLL_INTERVAL);
                    }
                    Obstacle::UnlistedBlock(shortage) | Obstacle::Final(shortage) => {
                        return Err(shortage);
                    }
                }
            }
        })
    }

    /// Allocates a block, moving other buffers if it must. It spills none of `keep`. The caller
    /// must hold the move lock.
    fn allocate_by_moving(
        &self,
        space: &Space<D>,
        bytes: u64,
        stream: Option<&dyn StreamOrder>,
        keep: &[&Buffer<D>],
        budget: &mut Budget,
    ) -> Result<Allocation<D>, Obstacle> {
        if space.spills {
            space.collector.expedite()?;
        }
        let mut rounds = 0..MAX_MOVE_ROUNDS;
        loop {
            match space.pool.try_allocate(bytes, stream) {
                Ok(allocation) => return Ok(allocation),
                Err(shortage)
                    if shortage.error.kind() == ErrorKind::OutOfMemory
                        && rounds.next().is_some() =>
                {
                    self.make_room(space, shortage, keep, budget)?;
                }
                Err(shortage) => return Err(Obstacle::Final(shortage)),
            }
        }
    }
}
