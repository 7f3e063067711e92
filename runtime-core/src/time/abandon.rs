//! Making a long call interruptible, when it cannot be stopped at once.

use std::sync::Arc;

use crate::contract::Result;
use crate::time::sync::{Mutex, Rank};
use crate::time::{Promise, Workers, check_interrupt, interruptible};

impl Workers {
    /// Runs `work`, such as a compilation, so that an [interrupt](interruptible) can end the wait
    /// for it.
    ///
    /// If this thread has no interrupt hook, it simply runs `work` itself. Otherwise a worker runs
    /// it, and this thread waits. After an interrupt the work goes on there and its result is
    /// dropped, but any wait inside it is interrupted too, so that it can end early.
    pub fn run_abandonable<R: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<R> + Send + 'static,
    ) -> Result<R> {
        if check_interrupt()?.is_none() {
            return work();
        }
        let promise = Promise::new(self, &[]);
        let slot = Arc::new(Mutex::new(Rank::Leaf, None));
        let ended = promise.future();
        // Only this call owns the slot, so the worker can tell from a weak handle that it has
        // returned.
        let wanted = Arc::downgrade(&slot);
        self.spawn(move || {
            let result = interruptible(|| wanted.strong_count() == 0, work);
            if let Some(slot) = wanted.upgrade() {
                *slot.lock() = Some(result);
            }
            promise.finish(Ok(()));
        });
        ended.wait()?;
        slot.lock().take().expect("it is set before the promise is finished")
    }
}
