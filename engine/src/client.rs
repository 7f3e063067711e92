//! The client level's client.

use std::sync::Arc;
use std::time::Instant;
use std::{fmt, slice};

use ebbtide_gc::{CollectorKind, Settings, SlabMap};
use ebbtide_runtime_core::client::{self, Client};
use ebbtide_runtime_core::compiler::Compiler;
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::executable::{Executable, Graphs, Schedule};
use ebbtide_runtime_core::kernel::Source;
use ebbtide_runtime_core::observer::MemoryObserver;
use ebbtide_runtime_core::{
    Future, MemoryId, MemoryStats, Offloaded, PlatformInfo, Result, wait_any,
};

use crate::Options;
use crate::runtime::{Handle, Runtime};
use crate::sequencer::{Duty, Sequencer};
use crate::stream::{Kernel, Stream};

/// A [`Client`] over the driver `D`.
pub struct Engine<D: Driver>(Handle<D>);

impl<D: Driver> Engine<D> {
    /// Starts an engine. Queues and slabs are made when they are first needed.
    pub fn new(driver: D, options: Options) -> Result<Self> {
        Runtime::start(driver, &options).map(Self)
    }

    fn stream(&self, sequencer: Arc<Sequencer<D>>, leased: bool) -> Arc<dyn client::Stream> {
        Arc::new(Stream { sequencer, leased, runtime: self.0.clone() })
    }
}

// SAFETY: every use of a buffer goes through its hazards, and its memory goes to a collector with
// all those uses. The driver initialises new slabs.
unsafe impl<D: Driver> Client for Engine<D> {
    fn info(&self) -> &PlatformInfo {
        &self.0.info
    }

    fn default_stream(&self, device: usize) -> Result<Arc<dyn client::Stream>> {
        Ok(self.stream(self.0.device(device)?.default.clone(), false))
    }

    fn new_stream(&self, device: usize) -> Result<Arc<dyn client::Stream>> {
        self.0.device(device)?;
        Ok(self.stream(self.0.roster.acquire(device, Duty::General)?, true))
    }

    unsafe fn adopt_stream(&self, device: usize, handle: u64) -> Result<Arc<dyn client::Stream>> {
        self.0.check_usable(device)?;
        // SAFETY: the caller's promise.
        unsafe { self.0.driver.check_native_stream(device, handle) }?;
        Ok(self.stream(self.0.roster.acquire(device, Duty::Adopted(handle))?, true))
    }

    unsafe fn load_kernel(&self, source: Source) -> Result<Arc<dyn client::Kernel>> {
        self.0.roster.check_open()?;
        let driver = self.0.driver.clone();
        // SAFETY: the caller's promise.
        let load = move || unsafe { driver.load(source) };
        let (loaded, signature) = self.0.workers.run_abandonable(load)?;
        let loaded = Arc::new(Offloaded::new(loaded, &self.0.workers));
        Ok(Arc::new(Kernel::<D> { loaded, signature }))
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        self.0.driver.compiler()
    }

    fn check_target(&self, device: usize, target: &str) -> Result<()> {
        self.0.check_usable(device)?;
        self.0.driver.check_target(device, target)
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        Some(self)
    }

    fn native_handle(&self, device: usize, name: &str) -> Result<Option<u64>> {
        self.0.check_usable(device)?;
        self.0.driver.native_handle(device, name)
    }

    fn locate(&self, address: usize) -> Result<Option<MemoryId>> {
        self.0.roster.check_open()?;
        self.0.driver.importer().map_or(Ok(None), |importer| importer.locate(address))
    }

    fn set_memory_observer(&self, observer: Arc<dyn MemoryObserver>) {
        self.0.workers.set_memory_observer(observer);
    }

    fn memory_stats(&self, memory: MemoryId) -> Result<MemoryStats> {
        let space = self.0.space(memory)?;
        Ok(space.traffic.add_to(space.pool.stats()))
    }

