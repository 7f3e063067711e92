//! Which ticks failed, and why.
//!
//! Note [Pages of failures]: a future may ask about its tick at any later time. Yet success must
//! not cost an allocation, and failures must not pile up for ever. So consecutive ticks share a
//! *page*, a map of their failures, which their futures keep alive. A timeline starts a new page
//! only once the current one has an entry. While all goes well there is one page, and a page with
//! failures is freed with the last future that could ask for them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::contract::{Error, Result};
use crate::time::sync::{AtomicBool, Mutex, Ordering, Rank};
use crate::time::{Point, Tick, Timeline};

/// The error that some work failed with. Everything that fails because it depends on that work
/// shares a clone, so the user is told the first cause, and `synchronize` can tell whether it has
/// been seen.
#[derive(Clone, Debug)]
pub struct Failure(Arc<Cause>);

#[derive(Debug)]
struct Cause {
    error: Error,
    /// Whether the user has been shown the error.
    observed: AtomicBool,
}

impl Failure {
    /// A failure that nobody has seen yet.
    pub fn new(error: Error) -> Self {
        Self(Arc::new(Cause { error, observed: AtomicBool::new(false) }))
    }

    /// Returns the error, and marks it as shown to the user.
    pub fn observe(&self) -> Error {
        self.0.observed.store(true, Ordering::SeqCst);
        self.0.error.clone()
    }

    /// Returns the error without marking it as shown.
    pub(crate) fn peek(&self) -> Error {
        self.0.error.clone()
    }

    /// Like [`observe`](Self::observe), but returns `None` if the user has been shown the error
    /// already.
    pub(crate) fn observe_first(&self) -> Option<Error> {
        (!self.0.observed.swap(true, Ordering::SeqCst)).then(|| self.0.error.clone())
    }

    /// Whether the two are clones of one failure.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether the user has been shown it.
    pub(crate) fn is_observed(&self) -> bool {
        self.0.observed.load(Ordering::SeqCst)
    }
}

/// The failures of a run of ticks. See Note [Pages of failures]. The alignment keeps these fields
/// off the cache line of the `Arc`'s count, which every launch changes.
#[derive(Debug)]
#[repr(align(64))]
struct Page {
    timeline: Arc<Timeline>,
    /// True while `failures` is empty, so that asking about a success takes no lock.
    blank: AtomicBool,
    failures: Mutex<BTreeMap<Tick, Failure>>,
}

impl Page {
    fn new(timeline: Arc<Timeline>) -> Arc<Self> {
        let failures = Mutex::new(Rank::Leaf, BTreeMap::new());
        Arc::new(Self { timeline, blank: AtomicBool::new(true), failures })
    }

    #[inline]
    fn failure(&self, tick: Tick) -> Option<Failure> {
        if self.blank.load(Ordering::SeqCst) {
            return None;
        }
        match self.timeline.workers().generation().check() {
            Ok(()) => self.failures.lock().get(&tick).cloned(),
            Err(forked) => Some(Failure::new(forked)),
        }
    }
}

/// A point, together with the record of whether its work failed. A runtime gets one from a
/// [`Ledger`] or a [`Promise`](crate::Promise), and converts it into the user's
/// [`Future`](crate::Future).
#[derive(Clone, Debug)]
pub struct Outcome {
    page: Arc<Page>,
    tick: Tick,
}

impl Outcome {
    /// The outcome of tick 1 of a timeline that will have no other tick.
    pub(crate) fn single(timeline: Arc<Timeline>) -> Self {
        Self { page: Page::new(timeline), tick: 1 }
    }

    /// The timeline of the work.
    #[inline]
    pub fn timeline(&self) -> &Arc<Timeline> {
        &self.page.timeline
    }

    /// The tick of the work.
    #[inline]
    pub fn tick(&self) -> Tick {
        self.tick
    }

    /// The point of the work.
    #[inline]
    pub fn point(&self) -> Point {
        self.timeline().point(self.tick)
    }

