//! Timelines: counters of finished work that only rise, and the waiters that watch them.
//!
//! Note [No lost completion]: completing a tick that nobody watches takes no lock, so it can race
//! with a new watch. `advance` raises the completed count and then reads `wake_at`, while `watch`
//! lowers `wake_at` and then reads the count. All four accesses are `SeqCst`, so at least one side
//! sees the other's write. Either `advance` has the waiters woken, or `watch` finds that it need
//! not wait.

mod external;

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

pub use self::external::ExternalTimeline;
use crate::contract::Error;
use crate::time::sync::{self, AtomicBool, AtomicU64, Mutex, Ordering, Padded, Rank};
use crate::time::{Notify, Offloaded, Point, Workers, notify_all};

/// A position on a timeline, below 2⁶³. The first piece of work has tick 1.
pub type Tick = u64;

/// The bit that is set in the completed count when the device is lost. The count is only ever
/// raised to a maximum, and this bit makes it larger than any tick, so it never changes again. A
/// tick has therefore either completed or been lost, and can never be seen to do both.
const LOST: u64 = 1 << 63;

/// What a watch waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Until {
    /// The work is provably over, so its memory may be reused.
    Complete,
    /// The work is over or its device is lost, so its result is known.
    Settled,
}

/// Identifies a waiter that [`Point::watch`] has registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Watch {
    // Watches sort by their tick first, so a timeline finds the due ones as one range.
    tick: Tick,
    /// Tells the watches of one tick apart, in the order that they were made.
    serial: u64,
}

/// The object that issues a timeline's work, such as a stream. See [`Timeline::owned`].
pub trait TimelineOwner: Any + Send + Sync {
    /// Called when someone is about to wait for `tick`. The owner should start the work up to there
    /// that it is keeping in a batch. Any thread may call it, and it must not wait for that work.
    fn hasten(&self, tick: Tick);
}

/// Who moves a timeline forward.
enum Source {
    /// Whoever has the timeline calls `issue` and `complete`.
    Manual,
    /// An owner completes the ticks, and wants to hear of waits.
    Owned(Weak<dyn TimelineOwner>),
    /// The timeline polls a queue of the user's.
    External(Offloaded<Box<dyn ExternalTimeline>>),
}

/// The progress of one stream, or of any other sequence of work that finishes in order.
pub struct Timeline {
    /// The latest tick that has been issued.
    issued: Padded<AtomicU64>,
    /// The latest tick that has completed, together with the [`LOST`] bit.
    completed: Padded<AtomicU64>,
    /// No watch is for an earlier tick than this, so completing an earlier tick need wake nobody.
    wake_at: AtomicU64,
    /// A copy of the [`LOST`] bit, which is set just after it. Every launch checks for a loss, and
    /// reading `completed` would contend with the thread that writes it.
    lost: AtomicBool,
    /// Set once the device has been destroyed, so that even lost work can no longer touch memory.
    stopped: AtomicBool,
    source: Source,
    workers: Workers,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    watches: BTreeMap<Watch, (Until, Arc<dyn Notify>)>,
    watches_made: u64,
    /// Each held tick with a point that it waits for, in the order of the ticks. This and `awaited`
    /// are the edges of Note [Waits-for graph].
    held: VecDeque<(Tick, Point)>,
    /// Each tick whose callback or destructor is waiting now, with a point that it waits for.
    awaited: Vec<(Tick, Point)>,
    /// Why the device was lost, if it was.
    loss: Option<Error>,
    /// Whether a worker is polling the external source.
    polling: bool,
}

impl Timeline {
    fn with_source(workers: &Workers, source: Source) -> Arc<Self> {
        Arc::new(Self {
            issued: Padded(AtomicU64::new(0)),
            completed: Padded(AtomicU64::new(0)),
            wake_at: AtomicU64::new(u64::MAX),
            lost: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            source,
            workers: workers.clone(),
            state: Mutex::new(Rank::Timeline, State::default()),
        })
    }

    /// A timeline that its user drives with [`issue`](Self::issue) and
    /// [`complete`](Self::complete). Callbacks on it run on `workers`.
    pub fn new(workers: &Workers) -> Arc<Self> {
        Self::with_source(workers, Source::Manual)
    }

    /// A timeline whose work `owner` issues. The owner is told whenever someone is about to wait on
    /// it.
    pub fn owned(workers: &Workers, owner: Weak<dyn TimelineOwner>) -> Arc<Self> {
        Self::with_source(workers, Source::Owned(owner))
    }

