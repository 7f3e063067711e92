//! An mpi4py communicator as the client's cluster.

use ebbtide::{BoxError, DType, ReduceOp};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::{NOT_RUN, invalid};
use crate::future::Future;
use crate::garbage::DeferredRef;
use crate::interpreter::{attach, call_python};

/// A `_cluster.Link`.
pub(crate) struct Cluster {
    link: DeferredRef,
    process_index: usize,
    process_count: usize,
}

/// A client's place in its job.
#[pyclass(frozen, module = "ebbtide._native")]
struct Membership(ebbtide::Membership);

#[pymethods]
impl Membership {
    fn leave(&self) -> Future {
        self.0.leave().into()
    }

    fn has_left(&self) -> bool {
        self.0.has_left()
    }
}

/// A `memoryview` of our bytes, which is released with this.
struct MemoryView<'py>(Bound<'py, PyAny>);

impl<'py> MemoryView<'py> {
    /// # Safety
    /// The bytes outlive the result, and are writable if `flags` says so.
    unsafe fn new(py: Python<'py>, bytes: *const [u8], flags: i32) -> PyResult<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let view = ffi::PyMemoryView_FromMemory(bytes as *mut _, bytes.len() as isize, flags);
            Bound::from_owned_ptr_or_err(py, view).map(Self)
        }
    }
}

impl Drop for MemoryView<'_> {
    fn drop(&mut self) {
        // An exception's traceback may keep the view. A blocking call of mpi4py keeps no export of it.
        if let Err(error) = self.0.call_method0("release") {
            error.write_unraisable(self.0.py(), None);
        }
    }
}

impl Cluster {
    pub(crate) fn new(communicator: &Bound<'_, PyAny>) -> PyResult<Self> {
        let link = call_python!(communicator.py(), "ebbtide._cluster".Link(communicator))?;
        let (process_index, process_count) = link.getattr("place")?.extract()?;
        Ok(Self { link: DeferredRef::new(link), process_index, process_count })
    }

    /// Calls the link with a writable view of `data`.
    fn call(
        &self,
        data: &mut [u8],
        call: impl for<'py> FnOnce(&Bound<'py, PyAny>, &Bound<'py, PyAny>) -> PyResult<()>,
    ) -> Result<(), BoxError> {
        let attached = attach(|py| {
            // SAFETY: the view is released before the borrow ends.
            let view = unsafe { MemoryView::new(py, &raw mut *data, ffi::PyBUF_WRITE) };
            let link = self.link.get().bind(py);
            view.and_then(|it| call(link, &it.0)).map_err(|error| {
                // The other processes are in the same call, and cannot be told.
                error.display(py);
                let _ = link.call_method0("abort");
                error.to_string()
            })
        });
        Ok(attached.ok_or(NOT_RUN)??)
    }
}

impl ebbtide::Cluster for Cluster {
    fn process_index(&self) -> usize {
        self.process_index
    }

    fn process_count(&self) -> usize {
        self.process_count
    }

    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError> {
        self.call(all, |link, all| {
            // SAFETY: the view is read-only, and released before the borrow ends.
            let own = unsafe { MemoryView::new(link.py(), own, ffi::PyBUF_READ) }?;
            link.call_method1("all_gather", (&own.0, all)).map(drop)
        })
    }

    fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<(), BoxError> {
        self.call(data, |link, data| link.call_method1("broadcast", (data, root)).map(drop))
    }

    fn all_reduce(&mut self, data: &mut [u8], dtype: DType, op: ReduceOp) -> Result<(), BoxError> {
        let dtype = dtype.name();
        let op = op.name();
        self.call(data, |link, data| link.call_method1("all_reduce", (data, dtype, op)).map(drop))
    }

    fn joining(&mut self, membership: ebbtide::Membership) {
        attach(|py| {
            let link = self.link.get().bind(py);
            if let Err(error) = link.call_method1("joining", (Membership(membership),)) {
                error.write_unraisable(py, Some(link));
            }
        });
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Now and not with the link's release, which may come after MPI has ended.
        attach(|py| {
            let link = self.link.get().bind(py);
            if let Err(error) = link.call_method0("close") {
                error.write_unraisable(py, Some(link));
            }
        });
    }
}

pub(crate) fn reduce_op(name: &Bound<'_, PyAny>) -> PyResult<ReduceOp> {
    let py = name.py();
    let name = name.extract::<&str>()?;
    ReduceOp::ALL.iter().copied().find(|op| op.name() == name).ok_or_else(|| {
        invalid(py, format!("there is no op {name:?}; the choices are sum, product, min and max"))
    })
}
