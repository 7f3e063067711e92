//! `ebbtide.Stream`: queueing copies, fills, host callbacks and collectives, and waiting for them.
//! Launches are in `kernel`, and executions in `loaded`.

use ebbtide::{BoxError, MemoryKind, ReduceOp};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::array::Array;
use crate::device::Device;
use crate::error::{NOT_RUN, OrRaise, run_call};
use crate::future::{Future, coroutine, duration, future_of};
use crate::garbage::DeferredRef;
use crate::host::HostArray;
use crate::interpreter::{attach, blocking, call_python};
use crate::placement::memory_kind;
use crate::stack::blocking_with_stack;
use crate::{Any, callback, cluster, current, dtype, options, scalar};

/// A sequence of work on one device. The order between streams is inferred from the arrays that
/// they use.
///
/// Inside `with stream:`, the stream is this thread's or task's current one.
#[pyclass(frozen, weakref, module = "ebbtide")]
pub(crate) struct Stream {
    pub(crate) inner: ebbtide::Stream,
    pub(crate) device: Py<Device>,
}

impl Stream {
    pub(crate) fn new<'py>(
        device: &Bound<'py, Device>,
        inner: ebbtide::Result<ebbtide::Stream>,
    ) -> PyResult<Bound<'py, Self>> {
        Bound::new(
            device.py(),
            Self { inner: inner.or_raise(device.py())?, device: device.clone().unbind() },
        )
    }

    /// Checks the arguments of a collective: `array`, and `rest`, which the caller has converted.
    ///
    /// The other processes are about to make the same call. So if an argument is wrong they are
    /// told, and do not wait for this process for ever.
    fn for_collective<'a, T>(
        &self,
        array: Any<'a, '_>,
        rest: PyResult<T>,
    ) -> PyResult<(&'a Array, T)> {
        let arguments = rest.and_then(|rest| Ok((array.cast::<Array>()?.get(), rest)));
        arguments.inspect_err(|error| _ = self.inner.refuse_collective(&error.to_string()))
    }
}

/// Runs a `Call` of `_calls.py`. The runtime calls this on one of its threads for callbacks.
fn run(call: DeferredRef) -> Result<(), BoxError> {
    let attached = attach(|py| {
        let outcome = run_call(call.get().bind(py)).map_err(|error| error.to_string());
        call.release(py);
        outcome
    });
    // Three things can fail: attaching, our own handling of the call, and the program's function.
    Ok(attached.ok_or(NOT_RUN)???)
}

#[pymethods]
impl Stream {
    /// The device that the stream's work runs on.
    #[getter]
    fn device(&self) -> &Py<Device> {
        &self.device
    }

    /// Calls `function(*args, **kwargs)` on a runtime thread, after this stream's earlier work and
    /// before its later work. The future's `result` is what the function returned.
    ///
    /// The function may block, and may use the runtime. If it waits for work that cannot run until
    /// it has returned, that wait raises `DeadlockError`.
    #[pyo3(signature = (function, /, *args, **kwargs))]
    fn call(
        &self,
        function: &Bound<'_, PyAny>,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Future> {
        callback::callable(function)?;
        let py = function.py();
        let failed_calls = &self.device.get().client.get().failed_calls;
        let call = call_python!(py, "ebbtide._calls".Call(function, args, kwargs, failed_calls))?;
        let queued = DeferredRef::new(call.clone());
        let inner = blocking(py, || self.inner.try_call(|| run(queued)))?;
        Ok(Future { inner, call: Some(call.unbind()) })
    }

    /// Copies `source` over `destination`. The source is an array of the same client, dtype and
    /// shape. It may also be a value of that shape that NumPy can convert to the dtype, and such a
    /// value has been read when this returns.
    fn copy(&self, source: &Bound<'_, PyAny>, destination: &Array) -> PyResult<Future> {
        let py = source.py();
        let _use = destination.begin_use();
        let dst = &destination.inner;
        if let Ok(source) = source.cast::<Array>().map(Bound::get) {
            let _use = source.begin_use();
            return blocking(py, || self.inner.copy(&source.inner, dst)).map(Future::from);
        }
        let value =
            call_python!(py, "ebbtide._host".cast(source, dtype::to_numpy(py, dst.dtype())?))?;
        let host = HostArray::new(&value, None, true)?;
        let bytes = host.bytes();
        let dtype = host.dtype;
        let shape = &host.shape;
        // The value goes into a temporary array first, in pinned host memory if the device has any.
        let staging =
            self.inner.with_memory(MemoryKind::PinnedHost).unwrap_or_else(|_| self.inner.clone());
        blocking_with_stack(py, || self.inner.copy(&staging.put_bytes(bytes, dtype, shape)?, dst))
            .map(Future::from)
    }

    /// Sets every element of `destination` to `value`.
    fn fill(&self, destination: &Array, value: &Bound<'_, PyAny>) -> PyResult<Future> {
        let scalar = scalar::of_fill(value, destination.inner.dtype())?;
        let _use = destination.begin_use();
        blocking(value.py(), || self.inner.fill_scalar(&destination.inner, scalar))
            .map(Future::from)
    }

