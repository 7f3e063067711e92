//! The locks of the parent module, built on `parking_lot`, for code that a forked child can never
//! reach. They need the cargo feature `parking-lot`.
//!
//! `parking_lot` puts waiting threads in one table for the whole process, and a `fork` can catch a
//! lock of that table held. A child could then hang on a lock that it has only just made. So these
//! locks suit only backends, such as CUDA and PJRT, that refuse to start in a child of a process
//! that has used them.
//!
//! Loom cannot see `parking_lot`, so in a model these are the parent module's locks.

#[cfg(not(ebbtide_loom))]
pub use self::real::{Condvar, Mutex, MutexGuard};
#[cfg(ebbtide_loom)]
pub use super::{Condvar, Mutex, MutexGuard};

#[cfg(not(ebbtide_loom))]
mod real {
    use std::fmt;
    use std::ops::{Deref, DerefMut};
    use std::time::Duration;

    use super::super::Rank;
    #[cfg(debug_assertions)]
    use super::super::mutex::order;

    /// A mutual exclusion lock with a [`Rank`].
    pub struct Mutex<T> {
        inner: parking_lot::Mutex<T>,
        #[cfg(debug_assertions)]
        rank: Rank,
    }

    /// Access to the value in a [`Mutex`].
    pub struct MutexGuard<'a, T> {
        inner: parking_lot::MutexGuard<'a, T>,
        #[cfg(debug_assertions)]
        _token: order::Token,
    }

    impl<T> Mutex<T> {
        /// An unlocked mutex.
        #[cfg_attr(not(debug_assertions), expect(unused_variables))]
        pub fn new(rank: Rank, value: T) -> Self {
            Self {
                inner: parking_lot::Mutex::new(value),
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
                inner: self.inner.lock(),
            }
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
    pub struct Condvar(parking_lot::Condvar);

    impl Condvar {
        /// Unlocks and sleeps until notified, or past `timeout`.
        pub fn wait<'a, T>(
            &self,
            mut guard: MutexGuard<'a, T>,
            timeout: Option<Duration>,
        ) -> MutexGuard<'a, T> {
            match timeout {
                None => self.0.wait(&mut guard.inner),
                Some(timeout) => _ = self.0.wait_for(&mut guard.inner, timeout),
            }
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
}

#[cfg(all(test, debug_assertions, not(ebbtide_loom)))]
mod tests {
    use super::Mutex;
    use crate::time::sync::{self, Rank, assert_unlocked};

    #[test]
    #[should_panic(expected = "lock order: Stream under")]
    fn locks_out_of_order_are_caught() {
        let queue = Mutex::new(Rank::Queue, ());
        let stream = Mutex::new(Rank::Stream, ());
        let _queue = queue.lock();
        let _stream = stream.lock();
    }

    #[test]
    #[should_panic(expected = "lock order: Stream under")]
    fn both_kinds_of_mutex_share_one_order() {
        let queue = Mutex::new(Rank::Queue, ());
        let stream = sync::Mutex::new(Rank::Stream, ());
        let _queue = queue.lock();
        let _stream = stream.lock();
    }

    #[test]
    fn locks_in_order_are_allowed_and_forgotten_once_released() {
        let stream = Mutex::new(Rank::Stream, ());
        let queue = Mutex::new(Rank::Queue, ());
        {
            let _stream = stream.lock();
            let _queue = queue.lock();
        }
        assert_unlocked();
    }
}
