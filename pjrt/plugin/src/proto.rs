//! The parts of XLA's protocol buffers that say which device a module runs on.
//!
//! Only the needed fields are declared, by their tags. Reading a message skips all others.

use ebbtide::Result;
use ebbtide_runtime_core::{ensure, error};
use prost::Message;

/// XLA's `CompileOptionsProto`.
#[derive(Message)]
struct CompileOptions {
    #[prost(message, required, tag = "3")]
    build: BuildOptions,
}

/// XLA's `ExecutableBuildOptionsProto`.
#[derive(Message)]
struct BuildOptions {
    /// It is negative if the host has not chosen.
    #[prost(int64, tag = "1")]
    device_ordinal: i64,
    #[prost(int64, tag = "4")]
    replicas: i64,
    #[prost(int64, tag = "5")]
    partitions: i64,
    #[prost(message, required, tag = "9")]
    assignment: Assignment,
}

/// XLA's `DeviceAssignmentProto`.
#[derive(Message)]
struct Assignment {
    #[prost(int32, tag = "1")]
    replicas: i32,
    #[prost(int32, tag = "2")]
    partitions: i32,
    #[prost(message, repeated, tag = "3")]
    by_partition: Vec<Devices>,
}

/// The devices of one partition.
#[derive(Message)]
struct Devices {
    #[prost(int64, repeated, tag = "1")]
    by_replica: Vec<i64>,
}

/// The id of the one device that serialized compile options ask for.
pub(crate) fn chosen_device(options: &[u8]) -> Result<i64> {
    let options = CompileOptions::decode(options)
        .map_err(|cause| error!(InvalidArgument, "the compile options are damaged: {cause}"))?;
    let BuildOptions { device_ordinal, replicas, partitions, assignment } = options.build;
    ensure!(
        replicas <= 1 && partitions <= 1,
        Unsupported,
        "the module is for {replicas} replicas of {partitions} partitions, but Ebbtide runs a \
         module on one device; keep each computation's arrays on one device"
    );
    let assigned = assignment.by_partition.first().and_then(|it| it.by_replica.first());
    Ok(assigned.copied().unwrap_or(device_ordinal.max(0)))
}

/// The serialized assignment of a module to one device.
pub(crate) fn assignment(device: usize) -> Vec<u8> {
    let by_partition = vec![Devices { by_replica: vec![device as i64] }];
    Assignment { replicas: 1, partitions: 1, by_partition }.encode_to_vec()
}
