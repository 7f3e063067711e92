#![doc = include_str!("../README.md")]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

// `support` builds on `contract`, and `contract` on `time`. Three imports go the other way, all
// from `time`: a wait returns a `contract::Error`, a failed future asks the `contract::observer` to
// explain a lack of memory, and waits and workers ask `support::process` about forks and the exit.
pub mod contract;
pub mod support;
pub mod time;

// Shorter paths to the contents of the three modules. Released code uses them, so they must stay.
pub use contract::{
    BoxError, Bytes, Call, CallbackRole, DType, DeviceInfo, Element, Error, ErrorKind, HostArray,
    HostCallback, MemoryId, MemoryInfo, MemoryKind, MemoryStats, Plain, PlatformInfo, RawMemory,
    Reach, Result, Scalar, ValueType, catch_panic, client, compiler, driver, executable, kernel,
    module, observer, replay,
};
pub use support::{ForeignException, HostSlab, Unobserved, batching, process, wire};
pub use time::{
    ExternalTimeline, Failure, Frontier, Future, Ledger, Notify, Offloaded, Outcome, Point,
    Promise, Tick, Timeline, TimelineOwner, Until, Watch, Workers, after, check_interrupt,
    deadline_after, interruptible, notify_all, scope, sync, wait_any, wait_any_or,
};
