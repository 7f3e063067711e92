//! Getting from a future to the points that it stands for.

use ebbtide_runtime_core::{Future, Point};

/// The points at which `future` becomes ready.
pub(crate) fn points_of(future: &Future) -> Vec<Point> {
    // SAFETY: the points give access to timelines that the caller must not advance. The engine
    // advances a timeline only through the stream or promise that owns it, never through these.
    unsafe { future.points() }.collect()
}
