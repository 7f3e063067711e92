#![doc = include_str!("../README.md")]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

mod adapter;
mod device;
mod driver;
mod instance;
mod kernel;
mod memory;
mod probe;
mod queue;
mod shader;

use ash::vk;
use ebbtide_runtime_core::{Error, ErrorKind};

pub use driver::{VulkanDriver, VulkanOptions};
pub use kernel::VulkanKernel;
pub use memory::VulkanSlab;
#[doc(hidden)]
pub use probe::Probe;
pub use queue::{VulkanQueue, VulkanRecording};
pub use shader::compiler_for;

/// Turns the result of the Vulkan command `call` into an error of the right kind.
fn failed(call: &'static str) -> impl Fn(vk::Result) -> Error {
    move |result| {
        let kind = match result {
            vk::Result::ERROR_DEVICE_LOST => ErrorKind::DeviceLost,
            vk::Result::ERROR_OUT_OF_HOST_MEMORY
            | vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
            | vk::Result::ERROR_TOO_MANY_OBJECTS => ErrorKind::OutOfMemory,
            _ => ErrorKind::Driver,
        };
        Error::new(kind, format!("{call} failed with {result:?}"))
    }
}
