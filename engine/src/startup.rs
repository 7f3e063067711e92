//! Building a runtime from a driver: checking what the driver describes, and making each device's
//! permanent streams and memory spaces.

use std::sync::Arc;

use ebbtide_gc::{Collector, Policy, Pool, PoolOptions, Settings, Streams};
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::sync::{AtomicBool, Mutex, Padded, Rank, Swap};
use ebbtide_runtime_core::{
    MemoryId, MemoryInfo, MemoryKind, PlatformInfo, Reach, Result, Workers, ensure,
};

use crate::issue::CollectorStream;
use crate::options::Options;
use crate::runtime::{Device, Handle, Runtime, Space};
use crate::sequencer::StreamTable;
use crate::support::{MovableBuffers, MoveLock, MoveStats, Slabs, StallDetector};

impl<D: Driver> Runtime<D> {
    /// Builds the runtime, and returns the first handle to it. It makes no queue and no slab yet.
    pub(crate) fn start(driver: D, options: &Options) -> Result<Handle<D>> {
        options.validate()?;
        let info = driver.info();
        let driver = Arc::new(driver);
        let workers = Workers::new();
        check_description(&info, driver.exporter().is_some())?;
        // Start the first worker threads now, in case the system refuses threads later. A loom
        // model has few threads to spare, so it checks starting them on demand instead.
        if !cfg!(ebbtide_loom) {
            workers.reserve()?;
        }
        let stream_table = StreamTable::new(&driver, &workers, options);
        let mut devices = Vec::new();
        for (id, description) in info.devices.iter().enumerate() {
            let [default, side, upload, download] = stream_table.permanent_streams(id);
            let mut device = Device {
                default,
                side,
                upload,
                download,
                spaces: Vec::new(),
                device_sync: Arc::default(),
            };
            for (index, mut memory) in description.memories.iter().copied().enumerate() {
                if let Some(limit) = options.memory_limit.filter(|_| index == 0) {
                    memory.capacity = memory.capacity.min(limit);
                }
                let kind = memory.kind;
                let slabs = Slabs::new(&driver, MemoryId { device: id, kind }, options);
                let name = format!("{kind} memory of {}:{id}", info.name);
                let policy = device.policy(kind, &options.gc)?;
                device.spaces.push(Space::new(slabs, name, memory, policy, options, &workers)?);
            }
            let pinned = description.memory(MemoryKind::PinnedHost);
            let default = &mut device.spaces[0];
            default.has_spill_space = default.is_movable()
                && default.info.kind != MemoryKind::PinnedHost
                && pinned.is_some_and(|it| it.host_visible && it.reach != Reach::None);
            default.spills = options.spill;
            ensure!(
                default.has_spill_space || !options.spill,
                Unsupported,
                "{}:{id} cannot spill, since it has no pinned host memory to copy to",
                info.name
            );
            devices.push(device);
        }
        let owners = Collector::builder(Policy::Immediate).inline_destructors(false);
        let runtime = Self {
            info,
            devices,
            stream_table,
            owners: owners.workers(&workers).build(),
            settings: Swap::new(options.gc),
            out_of_memory_hook: Swap::new(None),
            move_lock: MoveLock::default(),
            stalls: StallDetector::default(),
            usage_clock: Padded::default(),
            host_work: Mutex::new(Rank::Leaf, Vec::new()),
            closing: Mutex::new(Rank::Registry, None),
            free_is_due: AtomicBool::new(false),
            workers,
            driver,
        };
        Ok(Handle::new(runtime))
    }
}

/// Checks that the engine can move data into and out of every memory space that the driver
/// describes. `exports` says whether the driver can give the address of a slab.
fn check_description(info: &PlatformInfo, exports: bool) -> Result<()> {
    let name = &info.name;
    ensure!(!info.devices.is_empty(), Unavailable, "the {name} driver has no device");
    for (id, device) in info.devices.iter().enumerate() {
        let can_stage = device
            .memory(MemoryKind::PinnedHost)
            .is_some_and(|it| it.host_visible && it.reach != Reach::None);
        let usable = |memory: &ebbtide_runtime_core::MemoryInfo| {
            memory.alignment >= 16
                && (memory.host_visible || can_stage)
                && (memory.reach == Reach::Full || (memory.host_visible && exports))
        };
        ensure!(
            !device.memories.is_empty() && device.memories.iter().all(usable),
            Driver,
            "{name}:{id} needs a memory space, an alignment of at least 16 in each, pinned \
             host memory if any space is not host-visible, and a host address for any that is \
             not of full reach"
        );
    }
    Ok(())
}

impl<D: Driver> Device<D> {
    /// The collection policy that `settings` choose for this device's `memory`.
    pub(crate) fn policy(&self, memory: MemoryKind, settings: &Settings) -> Result<Policy> {
        let compute = Some(self.default.timeline.clone());
        let streams = Streams::new(compute, Some(Arc::new(CollectorStream(self.side.clone()))));
        Policy::select(memory, settings, &streams)
    }
}

impl<D: Driver> Space<D> {
    /// A space with an empty pool, which does not spill. Its `name` appears in out-of-memory
    /// errors.
    fn new(
        slabs: Slabs<D>,
        name: String,
        info: MemoryInfo,
        policy: Policy,
        options: &Options,
        workers: &Workers,
    ) -> Result<Self> {
        let mut pool = PoolOptions::default();
        pool.name = name;
        pool.limit = info.capacity;
        pool.alignment = info.alignment;
        pool.max_allocation = info.max_allocation;
        let collector = Collector::builder(policy)
            .threshold(options.gc.threshold)
            .idle_after(options.gc_idle_after)
            .workers(workers)
            .build();
        Ok(Self {
            id: slabs.memory,
            info,
            pool: Pool::new(slabs, pool)?,
            collector,
            movable: MovableBuffers::new(),
            move_stats: MoveStats::default(),
            has_spill_space: false,
            spills: false,
        })
    }
}
