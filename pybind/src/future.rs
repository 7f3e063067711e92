//! `ebbtide.Future`, and waiting for futures and arrays.
//!
//! A thread waits through [`wait`], detached from the interpreter. An asyncio task waits through
//! `_awaiting.py`, which polls a [`Poller`] and is woken from a runtime thread.

use std::future::Future as _;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use pyo3::exceptions::{PyBaseException, PyTypeError};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::array::Array;
use crate::error::{OrRaise, invalid, raise};
use crate::garbage::DeferredRef;
use crate::interpreter::{attach, blocking, call_python, is_exiting};

/// Reads a timeout in seconds. `None` means that there is no limit.
pub(crate) fn duration(py: Python<'_>, seconds: Option<f64>) -> PyResult<Duration> {
    match seconds {
        None => Ok(Duration::MAX),
        Some(seconds @ 0.0..) => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        Some(seconds) => {
            Err(invalid(py, format!("a timeout is at least 0 seconds, not {seconds}")))
        }
    }
}

/// Waits for `future`, for at most `timeout` seconds, and raises its failure if it had one.
#[inline]
pub(crate) fn wait(py: Python<'_>, future: &ebbtide::Future, timeout: Option<f64>) -> PyResult<()> {
    if timeout.is_none() {
        return blocking(py, || future.wait());
    }
    let timeout = duration(py, timeout)?;
    blocking(py, || future.wait_timeout(timeout))
}

/// The future that `value` stands for: a `Future`'s own, or that of an `Array`'s last write.
pub(crate) fn future_of(value: &Bound<'_, PyAny>) -> PyResult<ebbtide::Future> {
    match (value.cast::<Array>(), value.cast::<Future>()) {
        (Ok(array), _) => array.get().inner.ready().or_raise(value.py()),
        (_, Ok(future)) => Ok(future.get().inner.clone()),
        _ => Err(PyTypeError::new_err(format!(
            "expected an array or a future of ebbtide, not {}",
            value.get_type()
        ))),
    }
}

/// The generator that `__await__` of `awaited` returns. Once `future` is ready, it gives
/// `awaited.result()` for a `Future`, and `awaited` itself for an `Array`.
pub(crate) fn awaiter<'py>(
    awaited: &Bound<'py, PyAny>,
    future: ebbtide::Future,
) -> PyResult<Bound<'py, PyAny>> {
    call_python!(awaited.py(), "ebbtide._awaiting".awaiter(Poller(Polled::Work(future)), awaited))
}

/// A wait for room in a stream or for memory, which has no blocking form.
type Room = Box<dyn std::future::Future<Output = ebbtide::Result<()>> + Send + Sync + Unpin>;

