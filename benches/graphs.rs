//! Benchmarks of graphs, on the CPU backend: the cost of queueing an execution beside that of
//! launching its kernels one by one, the same for a counted loop, and how the time to compile grows
//! with the graph. `cargo xtask bench` prints the ratios.
#![allow(missing_docs, reason = "criterion's macros")]

use std::collections::VecDeque;
use std::fs;
use std::ops::Range;
use std::time::{Duration, Instant};

use criterion::{Bencher, Criterion, criterion_group, criterion_main};
use ebbtide::{Array, Client, Graph, Kernel, LoadOptions, Result, Scalar, Source, Stream};

const LEN: usize = 64;
const KERNELS: usize = 100;
/// How many calls are timed between two synchronisations. All their launches fit within a stream's
/// limit on run-ahead, so no timed call waits for the device.
const BURST: u64 = 8;
/// How many inputs are used in rotation, and how many outputs are kept alive, so that consecutive
/// calls see different addresses.
const RING: usize = 64;
/// How many iterations of a loop count as one for criterion.
const ITERATIONS: u64 = 1000;

fn start() -> Result<(Client, Kernel)> {
    let client = Client::builder().platform("cpu").build()?;
    let add = |at: Range<usize>, a: &[f32], b: &[f32], out: &mut [f32]| {
        at.zip(out).for_each(|(index, out)| *out = a[index] + b[index]);
    };
    client.kernel(Source::closure("add", add)).map(|add| (client, add))
}

/// Times `call`, which queues work that turns an input into a new output. The time that is spent
/// waiting for the work is left out.
fn enqueue(bencher: &mut Bencher<'_>, stream: &Stream, call: impl Fn(&Array) -> Result<Array>) {
    let inputs: Vec<_> = (0..RING).map(|_| stream.zeros::<f32>([LEN]).unwrap()).collect();
    let mut inputs = inputs.iter().cycle();
    let mut outputs = VecDeque::new();
    bencher.iter_custom(|count| {
        let mut total = Duration::ZERO;
        for done in (0..count).step_by(BURST as usize) {
            let start = Instant::now();
            for input in inputs.by_ref().take(BURST.min(count - done) as usize) {
                outputs.push_front(call(input).unwrap());
                outputs.truncate(RING);
            }
            total += start.elapsed();
            stream.synchronize().unwrap();
        }
        total
    });
}

/// Compares one execution of a chain of [`KERNELS`] kernels with that many launches.
fn replay(criterion: &mut Criterion) -> Result<()> {
    let (client, add) = start()?;
    let stream = client.stream()?;
    let mut graph = Graph::new("chain");
    let input = graph.parameter::<f32>([LEN])?;
    let mut last = input.clone();
    for _ in 0..KERNELS {
        let next = graph.temporary::<f32>([LEN])?;
        graph.launch(&add, LEN, (&input, &last, &next));
        last = next;
    }
    graph.result(&last);
    let executable = client.compile_and_load(&graph, LoadOptions::new())?;

    let mut group = criterion.benchmark_group("graph_enqueue");
    group.bench_function("ebbtide", |bencher| {
        enqueue(bencher, &stream, |input| {
            Ok(stream.execute(&executable, &[input])?.outputs.remove(0))
        });
    });
    // The baseline has its temporaries ready, and allocates only its output.
    let temporaries = [stream.empty::<f32>([LEN])?, stream.empty::<f32>([LEN])?];
    group.bench_function("baseline", |bencher| {
        enqueue(bencher, &stream, |input| {
            let output = stream.empty::<f32>([LEN])?;
            let mut last = input;
            for next in temporaries.iter().cycle().take(KERNELS - 1).chain([&output]) {
                stream.launch(&add, LEN, (input, last, next))?;
                last = next;
            }
            Ok(output)
        });
    });
    Ok(())
}

/// The processor time that the process has used, less that of the threads which play the device. It
/// is `None` where the system does not say.
fn host_time() -> Option<Duration> {
    let mut nanoseconds = 0;
    for thread in fs::read_dir("/proc/self/task").ok()?.flatten() {
        let read = |file| fs::read_to_string(thread.path().join(file)).unwrap_or_default();
        if !["ebbtide-stream", "ebbtide-kernel"].iter().any(|it| read("comm").starts_with(it)) {
            nanoseconds += read("schedstat").split(' ').next()?.parse().unwrap_or(0);
        }
    }
    (nanoseconds > 0).then(|| Duration::from_nanos(nanoseconds))
}

