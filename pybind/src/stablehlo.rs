//! Compiling StableHLO modules, and finding and configuring the PJRT plugins that compile them.
//!
//! `_modules.py` gets a module's code out of JAX's objects, and `_plugins.py` finds the plugins of
//! installed wheels.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ebbtide::{ClientBuilder, OptionValue, StableHlo};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyString};

use crate::device::Device;
use crate::error::{OrRaise, invalid, none_if_unfit};
use crate::executable::CompileFor;
use crate::interpreter::{call_python, global};
use crate::sizes::BoundedList;
use crate::{Any, options};

/// How a StableHLO module is spread over devices. What is not given comes from the module.
///
/// `device_assignment` has the device, or its `local_hardware_id`, for each partition of the first
/// replica, then of the second, and so on. The default is the first local devices, in order.
#[pyclass(frozen, get_all, module = "ebbtide")]
#[derive(Debug, Default)]
pub(crate) struct CompileOptions {
    /// How many copies of the module run side by side.
    num_replicas: Option<usize>,
    /// How many devices share each copy, in the way that the module's shardings say.
    num_partitions: Option<usize>,
    /// The devices' local hardware ids.
    device_assignment: Option<Vec<usize>>,
}

#[pymethods]
impl CompileOptions {
    #[new]
    #[pyo3(signature = (*, num_replicas=None, num_partitions=None, device_assignment=None))]
    fn new(
        num_replicas: Option<Any<'_, '_>>,
        num_partitions: Option<Any<'_, '_>>,
        device_assignment: Option<BoundedList<Bound<'_, PyAny>>>,
    ) -> PyResult<Self> {
        let id = |it: Any<'_, '_>| match it.cast::<Device>() {
            Ok(device) => {
                let device = &device.get().inner;
                let remote = || invalid(it.py(), format!("{device} belongs to another process"));
                device.local_hardware_id().ok_or_else(remote)
            }
            Err(_) => options::count("device_assignment", it),
        };
        Ok(Self {
            num_replicas: num_replicas.map(|it| options::count("num_replicas", it)).transpose()?,
            num_partitions: num_partitions
                .map(|it| options::count("num_partitions", it))
                .transpose()?,
            device_assignment: device_assignment
                .map(|all| all.iter().map(id).collect())
                .transpose()?,
        })
    }

    fn __repr__(&self) -> String {
        format!("{self:?}")
    }
}

impl CompileOptions {
    /// The devices that these options choose for a module that is compiled already, or `None` if
    /// they say nothing of that. The options cannot change such a module's numbers of replicas and
    /// partitions.
    pub(crate) fn devices<'py>(
        &self,
        client: &Bound<'py, crate::client::Client>,
    ) -> PyResult<Option<Vec<Bound<'py, Device>>>> {
        let py = client.py();
        let ours = client.get();
        let counts = [self.num_replicas, self.num_partitions];
        let count = counts.into_iter().flatten().reduce(usize::saturating_mul);
        let device = |id| ours.local(py, id);
        match (&self.device_assignment, count) {
            (Some(ids), Some(count)) if ids.len() != count => Err(invalid(
                py,
                format!("the options need {count} devices, but assign {}", ids.len()),
            )),
            (Some(ids), _) => ids.iter().copied().map(device).collect::<PyResult<_>>().map(Some),
            (None, count) => count.map(|count| (0..count).map(device).collect()).transpose(),
        }
    }

    /// The facade's module for `described`, a `Module` tuple of `_modules.py`, with these options.
    fn module(&self, described: Any<'_, '_>) -> PyResult<StableHlo> {
        let (code, replicas, partitions): (Bound<'_, PyBytes>, Option<usize>, Option<usize>) =
            described.extract()?;
        let count = |what, given: Option<usize>, declared: Option<usize>| match (given, declared) {
            (Some(given), Some(declared @ 2..)) if given != declared => Err(invalid(
                described.py(),
                format!("the module is for {declared} {what}, but the options ask for {given}"),
            )),
            _ => Ok(given.or(declared)),
        };
        let mut module = StableHlo::new(code.as_bytes());
        if let Some(count) = count("replicas", self.num_replicas, replicas)? {
            module = module.num_replicas(count);
        }
        if let Some(count) = count("partitions", self.num_partitions, partitions)? {
            module = module.num_partitions(count);
        }
        if let Some(ids) = &self.device_assignment {
            module = module.device_assignment(ids.iter().copied());
        }
        Ok(module)
    }
}

