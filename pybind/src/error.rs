//! Turning the runtime's errors into the exceptions of `_errors.py`, and a callback's exception
//! into an error of the runtime.

use ebbtide::{Error, ErrorKind, ForeignException};
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;

use crate::garbage::DeferredRef;
use crate::interpreter::call_python;

/// The failure of a callback whose thread could not attach, because the interpreter is exiting.
pub(crate) const NOT_RUN: &str = "the interpreter is exiting, so it did not run";

/// Runs a `Call` of `_calls.py`. If the program's function raised, the inner error stands for that
/// exception.
///
/// The error refers to the `Call` only weakly. An exception's traceback may lead back to the
/// client, and the cycle collector cannot see references that a Rust error holds, so a strong one
/// would leak the client. The client's `failed_calls` set keeps the `Call` alive instead, until the
/// exception has been raised or the runtime drops the `FailureKeeper`.
pub(crate) fn run_call(call: &Bound<'_, PyAny>) -> PyResult<Result<(), ForeignException>> {
    let Some(description) = call.call0()?.extract()? else { return Ok(Ok(())) };
    let weak = PyWeakrefReference::new(call)?;
    let keeper = DeferredRef::new(call_python!(call.py(), "ebbtide._calls".FailureKeeper(&weak))?);
    Ok(Err(ForeignException::new(description, DeferredRef::new(weak), keeper)))
}

/// The Python exception for `error`. If a callback's exception caused it, that is the `__cause__`.
#[cold]
pub(crate) fn raise(py: Python<'_>, error: &Error) -> PyErr {
    let call = ForeignException::behind(error).and_then(|it| it.handle()).map(DeferredRef::get);
    let made = call_python!(
        py,
        "ebbtide._errors".make(format!("{:?}", error.kind()), error.to_string(), call)
    );
    made.map_or_else(|failure| failure, PyErr::from_value)
}

/// An `InvalidArgumentError` with this message.
pub(crate) fn invalid(py: Python<'_>, message: impl Into<String>) -> PyErr {
    raise(py, &Error::new(ErrorKind::InvalidArgument, message))
}

/// Turns an exception that only says that a value has the wrong type or range into `None`, so that
/// the caller can try something else or give a better message. Any other exception, such as a
/// Ctrl-C, is passed on.
pub(crate) fn none_if_unfit<T>(py: Python<'_>, result: PyResult<T>) -> PyResult<Option<T>> {
    let unfit = |it: &PyErr| {
        it.is_instance_of::<PyTypeError>(py)
            || it.is_instance_of::<PyValueError>(py)
            || it.is_instance_of::<PyOverflowError>(py)
    };
    result.map(Some).or_else(|error| if unfit(&error) { Ok(None) } else { Err(error) })
}

/// Turns a result of the facade into one for Python.
pub(crate) trait OrRaise<T> {
    /// The value, or else the exception that [`raise`] makes of the error.
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for ebbtide::Result<T> {
    #[inline]
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| raise(py, &error))
    }
}
