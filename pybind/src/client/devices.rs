//! What a client says about its platform and devices, and the streams that it hands out.

use ebbtide::OptionValue;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use super::Client;
use crate::current;
use crate::device::Device;
use crate::error::{OrRaise, invalid};
use crate::placement::PlacementArgs;
use crate::stream::Stream;

impl Client {
    /// The device with this id, which may belong to any process of the job.
    #[inline]
    pub(crate) fn device<'py>(&self, py: Python<'py>, id: usize) -> PyResult<Bound<'py, Device>> {
        crate::item(self.devices.bind(py), id)
    }

    /// The device of this process with that `local_hardware_id`.
    #[inline]
    pub(crate) fn local<'py>(&self, py: Python<'py>, id: usize) -> PyResult<Bound<'py, Device>> {
        match id {
            0 => self.device(py, self.first_local),
            _ => self.device(py, self.inner.device_from_local_hardware_id(id).or_raise(py)?.id()),
        }
    }
}

#[pymethods]
impl Client {
    /// "gpu" for any kind of GPU, and otherwise the same as `raw_platform`.
    #[getter]
    fn platform(&self) -> &str {
        self.inner.platform()
    }

    /// The backend's own name, such as "cpu", "cuda" or "vulkan".
    #[getter]
    fn raw_platform(&self) -> &str {
        self.inner.raw_platform()
    }

    /// The version of whatever the backend drives.
    #[getter]
    fn platform_version(&self) -> &str {
        self.inner.platform_version()
    }

    /// What orders work and manages memory: "engine" for Ebbtide's own backends.
    #[getter]
    fn runtime_type(&self) -> &str {
        self.inner.runtime_type()
    }

    /// Facts about the backend, which differ between backends.
    #[getter]
    fn attributes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let all = PyDict::new(py);
        for (name, value) in self.inner.attributes() {
            match value {
                OptionValue::Text(it) => all.set_item(name, it),
                OptionValue::Int(it) => all.set_item(name, it),
                OptionValue::Ints(it) => all.set_item(name, it),
                OptionValue::Float(it) => all.set_item(name, it),
                OptionValue::Bool(it) => all.set_item(name, it),
                other => all.set_item(name, format!("{other:?}")),
            }?;
        }
        Ok(all)
    }

    /// The index of this process in its job.
    fn process_index(&self) -> usize {
        self.inner.process_index()
    }

    /// The number of processes in the client's job.
    fn process_count(&self) -> usize {
        self.inner.process_count()
    }

    /// The number of devices of all the processes together.
    fn device_count(&self) -> usize {
        self.inner.device_count()
    }

    /// The number of devices that this process can use.
    fn local_device_count(&self) -> usize {
        self.inner.local_device_count()
    }

    /// The devices of all the processes, in the order of their ids.
    fn devices<'py>(&self, py: Python<'py>) -> Bound<'py, PyList> {
        self.devices.bind(py).get_slice(0, usize::MAX)
    }

    /// The same as `devices`, since no backend hides any.
    fn all_devices<'py>(&self, py: Python<'py>) -> Bound<'py, PyList> {
        self.devices(py)
    }

    /// The devices that this process can use.
    fn local_devices<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, Device>>> {
        self.inner.local_devices().iter().map(|it| self.device(py, it.id())).collect()
    }

    /// The device of this process with that `local_hardware_id`.
    fn device_from_local_hardware_id<'py>(
        &self,
        py: Python<'py>,
        id: i64,
    ) -> PyResult<Bound<'py, Device>> {
        let id = id.try_into().map_err(|_| invalid(py, format!("there is no device {id}")))?;
        self.local(py, id)
    }

    /// A new stream on `device`, by default the first local one.
    #[pyo3(signature = (device=None))]
    fn stream<'py>(
        slf: &Bound<'py, Self>,
        device: Option<&Bound<'py, Device>>,
    ) -> PyResult<Bound<'py, Stream>> {
        let device = PlacementArgs { device, ..PlacementArgs::default() }.device(slf)?;
        Device::stream(&device.map_or_else(|| slf.get().local(slf.py(), 0), Ok)?)
    }

    /// The stream that this thread's or task's calls use when they name no device.
    fn current_stream<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, Stream>> {
        let entered = current::entered(py, |it| *it.client() == self.inner)?;
        entered.map_or_else(|| Device::current_stream(&self.local(py, 0)?), Ok)
    }
}
