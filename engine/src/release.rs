//! Giving up a buffer's memory when the buffer is deleted or dropped.
//!
//! Nothing here blocks. The memory goes to a collector or a pool together with the work that still
//! uses it, and they keep it from being reused too early.

use std::mem;

use ebbtide_gc::Garbage;
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::sync::{MutexGuard, Ordering};
use ebbtide_runtime_core::{Frontier, Reach};

use crate::buffer::{Backing, Buffer, BufferState, HostCopy};
use crate::support::Sharing;

/// What has to be dealt with when a buffer gives up its memory.
struct Remains<D: Driver> {
    backing: Backing<D>,
    /// The work that may still touch the memory.
    uses: Frontier,
    sharing: Sharing,
    host_copy: Option<Box<HostCopy<D>>>,
}

impl<D: Driver> Remains<D> {
    #[inline(always)]
    fn take(state: &mut BufferState<D>) -> Self {
        Self {
            backing: mem::replace(&mut state.backing, Backing::Nothing),
            uses: mem::take(&mut state.hazards).into_uses(),
            sharing: mem::take(&mut state.sharing),
            host_copy: state.host_copy.take(),
        }
    }
}

impl<D: Driver> Buffer<D> {
    /// Refuses all further uses of the buffer, and gives up its memory unless an export pins it.
    #[inline]
    pub(crate) fn mark_deleted(&self) {
        let mut state = self.lock();
        state.deleted = true;
        self.discard_if_unused(state);
    }

    /// Gives up the memory if the buffer is deleted and no export pins it. `state` is this buffer's
    /// lock, which is released before the memory is handed on.
    pub(crate) fn discard_if_unused(&self, mut state: MutexGuard<'_, BufferState<D>>) {
        if state.deleted && state.pins == 0 {
            let remains = Remains::take(&mut state);
            drop(state);
            self.discard(remains);
        }
    }

    #[inline(always)]
    fn discard(&self, remains: Remains<D>) {
        let Remains { backing, mut uses, sharing, host_copy } = remains;
        if matches!(backing, Backing::Nothing) {
            return;
        }
        if let Some(copy) = host_copy {
            copy.block.free(uses.clone());
        }
        // Other code's kernels may still use memory that was shared, if the device can reach it at
        // all. See Note [Released exports] in `support/sharing.rs`.
        let synchronize = || (self.reach != Reach::None).then(|| self.after_foreign_work());
        if let Some(ends) = sharing.end(synchronize) {
            uses.join(&ends);
        }
        match backing {
            Backing::Pooled(block) => {
                self.runtime.known_space(self.memory).collector.add(Garbage::block(block, uses));
            }
            Backing::Spilled(block) => {
                self.move_stats().spilled.fetch_sub(self.len, Ordering::SeqCst);
                block.free(uses);
            }
            Backing::Staging(block) => block.free(uses),
            Backing::Imported(owner) => self.runtime.owners.add(Garbage::owner(owner, 0, uses)),
            Backing::Nothing => {}
        }
        self.runtime.free_if_closed();
    }
}

impl<D: Driver> Drop for Buffer<D> {
    fn drop(&mut self) {
        // Nobody else can reach the buffer, so it needs no lock. An export would have kept it alive.
        let remains = Remains::take(self.state_mut());
        self.discard(remains);
    }
}
