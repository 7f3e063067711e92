//! A mutex without poisoning, whose order debug builds check.
//!
//! This one wraps `std`'s mutex, which works in a forked child. The CUDA and PJRT backends use the
//! locks in `parking.rs`, which share this module's ranks and checks. See
//! Note [parking_lot and fork] there.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::time::Duration;

use super::base;

/// The lock order, which rules out deadlocks between locks. A thread may only take a lock of a
/// later rank than every lock that it holds, and debug builds panic otherwise.
///
/// A driver uses `Queue`, `Driver` and `Leaf`, since the engine may call it while holding locks of
/// the earlier ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Rank {
    /// A table or setting that is looked up before any work starts, such as the list of loaded
    /// plugins.
    Registry,
    /// A client's list of streams, which also serialises the spreading of failures.
    Streams,
    /// One stream's state, which is locked while a command is issued.
    Stream,
    /// One buffer's record of its reads and writes. This is the only rank of which a thread may
    /// hold several locks, which it must take in the order of their addresses.
    Buffer,
    /// A pool's requests to the driver for memory, and its returns of memory.
    Growth,
    /// A collector's batch and its outstanding releases.
    Collector,
    /// One deferred release.
    Release,
    /// A pool's free lists.
    Pool,
    /// A driver's queue.
    Queue,
    /// Whatever else a driver shares between queues.
    Driver,
    /// A timeline's waiters.
    Timeline,
    /// A lock under which no other is taken, except to hand a task to the workers.
    Leaf,
    /// The workers' queue.
    Workers,
}

/// The check of the lock order, which counts the locks that each thread holds.
#[cfg(debug_assertions)]
pub(super) mod order {
    use std::cell::Cell;

    use super::Rank;

    const RANKS: usize = Rank::Workers as usize + 1;

    // How many locks of each rank this thread holds.
    crate::local!(LOCKED: [Cell<u32>; RANKS] = [const { Cell::new(0) }; RANKS]);

    /// The latest rank of which this thread holds a lock, as a number.
    pub(super) fn highest() -> Option<usize> {
        LOCKED.try_with(|held| held.iter().rposition(|count| count.get() > 0)).ok().flatten()
    }

    /// Counts one lock as held by this thread, until it is dropped.
    pub(crate) struct Token(Rank);

    impl Token {
        #[track_caller]
        pub(crate) fn take(rank: Rank) -> Self {
            // Every lock that is held must rank below `free`. Only a buffer's may be taken beside
            // another of its own rank.
            let free = rank as usize + usize::from(rank == Rank::Buffer);
            let held = highest();
            assert!(held.is_none_or(|held| held < free), "lock order: {rank:?} under {held:?}");
            let _ = LOCKED.try_with(|held| held[rank as usize].update(|count| count + 1));
            Self(rank)
        }
    }

    impl Drop for Token {
        fn drop(&mut self) {
            let _ = LOCKED.try_with(|held| held[self.0 as usize].update(|count| count - 1));
        }
    }
}

/// In debug builds, panics if this thread holds a lock that has a [`Rank`]. Call it before running
/// user code or waiting for work.
#[inline]
#[track_caller]
pub fn assert_unlocked() {
    #[cfg(debug_assertions)]
    assert_eq!(order::highest(), None, "user code or a wait under a runtime lock");
}

/// A mutual exclusion lock with a [`Rank`]. A panic while it is held does not poison it.
pub struct Mutex<T> {
    inner: base::sync::Mutex<T>,
    #[cfg(debug_assertions)]
    rank: Rank,
}

/// Access to the value in a [`Mutex`].
pub struct MutexGuard<'a, T> {
    inner: base::sync::MutexGuard<'a, T>,
    #[cfg(debug_assertions)]
    _token: order::Token,
}

impl<T> Mutex<T> {
    /// An unlocked mutex.
    #[cfg_attr(not(debug_assertions), expect(unused_variables))]
    pub fn new(rank: Rank, value: T) -> Self {
        Self {
            inner: base::sync::Mutex::new(value),
            #[cfg(debug_assertions)]
            rank,
        }
    }

    /// Blocks until this thread has the lock.
    #[inline]
    #[track_caller]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard {
            #[cfg(debug_assertions)]
            _token: order::Token::take(self.rank),
            inner: self.inner.lock().unwrap_or_else(PoisonError::into_inner),
        }
    }

    /// The value, which needs no locking since nobody else can reach it.
    #[doc(hidden)]
    #[inline]
    pub fn get_mut(&mut self) -> &mut T {
        self.inner.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> fmt::Debug for Mutex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Mutex")
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

/// A condition variable for [`Mutex`].
#[derive(Debug, Default)]
pub struct Condvar(base::sync::Condvar);

impl Condvar {
    /// Unlocks and sleeps until notified, spuriously woken, or past `timeout`.
    pub fn wait<'a, T>(
        &self,
        mut guard: MutexGuard<'a, T>,
        timeout: Option<Duration>,
    ) -> MutexGuard<'a, T> {
        guard.inner = match timeout {
            None => self.0.wait(guard.inner).unwrap_or_else(PoisonError::into_inner),
            Some(timeout) => {
                self.0.wait_timeout(guard.inner, timeout).unwrap_or_else(PoisonError::into_inner).0
            }
        };
        guard
    }

    /// Wakes one sleeper.
    pub fn notify_one(&self) {
        self.0.notify_one();
    }

    /// Wakes every sleeper.
    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}

#[cfg(all(test, debug_assertions, not(ebbtide_loom)))]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "lock order: Stream under")]
    fn locks_out_of_order_are_caught() {
        let pool = Mutex::new(Rank::Pool, ());
        let stream = Mutex::new(Rank::Stream, ());
        let _pool = pool.lock();
        let _stream = stream.lock();
    }

    #[test]
    #[should_panic(expected = "under a runtime lock")]
    fn user_code_under_a_lock_is_caught() {
        let lock = Mutex::new(Rank::Leaf, ());
        let _guard = lock.lock();
        assert_unlocked();
    }
}
