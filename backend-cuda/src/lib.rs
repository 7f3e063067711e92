#![doc = include_str!("../README.md")]
//!
//! # Code map
//!
//! This crate is a thin driver: `ebbtide-engine` decides what runs when and which memory is reused,
//! and this crate turns the engine's commands into calls of CUDA. In the comments, "CUDA" and "the
//! driver" mean NVIDIA's library, `libcuda`. Each module imports only those before it in this table.
//!
//! | Module | Its job |
//! |---|---|
//! | `api` | Loads `libcuda`, and turns its results into errors |
//! | `adapter` | A GPU's name and limits, which need no context |
//! | `fill` | The kernel for fills with values of 8 and 16 bytes |
//! | `device` | A GPU's primary context, and making it current for a call |
//! | `machine` | The list of GPUs, each of which gets its context at its first use |
//! | `memory`, `pages` | Plain slabs, and slabs that grow by the page |
//! | `options`, `target`, `entry`, `image` | The user's options, and checks of targets and code |
//! | `binary` | A compiled kernel, and its stored format |
//! | `module`, `kernel` | Code that is loaded on a GPU, and the shape of its launches |
//! | `nvrtc` | Finds and runs NVIDIA's compiler for CUDA C++ |
//! | `compiler` | Turns any kind of source into a binary, with or without a GPU |
//! | `platform` | [`CudaDriver`] itself, which owns the machine and the compiler |
//! | `graph` | Replays a sequence of commands as one CUDA graph |
//! | `queue` | Gives commands to a CUDA stream, and reports when they have completed |
//! | `driver` | The `Driver` trait, through which the engine reaches all of the above |
//!
//! To follow a launch, start at `CudaQueue::submit`. To follow a kernel from its source, start at
//! `CudaDriver::load`.
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

mod adapter;
mod api;
mod binary;
mod compiler;
mod device;
mod driver;
mod entry;
mod fill;
mod graph;
mod image;
mod kernel;
mod machine;
mod memory;
mod module;
mod nvrtc;
mod options;
mod pages;
mod platform;
mod queue;
mod target;

pub use compiler::compiler_for;
pub use graph::CudaRecording;
pub use kernel::CudaKernel;
pub use memory::CudaSlab;
#[doc(hidden)]
pub use nvrtc::{Compiled, Nvrtc};
pub use options::CudaOptions;
pub use platform::CudaDriver;
pub use queue::CudaQueue;

// The models in `tests/loom.rs` reach these modules from outside the crate.
#[cfg(ebbtide_loom)]
pub use {graph::instances, queue::events};
