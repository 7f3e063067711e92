//! The contract between Ebbtide's layers: two levels of trait, and the types that they exchange.
//!
//! A backend implements one of the two levels.
//!
//! | Level | Implement it for | The layer above it |
//! |---|---|---|
//! | [`driver`] | A device that offers raw memory and ordered queues, as CUDA and Vulkan do | `ebbtide-engine`, which turns any driver into a client |
//! | [`client`] | A runtime that orders work and manages memory by itself, as a PJRT plugin does | The *facade*: the `ebbtide` crate, which users call |
//!
//! Both levels describe their devices with a [`PlatformInfo`], take the kernels that [`kernel`]
//! describes, may offer a [`compiler`], and report every failure as an [`Error`]. [`replay`] adds
//! recorded sequences of commands to the driver level. [`executable`], [`module`] and [`observer`]
//! add whole programs, StableHLO and memory profiles to the client level. [`library`] and
//! [`timing`] add calls of native libraries and the devices' clocks to both.

pub mod by_value;
pub mod client;
pub mod compiler;
pub mod driver;
pub mod executable;
pub mod kernel;
pub mod library;
pub mod module;
pub mod observer;
pub mod replay;
pub mod timing;

mod callback;
mod dtype;
mod error;
mod host_array;
mod limits;
mod platform;
mod raw_memory;
mod schedule;
mod shape;
mod value;

pub use callback::{Call, CallbackRole, HostCallback};
pub use dtype::{DType, Element, Plain, Scalar};
pub use error::{BoxError, Bytes, Error, ErrorKind, Result, catch_panic};
pub use host_array::HostArray;
pub use limits::{Feature, Limits};
pub use platform::{
    DeviceInfo, MemoryId, MemoryInfo, MemoryKind, MemoryStats, PlatformInfo, Reach,
};
pub use raw_memory::RawMemory;
pub use value::ValueType;
