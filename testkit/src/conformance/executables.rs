//! Scenarios about executables that are compiled from graphs: how an execution is ordered among
//! other work, what memory it takes, and what happens to donated inputs.

use std::thread;

use ebbtide::ErrorKind::{DeviceLost, InvalidArgument, OutOfMemory, Timeout, Unsupported};
use ebbtide::{Executable, Graph, HostCallback, LoadOptions, LoadedExecutable, Result};

use super::memory::{BRIEFLY, stats};
use super::{Case, Losable, Rig, Stall, ramp, values};
use crate::{RandomGraph, TIMEOUT, assert_fails, eventually};

const LEN: usize = 1000;

/// A graph that takes `x` and `y`, and returns `2x + y + 3`.
fn blend(Rig { add, increase, .. }: &Rig) -> Result<Graph> {
    let mut graph = Graph::new("blend");
    let x = graph.parameter::<u32>([LEN])?;
    let y = graph.parameter::<u32>([LEN])?;
    let one = graph.constant(&[1u32; LEN], [LEN])?;
    let sum = graph.temporary::<u32>([LEN])?;
    let more = graph.temporary::<u32>([LEN])?;
    let out = graph.temporary::<u32>([LEN])?;
    graph.launch(add, LEN, (&x, &y, &sum));
    graph.launch(increase, LEN, (&sum, 2u32));
    graph.launch(add, LEN, (&sum, &one, &more));
    graph.launch(add, LEN, (&more, &x, &out));
    graph.result(&out);
    Ok(graph)
}

/// What [`blend`] returns for the inputs `ramp(x, LEN)` and `ramp(y, LEN)`.
fn blended(x: u32, y: u32) -> Vec<u32> {
    (0..LEN as u32).map(|at| 2 * (x + at) + y + at + 3).collect()
}

/// An executable that adds 1 to its first input, which is donated, and ignores its second.
fn bump(Rig { client, increase, .. }: &Rig, options: LoadOptions) -> Result<LoadedExecutable> {
    let mut graph = Graph::new("bump");
    let x = graph.parameter::<u32>([LEN])?;
    graph.parameter::<u32>([LEN])?;
    graph.donate(&x)?;
    graph.launch(increase, LEN, (&x, 1u32));
    graph.result(&x);
    client.compile_and_load(&graph, options)
}

pub fn random_graphs_give_the_results_of_eager_launches(case: &Case) -> Result<()> {
    let Rig { client, a, add, increase, .. } = &case.rig()?;
    // The seed depends on the collector, so that the four runs cover different graphs.
    let mut random = fastrand::Rng::with_seed(case.collector as u64);
    for fraction in [1.0, 0.5, 0.0] {
        let mut settings = client.gc_settings()?;
        settings.fraction = fraction;
        client.set_gc_settings(settings)?;
        let steps: Vec<_> = (0..30).map(|_| random.u64(..)).collect();
        RandomGraph::new(random.u64(..), &steps, 20_000).check(a, [add, increase])?;
    }
    Ok(())
}

pub fn an_execution_keeps_its_place_though_everything_is_dropped(case: &Case) -> Result<()> {
    for how in Stall::BOTH {
        let rig @ Rig { client, a, b, increase, .. } = &case.rig()?;
        let executable = client.compile_and_load(&blend(rig)?, LoadOptions::new())?;
        let x = a.put(ramp(0, LEN), [LEN])?;
        let y = a.put(ramp(0, LEN + 3), [LEN + 3])?;
        let stall = case.stall(b, how)?;
        b.launch(increase, LEN, (&x, 10u32))?;
        let execution = a.execute(&executable, &[&x, &y.slice(3..)?])?;
        b.fill(&y, 0u32)?;
        assert_eq!(client.live_executables()?, std::slice::from_ref(&executable));
        drop((x, y, executable));
        assert_eq!(client.live_executables()?, []);
        b.zeros::<u32>([LEN])?;
        assert_fails(execution.future.wait_timeout(BRIEFLY), Timeout, "");
        drop(stall);
        assert_eq!(values(&b.copy_of(&execution.outputs[0])?)?, blended(10, 3));
    }
    Ok(())
}

