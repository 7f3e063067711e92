//! [`VulkanDriver`], and the implementations of the driver-level traits.
//!
//! This is the engine's way into the crate. Each method finds the right device, and passes the work
//! on to another module.

use std::fmt;
use std::sync::{Arc, OnceLock};

use ash::vk::{self, Handle as _};
use ebbtide_runtime_core::compiler::Compiler;
use ebbtide_runtime_core::contract::library::LibraryMode;
use ebbtide_runtime_core::contract::timing::Timestamps;
use ebbtide_runtime_core::driver::{Arg, Command, Driver, Exporter, Progress, Queue, Region};
use ebbtide_runtime_core::kernel::{Code, Grid, Signature, Source};
use ebbtide_runtime_core::{MemoryId, PlatformInfo, Result, Tick, ensure};

use crate::adapter::Adapter;
use crate::creation::CreationLock;
use crate::device::Device;
use crate::instance::Instance;
use crate::kernel::VulkanKernel;
use crate::memory::VulkanSlab;
use crate::options::VulkanOptions;
use crate::probe::Probe;
use crate::queue::{VulkanQueue, VulkanRecording};
use crate::shader::{Shader, ShaderCompiler, compiler_for};

/// The driver for all of the machine's usable Vulkan devices, discrete ones first.
///
/// The first device is opened at once, and each of the others when it is first used.
pub struct VulkanDriver {
    adapters: Vec<Adapter>,
    /// The opened device of each adapter. A device's id is its index in both lists.
    devices: Vec<OnceLock<Arc<Device>>>,
    probe: Arc<Probe>,
    instance: Arc<Instance>,
}

impl VulkanDriver {
    /// Loads Vulkan. Fails with `Unavailable` if there is no loader or no usable device.
    pub fn new(options: VulkanOptions) -> Result<Self> {
        let list_devices = |instance: &Instance| Adapter::all(instance, &options);
        // A validated driver starts the shared instance too. That keeps the Vulkan drivers loaded
        // while instances with the layer come and go.
        let shared = Instance::shared(list_devices)?;
        let (instance, adapters) = match &options.validation {
            Some(listener) => Instance::validated(listener, list_devices)?,
            None => shared,
        };
        let devices = adapters.iter().map(|_| OnceLock::new()).collect();
        let driver = Self { adapters, devices, probe: options.probe, instance };
        // If the first device cannot be opened, the caller should learn so now, while it can still
        // fall back to another backend.
        driver.device(0)?;
        Ok(driver)
    }

    /// Returns the device with this id, and opens it if this is its first use.
    #[inline]
    fn device(&self, id: usize) -> Result<&Arc<Device>> {
        self.devices[id].get().map_or_else(|| self.open(id), Ok)
    }

    /// Opens the device with this id, unless another thread gets there first.
    #[cold]
    fn open(&self, id: usize) -> Result<&Arc<Device>> {
        let lock = CreationLock::take()?;
        if let Some(device) = self.devices[id].get() {
            return Ok(device);
        }
        let device = Device::open(&lock, &self.instance, &self.adapters[id], &self.probe)?;
        Ok(self.devices[id].get_or_init(|| device))
    }

    /// Returns the device that allocated `slab`.
    fn owner(&self, slab: VulkanSlab) -> &Device {
        self.devices[slab.device as usize].get().expect("it allocated the slab")
    }
}

// SAFETY: barriers order the conflicting commands of a queue, semaphores order a command after its
// waits, and a tick is reported only once the queue's semaphore has reached it. A kernel is bound
// to exactly its arguments' ranges, and one compiled from WGSL or GLSL checks its bounds. Mapped
// memory comes from the Vulkan driver, so to Rust it counts as initialised.
unsafe impl Driver for VulkanDriver {
    type Slab = VulkanSlab;
    type Kernel = VulkanKernel;
    type Queue = VulkanQueue;
    type Recording = VulkanRecording;

    fn info(&self) -> PlatformInfo {
        let version = self.adapters[0].api_version;
        let version =
            format!("Vulkan {}.{}", vk::api_version_major(version), vk::api_version_minor(version));
        PlatformInfo::new("vulkan", &version, self.adapters.iter().map(Adapter::describe).collect())
            .with("api_version", i64::from(self.adapters[0].api_version))
    }

    fn allocate(&self, memory: MemoryId, bytes: u64) -> Result<VulkanSlab> {
        let mut slab = self.device(memory.device)?.allocate(memory.kind, bytes)?;
        slab.device = memory.device as u32;
        Ok(slab)
    }

    unsafe fn free(&self, slab: VulkanSlab) {
        // SAFETY: the caller promises that this driver allocated the slab and that no work uses it
        // or ever will. `owner` finds the device that it came from.
        unsafe { self.owner(slab).free(slab) }
    }

    unsafe fn read(&self, src: Region<VulkanSlab>, dst: *mut u8) -> Result<()> {
        // SAFETY: the caller promises that the region is host-visible, and so mapped, that no
        // unfinished work writes it, and that `dst` has room for it.
        unsafe { self.owner(src.slab).read(src, dst) }
    }

    unsafe fn write(&self, src: *const u8, dst: Region<VulkanSlab>) -> Result<()> {
        // SAFETY: the caller promises that the region is host-visible, and so mapped, that nothing
        // else uses it, and that `src` has as many bytes.
        unsafe { self.owner(dst.slab).write(src, dst) }
    }

