//! The future that users get for each piece of asynchronous work.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{fmt, slice};

use smallvec::SmallVec;

use crate::contract::Result;
use crate::time::scope::Waiting;
use crate::time::{Notify, Outcome, Point, Until, Watch, Workers, after, deadline_after, wait_any};

/// The completion of asynchronous work. Block on it, give it a callback, or `.await` it on any
/// executor. Dropping it cancels nothing.
///
/// In a callback or destructor, a wait or a poll fails with
/// [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock) if the work cannot finish until that callback
/// or destructor returns.
pub struct Future {
    /// The work that the future stands for. Only a join has more than one part.
    parts: SmallVec<[Outcome; 1]>,
    polled: Option<Box<Polled>>,
}

/// What a poll that returned `Pending` has registered. The next poll, or the future's drop,
/// withdraws it.
struct Polled {
    /// The index of the first part that had not settled, which is the one that is watched.
    index: usize,
    watch: Watch,
    /// Keeps a callback that polled recorded as waiting. See Note [Waits-for graph].
    _waiting: Option<Waiting>,
}

impl Future {
    /// A future that has already succeeded.
    #[inline]
    pub fn ready() -> Self {
        Self { parts: SmallVec::new(), polled: None }
    }

    /// A future that is ready when all of `futures` are, which may belong to different clients.
    /// It fails with the first error in their order.
    pub fn join(futures: impl IntoIterator<Item = Future>) -> Self {
        let mut all = Self::ready();
        futures.into_iter().for_each(|future| all.parts.extend(future.parts.iter().cloned()));
        all
    }

    /// Whether a wait would return at once.
    pub fn is_ready(&self) -> bool {
        self.parts.iter().all(Outcome::is_settled)
    }

    /// Blocks until the work has ended, and returns its failure if it had one.
    pub fn wait(&self) -> Result<()> {
        self.wait_until(None)
    }

    /// Like [`wait`](Self::wait), but fails with [`Timeout`](crate::ErrorKind::Timeout) after
    /// `timeout`. The future can be waited on again.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        self.wait_until(deadline_after(timeout))
    }

    fn wait_until(&self, deadline: Option<Instant>) -> Result<()> {
        for part in self.parts.iter().filter(|part| !part.is_settled()) {
            wait_any(slice::from_ref(&part.point()), deadline)?;
        }
        self.result()
    }

    fn result(&self) -> Result<()> {
        self.parts.iter().try_for_each(Outcome::result)
    }

    /// The result of a future that is ready, without counting a failure as shown to the user. So,
    /// unlike after a wait, `synchronize` still reports it. It does not report the loss of a
    /// device.
    pub fn peek(&self) -> Result<()> {
        self.parts.iter().find_map(Outcome::failure).map_or(Ok(()), |it| Err(it.peek()))
    }

    /// Calls `callback` once with the result, on a runtime thread, where it may block and use the
    /// runtime.
    pub fn on_ready(&self, callback: impl FnOnce(Result<()>) + Send + 'static) {
        let workers = self.parts.first().map(|part| part.timeline().workers().clone());
        let workers = workers.unwrap_or_default();
        if let Err(forked) = self.check_generation() {
            return Workers::new().spawn(move || callback(Err(forked)));
        }
        let future = self.clone();
        let points = self.parts.iter().map(Outcome::point).collect::<Vec<_>>();
        points.iter().for_each(|point| point.timeline().hasten(point.tick()));
        after(&points, Until::Settled, move || workers.spawn(move || callback(future.result())));
    }

    /// The points that the future stands for, so that a backend can order its own work after them.
    ///
    /// # Safety
    /// The caller may only read and wait on the points' timelines. It must not issue, complete or
    /// stop their ticks, because the runtime reuses memory as soon as a timeline says that its work
    /// is complete.
    pub unsafe fn points(&self) -> impl Iterator<Item = Point> {
        self.parts.iter().map(Outcome::point)
    }

    fn check_generation(&self) -> Result<()> {
        self.parts.iter().try_for_each(|part| part.timeline().workers().generation().check())
    }

    /// Withdraws the last poll's watch, and returns the index of the part that was watched, or 0 if
    /// there was none.
    #[inline]
    fn unwatch(&mut self) -> usize {
        let Some(polled) = self.polled.take() else { return 0 };
        let index = polled.index;
        let timeline = self.parts[index].timeline();
        if timeline.workers().generation().is_current() {
            timeline.unwatch(polled.watch);
        } else {
            // A forked child must not take the timeline's lock, which dropping this would do.
            std::mem::forget(polled);
        }
        index
    }
}

/// Calls an executor's waker on a worker. A waker is user code, so it must not run on the thread
/// that completes a tick.
struct WakeOnWorker {
    waker: Waker,
    workers: Workers,
}

impl Notify for WakeOnWorker {
    fn notify(self: Arc<Self>) {
        self.workers.clone().spawn(move || self.waker.wake_by_ref());
    }
}

impl std::future::Future for Future {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        for index in self.unwatch()..self.parts.len() {
            let point = self.parts[index].point();
            if point.is_settled() {
                continue;
            }
            let workers = point.timeline().workers();
            workers.generation().check()?;
            point.timeline().hasten(point.tick());
            let _waiting = Waiting::begin(slice::from_ref(&point))?;
            let waiter =
                Arc::new(WakeOnWorker { waker: context.waker().clone(), workers: workers.clone() });
            if let Some(watch) = point.watch(Until::Settled, waiter) {
                self.polled = Some(Box::new(Polled { index, watch, _waiting }));
                return Poll::Pending;
            }
        }
        Poll::Ready(self.result())
    }
}

impl Drop for Future {
    #[inline]
    fn drop(&mut self) {
        self.unwatch();
    }
}

impl Clone for Future {
    fn clone(&self) -> Self {
        Self { parts: self.parts.clone(), polled: None }
    }
}

impl From<Outcome> for Future {
    #[inline]
    fn from(outcome: Outcome) -> Self {
        Self { parts: SmallVec::from_buf([outcome]), polled: None }
    }
}

impl fmt::Debug for Future {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Future").field("ready", &self.is_ready()).finish()
    }
}