    fn synchronize(&self, deadline: Option<Instant>) -> Result<()> {
        let streams = self.0.roster.all();
        let latest: Vec<_> = streams.iter().map(|stream| stream.timeline.latest()).collect();
        latest.iter().try_for_each(|point| wait_any(slice::from_ref(point), deadline))?;
        let mut both = streams.iter().zip(&latest);
        both.find_map(|(stream, at)| stream.take_unobserved(at.tick(), true)).map_or(Ok(()), Err)
    }

    fn close(&self) -> Future {
        self.0.close()
    }
}

impl<D: Driver> Graphs for Engine<D> {
    unsafe fn load_schedule(
        &self,
        schedule: Schedule,
        devices: &[usize],
    ) -> Result<Arc<dyn Executable>> {
        Ok(Arc::new(crate::executable::Loaded::new(&self.0, schedule, devices)?))
    }
}

/// Control over how an [`Engine`] gets memory back, without the driver's type.
pub trait Reclamation: Send + Sync {
    /// The settings in force.
    fn settings(&self) -> Settings;

    /// Changes the settings, and flushes the garbage gathered so far.
    fn configure(&self, settings: Settings) -> Result<()>;

    /// The collector that a memory space has at present.
    fn collector(&self, memory: MemoryId) -> Result<CollectorKind>;

    /// The stream that `device`'s side-stream collector uses.
    fn side_stream(&self, device: usize) -> Result<Arc<dyn client::Stream>>;

    /// Flushes all garbage, and waits until it and all lent host memory have been released.
    fn collect(&self, deadline: Option<Instant>) -> Result<()>;

    /// Returns idle slabs and pages to the driver, and says how many bytes that was.
    fn trim(&self) -> Result<u64>;

    /// The slabs of a memory space, and their blocks.
    fn slabs(&self, memory: MemoryId) -> Result<Vec<SlabMap>>;

    /// Moves buffers closer together, trims, and says how many bytes have moved.
    fn defragment(&self) -> Result<u64>;

    /// Sets what an allocation calls, on its own thread and under no lock, just before it would
    /// fail for lack of memory.
    fn set_out_of_memory_hook(&self, hook: Arc<dyn Fn() + Send + Sync>);
}

impl<D: Driver> Reclamation for Engine<D> {
    fn settings(&self) -> Settings {
        **self.0.settings.load()
    }

    fn configure(&self, settings: Settings) -> Result<()> {
        settings.validate()?;
        self.0.settings.update(|_| settings);
        // Flushing takes locks and wakes waiters, so no lock can order two callers. Each repeats
        // until what it applied is still current.
        loop {
            let applied = self.settings();
            for device in &self.0.devices {
                for space in &device.spaces {
                    let policy = device.policy(space.info.kind, &applied)?;
                    space.collector.reconfigure(policy, applied.threshold);
                }
            }
            if self.settings() == applied {
                return Ok(());
            }
        }
    }

    fn collector(&self, memory: MemoryId) -> Result<CollectorKind> {
        Ok(self.0.space(memory)?.collector.kind())
    }

    fn side_stream(&self, device: usize) -> Result<Arc<dyn client::Stream>> {
        Ok(self.stream(self.0.device(device)?.side.clone(), false))
    }

    fn collect(&self, deadline: Option<Instant>) -> Result<()> {
        // An owner's destructor may drop arrays, so the owners go first.
        self.0.spaces().for_each(|space| space.collector.flush());
        self.0.owners.wait(deadline)?;
        for space in self.0.spaces() {
            space.collector.wait(deadline)?;
            space.pool.pending().iter().try_for_each(|point| point.wait(deadline))?;
        }
        Ok(())
    }

    fn trim(&self) -> Result<u64> {
        self.0.spaces().for_each(|space| space.tenants.tidy());
        self.0.trim()
    }

    fn slabs(&self, memory: MemoryId) -> Result<Vec<SlabMap>> {
        Ok(self.0.space(memory)?.pool.slabs())
    }

    fn defragment(&self) -> Result<u64> {
        self.0.defragment()
    }

    fn set_out_of_memory_hook(&self, hook: Arc<dyn Fn() + Send + Sync>) {
        self.0.out_of_memory_hook.update(|_| Some(Offloaded::new(hook.clone(), &self.0.workers)));
    }
}

impl<D: Driver> fmt::Debug for Engine<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.0.info.name).finish()
    }
}
