//! The kind of lock that guards a client's state.
//!
//! They are `parking_lot`'s, which a forked child must not inherit and use. A child of a process
//! that has loaded a plugin never does:
//!
//! - It cannot open a plugin, start a client or compile, since `library::check_process` fails
//!   first.
//! - The facade neither uses nor drops the clients, streams, arrays, exports and loaded executables
//!   that the child inherits.
//! - Modules and topologies reach the plugin's objects only through `Offloaded`, which leaks its
//!   value in a child. Futures use only the locks of `ebbtide-runtime-core`.
//!
//! A child that was forked before any plugin was loaded may load one. Note [parking_lot and fork]
//! in `ebbtide-runtime-core` says how its own locks are safe.

pub(crate) use ebbtide_runtime_core::sync::Rank;
pub(crate) use ebbtide_runtime_core::sync::parking::Mutex;
