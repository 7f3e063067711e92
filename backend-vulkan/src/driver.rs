//! The driver.

use std::fmt;
use std::sync::{Arc, OnceLock};

use ash::vk::{self, Handle as _};
use ebbtide_runtime_core::compiler::Compiler;
use ebbtide_runtime_core::driver::{Arg, Driver, Exporter, Progress, Region};
use ebbtide_runtime_core::kernel::{Code, Grid, Signature, Source};
use ebbtide_runtime_core::{MemoryId, PlatformInfo, Result, ensure};

use crate::adapter::Adapter;
use crate::device::Device;
use crate::instance::{Instance, Listener};
use crate::shader::{Naga, Shader};
use crate::{Probe, VulkanKernel, VulkanQueue, VulkanRecording, VulkanSlab, compiler_for};

/// The options of a [`VulkanDriver`].
#[derive(Clone)]
#[non_exhaustive]
pub struct VulkanOptions {
    /// Whether software rasterisers count as devices, as they do by default.
    pub software: bool,
    /// Treats unified memory like a discrete card's, so that transfers are staged.
    #[doc(hidden)]
    pub force_staging: bool,
    /// Turns on Khronos's validation layer, with its synchronization checks, and gets its warnings
    /// and errors. It is called inside Vulkan commands, and must neither panic nor use the runtime.
    pub validation: Option<Listener>,
    #[doc(hidden)]
    pub probe: Arc<Probe>,
}

impl Default for VulkanOptions {
    fn default() -> Self {
        Self { software: true, force_staging: false, validation: None, probe: Arc::default() }
    }
}

/// Every Vulkan device of the machine, discrete ones first. Each is opened when it is first used.
pub struct VulkanDriver {
    adapters: Vec<Adapter>,
    devices: Vec<OnceLock<Arc<Device>>>,
    probe: Arc<Probe>,
    instance: Arc<Instance>,
}

impl VulkanDriver {
    /// Loads Vulkan. Fails as unavailable if there is no loader or no usable device.
    pub fn new(options: VulkanOptions) -> Result<Self> {
        let instance = Instance::new(options.validation.clone())?;
        let adapters = Adapter::all(&instance, &options)?;
        let devices = adapters.iter().map(|_| OnceLock::new()).collect();
        let driver = Self { adapters, devices, probe: options.probe, instance };
        // If the first device does not open, a caller should learn it now and can fall back.
        driver.device(0)?;
        Ok(driver)
    }

    #[inline]
    fn device(&self, id: usize) -> Result<&Arc<Device>> {
        if let Some(device) = self.devices[id].get() {
            return Ok(device);
        }
        let device = Device::open(&self.instance, &self.adapters[id], &self.probe)?;
        Ok(self.devices[id].get_or_init(|| device))
    }

    fn owner(&self, slab: VulkanSlab) -> &Device {
        self.devices[slab.device as usize].get().expect("it allocated the slab")
    }
}

// SAFETY: barriers order a queue's conflicting commands and semaphores its waits, and a tick is
// reported once its semaphore has reached it. Kernels get exact ranges, and those from text check
// their bounds. Mapped memory comes from the driver, so Rust sees it as initialised.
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
        // SAFETY: the caller's promise.
        unsafe { self.owner(slab).free(slab) }
    }

    unsafe fn read(&self, src: Region<VulkanSlab>, dst: *mut u8) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.owner(src.slab).read(src, dst) }
    }

    unsafe fn write(&self, src: *const u8, dst: Region<VulkanSlab>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.owner(dst.slab).write(src, dst) }
    }

    unsafe fn load(&self, source: Source) -> Result<(VulkanKernel, Signature)> {
        let shader = match &source.code {
            Code::Binary(binary) => Shader::from_binary(binary)?,
            // SAFETY: the caller's promise.
            _ => Shader::from_binary(&unsafe { Naga.compile(&source) }?.0)?,
        };
        let kernel = VulkanKernel::new(shader, &self.adapters)?;
        // Making a pipeline is slow, and can be interrupted only here.
        for (id, device) in self.devices.iter().enumerate() {
            if let (Some(device), Ok(())) = (device.get(), &kernel.fitness[id]) {
                kernel.pipeline(id, device)?;
            }
        }
        let signature = kernel.shader.signature();
        Ok((kernel, signature))
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(Arc::new(Naga))
    }

    /// Every device has the only target. Loading a binary checks what more it needs.
    fn check_target(&self, _device: usize, target: &str) -> Result<()> {
        compiler_for(target).map(drop)
    }

    #[inline]
    fn prepare(&self, device: usize, kernel: &VulkanKernel) -> Result<()> {
        kernel.pipeline(device, self.device(device)?).map(drop)
    }

    #[inline]
    fn check_launch<S: Copy + PartialEq>(
        &self,
        device: usize,
        kernel: &VulkanKernel,
        grid: Grid,
        args: &[Arg<S>],
    ) -> Result<()> {
        kernel.check_launch(&self.adapters[device], grid, args)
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
        // SAFETY: the feature is on, and an unmapped slab is made for this.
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