    /// The owner, if there is one and it is alive.
    pub fn owner(&self) -> Option<Arc<dyn TimelineOwner>> {
        match &self.source {
            Source::Owned(owner) => owner.upgrade(),
            _ => None,
        }
    }

    /// The threads that run callbacks on this timeline.
    #[inline]
    pub fn workers(&self) -> &Workers {
        &self.workers
    }

    /// Takes the next tick.
    ///
    /// An [external](Self::external) source numbers its own work, so there the point is never
    /// before [`latest`](Self::latest). Call it after the submission that it stands for.
    pub fn issue(self: &Arc<Self>) -> Point {
        let next = self.issued.fetch_add(1, Ordering::SeqCst) + 1;
        self.point(match &self.source {
            Source::External(source) => next.max(source.issued()),
            _ => next,
        })
    }

    /// Records `tick` as the latest that has been issued. It replaces [`issue`](Self::issue) for
    /// code that counts its ticks under a lock of its own, and must be called under that lock.
    #[inline]
    pub fn set_issued(&self, tick: Tick) {
        // Release pairs with the load in `latest`, so that whoever learns of a tick there also sees
        // what `hold` declared for it.
        self.issued.store(tick, Ordering::Release);
    }

    /// The point after everything issued so far.
    pub fn latest(self: &Arc<Self>) -> Point {
        self.point(self.latest_tick())
    }

    /// The tick of [`latest`](Self::latest). It is hidden because it only spares Ebbtide's own hot
    /// paths a reference count.
    #[inline]
    #[doc(hidden)]
    pub fn latest_tick(&self) -> Tick {
        match &self.source {
            Source::External(source) => source.issued(),
            // Acquire pairs with the store in `set_issued`.
            _ => self.issued.load(Ordering::Acquire),
        }
    }

    /// The point at `tick`.
    #[inline]
    pub fn point(self: &Arc<Self>, tick: Tick) -> Point {
        Point::new(self.clone(), tick)
    }

    /// The completed count, including the [`LOST`] bit.
    #[inline]
    fn count(&self) -> u64 {
        self.completed.load(Ordering::SeqCst)
    }

    /// The latest tick that is known to have finished before any loss of the device.
    #[inline]
    pub fn completed(&self) -> Tick {
        self.count() & !LOST
    }

    /// Whether the work up to `tick` can no longer touch memory.
    #[inline]
    pub fn is_complete(&self, tick: Tick) -> bool {
        let count = self.count();
        count & !LOST >= tick || (count & LOST != 0 && self.stopped.load(Ordering::SeqCst))
    }

    /// Whether `tick` has completed or the device is lost.
    #[inline]
    pub fn is_settled(&self, tick: Tick) -> bool {
        self.count() >= tick
    }

    fn has_reached(&self, tick: Tick, until: Until) -> bool {
        match until {
            Until::Complete => self.is_complete(tick),
            Until::Settled => self.is_settled(tick),
        }
    }

    /// The error that the device was lost with, if that happened before `tick` completed.
    #[inline]
    pub fn loss(&self, tick: Tick) -> Option<Error> {
        let count = self.count();
        if count & LOST == 0 || count & !LOST >= tick {
            return None;
        }
        // A forked child must not take the lock, which may be held for ever.
        self.workers.generation().check().err().or_else(|| self.state.lock().loss.clone())
    }

    /// The error that the device was lost with, if it was. This does not read the count that
    /// completions write, so it is cheap enough for every launch.
    #[inline]
    pub fn lost(&self) -> Option<Error> {
        if self.lost.load(Ordering::SeqCst) { self.loss(Tick::MAX) } else { None }
    }

    /// Records that everything up to `tick` has finished, and tells the waiters. Call it under no
    /// lock.
    #[inline]
    pub fn complete(&self, tick: Tick) {
        if self.advance(tick) {
            self.wake();
        }
    }

    /// The first half of [`complete`](Self::complete), which may run under a lock. It records that
    /// everything up to `tick` has finished. If it returns true there may be waiters to tell, so
    /// call [`wake`](Self::wake) after unlocking.
    #[inline]
    #[must_use]
    pub fn advance(&self, tick: Tick) -> bool {
        sync::raise(&self.completed, tick & !LOST);
        sync::order_seq_cst();
        self.wake_at.load(Ordering::SeqCst) <= tick
    }

    /// Tells the waiters whose tick has been reached. Call it under no lock.
    pub fn wake(&self) {
        sync::assert_unlocked();
        let mut state = self.state.lock();
        let due = ..=Watch { tick: self.count(), serial: u64::MAX };
        let ready: SmallVec<[_; 4]> = state
            .watches
            .extract_if(due, |watch, (until, _)| self.has_reached(watch.tick, *until))
            .map(|(_, (_, waiter))| waiter)
            .collect();
        let earliest = state.watches.first_key_value().map_or(u64::MAX, |(watch, _)| watch.tick);
        self.wake_at.store(earliest, Ordering::SeqCst);
        drop(state);
        notify_all(ready);
    }

