#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

// What a module becomes, and the numbers that its kernels compute with.
mod complex;
mod flow;
mod number;

// The passes, which the README has in order.
mod batch;
mod emit;
mod fuse;
mod group;
mod import;
mod ops;
mod order;
mod stage;
mod steps;
mod tuning;
mod write;

use std::fmt;

pub use ebbtide_kernel::{Kernel, Target};
use ebbtide_program::Graph;
use ebbtide_runtime_core::contract::{Feature, Limits};
use ebbtide_runtime_core::{Error, ErrorKind, Result, error};

use crate::flow::Dataflow;
use crate::import::Interface;
use crate::stage::Context;
use crate::tuning::Tuning;
// Hidden because only the `ebbtide` crate holds contests, and they change with the kernels.
#[doc(hidden)]
pub use crate::tuning::{Choices, Contest};
use crate::write::CooperativeTiles;

/// The version of StableHLO that modules should be written for. Newer ones are read too.
pub const STABLEHLO_VERSION: [u32; 3] = [1, 24, 0];

/// The passes recurse through nested regions and fused operations, whose depths are limited.
const STACK_BYTES: usize = 64 << 20;

/// What the compiler needs to know of the devices that will run a program.
#[derive(Clone, Copy, Debug)]
pub struct Device {
    target: Target,
    max_bindings: usize,
    max_binding_bytes: u64,
    has_f64: bool,
    has_i64: bool,
    has_subgroups: bool,
    /// These two are powers of two.
    subgroup_size: u32,
    max_threads: u32,
    /// The most bytes of shared arrays that a kernel should have.
    max_shared_bytes: usize,
    memory_bytes: u64,
    cooperative_tiles: Option<CooperativeTiles>,
}

impl Device {
    /// A device of which only the language is known. A program for it keeps to the limits of any
    /// desktop GPU, and may need 64-bit numbers, which loading it then checks.
    pub fn new(target: Target) -> Self {
        let max_binding_bytes = if target == Target::SpirV { 128 << 20 } else { u64::MAX };
        Self {
            target,
            max_bindings: 28,
            max_binding_bytes,
            has_f64: true,
            has_i64: true,
            has_subgroups: target == Target::Cuda,
            subgroup_size: 32,
            max_threads: 256,
            // Every GPU has this much, and a kernel that took more would leave fewer threads running.
            max_shared_bytes: if target == Target::C { 768 << 10 } else { 16 << 10 },
            memory_bytes: u64::MAX,
            cooperative_tiles: None,
        }
    }

    /// The same device, with room for this many bytes of arrays. Work whose arrays would take over
    /// half of that is done in several launches, each on a part of them, as far as it can be.
    pub fn with_memory(self, memory_bytes: u64) -> Self {
        Self { memory_bytes, ..self }
    }

    /// A device with these limits.
    pub fn from_limits(target: Target, limits: &Limits) -> Self {
        let usual = Self::new(target);
        if target != Target::SpirV {
            return usual;
        }
        let max_bindings = limits.max_bindings.map_or(usual.max_bindings, |it| it as usize);
        let max_binding_bytes = limits.max_binding_bytes.unwrap_or(usual.max_binding_bytes);
        Self {
            max_bindings: max_bindings.min(usual.max_bindings),
            // With a power of two, each part of a larger array starts at an aligned offset.
            max_binding_bytes: 1 << max_binding_bytes.clamp(256, 1 << 30).ilog2(),
            has_f64: limits.has(Feature::F64),
            has_i64: limits.has(Feature::I64),
            has_subgroups: limits.has(Feature::SubgroupArithmetic),
            subgroup_size: 1 << limits.subgroup_size.unwrap_or(32).clamp(4, 128).ilog2(),
            max_threads: 1 << limits.max_workgroup_threads.unwrap_or(128).clamp(128, 256).ilog2(),
            cooperative_tiles: CooperativeTiles::of_device(limits),
            ..usual
        }
    }
}

/// A module as a graph of kernels, which are yet to be compiled. It displays as their IR.
#[derive(Debug)]
#[non_exhaustive]
pub struct Lowered {
    /// The graph, whose launches refer to the kernels by position. Each launch gives its kernel
    /// arrays of the sizes that it needs, so none can leave its arguments.
    pub graph: Graph,
    /// Each distinct kernel, with the name of the first operation that needed it.
    pub kernels: Vec<(String, Kernel)>,
    /// The choices among kernels that timing could improve. There are none in C.
    // Hidden because only the `ebbtide` crate holds contests.
    #[doc(hidden)]
    pub contests: Vec<Contest>,
}

impl fmt::Display for Lowered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:?}", self.graph)?;
        self.kernels.iter().try_for_each(|(name, kernel)| write!(f, "\n{name}\n{kernel}"))
    }
}

/// Reads, verifies and lowers the function `main` of a module in StableHLO's bytecode.
pub fn lower(bytecode: &[u8], device: Device) -> Result<Lowered> {
    lower_with(bytecode, device, &Choices::new())
}

/// Like [`lower`], with the variants that have won contests.
// Hidden because only the `ebbtide` crate holds contests.
#[doc(hidden)]
pub fn lower_with(bytecode: &[u8], device: Device, choices: &Choices) -> Result<Lowered> {
    let passes = || {
        let module = ebbtide_stablehlo::read(bytecode).map_err(refusal)?;
        let (flow, interface) = import::module(&module, device)?;
        compile(&flow, &interface, Tuning::new(&device, choices))
    };
    std::thread::scope(|scope| {
        #[allow(clippy::disallowed_types, reason = "the thread shares nothing, so needs no model")]
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
        let running = thread
            .spawn_scoped(scope, passes)
            .map_err(|cause| error!(Unavailable, "cannot start the compiler's thread: {cause}"))?;
        running.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn compile(flow: &Dataflow, interface: &Interface, tuning: Tuning<'_>) -> Result<Lowered> {
    let fusion = &fuse::plan(flow, &interface.outputs());
    let program = &steps::plan(flow, fusion, interface);
    emit::graph(&Context { flow, fusion, program, tuning }, &interface.name)
}

fn refusal(error: ebbtide_stablehlo::Error) -> Error {
    let kind = match error.kind() {
        ebbtide_stablehlo::ErrorKind::Unsupported => ErrorKind::Unsupported,
        ebbtide_stablehlo::ErrorKind::LimitExceeded => ErrorKind::LimitExceeded,
        _ => ErrorKind::InvalidArgument,
    };
    Error::new(kind, error.to_string())
}
