//! [`Device`] and [`Memory`], the handles to a client's devices and their memory spaces.
//!
//! A device has two numbers. Its *id* is its index among the devices of all the processes in a job.
//! Its *local* number is the one that the backend uses, which counts only this process's devices.
//! The two are the same unless the client has joined a job of several processes.

use std::fmt;

use ebbtide_runtime_core::contract::Limits;
use ebbtide_runtime_core::{DeviceInfo, MemoryId, error};

use crate::{
    Array, Client, CollectorKind, MemoryKind, MemoryStats, Result, Stream, execution_stream_id,
};

/// One device of a [`Client`]. It displays as its platform and id, such as `cpu:0`.
///
/// In a [job](crate::ClientBuilder::cluster), a device may belong to another process. Such a device
/// can describe itself, but any attempt to use it is an error.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Device {
    client: Client,
    id: usize,
}

impl Device {
    pub(crate) fn new(client: &Client, id: usize) -> Self {
        Self { client: client.clone(), id }
    }

    fn info(&self) -> &DeviceInfo {
        &self.client.device_table().devices[self.id].info
    }

    /// The backend's number for this device. It is an error if the device belongs to another
    /// process.
    #[inline]
    pub(crate) fn local(&self) -> Result<usize> {
        self.local_hardware_id().ok_or_else(|| {
            error!(
                InvalidArgument,
                "{self} belongs to process {}, and this is process {}; use one of `local_devices`",
                self.process_index(),
                self.client.process_index()
            )
        })
    }

    /// Its index among the devices of all the processes.
    #[inline]
    pub fn id(&self) -> usize {
        self.id
    }

    /// The index of the process that it belongs to.
    pub fn process_index(&self) -> usize {
        self.client.device_table().devices[self.id].process_index
    }

    /// The device's number in the backend's own order, such as CUDA's ordinal. It is `None` if the
    /// device belongs to another process.
    #[inline]
    pub fn local_hardware_id(&self) -> Option<usize> {
        let local = &self.client.device_table().local;
        local.contains(&self.id).then(|| self.id - local.start)
    }

    /// Its client.
    #[inline]
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// The same as [`Client::platform`].
    pub fn platform(&self) -> &str {
        self.client.platform()
    }

    /// The name of the device's model.
    pub fn device_kind(&self) -> &str {
        &self.info().kind
    }

    /// What the device allows its kernels and arrays, and the optional features that it has. It is
    /// an error if the device belongs to another process.
    pub fn limits(&self) -> Result<&Limits> {
        self.local().map(|_| &self.info().limits)
    }

    /// Its memory space of this kind.
    pub fn memory(&self, kind: MemoryKind) -> Result<Memory> {
        let memory = self.info().memory(kind).map(|_| Memory { device: self.clone(), kind });
        memory.ok_or_else(|| error!(Unsupported, "{self} has no {kind} memory"))
    }

    /// The memory space in which the device's arrays are made, unless another is asked for.
    pub fn default_memory(&self) -> Memory {
        Memory { device: self.clone(), kind: self.info().memories[0].kind }
    }

    /// All its memory spaces, the default first.
    pub fn addressable_memories(&self) -> Vec<Memory> {
        let kinds = self.info().memories.iter().map(|memory| memory.kind);
        kinds.map(|kind| Memory { device: self.clone(), kind }).collect()
    }

    /// The present statistics of the device's default memory.
    pub fn memory_stats(&self) -> Result<MemoryStats> {
        self.default_memory().stats()
    }

    /// One of the driver's objects behind this device, by the name of its type. It is valid while
    /// the client runs.
    ///
    /// CUDA has `CUdevice` and `CUcontext`. Vulkan has `VkInstance`, `VkPhysicalDevice`,
    /// `VkDevice`, `VkQueue` and `queueFamilyIndex`. Vulkan's queue may be used only while the
    /// client has no work in flight and no exported array is being freed.
    pub fn native_handle(&self, name: &str) -> Result<u64> {
        let handle = self.client.live()?.backend.native_handle(self.local()?, name)?;
        handle.ok_or_else(|| error!(Unsupported, "{self} has no native handle called {name:?}"))
    }

