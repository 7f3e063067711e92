//! `ebbtide.Kernel`: loading a kernel, and launching it on a stream.
//!
//! `source` turns the code or function into the facade's `Source`, and `launch` converts the grid
//! and the scalars.

use std::sync::Arc;

use ebbtide::Arg;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit};
use smallvec::SmallVec;

use crate::array::Array;
use crate::client::Client;
use crate::error::OrRaise;
use crate::future::Future;
use crate::garbage::DeferredRef;
use crate::interpreter::blocking;
use crate::launch;
use crate::lent::LentObject;
use crate::placement::PlacementArgs;
use crate::source::{Options, Source, describe, from_code};
use crate::stream::Stream;

/// One function in a backend's own language. A launch runs it on arrays, which it changes in place,
/// and on scalars.
#[pyclass(frozen, weakref, module = "ebbtide")]
pub(crate) struct Kernel {
    pub(crate) inner: ebbtide::Kernel,
    client: Py<Client>,
    /// For a kernel that is a function pointer, the ctypes or Numba object that the pointer came
    /// from. For a library call, the object that holds its function.
    pub(crate) lent: Option<Py<LentObject>>,
}

/// The language that code is taken to be in, if the caller names none.
fn own_language(client: &ebbtide::Client) -> &'static str {
    match client.raw_platform() {
        "cuda" => "cuda",
        "vulkan" => "wgsl",
        _ => "c",
    }
}

impl Kernel {
    /// The body of `Client.kernels`.
    pub(crate) fn load_all(
        client: &Bound<'_, Client>,
        sources: &[Bound<'_, PyAny>],
    ) -> PyResult<Vec<Self>> {
        let py = client.py();
        let ours = &client.get().inner;
        let convert = |(index, item): (usize, &Bound<'_, PyAny>)| match item.cast::<Source>() {
            Ok(source) => source.get().0.to_source().or_raise(py),
            Err(_) if item.is_instance_of::<PyString>() => from_code(item, own_language(ours)),
            Err(_) => Err(PyTypeError::new_err(format!(
                "source {index} must be an ebbtide.Source or a str, not {}",
                item.get_type()
            ))),
        };
        let sources = sources.iter().enumerate().map(convert).collect::<PyResult<Vec<_>>>()?;
        let kernels = blocking(py, || ours.kernels(sources))?;
        let wrap = |inner| Self { inner, client: client.clone().unbind(), lent: None };
        Ok(kernels.into_iter().map(wrap).collect())
    }

    /// The body of `Client.kernel`.
    pub(crate) fn load(
        client: &Bound<'_, Client>,
        code: &Bound<'_, PyAny>,
        language: Option<&str>,
        options: Options<'_>,
    ) -> PyResult<Self> {
        let py = client.py();
        let ours = &client.get().inner;
        let is_code = code.is_instance_of::<PyString>() || code.is_instance_of::<PyBytes>();
        let owner = (!is_code && language.is_none()).then(|| DeferredRef::shared(code.clone()));
        let source = match &owner {
            Some(owner) => options.of_function(py, owner)?,
            None => options.of_code(code, language.unwrap_or(own_language(ours)))?,
        };
        Self::of_source(client, source, owner)
    }

    /// Loads `source`. If the source keeps a Python object alive, `owner` is that reference.
    pub(crate) fn of_source(
        client: &Bound<'_, Client>,
        source: ebbtide::Source,
        owner: Option<Arc<DeferredRef>>,
    ) -> PyResult<Self> {
        let py = client.py();
        let ours = &client.get().inner;
        let inner = blocking(py, || ours.kernel(source))?;
        let watched = inner.clone();
        let lent = owner
            .map(|owner| LentObject::new(py, &owner, move || watched.is_idle()))
            .transpose()?;
        Ok(Self { inner, client: client.clone().unbind(), lent })
    }
}

#[pymethods]
impl Kernel {
    /// The name of the kernel's function.
    #[getter]
    fn name(&self) -> &str {
        self.inner.name()
    }

    /// The kernel's parameters, in order: "float32" for a scalar, "float32[]" for an array that it
    /// may write, "const float32[]" for one that it only reads, "any[]" for an array of any dtype,
    /// and "8 bytes" where only a size is known.
    #[getter]
    fn params<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.inner.params().iter().map(describe))
    }

    /// Queues a run of the kernel on arrays, scalars and structs, over `size` items or a `grid` of
    /// workgroups, and returns its future.
    ///
    /// A struct is given as bytes, a NumPy structured scalar, or a ctypes structure or union.
    ///
    /// On CUDA a grid comes with a `block`, and perhaps with dynamic `shared_bytes`. The stream is
    /// by default the current one of the arrays' device.
    #[pyo3(signature = (*args, size=None, grid=None, block=None, shared_bytes=0, stream=None))]
    fn launch<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        size: Option<i64>,
        grid: Option<&Bound<'py, PyAny>>,
        block: Option<&Bound<'py, PyAny>>,
        shared_bytes: u32,
        stream: Option<&Bound<'py, Stream>>,
    ) -> PyResult<Future> {
        let py = args.py();
        let grid = launch::grid(py, size, grid, block, shared_bytes)?;
        // The guards of any lent objects, kept until the launch is issued. See Note [Sole owner].
        let mut uses = Vec::new();
        // The bytes of each struct, with its index. `converted` has a placeholder there at first.
        let mut structs = Vec::new();
        let mut converted = SmallVec::<[_; 8]>::new();
        let mut device = None;
        uses.extend(LentObject::begin_use(&self.lent));
        for (index, value) in args.iter_borrowed().enumerate() {
            converted.push(match value.cast::<Array>() {
                Ok(array) => {
                    let array = array.get();
                    uses.extend(array.begin_use());
                    // The first array chooses the device. One of another client is left for the
                    // facade to refuse.
                    if array.inner.client() == &self.client.get().inner {
                        device.get_or_insert(array.inner.device().id());
                    }
                    Arg::from(&array.inner)
                }
                Err(_) => match launch::struct_for(&self.inner, index, &value)? {
                    Some(bytes) => {
                        structs.push((index, bytes));
                        Arg::from(false)
                    }
                    None => Arg::scalar(launch::scalar(&self.inner, index, &value, "Array")?),
                },
            });
        }
        for (index, bytes) in &structs {
            converted[*index] = Arg::from_bytes(bytes);
        }
        let placement = PlacementArgs { stream, ..PlacementArgs::default() };
        placement.with_stream(self.client.bind(py), device, |stream, _| {
            blocking(py, || stream.launch(&self.inner, grid, &converted[..])).map(Future::from)
        })
    }

    fn __repr__(&self) -> String {
        let params: Vec<_> = self.inner.params().iter().map(describe).collect();
        format!("Kernel({}({}))", self.name(), params.join(", "))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.client).and_then(|()| visit.call(&self.lent))
    }
}
