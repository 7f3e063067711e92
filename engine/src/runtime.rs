//! The data that all of a client's streams and buffers share: its devices, their memory spaces, and
//! the handle that keeps them open.
//!
//! The larger operations on a runtime are in the layers above: `startup`, `shutdown`, `reclaim` and
//! `moves`.

use std::ops::Deref;
use std::sync::Arc;

use ebbtide_gc::{Collector, Pool, Settings};
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::sync::{AtomicBool, AtomicU64, Mutex, Ordering, Padded, Swap};
use ebbtide_runtime_core::{
    Future, MemoryId, MemoryInfo, MemoryKind, Offloaded, PlatformInfo, Point, Reach, Result,
    Workers, error,
};

use crate::buffer::Buffer;
use crate::device_sync::DeviceSync;
use crate::sequencer::{Sequencer, StreamTable};
use crate::support::{MovableBuffers, MoveLock, MoveStats, Slabs, StallDetector};

/// The user's out-of-memory hook.
pub(crate) type Hook = Offloaded<Arc<dyn Fn() + Send + Sync>>;

/// The state of one client.
pub(crate) struct Runtime<D: Driver> {
    pub(crate) info: PlatformInfo,
    pub(crate) devices: Vec<Device<D>>,
    pub(crate) stream_table: Arc<StreamTable<D>>,
    /// Drops the owners of lent host memory once the work on it has completed. Their destructors
    /// are user code, so it runs them only on workers. It never batches.
    pub(crate) owners: Collector,
    /// The collectors' current settings.
    pub(crate) settings: Swap<Settings>,
    pub(crate) out_of_memory_hook: Swap<Option<Hook>>,
    pub(crate) move_lock: MoveLock,
    pub(crate) stalls: StallDetector,
    /// Counts commands and allocations, but only if buffers may spill. It is the time by which
    /// their uses are recorded.
    pub(crate) usage_clock: Padded<AtomicU64>,
    /// The background reads and host jobs that a shutdown must let finish.
    pub(crate) host_work: Mutex<Vec<Point>>,
    /// The future of the shutdown that `close` started, if it has been called.
    pub(crate) closing: Mutex<Option<Future>>,
    /// Whether a worker is on its way to return memory that was dropped after the client closed.
    pub(crate) free_is_due: AtomicBool,
    pub(crate) workers: Workers,
    pub(crate) driver: Arc<D>,
}

/// One device's permanent streams and memory spaces.
pub(crate) struct Device<D: Driver> {
    pub(crate) default: Arc<Sequencer<D>>,
    /// The stream on which the side-stream collector waits for the uses of dropped buffers.
    pub(crate) side: Arc<Sequencer<D>>,
    /// The *transfer stream* for the engine's own copies from pinned host memory: staging and
    /// moves. A transfer stream never waits for another stream.
    pub(crate) upload: Arc<Sequencer<D>>,
    /// The transfer stream for the engine's other copies. A GPU can copy both ways at once.
    pub(crate) download: Arc<Sequencer<D>>,
    /// The first is the device's default space.
    pub(crate) spaces: Vec<Space<D>>,
    pub(crate) device_sync: Arc<DeviceSync>,
}

/// One memory space of one device.
pub(crate) struct Space<D: Driver> {
    pub(crate) id: MemoryId,
    pub(crate) info: MemoryInfo,
    /// Where its buffers' blocks come from.
    pub(crate) pool: Arc<Pool<Slabs<D>>>,
    /// Returns the blocks of dropped buffers to the pool.
    pub(crate) collector: Collector,
    pub(crate) movable: MovableBuffers<Buffer<D>>,
    pub(crate) move_stats: MoveStats,
    /// Whether its buffers can be copied to the device's pinned host memory and back. Defragmenting
    /// may do that for a moment even if spilling is off.
    pub(crate) has_spill_space: bool,
    /// Whether its buffers are spilled there when it runs out of memory.
    pub(crate) spills: bool,
}

impl<D: Driver> Space<D> {
    /// Whether the device can copy within this space, which moving a buffer requires.
    #[inline]
    pub(crate) fn is_movable(&self) -> bool {
        self.info.reach == Reach::Full
    }
}

/// A reference that keeps the runtime open. The engine, and each stream, buffer and executable, has
/// one. Dropping the last one starts the shutdown.
pub(crate) struct Handle<D: Driver>(Arc<OpenRuntime<D>>);

/// What the handles share. Its `Drop`, in `shutdown.rs`, takes the runtime out and passes it to a
/// worker, which keeps it alive until the shutdown has ended.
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

    /// The stream for the engine's own copies out of the space `from`.
    pub(crate) fn transfer_stream(&self, from: MemoryId) -> &Arc<Sequencer<D>> {
        let device = &self.devices[from.device];
        if from.kind == MemoryKind::PinnedHost { &device.upload } else { &device.download }
    }

    /// The space of an existing buffer, which is known to be valid.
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

    /// Advances the usage clock, and returns the new time.
    pub(crate) fn advance_usage_clock(&self) -> u64 {
        self.usage_clock.fetch_add(1, Ordering::SeqCst) + 1
    }

    /// A point that completes when `device` has finished all the work that anyone, including code
    /// outside the runtime, has queued on it so far.
    pub(crate) fn after_foreign_work(&self, device: usize) -> Point {
        let device = &self.devices[device];
        device.device_sync.request(&self.stream_table, &device.default)
    }

    /// Makes a shutdown wait for `work`, which runs on the host.
    pub(crate) fn track_host_work(&self, work: Point) {
        let mut unfinished = self.host_work.lock();
        // Forget finished work only when the list is full, and then leave as much room as is in
        // use, so that each call takes constant time on average.
        if unfinished.len() == unfinished.capacity() {
            unfinished.retain(|work| !work.is_complete());
            let kept = unfinished.len();
            unfinished.reserve(kept);
        }
        unfinished.push(work);
    }
}
