//! Array shapes, checked once so that arithmetic on their sizes cannot overflow later.

use std::fmt;

use smallvec::SmallVec;

use crate::contract::{DType, Result};
use crate::{ensure, error};

/// A shape with up to this many dimensions allocates nothing.
const INLINE_RANK: usize = 4;

/// The dimensions of a dense, row-major array whose size is known not to overflow.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    dims: SmallVec<[usize; INLINE_RANK]>,
    elements: usize,
}

impl Shape {
    /// The most dimensions that a shape may have, as in NumPy.
    pub(crate) const MAX_RANK: usize = 64;

    /// Checks that an array of `dtype` with these dimensions can exist: its bytes fit in an
    /// `isize`, even with empty dimensions left out, so that no stride overflows either.
    #[inline]
    pub(crate) fn new(dims: &[usize], dtype: DType) -> Result<Self> {
        let rank = dims.len();
        let most = Self::MAX_RANK;
        ensure!(rank <= most, LimitExceeded, "a shape has {rank} dimensions; the limit is {most}");
        dims.iter()
            .try_fold(dtype.size(), |bytes, &dim| bytes.checked_mul(dim.max(1)))
            .filter(|&bytes| isize::try_from(bytes).is_ok())
            .ok_or_else(|| {
                let limit = isize::MAX;
                error!(LimitExceeded, "the size of {dtype}{dims:?} overflows {limit} bytes")
            })?;
        Ok(Self { dims: copy_of(dims), elements: dims.iter().product() })
    }

    /// The dimensions, outermost first.
    #[inline]
    pub(crate) fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// The product of the dimensions.
    #[inline]
    pub(crate) fn elements(&self) -> usize {
        self.elements
    }
}

/// A list with `dims`. The usual short one is made with no loop and no call.
#[inline]
fn copy_of(dims: &[usize]) -> SmallVec<[usize; INLINE_RANK]> {
    if dims.len() > INLINE_RANK {
        return SmallVec::from_slice(dims);
    }
    let padded = std::array::from_fn(|axis| dims.get(axis).copied().unwrap_or(0));
    SmallVec::from_buf_and_len(padded, dims.len())
}

impl Clone for Shape {
    #[inline]
    fn clone(&self) -> Self {
        Self { dims: copy_of(&self.dims), elements: self.elements }
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.dims())
    }
}
