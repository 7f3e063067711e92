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
    module, replay,
};
pub use support::{HostSlab, batching};
pub use time::{
    ExternalTimeline, Frontier, Future, Offloaded, Point, Promise, Tick, Timeline, Workers,
    check_interrupt, interruptible, wait_any,
};
// Shorter paths for Ebbtide's own crates. They are hidden so that each item has one public path.
#[doc(hidden)]
pub use {
    contract::observer,
    support::{ForeignException, Unobserved, process, wire},
    time::{
        Failure, Ledger, Notify, Outcome, TimelineOwner, Until, Watch, after, deadline_after,
        notify_all, scope, sync, wait_any_or,
    },
};
