//! A graph's values and kernels, as its builder hands them out.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use super::body::View;
use crate::{DType, Kernel, Result, Source, ValueType, view};

/// An array or token of one [`Graph`](crate::Graph). Reshapes and slices share its memory.
#[derive(Clone)]
pub struct Value {
    /// Stands for the graph.
    pub(super) graph: Arc<()>,
    pub(super) view: View,
}

impl Value {
    /// Its dtype and shape.
    pub fn value_type(&self) -> &ValueType {
        &self.view.value_type
    }

    /// Its dimensions, outermost first.
    pub fn shape(&self) -> &[usize] {
        self.value_type().shape()
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.value_type().dtype()
    }

    /// How many elements it has.
    pub fn size(&self) -> usize {
        self.value_type().size()
    }

    fn part(&self, (value_type, skipped): (ValueType, u64)) -> Self {
        let view =
            View { storage: self.view.storage, offset: self.view.offset + skipped, value_type };
        Self { graph: self.graph.clone(), view }
    }

    /// A view of the same elements with another shape.
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        Ok(self.part((view::reshape(self.value_type(), shape.as_ref())?, 0)))
    }

    /// A view of a range of the leading axis.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(self.part(view::slice(self.value_type(), range)?))
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Value({})", self.view)
    }
}

/// A kernel for [`Graph::launch`](crate::Graph::launch): a loaded [`Kernel`], or a [`Source`] that is
/// compiled with the graph. Clones are one kernel.
#[derive(Clone, Debug)]
pub struct GraphKernel(pub(super) Origin);

#[derive(Clone, Debug)]
pub(super) enum Origin {
    Loaded(Kernel),
    Source(Arc<Source>),
}

impl Origin {
    pub(super) fn address(&self) -> usize {
        match self {
            Self::Loaded(kernel) => Arc::as_ptr(&kernel.0).addr(),
            Self::Source(source) => Arc::as_ptr(source).addr(),
        }
    }
}

impl From<Source> for GraphKernel {
    fn from(source: Source) -> Self {
        Self(Origin::Source(Arc::new(source)))
    }
}

impl From<&Kernel> for GraphKernel {
    fn from(kernel: &Kernel) -> Self {
        Self(Origin::Loaded(kernel.clone()))
    }
}

impl From<&Self> for GraphKernel {
    fn from(kernel: &Self) -> Self {
        kernel.clone()
    }
}
