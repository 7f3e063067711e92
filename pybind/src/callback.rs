//! The host callbacks of executables: `ebbtide.HostCallback`, and the closures through which the
//! runtime calls Python functions.
//!
//! At load time, [`bind`] makes a `Binding` of `_calls.py` for each callback, and a closure of the
//! facade that calls it. The closure runs on a runtime thread: it attaches to the interpreter,
//! shows the operands as NumPy arrays, and copies the results back.

use std::sync::Arc;

use ebbtide::{BoxError, CallbackRole, ForeignException};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::error::{NOT_RUN, invalid, run_call};
use crate::garbage::DeferredRef;
use crate::host::HostArray;
use crate::interpreter::{attach, call_python};
use crate::sizes::{BoundedList, copy_of};
use crate::value_type::ValueType;
use crate::{Any, dtype, options};

/// A function for `host_callbacks` that an executable finds by its channels or by its id, and not
/// by its position. Make one with `send_recv` or `output`.
#[pyclass(frozen, weakref, module = "ebbtide")]
pub(crate) struct HostCallback {
    role: CallbackRole,
    function: Py<PyAny>,
    serializer: Option<Py<PyAny>>,
}

/// Returns `value` if it can be called, and otherwise raises `TypeError`.
pub(crate) fn callable<'a, 'py>(value: Any<'a, 'py>) -> PyResult<Any<'a, 'py>> {
    match value.is_callable() {
        true => Ok(value),
        false => Err(PyTypeError::new_err(format!("{} is not callable", value.get_type()))),
    }
}

/// Pairs each of `types` with the channel at the same position. The two names are those of the
/// Python arguments, for the error if the lengths differ.
fn channels(
    py: Python<'_>,
    types_name: &str,
    types: &[Bound<'_, PyAny>],
    channels_name: &str,
    channels: &[Bound<'_, PyAny>],
) -> PyResult<Vec<(u16, ebbtide::ValueType)>> {
    if types.len() != channels.len() {
        let wanted = types.len();
        let given = channels.len();
        return Err(invalid(
            py,
            format!("there are {wanted} {types_name}, but {given} {channels_name}"),
        ));
    }
    let pair = |(channel, it)| Ok((options::channel(channel)?, ValueType::of(it)?));
    channels.iter().zip(types).map(pair).collect()
}

impl HostCallback {
    pub(crate) fn new(
        role: CallbackRole,
        function: Any<'_, '_>,
        serializer: Option<Any<'_, '_>>,
    ) -> PyResult<Self> {
        let keep = |it| callable(it).map(|it| it.clone().unbind());
        let serializer = serializer.map(keep).transpose()?;
        Ok(Self { role, function: callable(function)?.clone().unbind(), serializer })
    }
}

#[pymethods]
impl HostCallback {
    /// A callback that gets what a program sends on `send_channel_ids`, as read-only NumPy arrays
    /// and None for a token. It returns a tuple, whose items the program receives on
    /// `recv_channel_ids`.
    ///
    /// Each shape is a `ValueType`, or anything with a `shape` and a `dtype`.
    /// `serializer(function)` returns the bytes that stand for the function in a serialized
    /// executable.
    #[staticmethod]
    #[pyo3(signature = (
        function, operand_shapes, result_shapes, send_channel_ids, recv_channel_ids, *,
        serializer=None,
    ))]
    fn send_recv<'py>(
        function: Any<'_, 'py>,
        operand_shapes: BoundedList<Bound<'py, PyAny>>,
        result_shapes: BoundedList<Bound<'py, PyAny>>,
        send_channel_ids: BoundedList<Bound<'py, PyAny>>,
        recv_channel_ids: BoundedList<Bound<'py, PyAny>>,
        serializer: Option<Any<'_, 'py>>,
    ) -> PyResult<Self> {
        let py = function.py();
        let sends =
            channels(py, "operand_shapes", &operand_shapes, "send_channel_ids", &send_channel_ids)?;
        let recvs =
            channels(py, "result_shapes", &result_shapes, "recv_channel_ids", &recv_channel_ids)?;
        Self::new(CallbackRole::SendRecv { sends, recvs }, function, serializer)
    }

    /// A callback for `Graph.output` nodes with this id. It is called as `function(replica,
    /// partition, arrays)`, with a list of `operand_count` read-only NumPy arrays, and None where
    /// one is missing.
    #[staticmethod]
    #[pyo3(signature = (function, id, operand_count, *, serializer=None))]
    fn output<'py>(
        function: Any<'_, 'py>,
        id: Any<'_, 'py>,
        operand_count: Any<'_, 'py>,
        serializer: Option<Any<'_, 'py>>,
    ) -> PyResult<Self> {
        let id = options::count("id", id)? as u64;
        let operands = options::count("operand_count", operand_count)?;
        Self::new(CallbackRole::Output { id, operands }, function, serializer)
    }

    fn __repr__(&self) -> String {
        format!("HostCallback({:?})", self.role)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.function).and_then(|()| visit.call(&self.serializer))
    }
}

