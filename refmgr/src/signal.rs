//! When a collect is due, and who is told.
//!
//! Note [No lost wake-up]: a producer publishes, fences, then reads the state; a collector resets
//! the state, fences, then takes the items. So either the collector takes the item, or the producer
//! sees the reset and signals again. Once a collect is due and signalled, producers only read the
//! state, which is why they do not contend.

use std::sync::OnceLock;

use crate::sync::{AtomicIsize, Ordering, const_fn, full_fence};

/// What one call of [`add`](crate::RefManager::add) or `add_all` weighs.
const URGENT_WEIGHT: u32 = 100;
/// What one call of [`add_lazy`](crate::RefManager::add_lazy) or `add_all_lazy` weighs.
const LAZY_WEIGHT: u32 = 1;
/// The weight from which [`maybe_collect`](crate::RefManager::maybe_collect) collects at first.
const DEFAULT_THRESHOLD: u32 = 100;

/// The state's low bit: an urgent item has arrived since the last collect.
const WOKEN: isize = 1;
/// The rest of the state counts the weight that is missing until a collect is due, in these units.
const UNIT: isize = 2;
/// Keeps the count clear of overflow on 32-bit targets.
const MAX_THRESHOLD: u32 = 1 << 28;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Urgency {
    Urgent,
    Lazy,
}

#[repr(align(128))]
pub(crate) struct Signal {
    state: AtomicIsize,
    /// The state just after a collect.
    fresh: AtomicIsize,
    hook: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Signal {
    const_fn! {
        pub(crate) fn new() -> Self {
            let fresh = DEFAULT_THRESHOLD as isize * UNIT;
            let (state, fresh) = (AtomicIsize::new(fresh), AtomicIsize::new(fresh));
            Self { state, fresh, hook: OnceLock::new() }
        }
    }

    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        // Relaxed: a hint, which `reset` follows up with a fence.
        self.state.load(Ordering::Relaxed) < UNIT
    }

    /// Accounts for items that this thread has just published.
    #[inline]
    pub(crate) fn added(&self, urgency: Urgency) {
        full_fence();
        // Relaxed: the fence pairs with the one in `reset`. See Note [No lost wake-up].
        let state = self.state.load(Ordering::Relaxed);
        if state >= UNIT {
            let weight = if urgency == Urgency::Urgent { URGENT_WEIGHT } else { LAZY_WEIGHT };
            self.state.fetch_sub(weight as isize * UNIT, Ordering::SeqCst);
        }
        if urgency == Urgency::Urgent && state & WOKEN == 0 {
            self.wake();
        }
    }

    #[cold]
    fn wake(&self) {
        if self.state.fetch_or(WOKEN, Ordering::SeqCst) & WOKEN == 0
            && let Some(hook) = self.hook.get()
        {
            hook();
        }
    }

    /// Starts counting afresh. The caller holds the collectors' lock and takes the items next.
    pub(crate) fn reset(&self) {
        // Relaxed: `fresh` changes only under the collectors' lock.
        self.state.swap(self.fresh.load(Ordering::Relaxed), Ordering::SeqCst);
        full_fence();
    }

    /// The caller holds the collectors' lock.
    pub(crate) fn set_threshold(&self, threshold: u32) {
        let fresh = threshold.clamp(1, MAX_THRESHOLD) as isize * UNIT;
        let change = fresh - self.fresh.swap(fresh, Ordering::SeqCst);
        // Weight is not counted past the threshold, so a collect that is due has to stay due.
        let _ = self.state.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |state| {
            (state >= UNIT).then_some(state + change)
        });
    }

    pub(crate) fn set_hook(&self, hook: Box<dyn Fn() + Send + Sync>) -> bool {
        let installed = self.hook.set(hook).is_ok();
        // A read-modify-write: either it sees a producer's flag or that producer sees the hook.
        if installed
            && self.state.fetch_or(0, Ordering::SeqCst) & WOKEN != 0
            && let Some(hook) = self.hook.get()
        {
            hook();
        }
        installed
    }
}
