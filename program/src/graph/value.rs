//! The handles by which a graph's builder refers to its values.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use ebbtide_runtime_core::{ensure, error};

use super::Symbol;
use super::body::{Shift, View};
use super::ranges::MAX_SHIFTS;
use crate::{DType, Result, Scalar, ValueType, view};

/// An array or a token of one [`Graph`](crate::Graph). Its views share its memory.
#[derive(Clone)]
pub struct Value {
    /// The identity of the graph that declared the value.
    pub(super) graph: Arc<()>,
    pub(super) view: View,
}

impl Value {
    /// The value's dtype and shape. If its number of rows varies, this has the greatest.
    pub fn value_type(&self) -> &ValueType {
        &self.view.value_type
    }

    /// A view of the same elements with another shape.
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        self.part(view::reshape(self.value_type(), shape.as_ref())?, 0)
    }

    /// A view of a range of the leading axis.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (value_type, skipped_bytes) = view::slice(self.value_type(), range)?;
        self.part(value_type, skipped_bytes)
    }

    /// A view of the same bytes as elements of `dtype`. The last axis grows or shrinks by the ratio
    /// of the elements' sizes, and the value must start at a multiple of the new size.
    pub fn view(&self, dtype: DType) -> Result<Self> {
        let value_type = view::reinterpret(self.value_type(), self.view.offset, dtype)?;
        for Shift { row_bytes, .. } in self.view.shifts() {
            ensure!(
                row_bytes.is_multiple_of(dtype.size() as u64),
                InvalidArgument,
                "cannot view {} as {dtype}: it moves in steps of {row_bytes} bytes",
                self.view
            );
        }
        self.part(value_type, 0)
    }

    /// A view of `rows` positions of the leading axis, from `start` on. It must lie within that
    /// axis even if both symbols have their greatest values. If `rows` is not a constant, no
    /// further view can be made of the result.
    pub fn slice_at(&self, start: &Symbol, rows: &Symbol) -> Result<Self> {
        let (first, starts) = start.size_in(&self.graph).map_err(|it| it.within("the start"))?;
        let (count, counts) = rows.size_in(&self.graph).map_err(|it| it.within("the length"))?;
        let to_usize = |number: i64| usize::try_from(number).unwrap_or(usize::MAX);
        let latest = to_usize(starts.most);
        let longest = to_usize(counts.most);
        view::slice(self.value_type(), latest..latest.saturating_add(longest))
            .map_err(|error| error.within("at the symbols' greatest values"))?;
        let is_fixed = starts.least == starts.most;
        let mut part = self.slice(if is_fixed { latest..latest + longest } else { 0..longest })?;
        if !is_fixed {
            let row_bytes = self.view.row_size() * self.value_type().dtype().size() as u64;
            let shifts = &mut part.view.motion.get_or_insert_default().shifts;
            ensure!(
                shifts.len() < MAX_SHIFTS,
                LimitExceeded,
                "a view can be moved by at most {MAX_SHIFTS} symbols"
            );
            shifts.push(Shift { rows: first.clone(), row_bytes });
        }
        if counts.least < counts.most {
            part.view.motion.get_or_insert_default().rows = Some(count.clone());
        }
        Ok(part)
    }

    fn part(&self, value_type: ValueType, skipped_bytes: u64) -> Result<Self> {
        if self.view.varying_rows().is_some() {
            return Err(error!(
                InvalidArgument,
                "cannot make a view of {}, whose length varies; call `slice_at` last", self.view
            ));
        }
        let offset = self.view.offset + skipped_bytes;
        let view = View { offset, value_type, ..self.view.clone() };
        Ok(Self { graph: self.graph.clone(), view })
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
    /// A number that is worked out in each execution. An integer takes the parameter's dtype, which
    /// must be able to hold all its values.
    Symbol(&'a Symbol),
    /// The bytes of a struct that the kernel takes by value, which are the same in every execution.
    Struct(&'a [u8]),
}
