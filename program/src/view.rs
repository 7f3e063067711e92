//! The rules for views: what type a reshape, a slice or a reinterpretation has, and where a slice
//! begins.
//!
//! A graph's values and a device's arrays both use these functions, so they behave alike.

use std::ops::{Bound, RangeBounds};

use ebbtide_runtime_core::{ensure, error};

use crate::{DType, Result, ValueType};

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

/// The type of a value of the type `of`, whose bytes are seen as elements of `dtype`. As in NumPy,
/// the last axis grows or shrinks by the ratio of the two elements' sizes.
///
/// `offset` is the number of bytes between the start of the value's buffer and the value. It must
/// be a multiple of the new element's size. The caller has to see that the buffer itself is aligned
/// for `dtype`, which one that was made for a narrower type need not be.
///
/// Any bytes may be seen as bools. A kernel can already leave any byte in an array of bools, so
/// whatever hands one to Rust turns the nonzero bytes into 1.
pub fn reinterpret(of: &ValueType, offset: u64, dtype: DType) -> Result<ValueType> {
    ensure!(!of.is_token(), InvalidArgument, "cannot view a token as {dtype}");
    let old_size = of.dtype().size();
    let new_size = dtype.size();
    let mut shape = of.shape().to_vec();
    match shape.last_mut() {
        Some(last) => {
            let bytes = *last * old_size;
            ensure!(
                bytes.is_multiple_of(new_size),
                InvalidArgument,
                "cannot view {of} as {dtype}: its last axis has {bytes} bytes, which is not a \
                 multiple of {new_size}"
            );
            *last = bytes / new_size;
        }
        None => ensure!(
            old_size == new_size,
            InvalidArgument,
            "cannot view {of} as {dtype}: it has no axis to resize, and the elements have \
             {old_size} and {new_size} bytes; reshape it to [1] first"
        ),
    }
    ensure!(
        offset.is_multiple_of(new_size as u64),
        InvalidArgument,
        "cannot view {of} as {dtype}: it starts at byte {offset} of its buffer, which is not a \
         multiple of {new_size}"
    );
    ValueType::new(dtype, shape)
}
