//! The simulator's implementation of the driver traits. Each call is recorded and checked by the
//! [`World`](super::world::World), and the CPU driver does any real work.

use std::collections::BTreeSet;
use std::sync::Arc;

use ebbtide_backend_cpu::{HostKernel, HostSlab};
use ebbtide_runtime_core::compiler::Compiler;
use ebbtide_runtime_core::contract::library::LibraryMode;
use ebbtide_runtime_core::contract::timing::Timestamps;
use ebbtide_runtime_core::driver::{
    Arg, Command, Driver, Exporter, Importer, Pager, Progress, Queue, Region,
};
use ebbtide_runtime_core::kernel::{Access, Grid, Signature, Source};
use ebbtide_runtime_core::sync::{self, Mutex, Rank};
use ebbtide_runtime_core::{
    DeviceInfo, MemoryId, MemoryInfo, MemoryKind, PlatformInfo, Result, Tick, ensure, error,
};

use super::world::{Pages, SimSlab, SlabInfo, on_host};
use super::{Fault, Sim};

/// The driver of a [`Sim`].
pub struct SimDriver {
    sim: Sim,
    /// Whether the thread that runs commands has been started. That thread starts with this
    /// driver's first queue, and ends once that queue has stopped. A manual clock has no such
    /// thread.
    clock_started: Mutex<bool>,
}

impl SimDriver {
    pub(super) fn new(sim: Sim) -> Self {
        Self { sim, clock_started: Mutex::new(Rank::Leaf, false) }
    }

    fn host_pager(&self) -> &dyn Pager<HostSlab> {
        self.sim.0.host.pager().expect("the simulator has a pager only if the host has")
    }

    /// Whether the host can read and write memory of this kind directly.
    fn is_visible(&self, kind: MemoryKind) -> bool {
        !self.sim.0.options.discrete || kind != MemoryKind::Device
    }

    /// Records any violation in a direct read or write by the host. Fails only if the memory does
    /// not exist, in which case the access must not be made.
    fn check_host_access(&self, region: Region<SimSlab>, access: Access) -> Result<()> {
        let visible = |slab: &SlabInfo| slab.imported || self.is_visible(slab.memory.kind);
        let who = &|| "the host".to_owned();
        let exists = self.sim.0.world.lock().check_access(who, (region, access), &[], visible);
        ensure!(exists, Driver, "the host touched memory that does not exist");
        Ok(())
    }
}

/// A queue of the simulator.
pub struct SimQueue {
    sim: Sim,
    /// The queue's index in the simulator's state.
    index: usize,
    /// Whether this is a transfer queue, to which the `Transfer..` faults apply.
    transfers: bool,
}

// SAFETY: each queue runs one command at a time, only after the command's waits are over, and
// reports its tick only afterwards. All memory comes from the CPU driver, which keeps the contract
// for it.
unsafe impl Driver for SimDriver {
    type Slab = SimSlab;
    /// The CPU driver's kernel, with the name by which [`Sim::block_kernel`] finds it.
    type Kernel = (String, HostKernel);
    type Queue = SimQueue;
    type Recording = ();

    fn info(&self) -> PlatformInfo {
        let options = &self.sim.0.options;
        let describe = |&kind| {
            let mut memory = MemoryInfo::new(kind, options.capacity);
            memory.alignment = 64;
            memory.host_visible = self.is_visible(kind);
            memory.reach = options.reach(kind);
            memory
        };
        let mut device =
            DeviceInfo::new("simulator", MemoryKind::ALL.iter().map(describe).collect());
        // The kernels are the CPU backend's.
        device.limits.bind_by_address();
        device.limits.features = self.sim.0.host.info().devices.swap_remove(0).limits.features;
        PlatformInfo::new("sim", "1", vec![device; options.device_count])
    }

    fn allocate(&self, memory: MemoryId, bytes: u64) -> Result<SimSlab> {
        let mut world = self.sim.0.world.lock();
        world.check_room(bytes)?;
        let host = self.sim.0.host.allocate(memory, bytes)?;
        Ok(world.add_slab(host, SlabInfo { memory, bytes, imported: false, pages: None }))
    }

