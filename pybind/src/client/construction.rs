//! Making a client: turning the constructor's keywords into a builder, and wrapping what it builds.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySet};

use super::{Client, is_native, memory};
use crate::cluster::Cluster;
use crate::device::Device;
use crate::interpreter::{blocking, call_python};
use crate::live::LiveObjects;
use crate::{Any, garbage, options, stablehlo};

impl Client {
    /// A builder with the cluster set, if there is one. Call this before anything else can fail:
    /// once the builder has the cluster, the other processes hear of a failure here, and do not
    /// wait for this process for ever.
    fn builder(cluster: Option<Any<'_, '_>>) -> PyResult<ebbtide::ClientBuilder> {
        let builder = ebbtide::Client::builder();
        Ok(match cluster {
            Some(communicator) => builder.cluster(Cluster::new(communicator)?),
            None => builder,
        })
    }

    /// Builds the client with the plugin's `options`, and wraps it.
    fn start<'py>(
        py: Python<'py>,
        mut builder: ebbtide::ClientBuilder,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, Self>> {
        for (name, value) in stablehlo::plugin_options(options)? {
            builder = builder.plugin_option(&name, value);
        }
        Self::wrap(py, blocking(py, || builder.build())?)
    }

    /// Wraps a new client of the facade, and its devices.
    pub(crate) fn wrap(py: Python<'_>, inner: ebbtide::Client) -> PyResult<Bound<'_, Self>> {
        garbage::start_drainer()?;
        if is_native(&inner) {
            memory::install_cycle_collector(py, &inner)?;
        }
        let devices = PyList::empty(py);
        let client = Self {
            arrays: LiveObjects::new(py)?,
            executables: LiveObjects::new(py)?,
            failed_calls: PySet::empty(py)?.into_any().unbind(),
            devices: devices.clone().unbind(),
            first_local: inner.local_devices()[0].id(),
            out_of_memory_hook: PyList::new(py, [py.None()])?.unbind(),
            inner,
        };
        let client = Bound::new(py, client)?;
        for device in client.get().inner.devices() {
            devices.append(Device::new(&client, device)?)?;
        }
        call_python!(py, "ebbtide._pickling".remember(&client))?;
        Ok(client)
    }
}

#[pymethods]
#[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
impl Client {
    #[new]
    #[pyo3(signature = (
        platform=None, *, memory_limit=None, device_count=None, threads=None, collector=None,
        gc_threshold=None, gc_fast=None, gc_fraction=None, run_ahead_commands=None,
        run_ahead_bytes=None, spill=None, growable_slabs=None, options=None, cluster=None,
    ))]
    fn new<'py>(
        py: Python<'py>,
        platform: Option<&str>,
        memory_limit: Option<Any<'_, 'py>>,
        device_count: Option<Any<'_, 'py>>,
        threads: Option<Any<'_, 'py>>,
        collector: Option<Any<'_, 'py>>,
        gc_threshold: Option<Any<'_, 'py>>,
        gc_fast: Option<bool>,
        gc_fraction: Option<f64>,
        run_ahead_commands: Option<Any<'_, 'py>>,
        run_ahead_bytes: Option<Any<'_, 'py>>,
        spill: Option<bool>,
        growable_slabs: Option<bool>,
        options: Option<&Bound<'py, PyDict>>,
        cluster: Option<Any<'_, 'py>>,
    ) -> PyResult<Bound<'py, Self>> {
        let mut builder = Self::builder(cluster)?;
        let collector = collector.map(options::collector).transpose()?.flatten();
        macro_rules! set {
            ($($name:ident => $value:expr),*) => {$(
                if let Some($name) = $name {
                    builder = builder.$name($value);
                }
            )*};
        }
        set! {
            platform => platform,
            memory_limit => options::size("memory_limit", memory_limit)?,
            device_count => options::count("device_count", device_count)?,
            threads => options::count("threads", threads)?,
            collector => collector,
            gc_threshold => options::threshold(gc_threshold)?,
            spill => spill,
            growable_slabs => growable_slabs,
            gc_fast => gc_fast,
            gc_fraction => gc_fraction,
            run_ahead_commands => options::count("run_ahead_commands", run_ahead_commands)? as u64,
            run_ahead_bytes => options::size("run_ahead_bytes", run_ahead_bytes)?
        }
        for folder in options::library_folders(py)? {
            // SAFETY: native libraries in the folder may be loaded and run. It is on `sys.path`, so
            // the program already trusts the code in it.
            builder = unsafe { builder.library_folder(folder) };
        }
        if platform.is_some() {
            stablehlo::find_plugins(py, platform)?;
        }
        Self::start(py, builder, options)
    }

    /// A client of the PJRT plugin at `path`, with the `options` that the plugin defines.
    #[staticmethod]
    #[pyo3(signature = (path, *, device_count=None, options=None, cluster=None))]
    fn from_plugin<'py>(
        py: Python<'py>,
        path: PathBuf,
        device_count: Option<Any<'_, 'py>>,
        options: Option<&Bound<'py, PyDict>>,
        cluster: Option<Any<'_, 'py>>,
    ) -> PyResult<Bound<'py, Self>> {
        // SAFETY: the file must be a real PJRT plugin. As with `ctypes`, a Python program answers
        // for the native code that it asks to load.
        let mut builder = unsafe { Self::builder(cluster)?.plugin(path) };
        if let Some(count) = device_count {
            builder = builder.device_count(options::count("device_count", count)?);
        }
        Self::start(py, builder, options)
    }
}
