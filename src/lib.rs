#![doc = include_str!("../README.md")]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

mod array;
mod builder;
mod client;
mod cluster;
mod device;
mod executable;
mod execution;
mod graph;
mod kernel;
mod launch;
mod numbers;
mod profile;
mod put;
mod readback;
mod registry;
mod relocation;
mod room;
mod stablehlo;
mod stream;

// Arrays follow the same rules for reshapes and slices as the values of a graph.
use ebbtide_program::view;

pub use array::{Array, Export};
pub use builder::ClientBuilder;
pub use client::Client;
#[cfg(feature = "mpi")]
pub use cluster::Mpi;
pub use cluster::{Cluster, Membership, ReduceOp};
pub use device::{Device, Memory};
#[cfg(feature = "cpu")]
pub use ebbtide_backend_cpu::{CFunction, KernelFn};
pub use ebbtide_gc::{CollectorKind, Settings as GcSettings, Threshold, parse_size};
pub use ebbtide_program::{CompileCache, Plan, PlannedBuffer, PlannedValue, SavedCallback};
pub use ebbtide_runtime_core::contract::library::{LibraryArg, LibraryCall};
pub use ebbtide_runtime_core::contract::{Feature, Limits};
pub use ebbtide_runtime_core::executable::{HeldArray, MemoryNeeds, ReplayStats, ScalarParameter};
pub use ebbtide_runtime_core::kernel::{Access, Grid, Param};
pub use ebbtide_runtime_core::{
    BoxError, Bytes, Call, DType, Element, Error, ErrorKind, Future, HostArray, HostCallback,
    MemoryKind, MemoryStats, Plain, RawMemory, Result, Scalar, ValueType, interruptible,
};
// The Python binding needs these. Like everything hidden, they may change in any release.
#[doc(hidden)]
pub use ebbtide_runtime_core::{
    CallbackRole, ForeignException, process::Queueing, process::is_switched_on, wire::check_room,
};
pub use executable::{Executable, Execution, LoadOptions, LoadedExecutable, Program, Topology};
pub use execution::{execution_stream_id, set_execution_stream_id, with_execution_stream_id};
pub use graph::{Graph, GraphGrid, GraphKernel, Symbol, Value};
pub use kernel::{Kernel, Source};
pub use launch::{Arg, Args, NoPadding};
pub use numbers::{
    Bf16, Complex, F8E3M4, F8E4M3, F8E4M3B11Fnuz, F8E4M3Fn, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz,
    F8E5M3Fnu, F8E8M0Fnu, F16, I4, U4,
};
pub use profile::{Frame, Recording, Report, Stack, Timestamp, Traceback, Usage, with_stack};
pub use put::HostData;
pub use readback::Readback;
pub use relocation::{BlockMap, BlockState, SlabMap};
pub use stablehlo::{OptionValue, StableHlo, plugin_platforms, register_plugin};
pub use stream::Stream;

/// Runs the manual's examples as tests.
#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/dtypes.md")]
#[doc = include_str!("../docs/memory.md")]
#[doc = include_str!("../docs/kernels.md")]
#[doc = include_str!("../docs/libraries.md")]
#[doc = include_str!("../docs/executables.md")]
#[doc = include_str!("../docs/pjrt.md")]
#[doc = include_str!("../docs/jax.md")]
#[doc = include_str!("../docs/profiling.md")]
#[doc = include_str!("../docs/cuda.md")]
#[doc = include_str!("../docs/vulkan.md")]
#[cfg_attr(feature = "mpi", doc = include_str!("../docs/cluster.md"))]
struct Manual;
