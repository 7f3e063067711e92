//! What a collector is given.

use std::{fmt, mem};

use ebbtide_runtime_core::{Frontier, Until, after};

use crate::Block;
use crate::pool::{AfterUnlock, UntypedBlock};

/// Something that the program has finished with, and the device work that may still use it.
///
/// Dropping it is safe too: a block goes back to its pool with its uses, and an owner is dropped once
/// they have completed. Only a collector batches garbage, or can wait for it.
#[must_use = "give it to a collector"]
pub struct Garbage {
    /// This is `None` once a collector has taken the garbage apart.
    payload: Option<Payload>,
    pub(crate) bytes: u64,
    pub(crate) uses: Frontier,
}

pub(crate) enum Payload {
    Block(UntypedBlock),
    /// A value of the user's, whose destructor is user code.
    Owner(Box<dyn Send>),
}

impl Payload {
    /// See [`UntypedBlock::mark_dropped`].
    pub(crate) fn mark_dropped(&mut self) -> Option<AfterUnlock> {
        match self {
            Self::Block(untyped) => untyped.mark_dropped(),
            Self::Owner(_) => None,
        }
    }
}

impl Garbage {
    /// A block, to be returned to its pool.
    #[inline]
    pub fn block<S>(block: Block<S>, uses: Frontier) -> Self {
        Self { bytes: block.size(), payload: Some(Payload::Block(block.into_untyped())), uses }
    }

    /// Any value that owns `bytes` of memory, to be dropped once `uses` have completed.
    pub fn owner(owner: impl Send + 'static, bytes: u64, uses: Frontier) -> Self {
        Self { payload: Some(Payload::Owner(Box::new(owner))), bytes, uses }
    }

    /// A closure, to be called once `uses` have completed.
    pub(crate) fn closure(closure: impl FnOnce() + Send + 'static, uses: Frontier) -> Self {
        struct OnDrop<F: FnOnce()>(Option<F>);
        impl<F: FnOnce()> Drop for OnDrop<F> {
            fn drop(&mut self) {
                if let Some(closure) = self.0.take() {
                    closure();
                }
            }
        }
        Self::owner(OnDrop(Some(closure)), 0, uses)
    }

    /// See [`UntypedBlock::mark_dropped`].
    pub(crate) fn mark_dropped(&mut self) -> Option<AfterUnlock> {
        self.payload.as_mut()?.mark_dropped()
    }

    /// Takes it apart. The caller must not release the payload before its uses allow.
    #[inline]
    pub(crate) fn into_parts(mut self) -> (Payload, Frontier) {
        (self.payload.take().expect("it is taken only here"), mem::take(&mut self.uses))
    }
}

impl Drop for Garbage {
    #[inline]
    fn drop(&mut self) {
        if let Some(payload) = self.payload.take() {
            release_uncollected(payload, mem::take(&mut self.uses));
        }
    }
}

/// Releases garbage that was dropped without being given to a collector.
///
/// In a forked child nothing completes and any lock may be held, so inherited garbage is leaked.
#[cold]
fn release_uncollected(payload: Payload, mut uses: Frontier) {
    uses.prune();
    let inherited = uses.iter().any(|it| !it.timeline().workers().generation().is_current());
    match payload {
        Payload::Block(untyped) if !inherited && !untyped.is_inherited() => untyped.free(uses),
        Payload::Owner(owner) if uses.is_empty() => drop(owner),
        Payload::Owner(owner) if !inherited => {
            let workers = uses[0].timeline().workers().clone();
            // A timeline drops its waiting actions when it is dropped, which would drop the owner
            // early. So the action owns `uses`, and keeps their timelines alive.
            after(&uses.clone(), Until::Complete, move || workers.spawn(|| drop((owner, uses))));
        }
        payload => mem::forget(payload),
    }
}

impl fmt::Debug for Garbage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Garbage({} bytes, {:?})", self.bytes, self.uses)
    }
}
