//! Telling waiters, in constant stack however long the chain of completions that follows.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::Arc;

/// Told when something that it watches has happened.
pub trait Notify: Send + Sync {
    /// Runs on the thread that saw it happen, under no lock. It must not block or run user code;
    /// hand that to [`Workers`](crate::Workers).
    fn notify(self: Arc<Self>);
}

crate::local!(NOTIFYING: Cell<bool> = Cell::new(false));
crate::local!(POSTPONED: RefCell<VecDeque<Arc<dyn Notify>>> = RefCell::new(VecDeque::new()));

/// Tells `waiters`. Called by a waiter that is being told, it leaves them to the outermost call.
pub fn notify_all(waiters: impl IntoIterator<Item = Arc<dyn Notify>>) {
    struct Outermost;
    impl Drop for Outermost {
        fn drop(&mut self) {
            let _ = NOTIFYING.try_with(|notifying| notifying.set(false));
        }
    }
    let mut waiters = waiters.into_iter();
    if NOTIFYING.try_with(|notifying| notifying.replace(true)).unwrap_or(false) {
        let _ = POSTPONED.try_with(|postponed| postponed.borrow_mut().extend(&mut waiters));
        // Some are left only if the thread's locals are gone.
        return waiters.for_each(Notify::notify);
    }
    let _outermost = Outermost;
    let postponed = || POSTPONED.try_with(|it| it.borrow_mut().pop_front()).ok().flatten();
    waiters.chain(std::iter::from_fn(postponed)).for_each(Notify::notify);
}
