//! Deciding whether a stream is worth waiting for when memory is short.
//!
//! Waiting for a pending free, or for the best buffer to spill, is better than moving the next best
//! buffer, unless the wait is long. Nothing tells a stalled stream from a slow one. So a stream
//! that finishes nothing during a brief wait counts as *stalled* until it finishes something. This
//! only ever decides which memory moves, never whether a move is safe.

use std::slice;
use std::time::Duration;

use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{ErrorKind, Frontier, Point, Result, deadline_after, wait_any};

/// The length of a brief wait.
const STALL_TIMEOUT: Duration = Duration::from_millis(100);

/// For each stalled timeline, the tick that it is stuck on.
pub(crate) struct StallDetector(Mutex<Frontier>);

impl Default for StallDetector {
    fn default() -> Self {
        Self(Mutex::new(Rank::Leaf, Frontier::new()))
    }
}

impl StallDetector {
    /// Whether the unfinished `point` is on a timeline that is stalled or lost, and so is not worth
    /// a brief wait.
    pub(crate) fn is_stalled(&self, point: &Point) -> bool {
        let mut stuck = self.0.lock();
        stuck.prune();
        point.is_quarantined() || stuck.iter().any(|it| it.is_on(point.timeline()))
    }

    /// Waits up to `STALL_TIMEOUT` for any of `points`. If none completes, each of their timelines
    /// counts as stalled until its next tick does. If the work is itself waiting for the caller, it
    /// counts as stalled at once.
    pub(crate) fn wait_briefly(&self, points: &[Point]) -> Result<()> {
        let next = |point: &Point| point.timeline().point(point.timeline().completed() + 1);
        let next: Frontier = points.iter().map(next).collect();
        // A loom model must not depend on the time, so there the wait has no deadline.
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
