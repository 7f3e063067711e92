//! Values whose size is the user's to choose. None reaches an allocation that would abort.

use std::ops::Deref;

use ebbtide::{Error, ErrorKind};
use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use crate::error::{OrRaise, none_if_unfit, raise};

/// The most items of a sequence that is an argument.
const MAX_ITEMS: usize = 1 << 20;

/// A sequence that is an argument. A `Vec` would reserve whatever length it claims.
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

/// The items of a sequence, which is `what` and may have `most`.
pub(crate) fn items<'py, T: FromPyObjectOwned<'py>>(
    value: &Bound<'py, PyAny>,
    most: usize,
    what: &str,
) -> PyResult<Vec<T>> {
    // SAFETY: the thread is attached, and the object is alive.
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

/// `bytes` as Python's, or a `MemoryError`.
pub(crate) fn to_bytes<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    PyBytes::new_with(py, bytes.len(), |room| {
        room.copy_from_slice(bytes);
        Ok(())
    })
}

pub(crate) fn copy_of(bytes: &Bound<'_, PyBytes>) -> PyResult<Vec<u8>> {
    ebbtide::check_room(bytes.as_bytes().len()).or_raise(bytes.py())?;
    Ok(bytes.as_bytes().to_vec())
}
