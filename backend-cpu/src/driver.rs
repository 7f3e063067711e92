//! [`CpuDriver`] and [`CpuQueue`], and their implementations of the driver-level traits.
//!
//! This is the engine's way into the crate. All memory spaces are ordinary host memory, so reading,
//! writing and sharing them is simple, and is done here. The rest is passed on to other modules.

use std::num::NonZero;
use std::sync::Arc;
use std::{fmt, ptr};

use ebbtide_runtime_core::compiler::Compiler;
use ebbtide_runtime_core::contract::Feature;
use ebbtide_runtime_core::contract::library::LibraryMode;
use ebbtide_runtime_core::contract::timing::Timestamps;
use ebbtide_runtime_core::driver::{
    Arg, Command, Driver, Exporter, Importer, Progress, Queue, Region,
};
use ebbtide_runtime_core::kernel::{Code, Grid, Signature, Source};
use ebbtide_runtime_core::{
    DeviceInfo, HostSlab, MemoryId, MemoryInfo, MemoryKind, PlatformInfo, Result, Tick, ensure,
    error,
};

use crate::c;
use crate::kernel::HostKernel;
use crate::parallel::KernelThreads;
use crate::queue::QueueThread;

const MAX_DEVICES: usize = 4096;
const MAX_THREADS: usize = 4096;

/// The options of a [`CpuDriver`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CpuOptions {
    /// How many virtual devices to offer, up to 4,096. The default is one.
    pub device_count: Option<usize>,
    /// How many threads one launch may use, up to 4,096. The default is one per core.
    pub threads: Option<usize>,
}

/// The driver for the host's processors. It presents them as any number of virtual devices, which
/// share the same memory and the same threads.
pub struct CpuDriver {
    devices: usize,
    threads: usize,
    kernel_threads: Arc<KernelThreads>,
}

impl CpuDriver {
    /// Makes a driver. It starts no thread until one is needed.
    pub fn new(options: CpuOptions) -> Result<Self> {
        let devices = options.device_count.unwrap_or(1);
        let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
        let threads = options.threads.unwrap_or_else(|| cores().min(MAX_THREADS));
        for (name, value, most) in
            [("device_count", devices, MAX_DEVICES), ("threads", threads, MAX_THREADS)]
        {
            let valid = (1..=most).contains(&value);
            ensure!(valid, InvalidSetting, "{name} is {value}; it must be from 1 to {most}");
        }
        Ok(Self { devices, threads, kernel_threads: Arc::new(KernelThreads::new(threads)) })
    }
}

// SAFETY: each queue is one thread, which runs its commands in order, each after its waits, and
// reports a command only when it has ended. New slabs and pages are filled with zeros.
unsafe impl Driver for CpuDriver {
    type Slab = HostSlab;
    type Kernel = HostKernel;
    type Queue = CpuQueue;
    type Recording = ();

    fn info(&self) -> PlatformInfo {
        let capacity = HostSlab::capacity();
        let describe = |&kind| {
            let mut memory = MemoryInfo::new(kind, capacity);
            memory.alignment = HostSlab::ALIGNMENT as u64;
            memory.max_allocation = isize::MAX as u64;
            memory
        };
        let mut device = DeviceInfo::new("cpu", MemoryKind::ALL.iter().map(describe).collect());
        device.limits.bind_by_address();
        // Arithmetic on 16-bit floats is left out, since it depends on the C compiler.
        device.limits.features = vec![Feature::F64, Feature::I64];
        device
            .limits
            .features
            .extend(cfg!(target_has_atomic = "64").then_some(Feature::I64Atomics));
        PlatformInfo::new("cpu", std::env::consts::ARCH, vec![device; self.devices])
            .with("threads", self.threads as i64)
    }

    fn allocate(&self, _memory: MemoryId, bytes: u64) -> Result<HostSlab> {
        HostSlab::allocate(bytes)
    }

    unsafe fn free(&self, slab: HostSlab) {
        // SAFETY: the caller promises that the slab came from `allocate` or `import`, and that no
        // work uses it or ever will.
        unsafe { slab.free() }
    }

    unsafe fn read(&self, src: Region<HostSlab>, dst: *mut u8) -> Result<()> {
        // SAFETY: the caller promises that no unfinished work writes the region, and that `dst` has
        // room for it.
        unsafe { ptr::copy_nonoverlapping(src.start(), dst, src.len as usize) };
        Ok(())
    }

    unsafe fn write(&self, src: *const u8, dst: Region<HostSlab>) -> Result<()> {
        // SAFETY: the caller promises that nothing else uses the region, and that `src` has as many
        // bytes.
        unsafe { ptr::copy_nonoverlapping(src, dst.start(), dst.len as usize) };
        Ok(())
    }

