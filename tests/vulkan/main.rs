//! Tests of the Vulkan backend, under Khronos's validation layer. `cargo xtask test` provides a
//! software driver and the layer.
//!
//! The conformance suite runs twice: with the host accessing device memory directly, as on an
//! integrated GPU, and with transfers staged, as on a discrete one.

mod commands;
mod corrected;
mod devices;
#[path = "../fixtures/mod.rs"]
mod fixtures;
mod graphs;
mod instances;
mod kernels;
mod language;
mod libraries;
mod limits;
#[path = "../printed/mod.rs"]
mod printed;
mod target;

fn run_printed(test: impl FnOnce(&printed::Backend)) {
    let run = target::on_vulkan(|_, stream| {
        let client = stream.client().clone();
        test(&printed::Backend { client, target: ebbtide_kernel::Target::SpirV });
        Ok(())
    });
    run.unwrap();
}

mod direct {
    use crate::target::Vulkan;

    ebbtide_testkit::conformance!(
        Vulkan<false>,
        [no_aliasing, exports, limits, device_loss, library_calls, clock, timed_library_calls]
    );
}

mod staged {
    use crate::target::Vulkan;

    ebbtide_testkit::conformance!(
        Vulkan<true>,
        [no_aliasing, exports, limits, device_loss, library_calls, clock, timed_library_calls]
    );
}