/// A read-only NumPy array over the bytes of `array`, which it keeps alive through a capsule.
fn to_numpy(py: Python<'_>, array: ebbtide::HostArray) -> PyResult<Bound<'_, PyAny>> {
    let address = array.as_bytes().as_ptr().expose_provenance();
    let value_type = array.value_type();
    let shape = PyTuple::new(py, value_type.shape())?;
    let dtype = dtype::to_numpy(py, value_type.dtype())?;
    let keeper = PyCapsule::new_with_value(py, array, c"ebbtide.operand")?;
    call_python!(py, "ebbtide._host".read_only(address, shape, dtype, keeper))
}

/// Runs one call of `binding`, a `Binding` of `_calls.py`, and copies its results.
///
/// The inner error is an exception of the program's function. The outer one is a failure to convert
/// an operand or a result.
fn invoke(
    binding: Any<'_, '_>,
    call: ebbtide::Call,
) -> PyResult<Result<Vec<ebbtide::HostArray>, ForeignException>> {
    let py = binding.py();
    let operands = call.operands.into_iter().map(|it| it.map(|it| to_numpy(py, it)).transpose());
    let operands = operands.collect::<PyResult<Vec<_>>>()?;
    let made = binding.call_method1("prepare", (call.replica, call.partition, operands))?;
    if let Err(failure) = run_call(&made)? {
        binding.setattr("last_failure", made)?;
        return Ok(Err(failure));
    }
    let result = |value: PyResult<Bound<'_, PyAny>>| match value? {
        value if value.is_none() => Ok(ebbtide::HostArray::token()),
        value => HostArray::new(&value, None, true)?.to_owned(),
    };
    made.getattr("result")?.try_iter()?.map(result).collect::<PyResult<_>>().map(Ok)
}

/// Attaches to the interpreter, from any thread, and runs `body` on item `index` of the tuple
/// `bindings`.
fn with_binding<R>(
    bindings: &DeferredRef,
    index: usize,
    body: impl FnOnce(Any<'_, '_>) -> PyResult<R>,
) -> Result<R, BoxError> {
    let run = |py: Python<'_>| {
        bindings
            .get()
            .bind(py)
            .get_item(index)
            .and_then(|it| body(&it))
            .map_err(|it| it.to_string())
    };
    Ok(attach(run).ok_or(NOT_RUN)??)
}

/// Makes the facade's callback for each of `handles`.
///
/// It also returns the one reference through which they all reach Python, a tuple of their
/// bindings, for the executable's `LentObject`. `failed_calls` is the client's set of that name.
pub(crate) fn bind(
    handles: &[Bound<'_, HostCallback>],
    failed_calls: Any<'_, '_>,
) -> PyResult<(Vec<ebbtide::HostCallback>, Arc<DeferredRef>)> {
    let py = failed_calls.py();
    let binding = |handle: &Bound<'_, HostCallback>| {
        let HostCallback { role, function, serializer } = handle.get();
        let style = match role {
            CallbackRole::SendRecv { .. } => "send_recv",
            CallbackRole::Output { .. } => "output",
            _ => "plain",
        };
        call_python!(
            py,
            "ebbtide._calls".Binding(style, function, serializer.as_ref(), failed_calls)
        )
    };
    let bindings = handles.iter().map(binding).collect::<PyResult<Vec<_>>>()?;
    let owner = DeferredRef::shared(PyTuple::new(py, bindings)?);
    // A `LentObject` takes each further clone of `owner` for a use in progress. So all the closures
    // share a single clone, behind an `Arc` of their own.
    let shared = Arc::new(owner.clone());
    let callback = |(index, handle): (usize, &Bound<'_, HostCallback>)| {
        let calls = shared.clone();
        let saves = shared.clone();
        let callback = ebbtide::HostCallback::new(move |call| {
            Ok(with_binding(&calls, index, |it| invoke(it, call))??)
        });
        let callback = callback.with_role(handle.get().role.clone());
        match handle.get().serializer {
            None => callback,
            Some(_) => callback.with_serializer(move || {
                with_binding(&saves, index, |it| copy_of(it.call_method0("serialize")?.cast()?))
            }),
        }
    };
    Ok((handles.iter().enumerate().map(callback).collect(), owner))
}