    unsafe fn free(&self, slab: SimSlab) {
        if self.sim.0.world.lock().remove_slab(slab) {
            // SAFETY: `remove_slab` has checked that the slab was not freed before, and that no
            // unfinished command uses it.
            unsafe { self.sim.0.host.free(slab.host) }
        }
    }

    unsafe fn read(&self, src: Region<SimSlab>, dst: *mut u8) -> Result<()> {
        self.check_host_access(src, Access::Read)?;
        // SAFETY: the caller promises that nothing writes `src` meanwhile and that `dst` has room
        // for it, which is what the CPU driver's `read` requires.
        unsafe { self.sim.0.host.read(on_host(src), dst) }
    }

    unsafe fn write(&self, src: *const u8, dst: Region<SimSlab>) -> Result<()> {
        self.check_host_access(dst, Access::Overwrite)?;
        // SAFETY: the caller promises that nothing else uses `dst` meanwhile and that `src` is as
        // long, which is what the CPU driver's `write` requires.
        unsafe { self.sim.0.host.write(src, on_host(dst)) }
    }

    unsafe fn load(&self, source: Source) -> Result<(Self::Kernel, Signature)> {
        // SAFETY: the caller vouches for the code in `source`, as the CPU driver's `load` requires.
        let (kernel, signature) = unsafe { self.sim.0.host.load(source) }?;
        Ok(((signature.name.clone(), kernel), signature))
    }

    fn check_launch<S: Copy + PartialEq>(
        &self,
        device: usize,
        kernel: &Self::Kernel,
        grid: Grid,
        args: &[Arg<S>],
    ) -> Result<()> {
        self.sim.0.host.check_launch(device, &kernel.1, grid, args)
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        self.sim.0.host.compiler()
    }

    fn check_target(&self, device: usize, target: &str) -> Result<()> {
        self.sim.0.host.check_target(device, target)
    }

    fn kernel_name<'a>(&self, kernel: &'a Self::Kernel) -> &'a str {
        &kernel.0
    }

    fn has_clock(&self, _device: usize) -> bool {
        true
    }

    fn library_mode(&self) -> Option<LibraryMode> {
        Some(LibraryMode::OnHost)
    }

    fn queue(&self, device: usize, progress: Arc<dyn Progress>) -> Result<SimQueue> {
        let sim = self.sim.clone();
        let mut world = self.sim.0.world.lock();
        ensure!(!world.take_fault(Fault::Queue), Driver, "an injected fault at making a queue");
        let index = world.add_queue(device, progress);
        if !sim.0.options.manual && !std::mem::replace(&mut *self.clock_started.lock(), true) {
            let sim = sim.clone();
            sync::spawn("sim-clock", move || run_clock_until_stopped(&sim, index))
                .map_err(|cause| error!(Unavailable, "no thread for the clock: {cause}"))?;
        }
        Ok(SimQueue { sim, index, transfers: false })
    }

    fn transfer_queue(&self, device: usize, progress: Arc<dyn Progress>) -> Result<SimQueue> {
        Ok(SimQueue { transfers: true, ..self.queue(device, progress)? })
    }

    fn reaches_peer(&self, _device: usize, _memory: MemoryId) -> bool {
        !self.sim.0.options.discrete
    }

    fn importer(&self) -> Option<&dyn Importer<SimSlab>> {
        (!self.sim.0.options.discrete).then_some(self)
    }

    fn exporter(&self) -> Option<&dyn Exporter<SimSlab>> {
        Some(self)
    }

    fn pager(&self) -> Option<&dyn Pager<SimSlab>> {
        self.sim.0.host.pager().map(|_| self as _)
    }
}

/// Paging is only simulated. The real memory is committed for the whole slab when it is reserved,
/// and the simulator's state records which pages the engine may use.
impl Pager<SimSlab> for SimDriver {
    fn page_size(&self, _memory: MemoryId) -> Option<u64> {
        self.sim.0.options.page_size
    }

    fn reserve(&self, memory: MemoryId, bytes: u64) -> Result<SimSlab> {
        let size = self.page_size(memory).ok_or_else(|| error!(Unsupported, "it has no pages"))?;
        let host = self.host_pager().reserve(memory, bytes)?;
        // SAFETY: the CPU driver's slab is new, so none of its pages is committed or in use. Its
        // pager rounds the length up to the system's pages.
        unsafe { self.host_pager().commit(Region { slab: host, offset: 0, len: bytes }) }?;
        let pages = Some(Pages { size, committed: BTreeSet::new() });
        let info = SlabInfo { memory, bytes, imported: false, pages };
        Ok(self.sim.0.world.lock().add_slab(host, info))
    }

