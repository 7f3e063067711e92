//! Random graphs give the results of eager launches, however their memory is planned, and an
//! execution in segments makes the most of the room that it has.
#![cfg(not(ebbtide_loom))]

use std::cell::Cell;
use std::ops::Range;

use ebbtide::{Graph, LoadOptions, Result, Source, Threshold, interruptible};
use ebbtide_testkit::conformance::{Cpu, Simulated, Target};
use ebbtide_testkit::{Gate, RandomGraph, Sim, SimOptions, TIMEOUT, eventually};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Checks `graph` under four settings of collection, which lead to different memory plans.
fn check<T: Target>(graph: &RandomGraph, fraction: f64) -> Result<()> {
    let target = T::default();
    let client = target.builder().build()?;
    let add = client.kernel(target.add())?;
    let increase = client.kernel(target.increase())?;
    let plans = [1.0, fraction, 0.0].map(|it| (it, Threshold::Bytes(0)));
    for (fraction, threshold) in plans.into_iter().chain([(1.0, Threshold::Off)]) {
        let mut settings = client.gc_settings()?;
        settings.fraction = fraction;
        settings.threshold = threshold;
        client.set_gc_settings(settings)?;
        graph.check(&client.stream()?, [&add, &increase])?;
    }
    client.close(TIMEOUT)?;
    target.verify();
    Ok(())
}

/// Checks `graph` under a limit that leaves room for little more than one node's arrays.
fn check_in_segments<T: Target>(graph: &RandomGraph) -> Result<()> {
    let target = T::default();
    let client = target.builder().memory_limit(384 << 10).spill(true).build()?;
    let add = client.kernel(target.add())?;
    let increase = client.kernel(target.increase())?;
    graph.check(&client.stream()?, [&add, &increase])?;
    client.close(TIMEOUT)?;
    target.verify();
    Ok(())
}

#[test]
fn the_next_segment_is_fetched_before_the_current_one_has_ended() -> Result<()> {
    const LEN: usize = 1 << 14;
    const LAYERS: u32 = 32;
    let sim = Sim::new(SimOptions::new().device_count(1).discrete(true).manual(true));
    let client = sim.builder().memory_limit(1 << 20).spill(true).build()?;
    let run_device = || {
        sim.run();
        false
    };
    let add = |_: Range<usize>, weights: &[u32], sum: &mut [u32]| sum[0] += weights[0];
    let add = client.kernel(Source::closure("layer", add))?;
    let stream = client.stream()?;
    let gate = Gate::default();
    let sum = interruptible(run_device, || {
        let sum = stream.zeros::<u32>([1])?;
        let mut graph = Graph::new("model");
        let held = graph.hold_mut(&sum);
        // The constants take twice the limit, so they stay on the host.
        for layer in 1..=LAYERS {
            let weights = graph.constant(&vec![layer; LEN], [LEN])?;
            graph.launch(&add, 1, (&weights, &held));
        }
        let model = client.compile_and_load(&graph, LoadOptions::new())?;
        stream.call(gate.pass())?;
        stream.execute(&model, &[])?;
        Result::<_>::Ok(sum)
    })?;
    sim.run();

    // While no kernel can end, the only commands that can run are the fetches, one for each layer.
    let blocked = sim.block_kernel("layer");
    drop(gate);
    let fetches = Cell::new(0);
    eventually("the second layer has been fetched", || {
        fetches.set(fetches.get() + u32::from(sim.step()));
        fetches.get() == 2
    });
    drop(blocked);
    assert_eq!(interruptible(run_device, || sum.to_vec::<u32>())?, [(1..=LAYERS).sum()]);
    assert_eq!(sim.take_violations(), [""; 0]);
    Ok(())
}

#[test]
fn an_execution_runs_in_the_little_room_that_pinned_arrays_leave() -> Result<()> {
    const ROW: usize = 1 << 12;
    const ROWS: usize = 32;
    let sim = Sim::new(SimOptions::new().device_count(1));
    let client = sim.builder().memory_limit(1 << 20).spill(true).build()?;
    let _pinned = client.zeros::<u8>([640 << 10])?.export()?;
    // The table takes half the limit, which would fit but for the export.
    let mut graph = Graph::new("pass it on");
    let table = graph.temporary::<u32>([ROWS, ROW])?;
    graph.fill(&table.slice(..1)?, 7u32);
    for row in 1..ROWS {
        graph.copy(&table.slice(row - 1..row)?, &table.slice(row..=row)?);
    }
    let last = graph.temporary::<u32>([1, ROW])?;
    graph.copy(&table.slice(ROWS - 1..)?, &last);
    graph.result(&last);
    let outputs = client.compile_and_load(&graph, LoadOptions::new())?.execute(&[])?.outputs;
    assert_eq!(outputs[0].to_vec::<u32>()?, [7; ROW]);
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 120,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn random_graphs_give_the_results_of_eager_launches_and_no_live_values_overlap(
        seed in any::<u64>(),
        steps in proptest::collection::vec(any::<u64>(), 0..60),
        fraction in 0.0..1.0,
    ) {
        // The longest arrays are large enough for the planner to place temporaries in the memory of
        // inputs and outputs.
        let graph = RandomGraph::new(seed, &steps, 24_000);
        check::<Cpu>(&graph, fraction)?;
        check::<Simulated<true>>(&graph, fraction)?;
    }

    #[test]
    fn random_graphs_give_the_same_results_when_their_arrays_spill(
        seed in any::<u64>(),
        steps in proptest::collection::vec(any::<u64>(), 20..60),
    ) {
        let graph = RandomGraph::new(seed, &steps, 24_000);
        check_in_segments::<Cpu>(&graph)?;
        check_in_segments::<Simulated<true>>(&graph)?;
    }
}
