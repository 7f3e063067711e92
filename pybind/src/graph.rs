//! `ebbtide.Graph` and `ebbtide.Value`: building a program of launches, copies and callbacks, node
//! by node. Compiling it is in `executable`.

use ebbtide::{Arg, GraphKernel};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PySet, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::array::Array;
use crate::error::OrRaise;
use crate::host::HostArray;
use crate::kernel::Kernel;
use crate::lent::UseGuard;
use crate::sizes::BoundedList;
use crate::source::Source;
use crate::symbol::{self, LaunchSize, Symbol};
use crate::value_type::ValueType;
use crate::{Any, dtype, launch, options, scalar, view};

/// An array or a token inside one `Graph`. `reshape`, `view`, `slice_at`, and indexing along the
/// leading axis give views that share its memory.
#[pyclass(frozen, module = "ebbtide")]
pub(crate) struct Value(pub(crate) ebbtide::Value);

#[pymethods]
impl Value {
    /// The value's dimensions, outermost first.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// The NumPy dtype of the elements.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        dtype::to_numpy(py, self.0.dtype()).cloned()
    }

    /// The number of elements.
    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    /// A view of the same elements with another shape, in which one dimension may be -1.
    #[pyo3(signature = (*shape))]
    fn reshape(&self, shape: &Bound<'_, PyTuple>) -> PyResult<Self> {
        self.0.reshape(view::new_shape(shape, self.size())?).map(Self).or_raise(shape.py())
    }

    /// A view of the same bytes as elements of `dtype`. The last axis grows or shrinks by the ratio
    /// of the elements' sizes.
    fn view(&self, dtype: Any<'_, '_>) -> PyResult<Self> {
        self.0.view(dtype::for_view(dtype)?).map(Self).or_raise(dtype.py())
    }

    /// A view of `rows` positions of the leading axis from `start` on, where either may be a
    /// `Symbol`. It must lie within that axis even if both have their greatest values.
    fn slice_at(&self, start: Any<'_, '_>, rows: Any<'_, '_>) -> PyResult<Self> {
        let part = self.0.slice_at(symbol::extract(start)?, symbol::extract(rows)?);
        part.map(Self).or_raise(start.py())
    }

    fn __len__(&self) -> PyResult<usize> {
        view::len(self.0.shape())
    }

    fn __getitem__(&self, index: Any<'_, '_>) -> PyResult<Self> {
        if let Ok(symbol) = index.cast::<Symbol>() {
            let row = self.0.slice_at(&symbol.get().0, 1);
            return row.and_then(|it| it.reshape(&it.shape()[1..])).map(Self).or_raise(index.py());
        }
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
/// Compiling a graph reports the first mistake among its nodes, which are counted from 0. Only one
/// thread at a time may add to a graph.
#[pyclass(weakref, module = "ebbtide")]
pub(crate) struct Graph {
    pub(crate) inner: ebbtide::Graph,
    /// The `Kernel` objects that the graph launches. A kernel that is a function pointer shows its
    /// Python object to the cycle collector through its `Kernel`. If the graph did not keep that
    /// `Kernel` reachable, the collector could finalize a function that the graph will still call.
    /// See Note [Sole owner] in `lent`.
    pub(crate) kernels: Py<PySet>,
    /// The guards of the held arrays that alias Python objects, which are in use for as long as
    /// they are held.
    pub(crate) held: Vec<UseGuard>,
}

/// Calls `add_nodes`, which runs Python code that adds to `graph`, and then ends the loop or branch
/// that those nodes are in.
fn fill_and_end(
    graph: &Bound<'_, Graph>,
    add_nodes: impl FnOnce() -> PyResult<()>,
) -> PyResult<()> {
    let added = add_nodes();
    graph.try_borrow_mut()?.inner.end();
    added
}

/// The facade's values inside the Python ones.
fn inner<'a>(values: &'a [Bound<'_, Value>]) -> Vec<&'a ebbtide::Value> {
    values.iter().map(|it| &it.get().0).collect()
}

#[pymethods]
impl Graph {
    #[new]
    #[pyo3(signature = (name="graph"))]
    fn new(py: Python<'_>, name: &str) -> PyResult<Self> {
        let kernels = PySet::empty(py)?.unbind();
        Ok(Self { inner: ebbtide::Graph::new(name), kernels, held: Vec::new() })
    }

    /// Adds an input, after those added so far. It can only be read, unless it is donated. Each
    /// execution takes a donated input's array over, so the graph may write it, return it, or use
    /// its memory for other values.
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

    /// Adds a value that is `array` itself, and not a copy. Each execution uses the array as if it
    /// were an argument. Nodes may write it only if `writable`.
    #[pyo3(signature = (array, *, writable=false))]
    fn hold(&mut self, array: &Array, writable: bool) -> Value {
        self.held.extend(array.begin_use().map(Some));
        let array = &array.inner;
        Value(if writable { self.inner.hold_mut(array) } else { self.inner.hold(array) })
    }

    /// Adds a scalar that each call gives: an integer from `least` to `most`, both included. It can
    /// be a kernel's argument, a launch's size, a view's start or length, or a loop's count.
    fn integer(&mut self, py: Python<'_>, least: i64, most: i64) -> PyResult<Symbol> {
        self.inner.integer(least..=most).map(Symbol).or_raise(py)
    }

    /// Adds a scalar that each call gives: any value of `dtype`. It can only be passed to kernels.
    fn scalar(&mut self, dtype: Any<'_, '_>) -> PyResult<Symbol> {
        Ok(Symbol(self.inner.scalar_of(dtype::extract(dtype)?)))
    }

    /// Adds a loop that runs `count` times. `body(index)` is called once, now, to add its nodes.
    fn repeat(slf: &Bound<'_, Self>, count: Any<'_, '_>, body: Any<'_, '_>) -> PyResult<()> {
        let count = symbol::extract(count)?;
        let index = slf.try_borrow_mut()?.inner.begin_repeat(&count);
        fill_and_end(slf, || body.call1((Symbol(index),)).map(drop))
    }

    /// Adds a loop that runs for as long as `flag`, a single bool or integer, is not zero. `body()`
    /// is called once, now, to add its nodes.
    fn repeat_while(slf: &Bound<'_, Self>, flag: &Value, body: Any<'_, '_>) -> PyResult<()> {
        slf.try_borrow_mut()?.inner.begin_while(&flag.0);
        fill_and_end(slf, || body.call0().map(drop))
    }

    /// Adds a branch. Each of `cases` is called now, to add its nodes. An execution runs the case
    /// whose position is in `selector`, a single bool or integer, or the last if there is none.
    fn branch(
        slf: &Bound<'_, Self>,
        selector: &Value,
        cases: BoundedList<Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let begun = slf.try_borrow_mut()?.inner.begin_branch(&selector.0, cases.len());
        begun.or_raise(slf.py())?;
        fill_and_end(slf, || {
            for (number, case) in cases.iter().enumerate() {
                if number > 0 {
                    slf.try_borrow_mut()?.inner.next_case();
                }
                case.call0()?;
            }
            Ok(())
        })
    }

    /// Adds a copy of `value`, which is anything that NumPy accepts. It can only be read.
    #[pyo3(signature = (value, dtype=None))]
    fn constant(&mut self, value: Any<'_, '_>, dtype: Option<Any<'_, '_>>) -> PyResult<Value> {
        Ok(Value(self.inner.constant_of(HostArray::new(value, dtype, true)?.to_owned()?)))
    }

    /// Adds a value for nodes to write and read. Its elements start as whatever the memory last
    /// held, and it has memory only from its first use to its last.
    fn temporary(&mut self, shape: Any<'_, '_>, dtype: Any<'_, '_>) -> PyResult<Value> {
        Ok(Value(self.inner.temporary_of(ValueType::new(shape, dtype)?.0)))
    }

    /// Adds a token, a value with no data that only orders work. A callback gets None for it. As a
    /// result of the graph, it is an empty array that is ready when the execution has ended. With
    /// `parameter=True` the token is an input, and takes such an array.
    #[pyo3(signature = (*, parameter=false))]
    fn token(&mut self, parameter: bool) -> Value {
        let token = ebbtide::ValueType::token();
        Value(if parameter {
            self.inner.parameter_of(token)
        } else {
            self.inner.temporary_of(token)
        })
    }

    /// Adds a node that does what `Kernel.launch` does, with values in place of arrays. A `Symbol` can
    /// stand for a scalar, for `size`, or for a count of `grid`.
    ///
    /// A `Source` is compiled with the graph. The types of its parameters are not known until then,
    /// so its scalars must be NumPy's, which carry a dtype.
    #[pyo3(signature = (kernel, /, *args, size=None, grid=None, block=None, shared_bytes=0))]
    fn launch(
        &mut self,
        kernel: Any<'_, '_>,
        args: &Bound<'_, PyTuple>,
        size: Option<Any<'_, '_>>,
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
        let size = symbol::launch_size(py, size, grid, block, shared_bytes)?;
        let args = Vec::from_iter(args);
        let mut structs = Vec::new();
        for (index, arg) in args.iter().enumerate() {
            structs.push(match loaded {
                _ if arg.is_instance_of::<Value>() || arg.is_instance_of::<Symbol>() => None,
                Some(loaded) => launch::struct_for(loaded, index, arg)?,
                None => launch::struct_bytes(arg)?,
            });
        }
        let mut converted = Vec::new();
        for (index, arg) in args.iter().enumerate() {
            if let Some(bytes) = &structs[index] {
                converted.push(Arg::from_bytes(bytes));
                continue;
            }
            if let Ok(symbol) = arg.cast::<Symbol>() {
                converted.push(Arg::from(&symbol.get().0));
                continue;
            }
            converted.push(match (arg.cast::<Value>(), loaded) {
                (Ok(value), _) => Arg::from(&value.get().0),
                (_, Some(loaded)) => Arg::scalar(launch::scalar(loaded, index, arg, "Value")?),
                (_, None) => Arg::scalar(launch::typed_scalar(index, arg)?),
            });
        }
        if loaded.is_some() {
            self.kernels.bind(py).add(kernel)?;
        }
        match size {
            LaunchSize::Fixed(grid) => self.inner.launch(origin, grid, &converted[..]),
            LaunchSize::Varying(grid) => self.inner.launch_sized(origin, grid, &converted[..]),
        }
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

    /// Adds a node that sends a copy of `source` to the `HostCallback.send_recv` that has
    /// `channel`.
    fn send(&mut self, channel: Any<'_, '_>, source: &Value) -> PyResult<()> {
        self.inner.send(options::channel(channel)?, &source.0);
        Ok(())
    }

    /// Adds a node that overwrites `destination` with the result that a `HostCallback.send_recv`
    /// has returned for `channel`.
    fn recv(&mut self, channel: Any<'_, '_>, destination: &Value) -> PyResult<()> {
        self.inner.recv(options::channel(channel)?, &destination.0);
        Ok(())
    }

    /// Adds a call of the callable at position `callback` of `host_callbacks`. The callable gets
    /// copies of `operands`, and what it returns overwrites `results`.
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

    /// Adds a call of the `HostCallback.output` with this id. The callback gets None for each
    /// operand that is None here, and for each that it expects beyond the end of `operands`.
    fn output(
        &mut self,
        id: Any<'_, '_>,
        operands: BoundedList<Option<Bound<'_, Value>>>,
    ) -> PyResult<()> {
        let operands: Vec<_> = operands.iter().map(|it| Some(&it.as_ref()?.get().0)).collect();
        self.inner.output(options::count("id", id)? as u64, &operands);
        Ok(())
    }

    /// Adds these values, as they are after the last node, to the graph's outputs.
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
