//! What a client's streams and buffers share.

use std::ops::Deref;
use std::sync::Arc;

use ebbtide_gc::{Collector, Pool, Settings};
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::sync::{AtomicBool, AtomicU64, Mutex, Ordering, Padded, Swap};
use ebbtide_runtime_core::{
    Future, MemoryId, MemoryInfo, Offloaded, PlatformInfo, Point, Reach, Result, Workers, error,
};

use crate::buffer::Buffer;
use crate::device_sync::DeviceSync;
use crate::sequencer::{Sequencer, StreamTable};
use crate::support::{MovableBuffers, MoveLock, MoveStats, Slabs, StallDetector};

pub(crate) type Hook = Offloaded<Arc<dyn Fn() + Send + Sync>>;

pub(crate) struct Runtime<D: Driver> {
    pub(crate) info: PlatformInfo,
    pub(crate) devices: Vec<Device<D>>,
    pub(crate) stream_table: Arc<StreamTable<D>>,
    /// Releases the owners of lent host memory. It never batches, and never runs one inline.
    pub(crate) owners: Collector,
    pub(crate) settings: Swap<Settings>,
    pub(crate) out_of_memory_hook: Swap<Option<Hook>>,
    pub(crate) move_lock: MoveLock,
    pub(crate) stalls: StallDetector,
    /// Counts commands and allocations, if buffers may spill.
    pub(crate) usage_clock: Padded<AtomicU64>,
    /// Reads and jobs on the host that a shutdown must let finish.
    pub(crate) host_work: Mutex<Vec<Point>>,
    /// The shutdown that `close` started.
    pub(crate) closing: Mutex<Option<Future>>,
    /// A worker is on its way to return the memory that has been dropped since then.
    pub(crate) free_is_due: AtomicBool,
    pub(crate) workers: Workers,
    pub(crate) driver: Arc<D>,
}

pub(crate) struct Device<D: Driver> {
    pub(crate) default: Arc<Sequencer<D>>,
    pub(crate) side: Arc<Sequencer<D>>,
    pub(crate) transfer: Arc<Sequencer<D>>,
    pub(crate) spaces: Vec<Space<D>>,
    pub(crate) device_sync: Arc<DeviceSync>,
}

pub(crate) struct Space<D: Driver> {
    pub(crate) id: MemoryId,
    pub(crate) info: MemoryInfo,
    pub(crate) pool: Arc<Pool<Slabs<D>>>,
    pub(crate) collector: Collector,
    pub(crate) movable: MovableBuffers<Buffer<D>>,
    pub(crate) move_stats: MoveStats,
    /// Its buffers could be copied to the device's pinned space, and back.
    pub(crate) has_spill_space: bool,
    /// They are, under pressure.
    pub(crate) spills: bool,
}

impl<D: Driver> Space<D> {
    /// Whether its device can copy within it.
    #[inline]
    pub(crate) fn is_movable(&self) -> bool {
        self.info.reach == Reach::Full
    }
}

/// A reference that keeps the runtime open. The last one to go starts the shutdown.
pub(crate) struct Handle<D: Driver>(Arc<OpenRuntime<D>>);

pub(crate) struct OpenRuntime<D: Driver>(pub(crate) Option<Arc<Runtime<D>>>);

impl<D: Driver> Handle<D> {
    pub(crate) fn new(runtime: Runtime<D>) -> Self {
        Self(Arc::new(OpenRuntime(Some(Arc::new(runtime)))))
    }
}

impl<D: Driver> Clone for Handle<D> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<D: Driver> Deref for Handle<D> {
    type Target = Arc<Runtime<D>>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        self.0.0.as_ref().expect("taken only when the last handle is dropped")
    }
}

impl<D: Driver> Runtime<D> {
    pub(crate) fn device(&self, id: usize) -> Result<&Device<D>> {
        let count = self.devices.len();
        self.devices
            .get(id)
            .ok_or_else(|| error!(InvalidArgument, "there is no device {id}; there are {count}"))
    }

    #[inline]
    pub(crate) fn space(&self, MemoryId { device, kind }: MemoryId) -> Result<&Space<D>> {
        let space = self.device(device)?.spaces.iter().find(|space| space.info.kind == kind);
        space.ok_or_else(|| error!(Unsupported, "{}:{device} has no {kind} memory", self.info.name))
    }

    /// The space of a buffer that exists.
    #[inline]
    pub(crate) fn known_space(&self, memory: MemoryId) -> &Space<D> {
        self.space(memory).expect("checked when the buffer was made")
    }

    pub(crate) fn spaces(&self) -> impl Iterator<Item = &Space<D>> {
        self.devices.iter().flat_map(|device| &device.spaces)
    }

    /// Fails if the client is closed or the device is lost.
    #[inline]
    pub(crate) fn check_usable(&self, device: usize) -> Result<()> {
        self.device(device)?.default.check_usable()
    }

    /// Advances the clock of [`Usage`], and returns its time.
    pub(crate) fn advance_usage_clock(&self) -> u64 {
        self.usage_clock.fetch_add(1, Ordering::SeqCst) + 1
    }

    pub(crate) fn after_foreign_work(&self, device: usize) -> Point {
        let device = &self.devices[device];
        device.device_sync.request(&self.stream_table, &device.default)
    }

    pub(crate) fn track_host_work(&self, work: Point) {
        let mut unfinished = self.host_work.lock();
        if unfinished.len() == unfinished.capacity() {
            unfinished.retain(|work| !work.is_complete());
            let kept = unfinished.len();
            unfinished.reserve(kept);
        }
        unfinished.push(work);
    }
}