    unsafe fn commit(&self, pages: Region<SimSlab>) -> Result<()> {
        let mut world = self.sim.0.world.lock();
        world.check_room(pages.len)?;
        world.set_committed(pages, true);
        world.commits += 1;
        Ok(())
    }

    unsafe fn release(&self, pages: Region<SimSlab>) {
        self.sim.0.world.lock().set_committed(pages, false);
    }

    unsafe fn unreserve(&self, slab: SimSlab, bytes: u64) {
        if self.sim.0.world.lock().remove_slab(slab) {
            // SAFETY: `remove_slab` has checked that the slab was not freed before, and that no
            // unfinished command uses it.
            unsafe { self.host_pager().unreserve(slab.host, bytes) }
        }
    }
}

/// The body of the clock's thread. It runs the commands of all queues as they become ready, and
/// returns once none is ready and `queue` has stopped.
fn run_clock_until_stopped(sim: &Sim, queue: usize) {
    loop {
        let mut world = sim.0.world.lock();
        while !world.has_work() {
            if world.has_stopped(queue) {
                return;
            }
            world = sim.0.changed.wait(world, None);
        }
        drop(world);
        sim.step();
    }
}

impl SimQueue {
    /// Gives a command to the simulator. With `timestamps`, the command is timed.
    fn enqueue(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        command: Command<'_, SimDriver>,
        timestamps: Option<&Arc<Timestamps>>,
    ) -> Result<()> {
        let waits: Vec<_> = waits.iter().map(|(queue, tick)| (queue.index, *tick)).collect();
        self.sim.change(|world| {
            let refused = world.take_fault(Fault::Submit)
                || (self.transfers && world.take_fault(Fault::TransferSubmit));
            ensure!(!refused, Driver, "an injected fault at submission");
            if world.take_fault(Fault::LostAtSubmit) {
                world.lose_device_of(self.index);
                return Err(error!(DeviceLost, "an injected loss at submission"));
            }
            world.submit(self.index, tick, &waits, command, &self.sim.0.options);
            if let Some(timestamps) = timestamps {
                world.time_latest(self.index, timestamps);
            }
            if self.transfers && world.take_fault(Fault::TransferExecute) {
                world.fail_latest(self.index);
            }
            Ok(())
        })
    }
}

impl Queue<SimDriver> for SimQueue {
    unsafe fn submit(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        command: Command<'_, SimDriver>,
    ) -> Result<()> {
        self.enqueue(tick, waits, command, None)
    }

    unsafe fn submit_timed(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        command: Command<'_, SimDriver>,
        timestamps: &Arc<Timestamps>,
    ) -> Result<()> {
        self.enqueue(tick, waits, command, Some(timestamps))
    }

    fn flush(&self, tick: Tick) {
        self.sim.0.world.lock().flush(self.index, tick);
    }

    fn stop(&self) {
        let mut world = self.sim.0.world.lock();
        // A stopped queue must make no more reports, so wait for any command that is being run.
        while world.unreported > 0 {
            world = self.sim.0.changed.wait(world, None);
        }
        world.stop(self.index);
        self.sim.0.changed.notify_all();
    }
}

impl Importer<SimSlab> for SimDriver {
    unsafe fn import(&self, memory: MemoryId, address: *mut u8, bytes: u64) -> Result<SimSlab> {
        // SAFETY: the caller promises that the memory at `address` stays valid until the slab is
        // freed, which is what the CPU driver's `import` requires.
        let host = unsafe { self.sim.0.host.import(memory, address, bytes) }?;
        let info = SlabInfo { memory, bytes, imported: true, pages: None };
        Ok(self.sim.0.world.lock().add_slab(host, info))
    }
}

impl Exporter<SimSlab> for SimDriver {
    fn address(&self, slab: SimSlab) -> Result<usize> {
        self.sim.0.host.address(slab.host)
    }

    fn synchronize(&self, _device: usize) -> Result<()> {
        self.sim.0.world.lock().synchronizations += 1;
        Ok(())
    }
}
