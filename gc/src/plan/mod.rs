//! Planning a graph's memory: when each temporary is freed, and where it lies until then.

mod occupancy;
mod placement;
mod release;
mod sweep;

pub use self::placement::{Lifetime, Place, Placement};
pub use self::release::{ReleasePlan, Temporary};
