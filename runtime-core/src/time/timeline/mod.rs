//! Timelines: counters that only rise, with waiters.
//!
//! Note [No lost completion]: `advance` raises the count and then reads `wake_at`; `watch` lowers
//! `wake_at` and then reads the count. Both are `SeqCst`, so at least one sees the other, and
//! completing a tick that nobody watches takes no lock.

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

/// Set in the completed count when the device is lost. Being the top bit, it freezes the count, so
/// a tick has either completed or failed and can never be seen to do both.
const LOST: u64 = 1 << 63;

/// What a watch waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// The work is provably over, so its memory may be reused.
    Complete,
    /// The work is over or its device is lost, so its result is known.
    Settled,
}

/// Names a registered watch, to withdraw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Watch(Tick, u64);

/// Whatever issues a timeline's work.
pub trait TimelineOwner: Any + Send + Sync {
    /// Someone now waits for `tick`, so work up to it should not sit in a batch.
    #[doc(hidden)]
    fn hasten(&self, tick: Tick);
}

enum Source {
    Manual,
    Owned(Weak<dyn TimelineOwner>),
    External(Offloaded<Box<dyn ExternalTimeline>>),
}

/// The progress of one stream, or of any other sequence of work that finishes in order.
pub struct Timeline {
    issued: Padded<AtomicU64>,
    completed: Padded<AtomicU64>,
    /// At most the earliest watched tick.
    wake_at: AtomicU64,
    /// Follows the count's top bit, on a cache line that completions do not write.
    lost: AtomicBool,
    /// Nothing runs any more, even if the device was lost.
    stopped: AtomicBool,
    source: Source,
    workers: Workers,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    watches: BTreeMap<Watch, (Until, Arc<dyn Notify>)>,
    watches_made: u64,
    /// What held ticks wait for, in the order of those ticks.
    held: VecDeque<(Tick, Point)>,
    /// What the running task waits for.
    awaited: Vec<(Tick, Point)>,
    loss: Option<Error>,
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

    /// A timeline that `owner` drives.
    #[doc(hidden)]
    pub fn owned(workers: &Workers, owner: Weak<dyn TimelineOwner>) -> Arc<Self> {
        Self::with_source(workers, Source::Owned(owner))
    }

    /// The owner, if there is one and it is alive.
    #[doc(hidden)]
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
    /// An [external](Self::external) source numbers its own work, so there the point is never before
    /// [`latest`](Self::latest). Call it after the submission that it stands for.
    pub fn issue(self: &Arc<Self>) -> Point {
        let next = self.issued.fetch_add(1, Ordering::SeqCst) + 1;
        self.point(match &self.source {
            Source::External(source) => next.max(source.issued()),
            _ => next,
        })
    }

    /// Announces `tick`, for an owner that counts under a lock of its own.
    #[inline]
    #[doc(hidden)]
    pub fn set_issued(&self, tick: Tick) {
        // Release pairs with `latest`: whoever learns of a tick also sees what it waits for.
        self.issued.store(tick, Ordering::Release);
    }

    /// The point after everything issued so far.
    pub fn latest(self: &Arc<Self>) -> Point {
        self.point(match &self.source {
            Source::External(source) => source.issued(),
            // Acquire pairs with `set_issued`.
            _ => self.issued.load(Ordering::Acquire),
        })
    }

    /// The point at `tick`.
    #[inline]
    pub fn point(self: &Arc<Self>, tick: Tick) -> Point {
        Point::new(self.clone(), tick)
    }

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
    #[doc(hidden)]
    pub fn is_settled(&self, tick: Tick) -> bool {
        self.count() >= tick
    }

    fn has_reached(&self, tick: Tick, until: Until) -> bool {
        match until {
            Until::Complete => self.is_complete(tick),
            Until::Settled => self.is_settled(tick),
        }
    }

    /// Why `tick` will never complete, if that is so.
    #[inline]
    #[doc(hidden)]
    pub fn loss(&self, tick: Tick) -> Option<Error> {
        let count = self.count();
        if count & LOST == 0 || count & !LOST >= tick {
            return None;
        }
        self.workers.generation().check().err().or_else(|| self.state.lock().loss.clone())
    }