    /// Those of [`Client::live_arrays`] that are on this device.
    pub fn live_arrays(&self) -> Result<Vec<Array>> {
        self.local()?;
        let arrays = self.client.live_arrays()?.into_iter();
        Ok(arrays.filter(|array| array.device() == self).collect())
    }

    /// A new stream. A device may have up to 4,096 at once, besides its default stream.
    pub fn stream(&self) -> Result<Stream> {
        Ok(Stream::new(self, self.client.live()?.backend.new_stream(self.local()?)?))
    }

    /// A stream whose work goes to the native stream `handle`, a `CUstream` that other code owns.
    ///
    /// Work that has to wait for a host callback reaches the native stream only when that callback
    /// has ended. Call [`Stream::native_handle`] before the other code queues anything that must
    /// follow such work.
    ///
    /// While other code captures the native stream as a CUDA graph, work fails as `Unavailable`.
    ///
    /// # Safety
    /// The handle must stay valid until every clone of the result has been dropped and the futures
    /// of its work are ready. A capture must not begin while work is on its way to the native
    /// stream: during a call on another thread, or behind a host callback that may end meanwhile.
    pub unsafe fn adopt_stream(&self, handle: u64) -> Result<Stream> {
        let backend = &self.client.live()?.backend;
        let device = self.local()?;
        // SAFETY: the caller promises that the handle stays valid until the stream has been dropped
        // and its work has completed.
        Ok(Stream::new(self, unsafe { backend.adopt_stream(device, handle) }?))
    }

    /// The stream that the device always has, which the [`execution_stream_id`] 0 stands for.
    pub fn default_stream(&self) -> Result<Stream> {
        Ok(Stream::new(self, self.client.live()?.stream(self.local()?, 0)?))
    }

    /// The stream that this thread's [`execution_stream_id`] stands for.
    pub fn current_stream(&self) -> Result<Stream> {
        Ok(Stream::new(self, self.client.live()?.stream(self.local()?, execution_stream_id())?))
    }

    /// The stream from which the side-stream collector releases memory. Work that you put on it
    /// delays those releases. A backend that manages its own memory has none.
    pub fn side_stream(&self) -> Result<Stream> {
        let device = self.local()?;
        Ok(Stream::new(self, self.client.side_streams()?[device].clone()))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.client.raw_platform(), self.id)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}

/// One memory space of a [`Device`], such as its own memory or pinned host memory. It displays as
/// the device and the kind, such as `cpu:0:device`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Memory {
    device: Device,
    kind: MemoryKind,
}

impl Memory {
    /// Identifies the space by its device's id, as profiles do.
    #[inline]
    pub(crate) fn id(&self) -> MemoryId {
        MemoryId { device: self.device.id, kind: self.kind }
    }

    /// Identifies the space by its device's local number, as the backend does. It is an error if
    /// the device belongs to another process.
    pub(crate) fn local(&self) -> Result<MemoryId> {
        Ok(MemoryId { device: self.device.local()?, kind: self.kind })
    }

    /// Which of the device's spaces it is.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// The device that it belongs to.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The same as [`Client::platform`].
    pub fn platform(&self) -> &str {
        self.device.platform()
    }

    /// The index of the process that it belongs to.
    pub fn process_index(&self) -> usize {
        self.device.process_index()
    }

    /// The devices whose arrays it holds.
    pub fn addressable_by_devices(&self) -> Vec<Device> {
        vec![self.device.clone()]
    }

    /// Whether the host can address it directly.
    pub fn is_host_visible(&self) -> bool {
        self.device.info().memory(self.kind).is_some_and(|memory| memory.host_visible)
    }

    /// The present statistics of the space. Host memory that arrays alias is not counted.
    pub fn stats(&self) -> Result<MemoryStats> {
        self.device.client.live()?.backend.memory_stats(self.local()?)
    }

    /// The kind of garbage collector that the space has at present.
    pub fn collector(&self) -> Result<CollectorKind> {
        self.device.client.reclamation()?.collector(self.local()?)
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.kind)
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({self})")
    }
}
