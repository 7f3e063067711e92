//! Building, checking, planning, scheduling and storing graphs with this crate alone. The `ebbtide`
//! crate's tests cover each check and each kind of damage to a file, and run the results.
#![cfg(not(ebbtide_loom))]

use std::fmt::Debug;
use std::sync::Arc;

use ebbtide_program::ErrorKind::{InvalidArgument, LimitExceeded, Unsupported};
use ebbtide_program::{
    Access, Arg, CompiledKernel, CompiledProgram, DType, ErrorKind, GcSettings, Graph, HostArray,
    HostCallback, Param, Payload, PlannedBuffer, PlannedGraph, Result, Signature, ValueType,
};
use ebbtide_runtime_core::client::Kernel;
use ebbtide_runtime_core::executable::{HostStep, Input, Output, Stage};
use sha2::{Digest, Sha256};

#[track_caller]
fn assert_fails(result: Result<impl Debug>, kind: ErrorKind, text: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
}

/// A kernel that reads its first array and overwrites its second.
fn signature() -> Signature {
    let params = [Access::Read, Access::Overwrite].map(|access| Param::array(DType::U8, access));
    Signature::new("step", params.to_vec())
}

fn kernel() -> CompiledKernel {
    CompiledKernel::new(&b"code"[..], signature())
}

/// A parameter of 256 bytes goes through three launches of kernel 0, and becomes the result.
fn chain() -> Result<Graph> {
    let bytes = ValueType::of::<u8>([256])?;
    let mut graph = Graph::new("chain");
    let mut last = graph.parameter(bytes.clone());
    for _ in 0..3 {
        let next = graph.temporary(bytes.clone());
        graph.launch(0, 256, [Arg::Array(&last), Arg::Array(&next)]);
        last = next;
    }
    graph.result(&last);
    Ok(graph)
}

fn plan(graph: &Graph, kernel: CompiledKernel) -> Result<PlannedGraph> {
    graph.plan(vec![kernel], &GcSettings::default())
}

fn program(graph: &Graph, kernel: CompiledKernel) -> Result<CompiledProgram> {
    Ok(CompiledProgram::new("abacus", "v1", Payload::Graph(plan(graph, kernel)?)))
}

#[test]
fn a_plan_keeps_values_that_are_live_together_apart() -> Result<()> {
    let planned = plan(&chain()?, kernel())?;
    let plan = planned.plan();
    let [input, first, second, output] = plan.values() else { panic!("{plan}") };
    assert_eq!(input.buffer, PlannedBuffer::Input(0));
    assert_eq!(output.buffer, PlannedBuffer::Output(0));
    assert_eq!([first.buffer, second.buffer], [PlannedBuffer::Scratch; 2]);
    assert_eq!(first.offset.abs_diff(second.offset), 256);
    assert_eq!(planned.description().memory.peak_bytes(), 4 * 256);
    Ok(())
}

#[test]
fn launches_are_checked_against_the_kernels_that_the_plan_is_given() -> Result<()> {
    let graph = chain()?;
    let missing = graph.plan(Vec::new(), &GcSettings::default());
    assert_fails(missing, InvalidArgument, "node 0 (launch): it has no kernel");

    let mut writes_both = kernel();
    writes_both.signature.params[0] = Param::array(None, Access::ReadWrite);
    assert_fails(
        plan(&graph, writes_both),
        InvalidArgument,
        "it writes %0 uint8[256], a parameter",
    );

    let mut too_wide = kernel();
    too_wide.signature.params = vec![Param::Scalar(DType::U8); 257];
    assert_fails(plan(&graph, too_wide), LimitExceeded, "`step` has over 256 parameters");
    Ok(())
}

#[test]
fn arguments_overlap_only_if_the_kernel_allows_it() -> Result<()> {
    let mut graph = Graph::new("in place");
    let x = graph.parameter(ValueType::of::<u8>([8])?);
    graph.donate(&x)?;
    graph.launch(0, 5, [Arg::Array(&x.slice(..5)?), Arg::Array(&x.slice(3..)?)]);
    assert_fails(plan(&graph, kernel()), InvalidArgument, "argument 1: it overlaps argument 0");
    let mut lenient = kernel();
    lenient.may_overlap = true;
    plan(&graph, lenient).map(drop)
}

