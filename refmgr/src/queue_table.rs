//! A manager's queues, one for each producer id, in a table that grows without a lock.

use std::marker::PhantomData;
use std::ptr;

use crate::producer_id::ProducerId;
use crate::queue::ProducerQueue;
use crate::sync::{AtomicPtr, Ordering, const_fn};

/// How many queues one page of the table has. Models use few, so that they reach a second page.
const PAGE: usize = if cfg!(ebbtide_loom) { 2 } else { 32 };

/// One page of the table, and through `more` all the later pages. While the table is shared, each
/// pointer changes only once, from null to a box.
pub(crate) struct QueueTable<T> {
    /// The queue of each id on this page, which is made by that id's first push.
    queues: [AtomicPtr<ProducerQueue<T>>; PAGE],
    more: AtomicPtr<QueueTable<T>>,
    items: PhantomData<T>,
}

// SAFETY: a shared table only moves items between threads; it never lends one out.
unsafe impl<T: Send> Sync for QueueTable<T> {}

/// The box behind `slot`, if there is one yet.
#[inline]
fn get<B>(slot: &AtomicPtr<B>) -> Option<&B> {
    // SAFETY: a slot owns its box until the table is dropped. Acquire pairs with the exchange in
    // `install`, so the box's contents are visible.
    unsafe { slot.load(Ordering::Acquire).as_ref() }
}

/// Fills `slot` with a new box, unless another thread has just done so, and returns whichever box
/// is there.
#[cold]
fn install<B>(slot: &AtomicPtr<B>, make: fn() -> B) -> &B {
    let ours = Box::into_raw(Box::new(make()));
    match slot.compare_exchange(ptr::null_mut(), ours, Ordering::SeqCst, Ordering::SeqCst) {
        // SAFETY: the slot now owns the box, until the table is dropped.
        Ok(_) => unsafe { &*ours },
        // SAFETY: no other thread has seen our box, and the slot owns the other one.
        Err(theirs) => unsafe {
            drop(Box::from_raw(ours));
            &*theirs
        },
    }
}

/// Takes the box out of `slot`, if it has one.
fn uninstall<B>(slot: &mut AtomicPtr<B>) -> Option<Box<B>> {
    // Relaxed is enough, because `&mut` means that no other thread can reach the slot.
    let owned = slot.swap(ptr::null_mut(), Ordering::Relaxed);
    // SAFETY: the slot owned this box, and no longer does.
    (!owned.is_null()).then(|| unsafe { Box::from_raw(owned) })
}

impl<T> QueueTable<T> {
    const_fn! {
        pub(crate) fn new() -> Self {
            #[cfg(not(ebbtide_loom))]
            let queues = [const { AtomicPtr::new(ptr::null_mut()) }; PAGE];
            #[cfg(ebbtide_loom)]
            let queues = std::array::from_fn(|_| AtomicPtr::new(ptr::null_mut()));
            Self { queues, more: AtomicPtr::new(ptr::null_mut()), items: PhantomData }
        }
    }

    /// The slot of the queue for `id`. It adds pages to the table as needed.
    #[inline]
    fn slot(&self, id: &ProducerId) -> &AtomicPtr<ProducerQueue<T>> {
        let mut page = self;
        for _ in 0..id.number() / PAGE {
            page = get(&page.more).unwrap_or_else(|| install(&page.more, Self::new));
        }
        &page.queues[id.number() % PAGE]
    }

    /// Adds an item to this thread's queue. The fast path is for an id on the first page, whose
    /// queue exists and need not allocate.
    #[inline]
    pub(crate) fn push(&self, item: T) {
        match ProducerId::idle_number().and_then(|number| get(self.queues.get(number)?)) {
            // SAFETY: this thread owns the id, so no other pushes to this queue. A push that has
            // room calls no other code, so no nested push can interrupt it.
            Some(queue) if queue.has_room() => unsafe { queue.push(item) },
            _ => self.push_slow(item),
        }
    }

    #[inline(never)]
    fn push_slow(&self, item: T) {
        ProducerId::with(|id| {
            let slot = self.slot(id);
            let queue = get(slot).unwrap_or_else(|| install(slot, ProducerQueue::new));
            // SAFETY: only the owner of this id pushes to this queue, and an id passes between
            // threads with release and acquire, so every earlier push happened before this one.
            unsafe { queue.push(item) }
        });
    }

    /// Whether something that this thread pushed may still be queued.
    pub(crate) fn has_own_items(&self) -> bool {
        ProducerId::with(|id| get(self.slot(id)).is_some_and(|queue| !queue.is_empty()))
    }

    /// Moves the published items of every queue to `out`.
    ///
    /// # Safety
    /// Calls must not overlap: every earlier call on this table must have happened before this one,
    /// as it has if all are made under one lock.
    pub(crate) unsafe fn take_all(&self, out: &mut Vec<T>) {
        let pages = std::iter::successors(Some(self), |page| get(&page.more));
        for queue in pages.flat_map(|page| &page.queues).filter_map(get) {
            // SAFETY: the caller promises that every earlier call happened before this one, and
            // only this function takes from the queues.
            unsafe { queue.take_all(out) }
        }
    }
}

impl<T> Drop for QueueTable<T> {
    fn drop(&mut self) {
        self.queues.iter_mut().for_each(|slot| drop(uninstall(slot)));
        // The later pages are dropped in a loop, since recursion could overflow the stack.
        let mut next = uninstall(&mut self.more);
        while let Some(mut page) = next {
            next = uninstall(&mut page.more);
        }
    }
}
