//! Getting memory back without moving buffers: trimming caches, waiting for pending frees, and
//! calling the user's out-of-memory hook. `moves` builds on this for the spaces whose buffers can
//! move.

use std::cell::Cell;

use ebbtide_gc::Shortage;
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::{ErrorKind, Result, catch_panic};

use crate::runtime::{Runtime, Space};

// Whether this thread is running the out-of-memory hook.
ebbtide_runtime_core::local!(IN_HOOK: Cell<bool> = Cell::new(false));

impl<D: Driver> Runtime<D> {
    /// Repeats `attempt`, which allocates in `space`, until it succeeds or nothing more can help.
    /// Between attempts the pool waits for pending frees. When that is not enough, all spaces are
    /// trimmed, and as the last resort the user's hook is called.
    #[cold]
    pub(crate) fn reclaim<R>(
        &self,
        space: &Space<D>,
        mut attempt: impl FnMut() -> Result<R, Box<Shortage>>,
    ) -> Result<R> {
        // Other spaces may draw on the same physical memory as this one.
        let trim_all = || _ = self.trim();
        let ask_host = || {
            // An allocation in the hook does not call the hook again.
            if IN_HOOK.try_with(|inside| inside.replace(true)).unwrap_or(true) {
                return;
            }
            let hook = self.out_of_memory_hook.load().clone();
            // If the hook panics, the panic is reported as usual, and the allocation goes on as if
            // the hook had freed nothing.
            let _ = hook.as_ref().as_ref().map(|hook| catch_panic(&***hook));
            IN_HOOK.with(|inside| inside.set(false));
        };
        let mut live = 0;
        let attempt = || attempt().inspect_err(|shortage| live = shortage.stats.bytes_in_use);
        let result = space.pool.reclaim(&space.collector, &[&trim_all, &ask_host], attempt);
        // Name the call sites that hold the most memory now, since the failed call is about to drop
        // some of its buffers.
        result.map_err(|error| match self.workers.memory_observer() {
            Some(observer) => observer.explain(error, Some((space.id, live))),
            None => error,
        })
    }

    /// Returns all idle memory of all spaces to the driver, and says how many bytes that was.
    pub(crate) fn trim(&self) -> Result<u64> {
        self.spaces().filter(|space| space.spills).for_each(|it| it.free_host_copies());
        self.spaces().map(|space| space.collector.expedite().map(|()| space.pool.trim())).sum()
    }

    /// Runs `attempt`, and if it runs out of memory, trims and runs it once more. A driver needs
    /// memory of its own for queues and kernels, and the pools' caches may be holding that memory.
    #[inline]
    pub(crate) fn retry_after_trim<R>(&self, attempt: impl Fn() -> Result<R>) -> Result<R> {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && self.trim()? > 0 => attempt(),
            result => result,
        }
    }
}

impl<D: Driver> Space<D> {
    /// Frees the host copies of restored buffers, which are a cache like any other.
    fn free_host_copies(&self) {
        self.movable.buffers().iter().for_each(|buffer| buffer.free_host_copy());
    }
}
