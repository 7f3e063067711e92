//! The parts of XLA's protocol buffers that this crate uses: the compile options that it writes,
//! and the optimized program (HLO) that it reads.
//!
//! Only the needed fields are declared, by their tags, and any others are skipped when a message is
//! read. So building this crate needs neither XLA's `.proto` files nor `protoc`.

use std::collections::BTreeMap;

use prost::Message;

use crate::source::CALLBACK_TARGETS;
use crate::{text, types};

/// XLA's `CompileOptionsProto`.
#[derive(Message)]
struct CompileOptions {
    #[prost(message, optional, tag = "3")]
    build: Option<BuildOptions>,
    /// Changes single debug options, by name. Sending a whole message of debug options instead
    /// would replace all of XLA's defaults.
    #[prost(btree_map = "string, message", tag = "7")]
    overrides: BTreeMap<String, Override>,
}

/// XLA's `OptionOverrideProto`: the new value of one debug option.
#[derive(Clone, PartialEq, Message)]
struct Override {
    #[prost(bool, optional, tag = "2")]
    truth: Option<bool>,
}

/// The debug options that jaxlib turns off on a platform, and that are therefore turned off here
/// too. With these on, `min` and `max` lose a NaN.
pub(crate) fn switched_off(platform: &str) -> &'static [&'static str] {
    match platform {
        "cpu" => &["xla_cpu_enable_fast_min_max"],
        "cuda" | "rocm" | "oneapi" | "gpu" => &["xla_gpu_enable_fast_min_max"],
        _ => &[],
    }
}

/// XLA's `ExecutableBuildOptionsProto`.
#[derive(Message)]
struct BuildOptions {
    #[prost(int64, tag = "1")]
    device_ordinal: i64,
    #[prost(uint64, tag = "4")]
    replicas: u64,
    #[prost(uint64, tag = "5")]
    partitions: u64,
    #[prost(bool, tag = "6")]
    spmd: bool,
    #[prost(message, optional, tag = "9")]
    assignment: Option<Assignment>,
    #[prost(bool, tag = "19")]
    shardy: bool,
    #[prost(int32, tag = "25")]
    memory_fitting_level: i32,
}

/// How hard XLA tries to fit a module into memory. This is the `EffortLevel` that JAX asks for.
const EFFORT_O2: i32 = 29;

/// XLA's `DeviceAssignmentProto`.
#[derive(Message)]
struct Assignment {
    #[prost(uint64, tag = "1")]
    replicas: u64,
    #[prost(uint64, tag = "2")]
    partitions: u64,
    #[prost(message, repeated, tag = "3")]
    by_partition: Vec<Devices>,
}

/// The devices of one partition.
#[derive(Message)]
struct Devices {
    #[prost(int64, repeated, tag = "1")]
    by_replica: Vec<i64>,
}

/// Serializes the options for compiling a module. `ids` has the device of each partition of the
/// first replica, then of the second, and so on.
pub(crate) fn compile_options(
    platform: &str,
    ids: &[i64],
    partitions: usize,
    shardy: bool,
) -> Vec<u8> {
    // XLA wants the same table transposed: for each partition, the device of each replica.
    let of = |partition| ids[partition..].iter().step_by(partitions).copied().collect();
    let by_partition = (0..partitions).map(|it| Devices { by_replica: of(it) }).collect();
    let replicas = (ids.len() / partitions) as u64;
    let partitions = partitions as u64;
    let assignment = Some(Assignment { replicas, partitions, by_partition });
    let spmd = partitions > 1;
    let build = BuildOptions {
        device_ordinal: -1,
        replicas,
        partitions,
        spmd,
        assignment,
        shardy,
        memory_fitting_level: EFFORT_O2,
    };
    let off = |name: &&str| (name.to_string(), Override { truth: Some(false) });
    let overrides = switched_off(platform).iter().map(off).collect();
    CompileOptions { build: Some(build), overrides }.encode_to_vec()
}

/// XLA's `HloModuleProtoWithConfig`.
#[derive(Message)]
pub(crate) struct HloWithConfig {
    #[prost(message, required, tag = "1")]
    pub(crate) module: Hlo,
}

