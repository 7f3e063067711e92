//! Tests of the PJRT backend, on XLA's CPU plugin. `cargo xtask test` installs that plugin, and
//! names it `xla-cpu` in `PJRT_NAMES_AND_LIBRARY_PATHS`. The tests in `header` also need XLA's FFI
//! header, and those in `cuda` need XLA's CUDA plugin.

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
