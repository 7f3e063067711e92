//! Acting when several points have been reached.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::time::sync::{Mutex, Rank};
use crate::time::{Notify, Point, Until};

/// Calls `action` once all of `points` are reached: here and now, or on the thread that sees the
/// last of them. So it must not block or run user code, and the caller must hold no lock.
pub fn after(points: &[Point], until: Until, action: impl FnOnce() + Send + 'static) {
    let rest = Mutex::new(Rank::Leaf, (points.iter().cloned().collect(), Some(action)));
    Arc::new(After { until, rest }).notify();
}

struct After<F> {
    until: Until,
    rest: Mutex<(SmallVec<[Point; 2]>, Option<F>)>,
}

impl<F: FnOnce() + Send + 'static> Notify for After<F> {
    fn notify(self: Arc<Self>) {
        loop {
            let mut rest = self.rest.lock();
            let Some(point) = rest.0.pop() else {
                let action = rest.1.take();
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
