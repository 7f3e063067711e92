//! Random graphs give the results of eager launches, however their memory is planned.
#![cfg(not(ebbtide_loom))]

use ebbtide::{Result, Threshold};
use ebbtide_testkit::conformance::{Cpu, Simulated, Target};
use ebbtide_testkit::{RandomGraph, TIMEOUT};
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
