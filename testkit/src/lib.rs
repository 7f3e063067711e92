#![doc = include_str!("../README.md")]

// The models need none of it, and are built again for each mutant.
#[cfg(not(ebbtide_loom))]
pub mod conformance;
mod graphs;
mod sim;
mod threads;
mod tools;

pub use sim::{Fault, Sim, SimDriver, SimOptions};
pub use threads::Threads;
pub use tools::{Gate, PATIENCE, TIMEOUT, eventually, release_soon};
#[doc(hidden)]
pub use {
    graphs::RandomGraph,
    tools::{Tracked, alone, assert_fails, in_child, on_drop},
};
