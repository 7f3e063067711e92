//! Whether code outside the runtime may still be using a buffer's memory.
//!
//! Note [Released exports]: a consumer may release an export while its own kernels still read or
//! write the memory. So the block is moved, donated or reused only after a synchronisation of the
//! whole device that began after the release. That is costly, so it starts only when a move, a
//! donation or a free needs it. `device_sync.rs` runs the synchronisations.
//!
//! A consumer spares the synchronisation by releasing the export on a stream, whose point then
//! stands for its work. The stream that an export was made for cannot serve: by the release it may
//! have been destroyed, and the consumer may have used others.

use ebbtide_runtime_core::{Frontier, Point};

/// What other code may be doing with a buffer's address, besides through its live exports.
#[derive(Clone, Default)]
pub(crate) enum Sharing {
    /// No other code has had the address.
    #[default]
    Private,
    /// The work of the released exports' consumers ends at these points.
    Ending(Box<Frontier>),
    /// Other code may have work in flight anywhere on the device, from an export that it released.
    Unbounded,
    /// Other code has a raw pointer, which it may use for as long as the buffer lives.
    ForLife,
}

impl Sharing {
    /// Notes a new export.
    pub(crate) fn begin(&mut self) {
        if matches!(self, Self::Private) {
            *self = Self::Ending(Box::default());
        }
    }

    /// Notes the release of an export, whose consumer's work ends at `end` if that is known.
    pub(crate) fn release(&mut self, end: Option<&[Point]>) {
        match (&mut *self, end) {
            (Self::Ending(ends), Some(end)) => {
                ends.prune();
                ends.join(end);
            }
            (Self::ForLife, _) => {}
            _ => *self = Self::Unbounded,
        }
    }

    /// The state once the device has been asked to synchronise, which it has done at `point`.
    pub(crate) fn until(point: Point) -> Self {
        Self::Ending(Box::new(point.into()))
    }

    /// Whether only the runtime and the live exports can touch the memory now.
    pub(crate) fn is_over(&self) -> bool {
        match self {
            Self::Private => true,
            Self::Ending(ends) => ends.is_complete(),
            Self::Unbounded | Self::ForLife => false,
        }
    }

    /// Ends the sharing of a buffer that has no live export, and whose raw pointers are no longer
    /// valid. Returns the points at which other code's work on it is over, if it was ever shared.
    /// Unless those are known already, it calls `synchronize` for one.
    #[inline]
    pub(crate) fn end(self, synchronize: impl FnOnce() -> Point) -> Option<Frontier> {
        match self {
            Self::Private => None,
            Self::Ending(ends) => Some(*ends),
            Self::Unbounded | Self::ForLife => Some(synchronize().into()),
        }
    }
}
