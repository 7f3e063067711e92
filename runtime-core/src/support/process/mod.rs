//! What the runtime must know about its process, and how it avoids disturbing that process.
//!
//! Ebbtide is a library in someone else's program, which may fork or exit while work is in flight.
//!
//! | Event | The danger | The tool |
//! |---|---|---|
//! | `fork` | The child inherits handles whose threads are gone, and whose locks may be held for ever | [`Generation`], [`Uninherited`], [`ProcessLock`] |
//! | `exit` | A native library's exit handlers destroy it while a runtime thread is still inside it | [`NativeCall`], [`is_exiting`] |
//! | Loading a library | The library changes the floating-point mode | [`keeping_float_mode`] |
//! | Loading a file, such as a cached kernel | Another user has planted it | [`owns`] |
//! | Callbacks wait for an interpreter's lock | The workers look blocked, and more are started in vain | [`Queueing`] |
//!
//! A measure that changes how the rest of the process behaves can be switched off by an environment
//! variable, which [`is_switched_on`] reads.

// The statics in this folder are `std`'s atomics and not those of the `sync` shim. The C library's
// fork and exit handlers use them, no model runs those handlers, and loom's atomics cannot be
// statics.

mod exit_hook;
mod float_mode;
mod fork;
mod lock;
mod ownership;
mod queueing;
mod switches;

pub(crate) use exit_hook::read_exit_wait_switch;
pub use exit_hook::{NativeCall, is_exiting};
pub use float_mode::keeping_float_mode;
pub use fork::{Generation, Uninherited};
pub use lock::{ProcessLock, ProcessLockGuard};
pub use ownership::owns;
pub use queueing::Queueing;
pub use switches::{is_switched_on, parse_flag};
