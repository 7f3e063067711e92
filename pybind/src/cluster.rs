//! An mpi4py communicator as the transport between the processes of a job.
//!
//! The facade's `Cluster` trait asks for a few blocking exchanges of bytes. This module implements
//! it by calling the `Link` of `_cluster.py`, which makes the MPI calls. The runtime calls the
//! exchanges on its own threads, so each one attaches to the interpreter first.

use ebbtide::{BoxError, DType, ReduceOp};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::{NOT_RUN, invalid};
use crate::future::Future;
use crate::garbage::DeferredRef;
use crate::interpreter::{attach, call_python};

/// The facade's `Cluster`, over a `Link` of `_cluster.py`.
pub(crate) struct Cluster {
    link: DeferredRef,
    process_index: usize,
    process_count: usize,
}

/// A client's membership of its job. `_cluster.py` keeps it, to make the client leave before MPI
/// ends.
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

/// A Python `memoryview` of bytes that Rust owns. Dropping this releases the view, after which
/// Python code that still has it can no longer reach the bytes.
struct MemoryView<'py>(Bound<'py, PyAny>);

impl<'py> MemoryView<'py> {
    /// # Safety
    ///
    /// The bytes must outlive the result. If `flags` is `PyBUF_WRITE`, they must be writable.
    unsafe fn new(py: Python<'py>, bytes: *const [u8], flags: i32) -> PyResult<Self> {
        // SAFETY: the caller promises that the bytes outlive the view, and allow the access in
        // `flags`. The call returns a new reference, or null with an exception set.
        unsafe {
            let view = ffi::PyMemoryView_FromMemory(bytes as *mut _, bytes.len() as isize, flags);
            Bound::from_owned_ptr_or_err(py, view).map(Self)
        }
    }
}

impl Drop for MemoryView<'_> {
    fn drop(&mut self) {
        // The traceback of an exception may keep the view object alive, so it is released by hand.
        // That fails only while the view is exported, and a blocking call of mpi4py keeps no
        // export.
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

    /// Attaches, and runs `call` with the link and a writable view of `data`. An exception aborts
    /// the whole job.
    fn call(
        &self,
        data: &mut [u8],
        call: impl for<'py> FnOnce(&Bound<'py, PyAny>, &Bound<'py, PyAny>) -> PyResult<()>,
    ) -> Result<(), BoxError> {
        let attached = attach(|py| {
            // SAFETY: `data` is borrowed mutably, and the view is dropped before that borrow ends.
            let view = unsafe { MemoryView::new(py, &raw mut *data, ffi::PyBUF_WRITE) };
            let link = self.link.get().bind(py);
            view.and_then(|it| call(link, &it.0)).map_err(|error| {
                // The other processes are blocked in the same MPI call and cannot be told of the
                // failure, so the only way to release them is to abort the job.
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
            // SAFETY: the view is read-only, and is dropped before the borrow of `own` ends.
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
        // The communicator is freed here. The link object itself is released later, by another
        // thread, and by then MPI may have ended.
        attach(|py| {
            let link = self.link.get().bind(py);
            if let Err(error) = link.call_method0("close") {
                error.write_unraisable(py, Some(link));
            }
        });
    }
}

/// The reduction that the `op` argument of `Stream.all_reduce` names.
pub(crate) fn reduce_op(name: &Bound<'_, PyAny>) -> PyResult<ReduceOp> {
    let py = name.py();
    let name = name.extract::<&str>()?;
    ReduceOp::ALL.iter().copied().find(|op| op.name() == name).ok_or_else(|| {
        invalid(py, format!("there is no op {name:?}; the choices are sum, product, min and max"))
    })
}