    /// Records that the device is lost. Every tick that has not completed, even one issued later,
    /// fails with `error`. Those ticks still count as running, so their memory stays untouched,
    /// until [`stop`](Self::stop). Call it under no lock.
    pub fn lose(&self, error: &Error) {
        self.state.lock().loss.get_or_insert_with(|| error.clone());
        self.completed.fetch_or(LOST, Ordering::SeqCst);
        self.lost.store(true, Ordering::SeqCst);
        self.wake();
    }

    /// Records that a lost device has been destroyed. Its ticks then count as complete, so the
    /// memory that they used can be freed. Call it under no lock.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::SeqCst);
        self.wake();
    }

    /// The implementation of [`Point::watch`].
    pub(crate) fn watch(
        self: &Arc<Self>,
        tick: Tick,
        until: Until,
        waiter: Arc<dyn Notify>,
    ) -> Option<Watch> {
        let mut state = self.state.lock();
        // See Note [No lost completion].
        sync::lower(&self.wake_at, tick);
        sync::order_seq_cst();
        if self.has_reached(tick, until) {
            drop(state);
            return None;
        }
        state.watches_made += 1;
        let watch = Watch { tick, serial: state.watches_made };
        state.watches.insert(watch, (until, waiter));
        self.ensure_polling(&mut state);
        Some(watch)
    }

    /// Withdraws a watch, if it has not fired.
    pub(crate) fn unwatch(&self, watch: Watch) {
        // The waiter is dropped after the lock is released, since its destructor may take others.
        let waiter = self.state.lock().watches.remove(&watch);
        drop(waiter);
    }

    /// How many watches are registered. It is hidden because it serves only tests, which check that
    /// an abandoned wait leaves nothing behind.
    #[doc(hidden)]
    pub fn watchers(&self) -> usize {
        self.state.lock().watches.len()
    }

    /// Tells the timeline's owner or external source that someone is about to wait for `tick`, so
    /// that work which is still in a batch gets started. Call it under no lock.
    pub fn hasten(&self, tick: Tick) {
        match self.owner() {
            Some(owner) => owner.hasten(tick),
            None => {
                self.request_flush(tick);
                self.refresh();
            }
        }
    }

    /// Declares that the work at `tick` is *held*: kept on the host until `points` are reached.
    /// This delays nothing itself. It only lets a wait that would deadlock be detected; see
    /// [`scope`](crate::scope).
    ///
    /// Declare ticks in rising order, each before any other thread can learn of it.
    pub fn hold(&self, tick: Tick, points: impl IntoIterator<Item = Point>) {
        self.state.lock().held.extend(points.into_iter().map(|point| (tick, point)));
    }

    /// Withdraws what [`hold`](Self::hold) declared for the ticks up to `tick`, which are no longer
    /// held.
    pub fn unhold(&self, tick: Tick) {
        let mut state = self.state.lock();
        let ended = state.held.partition_point(|&(held, _)| held <= tick);
        state.held.drain(..ended);
    }

    /// Records that the task at `tick` is waiting for `target`.
    pub(crate) fn push_awaited(&self, tick: Tick, target: Point) {
        self.state.lock().awaited.push((tick, target));
    }

    /// Undoes one `push_awaited`. Several threads may wait on behalf of one task, so the entries do
    /// not end in the order that they began.
    pub(crate) fn remove_awaited(&self, tick: Tick, target: &Point) {
        let awaited = &mut self.state.lock().awaited;
        let is_it = |(at, it): &(Tick, Point)| {
            (*at, it.tick()) == (tick, target.tick()) && it.is_on(target.timeline())
        };
        awaited.iter().rposition(is_it).map(|index| awaited.swap_remove(index));
    }

    /// Adds to `out` the points that any of `ticks` is held for, or that its task is waiting for.
    pub(crate) fn blockers(&self, ticks: RangeInclusive<Tick>, out: &mut Vec<Point>) {
        let state = self.state.lock();
        let held = state.held.iter().take_while(|(tick, _)| tick <= ticks.end());
        let edges = held.chain(&state.awaited);
        out.extend(edges.filter(|(tick, _)| ticks.contains(tick)).map(|(_, point)| point.clone()));
    }
}

impl fmt::Debug for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Timeline").field("completed", &self.completed()).finish_non_exhaustive()
    }
}
