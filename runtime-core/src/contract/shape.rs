//! Array shapes, checked once so that arithmetic on their sizes cannot overflow later.

use std::fmt;

use smallvec::SmallVec;

use crate::contract::{DType, Result};
use crate::{ensure, error};

/// The dimensions of a dense, row-major array whose size is known not to overflow.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    dims: SmallVec<[usize; 4]>,
    elements: usize,
}

impl Shape {
    /// The most dimensions that a shape may have, as in NumPy.
    pub(crate) const MAX_RANK: usize = 64;

    /// Checks that an array of `dtype` with these dimensions can exist: its bytes fit in an
    /// `isize`, even with empty dimensions left out, so that no stride overflows either.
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
        Ok(Self { dims: dims.into(), elements: dims.iter().product() })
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

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.dims())
    }
}
