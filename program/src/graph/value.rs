//! The handles by which a graph's builder refers to its values.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use super::body::View;
use crate::{Result, Scalar, ValueType, view};

/// An array or a token of one [`Graph`](crate::Graph). Its reshapes and slices share its memory.
#[derive(Clone)]
pub struct Value {
    /// The identity of the graph that declared the value.
    pub(super) graph: Arc<()>,
    pub(super) view: View,
}

impl Value {
    /// The value's dtype and shape.
    pub fn value_type(&self) -> &ValueType {
        &self.view.value_type
    }

    /// A view of the same elements with another shape.
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        Ok(self.part(view::reshape(self.value_type(), shape.as_ref())?, 0))
    }

    /// A view of a range of the leading axis.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (value_type, skipped_bytes) = view::slice(self.value_type(), range)?;
        Ok(self.part(value_type, skipped_bytes))
    }

    fn part(&self, value_type: ValueType, skipped_bytes: u64) -> Self {
        let offset = self.view.offset + skipped_bytes;
        let view = View { storage: self.view.storage, offset, value_type };
        Self { graph: self.graph.clone(), view }
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Value({})", self.view)
    }
}

/// One argument of [`Graph::launch`](crate::Graph::launch).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Arg<'a> {
    /// An array of the graph.
    Array(&'a Value),
    /// A number that is the same in every execution.
    Scalar(Scalar),
}
