//! The data of one stream, and the simple operations on it.
//!
//! A stream keeps three counts, each at most the one before: the ticks that are *issued* have their
//! place in the order of work, those that are *submitted* have been given to the driver or needed
//! no driver, and those that are *completed* have finished.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};

use ebbtide_gc::StreamOrder;
use ebbtide_runtime_core::driver::{Driver, Queue};
use ebbtide_runtime_core::sync::{AtomicBool, AtomicU64, Mutex, Ordering, Padded, Rank};
use ebbtide_runtime_core::{
    Error, Frontier, Notify, Point, Result, Tick, Timeline, TimelineOwner, Workers, ensure, scope,
};
use smallvec::SmallVec;

use super::command::HeldStep;
use super::failures::Failures;
use super::run_ahead::{RunAhead, RunAheadLimits};
use super::table::StreamTable;
use super::timing::TimingLog;

/// The engine's side of one stream. The user's handle to it is `api::stream::Stream`.
pub(crate) struct Sequencer<D: Driver> {
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) device: usize,
    pub(crate) queue_kind: QueueKind,
    /// Whether other code has the native stream, and may queue work there that has no tick.
    pub(super) shared: AtomicBool,
    pub(crate) context: Arc<StreamContext<D>>,
    pub(super) reporter: Arc<Reporter<D>>,
    /// The driver's queue. The first command that needs it makes it, under the `state` lock.
    pub(super) queue: OnceLock<D::Queue>,
    /// Every tick up to this one has reached the driver or has completed. It changes only under the
    /// `state` lock, but other streams read it without.
    pub(super) submitted: AtomicU64,
    /// The stream's lock, which is taken before the locks of any buffers.
    pub(crate) state: Mutex<SequencerState<D>>,
}

/// Which kind of queue a stream asks the driver for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum QueueKind {
    /// An ordinary queue.
    General,
    /// The queue of one of the device's transfer streams, which carry staging and moves.
    Transfers,
    /// A queue over other code's native stream, which has this handle.
    Adopted(u64),
}

/// What the stream's lock guards.
pub(crate) struct SequencerState<D: Driver> {
    /// The tick of the latest command.
    pub(crate) issued: Tick,
    pub(crate) run_ahead: RunAhead,
    pub(crate) failures: Failures,
    /// The points on this device's other streams that some earlier command waits for. Later
    /// commands follow those points too, and need no wait of their own for them.
    pub(crate) waited: Frontier,
    /// The commands that are held on the host, in the order of their ticks.
    pub(crate) held: VecDeque<HeldCommand<D>>,
    /// Who is to be told when a held tick has been submitted, or the device is lost.
    pub(super) submission_watchers: Vec<(Tick, Arc<dyn Notify>)>,
    pub(super) resuming: Resuming,
}

/// Whether a thread is in `resume_held`. Only one is at a time, and others leave their work to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Resuming {
    /// No thread is.
    Idle,
    /// One thread is.
    Running,
    /// One thread is, and another has called since it last looked at the held commands. So it must
    /// look again before it leaves.
    LookAgain,
}

/// A command that has its tick, but is kept on the host for now. See `held.rs`.
pub(crate) struct HeldCommand<D: Driver> {
    pub(crate) tick: Tick,
    pub(crate) waits: Vec<Wait<D>>,
    pub(crate) step: HeldStep<D>,
}

/// A point on another timeline that a command must follow.
pub(crate) struct Wait<D: Driver> {
    pub(crate) point: Point,
    /// The stream that the point is on, if that is a *peer*: a stream of the same client and
    /// device. The driver can wait for a peer's tick. Any other point is a *gate*, and the command
    /// is held on the host until the gate has completed.
    pub(crate) peer: Option<Arc<Sequencer<D>>>,
}

/// The waits of one command. The usual few need no allocation.
pub(crate) type Waits<D> = SmallVec<[Wait<D>; 4]>;

impl<D: Driver> Wait<D> {
    /// Whether this wait can be left to the driver now, because it is for a tick that a peer has
    /// submitted.
    #[inline]
    pub(crate) fn driver_can_take(&self) -> bool {
        self.peer.as_ref().is_some_and(|peer| peer.has_submitted(self.point.tick()))
    }
}