    /// Whether the result is known.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.timeline().is_settled(self.tick)
    }

    /// The failure that has been recorded for the work, if any. One may still be recorded until the
    /// tick completes. The loss of a device is not recorded here; see [`Timeline::loss`].
    #[inline]
    pub fn failure(&self) -> Option<Failure> {
        self.page.failure(self.tick)
    }

    /// The result of a settled tick. A failure is marked as shown to the user.
    pub(crate) fn result(&self) -> Result<()> {
        let loss = self.timeline().loss(self.tick);
        let Some(error) = loss.or_else(|| self.failure().map(|failure| failure.observe())) else {
            return Ok(());
        };
        Err(match self.timeline().workers().memory_observer() {
            Some(observer) => observer.explain(error, None),
            None => error,
        })
    }

    /// Records that the work failed. Call it before the tick completes. If a failure has been
    /// recorded already, that one stays and this returns false.
    pub fn fail(&self, failure: Failure) -> bool {
        let mut failures = self.page.failures.lock();
        let first = !failures.contains_key(&self.tick);
        failures.entry(self.tick).or_insert(failure);
        self.page.blank.store(false, Ordering::SeqCst);
        first
    }
}

/// Hands out the [`Outcome`] of each new tick of a timeline, and finds those of the ticks in
/// flight. A stream keeps one under its lock. While nothing fails, it allocates nothing.
#[derive(Debug)]
pub struct Ledger {
    /// The page that new ticks get.
    current: PageRange,
    /// The older pages that may still have ticks in flight, oldest first.
    earlier: VecDeque<PageRange>,
}

/// A page, which serves the ticks from `first` up to the first of the next page.
#[derive(Debug)]
struct PageRange {
    first: Tick,
    page: Arc<Page>,
}

impl Ledger {
    /// A ledger with no failures.
    pub fn new(timeline: &Arc<Timeline>) -> Self {
        let current = PageRange { first: 0, page: Page::new(timeline.clone()) };
        Self { current, earlier: VecDeque::new() }
    }

    /// Makes the outcome of a new tick, which is later than every tick opened before.
    #[inline]
    pub fn open(&mut self, tick: Tick) -> Outcome {
        if !self.current.page.blank.load(Ordering::SeqCst) {
            self.start_new_page(tick);
        }
        Outcome { page: self.current.page.clone(), tick }
    }

    #[cold]
    fn start_new_page(&mut self, tick: Tick) {
        let timeline = self.current.page.timeline.clone();
        let next = PageRange { first: tick, page: Page::new(timeline) };
        self.earlier.push_back(std::mem::replace(&mut self.current, next));
        self.forget_completed_pages();
    }

    fn forget_completed_pages(&mut self) {
        let oldest = self.current.page.timeline.completed() + 1;
        while !self.earlier.is_empty()
            && self.earlier.get(1).unwrap_or(&self.current).first <= oldest
        {
            self.earlier.pop_front();
        }
    }

    /// Lets go of the failures of completed ticks, since a callback's error may keep arrays alive.
    /// Their futures still report them. `issued` is the last tick that has been opened.
    pub fn tidy(&mut self, issued: Tick) {
        match self.current.page.blank.load(Ordering::SeqCst) {
            true => self.forget_completed_pages(),
            false => self.start_new_page(issued + 1),
        }
    }

    /// Sets `outcome` to a clone of `newest`. If the two share their record of failures, as
    /// consecutive ticks usually do, this saves changing a reference count.
    #[inline]
    pub fn assign(outcome: &mut Option<Outcome>, newest: &Outcome) {
        match outcome {
            Some(outcome) if Arc::ptr_eq(&outcome.page, &newest.page) => outcome.tick = newest.tick,
            _ => *outcome = Some(newest.clone()),
        }
    }

    /// The outcome of a tick that has been opened. It may be `None` if the tick has completed.
    pub fn find(&self, tick: Tick) -> Option<Outcome> {
        let range = if tick >= self.current.first {
            &self.current
        } else {
            let later = self.earlier.partition_point(|range| range.first <= tick);
            &self.earlier[later.checked_sub(1)?]
        };
        Some(Outcome { page: range.page.clone(), tick })
    }
}
