//! x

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

pub(crate) struct Sequencer<D: Driver> {
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) device: usize,
    pub(crate) queue_kind: QueueKind,
    /// Other code may queue work on its native stream.
    pub(super) shared: AtomicBool,
    pub(crate) context: Arc<StreamContext<D>>,
    pub(super) reporter: Arc<Reporter<D>>,
    /// Made by the first command that needs it, under the lock.
    pub(super) queue: OnceLock<D::Queue>,
    /// Every tick up to this has reached the driver or completed. It changes under the lock.
    pub(super) submitted: AtomicU64,
    pub(crate) state: Mutex<SequencerState<D>>,
}

/// Which queue a stream gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum QueueKind {
    General,
    /// The device's transfer stream.
    Transfers,
    /// Over this native stream of other code.
    Adopted(u64),
}

pub(crate) struct SequencerState<D: Driver> {
    pub(crate) issued: Tick,
    pub(crate) run_ahead: RunAhead,
    pub(crate) failures: Failures,
    /// The points of this device's other streams that later commands follow in any case.
    pub(crate) waited: Frontier,
    pub(crate) held: VecDeque<HeldCommand<D>>,
    /// Who wants to know when a held tick has been submitted.
    pub(super) submission_watchers: Vec<(Tick, Arc<dyn Notify>)>,
    /// A thread is in `pump`, and whether it must look again before it leaves.
    pub(super) resuming: Resuming,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Resuming {
    Idle,
    Running,
    LookAgain,
}

pub(crate) struct HeldCommand<D: Driver> {
    pub(crate) tick: Tick,
    pub(crate) waits: Vec<Wait<D>>,
    pub(crate) step: HeldStep<D>,
}

/// A point that a command follows.
pub(crate) struct Wait<D: Driver> {
    pub(crate) point: Point,
    /// The stream of the same device that it is on, for which the driver can wait. Any other point
    /// is a *gate*: the command stays on the host until it has completed.
    pub(crate) peer: Option<Arc<Sequencer<D>>>,
}

pub(crate) type Waits<D> = SmallVec<[Wait<D>; 4]>;

impl<D: Driver> Wait<D> {
    #[inline]
    pub(crate) fn driver_can_take(&self) -> bool {
        self.peer.as_ref().is_some_and(|peer| peer.has_submitted(self.point.tick()))
    }
}

/// What the driver's queue holds. Its frequent calls touch nothing that a submitter writes.
pub(super) struct Reporter<D: Driver> {
    pub(super) timeline: Arc<Timeline>,
    pub(super) stream: Weak<Sequencer<D>>,
    /// No later tick has failed.
    pub(super) last_failed: Padded<AtomicU64>,
}

#[derive(Clone, Copy)]
pub(crate) enum Phase {
    Open,
    /// Only callbacks and destructors may issue work.
    Closing,
    Closed,
}

/// What every stream of a client reads.
pub(crate) struct StreamContext<D: Driver> {
    pub(crate) driver: Arc<D>,
    pub(crate) workers: Workers,
    pub(crate) stream_table: Weak<StreamTable<D>>,
    pub(crate) run_ahead_limits: RunAheadLimits,
    pub(crate) spill: bool,
    pub(super) phase: AtomicU64,
}

impl<D: Driver> StreamContext<D> {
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

    /// The point after every command that has been let in.
    pub(crate) fn latest(&self) -> Point {
        self.timeline.point(self.state.lock().issued)
    }

    /// Makes an idle stream as good as new, and says whether it was idle.
    pub(crate) fn reset_if_idle(&self) -> bool {
        let mut state = self.state.lock();
        let issued = state.issued;
        let idle = self.timeline.is_complete(issued);
        if idle {
            state.failures.reset_for_new_user(issued);
        }
        idle
    }

    pub(crate) fn share(&self) {
        self.shared.store(true, Ordering::SeqCst);
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.shared.load(Ordering::SeqCst)
    }

    /// Its queue, if a command has needed one.
    pub(crate) fn queue(&self) -> Option<&D::Queue> {
        self.queue.get()
    }

    pub(crate) fn stop_queue(&self) {
        if let Some(queue) = self.queue.get() {
            queue.stop();
        }
    }

    /// Whether the driver could wait for `tick` without depending on the host.
    #[inline]
    pub(super) fn has_submitted(&self, tick: Tick) -> bool {
        // Acquire pairs with `set_submitted`.
        self.submitted.load(Ordering::Acquire) >= tick
    }

    #[inline]
    pub(super) fn set_submitted(&self, tick: Tick) {
        // Release pairs with `has_submitted`: a tick that the driver never got is seen complete.
        self.submitted.store(tick, Ordering::Release);
    }

    #[inline]
    pub(crate) fn ensure_queue(&self) -> Result<()> {
        if self.queue.get().is_none() {
            let driver = &self.context.driver;
            let device = self.device;
            let progress = self.reporter.clone();
            let queue = match self.queue_kind {
                QueueKind::General => driver.queue(device, progress),
                QueueKind::Transfers => driver.transfer_queue(device, progress),
                // SAFETY: whoever adopts this stream vouches for the handle until its work ends.
                QueueKind::Adopted(handle) => unsafe {
                    driver.adopted_queue(device, handle, progress)
                },
            }?;
            self.queue.get_or_init(|| queue);
        }
        Ok(())
    }

    /// Counts the ticks up to `tick` as issued.
    #[inline]
    pub(crate) fn publish_ticks(&self, state: &mut SequencerState<D>, tick: Tick, charge: u64) {
        state.run_ahead.charge(tick, charge);
        state.issued = tick;
        self.timeline.set_issued(tick);
    }

    pub(crate) fn has_unobserved(&self) -> bool {
        let failures = &self.state.lock().failures;
        !(failures.unobserved.is_empty() && failures.inherited.is_empty())
    }

    /// Takes the earliest failure up to `tick` that the user has not seen.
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
