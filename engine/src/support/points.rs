//! x

use ebbtide_runtime_core::{Future, Point};

pub(crate) fn points_of(future: &Future) -> Vec<Point> {
    // SAFETY: x
    unsafe { future.points() }.collect()
}
