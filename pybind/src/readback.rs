//! Copying an array's values into a NumPy array: a new one for `numpy.asarray`, or the caller's for
//! `read_into`. `copy_to_host_async` starts the copy into a new one early.

use std::sync::OnceLock;
use std::time::Duration;
use std::{ptr, slice};

use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::Array;
use crate::dtype;
use crate::error::{OrRaise, invalid};
use crate::host::HostArray;
use crate::interpreter::{blocking, call_python, is_exiting, is_main_thread};

/// A read that `copy_to_host_async` has started.
#[pyclass(frozen, module = "ebbtide._native")]
pub(crate) struct PrefetchedRead {
    /// The array's version from before the read. If it has changed, a write has made the read out
    /// of date.
    version: u64,
    /// The NumPy array that the read fills.
    values: Py<PyAny>,
    future: ebbtide::Future,
}

/// Where an array keeps its prefetched read: a `collections.deque` of at most one item, made on
/// first use. The interpreter makes each change of a deque atomic, so this needs no lock of ours,
/// which a fork could leave locked in the child.
#[derive(Default)]
pub(crate) struct PrefetchSlot(OnceLock<Py<PyAny>>);

impl PrefetchSlot {
    /// Stores a read, in place of any earlier one.
    fn put(&self, py: Python<'_>, started: PrefetchedRead) -> PyResult<()> {
        let fresh = call_python!(py, "collections".deque(PyTuple::empty(py), 1))?.unbind();
        self.0.get_or_init(|| fresh).call_method1(py, "append", (started,)).map(drop)
    }

    /// Removes the stored read and returns it, so that no two callers get the same NumPy array.
    pub(crate) fn take<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<Option<Bound<'py, PrefetchedRead>>> {
        match self.0.get().map(|slot| slot.bind(py).call_method0("pop")) {
            None => Ok(None),
            Some(Err(error)) if error.is_instance_of::<PyIndexError>(py) => Ok(None),
            Some(started) => Ok(Some(started?.cast_into()?)),
        }
    }
}

/// A new NumPy array of the shape and dtype of `array`, and a description of its memory.
fn numpy_array_for<'py>(
    py: Python<'py>,
    array: &ebbtide::Array,
) -> PyResult<(Bound<'py, PyAny>, HostArray<'py>)> {
    let shape = PyTuple::new(py, array.shape())?;
    let values = call_python!(py, "numpy".empty(shape, dtype::to_numpy(py, array.dtype())?))?;
    HostArray::new(&values, None, false).map(|host| (values, host))
}

impl Array {
    /// The body of `Array.copy_to_host_async`.
    pub(crate) fn prefetch(&self, py: Python<'_>) -> PyResult<()> {
        // An array has no version if other code may write its memory unseen. An early read of it
        // could be out of date, so none is made.
        let Some(version) = self.inner.version().or_raise(py)? else { return Ok(()) };
        let (values, host) = numpy_array_for(py, &self.inner)?;
        let (memory, _) = host.lend();
        let future = blocking(py, || self.inner.read_raw(memory))?;
        self.prefetched.put(py, PrefetchedRead { version, values: values.unbind(), future })
    }

    /// Whether reading now would take the main thread long enough that a signal handler is likely
    /// to run during the read.
    ///
    /// If so, a worker thread does the read, and the main thread only waits for it. A handler that
    /// interrupted the main thread's own read could not wait for anything that comes after that
    /// read, such as `close`.
    fn would_keep_signals_waiting(&self, py: Python<'_>) -> PyResult<bool> {
        const BRIEF: Duration = Duration::from_millis(1);
        const BRIEF_TRANSFER: usize = 1 << 20;
        let array = &self.inner;
        if !is_main_thread() || is_exiting() {
            return Ok(false);
        } else if !array.memory().is_host_visible() && array.size_in_bytes() > BRIEF_TRANSFER {
            return Ok(true);
        }
        let Some(written) = array.ready().ok().filter(|it| !it.is_ready()) else {
            return Ok(false);
        };
        // A failure of the write is ignored here, because the read will report it.
        py.detach(|| _ = written.wait_timeout(BRIEF));
        Ok(!written.is_ready())
    }

    /// The array's present values, as a NumPy array whose memory nothing else has.
    pub(crate) fn read<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let version = self.inner.version().or_raise(py)?;
        if let Some(started) =
            self.prefetched.take(py)?.filter(|it| Some(it.get().version) == version)
        {
            let PrefetchedRead { values, future, .. } = started.get();
            blocking(py, || future.wait())?;
            return call_python!(py, "ebbtide._host".with_valid_bools(values));
        }
        let (values, host) = numpy_array_for(py, &self.inner)?;
        self.read_to(&values, &host, self.would_keep_signals_waiting(py)?).map(|()| values)
    }

    /// The body of `Array.read_into`.
    pub(crate) fn overwrite(&self, out: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = out.py();
        let shape = PyTuple::new(py, self.inner.shape())?;
        let dtype = dtype::to_numpy(py, self.inner.dtype())?;
        let is_dense =
            call_python!(py, "ebbtide._host".check_destination(out, shape, dtype))?.is_truthy()?;
        // An array with no version shares its memory with other code, so `out` may overlap it.
        let may_overlap =
            self.inner.version().or_raise(py)?.is_none() && self.inner.memory().is_host_visible();
        // A worker's read would go on filling `out` after Ctrl-C had ended this call, so a worker
        // only ever reads into a new array. Waiting for the write first usually avoids the worker.
        blocking(py, || self.inner.block_until_ready())?;
        if !is_dense || may_overlap || self.would_keep_signals_waiting(py)? {
            return call_python!(py, "numpy".copyto(out, self.read(py)?)).map(drop);
        }
        let host = HostArray::new(out, None, false)?;
        // Another thread may have changed the NumPy array since it was checked.
        if !host.is_writable() {
            return Err(invalid(py, "out is read-only"));
        }
        self.read_to(out, &host, false)
    }

    /// Copies the array's values into the NumPy array `values`, whose memory is `host`. That memory
    /// must be writable, and must not be the array's own. With `on_worker` a worker does the read.
    fn read_to(
        &self,
        values: &Bound<'_, PyAny>,
        host: &HostArray<'_>,
        on_worker: bool,
    ) -> PyResult<()> {
        let py = values.py();
        let _use = self.begin_use();
        if on_worker {
            let (memory, _) = host.lend();
            blocking(py, || self.inner.read_raw(memory)?.wait())?;
        } else {
            let bytes = match host.bytes().len() {
                0 => &mut [],
                // SAFETY: `host` keeps `len` writable bytes alive. A program that uses them from
                // another thread meanwhile has a race of its own, as it would in NumPy.
                len => unsafe {
                    slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(host.address()), len)
                },
            };
            blocking(py, || self.inner.read_bytes_into(bytes))?;
        }
        if host.dtype == ebbtide::DType::Bool {
            call_python!(py, "ebbtide._host".with_valid_bools(values))?;
        }
        Ok(())
    }
}
