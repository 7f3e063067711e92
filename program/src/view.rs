//! The rules for views: what type a reshape or a slice has, and where a slice begins.
//!
//! A graph's values and a device's arrays both use these functions, so they behave alike.

use std::ops::{Bound, RangeBounds};

use ebbtide_runtime_core::{ensure, error};

use crate::{Result, ValueType};

/// The type of a value of the type `of`, seen with another shape. It fails unless both shapes have
/// the same number of elements.
pub fn reshape(of: &ValueType, shape: &[usize]) -> Result<ValueType> {
    let reshaped = ValueType::new(of.dtype(), shape)?;
    let size = of.size();
    let wanted = reshaped.size();
    ensure!(
        wanted == size,
        InvalidArgument,
        "cannot reshape {of} to {shape:?}: it has {size} elements, not {wanted}"
    );
    Ok(reshaped)
}

/// The type of a range of the leading axis of a value of the type `of`, and the number of the
/// value's bytes that come before that range.
pub fn slice(of: &ValueType, range: impl RangeBounds<usize>) -> Result<(ValueType, u64)> {
    let mut shape = of.shape().to_vec();
    let (rows, inner) = shape
        .split_first_mut()
        .ok_or_else(|| error!(InvalidArgument, "cannot slice {of}: it has no axis"))?;
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => *rows,
    };
    ensure!(
        start <= end && end <= *rows,
        InvalidArgument,
        "the range {start}..{end} is not within the leading axis of {of}"
    );
    *rows = end - start;
    let skipped = start * inner.iter().product::<usize>() * of.dtype().size();
    Ok((ValueType::new(of.dtype(), shape)?, skipped as u64))
}