pub fn one_executable_runs_from_many_threads_and_streams(case: &Case) -> Result<()> {
    let rig @ Rig { client, a, b, .. } = &case.rig()?;
    let executable = &client.compile_and_load(&blend(rig)?, LoadOptions::new())?;
    let shared = &a.put(ramp(7, LEN), [LEN])?;
    let stall = case.stall(b, Stall::Callback)?;
    let stalled = b.execute(executable, &[shared, shared])?;
    let run = |stream: ebbtide::Stream, first: u32| {
        let once = |x| stream.execute(executable, &[&stream.put(ramp(x, LEN), [LEN])?, shared]);
        for (x, execution) in
            (first..).zip((first..first + 20).map(once).collect::<Result<Vec<_>>>()?)
        {
            assert_eq!(values(&execution.outputs[0])?, blended(x, 7));
        }
        Ok(())
    };
    let streams = [a.clone(), a.clone(), client.stream()?, client.stream()?];
    thread::scope(|scope| {
        let threads =
            (0..).step_by(100).zip(streams).map(|(first, it)| scope.spawn(move || run(it, first)));
        threads
            .collect::<Vec<_>>()
            .into_iter()
            .try_for_each(|it| -> Result<()> { it.join().unwrap() })
    })?;
    drop(stall);
    assert_eq!(values(&stalled.outputs[0])?, blended(7, 7));
    Ok(())
}

pub fn a_donated_input_becomes_the_output_after_its_earlier_uses(case: &Case) -> Result<()> {
    for how in Stall::BOTH {
        let rig @ Rig { client, a, b, .. } = &case.rig()?;
        let executable = bump(rig, LoadOptions::new())?;
        let other = a.zeros::<u32>([LEN])?;
        assert_eq!((executable.donated(), executable.memory_needs().alias_bytes), (&[0][..], 4000));
        let x = a.put(ramp(0, LEN), [LEN])?;
        let before = b.empty::<u32>([LEN])?;
        let view = x.slice(1..)?;
        let stall = case.stall(b, how)?;
        b.copy(&x, &before)?;
        let in_use = stats(client).bytes_in_use;
        let once = a.execute(&executable, &[&x, &other])?.outputs.remove(0);
        let twice = a.execute(&executable, &[&once, &other])?.outputs.remove(0);
        assert!(x.is_deleted() && view.is_deleted() && once.is_deleted());
        assert_eq!(stats(client).bytes_in_use, in_use);
        assert_fails(x.block_until_ready(), InvalidArgument, "deleted or donated buffer");
        assert_fails(a.execute(&executable, &[&x, &other]), InvalidArgument, "donated");
        drop((x, once, stall));
        assert_eq!((values(&before)?, values(&twice)?), (ramp(0, LEN), ramp(2, LEN)));
    }
    Ok(())
}

pub fn a_refused_execution_takes_no_donation(case: &Case) -> Result<()> {
    let rig @ Rig { client, a, .. } = &case.rig_with(|it| it.memory_limit(8 << 20))?;
    let executable = bump(rig, LoadOptions::new())?;
    let x = a.put(ramp(0, LEN), [LEN])?;
    let long = a.put(ramp(0, 2 * LEN), [2 * LEN])?;
    let half = long.slice(LEN..)?;
    let gone = a.zeros::<u32>([LEN])?;
    gone.delete();
    for (args, text) in [
        (&[&x][..], "`bump` takes 2 arguments, not 1"),
        (&[&x, &long], "argument 1 of `bump`: expected uint32[1000], got uint32[2000]"),
        (&[&x, &x.reshape([LEN])?], "arguments 0 and 1 of `bump` share a buffer"),
        (&[&half, &x], "only a slice"),
        (&[&x, &gone], "deleted"),
    ] {
        assert_fails(a.execute(&executable, args), InvalidArgument, text);
    }
    let mut graph = Graph::new("greedy");
    let given = graph.parameter::<u32>([LEN])?;
    let huge = graph.temporary::<u8>([9 << 20])?;
    graph.donate(&given)?;
    graph.fill(&huge, 0u8);
    assert_fails(
        client.compile_and_load(&graph, LoadOptions::new())?.execute(&[&x]),
        OutOfMemory,
        "",
    );
    assert_eq!((values(&x)?, values(&long)?), (ramp(0, LEN), ramp(0, 2 * LEN)));
    Ok(())
}

