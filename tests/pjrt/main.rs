//! The PJRT backend, on XLA's CPU plugin. `cargo xtask test` installs that, and names it `xla-cpu`
//! in `PJRT_NAMES_AND_LIBRARY_PATHS`. The tests in `cuda` need XLA's CUDA plugin and a GPU.

mod arrays;
mod bad_input;
mod callbacks;
mod conformance;
mod cuda;
mod execution;
mod header;
mod plugins;
mod stored;
mod support;
