//! Whether code outside the runtime may still be using a buffer's memory.
//!
//! Note [Released exports]: a consumer may release an export while its own kernels still read or
//! write the memory. So the block is moved, donated or reused only after a synchronisation of the
//! whole device that began after the release. That is costly, so it starts only when a move, a
//! donation or a free needs it. `device_sync.rs` runs the synchronisations.

use ebbtide_runtime_core::Point;

/// Who besides the runtime has, or has had, a buffer's address.
#[derive(Clone, Default)]
pub(crate) enum Sharing {
    /// No other code has had the address.
    #[default]
    Private,
    /// Other code has an export, or may have work in flight from one that it has released.
    Exported,
    /// All exports are released, and their consumers' work ends at this point.
    Ending(Point),
    /// Other code has a raw pointer, which it may use for as long as the buffer lives.
    ForLife,
}

impl Sharing {
    /// Notes a new export.
    pub(crate) fn begin(&mut self) {
        if !matches!(self, Self::ForLife) {
            *self = Self::Exported;
        }
    }

    /// Whether only the runtime can touch the memory now.
    pub(crate) fn is_over(&self) -> bool {
        match self {
            Self::Private => true,
            Self::Ending(end) => end.is_complete(),
            Self::Exported | Self::ForLife => false,
        }
    }

    /// Ends the sharing of a buffer that has no live export, and whose raw pointers are no longer
    /// valid. Returns the point at which other code's work on it is over, if it was ever shared. It
    /// calls `synchronize` for that point unless a synchronisation has been started already.
    #[inline]
    pub(crate) fn end(self, synchronize: impl FnOnce() -> Point) -> Option<Point> {
        match self {
            Self::Private => None,
            Self::Ending(end) => Some(end),
            Self::Exported | Self::ForLife => Some(synchronize()),
        }
    }
}