    /// Combines each element of `array` with those of the other processes, in place. `op` is "sum",
    /// the default, or "product", "min" or "max".
    ///
    /// Every process must make the same collective calls, in the same order, on arrays of the same
    /// dtype and shape. If one does not, or has failed or left, the result fails with
    /// `ClusterError`.
    #[pyo3(signature = (array, op=None))]
    fn all_reduce(&self, array: Any<'_, '_>, op: Option<Any<'_, '_>>) -> PyResult<Future> {
        let op = op.map_or(Ok(ReduceOp::Sum), cluster::reduce_op);
        let py = array.py();
        let (array, op) = self.for_collective(array, op)?;
        let _use = array.begin_use();
        blocking(py, || self.inner.all_reduce(&array.inner, op)).map(Future::from)
    }

    /// Overwrites `array` with that of the process `root`, by default the first. See `all_reduce`.
    #[pyo3(signature = (array, root=None))]
    fn broadcast(&self, array: Any<'_, '_>, root: Option<Any<'_, '_>>) -> PyResult<Future> {
        let root = root.map_or(Ok(0), |it| options::count("root", it));
        let py = array.py();
        let (array, root) = self.for_collective(array, root)?;
        let _use = array.begin_use();
        blocking(py, || self.inner.broadcast(&array.inner, root)).map(Future::from)
    }

    /// A new array with the `array` of each process along a new leading axis. See `all_reduce`.
    fn all_gather<'py>(&self, array: Any<'_, 'py>) -> PyResult<Bound<'py, Array>> {
        let py = array.py();
        let kind = self.inner.memory().kind();
        let (array, memory) = self.for_collective(array, self.device.get().memory_of(py, kind))?;
        let _use = array.begin_use();
        Array::new(&memory, blocking_with_stack(py, || self.inner.all_gather(&array.inner))?, None)
    }

    /// Makes this stream's later work wait until a future or an array, of any client, is ready.
    fn wait_for(&self, awaited: &Bound<'_, PyAny>) -> PyResult<Future> {
        let future = future_of(awaited)?;
        blocking(awaited.py(), || self.inner.wait_for(&future)).map(Future::from)
    }

    /// A future that is ready when all the work issued to this stream so far has ended.
    fn mark(&self, py: Python<'_>) -> PyResult<Future> {
        blocking(py, || self.inner.mark()).map(Future::from)
    }

    /// A coroutine that ends when the stream can take `commands` more commands, by default one,
    /// without blocking. `bytes` is the size of the arrays that they use and that this stream has
    /// not used yet. Nothing is reserved, so issue the commands before the next `await`.
    #[pyo3(signature = (commands=None, bytes=None))]
    fn until_room<'py>(
        &self,
        py: Python<'py>,
        commands: Option<Any<'_, 'py>>,
        bytes: Option<Any<'_, 'py>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let commands = commands.map_or(Ok(1), |it| options::count("commands", it))?;
        let bytes = bytes.map_or(Ok(0), |it| options::size("bytes", it))?;
        coroutine(py, Box::new(self.inner.until_room(commands as u64, bytes)))
    }

    /// A coroutine that ends when a `put`, `zeros` or `empty` of `bytes` on this stream would wait
    /// neither for memory nor for room. `memory` is the name of a kind, by default the device's
    /// own. It raises `OutOfMemoryError` if that call would. Nothing is reserved, so make the array
    /// before the next `await`.
    #[pyo3(signature = (bytes, *, memory=None))]
    fn until_memory<'py>(
        &self,
        bytes: Any<'_, 'py>,
        memory: Option<&Bound<'py, PyString>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = bytes.py();
        let kind = memory.map_or(Ok(self.inner.memory().kind()), memory_kind)?;
        let stream = self.inner.with_memory(kind).or_raise(py)?;
        coroutine(py, Box::new(stream.until_memory(options::size("bytes", bytes)?)))
    }

    /// Waits for this stream's work so far, then raises one failure in it that nobody has seen yet.
    #[pyo3(signature = (timeout=None))]
    fn synchronize(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let timeout = duration(py, timeout)?;
        blocking(py, || self.inner.synchronize_timeout(timeout))
    }

    /// The `CUstream` behind this stream. The call waits until that has been given all the work
    /// issued so far.
    fn native_handle(&self, py: Python<'_>) -> PyResult<u64> {
        blocking(py, || self.inner.native_handle())
    }

    fn __enter__<'py>(slf: Bound<'py, Self>) -> PyResult<Bound<'py, Self>> {
        current::enter(&slf).map(|()| slf)
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(slf: &Bound<'_, Self>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        current::leave(slf)
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.inner == other.inner
    }

    fn __hash__(&self) -> u64 {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.inner)
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.inner)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.device)
    }
}
