//! A client's place in a job: its exchanges run one at a time, in the order of the calls.
//!
//! Note [Turns]: an exchange follows the one before it, and work that was issued before it took its
//! turn. So it waits only for what is earlier, like any command. The last turn is the farewell, which
//! tells a process that is waiting in an exchange that this one will not come.

use std::sync::Arc;
use std::{fmt, mem};

use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{Point, Promise, Until, Workers, after, ensure, scope};

use super::exchange::Link;
use super::{Alone, Cluster};
use crate::{Future, Result};

const MAX_PROCESSES: usize = 1 << 20;

/// Dropping it starts to leave the job.
pub(crate) struct Job {
    membership: Membership,
    pub(crate) process_index: usize,
    pub(crate) process_count: usize,
}

/// A client's place in a job, as its [`Cluster`] sees it. It does not keep the client alive.
#[derive(Clone)]
pub struct Membership(Arc<Shared>);

struct Shared {
    workers: Workers,
    turns: Mutex<Turns>,
    /// Out for the length of each turn.
    link: Mutex<Option<Link>>,
}

struct Turns {
    last: Future,
    leaving: bool,
}

/// The result of an exchange, which is there once its future is ready.
pub(super) struct Pending<R> {
    /// It never fails, so that whoever takes the result is the only one to report it.
    pub(super) future: Future,
    result: Arc<Mutex<Option<Result<R>>>>,
}

impl<R> Pending<R> {
    pub(super) fn take(&self) -> Result<R> {
        self.future.wait()?;
        self.result.lock().take().expect("it is set before the future is ready, and taken once")
    }
}

fn points(future: &Future) -> impl Iterator<Item = Point> {
    // SAFETY: the points are only waited for.
    unsafe { future.points() }
}

impl Job {
    pub(crate) fn new(mut cluster: Box<dyn Cluster>) -> Result<Self> {
        let process_index = cluster.process_index();
        let process_count = cluster.process_count();
        ensure!(
            process_index < process_count && process_count <= MAX_PROCESSES,
            InvalidArgument,
            "the cluster says that this is process {process_index} of {process_count}; \
             a job has 1 to {MAX_PROCESSES}"
        );
        let workers = Workers::new();
        workers.reserve()?;
        // The cluster may ask to leave at once, and that has to wait for the link.
        let linked = Promise::new(&workers, &[]);
        let turns = Turns { last: linked.future(), leaving: false };
        let turns = Mutex::new(Rank::Stream, turns);
        let link = Mutex::new(Rank::Leaf, None);
        let membership = Membership(Arc::new(Shared { workers: workers.clone(), turns, link }));
        cluster.joining(membership.clone());
        let link = Link::new(cluster, (process_index, process_count), workers);
        *membership.0.link.lock() = Some(link);
        linked.finish(Ok(()));
        Ok(Self { membership, process_index, process_count })
    }

    /// The job of a client that has joined none.
    pub(crate) fn alone() -> Result<Self> {
        Self::new(Box::new(Alone))
    }

    /// Has a worker run `exchange` in its turn, once `inputs` is ready. See Note [Turns].
    pub(super) fn queue<R: Send + 'static>(
        &self,
        inputs: &Future,
        exchange: impl FnOnce(&mut Link) -> Result<R> + Send + 'static,
    ) -> Result<Pending<R>> {
        let shared = &self.membership.0;
        shared.workers.generation().check()?;
        let mut turns = shared.turns.lock();
        ensure!(!turns.leaving, Closed, "this client has left its job");
        let turn = shared.take_turn(&mut turns, inputs);
        drop(turns);
        let future = turn.0.future();
        let result = Arc::new(Mutex::new(Rank::Leaf, None));
        let slot = result.clone();
        shared.run(turn, move |link| {
            let made = exchange(link);
            *slot.lock() = Some(made);
        });
        Ok(Pending { future, result })
    }

    pub(crate) fn leave(&self) {
        self.membership.leave();
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.leave();
    }
}

impl Shared {
    fn take_turn(&self, turns: &mut Turns, inputs: &Future) -> (Promise, Vec<Point>) {
        let earlier: Vec<_> = points(&turns.last).chain(points(inputs)).collect();
        let promise = Promise::new(&self.workers, &earlier);
        turns.last = promise.future();
        (promise, earlier)
    }

    fn run(
        self: &Arc<Self>,
        (promise, earlier): (Promise, Vec<Point>),
        exchange: impl FnOnce(&mut Link) + Send + 'static,
    ) {
        let shared = self.clone();
        earlier.iter().for_each(|point| point.timeline().hasten(point.tick()));
        after(&earlier, Until::Settled, move || {
            shared.workers.clone().spawn(move || {
                let mut link = shared.link.lock().take().expect("the turn before has put it back");
                scope::as_task(Some(&promise.point()), || exchange(&mut link));
                *shared.link.lock() = Some(link);
                promise.finish(Ok(()));
            });
        });
    }
}

impl Membership {
    /// Refuses new collectives, and tells the other processes once those in the queue have ended. The
    /// future is ready when each of them has heard it, at its next collective or as it leaves too, and
    /// the cluster has been dropped. Closing or dropping the client starts the same.
    pub fn leave(&self) -> Future {
        let shared = &self.0;
        if !shared.workers.generation().is_current() {
            return Future::ready();
        }
        let mut turns = shared.turns.lock();
        let first = !mem::replace(&mut turns.leaving, true);
        let farewell = first.then(|| shared.take_turn(&mut turns, &Future::ready()));
        let left = turns.last.clone();
        drop(turns);
        farewell.into_iter().for_each(|turn| shared.run(turn, Link::leave));
        left
    }

    /// Whether the future of [`leave`](Self::leave) would be ready. This starts nothing.
    pub fn has_left(&self) -> bool {
        !self.0.workers.generation().is_current() || {
            let turns = self.0.turns.lock();
            turns.leaving && turns.last.is_ready()
        }
    }
}

impl fmt::Debug for Membership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Membership")
    }
}
