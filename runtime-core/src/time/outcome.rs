//! Which ticks failed, and why.
//!
//! Note [Pages]: a future may ask about its tick at any later time, yet neither may success cost an
//! allocation nor failures pile up for ever. So ticks share a page of failures, which their futures
//! keep alive, and a timeline starts a new page only once the current one has an entry.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::contract::{Error, Result};
use crate::time::sync::{AtomicBool, Mutex, Ordering, Rank};
use crate::time::{Point, Tick, Timeline};

/// A first cause, shared by everything that failed because of it.
#[derive(Clone, Debug)]
pub struct Failure(Arc<(Error, AtomicBool)>);

impl Failure {
    /// A failure that nobody has seen yet.
    pub fn new(error: Error) -> Self {
        Self(Arc::new((error, AtomicBool::new(false))))
    }

    /// Takes the error, to show it to the user.
    pub fn observe(&self) -> Error {
        self.0.1.store(true, Ordering::SeqCst);
        self.0.0.clone()
    }

    /// The error, which is not being shown to the user.
    pub(crate) fn peek(&self) -> Error {
        self.0.0.clone()
    }

    /// Takes the error if the user has not been shown it yet.
    pub fn observe_first(&self) -> Option<Error> {
        (!self.0.1.swap(true, Ordering::SeqCst)).then(|| self.0.0.clone())
    }

    /// Whether both stem from one cause.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether the user has been shown it.
    pub fn is_observed(&self) -> bool {
        self.0.1.load(Ordering::SeqCst)
    }
}

/// See Note [Pages]. The alignment keeps what is read apart from the reference count.
#[derive(Debug)]
#[repr(align(64))]
struct Page {
    timeline: Arc<Timeline>,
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

/// A point, together with the means to learn whether its work failed.
#[derive(Clone, Debug)]
pub struct Outcome {
    page: Arc<Page>,
    tick: Tick,
}

impl Outcome {
    /// The only tick of a new timeline.
    pub(crate) fn single(timeline: Arc<Timeline>) -> Self {
        Self { page: Page::new(timeline), tick: 1 }
    }

    /// Its timeline.
    #[inline]
    pub fn timeline(&self) -> &Arc<Timeline> {
        &self.page.timeline
    }

    /// Its tick.
    #[inline]
    pub fn tick(&self) -> Tick {
        self.tick
    }

    /// Its point.
    #[inline]
    pub fn point(&self) -> Point {
        self.timeline().point(self.tick)
    }

    /// Whether the result is known.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.timeline().is_settled(self.tick)
    }

    /// The failure recorded for it. One may still come until the tick completes.
    #[inline]
    pub fn failure(&self) -> Option<Failure> {
        self.page.failure(self.tick)
    }

    /// The result, for the user, of a settled tick.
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

    /// Records a failure, before the tick completes. Returns false if it has an earlier cause.
    pub fn fail(&self, failure: Failure) -> bool {
        let mut failures = self.page.failures.lock();
        let first = !failures.contains_key(&self.tick);
        failures.entry(self.tick).or_insert(failure);
        self.page.blank.store(false, Ordering::SeqCst);
        first
    }
}

/// Hands out the outcomes of a timeline's ticks, and finds those that are still in flight.
#[derive(Debug)]
pub struct Ledger {
    /// The first tick of the current page, and that page.
    current: (Tick, Arc<Page>),
    earlier: VecDeque<(Tick, Arc<Page>)>,
}

impl Ledger {
    /// A ledger with no failures.
    pub fn new(timeline: &Arc<Timeline>) -> Self {
        Self { current: (0, Page::new(timeline.clone())), earlier: VecDeque::new() }
    }

    /// The outcome of a new tick, later than all before.
    #[inline]
    pub fn open(&mut self, tick: Tick) -> Outcome {
        if !self.current.1.blank.load(Ordering::SeqCst) {
            self.turn_page(tick);
        }
        Outcome { page: self.current.1.clone(), tick }
    }

    #[cold]
    fn turn_page(&mut self, tick: Tick) {
        let timeline = self.current.1.timeline.clone();
        self.earlier.push_back(std::mem::replace(&mut self.current, (tick, Page::new(timeline))));
        self.forget_completed_pages();
    }

    fn forget_completed_pages(&mut self) {
        let oldest = self.current.1.timeline.completed() + 1;
        while !self.earlier.is_empty() && self.earlier.get(1).unwrap_or(&self.current).0 <= oldest {
            self.earlier.pop_front();
        }
    }

    /// Lets go of the failures of completed ticks, whose causes may hold arrays. `issued` is the last
    /// tick that has been opened.
    pub fn tidy(&mut self, issued: Tick) {
        match self.current.1.blank.load(Ordering::SeqCst) {
            true => self.forget_completed_pages(),
            false => self.turn_page(issued + 1),
        }
    }

    /// Brings `outcome` up to `newest`, which this ledger just opened. On the same page, that
    /// touches no reference count.
    #[inline]
    pub fn assign(outcome: &mut Option<Outcome>, newest: &Outcome) {
        match outcome {
            Some(outcome) if Arc::ptr_eq(&outcome.page, &newest.page) => outcome.tick = newest.tick,
            _ => *outcome = Some(newest.clone()),
        }
    }

    /// The outcome of a tick. One that has completed may have been forgotten.
    pub fn find(&self, tick: Tick) -> Option<Outcome> {
        let (_, page) = if tick >= self.current.0 {
            &self.current
        } else {
            &self.earlier
                [self.earlier.partition_point(|(first, _)| *first <= tick).checked_sub(1)?]
        };
        Some(Outcome { page: page.clone(), tick })
    }
}
