//! Acting when several points have been reached.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::time::sync::{Mutex, Rank};
use crate::time::{Notify, Point, Until};

/// Calls `action` once all of `points` have been reached, in the sense of `until`.
///
/// If they all have been, it runs before this returns. Otherwise it runs on the thread that
/// completes the last of them. So `action` must not block or run user code, and the caller must
/// hold no lock.
pub fn after(points: &[Point], until: Until, action: impl FnOnce() + Send + 'static) {
    let rest = Remaining { points: points.iter().cloned().collect(), action: Some(action) };
    let rest = Mutex::new(Rank::Leaf, rest);
    Arc::new(After { until, rest }).notify();
}

/// A waiter that watches one point at a time, and moves on to the next whenever it is notified.
struct After<F> {
    until: Until,
    rest: Mutex<Remaining<F>>,
}

struct Remaining<F> {
    /// The points that have not been watched yet.
    points: SmallVec<[Point; 2]>,
    action: Option<F>,
}

impl<F: FnOnce() + Send + 'static> Notify for After<F> {
    fn notify(self: Arc<Self>) {
        loop {
            let mut rest = self.rest.lock();
            let Some(point) = rest.points.pop() else {
                let action = rest.action.take();
                drop(rest);
                return action.map_or((), |action| action());
            };
            drop(rest);
            if point.watch(self.until, self.clone()).is_some() {
                return;
            }
        }
    }
}
