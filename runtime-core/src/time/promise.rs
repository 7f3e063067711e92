//! One-shot completions.

use crate::contract::{BoxError, Error, Result, catch_panic};
use crate::error;
use crate::time::{Failure, Future, Outcome, Point, Timeline, Until, Workers, after, scope};

/// The completing side of one piece of work that belongs to no stream: a timeline with one tick.
/// Dropped unfinished, it fails its future as cancelled.
#[derive(Debug)]
pub struct Promise(Outcome);

impl Promise {
    /// A promise that will be finished only after `after`. Declaring that lets a callback which
    /// waits for it, and which it depends on, get an error instead of a deadlock.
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

    /// Its point, with the means to fail it ahead of time.
    #[doc(hidden)]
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

    /// Gives it the fate of `points`: it completes after them, or is lost and then stopped with one
    /// of them. Call it under no lock.
    #[doc(hidden)]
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
    /// Runs the host callback that this point stands for on the current thread, a worker, and turns
    /// its error or panic into the point's failure.
    pub fn run_callback(&self, callback: impl FnOnce() -> Result<(), BoxError>) -> Result<()> {
        let workers = self.timeline().workers();
        scope::as_task(Some(self), || workers.run_callback("a host callback", callback))
    }
}

impl Workers {
    /// Runs a host callback on the current thread, one of these, and turns its error or panic into a
    /// failure that has its `name`.
    pub fn run_callback<R>(
        &self,
        name: &str,
        callback: impl FnOnce() -> Result<R, BoxError>,
    ) -> Result<R> {
        catch_panic(|| callback().map_err(|cause| Error::from_callback(name, cause, self)))
            .unwrap_or_else(|panic| Err(error!(CallbackFailed, "{name} panicked: {panic}")))
    }
}
