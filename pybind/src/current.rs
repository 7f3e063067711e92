//! The state that decides which stream a call uses when it names none: the streams entered by `with
//! stream:` blocks, and the execution stream id.
//!
//! This state belongs to a thread, or under asyncio to a task. It lives in a Python context
//! variable, so a task starts with its creator's state and then has its own. Contexts can also be
//! copied to other threads, as `asyncio.to_thread` does, and those must not inherit the state. So
//! the variable's value, a tuple `(thread, id, streams)`, names the thread that set it, and any
//! other thread ignores it.

use std::borrow::Cow;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use crate::device::Device;
use crate::error::OrRaise;
use crate::interpreter::{cached, call_python, this_thread};
use crate::stream::Stream;

/// The context variable. The first change of the state makes it, so a program that never changes
/// the state does not pay for looking it up on every call.
static VARIABLE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

/// The state of one thread or task.
struct Current<'py> {
    /// The execution stream id.
    id: u64,
    /// The streams of the open `with` blocks, outermost first.
    streams: Bound<'py, PyTuple>,
}

impl<'py> Current<'py> {
    /// The state of the calling thread or task, or `None` if it has never set any.
    #[inline]
    fn find(py: Python<'py>) -> PyResult<Option<Self>> {
        let Some(variable) = VARIABLE.get(py) else { return Ok(None) };
        let value = variable.bind(py).call_method1(intern!(py, "get"), (py.None(),))?;
        let value: Option<(u64, u64, Bound<'py, PyTuple>)> = value.extract()?;
        let ours = value.filter(|&(thread, ..)| thread == this_thread());
        Ok(ours.map(|(_, id, streams)| Self { id, streams }))
    }

    /// Lets `edit` change the id and the entered streams, and stores the result as a new value. The
    /// old value is left as it is, since other tasks may share it.
    fn change(
        py: Python<'py>,
        edit: impl FnOnce(&mut u64, &mut Vec<Bound<'py, PyAny>>),
    ) -> PyResult<()> {
        let found = Self::find(py)?.map(|it| (it.id, it.streams.iter().collect()));
        let (mut id, mut streams) = found.unwrap_or_default();
        edit(&mut id, &mut streams);
        let variable =
            cached(py, &VARIABLE, || call_python!(py, "contextvars".ContextVar("ebbtide")))?;
        let value = (this_thread(), id, PyTuple::new(py, streams)?);
        variable.call_method1(intern!(py, "set"), (value,)).map(drop)
    }
}

/// Begins a `with stream:` block.
pub(crate) fn enter(stream: &Bound<'_, Stream>) -> PyResult<()> {
    Current::change(stream.py(), |_, streams| streams.push(stream.clone().into_any()))
}

/// Ends the innermost `with` block of `stream`. That need not be the innermost block of all, since
/// blocks inside generators can end in any order.
pub(crate) fn leave(stream: &Bound<'_, Stream>) -> PyResult<()> {
    Current::change(stream.py(), |_, streams| {
        streams.iter().rposition(|it| it.is(stream)).map(|index| streams.remove(index));
    })
}

/// The innermost entered stream whose device `wanted` accepts.
#[inline]
pub(crate) fn entered<'py>(
    py: Python<'py>,
    wanted: impl Fn(&ebbtide::Device) -> bool,
) -> PyResult<Option<Bound<'py, Stream>>> {
    let Some(current) = Current::find(py)? else { return Ok(None) };
    let mut streams = current.streams.iter().rev().filter_map(|it| it.cast_into::<Stream>().ok());
    Ok(streams.find(|stream| wanted(stream.get().inner.device())))
}

/// The stream of `device` that the execution stream id of this thread or task stands for. It
/// ignores the entered streams.
#[inline]
pub(crate) fn stream_for_id<'a>(
    py: Python<'_>,
    device: &'a Device,
) -> PyResult<Cow<'a, ebbtide::Stream>> {
    let stream = match get_execution_stream_id(py)? {
        0 => device.default_stream.as_ref().map(Cow::Borrowed).map_err(Clone::clone),
        // The facade keeps an id for each thread and knows nothing of tasks, so it is told ours.
        id => {
            ebbtide::with_execution_stream_id(id, || device.inner.current_stream()).map(Cow::Owned)
        }
    };
    stream.or_raise(py)
}

/// This thread's or task's execution stream id. It starts as 0, which stands for each device's
/// default stream.
#[pyfunction]
#[inline]
pub(crate) fn get_execution_stream_id(py: Python<'_>) -> PyResult<u64> {
    Ok(Current::find(py)?.map_or(0, |current| current.id))
}

/// Sets this thread's or task's execution stream id. Each id but 0 has a stream of its own on each
/// device.
#[pyfunction]
pub(crate) fn set_execution_stream_id(py: Python<'_>, id: u64) -> PyResult<()> {
    Current::change(py, |current, _| *current = id)
}
