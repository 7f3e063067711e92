//! The runtime's errors as the exceptions of `ebbtide._errors`.

use ebbtide::{Error, ErrorKind, ForeignException};
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;

use crate::garbage::DeferredRef;
use crate::interpreter::call_python;

/// The failure of a callback that could not attach.
pub(crate) const NOT_RUN: &str = "the interpreter is exiting, so it did not run";

/// Runs a `_calls.Call`. Its failure refers to it only weakly: an exception's traceback may lead back
/// to the client, and the cycle collector could not see through an error to that.
pub(crate) fn run_call(call: &Bound<'_, PyAny>) -> PyResult<Result<(), ForeignException>> {
    let Some(description) = call.call0()?.extract()? else { return Ok(Ok(())) };
    let weak = PyWeakrefReference::new(call)?;
    let keeper = DeferredRef::new(call_python!(call.py(), "ebbtide._calls".FailureKeeper(&weak))?);
    Ok(Err(ForeignException::new(description, DeferredRef::new(weak), keeper)))
}

#[cold]
pub(crate) fn raise(py: Python<'_>, error: &Error) -> PyErr {
    let call = ForeignException::behind(error).and_then(|it| it.handle()).map(DeferredRef::get);
    let made = call_python!(
        py,
        "ebbtide._errors".make(format!("{:?}", error.kind()), error.to_string(), call)
    );
    made.map_or_else(|failure| failure, PyErr::from_value)
}

pub(crate) fn invalid(py: Python<'_>, message: impl Into<String>) -> PyErr {
    raise(py, &Error::new(ErrorKind::InvalidArgument, message))
}

/// Turns an error that only says that a value is unfit into none. Any other, such as a Ctrl-C, stays.
pub(crate) fn none_if_unfit<T>(py: Python<'_>, result: PyResult<T>) -> PyResult<Option<T>> {
    let unfit = |it: &PyErr| {
        it.is_instance_of::<PyTypeError>(py)
            || it.is_instance_of::<PyValueError>(py)
            || it.is_instance_of::<PyOverflowError>(py)
    };
    result.map(Some).or_else(|error| if unfit(&error) { Ok(None) } else { Err(error) })
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for ebbtide::Result<T> {
    #[inline]
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| raise(py, &error))
    }
}