    unsafe fn load(&self, source: Source) -> Result<(VulkanKernel, Signature)> {
        let shader = match &source.code {
            Code::Binary(binary) => Shader::from_binary(binary)?,
            // SAFETY: `compile` is unsafe because flags may run code, and our caller vouches for
            // the source, with its flags.
            _ => Shader::from_binary(&unsafe { ShaderCompiler.compile(&source) }?.0)?,
        };
        let kernel = VulkanKernel::new(shader, &self.adapters)?;
        // Making a pipeline is slow, so do it now, and not during a launch, for each device that is
        // already open and can run the kernel.
        for (id, device) in self.devices.iter().enumerate() {
            if let Some(device) = device.get()
                && kernel.runs_on(id)
            {
                kernel.pipeline(id, device, false)?;
            }
        }
        let signature = kernel.shader.signature();
        Ok((kernel, signature))
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(Arc::new(ShaderCompiler))
    }

    /// There is only one target, and every device runs it. The optional features that a particular
    /// kernel needs are checked when it is loaded.
    fn check_target(&self, _device: usize, target: &str) -> Result<()> {
        compiler_for(target).map(drop)
    }

    #[inline]
    fn prepare(&self, device: usize, kernel: &VulkanKernel) -> Result<()> {
        kernel.pipeline(device, self.device(device)?, false).map(drop)
    }

    #[inline]
    fn check_launch<S: Copy + PartialEq>(
        &self,
        device: usize,
        kernel: &VulkanKernel,
        grid: Grid,
        args: &[Arg<S>],
    ) -> Result<()> {
        // The second pipeline is made now, so that recording the launch is not slow.
        if kernel.check_launch(&self.adapters[device], grid, args)?.is_corrected {
            kernel.pipeline(device, self.device(device)?, true)?;
        }
        Ok(())
    }

    fn kernel_name<'a>(&self, kernel: &'a VulkanKernel) -> &'a str {
        &kernel.shader.entry
    }

    fn has_clock(&self, device: usize) -> bool {
        self.adapters[device].limits.timestamp_compute_and_graphics == vk::TRUE
    }

    fn library_mode(&self) -> Option<LibraryMode> {
        Some(LibraryMode::OnStream)
    }

    fn replays_varying_steps(&self) -> bool {
        true
    }

    fn queue(&self, device: usize, progress: Arc<dyn Progress>) -> Result<VulkanQueue> {
        VulkanQueue::start(self.device(device)?, device, false, progress)
    }

    fn transfer_queue(&self, device: usize, progress: Arc<dyn Progress>) -> Result<VulkanQueue> {
        VulkanQueue::start(self.device(device)?, device, true, progress)
    }

    fn native_handle(&self, device: usize, name: &str) -> Result<Option<u64>> {
        let device = self.device(device)?;
        Ok(Some(match name {
            "VkInstance" => self.instance.raw.handle().as_raw(),
            "VkPhysicalDevice" => device.adapter.raw.as_raw(),
            "VkDevice" => device.raw.handle().as_raw(),
            "VkQueue" => device.queues[0].raw.lock().as_raw(),
            "queueFamilyIndex" => device.queues[0].family.into(),
            _ => return Ok(None),
        }))
    }

    fn exporter(&self) -> Option<&dyn Exporter<VulkanSlab>> {
        Some(self)
    }
}

impl Queue<VulkanDriver> for VulkanQueue {
    unsafe fn submit(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        command: Command<'_, VulkanDriver>,
    ) -> Result<()> {
        // SAFETY: `enqueue` asks of its caller exactly what `Queue::submit` does.
        unsafe { self.enqueue(tick, waits, command) }
    }

    unsafe fn submit_timed(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        command: Command<'_, VulkanDriver>,
        timestamps: &Arc<Timestamps>,
    ) -> Result<()> {
        // SAFETY: our caller owes the same promises.
        unsafe { self.enqueue_timed(tick, waits, command, timestamps) }
    }

    unsafe fn submit_library_call(
        &self,
        tick: Tick,
        args: &[Arg<VulkanSlab>],
        timestamps: Option<&Arc<Timestamps>>,
        enqueue: &mut dyn FnMut(u64) -> bool,
    ) -> Result<()> {
        // SAFETY: our caller owes the same promises.
        unsafe { self.enqueue_library_call(tick, args, timestamps, enqueue) }
    }

    fn flush(&self, tick: Tick) {
        self.flush_batch(tick);
    }

    fn stop(&self) {
        self.stop_thread();
    }
}

impl Exporter<VulkanSlab> for VulkanDriver {
    fn address(&self, slab: VulkanSlab) -> Result<usize> {
        if !slab.mapped.is_null() {
            ensure!(
                slab.coherent,
                Unsupported,
                "this memory is not coherent, so the host cannot share it"
            );
            return Ok(slab.mapped.expose_provenance());
        }
        let device = self.owner(slab);
        ensure!(
            device.adapter.features.addresses,
            Unsupported,
            "{} has no buffer addresses",
            device.adapter.name
        );
        let info = vk::BufferDeviceAddressInfo::default().buffer(slab.buffer);
        // SAFETY: the feature is on, as just checked, and so every slab is created with
        // the usage that gives it an address.
        Ok(unsafe { device.raw.get_buffer_device_address(&info) } as usize)
    }

    fn native_buffer(&self, slab: VulkanSlab) -> Option<u64> {
        Some(slab.buffer.as_raw())
    }

    fn synchronize(&self, device: usize) -> Result<()> {
        self.device(device)?.synchronize()
    }
}

impl fmt::Debug for VulkanDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.adapters.iter().map(|adapter| &adapter.name)).finish()
    }
}
