//! Compares the Vulkan backend with wgpu and raw ash, both batched by hand. All three run the same
//! WGSL on the same device.
//!
//! Each runtime implements [`Dispatch`], and perhaps [`Churn`], in a module of its own. Every
//! benchmark checks its runtime's results once before it is timed.

#[path = "vulkan/with_ash.rs"]
mod with_ash;
#[path = "vulkan/with_ebbtide.rs"]
mod with_ebbtide;
#[path = "vulkan/with_wgpu.rs"]
mod with_wgpu;

use std::time::{Duration, Instant};

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode, criterion_group, criterion_main};

use crate::with_ash::Ash;
use crate::with_ebbtide::Ebbtide;
use crate::with_wgpu::Wgpu;

/// The number of items in a dispatch, which is one workgroup.
const ITEMS: usize = 64;
const BYTES: u64 = (ITEMS * size_of::<f32>()) as u64;
const DISPATCHES: usize = 1000;
const TEMPORARY_BYTES: u64 = 64 << 10;

const ADD: &str = "
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    y[id.x] += x[id.x];
}";

/// The kernel for temporaries. It does not read `y`, which therefore need not start at zero.
const DOUBLE: &str = "
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    y[id.x] = 2.0 * x[id.x];
}";

/// The contents of `x`.
fn input() -> Vec<f32> {
    (1..=ITEMS).map(|item| item as f32).collect()
}

fn input_bytes() -> Vec<u8> {
    input().into_iter().flat_map(f32::to_ne_bytes).collect()
}

/// Runs [`ADD`] on outputs that were made beforehand.
trait Dispatch {
    const NAME: &str;
    type Outputs;

    /// Makes `count` outputs of [`ITEMS`] zeros.
    fn outputs(&self, count: usize) -> Self::Outputs;

    /// Adds `x` to each output `repeats` times, with one dispatch for each addition, and waits.
    /// Returns the time at which the wait began.
    fn add(&self, outputs: &Self::Outputs, repeats: usize) -> Instant;

    /// Returns the values of all the outputs, one after another.
    fn read(&self, outputs: &Self::Outputs) -> Vec<f32>;
}

/// Runs [`DOUBLE`] on outputs that live for one dispatch.
trait Churn: Dispatch {
    type Temporary;

    /// Allocates and writes [`DISPATCHES`] temporaries, hands each to `used`, and waits. Returns
    /// the time at which the wait began.
    fn churn(&self, used: impl FnMut(Self::Temporary)) -> Instant;

    /// Returns the first [`ITEMS`] values of each temporary, one after another.
    fn read_temporaries(&self, temporaries: &[Self::Temporary]) -> Vec<f32>;
}

type Group<'a> = BenchmarkGroup<'a, WallTime>;

fn group<'a>(criterion: &'a mut Criterion, name: &str) -> Group<'a> {
    let mut group = criterion.benchmark_group(name);
    group.sample_size(40).sampling_mode(SamplingMode::Flat);
    group
}

/// Checks that `values` is `count` copies of `factor * x`.
fn check(name: &str, values: &[f32], count: usize, factor: usize) {
    let expected: Vec<_> = input().iter().map(|x| x * factor as f32).collect();
    assert_eq!(values.len(), count * ITEMS, "{name}");
    for (index, output) in values.chunks(ITEMS).enumerate() {
        assert_eq!(output, expected, "output {index} of {name}");
    }
}

fn dispatch<R: Dispatch>(group: &mut Group<'_>, runtime: &R, count: usize, repeats: usize) {
    let outputs = runtime.outputs(count);
    runtime.add(&outputs, repeats);
    check(R::NAME, &runtime.read(&outputs), count, repeats);
    group.bench_function(R::NAME, |bencher| bencher.iter(|| runtime.add(&outputs, repeats)));
}

fn churn<R: Churn>(group: &mut Group<'_>, runtime: &R) {
    let mut kept = Vec::new();
    runtime.churn(|temporary| kept.push(temporary));
    check(R::NAME, &runtime.read_temporaries(&kept), DISPATCHES, 2);
    drop(kept);
    group.bench_function(R::NAME, |bencher| bencher.iter(|| runtime.churn(drop)));
}

/// Times the host's part of `work`. That is everything before the wait, whose start it returns.
fn enqueue(group: &mut Group<'_>, name: &str, work: impl Fn() -> Instant) {
    let once = |_| {
        let start = Instant::now();
        work() - start
    };
    group.bench_function(name, |bencher| {
        bencher.iter_custom(|count| (0..count).map(once).sum::<Duration>());
    });
}

fn enqueue_in_place<R: Dispatch>(group: &mut Group<'_>, runtime: &R) {
    let outputs = runtime.outputs(1);
    enqueue(group, R::NAME, || runtime.add(&outputs, DISPATCHES));
}

fn vulkan(criterion: &mut Criterion) {
    let ebbtide = Ebbtide::new();
    let device = ebbtide.device_name();
    eprintln!("Device: {device}");
    let wgpu = Wgpu::new(device);
    let ash = Ash::new(device);

    for (name, count, repeats) in
        [("vulkan_dependent", 1, DISPATCHES), ("vulkan_independent", DISPATCHES, 1)]
    {
        let mut batches = group(criterion, name);
        dispatch(&mut batches, &ebbtide, count, repeats);
        dispatch(&mut batches, &wgpu, count, repeats);
        dispatch(&mut batches, &ash, count, repeats);
    }

    let mut round_trips = group(criterion, "vulkan_round_trip");
    dispatch(&mut round_trips, &ebbtide, 1, 1);
    dispatch(&mut round_trips, &wgpu, 1, 1);
    round_trips.finish();

    let mut temporaries = group(criterion, "vulkan_churn");
    churn(&mut temporaries, &ebbtide);
    churn(&mut temporaries, &wgpu);
    temporaries.finish();

    let mut in_place = group(criterion, "vulkan_enqueue");
    enqueue_in_place(&mut in_place, &ebbtide);
    enqueue_in_place(&mut in_place, &wgpu);
    in_place.finish();

    let mut new_outputs = group(criterion, "vulkan_enqueue_new");
    enqueue(&mut new_outputs, Ebbtide::NAME, || ebbtide.churn(drop));
    enqueue(&mut new_outputs, Wgpu::NAME, || wgpu.churn(drop));
}

criterion_group!(benches, vulkan);
criterion_main!(benches);
