//! The traits through which the engine uses a [`CudaDriver`].
//!
//! Each method finds the right GPU and hands the work to the module that does it.

use std::ptr;
use std::sync::Arc;

use ebbtide_runtime_core::compiler::Compiler;
use ebbtide_runtime_core::contract::library::LibraryMode;
use ebbtide_runtime_core::driver::{Arg, Driver, Exporter, Importer, Pager, Progress, Region};
use ebbtide_runtime_core::executable::ReplayStats;
use ebbtide_runtime_core::kernel::{Grid, Signature, Source};
use ebbtide_runtime_core::{
    ErrorKind, HostSlab, MemoryId, MemoryKind, PlatformInfo, Result, ensure,
};

use crate::adapter::Adapter;
use crate::graph::CudaRecording;
use crate::kernel::CudaKernel;
use crate::memory::{CudaSlab, Origin, host_address};
use crate::platform::CudaDriver;
use crate::queue::CudaQueue;
use crate::target;

// SAFETY: a CUDA stream runs its commands in order, and after the events that it waits for. A queue
// reports a tick only once an event that was recorded after it has completed. Host memory comes
// from the driver or starts as zeros, so Rust never sees it uninitialised.
unsafe impl Driver for CudaDriver {
    type Slab = CudaSlab;
    type Kernel = CudaKernel;
    type Queue = CudaQueue;
    type Recording = CudaRecording;

    fn info(&self) -> PlatformInfo {
        let devices = self.machine.gpus.iter().map(|gpu| gpu.adapter.describe());
        PlatformInfo::new("cuda", &self.machine.api.name(), devices.collect())
            .with("driver_version", i64::from(self.machine.api.version))
    }

    fn allocate(&self, memory: MemoryId, bytes: u64) -> Result<CudaSlab> {
        match memory.kind {
            MemoryKind::Device => self.device(memory.device)?.allocate(bytes),
            MemoryKind::PinnedHost => self.device(memory.device)?.allocate_pinned(bytes),
            _ => HostSlab::allocate(bytes).map(CudaSlab::from),
        }
    }

    unsafe fn free(&self, slab: CudaSlab) {
        // SAFETY: the caller promises that the slab is this driver's, and that no work uses it.
        unsafe {
            match slab.origin {
                Origin::Device { device: id, .. } | Origin::Pinned { device: id } => {
                    let _ = self.device(id as usize).and_then(|device| device.free(slab));
                }
                Origin::Pageable(slab) => slab.free(),
                Origin::Foreign { .. } => {}
            }
        }
    }

    unsafe fn read(&self, src: Region<CudaSlab>, dst: *mut u8) -> Result<()> {
        // SAFETY: the caller promises that the host can see the region, that no work writes it, and
        // that `dst` has room for it.
        unsafe { ptr::copy_nonoverlapping(host_address(&src), dst, src.len as usize) };
        Ok(())
    }

    unsafe fn write(&self, src: *const u8, dst: Region<CudaSlab>) -> Result<()> {
        // SAFETY: the caller promises that the host can see the region, that nothing else uses it,
        // and that `src` is as long.
        unsafe { ptr::copy_nonoverlapping(src, host_address(&dst), dst.len as usize) };
        Ok(())
    }

    unsafe fn load(&self, source: Source) -> Result<(CudaKernel, Signature)> {
        let binary = self.compiler.build(&source)?;
        let signature = binary.signature.clone();
        let kernel = CudaKernel::new(binary, &self.machine)?;
        // Load the kernel now on the devices in use, so that bad code is reported here. One success
        // is enough: a cubin may suit only some devices, and a launch on another says so. A lack of
        // memory is no failure either, since a launch makes room and then loads the kernel.
        let load = |device| match kernel.function(device) {
            Err(error) if error.kind() != ErrorKind::OutOfMemory => Err(error),
            _ => Ok(()),
        };
        self.machine
            .devices_in_use()?
            .into_iter()
            .map(load)
            .reduce(Result::or)
            .unwrap_or(Ok(()))?;
        Ok((kernel, signature))
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(self.compiler.clone())
    }

    fn check_target(&self, device: usize, target: &str) -> Result<()> {
        let Adapter { name, capability, .. } = &self.machine.gpus[device].adapter;
        ensure!(
            target::parse(target)?.into_iter().any(|it| target::runs_on(it, *capability)),
            InvalidArgument,
            "code for {target} cannot run on cuda:{device} ({name}); compile it for sm_{capability}"
        );
        Ok(())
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

    fn kernel_name<'a>(&self, kernel: &'a CudaKernel) -> &'a str {
        kernel.name()
    }

    fn has_clock(&self, _device: usize) -> bool {
        true
    }

    fn library_mode(&self) -> Option<LibraryMode> {
        Some(LibraryMode::OnStream)
    }

    fn replays_varying_steps(&self) -> bool {
        true
    }

    fn replay_stats(&self, recording: &CudaRecording) -> ReplayStats {
        recording.stats()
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
        // SAFETY: the caller promises that the handle is a live stream.
        CudaQueue::start(device, Some(unsafe { device.foreign_stream(handle) }?), progress)
    }

    unsafe fn check_native_stream(&self, device: usize, handle: u64) -> Result<()> {
        // SAFETY: the caller promises that the handle is a live stream.
        unsafe { self.device(device)?.foreign_stream(handle) }.map(drop)
    }

    fn native_handle(&self, device: usize, name: &str) -> Result<Option<u64>> {
        Ok(match name {
            "CUdevice" => Some(self.machine.gpus[device].adapter.raw as u64),
            "CUcontext" => Some(self.device(device)?.context.number()),
            _ => None,
        })
    }

    fn reaches_peer(&self, device: usize, memory: MemoryId) -> bool {
        if memory.kind != MemoryKind::Device {
            return memory.kind == MemoryKind::PinnedHost;
        }
        let enable = || self.device(device)?.enable_access(self.device(memory.device)?);
        let answer = &self.machine.gpus[device].reaches_peer[memory.device];
        *answer.get_or_init(|| enable().unwrap_or(false))
    }

    fn importer(&self) -> Option<&dyn Importer<CudaSlab>> {
        Some(self)
    }

    fn exporter(&self) -> Option<&dyn Exporter<CudaSlab>> {
        Some(self)
    }

    fn pager(&self) -> Option<&dyn Pager<CudaSlab>> {
        Some(&*self.machine)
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
        let found = self.machine.devices_in_use()?[0].locate(address as u64)?;
        Ok(found.filter(|memory| memory.device < self.machine.gpus.len()))
    }
}

impl Exporter<CudaSlab> for CudaDriver {
    fn address(&self, slab: CudaSlab) -> Result<usize> {
        Ok(slab.address as usize)
    }

    fn synchronize(&self, device: usize) -> Result<()> {
        let device = self.device(device)?;
        match self.machine.api.record_context {
            // An error here loses the device, so a want of events must not cause one.
            Some(record) => device.synchronize_by_event(record).or_else(|_| device.synchronize()),
            None => device.synchronize(),
        }
    }
}
