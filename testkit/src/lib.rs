#![doc = include_str!("../README.md")]

pub mod conformance;
mod graphs;
mod sim;
mod threads;
mod tools;

pub use graphs::RandomGraph;
pub use sim::{Fault, Sim, SimDriver, SimOptions};
pub use threads::Threads;
pub use tools::{
    Gate, PATIENCE, Tracked, alone, assert_fails, eventually, in_child, on_drop, release_soon,
};
