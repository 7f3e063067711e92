//! `ebbtide._native`, the native module of the Python package.
//!
//! This crate converts between Python's objects and the handles of the `ebbtide` crate, the
//! *facade*, and obeys the interpreter's rules while it does so. It has no runtime logic of its
//! own. Most Python classes wrap one handle of the facade, in a field named `inner`. A doc comment
//! on a `#[pyclass]` or in `#[pymethods]` is the docstring that Python's users see.
//!
//! # Code map
//!
//! The classes and their methods:
//!
//! | Module | What is there |
//! |---|---|
//! | `client` | `Client`, with a file for each group of its methods |
//! | `device`, `stream` | `Device`, `Memory` and `Stream` |
//! | `array`, `readback` | `Array`, and copying its values out to NumPy |
//! | `future` | `Future`, and waiting from threads and from asyncio |
//! | `kernel`, `source` | `Kernel`, and `Source`, the code that one is made from |
//! | `graph`, `symbol`, `value_type` | `Graph`, `Value`, `Symbol` and `ValueType` |
//! | `executable`, `stablehlo` | Compiling: `Executable`, `Topology` and `CompileOptions` |
//! | `loaded`, `callback` | Running: `LoadedExecutable` and `HostCallback` |
//! | `recording`, `stack`, `live` | Profiles: `Recording`, tracebacks and lists of live objects |
//! | `jax` | The PJRT plugin that `ebbtide.jax` gives to JAX |
//!
//! Converting arguments and errors:
//!
//! | Module | What it converts |
//! |---|---|
//! | `placement`, `current` | `device=`, `memory=`, `stream=` and `with stream:`, to a stream |
//! | `host`, `dtype`, `view` | Values in host memory, dtypes, shapes and indices |
//! | `launch`, `scalar`, `constants` | A launch's grid, numbers, and a shader's constants |
//! | `options`, `sizes` | Settings, and sequences and bytes of any length |
//! | `dlpack`, `foreign` | Other libraries' arrays, in both directions |
//! | `cluster` | An mpi4py communicator |
//! | `error` | The facade's errors, to exceptions |
//!
//! The interpreter's rules, which are the place to start reading:
//!
//! | Module | The rule |
//! |---|---|
//! | `interpreter` | A call that may block detaches, and runtime threads stop attaching at exit |
//! | `garbage` | Any thread may drop a Python object, but only an attached one releases it |
//! | `lent` | The cycle collector sees an object that the runtime holds only while it is idle |
//! | `thread_exit_guard` | A daemon thread's end must not unwind through Rust frames |
//!
//! The package's Python half is in `python/ebbtide`. It has the exceptions, the plain records, and
//! private modules that this crate calls through `call_python!` for whatever is simpler in Python.
//! `_native.pyi` there declares the types of everything here, and must change with it.
//!
//! # One call
//!
//! `kernel.launch(x, size=n)` arrives in `Kernel::launch`. That converts the grid and the scalars
//! with `launch`, and chooses a stream with `PlacementArgs::resolve`. It then calls the facade's
//! `Stream::launch` inside `interpreter::blocking`, which detaches from the interpreter, and wraps
//! the future. `future.result()` goes through `future::wait` and `blocking` to the facade's
//! `Future::wait`. A failure on either path becomes an exception in `error::raise`.
#![deny(clippy::disallowed_types, clippy::disallowed_methods)]

mod array;
mod callback;
mod client;
mod cluster;
mod constants;
mod current;
mod device;
mod dlpack;
mod dtype;
mod error;
mod executable;
mod foreign;
mod future;
mod garbage;
mod graph;
mod host;
mod interpreter;
mod jax;
mod kernel;
mod launch;
mod lent;
mod library;
mod live;
mod loaded;
mod options;
mod placement;
mod readback;
mod recording;
mod scalar;
mod sizes;
mod source;
mod stablehlo;
mod stack;
mod stream;
mod symbol;
mod thread_exit_guard;
mod timestamp;
mod value_type;
mod view;

use pyo3::prelude::*;

/// Any Python object, borrowed from the caller.
type Any<'a, 'py> = &'a Bound<'py, PyAny>;

/// The native part of `ebbtide`.
#[pymodule(gil_used = false)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        array::Array,
        callback::HostCallback,
        client::Client,
        current::{get_execution_stream_id, set_execution_stream_id},
        device::{Device, Memory},
        executable::{CompileCache, Executable, Topology},
        future::{Future, Poller, block_until_ready},
        garbage::collect_garbage,
        graph::{Graph, Value},
        interpreter::{after_fork, before_exit},
        jax::pjrt_api,
        kernel::Kernel,
        loaded::LoadedExecutable,
        recording::Recording,
        source::Source,
        stablehlo::CompileOptions,
        stack::record_stack,
        stream::Stream,
        symbol::Symbol,
        timestamp::Timestamp,
        value_type::ValueType,
    };

    /// The names that `Client` accepts. The native platforms of this build come first, whether or
    /// not this machine has them. Then come the PJRT plugins that are installed, or that
    /// `PJRT_NAMES_AND_LIBRARY_PATHS` names.
    #[pyfunction]
    fn platforms(py: Python<'_>) -> PyResult<Vec<String>> {
        crate::stablehlo::find_plugins(py, None)?;
        let native = ebbtide::ClientBuilder::PLATFORMS.iter().map(ToString::to_string);
        Ok(native
            .chain(crate::error::OrRaise::or_raise(ebbtide::plugin_platforms(), py)?)
            .collect())
    }

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::thread_exit_guard::read_switch(module.py())?;
        crate::interpreter::note_main_thread(module.py())?;
        crate::stack::prepare(module.py())?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}

/// The item at `index` of a private list of `T`s, such as a client's devices. It can fail, because
/// the cycle collector may have emptied the list while breaking a cycle.
fn item<'py, T: pyo3::PyClass>(
    list: &Bound<'py, pyo3::types::PyList>,
    index: usize,
) -> PyResult<Bound<'py, T>> {
    Ok(list.get_item(index)?.cast_into()?)
}
