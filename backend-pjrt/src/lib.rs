#![doc = include_str!("../README.md")]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

// The code map. Modules are listed in layers from the bottom up, and each imports only from its own
// layer and earlier ones, never in a circle. The C declarations are in `ebbtide-pjrt-sys`.

// 1. Code that needs no plugin: reading a module's text and XLA's messages, and ordering work.
mod locks;
#[doc(hidden)]
pub mod order;
mod outline;
mod proto;
mod source;
mod text;
mod tokens;
mod types;

// 2. Calling a plugin: its table of functions, its events, and loading its library.
mod api;
mod event;
mod ffi_extension;
mod library;
mod named_values;

// 3. The plugin's own client, which the objects of the later layers share and keep alive.
mod session;

// 4. Arrays: their bytes, the buffers that order the uses of those, and the streams that use them.
mod buffer;
mod storage;
mod stream;

// 5. Programs: the plugin's executables, compiled modules, their host callbacks, and running them.
mod callbacks;
mod compiler;
mod executable;
mod execution;
mod module;
mod plugin_executable;

// 6. The public entry points, which put the rest together.
mod client;
mod plugin;

pub use client::PjrtClient;
#[doc(hidden)]
pub use ebbtide_pjrt_sys as sys;
pub use module::deserialize;
pub use plugin::Plugin;
