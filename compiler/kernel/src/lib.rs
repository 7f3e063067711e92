#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

// The IR, and what simplifies it while it is built.
mod body;
mod fold;
mod ir;
mod linear;
mod prune;
mod range;

// The builder. It writes StableHLO's operations, for every dtype, in terms of the IR's few.
mod accumulator;
mod builder;
mod convert;
mod float;
mod format;
mod fours;
mod integer;
mod maths;
mod matrix;
mod memory;
mod subgroup;
mod value;

// The finished kernel, and its printers.
mod kernel;
mod print;

pub use accumulator::Accumulator;
pub use builder::Builder;
pub use ebbtide_runtime_core::DType;
pub use kernel::{Kernel, Launch, Target};
pub use matrix::Matrix;
pub use memory::{Array, Variable, storage_dtype};
pub use value::{Operand, Value};
