//! Reading the index or the new shape of a view. `Array` and a graph's `Value` share these, so that
//! both are indexed and reshaped alike.

use std::ops::Range;

use pyo3::exceptions::{PyIndexError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PySlice, PyTuple};

use crate::dtype::{self, Shape};
use crate::error::{invalid, none_if_unfit};

/// What `len()` gives for this shape: the size of the leading axis.
pub(crate) fn len(shape: &[usize]) -> PyResult<usize> {
    shape
        .first()
        .copied()
        .ok_or_else(|| PyTypeError::new_err("an array with no axis has no length"))
}

/// The shape that the arguments of `reshape` ask for, as one sequence or as separate integers.
/// `size` is the number of elements.
pub(crate) fn new_shape(args: &Bound<'_, PyTuple>, size: usize) -> PyResult<Shape> {
    let given = if args.len() == 1 { args.get_item(0)? } else { args.clone().into_any() };
    dtype::shape(&given, Some(size))
}

/// The rows of the leading axis that `index`, an integer or a slice, selects. An integer also
/// removes that axis, so for one the second result is the shape of the row.
pub(crate) fn select<'a>(
    shape: &'a [usize],
    index: &Bound<'_, PyAny>,
) -> PyResult<(Range<usize>, Option<&'a [usize]>)> {
    let py = index.py();
    let rows = len(shape)? as isize;
    if let Ok(slice) = index.cast::<PySlice>() {
        let range = slice.indices(rows)?;
        if range.step != 1 {
            return Err(invalid(py, "a view is dense, so a slice's step must be 1"));
        }
        return Ok((range.start as usize..range.start as usize + range.slicelength, None));
    }
    let Some(given) =
        none_if_unfit(py, index.extract::<i128>())?.filter(|_| !index.is_instance_of::<PyBool>())
    else {
        return Err(PyTypeError::new_err(format!(
            "an index is an integer or a slice, not {}",
            index.get_type()
        )));
    };
    let row = Some(if given < 0 { given + rows as i128 } else { given })
        .filter(|row| (0..rows as i128).contains(row));
    let row =
        row.ok_or_else(|| PyIndexError::new_err(format!("there is no row {given} of {rows}")))?;
    Ok((row as usize..row as usize + 1, Some(&shape[1..])))
}