    /// Why no further tick will complete, if that is so. It is cheap while work is completing.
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

    /// The half of [`complete`](Self::complete) that may run under a lock. If it returns true, call
    /// [`wake`](Self::wake) after unlocking.
    #[inline]
    #[must_use]
    #[doc(hidden)]
    pub fn advance(&self, tick: Tick) -> bool {
        sync::raise(&self.completed, tick & !LOST);
        sync::order_seq_cst();
        self.wake_at.load(Ordering::SeqCst) <= tick
    }

    /// Tells the waiters whose tick has been reached.
    #[doc(hidden)]
    pub fn wake(&self) {
        sync::assert_unlocked();
        let mut state = self.state.lock();
        let due = ..=Watch(self.count(), u64::MAX);
        let ready: SmallVec<[_; 4]> = state
            .watches
            .extract_if(due, |watch, (until, _)| self.has_reached(watch.0, *until))
            .map(|(_, (_, waiter))| waiter)
            .collect();
        let earliest = state.watches.first_key_value().map_or(u64::MAX, |(watch, _)| watch.0);
        self.wake_at.store(earliest, Ordering::SeqCst);
        drop(state);
        notify_all(ready);
    }

    /// Fails every tick that has not completed, now and later, with `error`. They still count as
    /// running, so their memory stays untouched, until [`stop`](Self::stop).
    pub fn lose(&self, error: &Error) {
        self.state.lock().loss.get_or_insert_with(|| error.clone());
        self.completed.fetch_or(LOST, Ordering::SeqCst);
        self.lost.store(true, Ordering::SeqCst);
        self.wake();
    }

    /// Records that a lost device has been destroyed, which frees what its work was holding.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::SeqCst);
        self.wake();
    }

    /// Asks for `waiter` to be told when `tick` is reached. Returns `None`, and never tells it, if
    /// that has happened already.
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
        let watch = Watch(tick, state.watches_made);
        state.watches.insert(watch, (until, waiter));
        self.ensure_polling(&mut state);
        Some(watch)
    }

    /// Withdraws a watch, if it has not fired.
    #[doc(hidden)]
    pub fn unwatch(&self, watch: Watch) {
        let waiter = self.state.lock().watches.remove(&watch);
        drop(waiter);
    }

    /// How many watches are registered.
    #[doc(hidden)]
    pub fn watchers(&self) -> usize {
        self.state.lock().watches.len()
    }

    /// Tells the source that someone now waits for `tick`.
    pub fn hasten(&self, tick: Tick) {
        match self.owner() {
            Some(owner) => owner.hasten(tick),
            None => {
                self.request_flush(tick);
                self.refresh();
            }
        }
    }

    /// Declares that `tick` is held on the host until `points` are reached, for the detection of
    /// deadlocks. Ticks come in order, each before anyone else can learn of it.
    #[doc(hidden)]
    pub fn hold(&self, tick: Tick, points: impl IntoIterator<Item = Point>) {
        self.state.lock().held.extend(points.into_iter().map(|point| (tick, point)));
    }

    /// Forgets what the ticks up to `tick` were held for.
    #[doc(hidden)]
    pub fn unhold(&self, tick: Tick) {
        let mut state = self.state.lock();
        let ended = state.held.partition_point(|&(held, _)| held <= tick);
        state.held.drain(..ended);
    }

    pub(crate) fn push_awaited(&self, tick: Tick, target: Point) {
        self.state.lock().awaited.push((tick, target));
    }

    /// Several threads may wait as one task, so their edges come and go in any order.
    pub(crate) fn remove_awaited(&self, tick: Tick, target: &Point) {
        let awaited = &mut self.state.lock().awaited;
        let is_it = |(at, it): &(Tick, Point)| {
            (*at, it.tick()) == (tick, target.tick()) && it.is_on(target.timeline())
        };
        awaited.iter().rposition(is_it).map(|index| awaited.swap_remove(index));
    }

    /// Adds to `out` what these ticks wait for on the host.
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
