//! One stream's order of work: its timeline, its queue, and the commands held back from the queue.

mod failures;
mod held;
mod issue;
mod series;
mod window;
mod work;

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};

use ebbtide_gc::{SideStream, StreamOrder};
use ebbtide_runtime_core::driver::{self, Command, Driver, Progress, Queue};
use ebbtide_runtime_core::sync::{AtomicBool, AtomicU64, Mutex, Ordering, Padded, Rank};
use ebbtide_runtime_core::{Error, Frontier, Notify, Point, Result, Tick, Timeline, TimelineOwner};
use smallvec::SmallVec;

use self::failures::Failures;
use self::held::Held;
use self::window::Window;
pub(crate) use self::work::{Job, Op, OpRef, Work};
use crate::roster::Common;

pub(crate) struct Sequencer<D: Driver> {
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) device: usize,
    pub(crate) duty: Duty,
    /// Other code may queue work on its native stream.
    shared: AtomicBool,
    common: Arc<Common<D>>,
    reporter: Arc<Reporter<D>>,
    /// Made by the first command that needs it, under the lock.
    queue: OnceLock<D::Queue>,
    /// Every tick up to this has reached the driver or completed. It changes under the lock.
    submitted: AtomicU64,
    state: Mutex<State<D>>,
}

/// Which queue a stream gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Duty {
    General,
    /// The device's transfer stream.
    Transfers,
    /// Over this native stream of other code.
    Adopted(u64),
}

struct State<D: Driver> {
    issued: Tick,
    window: Window,
    failures: Failures,
    /// The points of this device's other streams that later commands follow in any case.
    waited: Frontier,
    held: VecDeque<Held<D>>,
    /// Who wants to know when a held tick has been submitted.
    dependants: Vec<(Tick, Arc<dyn Notify>)>,
    /// A thread is in `pump`, and whether it must look again before it leaves.
    pumping: Option<bool>,
}

/// A point that a command follows.
struct Wait<D: Driver> {
    point: Point,
    /// The stream of the same device that it is on, for which the driver can wait. Any other point
    /// is a *gate*: the command stays on the host until it has completed.
    peer: Option<Arc<Sequencer<D>>>,
}

impl<D: Driver> Sequencer<D> {
    pub(crate) fn new(common: &Arc<Common<D>>, device: usize, duty: Duty) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let timeline = Timeline::owned(&common.workers, this.clone());
            let state = State {
                issued: 0,
                window: Window::default(),
                failures: Failures::new(&timeline),
                waited: Frontier::new(),
                held: VecDeque::new(),
                dependants: Vec::new(),
                pumping: None,
            };
            let last_doomed = Padded(AtomicU64::new(0));
            let reporter =
                Reporter { timeline: timeline.clone(), stream: this.clone(), last_doomed };
            Self {
                timeline,
                device,
                duty,
                shared: AtomicBool::new(matches!(duty, Duty::Adopted(_))),
                common: common.clone(),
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

    fn wait_for(&self, point: Point) -> Wait<D> {
        let peer = Self::of(&point)
            .filter(|peer| peer.device == self.device && Arc::ptr_eq(&peer.common, &self.common));
        Wait { point, peer }
    }

    /// Fails if the client is closed or the device is lost.
    #[inline]
    pub(crate) fn check_usable(&self) -> Result<()> {
        self.common.check_open()?;
        self.timeline.lost().map_or(Ok(()), Err)
    }

    /// The point after every command that has been let in.
    pub(crate) fn latest(&self) -> Point {
        self.timeline.point(self.state.lock().issued)
    }

    /// Makes an idle stream as good as new, and says whether it was idle.
    pub(crate) fn renew(&self) -> bool {
        let mut state = self.state.lock();
        let issued = state.issued;
        let idle = self.timeline.is_complete(issued);
        if idle {
            state.failures.start_afresh(issued);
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
    fn has_submitted(&self, tick: Tick) -> bool {
        // Acquire pairs with `set_submitted`.
        self.submitted.load(Ordering::Acquire) >= tick
    }

    #[inline]
    fn set_submitted(&self, tick: Tick) {
        // Release pairs with `has_submitted`: a tick that the driver never got is seen complete.
        self.submitted.store(tick, Ordering::Release);
    }

    /// Hands a command to the driver. The caller holds the lock, nothing earlier is held, and every
    /// wait is complete or on a peer that has submitted it.
    #[inline]
    fn submit(
        &self,
        tick: Tick,
        waits: &[Wait<D>],
        op: OpRef<'_, D>,
        args: &[driver::Arg<D::Slab>],
    ) -> Result<()> {
        use driver::Arg::{Array, Scalar};
        let command = match (op, args) {
            (Op::Launch(kernel, grid), _) => Command::Launch { kernel, grid, args },
            (Op::Replay(sequence), bindings) => Command::Replay { sequence, bindings },
            (Op::Fill, &[Array(dst, _), Scalar(value)]) if dst.len > 0 => {
                Command::Fill { dst, value }
            }
            (Op::Copy, &[Array(src, _), Array(dst, _)]) if dst.len > 0 => {
                Command::Copy { src, dst }
            }
            _ => Command::Barrier,
        };
        let mut queues = SmallVec::<[_; 8]>::new();
        for Wait { point, peer } in waits.iter().filter(|wait| !wait.point.is_complete()) {
            let queue = peer.as_ref().and_then(|peer| peer.queue.get());
            let queue = queue.expect("an unfinished wait has been submitted to a peer's queue");
            queue.flush(point.tick());
            queues.push((queue, point.tick()));
        }
        let queue = self.queue.get().expect("made when the command was issued");
        // SAFETY: the lock serialises the calls, in tick order. The waits were submitted and have
        // just been flushed. The regions' hazards name this tick, so they stay valid and every
        // conflicting use is ordered against it.
        unsafe { queue.submit(tick, &queues, command) }?;
        self.set_submitted(tick);
        Ok(())
    }

    fn fail(&self, tick: Tick, error: Error) {
        if let Some(roster) = self.common.roster.upgrade() {
            roster.fail(self, tick, error);
        }
    }

    fn lose_device(&self, error: &Error) {
        if let Some(roster) = self.common.roster.upgrade() {
            roster.lose(self.device, error);
        }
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

/// A stream as the side-stream collector uses it.
pub(crate) struct Side<D: Driver>(pub(crate) Arc<Sequencer<D>>);

impl<D: Driver> SideStream for Side<D> {
    fn follow(&self, uses: &Frontier) -> Option<Point> {
        crate::points_of(&self.0.issue(Work::Marker, &[], uses).ok()?).pop()
    }
}

/// What the driver's queue holds. Its frequent calls touch nothing that a submitter writes.
struct Reporter<D: Driver> {
    timeline: Arc<Timeline>,
    stream: Weak<Sequencer<D>>,
    /// No later tick has failed.
    last_doomed: Padded<AtomicU64>,
}

impl<D: Driver> Progress for Reporter<D> {
    fn complete(&self, tick: Tick) {
        self.timeline.complete(tick);
    }

    fn fail(&self, tick: Tick, error: Error) {
        if let Some(stream) = self.stream.upgrade() {
            stream.fail(tick, error);
        }
    }

    fn is_doomed(&self, tick: Tick) -> bool {
        self.last_doomed.load(Ordering::SeqCst) >= tick
            && self.stream.upgrade().is_some_and(|it| it.state.lock().failures.has_failed(tick))
    }

    fn lose(&self, error: Error) {
        if let Some(stream) = self.stream.upgrade() {
            stream.lose_device(&error);
        }
    }
}
