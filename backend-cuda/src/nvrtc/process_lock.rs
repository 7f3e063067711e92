//! A lock for a `static` that a forked child may use.
//!
//! A `fork` copies an ordinary mutex as it is. If another thread holds it at that moment, the child
//! has no thread that could unlock it. This lock stores the id of its holder's process, so a child
//! can tell that the holder is not one of its own threads, and takes the lock over. A waiter polls,
//! which suits only a lock that is taken rarely and briefly.

use std::time::Duration;

use ebbtide_runtime_core::sync::{self, AtomicU64, Ordering};

/// The value of a free lock. No process has this id.
const FREE: u64 = 0;

/// Mutual exclusion among the threads of one process.
pub struct ProcessLock {
    /// The id of the process whose thread holds the lock, or [`FREE`].
    holder: AtomicU64,
}

/// Holds a [`ProcessLock`] until it is dropped.
pub struct ProcessLockGuard<'a>(&'a ProcessLock);

impl ProcessLock {
    /// A free lock.
    #[cfg(not(ebbtide_loom))]
    pub const fn new() -> Self {
        Self { holder: AtomicU64::new(FREE) }
    }

    /// A free lock. Loom's atomics cannot be made in a constant.
    #[cfg(ebbtide_loom)]
    #[expect(clippy::new_without_default, reason = "it is public only for the models")]
    pub fn new() -> Self {
        Self { holder: AtomicU64::new(FREE) }
    }

    /// Blocks until no other thread of `process`, which is the caller's, holds the lock.
    pub fn lock(&self, process: u32) -> ProcessLockGuard<'_> {
        let process = u64::from(process);
        // Any other value means that the lock is free, or was held in an ancestor of this process.
        let take = |holder| (holder != process).then_some(process);
        while self.holder.fetch_update(Ordering::SeqCst, Ordering::SeqCst, take).is_err() {
            sync::sleep(Duration::from_millis(1));
        }
        ProcessLockGuard(self)
    }
}

impl Drop for ProcessLockGuard<'_> {
    fn drop(&mut self) {
        self.0.holder.store(FREE, Ordering::SeqCst);
    }
}
