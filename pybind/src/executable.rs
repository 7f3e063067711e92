//! `ebbtide.Executable`, a compiled program, with `Topology`, which compiles one without a device,
//! and `CompileCache`. An executable that is on its devices and can run is in `loaded`.

use std::path::PathBuf;

use ebbtide::ScalarParameter;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::error::{OrRaise, invalid};
use crate::graph::Graph;
use crate::interpreter::{blocking, call_python};
use crate::lent::UseGuard;
use crate::stablehlo::{self, CompileOptions};
use crate::stack::{self, blocking_with_stack};
use crate::value_type::ValueType;
use crate::{dtype, options, sizes};

/// A compiled program that is on no device yet.
#[pyclass(frozen, subclass, weakref, module = "ebbtide")]
pub(crate) struct Executable {
    pub(crate) inner: ebbtide::Executable,
    /// The `Kernel` objects that its graph launches, kept for the same reason as `Graph::kernels`.
    pub(crate) kernels: Py<PyTuple>,
    /// The callbacks that came with the program, if it was a lowered function of JAX.
    pub(crate) callbacks: Option<Py<PyTuple>>,
    /// The guards of the arrays that it holds, as in `Graph::held`.
    pub(crate) held: Vec<UseGuard>,
}

/// What a program is compiled for: the devices of a client, or a kind of device that need not be
/// present.
#[derive(Clone, Copy)]
pub(crate) enum CompileFor<'a> {
    Client(&'a ebbtide::Client),
    Topology(&'a Topology),
}

impl CompileFor<'_> {
    pub(crate) fn compile(
        self,
        py: Python<'_>,
        program: &(impl ebbtide::Program + Sync),
    ) -> PyResult<ebbtide::Executable> {
        blocking_with_stack(py, || match self {
            Self::Client(client) => client.compile(program),
            Self::Topology(topology) => topology.inner.compile(program),
        })
    }

    /// Whether it is for one of Ebbtide's own backends, and not for a PJRT plugin.
    pub(crate) fn is_native(self) -> bool {
        match self {
            Self::Client(client) => crate::client::is_native(client),
            Self::Topology(topology) => topology.is_native,
        }
    }
}

impl Executable {
    /// Wraps an executable that refers to no Python object.
    pub(crate) fn plain(py: Python<'_>, inner: ebbtide::Executable) -> Self {
        Self { inner, kernels: PyTuple::empty(py).unbind(), callbacks: None, held: Vec::new() }
    }

    /// Compiles `program`, which is a `Graph` or any of the forms of StableHLO.
    pub(crate) fn compile(
        compile_for: CompileFor<'_>,
        program: &Bound<'_, PyAny>,
        options: Option<&CompileOptions>,
    ) -> PyResult<Self> {
        let py = program.py();
        let Ok(graph) = program.cast::<Graph>() else {
            let compiled = Self::plain(py, stablehlo::compile(compile_for, program, options)?);
            let callbacks = call_python!(py, "ebbtide._modules".callbacks(program))?.extract()?;
            return Ok(Self { callbacks, ..compiled });
        };
        if options.is_some() {
            return Err(invalid(
                py,
                "compile_options are for StableHLO; a graph has a replica on each device that it \
                 is loaded on",
            ));
        }
        let graph = graph.try_borrow()?;
        let kernels = PyTuple::new(py, graph.kernels.bind(py))?.unbind();
        let inner = compile_for.compile(py, &graph.inner)?;
        Ok(Self { inner, kernels, callbacks: None, held: graph.held.clone() })
    }
}

#[pymethods]
impl Executable {
    /// Reads what `serialize` wrote, and runs none of it. Bytes that are cut short, altered by
    /// accident or of a newer format are refused. As with a pickle, load only what you trust.
    #[staticmethod]
    pub(crate) fn deserialize(py: Python<'_>, serialized: &[u8]) -> PyResult<Self> {
        // SAFETY: the bytes hold native code, which is not checked. As with `ctypes`, a Python
        // program answers for the native code that it asks to load.
        let inner =
            blocking_with_stack(py, || unsafe { ebbtide::Executable::deserialize(serialized) })?;
        Ok(Self::plain(py, inner))
    }

