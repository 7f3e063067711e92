//! `ebbtide.LoadedExecutable`: putting an executable on its devices with its callbacks, and running
//! it.

use ebbtide::{CallbackRole, LoadOptions};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};
use smallvec::SmallVec;

use crate::array::Array;
use crate::callback::{self, HostCallback};
use crate::client::Client;
use crate::current;
use crate::device::Device;
use crate::error::{OrRaise, invalid};
use crate::executable::Executable;
use crate::future::Future;
use crate::interpreter::{blocking, call_python};
use crate::kernel::Kernel;
use crate::lent::{LentObject, UseGuard};
use crate::placement::PlacementArgs;
use crate::sizes::{self, BoundedList};
use crate::stack::{self, blocking_with_stack};
use crate::stream::Stream;
use crate::symbol::call_scalars;

/// An executable that is ready to run, from any number of threads and streams at once.
#[pyclass(frozen, extends = Executable, module = "ebbtide")]
pub(crate) struct LoadedExecutable {
    inner: ebbtide::LoadedExecutable,
    client: Py<Client>,
    /// The executable's host callbacks, if it has any.
    lent: Option<Py<LentObject>>,
}

/// The keywords that `Client.load`, `compile_and_load` and `deserialize_executable` share.
pub(crate) struct LoadArgs<'py> {
    pub(crate) devices: Option<BoundedList<Bound<'py, Device>>>,
    pub(crate) host_callbacks: BoundedList<Bound<'py, PyAny>>,
    pub(crate) deserializer: Option<Bound<'py, PyAny>>,
    pub(crate) arrays: Option<BoundedList<Bound<'py, Array>>>,
}

impl<'py> LoadArgs<'py> {
    /// The executable's callbacks, in order. They are the given ones, or else those that a lowered
    /// function has brought. Each that the deserializer makes is inserted at the position that it
    /// was saved from.
    fn handles(
        &self,
        py: Python<'py>,
        executable: &Executable,
    ) -> PyResult<Vec<Bound<'py, HostCallback>>> {
        let handle = |it: &Bound<'py, PyAny>| match it.cast::<HostCallback>() {
            Ok(handle) => Ok(handle.clone()),
            Err(_) => Bound::new(py, HostCallback::new(CallbackRole::Indexed, it, None)?),
        };
        let mut handles = self.host_callbacks.iter().map(handle).collect::<PyResult<Vec<_>>>()?;
        if let Some(own) = executable.callbacks.as_ref().map(|it| it.bind(py)) {
            let wanted = own.len();
            let given = handles.len();
            if given == 0 {
                return own.iter().map(|it| handle(&it)).collect();
            } else if given != wanted {
                let message = format!(
                    "the lowered function has {wanted} host callbacks, but is given {given}; \
                     leave host_callbacks out, and it brings its own"
                );
                return Err(invalid(py, message));
            }
        }
        let Some(deserializer) = &self.deserializer else { return Ok(handles) };
        for saved in executable.inner.saved_callbacks() {
            let position = saved.position();
            let bytes = saved.bytes();
            if position > handles.len() {
                let message =
                    format!("callback {} was not saved; give it in host_callbacks", handles.len());
                return Err(invalid(py, message));
            }
            // A saved callback shows its role only once it is bound, so it is bound to a function
            // that is never called.
            let role = saved.bind(|_| Ok(Vec::new())).role().clone();
            let serializer = call_python!(py, "ebbtide._calls".serialized_as(bytes))?;
            let handle =
                HostCallback::new(role, &deserializer.call1((bytes,))?, Some(&serializer))?;
            handles.insert(position, Bound::new(py, handle)?);
        }
        Ok(handles)
    }

    /// Loads `executable` on `client`, and enters it among the client's live executables.
    pub(crate) fn load(
        self,
        client: &Bound<'py, Client>,
        executable: &Executable,
    ) -> PyResult<Bound<'py, LoadedExecutable>> {
        let py = client.py();
        let ours = client.get();
        let compiled = &executable.inner;
        let handles = self.handles(py, executable)?;
        let mut options = LoadOptions::new();
        if let Some(devices) = &self.devices {
            options = options.devices(devices.iter().map(|it| it.get().inner.clone()));
        }
        let mut held = executable.held.clone();
        if let Some(arrays) = &self.arrays {
            held.extend(arrays.iter().filter_map(|it| it.get().begin_use()).map(Some));
            options = options.arrays(arrays.iter().map(|it| it.get().inner.clone()));
        }
        let mut owner = None;
        if !handles.is_empty() {
            let (callbacks, bindings) = callback::bind(&handles, ours.failed_calls.bind(py))?;
            options = callbacks.into_iter().fold(options, LoadOptions::callback);
            owner = Some(bindings);
        }
        let kernels = executable.kernels.bind(py);
        let begin_use =
            |it: Bound<'_, PyAny>| Ok(LentObject::begin_use(&it.cast::<Kernel>()?.get().lent));
        let _uses = kernels.iter().map(begin_use).collect::<PyResult<Vec<_>>>()?;
        let inner = blocking_with_stack(py, || ours.inner.load(compiled, options))?;

        let watched = inner.clone();
        let lent =
            owner.map(|it| LentObject::new(py, &it, move || watched.is_idle())).transpose()?;
        let callbacks = executable.callbacks.as_ref().map(|it| it.clone_ref(py));
        let kernels = kernels.clone().unbind();
        let base = Executable { inner: compiled.clone(), kernels, callbacks, held };
        let loaded = LoadedExecutable { inner, client: client.clone().unbind(), lent };
        let loaded = Bound::new(py, PyClassInitializer::from(base).add_subclass(loaded))?;
        ours.executables.add(&loaded)?;
        Ok(loaded)
    }
}

