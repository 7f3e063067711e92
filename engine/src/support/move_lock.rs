//! The lock that lets one thread of a client move buffers at a time. Note [The move lock] in
//! `moves/mod.rs` gives the rules for using it.
//!
//! It is a queue of promises, not a mutex: each thread waits for the promise of the thread before
//! it. So threads get the lock in the order in which they asked, the wait can be interrupted, and
//! deadlock detection sees it.

use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{Frontier, Promise, Result, Until, Workers, after, scope};

/// Holds the point at which the last thread in the queue will release the lock.
pub(crate) struct MoveLock(Mutex<Frontier>);

/// A place in the queue, and once `acquire` has returned it, the right to move buffers. Dropping it
/// wakes the next thread, so it must be dropped while no mutex is held.
pub(crate) struct MoveGuard {
    /// What the next thread in the queue waits for.
    end: Option<Promise>,
    /// The point at which the thread before this one releases the lock.
    previous: Frontier,
}

impl Default for MoveLock {
    fn default() -> Self {
        Self(Mutex::new(Rank::Registry, Frontier::new()))
    }
}

impl MoveLock {
    /// Waits for the lock. Fails if the wait is interrupted or would deadlock.
    pub(crate) fn acquire(&self, workers: &Workers) -> Result<MoveGuard> {
        let mut last = self.0.lock();
        last.prune();
        let end = Promise::new(workers, &last);
        let previous = std::mem::replace(&mut *last, end.point().into());
        drop(last);
        let move_guard = MoveGuard { end: Some(end), previous };
        move_guard.run(|| move_guard.previous.iter().try_for_each(|point| point.wait(None)))?;
        Ok(move_guard)
    }
}

impl MoveGuard {
    /// Runs code that may wait while the lock is held. A wait calls the thread's interrupt hook,
    /// such as a Python signal handler. If that hook needs the lock too, it gets `WouldDeadlock`
    /// instead of hanging.
    pub(crate) fn run<R>(&self, code: impl FnOnce() -> R) -> R {
        scope::as_task(self.end.as_ref().map(Promise::point).as_ref(), code)
    }
}

impl Drop for MoveGuard {
    fn drop(&mut self) {
        // A thread that was interrupted in `acquire` never had the lock, and an earlier thread may
        // still have it. So the next thread is let in only after that one.
        if let Some(end) = self.end.take() {
            after(&self.previous, Until::Settled, move || end.finish(Ok(())));
        }
    }
}
