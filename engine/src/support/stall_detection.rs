//! Waiting for a stream only as long as it gets on.
//!
//! Waiting for the best memory is better than moving the next best, unless the wait is long. Nothing
//! tells a stalled stream from a slow one, so one that finishes nothing for a while counts as stalled
//! until it does. That only ever decides which memory moves, never whether a move is safe.

use std::slice;
use std::time::Duration;

use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{ErrorKind, Frontier, Point, Result, deadline_after, wait_any};

const STALL_TIMEOUT: Duration = Duration::from_millis(100);

/// For each timeline that is stalled, the tick that it is stuck on.
pub(crate) struct StallDetector(Mutex<Frontier>);

impl Default for StallDetector {
    fn default() -> Self {
        Self(Mutex::new(Rank::Leaf, Frontier::new()))
    }
}

impl StallDetector {
    /// Whether an unfinished point is not worth a brief wait.
    pub(crate) fn is_stalled(&self, point: &Point) -> bool {
        let mut stuck = self.0.lock();
        stuck.prune();
        point.is_quarantined() || stuck.iter().any(|it| it.is_on(point.timeline()))
    }

    /// Waits a while for any of `points`. Work that is behind the caller counts as stalled at once.
    pub(crate) fn wait_briefly(&self, points: &[Point]) -> Result<()> {
        let next = |point: &Point| point.timeline().point(point.timeline().completed() + 1);
        let next: Frontier = points.iter().map(next).collect();
        // A model must not depend on the time.
        match wait_any(points, deadline_after(STALL_TIMEOUT).filter(|_| !cfg!(ebbtide_loom))) {
            Err(error) if matches!(error.kind(), ErrorKind::Timeout | ErrorKind::WouldDeadlock) => {
                self.0.lock().join(&next);
                Ok(())
            }
            result => result,
        }
    }

    /// Waits until each of `points` has completed or is stalled.
    pub(crate) fn wait_unless_stalled(&self, points: &[Point]) -> Result<()> {
        for point in points {
            while !point.is_complete() && !self.is_stalled(point) {
                self.wait_briefly(slice::from_ref(point))?;
            }
        }
        Ok(())
    }
}
