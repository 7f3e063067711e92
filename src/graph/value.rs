//! The handles that a [`Graph`](crate::Graph)'s methods take: its values, and its kernels.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use crate::{DType, Kernel, Result, Source, Symbol, ValueType};

/// An array or a token of one [`Graph`](crate::Graph). Its views share its memory.
// This is a wrapper and not a re-export, because Rust's coherence rules let `Arg` convert both from
// every `Element` and from `&Value` only if `Value` is a type of this crate.
#[derive(Clone)]
pub struct Value(pub(super) ebbtide_program::Value);

impl Value {
    /// The value's dtype and shape.
    pub fn value_type(&self) -> &ValueType {
        self.0.value_type()
    }

    /// The value's dimensions, outermost first. If its length varies, this has the greatest.
    pub fn shape(&self) -> &[usize] {
        self.value_type().shape()
    }

    /// The type of the value's elements.
    pub fn dtype(&self) -> DType {
        self.value_type().dtype()
    }

    /// How many elements the value has.
    pub fn size(&self) -> usize {
        self.value_type().size()
    }

    /// A view of the same elements with another shape.
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        self.0.reshape(shape).map(Self)
    }

    /// A view of a range of the leading axis.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self)
    }

    /// A view of `rows` positions of the leading axis from `start` on, where either may be a
    /// [`Symbol`]. It must lie within that axis even if both have their greatest values.
    ///
    /// Launches, copies and fills take such a view. If `rows` varies, no further view can be made
    /// of it, and it cannot be a result.
    pub fn slice_at(&self, start: impl Into<Symbol>, rows: impl Into<Symbol>) -> Result<Self> {
        self.0.slice_at(&start.into().0, &rows.into().0).map(Self)
    }

    /// A view of the same bytes as elements of `dtype`. The last axis grows or shrinks by the ratio
    /// of the elements' sizes.
    ///
    /// The value must start at a multiple of the new size. So must the array that an execution is
    /// given for it, if it is a part of a parameter or a held array.
    pub fn view(&self, dtype: DType) -> Result<Self> {
        self.0.view(dtype).map(Self)
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A kernel for [`Graph::launch`](crate::Graph::launch): a loaded [`Kernel`], or a [`Source`] that
/// is compiled with the graph. Clones count as one kernel, which a graph compiles and stores once.
#[derive(Clone, Debug)]
pub struct GraphKernel(pub(super) KernelOrigin);

#[derive(Clone, Debug)]
pub(super) enum KernelOrigin {
    Loaded(Kernel),
    Source(Arc<Source>),
}

impl KernelOrigin {
    /// A number that clones share, and that no other kernel has while this one is alive.
    pub(super) fn id(&self) -> usize {
        match self {
            Self::Loaded(kernel) => kernel.id(),
            Self::Source(source) => Arc::as_ptr(source).addr(),
        }
    }
}

impl From<Source> for GraphKernel {
    fn from(source: Source) -> Self {
        Self(KernelOrigin::Source(Arc::new(source)))
    }
}

impl From<&Kernel> for GraphKernel {
    fn from(kernel: &Kernel) -> Self {
        Self(KernelOrigin::Loaded(kernel.clone()))
    }
}

impl From<&Self> for GraphKernel {
    fn from(kernel: &Self) -> Self {
        kernel.clone()
    }
}