/// One device's part of an execution: its stream and its arguments.
struct Shard<'a> {
    stream: ebbtide::Stream,
    args: SmallVec<[&'a ebbtide::Array; 8]>,
    /// The guards of the arguments that alias Python objects. See Note [Sole owner] in `lent`.
    _uses: Vec<UseGuard>,
}

impl LoadedExecutable {
    /// Converts one device's arguments, and chooses its stream.
    ///
    /// Without a `stream` or a `device`, the device is one of the executable's own: that of the
    /// first argument which is on one, or else that of the innermost entered stream, or else the
    /// first.
    #[inline]
    fn shard<'a, 'py>(
        &self,
        args: &'a Bound<'py, PyTuple>,
        stream: Option<&Bound<'py, Stream>>,
        device: Option<usize>,
    ) -> PyResult<Shard<'a>> {
        let py = args.py();
        let devices = self.inner.local_devices();
        let mut arrays = SmallVec::<[&ebbtide::Array; 8]>::new();
        let mut _uses = Vec::new();
        for (index, value) in args.iter_borrowed().enumerate() {
            let Ok(array) = value.cast::<Array>().map(|it| it.get()) else {
                return Err(PyTypeError::new_err(format!(
                    "argument {index} of `{}` needs an ebbtide.Array, not {}; {}",
                    self.inner.name(),
                    value.get_type(),
                    call_python!(py, "ebbtide._modules".advice_on_argument(value))?
                )));
            };
            _uses.extend(array.begin_use().map(Some));
            arrays.push(&array.inner);
        }
        let of_arrays = || arrays.iter().map(|it| it.device()).find(|it| devices.contains(it));
        let device = match device.or_else(|| of_arrays().map(|it| it.id())) {
            Some(device) => device,
            None => current::entered(py, |it| devices.contains(it))?
                .map_or(devices[0].id(), |stream| stream.get().inner.device().id()),
        };
        let placement = PlacementArgs { stream, ..PlacementArgs::default() };
        Ok(Shard {
            stream: placement.resolve(self.client.bind(py), Some(device))?.stream,
            args: arrays,
            _uses,
        })
    }

    /// Issues one execution on one device.
    #[inline]
    fn run<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        stream: Option<&Bound<'py, Stream>>,
        scalars: &[Bound<'py, PyAny>],
    ) -> PyResult<ebbtide::Execution> {
        let _use = LentObject::begin_use(&self.lent);
        let shard = self.shard(args, stream, None)?;
        let scalars = call_scalars(&self.inner, scalars)?;
        let execute = || shard.stream.execute_with(&self.inner, &shard.args, &scalars);
        blocking_with_stack(args.py(), execute)
    }

    /// Wraps the outputs of an execution as a tuple of `Array`s.
    #[inline]
    fn outputs<'py>(
        &self,
        py: Python<'py>,
        outputs: Vec<ebbtide::Array>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let wrap = |array: ebbtide::Array| {
            let device = self.client.get().device(py, array.device().id())?;
            Array::new(&device.get().memory_of(py, array.memory().kind())?, array, None)
        };
        PyTuple::new(py, outputs.into_iter().map(wrap).collect::<PyResult<SmallVec<[_; 8]>>>()?)
    }

    /// Wraps the outputs and the future of an execution as an `ebbtide.Execution`.
    fn execution<'py>(
        &self,
        py: Python<'py>,
        it: ebbtide::Execution,
    ) -> PyResult<Bound<'py, PyAny>> {
        call_python!(
            py,
            "ebbtide._records".Execution(self.outputs(py, it.outputs)?, Future::from(it.future))
        )
    }
}