#[test]
fn a_value_of_another_graph_is_refused_even_if_its_number_would_fit() -> Result<()> {
    let foreign = Graph::new("other").parameter(ValueType::of::<u8>([256])?);
    let mut graph = chain()?;
    graph.result(&foreign);
    assert_fails(graph.precheck(), InvalidArgument, "result 1 has a value of another graph");
    assert_fails(plan(&graph, kernel()), InvalidArgument, "result 1 has a value of another graph");
    Ok(())
}

#[test]
fn a_stored_graph_comes_back_with_the_same_plan_and_fingerprint() -> Result<()> {
    let written = program(&chain()?, kernel())?;
    let file = written.serialize()?;
    let read = CompiledProgram::deserialize(&file)?;
    assert_eq!([read.platform(), read.target()], ["abacus", "v1"]);
    assert_eq!(read.fingerprint()?, written.fingerprint()?);
    assert_eq!(read.serialize()?, file);
    let Payload::Graph(graph) = read.payload() else { panic!("{read:?}") };
    assert_eq!(graph.plan().to_string(), plan(&chain()?, kernel())?.plan().to_string());
    assert_eq!(graph.kernels()[0].binary(), kernel().binary());
    Ok(())
}

#[test]
fn a_file_with_a_right_checksum_is_still_checked() -> Result<()> {
    let mut file = program(&chain()?, kernel())?.serialize()?;
    // The file ends with the result's only dimension, and then the checksum of 32 bytes.
    let end = file.len() - 32;
    file[end - 8..end].copy_from_slice(&257u64.to_le_bytes());
    let checksum = Sha256::digest(&file[..end]);
    file[end..].copy_from_slice(&checksum);
    let read = CompiledProgram::deserialize(&file);
    assert_fails(read, InvalidArgument, "result 0: %3 uint8[257] is no part of a value");
    Ok(())
}

#[test]
fn a_kernel_of_this_process_has_a_fingerprint_but_cannot_be_stored() -> Result<()> {
    let with_id = |id| program(&chain()?, CompiledKernel::in_process(id, signature()));
    assert_eq!(with_id(1)?.fingerprint()?, with_id(1)?.fingerprint()?);
    assert_ne!(with_id(1)?.fingerprint()?, with_id(2)?.fingerprint()?);
    assert_fails(with_id(1)?.serialize(), Unsupported, "the kernel of node 0 (launch `step`)");
    Ok(())
}

struct FakeKernel(Signature);

impl Kernel for FakeKernel {
    fn signature(&self) -> &Signature {
        &self.0
    }
}

#[test]
fn a_schedule_has_a_stage_for_each_launch_and_several_for_a_callback() -> Result<()> {
    let mut graph = chain()?;
    let constant = graph.constant(HostArray::new(&[7u8, 8], [2])?);
    graph.output(5, [Some(&constant)]);
    let planned = plan(&graph, kernel())?;
    let load = |_, kernel: &CompiledKernel| Ok(Arc::new(FakeKernel(kernel.signature.clone())) as _);
    let unbound = planned.schedule(load, &[]).map(drop);
    assert_fails(unbound, InvalidArgument, "no output callback has that id");

    let schedule = planned.schedule(load, &[HostCallback::output(5, 1, |_| Ok(()))])?;
    assert_eq!(schedule.inputs, [Input::Read]);
    assert_eq!(schedule.outputs, [Output::Fresh(256)]);
    assert_eq!(schedule.constants, [7, 8]);
    let stages: Vec<_> = schedule.stages.iter().map(|(_, stage)| stage).collect();
    assert!(matches!(
        stages[..],
        [
            Stage::Device(_),
            Stage::Device(_),
            Stage::Device(_),
            Stage::Host(HostStep::Download(..)),
            Stage::Host(HostStep::Call { .. }),
        ]
    ));
    Ok(())
}
