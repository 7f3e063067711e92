//! A client's methods that compile and load code: kernels, graphs and StableHLO modules.

use std::collections::BTreeMap;

use pyo3::prelude::*;

use super::Client;
use crate::array::Array;
use crate::constants::Constants;
use crate::device::Device;
use crate::error::OrRaise;
use crate::executable::{CompileCache, CompileFor, Executable};
use crate::kernel::Kernel;
use crate::loaded::{LoadArgs, LoadedExecutable};
use crate::sizes::BoundedList;
use crate::stablehlo::CompileOptions;
use crate::{Any, source};

#[pymethods]
#[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
impl Client {
    /// Compiles or loads a kernel, for all the client's devices.
    ///
    /// `source` is in `language`: "c", "cuda", "ptx", "cubin", "wgsl", "glsl", "unchecked_glsl" or
    /// "spirv". The default is the platform's own: C, CUDA C++ or WGSL. On the CPU, `source` may
    /// also be a ctypes function or a Numba `cfunc`. Except in "wgsl" and "glsl", a kernel can
    /// corrupt memory as any native code can.
    ///
    /// `constants` maps the name or the id of a shader's override or specialization constant to a
    /// number.
    ///
    /// `params` describes, in the form of `Kernel.params`, the parameters of PTX, of a cubin, or of
    /// a function that takes its arguments as an array of addresses. `access` maps an argument's
    /// index to "read", "read_write" or "overwrite".
    #[pyo3(signature = (
        source, language=None, *, entry=None, constants=None, flags=None, params=None,
        access=None, allow_overlap=false,
    ))]
    fn kernel<'py>(
        slf: &Bound<'py, Self>,
        source: Any<'_, 'py>,
        language: Option<&str>,
        entry: Option<&str>,
        constants: Option<Constants>,
        flags: Option<BoundedList<String>>,
        params: Option<BoundedList<String>>,
        access: Option<BTreeMap<usize, String>>,
        allow_overlap: bool,
    ) -> PyResult<Kernel> {
        let options = source::Options { entry, constants, flags, params, access, allow_overlap };
        Kernel::load(slf, source, language, options)
    }

    /// Compiles several kernels at once, and returns them in the same order. Each of `sources` is a
    /// `Source`, or code in the platform's own language.
    ///
    /// This is much faster than a call of `kernel` for each. Equal sources are compiled once, the
    /// others in parallel, and small C sources as one library. An error is that of the first source
    /// that fails, and has its index.
    fn kernels<'py>(
        slf: &Bound<'py, Self>,
        sources: BoundedList<Bound<'py, PyAny>>,
    ) -> PyResult<Vec<Kernel>> {
        Kernel::load_all(slf, &sources)
    }

    /// Compiles a program for this client's devices.
    ///
    /// Every platform takes StableHLO: text, bytecode, a `jax.export` result or a lowered function.
    /// A native platform needs jaxlib for text. It also takes a `Graph`, and plans the memory of
    /// either under the garbage settings in force.
    #[pyo3(signature = (program, *, compile_options=None))]
    fn compile(
        &self,
        program: Any<'_, '_>,
        compile_options: Option<&CompileOptions>,
    ) -> PyResult<Executable> {
        Executable::compile(CompileFor::Client(&self.inner), program, compile_options)
    }

    /// Puts an executable on `devices`, and binds its callbacks. The default is the first device,
    /// or the devices that the executable was compiled for. Each of `host_callbacks` is a callable
    /// or a `HostCallback`. A lowered function of JAX brings its own callbacks.
    ///
    /// For each callback that was saved with the executable, `deserializer(bytes)` makes the
    /// callable again. Those callbacks take their old positions, so `host_callbacks` has only the
    /// others.
    ///
    /// `arrays` are for a graph to hold in place of those that it was built with: all those of the
    /// first device, then those of the second, and so on. A deserialized graph needs them.
    #[pyo3(signature = (
        executable, devices=None, *, host_callbacks=BoundedList::EMPTY, deserializer=None,
        arrays=None,
    ))]
    fn load<'py>(
        slf: &Bound<'py, Self>,
        executable: &Bound<'py, Executable>,
        devices: Option<BoundedList<Bound<'py, Device>>>,
        host_callbacks: BoundedList<Bound<'py, PyAny>>,
        deserializer: Option<Bound<'py, PyAny>>,
        arrays: Option<BoundedList<Bound<'py, Array>>>,
    ) -> PyResult<Bound<'py, LoadedExecutable>> {
        LoadArgs { devices, host_callbacks, deserializer, arrays }.load(slf, executable.get())
    }

    /// `compile`, and then `load`.
    #[pyo3(signature = (
        program, devices=None, *, compile_options=None, host_callbacks=BoundedList::EMPTY,
        arrays=None,
    ))]
    fn compile_and_load<'py>(
        slf: &Bound<'py, Self>,
        program: Any<'_, 'py>,
        devices: Option<BoundedList<Bound<'py, Device>>>,
        compile_options: Option<&CompileOptions>,
        host_callbacks: BoundedList<Bound<'py, PyAny>>,
        arrays: Option<BoundedList<Bound<'py, Array>>>,
    ) -> PyResult<Bound<'py, LoadedExecutable>> {
        LoadArgs { devices, host_callbacks, deserializer: None, arrays }
            .load(slf, &slf.get().compile(program, compile_options)?)
    }

    /// The same as `executable.serialize()`.
    fn serialize_executable<'py>(
        &self,
        executable: &Bound<'py, Executable>,
    ) -> PyResult<Bound<'py, PyAny>> {
        executable.call_method0("serialize")
    }

    /// `Executable.deserialize`, and then `load`. As with a pickle, load only what you trust.
    ///
    /// The code is compiled already, so all that `compile_options` does is choose the devices, and
    /// only if `devices` is not given.
    #[pyo3(signature = (
        serialized, devices=None, *, compile_options=None, host_callbacks=BoundedList::EMPTY,
        deserializer=None, arrays=None,
    ))]
    fn deserialize_executable<'py>(
        slf: &Bound<'py, Self>,
        serialized: &[u8],
        devices: Option<BoundedList<Bound<'py, Device>>>,
        compile_options: Option<&CompileOptions>,
        host_callbacks: BoundedList<Bound<'py, PyAny>>,
        deserializer: Option<Bound<'py, PyAny>>,
        arrays: Option<BoundedList<Bound<'py, Array>>>,
    ) -> PyResult<Bound<'py, LoadedExecutable>> {
        let assigned = compile_options.map(|it| it.devices(slf)).transpose()?.flatten();
        let devices = devices.or(assigned.map(BoundedList));
        let executable = Executable::deserialize(slf.py(), serialized)?;
        LoadArgs { devices, host_callbacks, deserializer, arrays }.load(slf, &executable)
    }

    /// The loaded executables that have not been dropped.
    fn live_executables<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<Vec<Bound<'py, LoadedExecutable>>> {
        self.executables.select(py, |_| true)
    }

    /// Where the client keeps the kernels and programs that it compiles. Assign a `CompileCache` to
    /// change that.
    #[getter]
    fn compile_cache(&self, py: Python<'_>) -> PyResult<CompileCache> {
        self.inner.compile_cache().map(CompileCache).or_raise(py)
    }

    #[setter]
    fn set_compile_cache(&self, py: Python<'_>, cache: &CompileCache) -> PyResult<()> {
        self.inner.set_compile_cache(cache.0.clone()).or_raise(py)
    }
}
