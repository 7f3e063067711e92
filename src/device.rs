//! Devices and their memory spaces.

use std::fmt;

use ebbtide_runtime_core::{DeviceInfo, MemoryId, error};

use crate::{
    Array, Client, CollectorKind, MemoryKind, MemoryStats, Result, Stream, execution_stream_id,
};

/// One device of a [`Client`]. It displays as `cpu:0`. One of another process can only be described.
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

    /// The backend's number for it.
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

    /// Its number in the backend's own order, such as CUDA's ordinal, if it is of this process.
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

    /// The model's name.
    pub fn device_kind(&self) -> &str {
        &self.info().kind
    }

    /// Its memory space of this kind.
    pub fn memory(&self, kind: MemoryKind) -> Result<Memory> {
        let memory = self.info().memory(kind).map(|_| Memory { device: self.clone(), kind });
        memory.ok_or_else(|| error!(Unsupported, "{self} has no {kind} memory"))
    }

    /// Where its arrays go unless told otherwise.
    pub fn default_memory(&self) -> Memory {
        Memory { device: self.clone(), kind: self.info().memories[0].kind }
    }

    /// All its memory spaces, the default first.
    pub fn addressable_memories(&self) -> Vec<Memory> {
        let kinds = self.info().memories.iter().map(|memory| memory.kind);
        kinds.map(|kind| Memory { device: self.clone(), kind }).collect()
    }

    /// A snapshot of its default memory.
    pub fn memory_stats(&self) -> Result<MemoryStats> {
        self.default_memory().stats()
    }

    /// A native object behind it, by the name of its type, valid while the client runs. CUDA has
    /// `CUdevice` and `CUcontext`. Vulkan has
    /// `VkInstance`, `VkPhysicalDevice`, `VkDevice`, `VkQueue` and `queueFamilyIndex`; the queue may
    /// be used only while the client has no work in flight and no exported array is being freed.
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

    /// A new stream. A device may have 4,096 at once.
    pub fn stream(&self) -> Result<Stream> {
        Ok(Stream::new(self, self.client.live()?.backend.new_stream(self.local()?)?))
    }

    /// A stream whose work goes to the native stream `handle`, a `CUstream` of other code. Work
    /// that waits behind a host callback reaches it late; see [`Stream::native_handle`].
    ///
    /// # Safety
    /// The handle stays valid, and is not being captured into a graph, until every clone of the
    /// result has been dropped and the futures of its work are ready.
    pub unsafe fn adopt_stream(&self, handle: u64) -> Result<Stream> {
        let backend = &self.client.live()?.backend;
        let device = self.local()?;
        // SAFETY: the caller's promise.
        Ok(Stream::new(self, unsafe { backend.adopt_stream(device, handle) }?))
    }

    /// The stream that it always has.
    pub fn default_stream(&self) -> Result<Stream> {
        Ok(Stream::new(self, self.client.live()?.stream(self.local()?, 0)?))
    }

    /// The stream that this thread's [`execution_stream_id`] stands for.
    pub fn current_stream(&self) -> Result<Stream> {
        Ok(Stream::new(self, self.client.live()?.stream(self.local()?, execution_stream_id())?))
    }

    /// The stream that the side-stream collector releases from. Work on it delays those releases.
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

/// One memory space of a [`Device`].
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Memory {
    device: Device,
    kind: MemoryKind,
}

impl Memory {
    /// Its name in profiles.
    #[inline]
    pub(crate) fn id(&self) -> MemoryId {
        MemoryId { device: self.device.id, kind: self.kind }
    }

    /// The backend's name for it.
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

    /// A snapshot of its use. Host memory that arrays alias is not counted.
    pub fn stats(&self) -> Result<MemoryStats> {
        self.device.client.live()?.backend.memory_stats(self.local()?)
    }

    /// The collector that it has at present.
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
