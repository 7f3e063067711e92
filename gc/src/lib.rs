#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

mod collector;
mod garbage;
mod plan;
mod policy;
mod pool;
mod pressure;
mod settings;

pub use collector::{Collector, CollectorBuilder};
pub use ebbtide_runtime_core::{
    Error, ErrorKind, ExternalTimeline, Frontier, MemoryKind, MemoryStats, Point, Result, Tick,
    Timeline, Workers,
};
pub use garbage::Garbage;
#[doc(hidden)]
pub use plan::{Lifetime, Place, Placement};
pub use plan::{ReleasePlan, Temporary};
pub use policy::{CollectorKind, Policy, SideStream, Streams};
#[doc(hidden)]
pub use pool::Shortage;
pub use pool::{
    Block, BlockMap, BlockState, Evacuation, Pool, PoolOptions, SlabMap, SlabSource, StreamOrder,
};
pub use settings::{Settings, Threshold, parse_size};
