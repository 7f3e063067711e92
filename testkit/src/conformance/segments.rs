//! Scenarios about executions that need more memory than the limit, and so run in segments.

use ebbtide::ErrorKind::{OutOfMemory, Timeout};
use ebbtide::{Array, Graph, LoadOptions, Result, Scalar};

use super::library_calls::{CallsLibraries, copy_and};
use super::memory::{BRIEFLY, stats};
use super::{Case, Rig, Stall, ramp, values};
use crate::{RandomGraph, assert_fails};

const LIMIT: u64 = 1 << 20;
/// The elements of one layer, which takes a sixteenth of the limit.
const LEN: usize = 1 << 14;
/// The layers of a model, which takes twice the limit.
const LAYERS: usize = 32;

fn limited(case: &Case) -> Result<Rig> {
    case.rig_with(|it| it.memory_limit(LIMIT).spill(true))
}

pub fn weights_of_twice_the_limit_run_as_held_arrays_or_as_constants(case: &Case) -> Result<()> {
    for as_constants in [false, true] {
        let Rig { client, a, add, .. } = &limited(case)?;
        let mut graph = Graph::new("model");
        let mut x = graph.parameter::<u32>([LEN])?;
        for layer in 0..LAYERS as u32 {
            let weights = match as_constants {
                true => graph.constant(&ramp(layer, LEN), [LEN])?,
                false => graph.hold(&a.put(&ramp(layer, LEN)[..], [LEN])?),
            };
            let next = graph.temporary::<u32>([LEN])?;
            graph.launch(add, LEN, (&x, &weights, &next));
            x = next;
        }
        graph.result(&x);
        let model = client.compile_and_load(&graph, LoadOptions::new())?;
        let mut x = a.zeros::<u32>([LEN])?;
        for _ in 0..3 {
            x = a.execute(&model, &[&x])?.outputs.remove(0);
        }
        let expected = (0..LEN as u32).map(|at| 3 * (at..at + LAYERS as u32).sum::<u32>());
        assert!(values(&x)? == Vec::from_iter(expected));
        assert!(stats(client).peak_bytes_reserved <= LIMIT);
    }
    Ok(())
}

pub fn written_arrays_and_temporaries_may_each_exceed_the_limit(case: &Case) -> Result<()> {
    let Rig { client, a, b, add, increase } = &limited(case)?;
    let layers = (0..LAYERS as u32).map(|layer| a.put(&ramp(layer, LEN)[..], [LEN]));
    let layers = layers.collect::<Result<Vec<Array>>>()?;
    let mut graph = Graph::new("reverse the layers");
    let rounds = graph.integer(0..=LAYERS as i64)?;
    let held: Vec<_> = layers.iter().map(|layer| graph.hold_mut(layer)).collect();
    let table = graph.temporary::<u32>([LAYERS, LEN])?;
    for (row, layer) in held.iter().enumerate() {
        graph.launch(add, LEN, (layer, layer, &table.slice(row..=row)?));
    }
    graph.repeat(&rounds, |graph, row| {
        graph.launch(increase, LEN, (&table.slice_at(row, 1)?, 5u32));
        Ok(())
    })?;
    for (row, layer) in held.iter().rev().enumerate() {
        graph.copy(&table.slice(row..=row)?.reshape([LEN])?, layer);
    }
    let reverse = client.compile_and_load(&graph, LoadOptions::new())?;

    let stall = case.stall(a, Stall::Callback)?;
    let ended = a.execute_with(&reverse, &[], &[Scalar::new(3)])?.future;
    drop((graph, reverse));
    assert_fails(ended.wait_timeout(BRIEFLY), Timeout, "");
    drop(stall);
    // These launches restore arrays that the execution is still writing on the host.
    for layer in layers.iter().step_by(2) {
        b.launch(increase, LEN, (layer, 100u32))?;
    }
    for (index, layer) in layers.iter().enumerate() {
        let row = (LAYERS - 1 - index) as u32;
        let added = if row < 3 { 5 } else { 0 } + if index % 2 == 0 { 100 } else { 0 };
        let expected = ramp(row, LEN).into_iter().map(|it| 2 * it + added);
        assert!(values(layer)? == Vec::from_iter(expected), "layer {index} is wrong");
    }
    assert!(stats(client).peak_bytes_reserved <= LIMIT);
    Ok(())
}

