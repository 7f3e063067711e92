//! Making a long call interruptible, when it cannot be stopped at once.

use std::sync::Arc;

use crate::contract::Result;
use crate::time::sync::{Mutex, Rank};
use crate::time::{Promise, Workers, check_interrupt, interruptible};

impl Workers {
    /// Runs `work` and returns its result. If this thread has an interrupt hook, a worker runs it,
    /// and an interrupt leaves it to end there. Its own waits are then interrupted too.
    #[doc(hidden)]
    pub fn run_abandonable<R: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<R> + Send + 'static,
    ) -> Result<R> {
        if check_interrupt()?.is_none() {
            return work();
        }
        let (promise, slot) = (Promise::new(self, &[]), Arc::new(Mutex::new(Rank::Leaf, None)));
        let (ended, wanted) = (promise.future(), Arc::downgrade(&slot));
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
