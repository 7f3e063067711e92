//! Small numbers that are each held by one thread at a time, handed out without a lock.
//!
//! Seat `n` is the right to push to lane `n` of every manager. A thread keeps its seat until it
//! exits, and a later thread takes it over, so there are only as many lanes as there have been
//! producers at once.

use std::cell::Cell;
use std::ptr;

use crate::sync::{AtomicBool, AtomicPtr, Ordering, thread_local};

/// An entry in the list of all seats. Entries are never freed.
struct Entry {
    number: usize,
    taken: AtomicBool,
    older: Option<&'static Entry>,
}

#[cfg(not(ebbtide_loom))]
static NEWEST: AtomicPtr<Entry> = AtomicPtr::new(ptr::null_mut());
#[cfg(ebbtide_loom)]
loom::lazy_static! {
    static ref NEWEST: AtomicPtr<Entry> = AtomicPtr::new(ptr::null_mut());
}

/// What `RESTING` holds while this thread has no seat, or is using it.
const NONE: usize = usize::MAX;

#[cfg(not(ebbtide_loom))]
thread_local! {
    static KEPT: Cell<Option<Kept>> = const { Cell::new(None) };
    /// The number of the seat in `KEPT`. It has no destructor, so reading it is one load.
    static RESTING: Cell<usize> = const { Cell::new(NONE) };
}
#[cfg(ebbtide_loom)]
thread_local! {
    static KEPT: Cell<Option<Kept>> = Cell::new(None);
    static RESTING: Cell<usize> = Cell::new(NONE);
}

/// Exclusive use of one seat number.
pub(crate) struct Seat(&'static Entry);

/// A seat that a thread keeps between uses.
struct Kept(Seat);

impl Drop for Kept {
    fn drop(&mut self) {
        let _ = RESTING.try_with(|resting| resting.set(NONE));
    }
}

impl Seat {
    /// The number of the seat that this thread keeps and is not using. The caller may use that until
    /// it calls any code that could add an item, such as an allocator.
    #[inline]
    pub(crate) fn resting() -> Option<usize> {
        RESTING.try_with(Cell::get).ok().filter(|&number| number != NONE)
    }

    /// Runs `work` with this thread's seat. The seat leaves its slot meanwhile, so a nested call,
    /// like one made after the thread's locals are gone, borrows another.
    pub(crate) fn with<R>(work: impl FnOnce(&mut Seat) -> R) -> R {
        let _ = RESTING.try_with(|resting| resting.set(NONE));
        let kept = KEPT.try_with(Cell::take).ok().flatten();
        let mut kept = kept.unwrap_or_else(|| Kept(Self::claim()));
        let (result, number) = (work(&mut kept.0), kept.0.number());
        if KEPT.try_with(|slot| slot.set(Some(kept))).is_ok() {
            let _ = RESTING.try_with(|resting| resting.set(number));
        }
        result
    }

    #[inline]
    pub(crate) fn number(&self) -> usize {
        self.0.number
    }

    #[cold]
    fn claim() -> Self {
        loop {
            // Acquire pairs with the exchange below, which publishes an entry.
            let head = NEWEST.load(Ordering::Acquire);
            // SAFETY: the list holds only leaked boxes, which live for ever.
            let newest = unsafe { head.as_ref() };
            for entry in std::iter::successors(newest, |entry| entry.older) {
                // Acquire pairs with `drop`, to see the lanes as the last holder left them.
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

impl Drop for Seat {
    fn drop(&mut self) {
        // Release pairs with the swap in `claim`.
        self.0.taken.store(false, Ordering::Release);
    }
}