pub fn an_exported_array_cannot_be_donated_until_it_is_released(case: &Case) -> Result<()> {
    let rig @ Rig { a, .. } = &case.rig()?;
    let executable = bump(rig, LoadOptions::new())?;
    let x = a.put(ramp(0, LEN), [LEN])?;
    let other = a.zeros::<u32>([LEN])?;
    let export = x.export()?;
    assert_fails(a.execute(&executable, &[&x, &other]), InvalidArgument, "exported");
    a.execute(&executable, &[&other, &x])?;
    let address = export.address();
    drop(export);
    let output = a.execute(&executable, &[&x, &a.zeros::<u32>([LEN])?])?.outputs.remove(0);
    assert_eq!((values(&output)?, output.export()?.address()), (ramp(1, LEN), address));
    Ok(())
}

pub fn graphs_work_with_scalars_empty_arrays_and_no_nodes(case: &Case) -> Result<()> {
    let Rig { client, a, increase, .. } = &case.rig()?;
    let nothing = client.compile_and_load(&Graph::new("nothing"), LoadOptions::new())?;
    a.execute(&nothing, &[])?.future.wait_timeout(TIMEOUT)?;
    let mut graph = Graph::new("edges");
    let scalar = graph.parameter::<u32>([])?;
    let empty = graph.parameter::<u32>([2, 0, 3])?;
    let copy = graph.temporary::<u32>([2, 0, 3])?;
    let seven = graph.constant(&[7u32], [])?;
    graph.copy(&empty, &copy);
    graph.fill(&copy, 1u32);
    graph.launch(increase, 0, (&copy, 1u32));
    [&scalar, &copy, &seven, &scalar].into_iter().for_each(|value| graph.result(value));
    let executable = client.compile_and_load(&graph, LoadOptions::new())?;
    let outputs =
        a.execute(&executable, &[&a.put([5u32], [])?, &a.empty::<u32>([2, 0, 3])?])?.outputs;
    a.fill(&outputs[0], 6u32)?;
    assert_eq!(outputs[1].shape(), [2, 0, 3]);
    assert_eq!(
        outputs.iter().map(values).collect::<Result<Vec<_>>>()?,
        [vec![6], vec![], vec![7], vec![5]]
    );
    Ok(())
}

pub fn a_graph_runs_on_another_client_from_bytes_or_says_why_not(case: &Case) -> Result<()> {
    let rig = &case.rig()?;
    let Rig { client, a, .. } = &case.rig()?;
    let compiled = rig.client.compile(&blend(rig)?)?;
    if compiled.code_size() == 0 {
        assert_fails(compiled.serialize(), Unsupported, "node 0 (launch `add`) is a Rust closure");
        assert_fails(
            client.load(&compiled, LoadOptions::new()),
            InvalidArgument,
            "only the client",
        );
        return Ok(());
    }
    // SAFETY: the bytes are those of a graph whose kernels the target vouches for.
    let read = unsafe { Executable::deserialize(&compiled.serialize()?) }?;
    assert_eq!(
        (read.fingerprint()?, read.memory_needs()),
        (compiled.fingerprint()?, compiled.memory_needs())
    );
    let x = a.put(ramp(1, LEN), [LEN])?;
    let execution = a.execute(&client.load(&read, LoadOptions::new())?, &[&x, &x])?;
    assert_eq!(values(&execution.outputs[0])?, blended(1, 1));
    Ok(())
}

