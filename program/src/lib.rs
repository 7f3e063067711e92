#![doc = include_str!("../README.md")]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

// These two are hidden because only the `ebbtide` crate needs them, to check work on streams.
#[doc(hidden)]
pub mod launch;
#[doc(hidden)]
pub mod view;

mod cache;
mod callback;
mod choices;
mod compiled;
mod graph;
mod kernel;
mod kernel_table;
mod module;

pub use cache::CompileCache;
pub use callback::SavedCallback;
#[doc(hidden)]
pub use choices::SettledChoices;
pub use compiled::{CompiledProgram, Payload};
pub use ebbtide_gc::Settings as GcSettings;
pub use ebbtide_runtime_core::executable::Operator;
pub use ebbtide_runtime_core::kernel::{Access, Grid, Param, Signature};
pub use ebbtide_runtime_core::{
    DType, Error, ErrorKind, HostArray, HostCallback, Result, Scalar, ValueType,
};
pub use graph::{Arg, Graph, Plan, PlannedBuffer, PlannedGraph, PlannedValue, Symbol, Value};
pub use kernel::{CompiledKernel, compile_kernel, compile_kernels};
pub use module::CompiledModule;
