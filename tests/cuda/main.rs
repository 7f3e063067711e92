//! The CUDA backend, on the stand-in that `cargo xtask test` provides or on a GPU. The tests share
//! the process's devices, so they run one at a time. Only the stand-in can run those in `stand_in`.

mod compiler;
#[path = "../fixtures/mod.rs"]
mod fixtures;
mod kernels;
mod sharing;
mod stand_in;
mod target;

mod conformance {
    use crate::target::Cuda;

    ebbtide_testkit::conformance!(Cuda, [no_aliasing, exports]);
}

mod two_gpus {
    use crate::target::Cuda;

    ebbtide_testkit::conformance!(only [two_devices] for Cuda);
}
