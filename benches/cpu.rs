//! Benchmarks of the CPU backend, each beside a baseline that does the same without Ebbtide.
//! Launches are compared with a plain worker thread, transfers with `memcpy`, and a large kernel
//! with rayon. `cargo xtask bench` prints the ratios.
#![allow(missing_docs, reason = "criterion's macros")]

use std::hint::black_box;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use criterion::{Bencher, Criterion, SamplingMode, criterion_group, criterion_main};
use crossbeam_channel::{Receiver, Sender, bounded};
use ebbtide::{Client, Source};
use rayon::prelude::*;

/// The length of the arrays in the launch benchmarks. It is so small that only overhead is timed.
const TINY: usize = 4;

type Job = Box<dyn FnOnce() + Send>;

/// The baseline for launches: a thread that runs boxed closures. Like a stream with the default
/// settings, it queues at most 1,024 of them.
struct Worker {
    /// Each job comes with whether the thread should reply on `done` when the job has run.
    jobs: Sender<(Job, bool)>,
    done: Receiver<()>,
    /// Two inputs and an output. Only the worker's thread accesses the elements, so their `Relaxed`
    /// accesses pair with nothing. They are atomic only so that safe code can write them.
    arrays: [Arc<[AtomicU32; TINY]>; 3],
}

impl Worker {
    fn start() -> Self {
        let (jobs, inbox) = bounded::<(Job, bool)>(1024);
        let (reply, done) = bounded(1024);
        thread::spawn(move || {
            for (job, wants_reply) in inbox {
                job();
                if wants_reply {
                    reply.send(()).unwrap();
                }
            }
        });
        Self { jobs, done, arrays: Default::default() }
    }

    fn launch(&self, wait: bool) {
        let [a, b, out] = self.arrays.clone();
        let add = move || {
            (0..TINY)
                .for_each(|at| out[at].store(a[at].load(Relaxed) + b[at].load(Relaxed), Relaxed))
        };
        self.jobs.send((Box::new(add), wait)).unwrap();
        if wait {
            self.done.recv().unwrap();
        }
    }
}

/// Times launches that are issued back to back. Only the last is waited for; `launch`'s argument
/// says whether to wait.
fn stream_of(bencher: &mut Bencher<'_>, launch: &dyn Fn(bool)) {
    bencher.iter_custom(|count| {
        let start = Instant::now();
        (1..=count).for_each(|index| launch(index == count));
        start.elapsed()
    });
}

/// Times a launch and the wait for it.
fn round_trip(bencher: &mut Bencher<'_>, launch: &dyn Fn(bool)) {
    bencher.iter(|| launch(true));
}

/// Times a launch and the wait for it, after a pause in which the worker can go to sleep.
fn round_trip_after_idle(bencher: &mut Bencher<'_>, launch: &dyn Fn(bool)) {
    let once = |_| {
        thread::sleep(Duration::from_millis(1));
        let start = Instant::now();
        launch(true);
        start.elapsed()
    };
    bencher.iter_custom(|count| (0..count).map(once).sum());
}

fn cpu() -> Client {
    Client::builder().platform("cpu").build().unwrap()
}

fn launches(criterion: &mut Criterion) {
    let client = cpu();
    let worker = Worker::start();
    let add = |items: Range<usize>, a: &[u32], b: &[u32], out: &mut [u32]| {
        items.zip(out).for_each(|(at, out)| *out = a[at] + b[at]);
    };
    let add = client.kernel(Source::closure("add", add)).unwrap();
    let stream = client.stream().unwrap();
    let [a, b, out] = [(); 3].map(|()| stream.zeros::<u32>([TINY]).unwrap());
    let launch = |wait: bool| {
        let future = stream.launch(&add, TINY, (&a, &b, &out)).unwrap();
        if wait {
            future.wait().unwrap();
        }
    };
    type Pattern = fn(&mut Bencher<'_>, &dyn Fn(bool));
    let patterns: [(_, Pattern); 3] = [
        ("launches", stream_of),
        ("round_trip", round_trip),
        ("round_trip_idle", round_trip_after_idle),
    ];
    for (name, pattern) in patterns {
        let mut group = criterion.benchmark_group(name);
        group.bench_function("ebbtide", |bencher| pattern(bencher, &launch));
        group.bench_function("baseline", |bencher| pattern(bencher, &|wait| worker.launch(wait)));
    }
}

/// Times `ours` and `baseline` as one group, with few samples, since each call is slow.
fn compare(
    criterion: &mut Criterion,
    name: &str,
    mut ours: impl FnMut(),
    mut baseline: impl FnMut(),
) {
    let mut group = criterion.benchmark_group(name);
    group.sample_size(40).sampling_mode(SamplingMode::Flat);
    group.bench_function("ebbtide", |bencher| bencher.iter(&mut ours));
    group.bench_function("baseline", |bencher| bencher.iter(&mut baseline));
}

/// Times an upload, a read and a kernel on arrays of 256 MiB.
fn bandwidth(criterion: &mut Criterion) {
    const LEN: usize = (256 << 20) / 4;
    let client = cpu();
    let stream = client.stream().unwrap();
    let source = vec![1f32; LEN];
    let mut ours = vec![2f32; LEN];
    let mut theirs = vec![2f32; LEN];
    let put = || stream.put(&source, [LEN]).unwrap();
    let mut memcpy = || black_box(&mut theirs).copy_from_slice(black_box(&source));
    compare(criterion, "put", || put().block_until_ready().unwrap(), &mut memcpy);
    let x = put();
    let y = put();
    compare(criterion, "read", || x.read_into(black_box(&mut ours)).unwrap(), &mut memcpy);

    let saxpy = |items: Range<usize>, x: &[f32], y: &mut [f32], a: f32| {
        y.iter_mut().zip(&x[items]).for_each(|(y, x)| *y += a * x);
    };
    let saxpy = client.kernel(Source::closure("saxpy", saxpy)).unwrap();
    let a = black_box(0.5f32);
    compare(
        criterion,
        "saxpy",
        || stream.launch(&saxpy, LEN, (&x, &y, a)).unwrap().wait().unwrap(),
        || theirs.par_iter_mut().zip(&source).for_each(|(y, x)| *y += a * x),
    );
}

criterion_group!(benches, launches, bandwidth);
criterion_main!(benches);
