//! Tests of the CUDA backend. They run on a GPU, or on the stand-in for the driver (`testkit/cuda`)
//! that `cargo xtask test` provides. Those in the module `stand_in` run only on the stand-in.
//!
//! The tests share the process's devices, so they must run one at a time.

mod capture;
mod compiler;
mod executables;
mod exports;
mod fills;
#[path = "../fixtures/mod.rs"]
mod fixtures;
mod kernels;
mod limits;
#[path = "../printed/mod.rs"]
mod printed;
mod sharing;
mod stand_in;
mod structs;
mod target;

fn run_printed(test: impl FnOnce(&printed::Backend)) {
    let run = target::on_cuda(|client, _| {
        test(&printed::Backend { client: client.clone(), target: ebbtide_kernel::Target::Cuda });
        Ok(())
    });
    run.unwrap();
}

mod conformance {
    use crate::target::Cuda;

    ebbtide_testkit::conformance!(
        Cuda,
        [no_aliasing, exports, limits, library_calls, clock, timed_library_calls]
    );
}

mod two_gpus {
    use crate::target::Cuda;

    ebbtide_testkit::conformance!(only [two_devices] for Cuda);
}
