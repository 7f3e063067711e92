//! Turns Vulkan's result codes into the runtime's errors.

use ash::vk;
use ebbtide_runtime_core::{Error, ErrorKind};

/// Returns a function, for `map_err`, that turns a failure of the Vulkan command `call` into an
/// error. The kind matters: after `OutOfMemory` the engine frees memory and tries again.
pub(crate) fn failed(call: &'static str) -> impl Fn(vk::Result) -> Error {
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
