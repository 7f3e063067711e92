//! `ebbtide._native`: conversion between Python's objects and the facade's, under the interpreter's
//! rules. The package's `.pyi` file declares what is here.
#![deny(clippy::disallowed_types, clippy::disallowed_methods)]

mod array;
mod callback;
mod client;
mod cluster;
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
mod kernel;
mod launch;
mod lent;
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
mod thread_exit_guard;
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
        kernel::Kernel,
        loaded::LoadedExecutable,
        recording::Recording,
        source::Source,
        stablehlo::CompileOptions,
        stack::record_stack,
        stream::Stream,
        value_type::ValueType,
    };

    /// The platforms of this build, whether or not this machine has them, and then those of the PJRT
    /// plugins that are installed or that `PJRT_NAMES_AND_LIBRARY_PATHS` names.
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

/// The wrapper at `index` of a list that only we fill. The cycle collector may have emptied it.
fn item<'py, T: pyo3::PyClass>(
    list: &Bound<'py, pyo3::types::PyList>,
    index: usize,
) -> PyResult<Bound<'py, T>> {
    Ok(list.get_item(index)?.cast_into()?)
}