/// A coroutine that ends when `room` does.
pub(crate) fn coroutine(py: Python<'_>, room: Room) -> PyResult<Bound<'_, PyAny>> {
    call_python!(py, "ebbtide._awaiting".until_room(Poller(Polled::Room(room))))
}

/// Calls `function` from any thread, unless the interpreter is exiting. No caller could catch its
/// exception, so that goes to `sys.unraisablehook`.
fn call_from_runtime(function: &DeferredRef) {
    attach(|py| {
        let function = function.get().bind(py);
        if let Err(error) = function.call0() {
            error.write_unraisable(py, Some(function));
        }
    });
}

/// The completion of asynchronous work. Wait for it, or `await` it. Dropping it cancels nothing.
#[pyclass(frozen, weakref, module = "ebbtide")]
pub(crate) struct Future {
    pub(crate) inner: ebbtide::Future,
    /// For the future of `Stream.call`, the `Call` of `_calls.py` that holds the result or the
    /// exception.
    pub(crate) call: Option<Py<PyAny>>,
}

impl From<ebbtide::Future> for Future {
    #[inline]
    fn from(inner: ebbtide::Future) -> Self {
        Self { inner, call: None }
    }
}

#[pymethods]
impl Future {
    /// Whether the work has ended, whether it succeeded or failed.
    fn is_ready(&self) -> bool {
        self.inner.is_ready()
    }

    /// Waits for the work, for at most `timeout` seconds, and raises its failure if it had one.
    #[pyo3(signature = (timeout=None))]
    fn block_until_ready<'py>(
        slf: Bound<'py, Self>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, Self>> {
        wait(slf.py(), &slf.get().inner, timeout).map(|()| slf)
    }

    /// Waits like `block_until_ready`. Returns what the function of `Stream.call` returned, and
    /// None for any other work.
    #[pyo3(signature = (timeout=None))]
    fn result(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Py<PyAny>>> {
        wait(py, &self.inner, timeout)?;
        self.call.as_ref().map(|call| call.getattr(py, "result")).transpose()
    }

    /// Calls `callback(future)` on a runtime thread once the work has ended. A failure of the work
    /// then counts as seen, so `synchronize` does not raise it. A callback of `asyncio.wait` is
    /// called on its event loop instead.
    fn add_done_callback(slf: &Bound<'_, Self>, callback: &Bound<'_, PyAny>) -> PyResult<()> {
        if call_python!(slf.py(), "ebbtide._awaiting".add_on_loop(slf, callback))?.is_truthy()? {
            return Ok(());
        }
        let bound = DeferredRef::new(call_python!(slf.py(), "functools".partial(callback, slf))?);
        let future = &slf.get().inner;
        slf.py().detach(|| {
            future.on_ready(move |result| {
                // Making the exception marks a failed callback as seen, which lets the client drop
                // it from `failed_calls`.
                result.err().and_then(|error| attach(|py| drop(raise(py, &error))));
                call_from_runtime(&bound);
            })
        });
        Ok(())
    }

    /// Withdraws a callback that `asyncio.wait` has added, and returns how many were withdrawn.
    /// Other callbacks cannot be withdrawn.
    fn remove_done_callback(slf: &Bound<'_, Self>, callback: &Bound<'_, PyAny>) -> PyResult<usize> {
        call_python!(slf.py(), "ebbtide._awaiting".remove_from_loop(slf, callback))?.extract()
    }

    /// The same as `is_ready`.
    fn done(&self) -> bool {
        self.is_ready()
    }

    /// False, since work cannot be cancelled.
    fn cancelled(&self) -> bool {
        false
    }

    /// Waits like `block_until_ready`, but returns the work's failure, or None if it succeeded.
    #[pyo3(signature = (timeout=None))]
    fn exception(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
    ) -> PyResult<Option<Py<PyBaseException>>> {
        let timeout = duration(py, timeout)?;
        let failure = blocking(py, || match self.inner.wait_timeout(timeout) {
            _ if self.inner.is_ready() => Ok(self.inner.wait().err()),
            unfinished => unfinished.map(|()| None),
        })?;
        Ok(failure.map(|error| raise(py, &error).into_value(py)))
    }

    fn __await__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        awaiter(slf, slf.get().inner.clone())
    }

    fn __repr__(&self) -> &'static str {
        if self.is_ready() { "Future(ready)" } else { "Future(pending)" }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.call)
    }
}

/// One asyncio task's wait for a future. `_awaiting.py` drives it.
#[pyclass(module = "ebbtide._native")]
pub(crate) struct Poller(Polled);

/// What a task is waiting for.
enum Polled {
    Work(ebbtide::Future),
    Room(Room),
}

/// The Rust waker of an asyncio task. It calls a Python function that tells the task's event loop.
struct TaskWaker(DeferredRef);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        call_from_runtime(&self.0);
    }
}

#[pymethods]
impl Poller {
    /// Returns whether the future is ready, or raises its failure. If it is not ready, a runtime
    /// thread will call `wake` when it is time to poll again.
    fn poll(&mut self, wake: Bound<'_, PyAny>) -> PyResult<bool> {
        if is_exiting() {
            // The interpreter is exiting, so no runtime thread could attach to wake the task. The
            // only way to finish is to block, either here or in the call that needs the room.
            return match &self.0 {
                Polled::Work(future) => wait(wake.py(), future, None).map(|()| true),
                Polled::Room(_) => Ok(true),
            };
        }
        let py = wake.py();
        let waker = Waker::from(Arc::new(TaskWaker(DeferredRef::new(wake))));
        let poll = || match &mut self.0 {
            Polled::Work(future) => Pin::new(future).poll(&mut Context::from_waker(&waker)),
            Polled::Room(room) => Pin::new(room).poll(&mut Context::from_waker(&waker)),
        };
        match py.detach(poll) {
            Poll::Ready(result) => result.or_raise(py).map(|()| true),
            Poll::Pending => Ok(false),
        }
    }

    /// Withdraws the wait, so that the runtime lets go of `wake`.
    fn close(&mut self) {
        self.0 = Polled::Work(ebbtide::Future::ready());
    }
}

/// Waits for an array or a future, or for an iterable of them, which may be of different clients.
/// Raises the first failure among them.
#[pyfunction]
#[pyo3(signature = (awaited, /, timeout=None))]
pub(crate) fn block_until_ready(awaited: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<()> {
    let py = awaited.py();
    let is_one = awaited.is_instance_of::<Array>() || awaited.is_instance_of::<Future>();
    if is_one {
        return wait(py, &future_of(awaited)?, timeout);
    }
    // The list keeps each `Future` alive during the wait, and with it the exception of its
    // callback, which becomes the `__cause__` of what this raises.
    let all = call_python!(py, "builtins".list(awaited))?;
    let futures = all.try_iter()?.map(|it| future_of(&it?)).collect::<PyResult<Vec<_>>>()?;
    wait(py, &ebbtide::Future::join(futures), timeout)
}
