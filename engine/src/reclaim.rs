//! x

use std::cell::Cell;

use ebbtide_gc::Shortage;
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::{ErrorKind, Result, catch_panic};

use crate::runtime::{Runtime, Space};

ebbtide_runtime_core::local!(IN_HOOK: Cell<bool> = Cell::new(false));

impl<D: Driver> Runtime<D> {
    /// Repeats `attempt` until it succeeds, or nothing is left to wait for or to ask.
    #[cold]
    pub(crate) fn reclaim<R>(
        &self,
        space: &Space<D>,
        mut attempt: impl FnMut() -> Result<R, Box<Shortage>>,
    ) -> Result<R> {
        // Spaces may draw on the same physical memory.
        let trim_all = || _ = self.trim();
        let ask_host = || {
            // An allocation in the hook does not call the hook again.
            if IN_HOOK.try_with(|inside| inside.replace(true)).unwrap_or(true) {
                return;
            }
            let hook = self.out_of_memory_hook.load().clone();
            // The panic hook reports a panic, and the allocation fails as it would have.
            let _ = hook.as_ref().as_ref().map(|hook| catch_panic(&***hook));
            IN_HOOK.with(|inside| inside.set(false));
        };
        let mut live = 0;
        let attempt = || attempt().inspect_err(|shortage| live = shortage.stats.bytes_in_use);
        let result = space.pool.reclaim(&space.collector, &[&trim_all, &ask_host], attempt);
        // The holders are named now, since the failed call is about to drop some of them.
        result.map_err(|error| match self.workers.memory_observer() {
            Some(observer) => observer.explain(error, Some((space.id, live))),
            None => error,
        })
    }

    pub(crate) fn trim(&self) -> Result<u64> {
        self.spaces().filter(|space| space.spills).for_each(|it| it.free_host_copies());
        self.spaces().map(|space| space.collector.expedite().map(|()| space.pool.trim())).sum()
    }

    /// A driver needs memory of its own for queues and kernels, which our caches may hold.
    #[inline]
    pub(crate) fn retry_after_trim<R>(&self, attempt: impl Fn() -> Result<R>) -> Result<R> {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && self.trim()? > 0 => attempt(),
            result => result,
        }
    }
}

impl<D: Driver> Space<D> {
    fn free_host_copies(&self) {
        self.movable.buffers().iter().for_each(|buffer| buffer.free_host_copy());
    }
}
