//! Deciding when a collect is due, and calling the wake hook.
//!
//! Each add has a weight, and a collect is due once the weight added since the last one reaches the
//! threshold. Apart from that, the first urgent add after a collect calls the hook. One atomic, the
//! *state*, records both.
//!
//! Note [No lost wake-up]: a producer publishes its item, fences, and then reads the state. A
//! collector resets the state, fences, and then takes the items. So either the collector takes the
//! item, or the producer sees the reset and signals again. Once a collect is due and the hook has
//! been called, producers only read the state, so they do not contend for its cache line.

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
/// The bits above [`WOKEN`] count the weight that is still missing until a collect is due. This is
/// one unit of weight in those bits.
const UNIT: isize = 2;
/// Keeps the count clear of overflow on 32-bit targets.
const MAX_THRESHOLD: u32 = 1 << 28;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Urgency {
    Urgent,
    Lazy,
}

/// The alignment keeps the state, which every add reads, off the cache lines of the manager's other
/// fields.
#[repr(align(128))]
pub(crate) struct Signal {
    state: AtomicIsize,
    /// The value that the state is reset to by a collect, which encodes the threshold.
    fresh: AtomicIsize,
    hook: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Signal {
    const_fn! {
        pub(crate) fn new() -> Self {
            let fresh = DEFAULT_THRESHOLD as isize * UNIT;
            Self {
                state: AtomicIsize::new(fresh),
                fresh: AtomicIsize::new(fresh),
                hook: OnceLock::new(),
            }
        }
    }

    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        // Relaxed pairs with nothing: the answer is only a hint, and a collect that follows it has
        // its own fence, in `reset`.
        self.state.load(Ordering::Relaxed) < UNIT
    }

    /// Accounts for items that this thread has just published.
    #[inline]
    pub(crate) fn added(&self, urgency: Urgency) {
        full_fence();
        // Relaxed is enough, because the fence above pairs with the one in `reset`. See
        // Note [No lost wake-up].
        let state = self.state.load(Ordering::Relaxed);
        if state >= UNIT {
            let weight = if urgency == Urgency::Urgent { URGENT_WEIGHT } else { LAZY_WEIGHT };
            self.state.fetch_sub(weight as isize * UNIT, Ordering::SeqCst);
        }
        if urgency == Urgency::Urgent && state & WOKEN == 0 {
            self.wake();
        }
    }

    /// Calls the hook, unless another producer has done so since the last collect.
    #[cold]
    fn wake(&self) {
        if self.state.fetch_or(WOKEN, Ordering::SeqCst) & WOKEN == 0
            && let Some(hook) = self.hook.get()
        {
            hook();
        }
    }

    /// Resets the weight and the [`WOKEN`] bit. The caller must hold the collectors' lock, and take
    /// the items next.
    pub(crate) fn reset(&self) {
        // Relaxed is enough, because `fresh` changes only under the collectors' lock, which the
        // caller holds.
        self.state.swap(self.fresh.load(Ordering::Relaxed), Ordering::SeqCst);
        full_fence();
    }

    /// Changes the threshold, also for the weight that has been added already. The caller must hold
    /// the collectors' lock.
    pub(crate) fn set_threshold(&self, threshold: u32) {
        let fresh = threshold.clamp(1, MAX_THRESHOLD) as isize * UNIT;
        let change = fresh - self.fresh.swap(fresh, Ordering::SeqCst);
        // Weight is not counted past the threshold, so a collect that is due has to stay due.
        let _ = self.state.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |state| {
            (state >= UNIT).then_some(state + change)
        });
    }

    /// Installs the hook, unless there is one, and calls it at once if an urgent item is waiting.
    pub(crate) fn set_hook(&self, hook: Box<dyn Fn() + Send + Sync>) -> bool {
        let installed = self.hook.set(hook).is_ok();
        // This reads the state with a read-modify-write, which is ordered with the one in `wake`.
        // So either it sees the bit that a producer set, or that producer sees the hook.
        if installed
            && self.state.fetch_or(0, Ordering::SeqCst) & WOKEN != 0
            && let Some(hook) = self.hook.get()
        {
            hook();
        }
        installed
    }
}
