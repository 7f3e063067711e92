//! A lock for a `static` that a forked child may use.

use std::time::Duration;

use crate::time::sync::{self, AtomicU64, Ordering};

/// The value of a free lock. No process has this id.
const FREE: u64 = 0;

/// Mutual exclusion among the threads of one process, which a `fork` cannot leave stuck.
///
/// A `fork` copies an ordinary mutex as it is. If another thread holds it at that moment, the child
/// has no thread that could unlock it. This lock stores the id of its holder's process, so a child
/// can tell that the holder is not one of its own threads. A waiter polls, which suits only a lock
/// that is taken rarely.
#[derive(Debug, Default)]
pub struct ProcessLock {
    /// The id of the process whose thread holds the lock, or [`FREE`].
    holder: AtomicU64,
}

/// Holds a [`ProcessLock`] until it is dropped.
#[derive(Debug)]
#[must_use]
pub struct ProcessLockGuard<'a>(&'a ProcessLock);

impl ProcessLock {
    /// A free lock.
    #[cfg(not(ebbtide_loom))]
    pub const fn new() -> Self {
        Self { holder: AtomicU64::new(FREE) }
    }

    /// A lock as a child finds it, if a thread of the parent held it during the `fork`.
    #[cfg(ebbtide_loom)]
    pub fn held_by_another_process() -> Self {
        Self { holder: AtomicU64::new(u64::from(std::process::id()) + 1) }
    }

    /// Blocks until no other thread of this process holds the lock. If it was held when this
    /// process was forked, the caller takes it over.
    pub fn lock(&self) -> ProcessLockGuard<'_> {
        let process = u64::from(std::process::id());
        // Any other value means that the lock is free, or was held in an ancestor of this process.
        let take = |holder| (holder != process).then_some(process);
        while self.holder.fetch_update(Ordering::SeqCst, Ordering::SeqCst, take).is_err() {
            sync::sleep(Duration::from_millis(1));
        }
        ProcessLockGuard(self)
    }

    /// Like [`lock`](Self::lock), but returns `None` if the lock was held when this process was
    /// forked. Use it where the holder may have left something half done, or locked.
    pub fn lock_unless_inherited(&self) -> Option<ProcessLockGuard<'_>> {
        let holder = self.holder.load(Ordering::SeqCst);
        let is_inherited = holder != FREE && holder != u64::from(std::process::id());
        (!is_inherited).then(|| self.lock())
    }
}

impl Drop for ProcessLockGuard<'_> {
    fn drop(&mut self) {
        self.0.holder.store(FREE, Ordering::SeqCst);
    }
}
