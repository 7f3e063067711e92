//! A manager's lanes, one per seat, in a table that grows without a lock.

use std::marker::PhantomData;
use std::ptr;

use crate::lane::Lane;
use crate::seat::Seat;
use crate::sync::{AtomicPtr, Ordering, const_fn};

const PAGE: usize = if cfg!(ebbtide_loom) { 2 } else { 32 };

/// A page of the table. Pointers go from null to a box once, and then never change.
pub(crate) struct Lanes<T> {
    lanes: [AtomicPtr<Lane<T>>; PAGE],
    more: AtomicPtr<Lanes<T>>,
    items: PhantomData<T>,
}

// SAFETY: a shared table only moves items between threads; it never lends one out.
unsafe impl<T: Send> Sync for Lanes<T> {}

/// The box behind `slot`, if there is one yet.
#[inline]
fn get<B>(slot: &AtomicPtr<B>) -> Option<&B> {
    // SAFETY: a slot owns its box until the table is dropped. Acquire pairs with `install`.
    unsafe { slot.load(Ordering::Acquire).as_ref() }
}

/// Fills `slot`, unless another thread just did.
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

fn uninstall<B>(slot: &mut AtomicPtr<B>) -> Option<Box<B>> {
    // Relaxed: `&mut` means that nothing is shared any more.
    let owned = slot.swap(ptr::null_mut(), Ordering::Relaxed);
    // SAFETY: the slot owned this box, and no longer does.
    (!owned.is_null()).then(|| unsafe { Box::from_raw(owned) })
}

impl<T> Lanes<T> {
    const_fn! {
        pub(crate) fn new() -> Self {
            #[cfg(not(ebbtide_loom))]
            let lanes = [const { AtomicPtr::new(ptr::null_mut()) }; PAGE];
            #[cfg(ebbtide_loom)]
            let lanes = std::array::from_fn(|_| AtomicPtr::new(ptr::null_mut()));
            Self { lanes, more: AtomicPtr::new(ptr::null_mut()), items: PhantomData }
        }
    }

    #[inline]
    fn slot(&self, seat: &Seat) -> &AtomicPtr<Lane<T>> {
        let mut page = self;
        for _ in 0..seat.number() / PAGE {
            page = get(&page.more).unwrap_or_else(|| install(&page.more, Self::new));
        }
        &page.lanes[seat.number() % PAGE]
    }

    #[inline]
    pub(crate) fn push(&self, item: T) {
        match Seat::resting().and_then(|number| get(self.lanes.get(number)?)) {
            // SAFETY: the seat is this thread's, and a push into room calls no other code.
            Some(lane) if lane.has_room() => unsafe { lane.push(item) },
            _ => self.push_seated(item),
        }
    }

    #[inline(never)]
    fn push_seated(&self, item: T) {
        Seat::with(|seat| {
            let slot = self.slot(seat);
            let lane = get(slot).unwrap_or_else(|| install(slot, Lane::new));
            // SAFETY: only this seat pushes to this lane, and passing a seat on synchronises.
            unsafe { lane.push(item) }
        });
    }

    /// Whether something that this thread pushed may still be queued.
    pub(crate) fn has_own_items(&self) -> bool {
        Seat::with(|seat| get(self.slot(seat)).is_some_and(|lane| !lane.is_empty()))
    }

    /// # Safety
    /// Every earlier call must have happened before this one.
    pub(crate) unsafe fn take_all(&self, out: &mut Vec<T>) {
        let pages = std::iter::successors(Some(self), |page| get(&page.more));
        for lane in pages.flat_map(|page| &page.lanes).filter_map(get) {
            // SAFETY: the caller is the only consumer.
            unsafe { lane.take_all(out) }
        }
    }
}

impl<T> Drop for Lanes<T> {
    fn drop(&mut self) {
        self.lanes.iter_mut().for_each(|slot| drop(uninstall(slot)));
        let mut next = uninstall(&mut self.more);
        while let Some(mut page) = next {
            next = uninstall(&mut page.more);
        }
    }
}
