//! The locks of the parent module, built on `parking_lot`. They need the cargo feature
//! `parking-lot`, and are for backends such as CUDA and PJRT, whose objects a forked child never uses.
//!
//! Note [parking_lot and fork]: `parking_lot` keeps sleeping threads in one table for the whole
//! process. A forked child inherits that table with entries for threads that it does not have, and
//! perhaps with a lock of it held. So in a child even a new `parking_lot` mutex can crash or hang.
//! Yet a child may start CUDA or a plugin, if its parent never did. A lock that is made in a forked
//! child is therefore the parent module's, which needs no table.
//!
//! Loom cannot see `parking_lot`, so in a model these are the parent module's locks too.

#[cfg(not(ebbtide_loom))]
pub use self::real::{Condvar, Mutex, MutexGuard};
#[cfg(ebbtide_loom)]
pub use super::{Condvar, Mutex, MutexGuard};

#[cfg(not(ebbtide_loom))]
mod real {
    use std::fmt;
    use std::ops::{Deref, DerefMut};
    use std::panic::{RefUnwindSafe, UnwindSafe};
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::time::Duration;

    #[cfg(debug_assertions)]
    use crate::time::sync::mutex::order;
    use crate::time::sync::{self as plain, Rank};

    /// Whether this process is known not to be a fork of the one that loaded this code. Windows has
    /// no `fork`, and on systems other than that and Linux nothing watches for one, so it stays false.
    static TABLE_IS_OURS: AtomicBool = AtomicBool::new(cfg!(windows));

    /// Runs as this code is loaded, because a program may fork before it first calls Ebbtide.
    #[cfg(target_os = "linux")]
    #[used]
    #[unsafe(link_section = ".init_array")]
    static WATCH_FORKS: extern "C" fn() = {
        extern "C" fn in_child() {
            TABLE_IS_OURS.store(false, Ordering::SeqCst);
        }
        extern "C" fn watch() {
            // SAFETY: the handler only writes an atomic, which is allowed in a newly forked child.
            let watching = unsafe { libc::pthread_atfork(None, None, Some(in_child)) } == 0;
            TABLE_IS_OURS.store(watching, Ordering::SeqCst);
        }
        watch
    };

    /// One of `parking_lot`'s objects, or in a forked child the parent module's.
    #[derive(Debug)]
    enum Either<A, B> {
        Parking(A),
        Plain(B),
    }

    /// A mutual exclusion lock with a [`Rank`].
    pub struct Mutex<T> {
        inner: Either<parking_lot::Mutex<T>, plain::Mutex<T>>,
        #[cfg(debug_assertions)]
        rank: Rank,
    }

    // The parent module's mutex has these two traits. Released types that hold this one must keep
    // them, and `parking_lot`'s mutex alone would take them away.
    impl<T> UnwindSafe for Mutex<T> {}
    impl<T> RefUnwindSafe for Mutex<T> {}

    /// Access to the value in a [`Mutex`].
    pub struct MutexGuard<'a, T> {
        inner: Either<parking_lot::MutexGuard<'a, T>, plain::MutexGuard<'a, T>>,
        /// The parent module's guard has a token of its own.
        #[cfg(debug_assertions)]
        _token: Option<order::Token>,
    }

    impl<T> Mutex<T> {
        /// An unlocked mutex.
        pub fn new(rank: Rank, value: T) -> Self {
            let inner = match TABLE_IS_OURS.load(Ordering::SeqCst) {
                true => Either::Parking(parking_lot::Mutex::new(value)),
                false => Either::Plain(plain::Mutex::new(rank, value)),
            };
            Self {
                inner,
                #[cfg(debug_assertions)]
                rank,
            }
        }

        /// Blocks until this thread has the lock.
        #[inline]
        #[track_caller]
        pub fn lock(&self) -> MutexGuard<'_, T> {
            match &self.inner {
                Either::Parking(mutex) => MutexGuard {
                    #[cfg(debug_assertions)]
                    _token: Some(order::Token::take(self.rank)),
                    inner: Either::Parking(mutex.lock()),
                },
                Either::Plain(mutex) => MutexGuard {
                    #[cfg(debug_assertions)]
                    _token: None,
                    inner: Either::Plain(mutex.lock()),
                },
            }
        }

        /// The value, which needs no locking since nobody else can reach it.
        #[doc(hidden)]
        #[inline]
        pub fn get_mut(&mut self) -> &mut T {
            match &mut self.inner {
                Either::Parking(mutex) => mutex.get_mut(),
                Either::Plain(mutex) => mutex.get_mut(),
            }
        }

        #[cfg(all(test, debug_assertions, target_os = "linux"))]
        pub(super) fn is_parking_lots(&self) -> bool {
            matches!(self.inner, Either::Parking(_))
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
            match &self.inner {
                Either::Parking(guard) => guard,
                Either::Plain(guard) => guard,
            }
        }
    }

    impl<T> DerefMut for MutexGuard<'_, T> {
        #[inline]
        fn deref_mut(&mut self) -> &mut T {
            match &mut self.inner {
                Either::Parking(guard) => guard,
                Either::Plain(guard) => guard,
            }
        }
    }

    /// A condition variable for a [`Mutex`] that was made in the same process.
    #[derive(Debug)]
    pub struct Condvar(Either<parking_lot::Condvar, plain::Condvar>);

    impl Default for Condvar {
        fn default() -> Self {
            Self(match TABLE_IS_OURS.load(Ordering::SeqCst) {
                true => Either::Parking(parking_lot::Condvar::new()),
                false => Either::Plain(plain::Condvar::default()),
            })
        }
    }

    impl Condvar {
        /// Unlocks and sleeps until notified, spuriously woken, or past `timeout`.
        pub fn wait<'a, T>(
            &self,
            mut guard: MutexGuard<'a, T>,
            timeout: Option<Duration>,
        ) -> MutexGuard<'a, T> {
            guard.inner = match (&self.0, guard.inner) {
                (Either::Parking(condvar), Either::Parking(mut inner)) => {
                    match timeout {
                        None => condvar.wait(&mut inner),
                        Some(timeout) => _ = condvar.wait_for(&mut inner, timeout),
                    }
                    Either::Parking(inner)
                }
                (Either::Plain(condvar), Either::Plain(inner)) => {
                    Either::Plain(condvar.wait(inner, timeout))
                }
                _ => panic!("a forked child has used a lock of its parent's"),
            };
            guard
        }

        /// Wakes one sleeper.
        pub fn notify_one(&self) {
            match &self.0 {
                Either::Parking(condvar) => _ = condvar.notify_one(),
                Either::Plain(condvar) => condvar.notify_one(),
            }
        }

        /// Wakes every sleeper.
        pub fn notify_all(&self) {
            match &self.0 {
                Either::Parking(condvar) => _ = condvar.notify_all(),
                Either::Plain(condvar) => condvar.notify_all(),
            }
        }
    }
}

#[cfg(all(test, debug_assertions, not(ebbtide_loom)))]
mod tests {
    use super::Mutex;
    use crate::time::sync::{self, Rank, assert_unlocked};

    #[test]
    #[cfg(target_os = "linux")]
    fn a_lock_is_parking_lots_unless_it_is_made_in_a_forked_child() {
        let is_parking_lots = || Mutex::new(Rank::Leaf, ()).is_parking_lots();
        assert!(is_parking_lots());
        let mut status = -1;
        // SAFETY: the child only makes a mutex, which allocates nothing, and then exits.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(is_parking_lots().into()),
                child => libc::waitpid(child, &raw mut status, 0),
            }
        };
        assert_eq!(status, 0);
    }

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
