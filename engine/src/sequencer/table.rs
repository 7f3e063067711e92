//! The table of a client's streams: making them, reusing the dropped ones, and closing them all.
//!
//! What else concerns all streams together is in `spread.rs` (failures) and `held.rs` (the loss of
//! a device).

use std::sync::Arc;

use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::sync::{self, AtomicU64, Mutex, Ordering, Rank};
use ebbtide_runtime_core::{Error, Point, Result, Workers, ensure};

use super::dependants::Dependants;
use super::run_ahead::RunAheadLimits;
use super::state::{Phase, QueueKind, Sequencer, StreamContext};
use super::timing::TimingLog;
use crate::options::Options;

/// The most streams that one device may have for its users, counting those that have been dropped
/// and await reuse.
const MAX_STREAMS: usize = 4096;
/// How many streams every device has besides: the default, side, upload and download streams.
const PERMANENT: usize = 4;

/// Owns all the streams of one client.
pub(crate) struct StreamTable<D: Driver> {
    context: Arc<StreamContext<D>>,
    pub(super) streams: Mutex<TableState<D>>,
}

/// What the table's lock guards.
pub(super) struct TableState<D: Driver> {
    pub(super) all: Vec<Arc<Sequencer<D>>>,
    /// The streams that the user has dropped, which are in `all` too. Each is used again once its
    /// work has ended, so that neither queues nor timelines pile up.
    released: Vec<Arc<Sequencer<D>>>,
    /// Each device that has been lost, with the cause.
    pub(super) lost: Vec<(usize, Error)>,
    /// The index for spreading failures. Keeping it under this lock means that one failure cannot
    /// be published while another has been spread only half way.
    pub(super) dependants: Dependants<Sequencer<D>>,
}

impl<D: Driver> StreamTable<D> {
    pub(crate) fn new(driver: &Arc<D>, workers: &Workers, options: &Options) -> Arc<Self> {
        let state = TableState {
            all: Vec::new(),
            released: Vec::new(),
            lost: Vec::new(),
            dependants: Dependants::new(),
        };
        let streams = Mutex::new(Rank::Streams, state);
        Arc::new_cyclic(|stream_table| {
            let context = StreamContext {
                driver: driver.clone(),
                workers: workers.clone(),
                stream_table: stream_table.clone(),
                run_ahead_limits: RunAheadLimits {
                    commands: options.run_ahead_commands,
                    bytes: options.run_ahead_bytes,
                },
                spill: options.spill,
                timing: TimingLog::new(),
                phase: AtomicU64::new(Phase::Open as u64),
            };
            Self { context: Arc::new(context), streams }
        })
    }

    fn add(
        &self,
        streams: &mut TableState<D>,
        device: usize,
        queue_kind: QueueKind,
    ) -> Arc<Sequencer<D>> {
        let stream = Sequencer::new(&self.context, device, queue_kind);
        streams.all.push(stream.clone());
        stream
    }

    /// Makes a device's default, side, upload and download streams.
    pub(crate) fn permanent_streams(&self, device: usize) -> [Arc<Sequencer<D>>; PERMANENT] {
        [QueueKind::General, QueueKind::General, QueueKind::Transfers, QueueKind::Transfers]
            .map(|queue_kind| self.add(&mut self.streams.lock(), device, queue_kind))
    }

    /// A stream for a new user: a released one that is idle, or else a new one.
    pub(crate) fn acquire(
        &self,
        device: usize,
        queue_kind: QueueKind,
    ) -> Result<Arc<Sequencer<D>>> {
        let mut streams = self.streams.lock();
        self.context.check_open()?;
        if let Some((_, loss)) = streams.lost.iter().find(|(lost, _)| *lost == device) {
            return Err(loss.clone());
        }
        let idle = |stream: &Arc<Sequencer<D>>| {
            stream.device == device && stream.queue_kind == queue_kind && stream.reset_if_idle()
        };
        if let Some(index) = streams.released.iter().position(idle) {
            return Ok(streams.released.swap_remove(index));
        }
        // An adopted stream can be reused only for the same native handle, so idle ones would pile
        // up. They are destroyed here, unless they still have a failure to report.
        let spent = |it: &mut Arc<Sequencer<D>>| {
            matches!(it.queue_kind, QueueKind::Adopted(_))
                && it.reset_if_idle()
                && !it.has_unobserved()
        };
        for stream in streams.released.extract_if(.., spent).collect::<Vec<_>>() {
            streams.all.retain(|it| !Arc::ptr_eq(it, &stream));
            self.context.workers.spawn(move || stream.stop_queue());
        }
        ensure!(
            streams.all.iter().filter(|it| it.device == device).count() < MAX_STREAMS + PERMANENT,
            LimitExceeded,
            "device {device} has {MAX_STREAMS} streams in use, which is the limit; drop or share some"
        );
        Ok(self.add(&mut streams, device, queue_kind))
    }

    /// Takes back a stream that its user has dropped. Its work goes on.
    pub(crate) fn release(&self, stream: Arc<Sequencer<D>>) {
        self.streams.lock().released.push(stream);
    }

    pub(crate) fn all(&self) -> Vec<Arc<Sequencer<D>>> {
        self.streams.lock().all.clone()
    }

    /// The latest point of every stream. When called after a change of phase, it covers every
    /// command that the old phase let in.
    pub(crate) fn issued(&self) -> Vec<Point> {
        self.streams.lock().all.iter().map(|stream| stream.latest()).collect()
    }

    /// The log of the commands that are timed for a recording.
    pub(crate) fn timing(&self) -> &TimingLog {
        &self.context.timing
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        self.context.check_open()
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.context.phase.load(Ordering::SeqCst) == Phase::Closed as u64
    }

    /// Advances the client to `phase`, unless it is further on already.
    pub(crate) fn enter(&self, phase: Phase) {
        sync::raise(&self.context.phase, phase as u64);
    }

    /// Stops every queue. After that, even the work of a lost device can no longer touch memory, so
    /// its ticks count as complete and its memory leaves quarantine.
    pub(crate) fn stop(&self) {
        let streams = self.all();
        streams.iter().for_each(|stream| stream.stop_queue());
        streams.iter().for_each(|stream| stream.timeline.stop());
    }
}
