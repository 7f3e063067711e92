//! [`Engine`], and the client level's `Client` and `Graphs` traits.

use std::sync::Arc;
use std::time::Instant;
use std::{fmt, slice};

use ebbtide_runtime_core::client::{self, Client};
use ebbtide_runtime_core::compiler::Compiler;
use ebbtide_runtime_core::contract::timing::TimedWork;
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::executable::{Executable, Graphs, Schedule};
use ebbtide_runtime_core::kernel::Source;
use ebbtide_runtime_core::observer::MemoryObserver;
use ebbtide_runtime_core::{
    Future, MemoryId, MemoryStats, Offloaded, PlatformInfo, Result, wait_any,
};

use super::executable::LoadedGraph;
use super::kernel::Kernel;
use super::library::Library;
use super::stream::Stream;
use crate::options::Options;
use crate::runtime::{Handle, Runtime};
use crate::sequencer::{QueueKind, Sequencer};

/// A [`Client`] over the driver `D`.
pub struct Engine<D: Driver>(pub(crate) Handle<D>);

impl<D: Driver> Engine<D> {
    /// Starts an engine. Queues and slabs are made when they are first needed.
    pub fn new(driver: D, options: Options) -> Result<Self> {
        Runtime::start(driver, &options).map(Self)
    }

    /// Makes the user's handle to a stream.
    pub(crate) fn stream(
        &self,
        sequencer: Arc<Sequencer<D>>,
        release_on_drop: bool,
    ) -> Arc<dyn client::Stream> {
        Arc::new(Stream { sequencer, release_on_drop, runtime: self.0.clone() })
    }
}

// SAFETY: every use of a buffer is recorded in its hazards, and its memory is freed together with
// those uses, so it is never reused early. The driver initialises new slabs, so no buffer has
// uninitialised bytes.
unsafe impl<D: Driver> Client for Engine<D> {
    fn info(&self) -> &PlatformInfo {
        &self.0.info
    }

    fn default_stream(&self, device: usize) -> Result<Arc<dyn client::Stream>> {
        Ok(self.stream(self.0.device(device)?.default.clone(), false))
    }

    fn new_stream(&self, device: usize) -> Result<Arc<dyn client::Stream>> {
        self.0.device(device)?;
        Ok(self.stream(self.0.stream_table.acquire(device, QueueKind::General)?, true))
    }

    unsafe fn adopt_stream(&self, device: usize, handle: u64) -> Result<Arc<dyn client::Stream>> {
        self.0.check_usable(device)?;
        // SAFETY: the caller guarantees that `handle` is a valid native stream.
        unsafe { self.0.driver.check_native_stream(device, handle) }?;
        Ok(self.stream(self.0.stream_table.acquire(device, QueueKind::Adopted(handle))?, true))
    }

    unsafe fn load_kernel(&self, source: Source) -> Result<Arc<dyn client::Kernel>> {
        self.0.stream_table.check_open()?;
        if Library::is_code(&source.code) {
            return Ok(Arc::new(Library::load(&self.0, source.code)?));
        }
        let driver = self.0.driver.clone();
        // SAFETY: the caller guarantees that the code in `source` is safe to load.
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
        self.0.stream_table.check_open()?;
        self.0.driver.importer().map_or(Ok(None), |importer| importer.locate(address))
    }

    fn set_memory_observer(&self, observer: Arc<dyn MemoryObserver>) {
        self.0.workers.set_memory_observer(observer);
    }

    fn start_timing(&self) {
        let streams = &self.0.stream_table;
        streams.timing().start(streams.issued().into_iter().collect());
    }

    fn finish_timing(&self) -> Vec<TimedWork> {
        self.0.stream_table.timing().finish()
    }

    fn memory_stats(&self, memory: MemoryId) -> Result<MemoryStats> {
        let space = self.0.space(memory)?;
        Ok(space.move_stats.add_to(space.pool.stats()))
    }

    fn synchronize(&self, deadline: Option<Instant>) -> Result<()> {
        let streams = self.0.stream_table.all();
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
        Ok(Arc::new(LoadedGraph::new(&self.0, schedule, devices)?))
    }
}

impl<D: Driver> fmt::Debug for Engine<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.0.info.name).finish()
    }
}
