//! `ebbtide.Recording`: recording a client's memory and streams for a while, and the reports of
//! that.

use std::path::PathBuf;

use ebbtide::Report;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::device::Memory;
use crate::error::invalid;
use crate::interpreter::{blocking, call_python};

/// Follows a client's memory and streams, on all threads, from `Client.record` until its `with`
/// block ends or `finish` is called. The results can be read only after that.
#[pyclass(weakref, module = "ebbtide")]
pub(crate) struct Recording {
    running: Option<ebbtide::Recording>,
    report: Option<Report>,
}

impl Recording {
    pub(crate) fn start(py: Python<'_>, client: &ebbtide::Client) -> PyResult<Self> {
        Ok(Self { running: Some(blocking(py, || client.record())?), report: None })
    }

    /// Calls `read` with the report, or raises if the recording has not finished.
    fn read<R>(&self, py: Python<'_>, read: impl Fn(&Report) -> R) -> PyResult<R> {
        let report = self.report.as_ref().ok_or_else(|| {
            invalid(py, "the recording has not finished; leave its `with` block, or call finish()")
        })?;
        // This stays attached, since a detached thread would have to take the GIL again to look up
        // each stack.
        Ok(read(report))
    }
}

/// Returns `contents`, and also writes them to `path` if there is one.
fn saved<T: AsRef<[u8]>>(py: Python<'_>, contents: T, path: Option<PathBuf>) -> PyResult<T> {
    if let Some(path) = path {
        call_python!(py, "pathlib".Path(path))?
            .call_method1("write_bytes", (contents.as_ref(),))?;
    }
    Ok(contents)
}

#[pymethods]
impl Recording {
    /// Ends the recording, without waiting for work in flight. A second call does nothing.
    fn finish(&mut self, py: Python<'_>) -> PyResult<()> {
        if let Some(running) = self.running.take() {
            self.report = Some(blocking(py, || running.finish())?);
        }
        Ok(())
    }

    /// How many seconds the recording lasted.
    #[getter]
    fn duration(&self, py: Python<'_>) -> PyResult<f64> {
        self.read(py, |it| it.duration().as_secs_f64())
    }

    /// The most bytes that arrays held at once, in all memory spaces together.
    #[getter]
    fn peak_bytes(&self, py: Python<'_>) -> PyResult<u64> {
        self.read(py, Report::peak_bytes)
    }

    /// The buffers that were alive at the peak, in the format of `Client.heap_profile`. With
    /// `path`, the profile is also written to that file.
    #[pyo3(signature = (path=None))]
    fn peak_profile(&self, py: Python<'_>, path: Option<PathBuf>) -> PyResult<Vec<u8>> {
        saved(py, self.read(py, Report::peak_profile)?, path)
    }

    /// A web page of memory over time, the slabs and the call sites that hold most. With `path`,
    /// the page is also written to that file.
    #[pyo3(signature = (path=None))]
    fn html(&self, py: Python<'_>, path: Option<PathBuf>) -> PyResult<String> {
        saved(py, self.read(py, Report::html)?, path)
    }

    /// Each stream's commands, as JSON that Perfetto opens. With `path`, the JSON is also written
    /// to that file.
    #[pyo3(signature = (path=None))]
    fn timeline(&self, py: Python<'_>, path: Option<PathBuf>) -> PyResult<String> {
        saved(py, self.read(py, Report::timeline)?, path)
    }

    /// The samples of the use of one memory space, in order of time.
    fn usage<'py>(&self, py: Python<'py>, memory: &Memory) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let sample = |it: ebbtide::Usage| {
            let seconds = it.at.as_secs_f64();
            call_python!(
                py,
                "ebbtide._records".Usage(seconds, it.arrays, it.live, it.pending, it.cached)
            )
        };
        self.read(py, |it| it.usage(&memory.inner).to_vec())?.into_iter().map(sample).collect()
    }

    fn __enter__(slf: Bound<'_, Self>) -> Bound<'_, Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&mut self, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.finish(_exception.py())
    }
}
