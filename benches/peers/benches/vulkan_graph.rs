//! Compares the host's time to enqueue 100 kernels as one executable with that for 100 eager
//! launches.
//!
//! Each call has an input and an output at addresses that no call has had for a long while, so no
//! cache can hold them. The eager baseline's temporaries are made beforehand. Waiting for the
//! device is not timed.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, criterion_group, criterion_main};
use ebbtide::{Array, Client, Graph, LoadOptions, Result, Source};

const KERNELS: usize = 100;
const ITEMS: usize = 64;
/// How many inputs take turns, and how many outputs stay alive. It is more than any of the
/// backend's caches holds.
const RING: usize = 8192;

const NEXT: &str = "
@group(0) @binding(0) var<storage, read> x: array<u32>;
@group(0) @binding(1) var<storage, read_write> y: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    y[id.x] = x[id.x] + 1;
}";

/// Gives the input and the output of each kernel in a chain from `x` to `y`. The values on the way
/// use the arrays of `between` in turn.
fn chain<'a, T>(x: &'a T, between: &'a [T], y: &'a T) -> impl Iterator<Item = (&'a T, &'a T)> {
    let between = between.iter().cycle().take(KERNELS - 1);
    [x].into_iter().chain(between.clone()).zip(between.chain([y]))
}

fn compare(criterion: &mut Criterion) -> Result<()> {
    let client = Client::builder().platform("vulkan").build()?;
    let stream = client.stream()?;
    let next = client.kernel(Source::wgsl(NEXT))?;
    eprintln!("Device: {}", stream.device().device_kind());

    let mut graph = Graph::new("chain");
    let x = graph.parameter::<u32>([ITEMS])?;
    let values = (0..KERNELS).map(|_| graph.temporary::<u32>([ITEMS]));
    let values = values.collect::<Result<Vec<_>>>()?;
    chain(&x, &values[1..], &values[0]).for_each(|args| graph.launch(&next, ITEMS, args));
    graph.result(&values[0]);
    let executable = client.compile_and_load(&graph, LoadOptions::new())?;
    let replayed = |x: &Array| Ok(stream.execute(&executable, &[x])?.outputs.remove(0));

    let between = [stream.empty::<u32>([ITEMS])?, stream.empty::<u32>([ITEMS])?];
    let eager = |x: &Array| {
        let y = stream.empty::<u32>([ITEMS])?;
        chain(x, &between, &y).try_for_each(|args| stream.launch(&next, ITEMS, args).map(drop))?;
        Ok(y)
    };

    let ring = || (0..RING as u32).map(|value| stream.put([value; ITEMS], [ITEMS]));
    let inputs = ring().collect::<Result<Vec<_>>>()?;
    let mut outputs = ring().collect::<Result<VecDeque<_>>>()?;
    let mut turns = inputs.iter().enumerate().cycle();
    let mut group = criterion.benchmark_group("vulkan_graph");
    group.sample_size(40).sampling_mode(SamplingMode::Flat);
    let replayed: &dyn Fn(&Array) -> Result<Array> = &replayed;
    for (name, enqueue) in [("ebbtide", replayed), ("baseline", &eager)] {
        let mut call = |_| {
            let (value, x) = turns.next().unwrap();
            let start = Instant::now();
            let y = enqueue(x).unwrap();
            let elapsed = start.elapsed();
            assert_eq!(y.to_vec::<u32>().unwrap(), [(value + KERNELS) as u32; ITEMS], "{name}");
            outputs.push_back(y);
            outputs.pop_front();
            elapsed
        };
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|calls| (0..calls).map(&mut call).sum::<Duration>())
        });
    }
    Ok(())
}

fn vulkan_graph(criterion: &mut Criterion) {
    compare(criterion).unwrap();
}

criterion_group!(benches, vulkan_graph);
criterion_main!(benches);
