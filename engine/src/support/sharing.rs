//! Whether code outside the runtime may still be using a buffer's memory.
//!
//! Note [Released exports]: a consumer may release an export while its own kernels still read or
//! write the memory. So the block is moved, donated or reused only after a synchronisation of the
//! whole device that began after the release. That is costly, so it starts only when a move, a
//! donation or a free needs it. `device_sync.rs` runs the synchronisations.
//!
//! A consumer spares the synchronisation by releasing the export on a stream, whose point then
//! stands for its work. The stream that an export was made for cannot serve: by the release it may
//! have been destroyed, and the consumer may have used others. A synchronisation does not replace such
//! points: the CPU's does nothing, and memory that the device cannot reach gets none.

use std::mem;

use ebbtide_runtime_core::{Frontier, Point};

/// What other code may be doing with a buffer's address, besides through its live exports. Each
/// state has the points at which those consumers' work ends that have said so.
#[derive(Clone, Default)]
pub(crate) enum Sharing {
    /// No other code has had the address.
    #[default]
    Private,
    /// There is no other work than that.
    Ending(Box<Frontier>),
    /// Other code may have work in flight anywhere on the device, from an export that it dropped.
    Unbounded(Box<Frontier>),
    /// Other code has a raw pointer, which it may use for as long as the buffer lives.
    ForLife(Box<Frontier>),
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
        let state = match self {
            Self::ForLife(_) => Self::ForLife,
            Self::Ending(_) if end.is_some() => Self::Ending,
            _ => Self::Unbounded,
        };
        *self = state(self.take_ends_with(end.unwrap_or_default()));
    }

    /// Notes that other code has been given a raw pointer.
    pub(crate) fn share_for_life(&mut self) {
        *self = Self::ForLife(self.take_ends_with(&[]));
    }

    /// Notes that the device has been asked to synchronise, which it has done at `point`.
    pub(crate) fn bound(&mut self, point: Point) {
        *self = Self::Ending(self.take_ends_with(&[point]));
    }

    /// Takes the points that have not completed, and adds `more`.
    fn take_ends_with(&mut self, more: &[Point]) -> Box<Frontier> {
        let mut ends = match mem::take(self) {
            Self::Private => Box::default(),
            Self::Ending(ends) | Self::Unbounded(ends) | Self::ForLife(ends) => ends,
        };
        ends.prune();
        ends.join(more);
        ends
    }

    /// Whether only the runtime and the live exports can touch the memory now.
    pub(crate) fn is_over(&self) -> bool {
        match self {
            Self::Private => true,
            Self::Ending(ends) => ends.is_complete(),
            Self::Unbounded(_) | Self::ForLife(_) => false,
        }
    }

    /// Ends the sharing of a buffer that has no live export, and whose raw pointers are no longer
    /// valid. Returns the points at which other code's work on it is over, if it was ever shared.
    /// Unless those are known already, it calls `synchronize`, which gives a point if one is needed.
    #[inline]
    pub(crate) fn end(self, synchronize: impl FnOnce() -> Option<Point>) -> Option<Frontier> {
        match self {
            Self::Private => None,
            Self::Ending(ends) => Some(*ends),
            Self::Unbounded(mut ends) | Self::ForLife(mut ends) => {
                ends.join(synchronize().as_slice());
                Some(*ends)
            }
        }
    }
}
