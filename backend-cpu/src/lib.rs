// Code map. Each module imports only those that are listed after it.
//
// - `driver`: `CpuDriver` and `CpuQueue`, through which the engine calls this crate. Start here.
// - `queue`: a stream's thread, which runs commands in order.
// - `batch_kernels`: keeps the kernels of queued launches alive.
// - `parallel`: runs one launch, on the stream's thread alone or on several.
// - `c/`: compiles C source with the system's compiler, and loads the result as a kernel.
// - `closure`: makes a kernel from a typed Rust closure.
// - `kernel`: `HostKernel`, which every kind of kernel becomes.
// - `speed`: learns which of a kernel's launches are too short to gain from more threads.
// - `pages`: slabs that grow and shrink by the page, on Linux.

#![doc = include_str!("../README.md")]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

mod batch_kernels;
mod c;
mod closure;
mod driver;
mod kernel;
#[cfg(target_os = "linux")]
mod pages;
mod parallel;
mod queue;
mod speed;

pub use c::compiler_for;
pub use closure::KernelFn;
pub use driver::{CpuDriver, CpuOptions, CpuQueue};
pub use ebbtide_runtime_core::HostSlab;
pub use kernel::{CFunction, HostKernel};
