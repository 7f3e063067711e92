//! The Vulkan backend under the validation layer. `cargo xtask test` provides a driver and the layer.

mod commands;
#[path = "../fixtures/mod.rs"]
mod fixtures;
mod graphs;
mod kernels;
mod target;

mod direct {
    use crate::target::Vulkan;

    ebbtide_testkit::conformance!(Vulkan<false>, [no_aliasing, exports, device_loss]);
}

mod staged {
    use crate::target::Vulkan;

    ebbtide_testkit::conformance!(Vulkan<true>, [no_aliasing, exports, device_loss]);
}
