//! The driver.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::{fmt, ptr};

use ebbtide_runtime_core::driver::{Arg, Driver, Exporter, Importer, Progress, Region};
use ebbtide_runtime_core::kernel::{Code, Grid, Signature, Source};
use ebbtide_runtime_core::{
    ErrorKind, HostSlab, MemoryId, MemoryKind, PlatformInfo, Result, ensure, error,
};

use crate::adapter::Adapter;
use crate::api::Api;
use crate::device::Device;
use crate::memory::{Origin, host_address};
use crate::{CudaKernel, CudaQueue, CudaSlab, Nvrtc, image};

/// The options of a [`CudaDriver`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CudaOptions {
    library_folders: Vec<PathBuf>,
}

impl CudaOptions {
    /// Adds a folder to look for NVRTC in first. See [`Nvrtc::find_in`].
    ///
    /// # Safety
    /// A library there that is named like NVRTC is NVIDIA's.
    pub unsafe fn add_library_folder(&mut self, folder: PathBuf) {
        self.library_folders.push(folder);
    }
}

/// Every CUDA device of the machine. Each gets its context when it is first used.
pub struct CudaDriver {
    api: Api,
    options: CudaOptions,
    gpus: Vec<Gpu>,
    nvrtc: OnceLock<Nvrtc>,
}

struct Gpu {
    adapter: Adapter,
    device: OnceLock<Arc<Device>>,
    /// Whether it can read each other device's memory.
    reaches: Vec<OnceLock<bool>>,
}

impl CudaDriver {
    /// Loads CUDA. Fails as unavailable if there is no driver or no GPU.
    pub fn new(options: CudaOptions) -> Result<Self> {
        let api = Api::load()?;
        let adapters = Adapter::all()?;
        let reaches = vec![OnceLock::new(); adapters.len()];
        let gpu = |adapter| Gpu { adapter, device: OnceLock::new(), reaches: reaches.clone() };
        Ok(Self {
            api,
            options,
            gpus: adapters.into_iter().map(gpu).collect(),
            nvrtc: OnceLock::new(),
        })
    }

    #[inline]
    fn device(&self, id: usize) -> Result<&Arc<Device>> {
        let Gpu { adapter, device, .. } = &self.gpus[id];
        if let Some(device) = device.get() {
            return Ok(device);
        }
        let opened = Device::open(id, adapter)?;
        Ok(device.get_or_init(|| opened))
    }

    /// The devices that have a context, or else the first.
    fn devices_in_use(&self) -> Result<Vec<&Arc<Device>>> {
        let opened: Vec<_> = self.gpus.iter().filter_map(|gpu| gpu.device.get()).collect();
        if opened.is_empty() { Ok(vec![self.device(0)?]) } else { Ok(opened) }
    }

    fn compile(&self, code: &str, entry: Option<&str>, flags: &[String]) -> Result<CudaKernel> {
        let capabilities = self.gpus.iter().map(|gpu| gpu.adapter.capability);
        if self.nvrtc.get().is_none() {
            let oldest = capabilities.clone().min().unwrap_or_default();
            let (folders, major) = (&self.options.library_folders, self.api.version / 1000);
            // SAFETY: whoever added the folders has vouched for them.
            let found = unsafe { Nvrtc::find_in(folders, major, oldest) }?;
            self.nvrtc.get_or_init(|| found);
        }
        let (nvrtc, mut built) = (self.nvrtc.get().expect("set above"), HashMap::new());
        for capability in capabilities.clone() {
            if let std::collections::hash_map::Entry::Vacant(slot) = built.entry(capability) {
                slot.insert(Arc::new(nvrtc.compile(code, entry, flags, capability)?));
            }
        }
        let first = &built[&self.gpus[0].adapter.capability];
        ensure!(
            built.values().all(|it| (&it.signature.params, it.takes_items)
                == (&first.signature.params, first.takes_items)),
            Compile,
            "the kernel's parameters differ between the architectures of this machine's GPUs"
        );
        Ok(CudaKernel::new(capabilities.map(|capability| built[&capability].clone()).collect()))
    }
}

// SAFETY: a CUDA stream runs its commands in order and after the events that it waits for, and a
// tick is reported once an event behind it has completed. Host memory comes from the driver or
// starts as zeros.
unsafe impl Driver for CudaDriver {
    type Slab = CudaSlab;
    type Kernel = CudaKernel;
    type Queue = CudaQueue;
    type Recording = ();

    fn info(&self) -> PlatformInfo {
        let devices = self.gpus.iter().map(|gpu| gpu.adapter.describe());
        PlatformInfo::new("cuda", &self.api.name(), devices.collect())
            .with("driver_version", self.api.version.into())
    }

    fn allocate(&self, memory: MemoryId, bytes: u64) -> Result<CudaSlab> {
        match memory.kind {
            MemoryKind::Device => self.device(memory.device)?.allocate(bytes),
            MemoryKind::PinnedHost => self.device(memory.device)?.allocate_pinned(bytes),
            _ => HostSlab::allocate(bytes).map(CudaSlab::from),
        }
    }

    unsafe fn free(&self, slab: CudaSlab) {
        // SAFETY: the caller's promise.
        unsafe {
            match slab.origin {
                Origin::Device(id) | Origin::Pinned(id) => {
                    let _ = self.device(id as usize).and_then(|device| device.free(slab));
                }
                Origin::Pageable(slab) => slab.free(),
                Origin::Foreign => {}
            }
        }
    }

