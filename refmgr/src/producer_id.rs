//! Producer ids: small numbers, each owned by one thread at a time, that are handed out without a
//! lock.
//!
//! The owner of id `n` is the only thread that may push to queue `n` of any manager. A thread keeps
//! its id until it exits, and a later thread then takes the id over. So a manager has only as many
//! queues as there have been producers at the same time.

use std::cell::Cell;
use std::ptr;

use crate::sync::{AtomicBool, AtomicPtr, Ordering, thread_local};

/// An entry in the process's linked list of all ids. Entries are never freed.
struct Entry {
    number: usize,
    taken: AtomicBool,
    older: Option<&'static Entry>,
}

// The head of the list, which is the entry with the highest number.
#[cfg(not(ebbtide_loom))]
static NEWEST: AtomicPtr<Entry> = AtomicPtr::new(ptr::null_mut());
#[cfg(ebbtide_loom)]
loom::lazy_static! {
    static ref NEWEST: AtomicPtr<Entry> = AtomicPtr::new(ptr::null_mut());
}

/// What `IDLE_NUMBER` holds while this thread has no id, or is using it in [`ProducerId::with`].
const NONE: usize = usize::MAX;

#[cfg(not(ebbtide_loom))]
thread_local! {
    /// This thread's id between uses. Its destructor gives the id up when the thread exits.
    static CACHED: Cell<Option<Cached>> = const { Cell::new(None) };
    /// The number of the id in `CACHED`. This has no destructor, so the fast path can read it with
    /// one load.
    static IDLE_NUMBER: Cell<usize> = const { Cell::new(NONE) };
}
#[cfg(ebbtide_loom)]
thread_local! {
    static CACHED: Cell<Option<Cached>> = Cell::new(None);
    static IDLE_NUMBER: Cell<usize> = Cell::new(NONE);
}

/// The exclusive use of one id. Dropping it frees the id for another thread.
pub(crate) struct ProducerId(&'static Entry);

/// An id that a thread keeps between uses. Dropping it also clears `IDLE_NUMBER`, so that the fast
/// path cannot use an id that has been given up.
struct Cached(ProducerId);

impl Drop for Cached {
    fn drop(&mut self) {
        let _ = IDLE_NUMBER.try_with(|idle| idle.set(NONE));
    }
}

impl ProducerId {
    /// The number of this thread's id, if it has one and is not inside [`with`](Self::with). The
    /// caller may push to that queue, but only until it calls code that could itself add an item,
    /// such as an allocator.
    #[inline]
    pub(crate) fn idle_number() -> Option<usize> {
        IDLE_NUMBER.try_with(Cell::get).ok().filter(|&number| number != NONE)
    }

    /// Runs `work` with this thread's id, which it claims first if need be.
    ///
    /// The id is taken out of its thread-local meanwhile. So a nested call claims another id, and
    /// never pushes to a queue that is in the middle of a push. A call that is made after the
    /// thread's locals have been destroyed claims one too, just for that call.
    pub(crate) fn with<R>(work: impl FnOnce(&mut ProducerId) -> R) -> R {
        let _ = IDLE_NUMBER.try_with(|idle| idle.set(NONE));
        let cached = CACHED.try_with(Cell::take).ok().flatten();
        let mut cached = cached.unwrap_or_else(|| Cached(Self::claim()));
        let result = work(&mut cached.0);
        let number = cached.0.number();
        if CACHED.try_with(|slot| slot.set(Some(cached))).is_ok() {
            let _ = IDLE_NUMBER.try_with(|idle| idle.set(number));
        }
        result
    }

    #[inline]
    pub(crate) fn number(&self) -> usize {
        self.0.number
    }

    /// Takes a free id, or adds a new one to the list if all are taken.
    #[cold]
    fn claim() -> Self {
        loop {
            // Acquire pairs with the exchange below, which publishes an entry.
            let head = NEWEST.load(Ordering::Acquire);
            // SAFETY: the list holds only leaked boxes, which live for ever.
            let newest = unsafe { head.as_ref() };
            for entry in std::iter::successors(newest, |entry| entry.older) {
                // Acquire pairs with the store in `drop`, so this thread sees the queues as the
                // id's last owner left them.
                if !entry.taken.swap(true, Ordering::Acquire) {
                    return Self(entry);
                }
            }
            let number = newest.map_or(0, |entry| entry.number + 1);
            let entry = Entry { number, taken: AtomicBool::new(true), older: newest };
            let entry = Box::into_raw(Box::new(entry));
            if NEWEST.compare_exchange(head, entry, Ordering::SeqCst, Ordering::SeqCst).is_ok() {
                // SAFETY: the box is leaked from here on.
                return Self(unsafe { &*entry });
            }
            // SAFETY: the exchange failed, so no other thread has seen the box.
            drop(unsafe { Box::from_raw(entry) });
        }
    }
}

impl Drop for ProducerId {
    fn drop(&mut self) {
        // Release pairs with the swap in `claim`.
        self.0.taken.store(false, Ordering::Release);
    }
}
