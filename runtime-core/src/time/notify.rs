//! Notifying waiters without recursion.
//!
//! A waiter may complete another timeline, whose waiter completes another, and so on without bound.
//! So only the outermost [`notify_all`] of a thread notifies anyone, and nested calls queue their
//! waiters for it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::Arc;

/// A waiter, which is notified when the point that it [watches](crate::Point::watch) is reached.
pub trait Notify: Send + Sync {
    /// Runs on the thread that completed the point, under no lock. It must not block or run user
    /// code; hand such work to [`Workers`](crate::Workers).
    fn notify(self: Arc<Self>);
}

crate::local!(NOTIFYING: Cell<bool> = Cell::new(false));
crate::local!(POSTPONED: RefCell<VecDeque<Arc<dyn Notify>>> = RefCell::new(VecDeque::new()));

/// Notifies each of `waiters`. Call it under no lock. If it is called from inside a
/// [`Notify::notify`], it only queues them, and they are notified after that has returned.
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
        // Waiters are left only if the thread is exiting and its queue has been destroyed.
        return waiters.for_each(Notify::notify);
    }
    let _outermost = Outermost;
    let postponed = || POSTPONED.try_with(|it| it.borrow_mut().pop_front()).ok().flatten();
    waiters.chain(std::iter::from_fn(postponed)).for_each(Notify::notify);
}