    unsafe fn read(&self, src: Region<CudaSlab>, dst: *mut u8) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { ptr::copy_nonoverlapping(host_address(&src), dst, src.len as usize) };
        Ok(())
    }

    unsafe fn write(&self, src: *const u8, dst: Region<CudaSlab>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { ptr::copy_nonoverlapping(src, host_address(&dst), dst.len as usize) };
        Ok(())
    }

    unsafe fn load(&self, source: Source) -> Result<(CudaKernel, Signature)> {
        let Source { code, entry, flags, params, .. } = source;
        let binary = |image, entry| {
            ensure!(flags.is_empty(), InvalidArgument, "PTX and cubins take no compiler flags");
            let devices = (self.devices_in_use()?[0], self.gpus.len());
            // SAFETY: `image` has checked it.
            unsafe {
                CudaKernel::from_image(
                    image,
                    (entry, params),
                    devices,
                    self.api.reflection.as_ref(),
                )
            }
        };
        let kernel = match code {
            Code::Cuda(code) => self.compile(&code, entry.as_deref(), &flags),
            Code::Ptx(text) => binary(image::from_ptx(&text)?, entry),
            Code::Cubin(bytes) => binary(image::from_cubin(bytes)?, entry),
            other => Err(error!(
                Unsupported,
                "the cuda backend runs CUDA C++, PTX and cubins, not {other}"
            )),
        }?;
        let signature = kernel.signature()?;
        // A cubin may be for only some of the devices, and a launch on another says so. A launch also
        // makes room, if that is what is missing.
        let load = |device| match kernel.function(device) {
            Err(error) if error.kind() != ErrorKind::OutOfMemory => Err(error),
            _ => Ok(()),
        };
        self.devices_in_use()?.into_iter().map(load).reduce(Result::or).unwrap_or(Ok(()))?;
        Ok((kernel, signature))
    }

    #[inline]
    fn prepare(&self, device: usize, kernel: &CudaKernel) -> Result<()> {
        kernel.function(self.device(device)?).map(drop)
    }

    #[inline]
    fn check_launch<S: Copy + PartialEq>(
        &self,
        device: usize,
        kernel: &CudaKernel,
        grid: Grid,
        _: &[Arg<S>],
    ) -> Result<()> {
        let device = self.device(device)?;
        kernel.geometry(&device.adapter, kernel.function(device)?, grid).map(drop)
    }

    fn queue(&self, device: usize, progress: Arc<dyn Progress>) -> Result<CudaQueue> {
        CudaQueue::start(self.device(device)?, None, progress)
    }

    unsafe fn adopted_queue(
        &self,
        device: usize,
        handle: u64,
        progress: Arc<dyn Progress>,
    ) -> Result<CudaQueue> {
        let device = self.device(device)?;
        // SAFETY: the caller's promise.
        CudaQueue::start(device, Some(unsafe { device.foreign_stream(handle) }?), progress)
    }

    unsafe fn check_native_stream(&self, device: usize, handle: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.device(device)?.foreign_stream(handle) }.map(drop)
    }

    fn native_handle(&self, device: usize, name: &str) -> Result<Option<u64>> {
        Ok(match name {
            "CUdevice" => Some(self.gpus[device].adapter.raw as u64),
            "CUcontext" => Some(self.device(device)?.context.number()),
            _ => None,
        })
    }

    fn reaches_peer(&self, device: usize, memory: MemoryId) -> bool {
        if memory.kind != MemoryKind::Device {
            return memory.kind == MemoryKind::PinnedHost;
        }
        let enable = || self.device(device)?.enable_access(self.device(memory.device)?);
        *self.gpus[device].reaches[memory.device].get_or_init(|| enable().unwrap_or(false))
    }

    fn importer(&self) -> Option<&dyn Importer<CudaSlab>> {
        Some(self)
    }

    fn exporter(&self) -> Option<&dyn Exporter<CudaSlab>> {
        Some(self)
    }
}

impl Importer<CudaSlab> for CudaDriver {
    unsafe fn import(&self, memory: MemoryId, address: *mut u8, _bytes: u64) -> Result<CudaSlab> {
        ensure!(
            memory.kind == MemoryKind::UnpinnedHost,
            Unsupported,
            "only unpinned_host memory of cuda can alias ordinary host memory; copy it instead"
        );
        Ok(HostSlab::borrow(address).into())
    }

    unsafe fn import_native(
        &self,
        memory: MemoryId,
        address: *mut u8,
        bytes: u64,
    ) -> Result<CudaSlab> {
        if memory.kind == MemoryKind::UnpinnedHost {
            return Ok(HostSlab::borrow(address).into());
        }
        self.device(memory.device)?.import(address.expose_provenance() as u64, bytes, memory.kind)
    }

    fn locate(&self, address: usize) -> Result<Option<MemoryId>> {
        let found = self.devices_in_use()?[0].locate(address as u64)?;
        Ok(found.filter(|memory| memory.device < self.gpus.len()))
    }
}

impl Exporter<CudaSlab> for CudaDriver {
    fn address(&self, slab: CudaSlab) -> Result<usize> {
        Ok(slab.address as usize)
    }

    fn synchronize(&self, device: usize) -> Result<()> {
        self.device(device)?.synchronize()
    }
}

impl fmt::Debug for CudaDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.gpus.iter().map(|gpu| &gpu.adapter.name)).finish()
    }
}
