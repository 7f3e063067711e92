//! The right to move buffers. See Note [The turn] in the parent module.

use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{Frontier, Promise, Result, Until, Workers, after, scope};

/// The end of the last turn that has been asked for.
pub(crate) struct Turns(Mutex<Frontier>);

/// Drop it under no lock.
pub(crate) struct Turn {
    end: Option<Promise>,
    previous: Frontier,
}

impl Default for Turns {
    fn default() -> Self {
        Self(Mutex::new(Rank::Registry, Frontier::new()))
    }
}

impl Turns {
    pub(super) fn take(&self, workers: &Workers) -> Result<Turn> {
        let mut last = self.0.lock();
        last.prune();
        let end = Promise::new(workers, &last);
        let previous = std::mem::replace(&mut *last, end.point().into());
        drop(last);
        let turn = Turn { end: Some(end), previous };
        turn.run(|| turn.previous.iter().try_for_each(|point| point.wait(None)))?;
        Ok(turn)
    }
}

impl Turn {
    /// Runs code that may wait. Its waits call the thread's interrupt hook, which is told that it
    /// would deadlock if it comes to need the turn itself.
    pub(super) fn run<R>(&self, code: impl FnOnce() -> R) -> R {
        scope::as_task(self.end.as_ref().map(Promise::point).as_ref(), code)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // A thread that has stopped waiting for its turn must not let the next one in early.
        if let Some(end) = self.end.take() {
            after(&self.previous, Until::Settled, move || end.finish(Ok(())));
        }
    }
}
