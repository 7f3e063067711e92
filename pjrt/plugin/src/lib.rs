#![doc = include_str!("../README.md")]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

// This comes first, because every other module is written with its macros.
#[macro_use]
mod abi;

mod buffer;
mod callbacks;
mod client;
mod device;
mod error;
mod event;
mod executable;
mod execute;
mod hooks;
mod layout;
mod options;
mod program;
mod proto;
mod table;
mod transfer;
mod types;

use ebbtide_pjrt_sys::Api;

pub use hooks::{Hooks, set_hooks};

/// The plugin's table of functions, which is never freed. A host finds this symbol in the shared
/// library, and a program that links the crate calls it directly.
#[unsafe(no_mangle)]
#[allow(non_snake_case, reason = "PJRT fixes the name")]
pub extern "C" fn GetPjrtApi() -> *const Api {
    table::get()
}