/// The iterable of arguments `values` as a tuple. An array and a dict are iterable too, but passing
/// one is a mistake, so they are refused.
fn tuple<'py>(values: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyTuple>> {
    if values.is_instance_of::<Array>() {
        return Err(PyTypeError::new_err("expected a sequence of arguments, not one array"));
    } else if values.is_instance_of::<PyDict>() {
        return Err(PyTypeError::new_err(
            "expected a sequence of arguments, not a dict; pass jax.tree.leaves(arguments)",
        ));
    }
    Ok(call_python!(values.py(), "builtins".tuple(values))?.cast_into()?)
}

#[pymethods]
impl LoadedExecutable {
    /// Queues an execution after the last writes of `args`, and returns a tuple of its outputs at
    /// once. Donated arguments then read as deleted. The stream is by default the current one of
    /// the arrays' device. `scalars` are those that the graph has declared, in order.
    #[pyo3(signature = (*args, stream=None, scalars=BoundedList::EMPTY))]
    fn __call__<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        stream: Option<&Bound<'py, Stream>>,
        scalars: BoundedList<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        self.outputs(args.py(), self.run(args, stream, &scalars)?.outputs)
    }

    /// Like a call, with a sequence of arguments. Returns the outputs and the future of the
    /// execution.
    #[pyo3(signature = (args, *, stream=None, scalars=BoundedList::EMPTY))]
    fn execute<'py>(
        &self,
        args: &Bound<'py, PyAny>,
        stream: Option<&Bound<'py, Stream>>,
        scalars: BoundedList<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.execution(args.py(), self.run(&tuple(args)?, stream, &scalars)?)
    }

    /// Like `execute`, on each of the executable's devices. `args` has a sequence of arguments for
    /// each device, and `streams`, if given, a stream for each, in the order of `local_devices`.
    /// All get the same `scalars`, and are checked before any execution starts.
    #[pyo3(signature = (args, *, streams=None, scalars=BoundedList::EMPTY))]
    fn execute_sharded<'py>(
        &self,
        py: Python<'py>,
        args: BoundedList<Bound<'py, PyAny>>,
        streams: Option<BoundedList<Bound<'py, Stream>>>,
        scalars: BoundedList<Bound<'py, PyAny>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let _use = LentObject::begin_use(&self.lent);
        let devices = self.inner.local_devices();
        let counts = [
            ("lists of arguments", Some(args.len())),
            ("streams", streams.as_ref().map(|it| it.len())),
        ];
        for (what, given) in counts {
            if let Some(given) = given.filter(|&it| it != devices.len()) {
                let name = self.inner.name();
                let wanted = devices.len();
                return Err(invalid(
                    py,
                    format!("`{name}` is on {wanted} devices, but got {given} {what}"),
                ));
            }
        }
        let args = args.iter().map(tuple).collect::<PyResult<Vec<_>>>()?;
        let mut shards = Vec::new();
        for (index, (args, device)) in args.iter().zip(devices).enumerate() {
            shards.push(self.shard(
                args,
                streams.as_ref().map(|it| &it[index]),
                Some(device.id()),
            )?);
        }
        let calls: Vec<_> = shards.iter().map(|it| (&it.stream, &it.args[..])).collect();
        let scalars = call_scalars(&self.inner, &scalars)?;
        let executions =
            blocking_with_stack(py, || self.inner.execute_sharded_with(&calls, &scalars))?;
        executions.into_iter().map(|it| self.execution(py, it)).collect()
    }

    /// Like `Executable.serialize`, with the bytes of each callback that has a serializer.
    fn serialize<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let _use = LentObject::begin_use(&self.lent);
        sizes::to_bytes(py, &blocking(py, || self.inner.serialize())?)
    }

    /// The client that the executable is loaded on.
    #[getter]
    fn client(&self) -> &Py<Client> {
        &self.client
    }

    /// The devices that the executable is on, in the order of their replicas and partitions.
    fn local_devices<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, Device>>> {
        self.inner.local_devices().iter().map(|it| self.client.get().device(py, it.id())).collect()
    }

    /// How many runs of its work were launched as CUDA graphs, how many graphs were built, how many
    /// runs fell back on single steps, and the latest error of a graph.
    fn replay_stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let stats = self.inner.replay_stats().or_raise(py)?;
        let dict = PyDict::new(py);
        dict.set_item("graph_launches", stats.graph_launches)?;
        dict.set_item("graph_builds", stats.graph_builds)?;
        dict.set_item("fallbacks", stats.fallbacks)?;
        dict.set_item("last_error", stats.last_error.map(|error| error.to_string()))?;
        Ok(dict)
    }

    /// The Python stack at which the executable was loaded.
    #[getter]
    fn traceback<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        stack::traceback(py, self.inner.traceback())
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.inner)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.client).and_then(|()| visit.call(&self.lent))
    }
}
