//! Memory plans, and fingerprints.

use ebbtide::{Graph, Kernel, LoadOptions, PlannedBuffer, Result, Threshold};

use crate::{combine, cpu};

/// A graph in which each value is made from the one before: a parameter of one byte, then
/// temporaries of these `sizes`, then a result of one byte.
fn chain(kernel: &Kernel, sizes: &[usize]) -> Result<Graph> {
    let mut graph = Graph::new("chain");
    let mut last = graph.parameter::<u8>([1])?;
    for &size in sizes.iter().chain(&[1]) {
        let next = graph.temporary::<u8>([size])?;
        graph.launch(kernel, 1, (&last, &last, &next));
        last = next;
    }
    graph.result(&last);
    Ok(graph)
}

#[test]
fn the_fraction_and_the_threshold_decide_which_temporaries_are_freed_early() -> Result<()> {
    let client = cpu()?;
    let graph = chain(&combine(&client)?, &[4096, 256, 4096, 256, 1024])?;
    let on = Threshold::Bytes(0);
    for (fraction, threshold, scratch) in [
        (1.0, on, 4352),
        (0.5, on, 4608),
        (0.3, on, 5632),
        (0.0, on, 9728),
        (1.0, Threshold::Off, 9728),
    ] {
        let mut settings = client.gc_settings()?;
        settings.fraction = fraction;
        settings.threshold = threshold;
        client.set_gc_settings(settings)?;
        let needs = client.compile(&graph)?.memory_needs();
        assert_eq!((needs.temp_bytes, needs.peak_bytes()), (scratch, scratch + 2), "{fraction}");
    }
    Ok(())
}

#[test]
fn an_execution_takes_its_planned_peak() -> Result<()> {
    let client = cpu()?;
    let graph = chain(&combine(&client)?, &[1 << 20; 8])?;
    let executable = client.compile_and_load(&graph, LoadOptions::new())?;
    executable.execute(&[&client.put([1u8], [1])?])?.future.wait()?;
    let planned = executable.memory_needs().peak_bytes();
    let stats = client.device(0)?.memory_stats()?;
    // The pool rounds the input, the output and the (empty) constants up to 64 bytes each.
    assert_eq!((planned, stats.peak_bytes_in_use), ((2 << 20) + 2, (2 << 20) + 3 * 64));
    Ok(())
}

#[test]
fn the_plan_shows_each_value_with_its_lifetime_and_an_output_in_a_donated_input() -> Result<()> {
    let client = cpu()?;
    let mut graph = Graph::new("shown");
    let x = graph.parameter::<u8>([2, 3])?;
    let one = graph.constant(&[1u8], [])?;
    let _unused = graph.temporary::<u8>([99])?;
    let sum = graph.temporary::<u8>([1])?;
    let out = graph.temporary::<u8>([6])?;
    graph.donate(&x)?;
    graph.launch(&combine(&client)?, 1, (&x, &one, &sum));
    graph.launch(&combine(&client)?, 1, (&sum, &one, &out));
    graph.result(&out);
    graph.result(&out.slice(4..)?);
    let expected = "\
graph `shown`: peak 10 B, with at most 9 B live at once
inputs 6 B, outputs 8 B (6 B of that in donated inputs), scratch 1 B, constants 1 B

node 0 (launch `combine`): %0, %1, %3
node 1 (launch `combine`): %3, %1, %4
node 2 (copy): %4, %5

value   type                    nodes         place
%0      uint8[2, 3]             0 to 0        input 0
%1      uint8[]                 0 to 2        constants
%3      uint8[1]                0 to 1        scratch
%4      uint8[6]                1 to 2        input 0
%5      uint8[2]                2 to 2        output 1";
    assert_eq!(client.compile(&graph)?.plan()?.to_string(), expected);
    Ok(())
}

#[test]
fn fingerprints_tell_graphs_and_closures_apart() -> Result<()> {
    let client = cpu()?;
    let kernel = combine(&client)?;
    let namesake = combine(&client)?;
    let of = |kernel, sizes| Ok(client.compile(&chain(kernel, sizes)?)?.fingerprint()?.to_owned());
    let all: Result<Vec<_>> =
        [of(&kernel, &[8]), of(&kernel, &[8]), of(&kernel, &[9]), of(&namesake, &[8])]
            .into_iter()
            .collect();
    let all = all?;
    assert!(all[0].len() == 64 && all[0] == all[1] && all[0] != all[2] && all[0] != all[3]);
    Ok(())
}

/// A graph in which each node makes a value of 256 B to 4 MiB from two earlier values, most often
/// recent ones. A value that no node reads becomes a result one time in four.
fn random_graph(kernel: &Kernel, random: &mut fastrand::Rng) -> Result<Graph> {
    let mut graph = Graph::new("random");
    // Each value, and whether some node reads it.
    let mut values = vec![(graph.parameter::<u8>([1])?, true)];
    for _ in 0..random.usize(20..300) {
        let [a, b] = [4, if random.u8(..5) == 0 { usize::MAX } else { 8 }].map(|reach| {
            let index = values.len() - 1 - random.usize(..values.len().min(reach));
            values[index].1 = true;
            values[index].0.clone()
        });
        let next = graph.temporary::<u8>([(8.0 + 14.0 * random.f64()).exp2() as usize])?;
        graph.launch(kernel, 1, (&a, &b, &next));
        values.push((next, false));
    }
    values.iter().filter(|it| !it.1 && random.u8(..4) == 0).for_each(|it| graph.result(&it.0));
    Ok(graph)
}

/// Run with `--nocapture`, this prints the figures that `docs/performance.md` quotes.
#[test]
fn the_planned_peak_of_random_graphs_is_near_the_largest_live_sum() -> Result<()> {
    let client = cpu()?;
    let mut random = fastrand::Rng::with_seed(0);
    let kernel = combine(&client)?;
    let mut ratios = Vec::new();
    // Counts temporaries that lie in an output's buffer. The result itself is at offset 0.
    let mut borrowers = 0;
    for _ in 0..201 {
        let executable = client.compile(&random_graph(&kernel, &mut random)?)?;
        let plan = executable.plan()?;
        ratios.push(executable.memory_needs().peak_bytes() as f64 / plan.live_bytes() as f64);
        borrowers += plan
            .values()
            .iter()
            .filter(|it| matches!(it.buffer, PlannedBuffer::Output(_)) && it.offset > 0)
            .count();
    }
    ratios.sort_by(f64::total_cmp);
    println!("planned over live: median {:.3}, worst {:.3}", ratios[100], ratios[200]);
    assert!(ratios[0] >= 1.0 && ratios[100] <= 1.1 && borrowers > 0, "{ratios:?}");
    Ok(())
}