    /// The executable as bytes that any process can load. A kernel that is a function pointer of
    /// this process is refused.
    fn serialize<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        sizes::to_bytes(py, &blocking(py, || self.inner.serialize())?)
    }

    /// The name of the program.
    #[getter]
    fn name(&self) -> &str {
        self.inner.name()
    }

    /// The backend that the executable is for, as `Client.raw_platform` names it.
    #[getter]
    fn raw_platform(&self) -> &str {
        self.inner.raw_platform()
    }

    /// What the compiled code runs on, such as "sm_90".
    #[getter]
    fn target(&self) -> &str {
        self.inner.target()
    }

    /// 64 hexadecimal digits that are the same for the same program, code and target.
    #[getter]
    fn fingerprint(&self, py: Python<'_>) -> PyResult<&str> {
        blocking(py, || self.inner.fingerprint())
    }

    /// The types of the inputs.
    #[getter]
    fn parameter_shapes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        ValueType::tuple(py, self.inner.parameter_shapes())
    }

    /// What each call gives as `scalars`: a `range` for each integer, and a dtype for any other.
    #[getter]
    fn scalar_parameters<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let describe = |scalar: &ScalarParameter| match scalar {
            ScalarParameter::Integer(range) => {
                call_python!(py, "builtins".range(*range.start(), i128::from(*range.end()) + 1))
            }
            ScalarParameter::Typed(dtype) => dtype::to_numpy(py, *dtype).cloned(),
            _ => Ok(py.None().into_bound(py)),
        };
        let scalars = self.inner.scalar_parameters().iter().map(describe);
        PyTuple::new(py, scalars.collect::<PyResult<Vec<_>>>()?)
    }

    /// For each array that a graph holds, its type and whether it may be written.
    #[getter]
    fn held_arrays<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let held = self.inner.held_arrays().iter();
        PyTuple::new(py, held.map(|it| (ValueType(it.value_type.clone()), it.writable)))
    }

    /// The types of the outputs.
    #[getter]
    fn output_shapes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        ValueType::tuple(py, self.inner.output_shapes())
    }

    /// The indices of the inputs that an execution takes over.
    #[getter]
    fn donated<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.inner.donated())
    }

    /// The size of the compiled code, in bytes.
    #[getter]
    fn code_size(&self) -> u64 {
        self.inner.code_size()
    }

    /// The Python stack at which the executable was compiled or deserialized.
    #[getter]
    fn traceback<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        stack::traceback(py, self.inner.traceback())
    }

    /// The bytes that one execution needs on one device, by their purpose, and their planned peak.
    fn memory_needs<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let needs = self.inner.memory_needs();
        [
            ("argument_bytes", needs.argument_bytes),
            ("output_bytes", needs.output_bytes),
            ("alias_bytes", needs.alias_bytes),
            ("temp_bytes", needs.temp_bytes),
            ("constant_bytes", needs.constant_bytes),
            ("peak_bytes", needs.peak_bytes()),
        ]
        .into_py_dict(py)
    }

    /// A table of a graph's nodes, and of where in memory each value lies and for which nodes.
    fn plan_text(&self, py: Python<'_>) -> PyResult<String> {
        blocking(py, || self.inner.plan().map(|it| it.to_string()))
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.inner)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.kernels).and_then(|()| visit.call(&self.callbacks))
    }
}

/// A kind of device, to compile for when none is present. Examples are `("cuda", "sm_90")`,
/// `("vulkan", "vulkan1.2")` and `("cpu", "x86-64-v3")`. A PJRT plugin defines its own targets and
/// `options`.
#[pyclass(frozen, module = "ebbtide")]
pub(crate) struct Topology {
    pub(crate) inner: ebbtide::Topology,
    is_native: bool,
}

