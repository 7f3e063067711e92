//! Counting memory that something other than an array holds: an export, or the runtime itself.
//!
//! The backend allocates constants, scratch memory and staging deep inside a call, where it knows
//! nothing of the user's program. So the facade wraps such a call in [`Traceback::charge`], which
//! leaves the call site in a thread-local. When the backend then reports an allocation, the
//! `observer` module reads that site and makes a [`BufferCharge`] for it.

use std::cell::Cell;
use std::sync::{Arc, Weak};

use ebbtide_runtime_core::client::Buffer;
use ebbtide_runtime_core::observer::CallSite;
use ebbtide_runtime_core::process::Uninherited;

use super::{BufferInfo, Profiler, Traceback};
use crate::registry::Slot;

// The site of the innermost `Traceback::charge` that this thread is in.
ebbtide_runtime_core::local!(CHARGED: Cell<Option<Traceback>> = Cell::new(None));

/// Keeps a buffer counted in profiles until this is dropped, even if the buffer is deleted.
pub(crate) struct BufferCharge {
    pub(super) info: BufferInfo,
    /// A buffer's address is its id. This weak reference keeps the address reserved, so that no
    /// later buffer can get the same id while the charge lives.
    buffer: Weak<dyn Buffer>,
    profiler: Uninherited<Arc<Profiler>>,
    slot: Slot,
}

impl BufferCharge {
    pub(crate) fn new(
        profiler: &Arc<Profiler>,
        info: BufferInfo,
        buffer: Weak<dyn Buffer>,
    ) -> Arc<Self> {
        let owner = Uninherited::new(profiler.clone());
        let charge = profiler.charges.create(|slot| Self { info, buffer, profiler: owner, slot });
        // Register first, and only then look for a recording. See Note [No missed array].
        if let Some(recorder) = profiler.recorder() {
            recorder.add_charge(&charge);
        }
        charge
    }

    /// A number that no other live charge or view has.
    pub(super) fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Identifies the buffer. It equals `View::buffer_id` for the views of that buffer.
    pub(super) fn buffer_id(&self) -> usize {
        self.buffer.as_ptr().addr()
    }

    pub(super) fn is_spilled(&self) -> bool {
        self.buffer.upgrade().is_some_and(|buffer| buffer.is_spilled())
    }
}

impl Drop for BufferCharge {
    fn drop(&mut self) {
        // A forked child must not take the locks of an inherited profiler.
        let Ok(profiler) = self.profiler.get() else { return };
        profiler.charges.remove(self.slot);
        if let Some(recorder) = profiler.recorder() {
            recorder.update(|log| log.buffers.remove_charge(self));
        }
    }
}

impl Traceback {
    /// Runs `body`, and counts the memory that the runtime takes for it as made at this site. That
    /// includes memory taken later on another thread, to which a [`ChargedSite`] carries the site.
    #[inline]
    pub(crate) fn charge<R>(&self, body: impl FnOnce() -> R) -> R {
        /// Puts the outer site back, even if `body` panics.
        struct Restore(Option<Traceback>);
        impl Drop for Restore {
            fn drop(&mut self) {
                let _ = CHARGED.try_with(|slot| slot.set(self.0.take()));
            }
        }
        let _restore = CHARGED.try_with(|slot| Restore(slot.replace(Some(self.clone()))));
        body()
    }

    /// The site of the innermost [`charge`](Self::charge) that this thread is in, if any.
    pub(super) fn being_charged() -> Option<Self> {
        let copy = |slot: &Cell<Option<Self>>| slot.take().inspect(|it| slot.set(Some(it.clone())));
        CHARGED.try_with(copy).ok()?
    }
}

/// A call site that the backend keeps, to charge work that another of its threads does later.
///
/// This wrapper keeps the backend's [`CallSite`] trait out of `Traceback`'s public API.
pub(super) struct ChargedSite(pub(super) Traceback);

impl CallSite for ChargedSite {
    fn enter(&self, body: &mut dyn FnMut()) {
        self.0.charge(body);
    }
}
