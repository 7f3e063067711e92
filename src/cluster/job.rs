//! A client's place in a job: the queue in which its exchanges wait to run, and how it leaves.
//!
//! Note [Order of exchanges]: the processes pair their exchanges by position, so each must run them
//! one at a time and in the order of the calls, even if those are on different streams. An exchange
//! waits for the previous exchange and for its own inputs, which were issued before it was queued.
//! Like any other command it therefore waits only for earlier work, and cannot close a cycle. The
//! last exchange of all is the one that leaves. It tells a process that is waiting in an exchange
//! that this one will not come.

use std::sync::Arc;
use std::{fmt, mem};

use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{Point, Promise, Until, Workers, after, ensure, scope};

use super::exchange::Link;
use super::{Cluster, SingleProcess};
use crate::{Future, Result};

const MAX_PROCESSES: usize = 1 << 20;

/// A client's handle to its job. Dropping it starts to leave the job.
pub(crate) struct Job {
    membership: Membership,
    pub(crate) process_index: usize,
    pub(crate) process_count: usize,
}

/// A client's place in a job, through which its [`Cluster`] can make it leave. It does not keep the
/// client alive.
#[derive(Clone)]
pub struct Membership(Arc<Shared>);

struct Shared {
    workers: Workers,
    queue: Mutex<ExchangeQueue>,
    /// The exchange that is running takes the link out, and puts it back when it ends. That way no
    /// lock is held while the cluster's code runs.
    link: Mutex<Option<Link>>,
}

/// The exchanges form a chain in which each waits for the previous one, so only the end is kept.
struct ExchangeQueue {
    /// The future of the exchange that was queued last.
    last: Future,
    /// Whether the exchange that leaves the job has been queued. No other may follow it.
    leaving: bool,
}

/// A place in the queue, for an exchange that has yet to be [scheduled](Shared::schedule).
struct Place {
    /// To be finished when the exchange has ended.
    promise: Promise,
    /// What the exchange waits for: the previous exchange, and its own inputs.
    earlier: Vec<Point>,
}

/// The result of a queued exchange, which is there once `future` is ready.
pub(super) struct Pending<R> {
    /// This future never fails. An error is stored in `result` instead, so that it is reported
    /// once, by whoever takes it.
    pub(super) future: Future,
    result: Arc<Mutex<Option<Result<R>>>>,
}

impl<R> Pending<R> {
    /// Waits for the exchange and returns its result. Call this only once.
    pub(super) fn take(&self) -> Result<R> {
        self.future.wait()?;
        self.result.lock().take().expect("it is set before the future is ready, and taken once")
    }
}

fn points(future: &Future) -> impl Iterator<Item = Point> {
    // SAFETY: this module only waits on the points' timelines, and never advances them.
    unsafe { future.points() }
}

impl Job {
    /// Takes over `cluster`. Nothing is exchanged with the other processes yet.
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
        // Start the threads now, while failing is still easy. Later, the other processes depend on
        // every exchange running.
        workers.reserve()?;
        // `joining` may ask to leave at once, before the link exists. So the queue starts with this
        // promise, which is finished only when the link is in place.
        let linked = Promise::new(&workers, &[]);
        let queue = ExchangeQueue { last: linked.future(), leaving: false };
        let queue = Mutex::new(Rank::Stream, queue);
        let link = Mutex::new(Rank::Leaf, None);
        let membership = Membership(Arc::new(Shared { workers: workers.clone(), queue, link }));
        cluster.joining(membership.clone());
        let link = Link::new(cluster, process_index, process_count, workers);
        *membership.0.link.lock() = Some(link);
        linked.finish(Ok(()));
        Ok(Self { membership, process_index, process_count })
    }

    /// The job of a client that was built without a cluster.
    pub(crate) fn single_process() -> Result<Self> {
        Self::new(Box::new(SingleProcess))
    }

    /// Has a worker run `exchange`, after all the exchanges queued so far and once `inputs` is
    /// ready. It runs even if `inputs` has failed. See Note [Order of exchanges].
    pub(super) fn queue<R: Send + 'static>(
        &self,
        inputs: &Future,
        exchange: impl FnOnce(&mut Link) -> Result<R> + Send + 'static,
    ) -> Result<Pending<R>> {
        let shared = &self.membership.0;
        shared.workers.generation().check()?;
        let mut queue = shared.queue.lock();
        ensure!(!queue.leaving, Closed, "this client has left its job");
        let place = shared.reserve_place(&mut queue, inputs);
        drop(queue);
        let future = place.promise.future();
        let result = Arc::new(Mutex::new(Rank::Leaf, None));
        let slot = result.clone();
        shared.schedule(place, move |link| {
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
    /// Adds an exchange to the end of the queue. The caller must release the queue's lock and then
    /// [`schedule`](Self::schedule) the place, or no later exchange will ever run.
    fn reserve_place(&self, queue: &mut ExchangeQueue, inputs: &Future) -> Place {
        let earlier: Vec<_> = points(&queue.last).chain(points(inputs)).collect();
        let promise = Promise::new(&self.workers, &earlier);
        queue.last = promise.future();
        Place { promise, earlier }
    }

    /// Has a worker run `exchange` once all that its place waits for has ended, whether or not that
    /// has succeeded. The caller must hold no lock.
    fn schedule(
        self: &Arc<Self>,
        Place { promise, earlier }: Place,
        exchange: impl FnOnce(&mut Link) + Send + 'static,
    ) {
        let shared = self.clone();
        // Work that the exchange waits for must not be left sitting in a batch.
        earlier.iter().for_each(|point| point.timeline().hasten(point.tick()));
        after(&earlier, Until::Settled, move || {
            shared.workers.clone().spawn(move || {
                let mut link =
                    shared.link.lock().take().expect("the previous exchange has put it back");
                // Naming the point lets a wait in the cluster's code see that it would deadlock.
                scope::as_task(Some(&promise.point()), || exchange(&mut link));
                *shared.link.lock() = Some(link);
                promise.finish(Ok(()));
            });
        });
    }
}

impl Membership {
    /// Makes the client leave the job. New collectives are refused, those that are queued still
    /// run, and then the other processes are told. Closing or dropping the client does the same.
    ///
    /// The future is ready once every other process has heard, which it does at its next collective
    /// or when it leaves too, and the cluster has been dropped.
    pub fn leave(&self) -> Future {
        let shared = &self.0;
        // A forked child is not part of the job, and must not take the parent's locks.
        if !shared.workers.generation().is_current() {
            return Future::ready();
        }
        let mut queue = shared.queue.lock();
        let first = !mem::replace(&mut queue.leaving, true);
        let last_place = first.then(|| shared.reserve_place(&mut queue, &Future::ready()));
        let left = queue.last.clone();
        drop(queue);
        last_place.into_iter().for_each(|place| shared.schedule(place, Link::leave));
        left
    }

    /// Whether the client has finished [leaving](Self::leave). Unlike `leave`, this starts nothing.
    pub fn has_left(&self) -> bool {
        !self.0.workers.generation().is_current() || {
            let queue = self.0.queue.lock();
            queue.leaving && queue.last.is_ready()
        }
    }
}

impl fmt::Debug for Membership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Membership")
    }
}
