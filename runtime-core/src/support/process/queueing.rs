//! Counting the threads that wait for a lock of the whole process, such as an interpreter's.

// The parent module says why this is `std`'s atomic.
#![allow(clippy::disallowed_types)]

use std::sync::atomic::{AtomicU64, Ordering};

/// How many [`Queueing`] values exist. It only affects how soon a thread is started.
static WAITERS: AtomicU64 = AtomicU64::new(0);

/// Marks a thread as waiting for a lock that most callbacks need, such as Python's global lock.
///
/// When [`Workers`](crate::Workers) take no task for a while, they normally conclude that their
/// threads are blocked, and start another. That is useless if the new thread would only wait for
/// the same lock, so they allow much more time while a value of this type exists. A language
/// binding makes one before it asks for the lock, and drops it as soon as it has the lock.
#[derive(Debug)]
#[must_use]
pub struct Queueing(());

impl Queueing {
    /// Counts this thread as waiting, until the result is dropped.
    pub fn begin() -> Self {
        WAITERS.fetch_add(1, Ordering::SeqCst);
        Self(())
    }

    /// Whether any thread of the process is waiting.
    pub(crate) fn is_anyone() -> bool {
        WAITERS.load(Ordering::SeqCst) > 0
    }
}

impl Drop for Queueing {
    fn drop(&mut self) {
        WAITERS.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Resets the count in a forked child, which has none of the threads that were waiting.
#[cfg(unix)]
pub(super) fn forget_waiters() {
    WAITERS.store(0, Ordering::SeqCst);
}
