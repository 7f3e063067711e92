// Code map. Each module imports only those that are listed after it.
//
// - `driver`: `VulkanDriver`, and the traits through which the engine calls this crate. Start here.
// - `queue/`: turns a stream's commands into command buffers, and submits them.
// - `kernel`: a loaded kernel, its pipelines, and the checks of a launch.
// - `pipeline`: a shader's pipeline on one device.
// - `shader/`: compiles WGSL, GLSL or SPIR-V to a shader and its layout, with no device.
// - `memory`: allocates, frees, reads and writes slabs.
// - `device`: an opened device, its hardware queues, and its loss.
// - `adapter`: which physical devices are usable, and what the driver uses of each.
// - `shader_features`: the optional features that a device offers to shaders.
// - `choices`: which queue families and memory types suit a device, as pure functions.
// - `options`: `VulkanOptions`.
// - `instance`: the loader, the instance and the validation layer.
// - `creation`: the lock under which instances and devices are created and destroyed.
// - `probe`: counters, stalls and planted failures, for tests.
// - `error`: turns Vulkan's result codes into errors.
//
// Once a device is open, the calls that allocate, record, submit, wait or destroy are made under a
// `NativeCall` guard. The exit of the process waits for such calls, and once it has begun no new
// guard can be had. That keeps threads out of a Vulkan driver whose exit handlers are tearing it
// down. A `Drop` that cannot get a guard leaks its object.

#![doc = include_str!("../README.md")]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

mod adapter;
mod choices;
mod creation;
mod device;
mod driver;
mod error;
mod instance;
mod kernel;
mod memory;
mod options;
mod pipeline;
mod probe;
mod queue;
mod shader;
mod shader_features;

pub use driver::VulkanDriver;
pub use kernel::VulkanKernel;
pub use memory::VulkanSlab;
pub use options::VulkanOptions;
#[doc(hidden)]
pub use probe::Probe;
pub use queue::{VulkanQueue, VulkanRecording};
pub use shader::compiler_for;
