//! The type of a value that an executable takes, makes or hands to a callback.

use std::fmt;

use crate::contract::shape::Shape;
use crate::contract::{DType, Element, Result};

/// A dtype and a shape, or a token. A token has no data and only orders work; where it has to be an
/// array, it is a `bool[0]`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ValueType {
    dtype: DType,
    shape: Shape,
    token: bool,
}

impl ValueType {
    /// The type of an array. It fails if no such array can exist.
    #[inline]
    pub fn new(dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        Ok(Self { dtype, shape: Shape::new(shape.as_ref(), dtype)?, token: false })
    }

    /// Like [`new`](Self::new), for the dtype of `T`.
    pub fn of<T: Element>(shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::new(T::DTYPE, shape)
    }

    /// The type of a token.
    pub fn token() -> Self {
        Self { token: true, ..Self::of::<bool>([0]).expect("an empty array can exist") }
    }

    /// Whether this is the type of a token.
    pub fn is_token(&self) -> bool {
        self.token
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The dimensions, outermost first.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.shape.dims()
    }

    /// Whether `other` has the same dtype and shape. It is hidden because it only spares Ebbtide's
    /// own hot paths a call of `memcmp`.
    #[inline]
    #[doc(hidden)]
    pub fn has_elements_of(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.shape().iter().eq(other.shape())
    }

    /// How many elements there are.
    #[inline]
    pub fn size(&self) -> usize {
        self.shape.elements()
    }

    /// How many bytes the elements take.
    #[inline]
    pub fn size_in_bytes(&self) -> usize {
        self.size() * self.dtype.size()
    }
}

impl fmt::Display for ValueType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.token { f.write_str("token") } else { write!(f, "{}{:?}", self.dtype, self.shape) }
    }
}

impl fmt::Debug for ValueType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