/// Whether `error` is the plugin's own refusal of a module, and not that of one of Ebbtide's
/// checks.
fn is_refusal_by_plugin(py: Python<'_>, error: &PyErr) -> PyResult<bool> {
    let is_refusal = error.is_instance(py, global!(py, "ebbtide._errors".CompileError)?)
        || error.is_instance(py, global!(py, "ebbtide._errors".UnsupportedError)?);
    Ok(is_refusal && error.to_string().contains("the PJRT plugin reports"))
}

/// Compiles a module. A native platform reads only bytecode, so jaxlib converts text for it.
///
/// A plugin gets the module as it is. If the plugin refuses it, perhaps for being too new, this has
/// jaxlib rewrite it in the plugin's version of StableHLO, and tries once more.
pub(crate) fn compile(
    compile_for: CompileFor<'_>,
    program: Any<'_, '_>,
    options: Option<&CompileOptions>,
) -> PyResult<ebbtide::Executable> {
    let py = program.py();
    let defaults = CompileOptions::default();
    let options = options.unwrap_or(&defaults);
    let version = match compile_for {
        CompileFor::Client(client) => client.stablehlo_version(),
        CompileFor::Topology(topology) => topology.inner.stablehlo_version(),
    };
    let version = version.or_raise(py)?.map(|[major, minor, patch]| (major, minor, patch));
    if compile_for.is_native() {
        let read = call_python!(py, "ebbtide._modules".read_as_bytecode(program, version))?;
        return compile_for.compile(py, &options.module(&read)?);
    }
    let read = call_python!(py, "ebbtide._modules".read(program))?;
    let refusal = match compile_for.compile(py, &options.module(&read)?) {
        // Only the plugin's own refusal leads to a rewrite. Ebbtide's checks refuse text that would
        // crash the plugin, and they cannot read bytecode, so a rewrite would get such a module
        // past them.
        Err(error) if is_refusal_by_plugin(py, &error)? => error,
        other => return other,
    };
    let Some(version) = version else { return Err(refusal) };
    let older = call_python!(py, "ebbtide._modules".rewrite(read.get_item(0)?, version))?;
    if older.is_none() {
        return Err(refusal);
    }
    // Bytecode does not show its numbers of replicas and partitions. So those that were known
    // before the rewrite, from a `jax.export` result, carry over.
    let count = |index| {
        read.get_item(index)
            .and_then(|it| if it.is_none() { older.get_item(index) } else { Ok(it) })
    };
    let older = (older.get_item(0)?, count(1)?, count(2)?).into_pyobject(py)?;
    compile_for.compile(py, &options.module(&older)?)
}

/// Registers the PJRT plugins of installed wheels under their platform names. It does nothing if
/// `platform` is a native one, which needs no plugin.
pub(crate) fn find_plugins(py: Python<'_>, platform: Option<&str>) -> PyResult<()> {
    if platform.is_some_and(|it| ClientBuilder::PLATFORMS.contains(&it)) {
        return Ok(());
    }
    let installed =
        call_python!(py, "ebbtide._plugins".installed(py.import("sys")?.getattr("path")?))?;
    for (name, path) in installed.extract::<BTreeMap<String, PathBuf>>()? {
        // SAFETY: a registered plugin may be loaded and run. This one is under a folder of
        // `sys.path`, so the program already trusts the code there.
        unsafe { ebbtide::register_plugin(&name, path) };
    }
    Ok(())
}

/// Converts the `options` dict of a plugin.
pub(crate) fn plugin_options(
    given: Option<&Bound<'_, PyDict>>,
) -> PyResult<Vec<(String, OptionValue)>> {
    let convert = |(name, value): (Bound<'_, PyAny>, Bound<'_, PyAny>)| {
        let py = name.py();
        let name = name.extract::<String>()?;
        let converted = if let Ok(truth) = value.cast::<PyBool>() {
            Some(truth.is_true().into())
        } else if let Ok(text) = value.cast::<PyString>() {
            Some(text.to_str()?.into())
        } else if let Ok(real) = value.cast::<PyFloat>() {
            Some((real.value() as f32).into())
        } else if let Some(whole) = none_if_unfit(py, value.extract::<i64>())? {
            Some(whole.into())
        } else {
            none_if_unfit(py, value.extract::<BoundedList<i64>>())?
                .map(|it| OptionValue::from(it.0))
        };
        let refusal = || {
            let kinds = "a bool, a str, a float, a 64-bit integer or a list of those integers";
            PyTypeError::new_err(format!("the option {name:?} is {kinds}, not {value:?}"))
        };
        Ok((name.clone(), converted.ok_or_else(refusal)?))
    };
    // This walks a copy of the dict, since converting a value may run Python code that changes it.
    given.map_or(Ok(Vec::new()), |it| it.copy()?.iter().map(convert).collect())
}
