//! An unbounded queue with one producer and one consumer at a time.

use std::mem::MaybeUninit;
use std::ptr;

use crate::sync::{AtomicPtr, AtomicUsize, Ordering, UnsafeCell};

const CHUNK: usize = if cfg!(ebbtide_loom) { 2 } else { 256 };

struct Chunk<T> {
    next: AtomicPtr<Chunk<T>>,
    slots: Box<[UnsafeCell<MaybeUninit<T>>]>,
}

impl<T> Chunk<T> {
    fn allocate() -> *mut Self {
        let slots = (0..CHUNK).map(|_| UnsafeCell::new(MaybeUninit::uninit())).collect();
        Box::into_raw(Box::new(Self { next: AtomicPtr::new(ptr::null_mut()), slots }))
    }
}

/// One end of the queue, on cache lines of its own.
#[repr(align(128))]
struct End<T> {
    /// The chunk that holds item number `count`.
    chunk: UnsafeCell<*mut Chunk<T>>,
    /// Items that have passed this end, wrapping.
    count: AtomicUsize,
}

pub(crate) struct Lane<T> {
    back: End<T>,
    front: End<T>,
}

impl<T> Lane<T> {
    pub(crate) fn new() -> Self {
        let chunk = Chunk::allocate();
        let end = || End { chunk: UnsafeCell::new(chunk), count: AtomicUsize::new(0) };
        Self { back: end(), front: end() }
    }

    /// Whether the producer's next push will allocate nothing.
    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        // Relaxed: only pushes write this count.
        self.back.count.load(Ordering::Relaxed) % CHUNK != CHUNK - 1
    }

    /// # Safety
    /// Every earlier push must have happened before this one.
    #[inline]
    pub(crate) unsafe fn push(&self, item: T) {
        // Relaxed: only pushes write this count.
        let count = self.back.count.load(Ordering::Relaxed);
        let index = count % CHUNK;
        // SAFETY: the caller has the back end to itself. The consumer reads no slot at or past
        // `count`, and frees a chunk only once its last slot has been published.
        self.back.chunk.with_mut(|chunk| unsafe {
            (**chunk).slots[index].with_mut(|slot| (*slot).write(item));
            if index == CHUNK - 1 {
                let next = Chunk::allocate();
                // Relaxed: the store to `count` below publishes it.
                (**chunk).next.store(next, Ordering::Relaxed);
                *chunk = next;
            }
        });
        // Release pairs with the load in `take_all`.
        self.back.count.store(count.wrapping_add(1), Ordering::Release);
    }

    /// Moves every published item to `out`, oldest first.
    ///
    /// # Safety
    /// Every earlier call must have happened before this one.
    pub(crate) unsafe fn take_all(&self, out: &mut Vec<T>) {
        // Acquire pairs with the store in `push`.
        let end = self.back.count.load(Ordering::Acquire);
        // Relaxed, here and below: only `take_all` writes this count.
        let mut count = self.front.count.load(Ordering::Relaxed);
        out.reserve(end.wrapping_sub(count));
        while count != end {
            let first = count % CHUNK;
            let last = CHUNK.min(first + end.wrapping_sub(count));
            // SAFETY: the caller has the front end to itself. These slots are published and not
            // yet taken, and the producer has left a chunk whose last slot is published.
            self.front.chunk.with_mut(|chunk| unsafe {
                let slots = &(&(**chunk).slots)[first..last];
                out.extend(slots.iter().map(|slot| slot.with_mut(|at| (*at).assume_init_read())));
                if last == CHUNK {
                    // Relaxed: the load of `end` has acquired it.
                    *chunk = Box::from_raw(*chunk).next.load(Ordering::Relaxed);
                }
            });
            count = count.wrapping_add(last - first);
        }
        self.front.count.store(count, Ordering::Relaxed);
    }

    /// May wrongly say no while another thread takes items, but never misses a push of the caller.
    pub(crate) fn is_empty(&self) -> bool {
        // Relaxed: the answer gives no access to the items.
        self.back.count.load(Ordering::Relaxed) == self.front.count.load(Ordering::Relaxed)
    }
}

impl<T> Drop for Lane<T> {
    /// Frees the chunks and forgets the items in them.
    fn drop(&mut self) {
        // SAFETY: `&mut self` rules out both ends, and the lane owns each chunk from the front on.
        self.front.chunk.with_mut(|chunk| unsafe {
            while !(*chunk).is_null() {
                // Relaxed: nothing is shared any more.
                *chunk = Box::from_raw(*chunk).next.load(Ordering::Relaxed);
            }
        });
    }
}
