//! Promises, for single pieces of work that belong to no stream, and the running of host callbacks.

use crate::contract::{BoxError, Error, Result, catch_panic};
use crate::error;
use crate::time::{Failure, Future, Outcome, Point, Timeline, Until, Workers, after, scope};

/// The completing side of one piece of work that belongs to no stream: a timeline with one tick.
/// Dropped unfinished, it fails its future as cancelled.
#[derive(Debug)]
pub struct Promise(Outcome);

impl Promise {
    /// Makes a promise. `after` lists the points that its maker will wait for before finishing it.
    ///
    /// The promise does not wait for them itself. But if one of them is a callback, and that
    /// callback waits for the promise, then this list lets the wait fail with `WouldDeadlock`
    /// instead of hanging.
    pub fn new(workers: &Workers, after: &[Point]) -> Self {
        let timeline = Timeline::new(workers);
        if !after.is_empty() {
            timeline.hold(1, after.iter().cloned());
        }
        Self(Outcome::single(timeline))
    }

    /// The point that [`finish`](Self::finish) completes.
    pub fn point(&self) -> Point {
        self.0.point()
    }

    /// The promise's outcome, through which a failure can be recorded before the promise is
    /// finished.
    pub fn outcome(&self) -> &Outcome {
        &self.0
    }

    /// The future that gets the result.
    pub fn future(&self) -> Future {
        self.0.clone().into()
    }

    /// Completes the work. Call it under no lock.
    pub fn finish(self, result: Result<()>) {
        if let Err(error) = result {
            self.0.fail(Failure::new(error));
        }
        self.complete();
    }

    /// Finishes the promise once all of `points` have completed, whether or not their work failed.
    ///
    /// If the device of one of them is lost instead, the promise's timeline is lost too, and counts
    /// as complete only when all the points do. So memory that waits for the promise is as safe as
    /// if it waited for the points. Call it under no lock.
    pub fn follow(self, points: Vec<Point>) {
        after(&points.clone(), Until::Settled, move || {
            let Some(loss) = points.iter().find_map(|it| it.timeline().loss(it.tick())) else {
                return self.finish(Ok(()));
            };
            let timeline = self.0.timeline().clone();
            timeline.lose(&loss);
            after(&points, Until::Complete, move || timeline.stop());
        });
    }

    fn complete(&self) {
        self.0.timeline().unhold(1);
        self.0.timeline().complete(1);
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        if !self.0.is_settled() && self.0.timeline().workers().generation().is_current() {
            self.0.fail(Failure::new(error!(Cancelled, "the work was given up before it ended")));
            self.complete();
        }
    }
}

impl Point {
    /// Runs the host callback that this point stands for, on the current thread, which should be a
    /// worker. Its error or panic is returned as a `CallbackFailed` error, for the caller to
    /// record. A wait inside it for work that depends on this point fails with `WouldDeadlock`.
    pub fn run_callback(&self, callback: impl FnOnce() -> Result<(), BoxError>) -> Result<()> {
        let workers = self.timeline().workers();
        scope::as_task(Some(self), || workers.run_callback("a host callback", callback))
    }
}

impl Workers {
    /// Runs a host callback on the current thread, which should be one of these workers. Its error
    /// or panic is returned as a `CallbackFailed` error whose message starts with `name`.
    pub fn run_callback<R>(
        &self,
        name: &str,
        callback: impl FnOnce() -> Result<R, BoxError>,
    ) -> Result<R> {
        catch_panic(|| callback().map_err(|cause| Error::from_callback(name, cause, self)))
            .unwrap_or_else(|panic| Err(error!(CallbackFailed, "{name} panicked: {panic}")))
    }
}
