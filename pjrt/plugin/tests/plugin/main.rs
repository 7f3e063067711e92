//! Tests of the plugin on the CPU. Most load its shared library with Ebbtide's own PJRT backend.
//! Those in `c_api` call the table directly, for what that backend never asks.

mod c_api;
mod conformance;
mod execution;
mod host;
mod support;
