//! `ebbtide.Device` and `ebbtide.Memory`.
//!
//! A client makes one Python object for each device and memory space when it starts, and every call
//! returns those same objects. So they can be compared with `is`.

use ebbtide::{BlockMap, MemoryKind, MemoryStats, SlabMap};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyFrozenSet, PyList, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::array::Array;
use crate::client::Client;
use crate::current;
use crate::error::OrRaise;
use crate::interpreter::{blocking, call_python};
use crate::placement::memory_kind;
use crate::stream::Stream;

/// One device of a client.
#[pyclass(frozen, weakref, module = "ebbtide")]
pub(crate) struct Device {
    pub(crate) inner: ebbtide::Device,
    pub(crate) client: Py<Client>,
    /// The default stream, kept so that most calls need not look it up. A device of another process
    /// has none, and this holds the error to raise.
    pub(crate) default_stream: ebbtide::Result<ebbtide::Stream>,
    /// The kind of each item of `memories`.
    kinds: Vec<MemoryKind>,
    /// The `Memory` objects, the default first. Each refers back to this device, so they are in a
    /// Python list, where the cycle collector can break that cycle.
    memories: Py<PyList>,
}

impl Device {
    pub(crate) fn new<'py>(
        client: &Bound<'py, Client>,
        inner: ebbtide::Device,
    ) -> PyResult<Bound<'py, Self>> {
        let py = client.py();
        let spaces = inner.addressable_memories();
        let default_stream = inner.default_stream();
        let memories = PyList::empty(py);
        let kinds = spaces.iter().map(ebbtide::Memory::kind).collect();
        let device = Self {
            inner,
            client: client.clone().unbind(),
            default_stream,
            kinds,
            memories: memories.clone().unbind(),
        };
        let device = Bound::new(py, device)?;
        spaces.into_iter().try_for_each(|inner| {
            memories.append(Memory { inner, device: device.clone().unbind() })
        })?;
        Ok(device)
    }

    /// The memory space of this kind. If the device has none, the facade supplies the error.
    #[inline]
    pub(crate) fn memory_of<'py>(
        &self,
        py: Python<'py>,
        kind: MemoryKind,
    ) -> PyResult<Bound<'py, Memory>> {
        let index = self.kinds.iter().position(|&it| it == kind);
        crate::item(
            self.memories.bind(py),
            index.map_or_else(|| self.inner.memory(kind).map(|_| 0), Ok).or_raise(py)?,
        )
    }
}

