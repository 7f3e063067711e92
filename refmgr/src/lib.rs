#![doc = include_str!("../README.md")]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

mod door;
mod drainer;
mod held;
mod lane;
mod lanes;
mod manager;
mod seat;
mod signal;
mod sync;

pub use door::{Door, Inside};
pub use drainer::Drainer;
pub use held::Held;
pub use manager::{Anywhere, RefManager, Release};