pub fn outputs_of_twice_the_limit_move_only_once_each_way(case: &Case) -> Result<()> {
    let Rig { client, a, add, .. } = &limited(case)?;
    let mut graph = Graph::new("doublings");
    let mut last = graph.parameter::<u32>([LEN])?;
    let mut layers = Vec::new();
    for _ in 0..LAYERS {
        let next = graph.temporary::<u32>([LEN])?;
        graph.launch(add, LEN, (&last, &last, &next));
        layers.push(next.clone());
        last = next;
    }
    layers.iter().for_each(|layer| graph.result(layer));
    let doublings = client.compile_and_load(&graph, LoadOptions::new())?;
    let x = a.put(&ramp(0, LEN)[..], [LEN])?;
    let outputs = a.execute(&doublings, &[&x])?.outputs;
    for (shift, output) in (1..).zip(&outputs) {
        let expected = ramp(0, LEN).into_iter().map(|it| (u64::from(it) << shift) as u32);
        assert!(values(output)? == Vec::from_iter(expected), "output {shift} is wrong");
    }
    // Each output is fetched once, since the kernel may read it, and goes back once.
    let moved = stats(client);
    assert!((2 * LIMIT..2 * LIMIT + LIMIT / 8).contains(&moved.bytes_moved_out), "{moved:?}");
    assert!(moved.bytes_moved_in <= 2 * LIMIT + LIMIT / 8, "{moved:?}");
    Ok(())
}

pub fn a_library_call_in_a_segment_gets_its_arguments_on_the_device<T: CallsLibraries>(
    case: &Case<T>,
) -> Result<()> {
    let Rig { client, a, increase, .. } = &limited(case)?;
    let copy = copy_and::<T>(client, |_| Ok(()))?;
    let mut graph = Graph::new("pass it on");
    let table = graph.temporary::<u32>([LAYERS, LEN])?;
    let x = graph.parameter::<u32>([1, LEN])?;
    graph.copy(&x, &table.slice(..1)?);
    for row in 1..LAYERS {
        let next = table.slice(row..=row)?;
        graph.launch(&copy, 1, (&table.slice(row - 1..row)?, &next, 0u32));
        graph.launch(increase, LEN, (&next, 1u32));
    }
    graph.result(&table.slice(LAYERS - 1..)?);
    let relay = client.compile_and_load(&graph, LoadOptions::new())?;
    let outputs = a.execute(&relay, &[&a.put(&ramp(0, LEN)[..], [1, LEN])?])?.outputs;
    assert!(values(&outputs[0])? == ramp(LAYERS as u32 - 1, LEN));
    Ok(())
}

pub fn a_node_whose_own_arrays_exceed_the_limit_is_named(case: &Case) -> Result<()> {
    let Rig { client, a, .. } = &limited(case)?;
    let mut graph = Graph::new("too large");
    let from = graph.temporary::<u32>([10 * LEN])?;
    let to = graph.temporary::<u32>([10 * LEN])?;
    graph.fill(&from, 1u32);
    graph.copy(&from, &to);
    let too_large = client.compile_and_load(&graph, LoadOptions::new())?;
    assert_fails(a.execute(&too_large, &[]), OutOfMemory, "node 1 (copy) needs 1.25 MiB at once");
    Ok(())
}

pub fn random_graphs_give_the_same_results_in_segments(case: &Case) -> Result<()> {
    let Rig { client, a, add, increase, .. } =
        &case.rig_with(|it| it.memory_limit(LIMIT / 8).spill(true))?;
    // No temporaries share memory, so that a graph needs several times the limit.
    let mut settings = client.gc_settings()?;
    settings.fraction = 0.0;
    client.set_gc_settings(settings)?;
    let mut random = fastrand::Rng::with_seed(case.collector as u64);
    let steps: Vec<_> = (0..80).map(|_| random.u64(..)).collect();
    let graph = RandomGraph::new(random.u64(..), &steps, 6000);
    assert!(graph.load(client, [add, increase])?.memory_needs().peak_bytes() > LIMIT / 8);
    graph.check(a, [add, increase])
}