/// Times `run`, which does the given number of iterations and waits for them. It counts the time of
/// the caller and of the thread that drives a loop, or failing that the time on the clock.
fn on_host(bencher: &mut Bencher<'_>, run: impl Fn(u64) -> Result<()>) {
    bencher.iter_custom(|count| {
        let start = Instant::now();
        let before = host_time();
        run(count * ITERATIONS).unwrap();
        let used = host_time().zip(before).and_then(|(after, before)| after.checked_sub(before));
        used.filter(|it| !it.is_zero()).unwrap_or_else(|| start.elapsed())
    });
}

/// Compares the host's time for a counted loop of three kernels with that for as many launches.
fn counted_loop(criterion: &mut Criterion) -> Result<()> {
    let (client, add) = start()?;
    let stream = client.stream()?;
    let arrays = [(); 3].map(|()| stream.zeros::<f32>([LEN]).unwrap());
    let mut graph = Graph::new("loop");
    let count = graph.integer(0..=i64::MAX)?;
    let values = arrays.each_ref().map(|array| graph.hold_mut(array));
    graph.repeat(count, |graph, _| {
        for at in 0..3 {
            graph.launch(&add, LEN, (&values[at], &values[at], &values[(at + 1) % 3]));
        }
        Ok(())
    })?;
    let executable = client.compile_and_load(&graph, LoadOptions::new())?;

    let mut group = criterion.benchmark_group("graph_loop");
    group.sample_size(20).bench_function("ebbtide", |bencher| {
        on_host(bencher, |count| {
            stream.execute_with(&executable, &[], &[Scalar::new(count)])?.future.wait()
        });
    });
    group.bench_function("baseline", |bencher| {
        on_host(bencher, |count| {
            for at in (0..count).flat_map(|_| 0..3) {
                stream.launch(&add, LEN, (&arrays[at], &arrays[at], &arrays[(at + 1) % 3]))?;
            }
            stream.synchronize()
        });
    });
    Ok(())
}

/// The shape of a graph. Each node reads the latest value and one other. Given the node's index and
/// the number of nodes, this returns the index of that other value.
type Pattern = fn(usize, usize, &mut fastrand::Rng) -> usize;

/// Like a training step: each value of the first half is kept until the second half reads it.
const THERE_AND_BACK: Pattern = |node, nodes, random| match node < nodes / 2 {
    true => node - random.usize(..=node.min(8)),
    false => nodes - node,
};

/// Few values are live at once, so that gaps matter and the planner has to search.
const NARROW: Pattern = |node, _, random| node - random.usize(..=node.min(100));

/// Builds a graph of `nodes` launches, whose values have random sizes.
fn patterned(add: &Kernel, nodes: usize, pattern: Pattern) -> Result<Graph> {
    let mut graph = Graph::new("patterned");
    let mut random = fastrand::Rng::with_seed(0);
    let mut values = vec![graph.parameter::<f32>([LEN])?];
    for node in 0..nodes {
        let other = pattern(node, nodes, &mut random);
        let next = graph.temporary::<f32>([LEN << random.usize(..12)])?;
        graph.launch(add, 1, (&values[node], &values[other], &next));
        values.push(next);
    }
    graph.result(&values[nodes]);
    Ok(graph)
}

/// Compares compiling 10,000 nodes with compiling 1,000. Linear growth would give a ratio of 10.
fn compile(criterion: &mut Criterion) -> Result<()> {
    let (client, add) = start()?;
    for (group, pattern) in [("graph_compile", THERE_AND_BACK), ("graph_compile_narrow", NARROW)] {
        let mut group = criterion.benchmark_group(group);
        for (name, nodes) in [("ebbtide", 10_000), ("baseline", 1_000)] {
            let graph = patterned(&add, nodes, pattern)?;
            group.sample_size(20).bench_function(name, |bencher| {
                bencher.iter(|| client.compile_and_load(&graph, LoadOptions::new()).unwrap());
            });
        }
    }
    Ok(())
}

fn graphs(criterion: &mut Criterion) {
    for benchmark in [replay, counted_loop, compile] {
        benchmark(criterion).unwrap();
    }
}

criterion_group!(benches, graphs);
criterion_main!(benches);
