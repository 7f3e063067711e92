//! `ebbtide.Timestamp`: timing a span of a stream by its device's own clock.

use pyo3::prelude::*;

use crate::future::{Future, wait};
use crate::interpreter::blocking;
use crate::stream::Stream;

/// The moment at which a device reaches one place in a stream. `Stream.timestamp` makes one.
#[pyclass(frozen, weakref, module = "ebbtide")]
pub(crate) struct Timestamp(ebbtide::Timestamp);

#[pymethods]
impl Stream {
    /// Has the device read its clock once this stream's work so far has ended, and returns without
    /// waiting for that. A PJRT plugin has no such clock, and raises `UnsupportedError`.
    fn timestamp(&self, py: Python<'_>) -> PyResult<Timestamp> {
        blocking(py, || self.inner.timestamp()).map(Timestamp)
    }
}

#[pymethods]
impl Timestamp {
    /// The future that is ready once the device has reached this place.
    #[getter]
    fn future(&self) -> Future {
        self.0.future().clone().into()
    }

    /// Waits for at most `timeout` seconds, and returns the seconds since `earlier` by the device's
    /// clock. That must be an earlier timestamp of the same stream. The time includes any for which
    /// the stream was idle or waited.
    #[pyo3(signature = (earlier, timeout=None))]
    fn seconds_since(&self, py: Python<'_>, earlier: &Self, timeout: Option<f64>) -> PyResult<f64> {
        wait(py, &ebbtide::Future::join([earlier, self].map(|it| it.0.future().clone())), timeout)?;
        blocking(py, || self.0.duration_since(&earlier.0)).map(|it| it.as_secs_f64())
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