/// What the driver's queue reports to; `progress.rs` has the methods. It is apart from the
/// [`Sequencer`], so that the frequent reports touch no memory that issuing a command writes.
pub(super) struct Reporter<D: Driver> {
    pub(super) timeline: Arc<Timeline>,
    pub(super) stream: Weak<Sequencer<D>>,
    /// No later tick than this has failed, so asking about one needs no lock.
    pub(super) last_failed: Padded<AtomicU64>,
}

/// How far a client's shutdown has got. It only ever advances.
#[derive(Clone, Copy)]
pub(crate) enum Phase {
    Open,
    /// Only callbacks and destructors may issue work.
    Closing,
    /// No work may be issued.
    Closed,
}

/// What all the streams of a client share.
pub(crate) struct StreamContext<D: Driver> {
    pub(crate) driver: Arc<D>,
    pub(crate) workers: Workers,
    /// The table that owns the streams, to which they report failures and the loss of a device.
    pub(crate) stream_table: Weak<StreamTable<D>>,
    pub(crate) run_ahead_limits: RunAheadLimits,
    /// Whether buffers may be spilled, and so need their uses recorded.
    pub(crate) spill: bool,
    pub(crate) timing: TimingLog,
    /// A [`Phase`], as a number.
    pub(super) phase: AtomicU64,
}

impl<D: Driver> StreamContext<D> {
    /// Fails if the client's phase does not let this thread issue work.
    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        let phase = self.phase.load(Ordering::SeqCst);
        let open = phase == Phase::Open as u64
            || (phase == Phase::Closing as u64 && scope::in_runtime_code());
        ensure!(open, Closed, "the client has been closed; create a new one");
        Ok(())
    }
}

