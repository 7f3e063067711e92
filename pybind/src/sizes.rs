//! Converting sequences and bytes whose size the program chooses.
//!
//! Rust aborts the process when an allocation fails. So these conversions check the size first, or
//! allocate in a way that can fail, and raise an exception instead.

use std::ops::Deref;

use ebbtide::{Error, ErrorKind};
use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use crate::error::{OrRaise, none_if_unfit, raise};

/// The most items that a sequence may have as an argument.
const MAX_ITEMS: usize = 1 << 20;

/// An argument that is a sequence of at most [`MAX_ITEMS`] items. Use it in place of `Vec`, whose
/// conversion reserves room for whatever length the object claims, as for `range(2**40)`.
pub(crate) struct BoundedList<T>(pub(crate) Vec<T>);

impl<T> BoundedList<T> {
    pub(crate) const EMPTY: Self = Self(Vec::new());
}

impl<T> Deref for BoundedList<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<'py, T: FromPyObjectOwned<'py>> FromPyObject<'_, 'py> for BoundedList<T> {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        items(&value, MAX_ITEMS, "a sequence").map(Self)
    }
}

/// The items of the sequence `value`, which may have at most `most`. `what` names it in the error.
pub(crate) fn items<'py, T: FromPyObjectOwned<'py>>(
    value: &Bound<'py, PyAny>,
    most: usize,
    what: &str,
) -> PyResult<Vec<T>> {
    // SAFETY: holding a `Bound` proves that the thread is attached and that the object is alive.
    if unsafe { ffi::PySequence_Check(value.as_ptr()) } == 0 || value.is_instance_of::<PyString>() {
        return Err(PyTypeError::new_err(format!("expected a sequence, not {}", value.get_type())));
    }
    let too_long = || {
        let message = format!("{what} has too many items; the limit is {most}");
        raise(value.py(), &Error::new(ErrorKind::LimitExceeded, message))
    };
    if none_if_unfit(value.py(), value.len())?.is_some_and(|len| len > most) {
        return Err(too_long());
    }
    let mut items = Vec::new();
    for item in value.try_iter()? {
        if items.len() == most {
            return Err(too_long());
        }
        items.push(item?.extract().map_err(Into::into)?);
    }
    Ok(items)
}

/// A copy of `bytes` as a Python object, or a `MemoryError` if there is no room.
pub(crate) fn to_bytes<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    PyBytes::new_with(py, bytes.len(), |room| {
        room.copy_from_slice(bytes);
        Ok(())
    })
}

/// A copy of Python's `bytes` that Rust owns, or a `MemoryError` if there is no room.
pub(crate) fn copy_of(bytes: &Bound<'_, PyBytes>) -> PyResult<Vec<u8>> {
    ebbtide::check_room(bytes.as_bytes().len()).or_raise(bytes.py())?;
    Ok(bytes.as_bytes().to_vec())
}
