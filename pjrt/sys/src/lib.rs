#![doc = include_str!("../README.md")]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals, reason = "the C names")]

// This comes first, because every other module is written with its macro.
#[macro_use]
mod declare;

mod buffer;
mod buffer_creation;
mod client;
mod compile;
mod device;
mod distributed;
mod error;
mod event;
mod executable;
mod execution;
mod extension;
pub mod ffi_extension;
mod handle;
#[doc(hidden)]
pub mod layout;
mod memory;
mod plugin;
mod send_recv;
mod shape;
mod table;
mod topology;
mod transfer_manager;
mod versioned;
pub mod xla_ffi;

pub use buffer::*;
pub use buffer_creation::*;
pub use client::*;
pub use compile::*;
pub use device::*;
pub use distributed::*;
pub use error::*;
pub use event::*;
pub use executable::*;
pub use execution::*;
pub use extension::*;
pub use handle::*;
pub use memory::*;
pub use plugin::*;
pub use send_recv::*;
pub use shape::*;
pub use table::*;
pub use topology::*;
pub use transfer_manager::*;
pub use versioned::*;
