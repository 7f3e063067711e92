//! Small, self-contained parts that the runtime and its buffers are built from. None of them knows
//! a stream, a buffer or the runtime.

mod movable_buffers;
mod move_lock;
mod move_stats;
mod points;
mod sharing;
mod slabs;
mod stall_detection;
mod usage;

pub(crate) use self::movable_buffers::MovableBuffers;
pub(crate) use self::move_lock::{MoveGuard, MoveLock};
pub(crate) use self::move_stats::MoveStats;
pub(crate) use self::points::points_of;
pub(crate) use self::sharing::Sharing;
pub(crate) use self::slabs::Slabs;
pub(crate) use self::stall_detection::StallDetector;
pub(crate) use self::usage::Usage;
