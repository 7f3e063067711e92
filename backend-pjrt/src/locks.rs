//! The kind of lock that guards a client's state.
//!
//! Note [Locks and fork]: these are `parking_lot`'s locks, whose waiting threads share one table in
//! the process. A `fork` can copy that table in the middle of a change, so a child must not use
//! them. A child of a process that has loaded a plugin does not:
//!
//! - It cannot open a plugin, start a client or compile, since `library::check_process` fails
//!   first.
//! - The facade neither uses nor drops the clients, streams, arrays, exports and loaded executables
//!   that the child inherits.
//! - Modules and topologies reach the plugin's objects only through `Offloaded`, which leaks its
//!   value in a child. Futures use only the locks of `ebbtide-runtime-core`.
//!
//! A child that was forked before any plugin was loaded may load one, and then does use these
//! locks. Its table is intact as long as no other code in the parent was waiting in `parking_lot`.

pub(crate) use ebbtide_runtime_core::sync::Rank;
pub(crate) use ebbtide_runtime_core::sync::parking::Mutex;
