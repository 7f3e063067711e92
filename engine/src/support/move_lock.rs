//! The right to move buffers. See Note [The turn] in the parent module.

use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{Frontier, Promise, Result, Until, Workers, after, scope};

/// The end of the last turn that has been asked for.
pub(crate) struct MoveLock(Mutex<Frontier>);

/// Drop it under no lock.
pub(crate) struct MoveGuard {
    end: Option<Promise>,
    previous: Frontier,
}

impl Default for MoveLock {
    fn default() -> Self {
        Self(Mutex::new(Rank::Registry, Frontier::new()))
    }
}

impl MoveLock {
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
    /// Runs code that may wait. Its waits call the thread's interrupt hook, which is told that it
    /// would deadlock if it comes to need the turn itself.
    pub(crate) fn run<R>(&self, code: impl FnOnce() -> R) -> R {
        scope::as_task(self.end.as_ref().map(Promise::point).as_ref(), code)
    }
}

impl Drop for MoveGuard {
    fn drop(&mut self) {
        // A thread that has stopped waiting for its turn must not let the next one in early.
        if let Some(end) = self.end.take() {
            after(&self.previous, Until::Settled, move || end.finish(Ok(())));
        }
    }
}