impl Topology {
    fn with_cache(self, cache: Option<&CompileCache>) -> Self {
        match cache {
            Some(cache) => Self { inner: self.inner.with_compile_cache(cache.0.clone()), ..self },
            None => self,
        }
    }
}

#[pymethods]
impl Topology {
    #[new]
    #[pyo3(signature = (platform, target, *, options=None, compile_cache=None))]
    fn new(
        py: Python<'_>,
        platform: &str,
        target: &str,
        options: Option<&Bound<'_, PyDict>>,
        compile_cache: Option<&CompileCache>,
    ) -> PyResult<Self> {
        stablehlo::find_plugins(py, Some(platform))?;
        let folders = options::library_folders(py)?;
        let options = stablehlo::plugin_options(options)?;
        let is_native = ebbtide::ClientBuilder::PLATFORMS.contains(&platform) && options.is_empty();
        let make = || match is_native {
            // SAFETY: native libraries in the folders may be loaded and run. They are on
            // `sys.path`, so the program already trusts the code in them.
            true => unsafe { ebbtide::Topology::with_library_folders(platform, target, &folders) },
            false => ebbtide::Topology::of_plugin(platform, target, &options),
        };
        Ok(Self { inner: blocking(py, make)?, is_native }.with_cache(compile_cache))
    }

    /// A topology of the PJRT plugin at `path`.
    #[staticmethod]
    #[pyo3(signature = (path, target, *, options=None, compile_cache=None))]
    fn from_plugin(
        py: Python<'_>,
        path: PathBuf,
        target: &str,
        options: Option<&Bound<'_, PyDict>>,
        compile_cache: Option<&CompileCache>,
    ) -> PyResult<Self> {
        let options = stablehlo::plugin_options(options)?;
        // SAFETY: the file must be a real PJRT plugin. As with `ctypes`, a Python program answers
        // for the native code that it asks to load.
        let make = || unsafe { ebbtide::Topology::from_plugin(path, target, &options) };
        Ok(Self { inner: blocking(py, make)?, is_native: false }.with_cache(compile_cache))
    }

    /// The backend that the topology is of, as `Client.raw_platform` names it.
    #[getter]
    fn raw_platform(&self) -> &str {
        self.inner.raw_platform()
    }

    /// Like `Client.compile`. A graph's kernels must be `Source`s.
    #[pyo3(signature = (program, *, compile_options=None))]
    fn compile(
        &self,
        program: &Bound<'_, PyAny>,
        compile_options: Option<&CompileOptions>,
    ) -> PyResult<Executable> {
        Executable::compile(CompileFor::Topology(self), program, compile_options)
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.inner)
    }
}

/// A folder that keeps compiled code, up to `max_bytes`, for any number of processes. The code in
/// it is run, so nobody but you should be able to write there.
#[pyclass(frozen, eq, module = "ebbtide")]
#[derive(PartialEq)]
pub(crate) struct CompileCache(pub(crate) ebbtide::CompileCache);

#[pymethods]
impl CompileCache {
    #[new]
    fn new(folder: PathBuf, max_bytes: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(ebbtide::CompileCache::new(folder, options::size("max_bytes", max_bytes)?)))
    }

    /// A cache that keeps nothing.
    #[staticmethod]
    fn off() -> Self {
        Self(ebbtide::CompileCache::off())
    }

    /// The default cache, which `EBBTIDE_CACHE_DIR` and `EBBTIDE_CACHE_SIZE` change.
    #[staticmethod]
    fn from_env(py: Python<'_>) -> PyResult<Self> {
        ebbtide::CompileCache::from_env().map(Self).or_raise(py)
    }

    /// The cache's folder, or None if the cache is off.
    #[getter]
    fn folder(&self) -> Option<PathBuf> {
        self.0.folder().map(PathBuf::from)
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