/// The statistics of a memory space as a dict, whose keys are the names of the facade's fields.
fn statistics(py: Python<'_>, stats: ebbtide::Result<MemoryStats>) -> PyResult<Bound<'_, PyDict>> {
    let stats = stats.or_raise(py)?;
    macro_rules! fields {
        ($($name:ident)*) => { [$((stringify!($name), stats.$name)),*] };
    }
    fields!(
        num_allocs bytes_in_use peak_bytes_in_use bytes_pending largest_alloc_size bytes_limit
        bytes_reserved peak_bytes_reserved largest_free_block_bytes bytes_spilled bytes_moved_out
        bytes_moved_in bytes_defragmented num_driver_allocs num_driver_frees
    )
    .into_py_dict(py)
}

#[pymethods]
impl Device {
    /// The device's number among the devices of all the processes.
    #[getter]
    fn id(&self) -> usize {
        self.inner.id()
    }

    /// The index of the process that the device belongs to.
    #[getter]
    fn process_index(&self) -> usize {
        self.inner.process_index()
    }

    /// The device's number in the backend's own order, such as CUDA's ordinal. None for a device of
    /// another process.
    #[getter]
    fn local_hardware_id(&self) -> Option<usize> {
        self.inner.local_hardware_id()
    }

    /// The same as `Client.platform`.
    #[getter]
    fn platform(&self) -> &str {
        self.inner.platform()
    }

    /// The name of the device's model.
    #[getter]
    fn device_kind(&self) -> &str {
        self.inner.device_kind()
    }

    /// What the device allows its kernels and arrays, and the optional features that it has. It
    /// raises for a device of another process.
    #[getter]
    fn limits<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let limits = self.inner.limits().or_raise(py)?;
        let axes = |lengths: Option<[u32; 3]>| lengths.map(<(u32, u32, u32)>::from);
        let features = PyFrozenSet::new(py, limits.features.iter().map(|it| it.name()))?;
        call_python!(
            py,
            "ebbtide._records".Limits(
                axes(limits.max_workgroup_size),
                limits.max_workgroup_threads,
                axes(limits.max_workgroup_count),
                limits.max_shared_bytes,
                limits.subgroup_size,
                limits.max_bindings,
                limits.max_binding_bytes,
                limits.binding_alignment,
                limits.max_array_bytes,
                limits.array_alignment,
                features
            )
        )
    }

    /// The client that the device belongs to.
    #[getter]
    fn client(&self) -> &Py<Client> {
        &self.client
    }

    /// The device's memory space of this kind: "device", "pinned_host" or "unpinned_host".
    fn memory<'py>(&self, kind: &Bound<'py, PyString>) -> PyResult<Bound<'py, Memory>> {
        self.memory_of(kind.py(), memory_kind(kind)?)
    }

    /// The memory space that the device's arrays go to, unless a call names another.
    fn default_memory<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, Memory>> {
        crate::item(self.memories.bind(py), 0)
    }

    /// All the device's memory spaces, the default first.
    fn addressable_memories<'py>(&self, py: Python<'py>) -> Bound<'py, PyList> {
        self.memories.bind(py).get_slice(0, usize::MAX)
    }

    /// A snapshot of the use of the default memory space, in bytes and counts.
    fn memory_stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        statistics(py, self.inner.memory_stats())
    }

    /// The arrays on this device that are neither dropped nor deleted.
    fn live_arrays<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, Array>>> {
        self.client.get().arrays_on(py, Some(&self.inner))
    }

    /// A native object behind the device, chosen by the name of its type, such as "CUcontext" or
    /// "VkDevice".
    fn native_handle(&self, py: Python<'_>, name: &str) -> PyResult<u64> {
        blocking(py, || self.inner.native_handle(name))
    }

    /// A new stream on this device.
    pub(crate) fn stream<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, Stream>> {
        Stream::new(slf, slf.get().inner.stream())
    }

    /// The stream that the device always has, which execution stream id 0 stands for.
    fn default_stream<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, Stream>> {
        Stream::new(slf, slf.get().inner.default_stream())
    }

    /// The stream that this thread's or task's calls use on this device. That is the stream of the
    /// innermost `with` block on the device, or else the one that the execution stream id stands
    /// for.
    pub(crate) fn current_stream<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, Stream>> {
        let entered = current::entered(slf.py(), |it| *it == slf.get().inner)?;
        entered.map_or_else(
            || Stream::new(slf, Ok(current::stream_for_id(slf.py(), slf.get())?.into_owned())),
            Ok,
        )
    }

    /// The stream from which the side-stream collector releases memory. Work on it delays those
    /// releases.
    fn side_stream<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, Stream>> {
        Stream::new(slf, slf.get().inner.side_stream())
    }

    /// A stream whose work goes to `handle`, a `CUstream` of other code. That `CUstream` must
    /// outlive the work.
    fn adopt_stream<'py>(slf: &Bound<'py, Self>, handle: u64) -> PyResult<Bound<'py, Stream>> {
        let device = &slf.get().inner;
        // SAFETY: the handle must be a valid stream that outlives its work. As with `ctypes`, a
        // Python program answers for the addresses that it passes.
        Stream::new(slf, Ok(blocking(slf.py(), || unsafe { device.adopt_stream(handle) })?))
    }

    fn __str__(&self) -> String {
        self.inner.to_string()
    }

    fn __repr__(&self) -> String {
        format!("Device({}, {:?})", self.inner, self.inner.device_kind())
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.client).and_then(|()| visit.call(&self.memories))
    }
}

/// One memory space of a device.
#[pyclass(frozen, weakref, module = "ebbtide")]
pub(crate) struct Memory {
    pub(crate) inner: ebbtide::Memory,
    pub(crate) device: Py<Device>,
}

#[pymethods]
impl Memory {
    /// The kind of memory: "device", "pinned_host" or "unpinned_host".
    #[getter]
    fn kind(&self) -> &str {
        self.inner.kind().name()
    }

    /// The same as `Client.platform`.
    #[getter]
    fn platform(&self) -> &str {
        self.inner.platform()
    }

    /// The index of the process that the space belongs to.
    #[getter]
    fn process_index(&self) -> usize {
        self.inner.process_index()
    }

    /// The name of the collector that the space has at present, which decides when the memory of a
    /// dropped array may be used again.
    #[getter]
    fn collector(&self, py: Python<'_>) -> PyResult<&'static str> {
        Ok(self.inner.collector().or_raise(py)?.name())
    }

    /// The devices whose arrays the space holds.
    fn addressable_by_devices(&self) -> Vec<&Py<Device>> {
        vec![&self.device]
    }

    /// A snapshot of the use of the space, with the same keys as `Device.memory_stats`.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        statistics(py, self.inner.stats())
    }

    /// A snapshot of the slabs that this space has taken from the system, each with its blocks.
    /// Allocations wait while it is made. A PJRT plugin manages its own memory, and has none to
    /// show.
    fn slabs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let block_record = |block: &BlockMap| {
            let state = format!("{:?}", block.state).to_lowercase();
            call_python!(py, "ebbtide._records".BlockMap(block.offset, block.size, state))
        };
        let slab_record = |slab: &SlabMap| {
            let blocks = slab.blocks.iter().map(block_record).collect::<PyResult<Vec<_>>>()?;
            call_python!(
                py,
                "ebbtide._records".SlabMap(slab.id, slab.size, PyTuple::new(py, blocks)?)
            )
        };
        blocking(py, || self.inner.slabs())?.iter().map(slab_record).collect()
    }

    fn __str__(&self) -> String {
        self.inner.to_string()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.inner)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.device)
    }
}
