//! Scenarios about graphs whose work differs between executions: held arrays, scalars, loops and
//! branches.

use std::sync::mpsc;

use ebbtide::ErrorKind::{CallbackFailed, Closed, InvalidArgument, Timeout};
use ebbtide::{DType, Graph, HostCallback, LoadOptions, Result, Scalar};

use super::memory::{BRIEFLY, stats};
use super::{Case, Rig, Stall, ramp, values};
use crate::{TIMEOUT, assert_fails};

const LEN: usize = 256;

pub fn a_graph_views_bytes_as_wider_elements_if_they_are_aligned(case: &Case) -> Result<()> {
    let Rig { client, a, add, .. } = &case.rig()?;
    let mut graph = Graph::new("double");
    let words = graph.parameter::<u8>([8])?.view(DType::U32)?;
    let out = graph.temporary::<u8>([8])?;
    graph.launch(add, 2, (&words, &words, &out.view(DType::U32)?));
    graph.result(&out);
    let double = client.compile_and_load(&graph, LoadOptions::new())?;
    let bytes = a.put(Vec::from_iter(0u8..12), [12])?;
    let doubled = a.execute(&double, &[&bytes.slice(4..)?])?.outputs[0].to_vec::<u8>()?;
    assert_eq!(doubled, [8, 10, 12, 14, 16, 18, 20, 22]);
    assert_fails(a.execute(&double, &[&bytes.slice(1..9)?]), InvalidArgument, "multiple of 4");
    Ok(())
}

pub fn held_arrays_are_used_in_place_and_in_order(case: &Case) -> Result<()> {
    for how in Stall::BOTH {
        let Rig { client, a, b, add, increase } = &case.rig()?;
        let weights = a.put(ramp(0, LEN), [LEN])?;
        let total = a.zeros::<u32>([LEN])?;
        let mut graph = Graph::new("accumulate");
        let held_weights = graph.hold(&weights);
        let held_total = graph.hold_mut(&total);
        let sum = graph.temporary::<u32>([LEN])?;
        graph.launch(add, LEN, (&held_weights, &held_total, &sum));
        graph.copy(&sum, &held_total);
        let before = stats(client).bytes_in_use;
        let accumulate = client.compile_and_load(&graph, LoadOptions::new())?;
        assert!(stats(client).bytes_in_use < before + 4 * LEN as u64, "an array was copied");

        let stall = case.stall(b, how)?;
        b.launch(increase, LEN, (&weights, 1u32))?;
        a.execute(&accumulate, &[])?;
        b.launch(increase, LEN, (&weights, 1u32))?;
        let last = a.execute(&accumulate, &[])?.future;
        drop((graph, accumulate, weights));
        assert_fails(last.wait_timeout(BRIEFLY), Timeout, "");
        drop(stall);
        assert_eq!(values(&total)?, Vec::from_iter((0..LEN as u32).map(|at| 2 * at + 3)));
    }
    Ok(())
}

pub fn one_graph_serves_every_start_and_length_within_its_bounds(case: &Case) -> Result<()> {
    let Rig { client, a, increase, .. } = &case.rig()?;
    let table = a.zeros::<u32>([LEN])?;
    let mut graph = Graph::new("window");
    let start = graph.integer(0..=100)?;
    let len = graph.integer(0..=156)?;
    let amount = graph.scalar::<u32>();
    let held = graph.hold_mut(&table);
    let window = held.slice_at(&start, &len)?;
    let copy = graph.temporary::<u32>([156])?;
    graph.launch_sized(increase, &len, (&window, &amount));
    // A device may record a run of steps this long, and must not do so with the scalars in it.
    for _ in 0..4 {
        graph.launch_sized(increase, &len, (&window, &(&start * 2 + 1)));
    }
    graph.fill(&copy, 7u32);
    graph.copy(&window, &copy.slice_at(0, &len)?);
    graph.fill(&held.slice_at(&start, len.min(1))?, 9u32);
    graph.result(&copy);
    let executable = client.compile_and_load(&graph, LoadOptions::new())?;

    let run = |start: usize, len: usize, amount: u32| {
        let scalars = [Scalar::new(start as u8), Scalar::new(len as i64), Scalar::new(amount)];
        a.execute_with(&executable, &[], &scalars)
    };
    let mut expected = vec![0; LEN];
    let calls = [(0, 64), (0, 64), (0, 64), (64, 64), (3, 0), (100, 156), (0, 0), (7, 1), (0, 156)];
    for (amount, (start, len)) in (1..).zip(calls) {
        let window = &mut expected[start..start + len];
        window.iter_mut().for_each(|it| *it += amount + 4 * (2 * start as u32 + 1));
        let mut copied = window.to_vec();
        copied.resize(156, 7);
        window[..len.min(1)].fill(9);
        assert_eq!(values(&run(start, len, amount)?.outputs[0])?, copied);
    }
    assert_fails(run(101, 1, 0), InvalidArgument, "it is 101, and must be from 0 to 100");
    assert_fails(a.execute(&executable, &[]), InvalidArgument, "takes 3 scalars, not 0");
    assert_eq!(values(&table)?, expected);
    Ok(())
}