pub fn replicas_run_on_their_own_devices_or_none_does(case: &Case) -> Result<()> {
    let rig @ Rig { client, a, .. } = &case.rig()?;
    let far = &client.device(1)?.stream()?;
    let (sender, seen) = std::sync::mpsc::channel();
    let mut graph = blend(rig)?;
    let given = graph.parameter::<u32>([LEN])?;
    graph.donate(&given)?;
    graph.output(9, &[Some(&given.slice(..1)?)]);
    let report = HostCallback::output(9, 1, move |call| {
        let first = call.operands[0].as_ref().ok_or("no operand")?.as_slice::<u32>()?[0];
        Ok(sender.send((call.replica, call.partition, first))?)
    });
    let options =
        LoadOptions::new().devices([far, a].map(|it| it.device().clone())).callback(report);
    let executable = client.compile_and_load(&graph, options)?;
    let [[x0, y0], [x1, y1]] = [(a, 0), (far, 10)].map(|(it, first)| {
        [first, first + 5].map(|first| it.put(ramp(first, LEN), [LEN]).unwrap())
    });

    assert_fails(
        executable.execute_sharded(&[(a, &[&x0, &x0, &y0]), (far, &[&x1, &x0, &y1])]),
        InvalidArgument,
        "copy_to",
    );
    assert_fails(
        executable.execute_sharded(&[(a, &[&x0, &x0, &y0]), (a, &[&x0, &x0, &y0])]),
        InvalidArgument,
        "two shards",
    );
    let gone = far.zeros::<u32>([LEN])?;
    gone.delete();
    assert_fails(
        executable.execute_sharded(&[(a, &[&x0, &x0, &y0]), (far, &[&x1, &gone, &y1])]),
        InvalidArgument,
        "deleted",
    );
    assert_fails(
        far.execute(&bump(rig, LoadOptions::new())?, &[&x1, &y1]),
        InvalidArgument,
        "not loaded on",
    );

    let done = executable.execute_sharded(&[(a, &[&x0, &x0, &y0]), (far, &[&x1, &x1, &y1])])?;
    assert_eq!(done[1].outputs[0].device(), far.device());
    assert_eq!(
        (values(&done[0].outputs[0])?, values(&done[1].outputs[0])?),
        (blended(0, 0), blended(10, 10))
    );
    let mut seen: Vec<_> = seen.try_iter().collect();
    seen.sort_unstable();
    assert_eq!(seen, [(0, 0, 15), (1, 0, 5)]);
    Ok(())
}

pub fn a_lost_device_fails_executions_and_releases_their_callbacks<T: Losable>(
    case: &Case<T>,
) -> Result<()> {
    let rig @ Rig { client, a, .. } = &case.rig()?;
    case.expect_quarantine();
    let mut graph = blend(rig)?;
    let witness = std::sync::Arc::new(());
    graph.output(0, &[]);
    let kept = witness.clone();
    let callback = HostCallback::output(0, 0, move |_| panic!("it must not run: {kept:?}"));
    let executable = client.compile_and_load(&graph, LoadOptions::new().callback(callback))?;
    let x = a.zeros::<u32>([LEN])?;
    let stall = case.stall(a, Stall::Device)?;
    let executions =
        (0..3).map(|_| a.execute(&executable, &[&x, &x])).collect::<Result<Vec<_>>>()?;
    case.target.lose();
    for execution in executions {
        assert_fails(execution.future.wait_timeout(TIMEOUT), DeviceLost, "");
    }
    assert_fails(a.execute(&executable, &[&x, &x]), DeviceLost, "");
    drop((executable, stall));
    eventually("the callback is released", || std::sync::Arc::strong_count(&witness) == 1);
    Ok(())
}
