#![doc = include_str!("../README.md")]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

// The recorded data.
mod heap;
mod report;
mod series;
mod site;

// The writers.
mod html;
mod perfetto;
mod pprof;

pub use ebbtide_runtime_core::observer::Purpose;
pub use ebbtide_runtime_core::{MemoryId, MemoryKind};
pub use heap::HeapSnapshot;
pub use report::{BlockUse, Command, DeviceWork, Report, Slab, SlabSnapshot, SpaceReport, Track};
pub use series::{Series, Usage};
pub use site::{Frame, Site, Stack};