pub fn counted_loops_nest_and_their_indices_are_scalars(case: &Case) -> Result<()> {
    let Rig { client, a, increase, .. } = &case.rig()?;
    let mut graph = Graph::new("triangle");
    let rows = graph.integer(0..=3)?;
    let table = graph.temporary::<u32>([3, 150])?;
    graph.fill(&table, 0u32);
    graph.repeat(&rows, |graph, row| {
        let cells = table.slice_at(row, 1)?.reshape([150])?;
        // The longest of these loops is more than is unrolled at once.
        graph.repeat(row * 70 + 10, |graph, column| {
            graph.launch(increase, 1, (&cells.slice_at(column, 1)?, &(row * 1000 + column + 1)));
            Ok(())
        })
    })?;
    graph.result(&table);
    let triangle = client.compile_and_load(&graph, LoadOptions::new())?;
    for rows in [3u32, 0, 2] {
        let cell = |at: u32| match (at / 150, at % 150) {
            (row, column) if row < rows && column < row * 70 + 10 => row * 1000 + column + 1,
            _ => 0,
        };
        let outputs = a.execute_with(&triangle, &[], &[Scalar::new(rows)])?.outputs;
        assert_eq!(values(&outputs[0])?, Vec::from_iter((0..450).map(cell)));
    }
    Ok(())
}

pub fn loops_and_branches_follow_the_data_and_block_nobody(case: &Case) -> Result<()> {
    for how in Stall::BOTH {
        let Rig { client, a, b, increase, .. } = &case.rig()?;
        let mut graph = Graph::new("count down");
        let left = graph.parameter::<u32>([1])?;
        graph.donate(&left)?;
        let tally = graph.temporary::<u32>([1])?;
        graph.fill(&tally, 0u32);
        graph.repeat_while(&left, |graph| {
            graph.launch(increase, 1, (&left, u32::MAX));
            graph.branch(&left, 3, |graph, case| {
                graph.launch(increase, 1, (&tally, [1u32, 10, 100][case]));
                Ok(())
            })
        })?;
        graph.result(&tally);
        let count_down = client.compile_and_load(&graph, LoadOptions::new())?;

        let late = b.put([2u32], [1])?;
        let none = a.put([0u32], [1])?;
        assert_eq!(values(&a.execute(&count_down, &[&none])?.outputs[0])?, [0]);
        let stall = case.stall(b, how)?;
        b.launch(increase, 1, (&late, 3u32))?;
        let execution = a.execute(&count_down, &[&late])?;
        a.launch(increase, 1, (&execution.outputs[0], 1000u32))?;
        drop((count_down, late));
        assert_fails(execution.future.wait_timeout(BRIEFLY), Timeout, "");
        drop(stall);
        assert_eq!(values(&execution.outputs[0])?, [1311]);
    }
    Ok(())
}

pub fn a_failure_ends_a_loop_and_marks_what_it_would_have_written(case: &Case) -> Result<()> {
    let Rig { client, a, increase, .. } = &case.rig()?;
    let state = a.zeros::<u32>([1])?;
    let mut graph = Graph::new("doomed");
    let held = graph.hold_mut(&state);
    graph.repeat(1_000_000, |graph, _| {
        graph.launch(increase, 1, (&held, 1u32));
        graph.output(0, &[Some(&held)]);
        Ok(())
    })?;
    let (sender, seen) = mpsc::channel();
    let watch = HostCallback::output(0, 1, move |call| {
        let count = call.operands[0].as_ref().ok_or("no operand")?.as_slice::<u32>()?[0];
        sender.send(count)?;
        if count == 3 { Err("enough".into()) } else { Ok(()) }
    });
    let doomed = client.compile_and_load(&graph, LoadOptions::new().callback(watch))?;
    assert_fails(a.execute(&doomed, &[])?.future.wait_timeout(TIMEOUT), CallbackFailed, "enough");
    assert_eq!(Vec::from_iter(seen.try_iter()), [1, 2, 3]);
    assert_fails(values(&state), CallbackFailed, "enough");
    a.fill(&state, 5u32)?;
    assert_eq!(values(&state)?, [5]);
    client.synchronize()
}

pub fn a_close_lets_a_queued_branch_finish(case: &Case) -> Result<()> {
    let Rig { client, a, .. } = &case.rig()?;
    let mut graph = Graph::new("branch");
    let selector = graph.constant(&[0u32], [])?;
    let out = graph.temporary::<u32>([1])?;
    graph.fill(&out, 0u32);
    graph.branch(&selector, 2, |graph, _| {
        graph.fill(&out, 1u32);
        Ok(())
    })?;
    let executable = client.compile_and_load(&graph, LoadOptions::new())?;
    let stall = case.stall(a, Stall::Callback)?;
    let done = a.execute(&executable, &[])?.future;
    // Its constant would otherwise outlive the close, and go back to the driver a little later.
    drop(executable);
    assert_fails(client.close(BRIEFLY), Timeout, "");
    drop(stall);
    done.wait_timeout(TIMEOUT)
}

pub fn an_endless_loop_delays_no_other_stream_and_is_abandoned_at_close(case: &Case) -> Result<()> {
    let Rig { client, a, b, increase, .. } = &case.rig()?;
    let mut graph = Graph::new("endless");
    let flag = graph.constant(&[true], [])?;
    let count = graph.temporary::<u32>([1])?;
    graph.fill(&count, 0u32);
    graph.repeat_while(&flag, |graph| {
        graph.launch(increase, 1, (&count, 1u32));
        Ok(())
    })?;
    let endless = a.execute(&client.compile_and_load(&graph, LoadOptions::new())?, &[])?.future;
    let other = b.put([1u32], [1])?;
    b.launch(increase, 1, (&other, 1u32))?;
    assert_eq!(values(&other)?, [2]);
    drop(other);
    assert_fails(endless.wait_timeout(BRIEFLY), Timeout, "");
    client.close(TIMEOUT)?;
    assert_fails(endless.wait(), Closed, "node 1 (repeat while) was abandoned");
    Ok(())
}
