//! Benchmarks of the two ways in which Ebbtide takes things back, each beside a baseline. `refmgr`
//! is compared with a queue under a mutex, and the memory pool with the `offset-allocator` crate.
//! `cargo xtask bench` prints the ratios.
#![allow(missing_docs, reason = "criterion's macros")]

use std::collections::VecDeque;
use std::hint::black_box;
use std::sync::Barrier;
use std::time::Instant;
use std::{mem, thread};

use criterion::{
    BenchmarkGroup, Criterion, criterion_group, criterion_main, measurement::WallTime,
};
use ebbtide_gc::{Frontier, Pool, PoolOptions, Result, SlabSource, Timeline, Workers};
use ebbtide_refmgr::RefManager;
use parking_lot::Mutex;

/// A pointer's worth of data, with a destructor that cannot be optimised away.
struct Item(usize);

impl Drop for Item {
    fn drop(&mut self) {
        black_box(self.0);
    }
}

/// The baseline for `refmgr`: a queue under a mutex.
#[derive(Default)]
struct Locked {
    queue: Mutex<VecDeque<Item>>,
    /// An empty queue that `collect` swaps in, so that both allocations are reused.
    spare: Mutex<VecDeque<Item>>,
}

impl Locked {
    fn collect(&self) {
        let mut batch = mem::take(&mut *self.spare.lock());
        mem::swap(&mut *self.queue.lock(), &mut batch);
        batch.clear();
        *self.spare.lock() = batch;
    }
}

/// Measures the time for each item, when `producers` threads share the items out. Each thread adds
/// its share, and collects after every thousand.
fn produce(
    group: &mut BenchmarkGroup<'_, WallTime>,
    name: &str,
    producers: usize,
    add: impl Fn(Item) + Sync,
    collect: impl Fn() + Sync,
) {
    group.bench_function(name, |bencher| {
        bencher.iter_custom(|items| {
            let together = Barrier::new(producers);
            let work = || {
                together.wait();
                let start = Instant::now();
                for index in 0..items as usize / producers {
                    add(Item(index));
                    if index % 1000 == 999 {
                        collect();
                    }
                }
                collect();
                start.elapsed()
            };
            thread::scope(|scope| {
                let others: Vec<_> = (1..producers).map(|_| scope.spawn(work)).collect();
                others.into_iter().fold(work(), |took, other| took.max(other.join().unwrap()))
            })
        });
    });
}

fn refmgr(criterion: &mut Criterion) {
    for producers in [1, 2] {
        let group = &mut criterion.benchmark_group(format!("refmgr_{producers}"));
        let ours = RefManager::<Item>::new();
        let theirs = Locked::default();
        produce(group, "ebbtide", producers, |it| ours.add(it), || _ = ours.collect(()));
        produce(
            group,
            "baseline",
            producers,
            |it| theirs.queue.lock().push_back(it),
            || theirs.collect(),
        );
    }
}

/// A source of slabs with no memory behind them, so that only the pool's bookkeeping is timed.
struct NoMemory;

impl SlabSource for NoMemory {
    type Slab = ();

    fn allocate(&self, _bytes: u64) -> Result<()> {
        Ok(())
    }

    fn free(&self, (): (), _bytes: u64) {}
}

/// Keeps `live` blocks allocated, and times replacing a random one with a new block of up to 16
/// KiB. `replace` frees the old block, if there is one, and allocates the given number of bytes.
fn churn<B>(
    group: &mut BenchmarkGroup<'_, WallTime>,
    name: &str,
    live: usize,
    mut replace: impl FnMut(Option<B>, u32) -> B,
) {
    let mut random = fastrand::Rng::with_seed(1);
    let mut blocks: Vec<_> = (0..live).map(|_| None).collect();
    let mut step = |index: Option<usize>| {
        let slot = &mut blocks[index.unwrap_or_else(|| random.usize(..live))];
        *slot = Some(replace(slot.take(), 256 * random.u32(1..=64)));
    };
    (0..live).for_each(|index| step(Some(index)));
    group.bench_function(name, |bencher| bencher.iter(|| step(None)));
}

fn pool(criterion: &mut Criterion) {
    for live in [10_000, 100_000] {
        let group = &mut criterion.benchmark_group(format!("pool_{live}"));
        let pool = Pool::new(NoMemory, PoolOptions::default()).unwrap();
        churn(group, "ebbtide", live, |old, bytes| {
            if let Some(block) = old {
                ebbtide_gc::Block::free(block, Frontier::new());
            }
            pool.allocate(bytes.into(), None).unwrap().0
        });

        // Each block is freed while still in use, on a stream that lags by 1,000 to 2,000 commands.
        let pool = Pool::new(NoMemory, PoolOptions::default()).unwrap();
        let stream = Timeline::new(&Workers::new());
        let mut tick = 0;
        churn(group, "in_flight", live, |old, bytes| {
            tick += 1;
            if tick % 1000 == 0 {
                stream.complete(tick - 1000);
            }
            if let Some(block) = old {
                ebbtide_gc::Block::free(block, stream.point(tick).into());
            }
            pool.allocate(bytes.into(), Some(&stream)).unwrap().0
        });

        let mut bare =
            offset_allocator::Allocator::<u32>::with_max_allocs(u32::MAX, 4 * live as u32);
        churn(group, "baseline", live, |old, bytes| {
            if let Some(allocation) = old {
                bare.free(allocation);
            }
            bare.allocate(bytes).unwrap()
        });
    }
}

criterion_group!(benches, refmgr, pool);
criterion_main!(benches);
