//! One producer's queue. It is unbounded, and has one producer and one consumer at a time.
//!
//! The items are in a linked list of chunks of fixed size. The producer writes a slot and then
//! *publishes* it by raising its count. The consumer reads the slots up to that count, and frees
//! each chunk that it has emptied.

use std::mem::MaybeUninit;
use std::ptr;

use crate::sync::{AtomicPtr, AtomicUsize, Ordering, UnsafeCell};

/// How many items a chunk holds. Models use few, so that they reach a second chunk.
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
    /// How many items have passed this end. It wraps around on overflow.
    count: AtomicUsize,
}

pub(crate) struct ProducerQueue<T> {
    /// The producer's end.
    back: End<T>,
    /// The consumer's end.
    front: End<T>,
}

impl<T> ProducerQueue<T> {
    pub(crate) fn new() -> Self {
        let chunk = Chunk::allocate();
        let end = || End { chunk: UnsafeCell::new(chunk), count: AtomicUsize::new(0) };
        Self { back: end(), front: end() }
    }

    /// Whether the producer's next push will allocate nothing.
    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        // Relaxed is enough, because only pushes write this count, and the caller is the producer.
        self.back.count.load(Ordering::Relaxed) % CHUNK != CHUNK - 1
    }

    /// Adds an item at the back.
    ///
    /// # Safety
    /// Pushes must not overlap: every earlier push to this queue must have happened before this
    /// one.
    #[inline]
    pub(crate) unsafe fn push(&self, item: T) {
        // Relaxed is enough, because only pushes write this count, and they happened before this
        // one.
        let count = self.back.count.load(Ordering::Relaxed);
        let index = count % CHUNK;
        // SAFETY: the caller has the back end to itself. The consumer reads no slot at or past
        // `count`, and frees a chunk only once its last slot has been published.
        self.back.chunk.with_mut(|chunk| unsafe {
            (**chunk).slots[index].with_mut(|slot| (*slot).write(item));
            if index == CHUNK - 1 {
                let next = Chunk::allocate();
                // Relaxed is enough, because the release store to `count` below publishes this too.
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
    /// Calls must not overlap: every earlier call on this queue must have happened before this one.
    pub(crate) unsafe fn take_all(&self, out: &mut Vec<T>) {
        // Acquire pairs with the store in `push`.
        let end = self.back.count.load(Ordering::Acquire);
        // Relaxed is enough, here and for the store below, because only `take_all` writes this
        // count, and its calls are ordered.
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
                    // Relaxed is enough, because `push` stored this before the count that the load
                    // of `end` acquired.
                    *chunk = Box::from_raw(*chunk).next.load(Ordering::Relaxed);
                }
            });
            count = count.wrapping_add(last - first);
        }
        self.front.count.store(count, Ordering::Relaxed);
    }

    /// Whether every item has been taken. It may wrongly return false while another thread is
    /// taking items, but it never overlooks an item that the calling thread pushed.
    pub(crate) fn is_empty(&self) -> bool {
        // Relaxed pairs with nothing, because the answer gives no access to the items.
        self.back.count.load(Ordering::Relaxed) == self.front.count.load(Ordering::Relaxed)
    }
}

impl<T> Drop for ProducerQueue<T> {
    /// Frees the chunks, and leaks the items in them, since this thread may not be allowed to
    /// release those.
    fn drop(&mut self) {
        // SAFETY: `&mut self` means that nobody is using either end, and the queue owns every chunk
        // from the front one on.
        self.front.chunk.with_mut(|chunk| unsafe {
            while !(*chunk).is_null() {
                // Relaxed is enough, because no other thread can reach the queue any more.
                *chunk = Box::from_raw(*chunk).next.load(Ordering::Relaxed);
            }
        });
    }
}
