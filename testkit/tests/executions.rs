//! Tests of executions that do not fit the conformance suite, because they need the simulator's
//! counters or force a particular race.
#![cfg(not(ebbtide_loom))]

use std::cell::Cell;

use ebbtide::{Client, ErrorKind, Graph, LoadOptions, LoadedExecutable, Result, interruptible};
use ebbtide_testkit::{Gate, Sim, SimOptions, assert_fails};

/// An executable, loaded on every device, that sets the first of the two numbers in its donated
/// input to 7.
fn stamp(client: &Client) -> Result<LoadedExecutable> {
    let mut graph = Graph::new("stamp");
    let x = graph.parameter::<u32>([2])?;
    graph.donate(&x)?;
    graph.fill(&x.slice(..1)?, 7u32);
    graph.result(&x);
    client.compile_and_load(&graph, LoadOptions::new().devices(client.devices()))
}

#[test]
fn a_donation_of_a_released_export_follows_the_consumers_work_once() -> Result<()> {
    let sim = Sim::new(SimOptions::default());
    let client = sim.builder().build()?;
    let stamp = stamp(&client)?;
    let mut x = client.put([1u32, 2], [2])?;
    drop(x.export()?);
    for _ in 0..2 {
        x = stamp.execute(&[&x])?.outputs.remove(0);
        assert_eq!((x.to_vec::<u32>()?, sim.device_synchronizations()), (vec![7, 2], 1));
    }
    Ok(())
}

#[test]
fn a_replica_that_is_refused_after_another_has_started_loses_nothing() -> Result<()> {
    let client = Client::builder().platform("cpu").device_count(3).run_ahead_commands(1).build()?;
    let streams = client.devices().iter().map(|it| it.stream()).collect::<Result<Vec<_>>>()?;
    let inputs = streams.iter().map(|it| it.put([1u32, 2], [2])).collect::<Result<Vec<_>>>()?;
    let stamp = stamp(&client)?;
    let gate = Gate::default();
    streams[2].call(gate.pass())?;
    // The third replica's stream is full, so the call blocks there and runs the hook. By then the
    // second replica has passed its checks. The hook exports that replica's input, which makes its
    // donation fail late.
    let gate = Cell::new(Some(gate));
    let export = Cell::new(None);
    let meddle = || {
        if let Some(gate) = gate.take() {
            export.set(inputs[1].export().ok());
            drop(gate);
        }
        false
    };
    let args: Vec<_> = inputs.iter().map(|it| [it]).collect();
    let shards: Vec<_> =
        streams.iter().zip(&args).map(|(stream, args)| (stream, &args[..])).collect();
    let made = interruptible(meddle, || stamp.execute_sharded(&shards))?;
    assert_fails(made[1].future.wait(), ErrorKind::InvalidArgument, "exported");
    assert!(made[1].outputs[0].is_deleted());
    for (array, expected) in
        [(&made[0].outputs[0], [7, 2]), (&inputs[1], [1, 2]), (&made[2].outputs[0], [7, 2])]
    {
        assert_eq!(array.to_vec::<u32>()?, expected);
    }
    Ok(())
}
