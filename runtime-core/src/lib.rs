#![doc = include_str!("../README.md")]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

pub mod batching;
pub mod client;
pub mod compiler;
pub mod driver;
pub mod executable;
pub mod kernel;
pub mod module;
pub mod process;
pub mod replay;
pub mod scope;
pub mod sync;
pub mod wire;

mod abandon;
mod after;
mod callback;
mod dtype;
mod error;
mod frontier;
mod future;
mod host;
mod host_array;
mod host_slab;
mod notify;
mod outcome;
mod platform;
mod promise;
mod shape;
mod timeline;
mod value;
mod wait;
mod workers;

pub use after::after;
pub use callback::{Call, CallbackRole, HostCallback};
pub use dtype::{DType, Element, Plain, Scalar};
pub use error::{BoxError, Bytes, Error, ErrorKind, Result, catch_panic};
pub use frontier::{Frontier, Point};
pub use future::Future;
pub use host::HostMemory;
pub use host_array::HostArray;
pub use host_slab::HostSlab;
pub use notify::{Notify, notify_all};
pub use outcome::{Failure, Ledger, Outcome};
pub use platform::{
    DeviceInfo, MemoryId, MemoryInfo, MemoryKind, MemoryStats, PlatformInfo, Reach,
};
pub use promise::Promise;
pub use shape::Shape;
pub use timeline::{ExternalTimeline, Tick, Timeline, TimelineOwner, Until, Watch};
pub use value::ValueType;
pub use wait::{check_interrupt, deadline_after, interruptible, wait_any, wait_any_or};
pub use workers::{Offloaded, Workers};