    unsafe fn load(&self, source: Source) -> Result<(HostKernel, Signature)> {
        let unsupported = c::unsupported_code(&source.code);
        let kernel: HostKernel = match source.code {
            Code::Native(_, kernel) => *kernel.downcast().map_err(|_| unsupported)?,
            // SAFETY: the caller vouches for the code that loading the binary may run.
            Code::Binary(binary) => unsafe { c::load(&binary) }?,
            // SAFETY: the caller vouches for the source and its flags, and so for the code that
            // compiling and loading it may run.
            _ => unsafe { c::load(&c::CCompiler::native().compile(&source)?.0) }?,
        };
        let kernel = source.around.into_iter().fold(kernel, HostKernel::wrapped);
        let signature = kernel.signature.clone();
        Ok((kernel, signature))
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(Arc::new(c::CCompiler::native()))
    }

    fn check_target(&self, _device: usize, target: &str) -> Result<()> {
        c::check_target(target)
    }

    #[inline]
    fn check_launch<S>(&self, _: usize, _: &HostKernel, grid: Grid, _: &[Arg<S>]) -> Result<()> {
        let Grid::Items(items) = grid else {
            return Err(error!(Unsupported, "the cpu backend has no workgroups; give a size"));
        };
        let most = isize::MAX as u64;
        ensure!(items <= most, LimitExceeded, "a launch has {items} items; the limit is {most}");
        Ok(())
    }

    fn kernel_name<'a>(&self, kernel: &'a HostKernel) -> &'a str {
        &kernel.signature.name
    }

    fn has_clock(&self, _device: usize) -> bool {
        true
    }

    fn library_mode(&self) -> Option<LibraryMode> {
        Some(LibraryMode::OnHost)
    }

    fn queue(&self, _device: usize, progress: Arc<dyn Progress>) -> Result<CpuQueue> {
        QueueThread::start(self.kernel_threads.clone(), progress).map(CpuQueue)
    }

    fn reaches_peer(&self, _device: usize, _memory: MemoryId) -> bool {
        true
    }

    fn importer(&self) -> Option<&dyn Importer<HostSlab>> {
        Some(self)
    }

    fn exporter(&self) -> Option<&dyn Exporter<HostSlab>> {
        Some(self)
    }

    #[cfg(target_os = "linux")]
    fn pager(&self) -> Option<&dyn ebbtide_runtime_core::driver::Pager<HostSlab>> {
        Some(&crate::pages::MmapPager)
    }
}

impl Importer<HostSlab> for CpuDriver {
    unsafe fn import(&self, _memory: MemoryId, address: *mut u8, _bytes: u64) -> Result<HostSlab> {
        Ok(HostSlab::borrow(address))
    }
}

impl Exporter<HostSlab> for CpuDriver {
    fn address(&self, slab: HostSlab) -> Result<usize> {
        Ok(slab.address().expose_provenance())
    }

    /// There is nothing to wait for. Host code has no queue on which its work could still be
    /// running after it has released an export.
    fn synchronize(&self, _device: usize) -> Result<()> {
        Ok(())
    }
}

impl fmt::Debug for CpuDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CpuDriver({} devices)", self.devices)
    }
}

/// A queue of the [`CpuDriver`].
pub struct CpuQueue(QueueThread<CpuDriver>);

impl Queue<CpuDriver> for CpuQueue {
    #[inline]
    unsafe fn submit(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        command: Command<'_, CpuDriver>,
    ) -> Result<()> {
        let waits = waits.iter().map(|(queue, tick)| queue.0.done().point(*tick));
        // SAFETY: the caller keeps the command's regions valid, and free of conflicting accesses,
        // until the tick is reported.
        unsafe { self.0.push(tick, waits, command, None) }
    }

    unsafe fn submit_timed(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        command: Command<'_, CpuDriver>,
        timestamps: &Arc<Timestamps>,
    ) -> Result<()> {
        let waits = waits.iter().map(|(queue, tick)| queue.0.done().point(*tick));
        // SAFETY: the caller keeps the command's regions valid, and free of conflicting accesses,
        // until the tick is reported.
        unsafe { self.0.push(tick, waits, command, Some(timestamps)) }
    }

    #[inline]
    fn flush(&self, tick: Tick) {
        self.0.hasten(tick);
    }

    fn stop(&self) {
        self.0.stop();
    }
}

impl Drop for CpuQueue {
    fn drop(&mut self) {
        self.0.ask_to_stop();
    }
}

impl fmt::Debug for CpuQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CpuQueue").field(self.0.done()).finish()
    }
}
