//! `ebbtide.Client`, the object that a program starts from.
//!
//! This file has the class itself, and the calls that wait for a client or end it. Each submodule
//! adds the methods of one job to the same Python class.

mod arrays;
mod construction;
mod devices;
mod memory;
mod programs;

use pyo3::prelude::*;
use pyo3::types::PyList;
use pyo3::{PyTraverseError, PyVisit};

use crate::future::duration;
use crate::interpreter::blocking;
use crate::live::LiveObjects;

/// A connection to one platform: "cpu", "cuda", "vulkan", "gpu" for any real GPU, or the name of a
/// PJRT plugin, such as "xla-cpu". The default is the best native platform that is available.
///
/// Sizes are integers, or texts such as "2GiB". `device_count` and `threads` are for the CPU. With
/// `spill`, arrays that have not been used lately move to host memory when a device runs out, and
/// come back when they are used. `growable_slabs=False` keeps to the driver's ordinary allocations.
/// A garbage setting that is not given comes from the environment.
///
/// A plugin takes only `device_count`, `cluster` and the `options` that it defines. `cluster` is an
/// mpi4py communicator, each process of which must make a client too.
#[pyclass(frozen, weakref, module = "ebbtide")]
pub(crate) struct Client {
    pub(crate) inner: ebbtide::Client,
    /// The client's `Array` objects, for `live_arrays`.
    pub(crate) arrays: LiveObjects,
    /// The client's `LoadedExecutable` objects, for `live_executables`.
    pub(crate) executables: LiveObjects,
    /// A set of the `Call`s of `_calls.py` that have failed. It keeps each one's exception for as
    /// long as `synchronize` may raise it.
    pub(crate) failed_calls: Py<PyAny>,
    /// The `Device` objects, by id. Each refers back to this client. A frozen class cannot clear
    /// its own fields, so they are in a Python list, where the cycle collector can break that
    /// cycle.
    devices: Py<PyList>,
    /// The id of the first device of this process, which calls use when nothing names another.
    first_local: usize,
    /// A list whose one item is the program's out-of-memory hook, or `None`. Only this field keeps
    /// the hook alive, so the cycle collector can free a hook that refers to its client.
    out_of_memory_hook: Py<PyList>,
}

/// Whether Ebbtide's own engine orders the client's work and manages its memory. The alternative is
/// a PJRT plugin.
pub(crate) fn is_native(client: &ebbtide::Client) -> bool {
    client.runtime_type() == "engine"
}

impl Client {
    /// Whether this is a client of Ebbtide's own CUDA backend, and not of a plugin for CUDA.
    pub(crate) fn is_native_cuda(&self) -> bool {
        self.inner.raw_platform() == "cuda" && is_native(&self.inner)
    }
}

#[pymethods]
impl Client {
    /// Waits for all work issued so far, then raises one failure that nobody has seen yet.
    #[pyo3(signature = (timeout=None))]
    fn synchronize(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let timeout = duration(py, timeout)?;
        blocking(py, || self.inner.synchronize_timeout(timeout))
    }

    /// Refuses new work, and waits until the queued work has ended and the memory is freed.
    ///
    /// A client that is simply dropped does the same in the background.
    #[pyo3(signature = (timeout=None))]
    fn close(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let timeout = duration(py, timeout)?;
        blocking(py, || self.inner.close(timeout))
    }

    fn __repr__(&self) -> String {
        format!(
            "Client({:?}, device_count={})",
            self.inner.raw_platform(),
            self.inner.device_count()
        )
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.arrays.traverse(&visit)?;
        self.executables.traverse(&visit)?;
        visit.call(&self.out_of_memory_hook)?;
        visit.call(&self.failed_calls).and_then(|()| visit.call(&self.devices))
    }
}
