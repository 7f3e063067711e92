//! Saying what a command or an allocation would have to wait for, without waiting.
//!
//! The answer is a list of *obstacles*. It is empty if the call would not block now. Otherwise it
//! is worth asking again when any one of them is ready. Nothing is reserved, so this keeps no
//! state.

use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::{
    ErrorKind, Frontier, Future, Ledger, MemoryId, Point, Promise, Result, ensure, scope,
};

use crate::moves::Situation;
use crate::runtime::Handle;
use crate::sequencer::Sequencer;

/// A future that is ready when `point` is, and that does not report the failure of the work there.
fn future_at(point: &Point) -> Future {
    Ledger::new(point.timeline()).open(point.tick()).into()
}

impl<D: Driver> Sequencer<D> {
    /// What keeps the stream from taking `commands` more commands at once, which together are its
    /// first uses of `bytes` of buffers.
    pub(crate) fn obstacles_to_commands(&self, commands: u64, bytes: u64) -> Result<Vec<Future>> {
        let limits = self.context.run_ahead_limits;
        ensure!(
            commands <= limits.commands,
            InvalidArgument,
            "a stream never has room for {commands} commands, since `run_ahead_commands` is {}",
            limits.commands
        );
        self.check_usable()?;
        let mut state = self.state.lock();
        let issued = state.issued;
        state.run_ahead.advance(self.timeline.completed());
        let blocker = state.run_ahead.blocker(issued.saturating_add(commands), bytes, limits);
        drop(state);
        // For many commands, the blocker may be one that has not been issued yet.
        let blocker = blocker.map(|tick| self.timeline.point(tick.min(issued)));
        Ok(blocker.iter().map(future_at).collect())
    }
}

impl<D: Driver> Handle<D> {
    /// What keeps `memory` from giving a block of `bytes` that no work uses. It finds out by taking
    /// such a block and giving it back, which leaves the block in the pool for the caller.
    pub(crate) fn obstacles_to_allocation(
        &self,
        memory: MemoryId,
        bytes: u64,
    ) -> Result<Vec<Future>> {
        self.check_usable(memory.device)?;
        let space = self.space(memory)?;
        let mut attempt = space.pool.try_allocate(bytes, None);
        if attempt.is_err() {
            space.collector.expedite()?;
            attempt = space.pool.try_allocate(bytes, None);
        }
        let mut shortage = match attempt {
            Ok((block, _)) => {
                block.free(Frontier::new());
                return Ok(Vec::new());
            }
            Err(shortage) if shortage.error.kind() == ErrorKind::OutOfMemory => shortage,
            Err(shortage) => return Err(shortage.error),
        };
        shortage.freeing.retain(|point| !point.is_quarantined());
        let situation = Situation::new(shortage.size, &shortage.stats, space.spills);
        if shortage.freeing.is_empty() || (space.is_movable() && situation.moves_might_help()) {
            return Ok(vec![self.allocate_on_worker(memory, bytes)]);
        }
        // `next_free` covers the drops since the last attempt, and this covers those just before
        // it.
        space.collector.expedite()?;
        Ok(shortage.freeing.iter().chain(&shortage.next_free).map(future_at).collect())
    }

    /// Has a worker allocate a block as the caller would, with all the moves, waits and hooks that
    /// this takes, and free it again. The future fails if the allocation does.
    fn allocate_on_worker(&self, memory: MemoryId, bytes: u64) -> Future {
        let promise = Promise::new(&self.workers, &[]);
        let future = promise.future();
        let runtime = self.clone();
        self.track_host_work(promise.point());
        self.workers.spawn(move || {
            let allocate = || runtime.allocate(memory, bytes, None);
            let allocation = scope::as_task(Some(&promise.point()), allocate);
            promise.finish(allocation.map(|(block, _)| block.free(Frontier::new())));
        });
        future
    }
}
