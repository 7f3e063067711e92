//! Building graphs.

use ebbtide::{Arg, GraphKernel};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PySet, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::error::OrRaise;
use crate::host::HostArray;
use crate::kernel::Kernel;
use crate::sizes::BoundedList;
use crate::source::Source;
use crate::value_type::ValueType;
use crate::{Any, dtype, launch, options, scalar, view};

/// An array or token of one `Graph`. `reshape`, and indexing along the leading axis, give views that
/// share its memory.
#[pyclass(frozen, module = "ebbtide")]
pub(crate) struct Value(pub(crate) ebbtide::Value);

#[pymethods]
impl Value {
    /// Its dimensions, outermost first.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// The NumPy dtype of its elements.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        dtype::to_numpy(py, self.0.dtype()).cloned()
    }

    /// How many elements it has.
    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    /// A view of the same elements with another shape, in which one dimension may be -1.
    #[pyo3(signature = (*shape))]
    fn reshape(&self, shape: &Bound<'_, PyTuple>) -> PyResult<Self> {
        self.0.reshape(view::new_shape(shape, self.size())?).map(Self).or_raise(shape.py())
    }

    fn __len__(&self) -> PyResult<usize> {
        view::len(self.0.shape())
    }

    fn __getitem__(&self, index: Any<'_, '_>) -> PyResult<Self> {
        let (rows, row) = view::select(self.0.shape(), index)?;
        let part =
            self.0.slice(rows).and_then(|it| row.map_or(Ok(it.clone()), |row| it.reshape(row)));
        part.map(Self).or_raise(index.py())
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

/// A program of kernel launches, copies and host callbacks, which run in the order they are added.
///
/// Compiling it reports the first mistake among its nodes, which are counted from 0. One thread at a
/// time may add to it.
#[pyclass(weakref, module = "ebbtide")]
pub(crate) struct Graph {
    pub(crate) inner: ebbtide::Graph,
    /// The wrappers of its loaded kernels, which alone may show a function's object to the cycle
    /// collector. See Note [Sole owner].
    pub(crate) kernels: Py<PySet>,
}

fn inner<'a>(values: &'a [Bound<'_, Value>]) -> Vec<&'a ebbtide::Value> {
    values.iter().map(|it| &it.get().0).collect()
}

#[pymethods]
impl Graph {
    #[new]
    #[pyo3(signature = (name="graph"))]
    fn new(py: Python<'_>, name: &str) -> PyResult<Self> {
        Ok(Self { inner: ebbtide::Graph::new(name), kernels: PySet::empty(py)?.unbind() })
    }

    /// The next input. It can only be read, unless it is donated: then each execution takes its array
    /// over, and the graph may write it, return it or use its memory for other values.
    #[pyo3(signature = (shape, dtype, *, donate=false))]
    fn parameter(
        &mut self,
        shape: Any<'_, '_>,
        dtype: Any<'_, '_>,
        donate: bool,
    ) -> PyResult<Value> {
        let value = self.inner.parameter_of(ValueType::new(shape, dtype)?.0);
        if donate {
            self.inner.donate(&value).or_raise(shape.py())?;
        }
        Ok(Value(value))
    }

    /// A copy of `value`, which is anything that NumPy accepts. It can only be read.
    #[pyo3(signature = (value, dtype=None))]
    fn constant(&mut self, value: Any<'_, '_>, dtype: Option<Any<'_, '_>>) -> PyResult<Value> {
        Ok(Value(self.inner.constant_of(HostArray::new(value, dtype, true)?.to_owned()?)))
    }

    /// A value for nodes to write and read. It starts stale, and has memory only from its first use to
    /// its last.
    fn temporary(&mut self, shape: Any<'_, '_>, dtype: Any<'_, '_>) -> PyResult<Value> {
        Ok(Value(self.inner.temporary_of(ValueType::new(shape, dtype)?.0)))
    }

    /// A token, which is None to a callback. As a result it is an empty array that is ready when the
    /// execution has ended. With `parameter=True` it is the next input, and takes such an array.
    #[pyo3(signature = (*, parameter=false))]
    fn token(&mut self, parameter: bool) -> Value {
        let token = ebbtide::ValueType::token();
        Value(if parameter {
            self.inner.parameter_of(token)
        } else {
            self.inner.temporary_of(token)
        })
    }

    /// Adds what `Kernel.launch` does, with values in place of arrays.
    ///
    /// A `Source` is compiled with the graph. Its parameters are not known before, so its scalars
    /// must be NumPy's.
    #[pyo3(signature = (kernel, /, *args, size=None, grid=None, block=None, shared_bytes=0))]
    fn launch(
        &mut self,
        kernel: Any<'_, '_>,
        args: &Bound<'_, PyTuple>,
        size: Option<i64>,
        grid: Option<Any<'_, '_>>,
        block: Option<Any<'_, '_>>,
        shared_bytes: u32,
    ) -> PyResult<()> {
        let py = kernel.py();
        let loaded = kernel.cast::<Kernel>().map(|it| &it.get().inner).ok();
        let origin = match (loaded, kernel.cast::<Source>()) {
            (Some(loaded), _) => GraphKernel::from(loaded),
            (_, Ok(source)) => source.get().0.clone(),
            _ => {
                let given = kernel.get_type();
                return Err(PyTypeError::new_err(format!(
                    "a graph launches an ebbtide.Kernel or an ebbtide.Source, not {given}"
                )));
            }
        };
        let grid = launch::grid(py, size, grid, block, shared_bytes)?;
        let args = Vec::from_iter(args);
        let mut converted = Vec::new();
        for (index, arg) in args.iter().enumerate() {
            converted.push(match (arg.cast::<Value>(), loaded) {
                (Ok(value), _) => Arg::from(&value.get().0),
                (_, Some(loaded)) => Arg::scalar(launch::scalar(loaded, index, arg, "Value")?),
                (_, None) => Arg::scalar(launch::typed_scalar(index, arg)?),
            });
        }
        if loaded.is_some() {
            self.kernels.bind(py).add(kernel)?;
        }
        self.inner.launch(origin, grid, &converted[..]);
        Ok(())
    }

    /// Adds a copy between two values of one dtype and shape.
    fn copy(&mut self, source: &Value, destination: &Value) {
        self.inner.copy(&source.0, &destination.0);
    }

    /// Adds a node that sets every element of `destination` to `value`.
    fn fill(&mut self, destination: &Value, value: Any<'_, '_>) -> PyResult<()> {
        self.inner.fill_scalar(&destination.0, scalar::of_fill(value, destination.0.dtype())?);
        Ok(())
    }

    /// Adds a node that sends a copy of `source` to the `HostCallback.send_recv` that has `channel`.
    fn send(&mut self, channel: Any<'_, '_>, source: &Value) -> PyResult<()> {
        self.inner.send(options::channel(channel)?, &source.0);
        Ok(())
    }

    /// Adds a node that overwrites `destination` with the result that a callback has for `channel`.
    fn recv(&mut self, channel: Any<'_, '_>, destination: &Value) -> PyResult<()> {
        self.inner.recv(options::channel(channel)?, &destination.0);
        Ok(())
    }

    /// Adds a call of the callable at position `callback` of `host_callbacks`. It gets copies of
    /// `operands`, and what it returns overwrites `results`.
    #[pyo3(signature = (callback, operands=BoundedList::EMPTY, results=BoundedList::EMPTY))]
    fn call(
        &mut self,
        callback: Any<'_, '_>,
        operands: BoundedList<Bound<'_, Value>>,
        results: BoundedList<Bound<'_, Value>>,
    ) -> PyResult<()> {
        let position = options::count("a callback's position in host_callbacks", callback)?;
        self.inner.call(position, &inner(&operands), &inner(&results));
        Ok(())
    }

    /// Adds a call of the `HostCallback.output` with this id. Operands that are None here, or past the
    /// end, are None there.
    fn output(
        &mut self,
        id: Any<'_, '_>,
        operands: BoundedList<Option<Bound<'_, Value>>>,
    ) -> PyResult<()> {
        let operands: Vec<_> = operands.iter().map(|it| Some(&it.as_ref()?.get().0)).collect();
        self.inner.output(options::count("id", id)? as u64, &operands);
        Ok(())
    }

    /// Makes these values, as they are after the last node, the next outputs.
    #[pyo3(signature = (*values))]
    fn result(&mut self, values: Vec<Bound<'_, Value>>) {
        values.iter().for_each(|it| self.inner.result(&it.get().0));
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.inner)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.kernels)
    }
}
