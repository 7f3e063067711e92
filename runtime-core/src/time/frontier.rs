//! Points on timelines, and frontiers, which are the sets of points that memory waits for.

use std::sync::Arc;
use std::time::Instant;
use std::{fmt, ops, slice};

use smallvec::SmallVec;

use crate::contract::Result;
use crate::time::{Notify, Promise, Tick, Timeline, Until, Watch, Workers, wait_any};

/// A tick on a timeline. It stands for the work at that tick, and for all earlier work on the
/// timeline.
#[derive(Clone)]
pub struct Point {
    timeline: Arc<Timeline>,
    tick: Tick,
}

impl Point {
    #[inline]
    pub(crate) fn new(timeline: Arc<Timeline>, tick: Tick) -> Self {
        Self { timeline, tick }
    }

    /// The timeline that the point lies on.
    #[inline]
    pub fn timeline(&self) -> &Arc<Timeline> {
        &self.timeline
    }

    /// The point's position on its timeline.
    #[inline]
    pub fn tick(&self) -> Tick {
        self.tick
    }

    /// Whether it lies on `timeline`.
    #[inline]
    pub fn is_on(&self, timeline: &Timeline) -> bool {
        std::ptr::eq(&*self.timeline, timeline)
    }

    /// Whether its work can no longer touch memory.
    #[inline]
    pub fn is_complete(&self) -> bool {
        self.timeline.is_complete(self.tick)
    }

    /// Whether it has completed or its device is lost.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.timeline.is_settled(self.tick)
    }

    /// Whether its device was lost before it completed, and has not been destroyed yet.
    pub fn is_quarantined(&self) -> bool {
        // The order of the two checks matters. The other way round, a point that completed between
        // them would look lost.
        self.is_settled() && !self.is_complete()
    }

    /// Registers `waiter`, to be notified once when the point is reached in the sense of `until`.
    /// If it has been reached already, this returns `None` and the waiter is never notified.
    #[must_use]
    pub fn watch(&self, until: Until, waiter: Arc<dyn Notify>) -> Option<Watch> {
        self.timeline.watch(self.tick, until, waiter)
    }

    /// Blocks until it completes. Fails as [`wait_any`] does, or if the device is lost.
    pub fn wait(&self, deadline: Option<Instant>) -> Result<()> {
        wait_any(slice::from_ref(self), deadline)?;
        self.timeline.loss(self.tick).map_or(Ok(()), Err)
    }
}

impl fmt::Debug for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:p}@{}", self.timeline, self.tick)
    }
}

/// The latest point of each of some timelines. It describes a set of work, such as all the uses of
/// a buffer, with one point for each timeline. It dereferences to the slice of those points.
#[derive(Clone, Debug, Default)]
pub struct Frontier(SmallVec<[Point; 2]>);

impl Frontier {
    /// The frontier of no work.
    #[inline]
    pub const fn new() -> Self {
        Self(SmallVec::new_const())
    }

    /// Extends the frontier to `tick` of `timeline`.
    #[inline(always)]
    pub fn raise(&mut self, timeline: &Arc<Timeline>, tick: Tick) {
        match self.0.iter_mut().find(|point| point.is_on(timeline)) {
            Some(point) => point.tick = point.tick.max(tick),
            None => self.add_timeline(timeline, tick),
        }
    }

    #[inline(never)]
    fn add_timeline(&mut self, timeline: &Arc<Timeline>, tick: Tick) {
        self.0.push(timeline.point(tick));
    }

    /// Extends the frontier to each of `points`.
    #[inline]
    pub fn join(&mut self, points: &[Point]) {
        points.iter().for_each(|point| self.raise(&point.timeline, point.tick));
    }

    /// Whether reaching this frontier implies reaching `point`.
    #[inline]
    pub fn covers(&self, point: &Point) -> bool {
        self.0.iter().any(|ours| ours.is_on(&point.timeline) && ours.tick >= point.tick)
    }

    /// Keeps only the points that `keep` accepts.
    #[inline(always)]
    pub fn retain(&mut self, mut keep: impl FnMut(&Point) -> bool) {
        // Most calls keep every point, and only look.
        if let Some(first) = self.0.iter().position(|point| !keep(point)) {
            self.0.remove(first);
            let mut earlier = 0..first;
            self.0.retain(|point| earlier.next().is_some() || keep(point));
        }
    }

    /// Takes out one of the points. It is hidden because it only spares the pool a reference count.
    #[inline]
    #[doc(hidden)]
    pub fn pop(&mut self) -> Option<Point> {
        self.0.pop()
    }

    /// Drops the points that have completed.
    #[inline]
    pub fn prune(&mut self) {
        self.retain(|point| !point.is_complete());
    }

    /// [Prunes](Self::prune) the frontier, and keeps it short when it gains a timeline at every
    /// step.
    ///
    /// Each [`Promise`] has a timeline of its own, so a buffer that is read on the host again and
    /// again would collect points without bound. Once there are 16 such points, they are replaced
    /// by one that completes after them all. This may be called under a lock.
    pub fn condense(&mut self, workers: &Workers) {
        const MANY: usize = 16;
        self.prune();
        if self.0.len() < MANY {
            return;
        }
        let is_one_shot = |point: &Point| point.tick == 1 && point.timeline.owner().is_none();
        let one_shots: Vec<_> = self.0.iter().filter(|it| is_one_shot(it)).cloned().collect();
        if one_shots.len() >= MANY {
            self.retain(|point| !one_shots.iter().any(|it| it.is_on(&point.timeline)));
            let all = Promise::new(workers, &one_shots);
            self.0.push(all.point());
            // `follow` must run under no lock, and the caller may hold one.
            workers.spawn(move || all.follow(one_shots));
        }
    }

    /// Whether every point has completed.
    #[inline]
    pub fn is_complete(&self) -> bool {
        self.0.iter().all(Point::is_complete)
    }
}

impl ops::Deref for Frontier {
    type Target = [Point];

    #[inline]
    fn deref(&self) -> &[Point] {
        &self.0
    }
}

impl From<Point> for Frontier {
    #[inline]
    fn from(point: Point) -> Self {
        let mut frontier = Self::new();
        frontier.0.push(point);
        frontier
    }
}

impl FromIterator<Point> for Frontier {
    fn from_iter<I: IntoIterator<Item = Point>>(points: I) -> Self {
        let mut frontier = Self::new();
        points.into_iter().for_each(|point| frontier.raise(&point.timeline, point.tick));
        frontier
    }
}
