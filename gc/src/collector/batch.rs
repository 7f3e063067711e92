//! The batch: garbage that waits until there is enough of it, or until the program goes idle.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use ebbtide_runtime_core::catch_panic;
use ebbtide_runtime_core::sync::{MutexGuard, Ordering};

use super::{Shared, State};
use crate::{Garbage, Threshold};

/// The encoded threshold that no batch ever reaches.
const OFF: u64 = u64::MAX;

/// Encodes a threshold as one word, so that it can be read atomically. The word is 0 if nothing is
/// batched, and [`OFF`] if garbage waits for an explicit collect.
pub(super) fn encode(threshold: Threshold) -> u64 {
    match threshold {
        Threshold::Bytes(0 | 1) => 0,
        Threshold::Bytes(bytes) => bytes.min(OFF - 1),
        Threshold::Off => OFF,
    }
}

#[derive(Default)]
pub(super) struct Batch {
    items: Vec<Garbage>,
    bytes: u64,
    /// The number of items ever added. The idle timer compares it before and after its sleep.
    additions: u64,
    timer_running: bool,
}

impl Shared {
    /// Adds garbage to the batch. A batch that reaches the threshold is released; a smaller one
    /// starts the idle timer.
    pub(super) fn gather(self: &Arc<Self>, mut garbage: Garbage) {
        let mut state = self.state.lock();
        let after_unlock = garbage.mark_dropped();
        let batch = &mut state.batch;
        batch.bytes = batch.bytes.saturating_add(garbage.bytes);
        batch.additions += 1;
        batch.items.push(garbage);
        // The threshold is read under the lock, so that if it changes later, the flush that follows
        // the change finds this item.
        match self.threshold.load(Ordering::SeqCst) {
            threshold if batch.bytes >= threshold => self.detach(state),
            threshold if threshold == OFF || mem::replace(&mut batch.timer_running, true) => {
                drop(state);
            }
            _ => {
                drop(state);
                let shared = self.clone();
                self.options.workers.spawn(move || shared.flush_when_idle());
            }
        }
        after_unlock.into_iter().for_each(|it| it.finish(&self.options.workers));
    }

    /// Releases the batch, and lets the idle timer's thread end.
    pub(super) fn flush(self: &Arc<Self>) {
        let state = self.state.lock();
        if state.batch.timer_running {
            self.flushed.notify_all();
        }
        self.detach(state);
    }

    /// The idle timer, which releases the batch once nothing has been added for a while. It runs
    /// only while there is a batch, so an idle collector makes no wake-ups.
    fn flush_when_idle(self: &Arc<Self>) {
        let mut state = self.state.lock();
        while !state.batch.items.is_empty() && self.threshold.load(Ordering::SeqCst) != OFF {
            let additions = state.batch.additions;
            let since = Instant::now();
            state = self.flushed.wait(state, Some(self.options.idle_after));
            if state.batch.additions == additions && since.elapsed() >= self.options.idle_after {
                state.batch.timer_running = false;
                return self.detach(state);
            }
        }
        state.batch.timer_running = false;
    }

    /// Takes the items out of the batch, unlocks, and releases them. Their entry in the table is
    /// made under the same lock, so that a wait cannot miss them. See Note [Outstanding].
    fn detach(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        if state.batch.items.is_empty() {
            return;
        }
        let items = mem::take(&mut state.batch.items);
        state.batch.bytes = 0;
        let sorting = self.begin_sorting(&mut state);
        drop(state);
        self.release_batch(sorting, items);
    }

    #[inline]
    pub(super) fn before_release(&self) {
        if let Some(hook) = &self.options.before_release {
            // If the user's hook panics, the panic hook reports that, and the garbage must still be
            // released.
            let _ = catch_panic(&**hook);
        }
    }
}
