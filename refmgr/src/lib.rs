#![doc = include_str!("../README.md")]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

// `manager` is the place to start reading. A manager keeps its items in a `queue_table`, which has
// one `queue` for each `producer_id`, and its `signal` decides when a collect is due.
mod drainer;
mod keep_alive;
mod manager;
mod producer_id;
mod queue;
mod queue_table;
mod shutdown_gate;
mod signal;
mod sync;

pub use drainer::Drainer;
pub use keep_alive::KeepAlive;
pub use manager::{Anywhere, RefManager, Release};
pub use shutdown_gate::{GateGuard, ShutdownGate};
// The names under which these types were first released.
pub use {
    keep_alive::KeepAlive as Held,
    shutdown_gate::{GateGuard as Inside, ShutdownGate as Door},
};