impl<D: Driver> Sequencer<D> {
    pub(crate) fn new(
        context: &Arc<StreamContext<D>>,
        device: usize,
        queue_kind: QueueKind,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let timeline = Timeline::owned(&context.workers, this.clone());
            let state = SequencerState {
                issued: 0,
                run_ahead: RunAhead::default(),
                failures: Failures::new(&timeline),
                waited: Frontier::new(),
                held: VecDeque::new(),
                submission_watchers: Vec::new(),
                resuming: Resuming::Idle,
            };
            let last_failed = Padded(AtomicU64::new(0));
            let reporter =
                Reporter { timeline: timeline.clone(), stream: this.clone(), last_failed };
            Self {
                timeline,
                device,
                queue_kind,
                shared: AtomicBool::new(matches!(queue_kind, QueueKind::Adopted(_))),
                context: context.clone(),
                reporter: Arc::new(reporter),
                queue: OnceLock::new(),
                submitted: AtomicU64::new(0),
                state: Mutex::new(Rank::Stream, state),
            }
        })
    }

    /// The stream that `point` is on, if it is one of an engine over `D`.
    pub(crate) fn of(point: &Point) -> Option<Arc<Self>> {
        (point.timeline().owner()? as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// Makes a wait for `point`, finding out whether it is on a peer or is a gate.
    pub(crate) fn classify_wait(&self, point: Point) -> Wait<D> {
        let peer = Self::of(&point)
            .filter(|peer| peer.device == self.device && Arc::ptr_eq(&peer.context, &self.context));
        Wait { point, peer }
    }

    /// Fails if the client is closed or the device is lost.
    #[inline]
    pub(crate) fn check_usable(&self) -> Result<()> {
        self.context.check_open()?;
        self.timeline.lost().map_or(Ok(()), Err)
    }

    /// The point of the latest command. It takes the stream's lock, so it includes a command that
    /// another thread is in the middle of issuing.
    pub(crate) fn latest(&self) -> Point {
        self.timeline.point(self.state.lock().issued)
    }

    /// Prepares the stream for a new user if all its work has completed, and returns whether it
    /// has.
    pub(crate) fn reset_if_idle(&self) -> bool {
        let mut state = self.state.lock();
        let issued = state.issued;
        let idle = self.timeline.is_complete(issued);
        if idle {
            state.failures.reset_for_new_user(issued);
        }
        idle
    }

    /// Notes that other code has been given the native stream.
    pub(crate) fn share(&self) {
        self.shared.store(true, Ordering::SeqCst);
    }

    /// Whether other code may queue work on the native stream.
    pub(crate) fn is_shared(&self) -> bool {
        self.shared.load(Ordering::SeqCst)
    }

    /// The driver's queue, if a command has needed one yet.
    pub(crate) fn queue(&self) -> Option<&D::Queue> {
        self.queue.get()
    }

    /// Blocks until the driver's queue can no longer touch memory. It is called once, when the
    /// stream's work has completed or been lost.
    pub(crate) fn stop_queue(&self) {
        if let Some(queue) = self.queue.get() {
            queue.stop();
        }
    }

    /// Whether `tick` has been submitted, so that the driver could wait for it without depending on
    /// the host.
    #[inline]
    pub(super) fn has_submitted(&self, tick: Tick) -> bool {
        // Acquire pairs with the Release in `set_submitted`.
        self.submitted.load(Ordering::Acquire) >= tick
    }

    #[inline]
    pub(super) fn set_submitted(&self, tick: Tick) {
        // Release pairs with the Acquire in `has_submitted`. So if a tick was retired on the host
        // and the driver never got it, whoever sees it as submitted also sees it as complete, and
        // does not ask the driver to wait for it.
        self.submitted.store(tick, Ordering::Release);
    }

    /// The driver's queue, which is made if there is none yet. The caller holds the stream's lock.
    #[inline]
    pub(crate) fn ensure_queue(&self) -> Result<&D::Queue> {
        if let Some(queue) = self.queue.get() {
            return Ok(queue);
        }
        let driver = &self.context.driver;
        let device = self.device;
        let progress = self.reporter.clone();
        let queue = match self.queue_kind {
            QueueKind::General => driver.queue(device, progress),
            QueueKind::Transfers => driver.transfer_queue(device, progress),
            // SAFETY: the caller of `adopt_stream` guarantees that the native stream stays valid
            // until the work issued on it has ended.
            QueueKind::Adopted(handle) => unsafe { driver.adopted_queue(device, handle, progress) },
        }?;
        Ok(self.queue.get_or_init(|| queue))
    }

    /// Counts the ticks up to `tick` as issued, and charges `charge` bytes to the run-ahead.
    #[inline]
    pub(crate) fn publish_ticks(&self, state: &mut SequencerState<D>, tick: Tick, charge: u64) {
        state.run_ahead.charge(tick, charge);
        state.issued = tick;
        self.timeline.set_issued(tick);
    }

    /// Whether the stream has a failure that some `synchronize` has yet to report.
    pub(crate) fn has_unobserved(&self) -> bool {
        let failures = &self.state.lock().failures;
        !(failures.unobserved.is_empty() && failures.inherited.is_empty())
    }

    /// Takes the earliest failure up to `tick` that the user has not seen. The client's
    /// `synchronize` sets `earlier_users_too`, and then gets the stream's inherited failures first.
    pub(crate) fn take_unobserved(&self, tick: Tick, earlier_users_too: bool) -> Option<Error> {
        let SequencerState { failures, issued, .. } = &mut *self.state.lock();
        failures.forget_links(self.timeline.completed());
        failures.ledger.tidy(*issued);
        let inherited = earlier_users_too.then(|| failures.inherited.take(tick));
        inherited.flatten().or_else(|| failures.unobserved.take(tick))
    }
}

impl<D: Driver> TimelineOwner for Sequencer<D> {
    fn hasten(&self, tick: Tick) {
        if let Some(queue) = self.queue.get() {
            queue.flush(tick);
        }
    }
}

impl<D: Driver> StreamOrder for Sequencer<D> {
    #[inline]
    fn timeline(&self) -> &Arc<Timeline> {
        &self.timeline
    }

    fn ordered_after(&self) -> Frontier {
        self.state.lock().waited.clone()
    }
}