/// XLA's `HloModuleProto`: a whole program.
#[derive(Message)]
pub(crate) struct Hlo {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    #[prost(message, repeated, tag = "3")]
    pub(crate) computations: Vec<Computation>,
    #[prost(message, optional, tag = "4")]
    pub(crate) signature: Option<Signature>,
    #[prost(message, required, tag = "8")]
    pub(crate) aliases: Aliases,
}

/// One function of a program.
#[derive(Message)]
pub(crate) struct Computation {
    #[prost(message, repeated, tag = "2")]
    pub(crate) instructions: Vec<Instruction>,
}

/// One operation of a function.
#[derive(Message)]
pub(crate) struct Instruction {
    #[prost(string, tag = "2")]
    pub(crate) opcode: String,
    #[prost(message, required, tag = "3")]
    pub(crate) shape: Shape,
    #[prost(int64, tag = "26")]
    pub(crate) channel: i64,
    #[prost(string, tag = "28")]
    pub(crate) call_target: String,
    #[prost(int64, tag = "35")]
    pub(crate) id: i64,
    #[prost(int64, repeated, tag = "36")]
    pub(crate) operand_ids: Vec<i64>,
    /// A custom call's attributes, as MLIR text.
    #[prost(bytes, tag = "43")]
    pub(crate) backend_config: Vec<u8>,
    #[prost(bool, tag = "47")]
    pub(crate) is_host_transfer: bool,
}

/// XLA's `ProgramShapeProto`: the parameters and the result of a program.
#[derive(Message)]
pub(crate) struct Signature {
    #[prost(message, repeated, tag = "1")]
    pub(crate) parameters: Vec<Shape>,
    #[prost(message, required, tag = "2")]
    pub(crate) result: Shape,
}

/// The type of an array, or of a tuple with its `members`.
#[derive(Message)]
pub(crate) struct Shape {
    #[prost(int32, tag = "2")]
    pub(crate) element: i32,
    #[prost(int64, repeated, tag = "3")]
    pub(crate) dims: Vec<i64>,
    #[prost(message, repeated, tag = "4")]
    pub(crate) members: Vec<Shape>,
    #[prost(message, required, tag = "5")]
    pub(crate) layout: Layout,
    /// For each axis, whether its length is known only at run time.
    #[prost(bool, repeated, tag = "6")]
    pub(crate) dynamic: Vec<bool>,
}

/// The number by which a [`Layout`] says that a value is in the host's memory.
pub(crate) const HOST_MEMORY_SPACE: i64 = 5;

/// How an array lies in memory. `minor_to_major` starts with the axis that varies fastest.
#[derive(Message)]
pub(crate) struct Layout {
    #[prost(int64, repeated, tag = "1")]
    pub(crate) minor_to_major: Vec<i64>,
    #[prost(int64, tag = "8")]
    pub(crate) memory_space: i64,
}

/// XLA's `HloInputOutputAliasProto`: the parameters whose memory an output may reuse.
#[derive(Message)]
pub(crate) struct Aliases {
    #[prost(message, repeated, tag = "1")]
    pub(crate) entries: Vec<Alias>,
}

#[derive(Message)]
pub(crate) struct Alias {
    #[prost(uint64, tag = "2")]
    pub(crate) parameter: u64,
}

impl Shape {
    /// The members of a tuple, or for any other shape just that shape.
    pub(crate) fn leaves(&self) -> &[Self] {
        if self.element == types::TUPLE { &self.members } else { std::slice::from_ref(self) }
    }

    /// Whether the elements lie in row-major order. Axes of length 0 or 1 make no difference to
    /// that.
    pub(crate) fn is_row_major(&self) -> bool {
        let order = self.layout.minor_to_major.iter();
        order.filter(|&&axis| self.dims.get(axis as usize) > Some(&1)).rev().is_sorted()
    }
}

impl Instruction {
    /// The index of the host callback that this instruction calls, if it calls one.
    pub(crate) fn callback_index(&self) -> Option<usize> {
        let is_ours = CALLBACK_TARGETS.contains(&&*self.call_target);
        is_ours.then(|| text::numbers(&self.backend_config, "index").next().unwrap_or(0))
    }
}
