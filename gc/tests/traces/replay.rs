//! Running a trace through an allocator, with addresses but no memory.

use std::sync::Arc;

use anyhow::{Context, Result};
use ebbtide_gc::{Block, GrowableSlabs, Pool, PoolOptions, SlabSource, Tick, Timeline, Workers};

use super::trace::{ALIGNMENT, Event, Trace};

/// The targets. Each holds for every trace, except the one for the median of all traces.
pub(crate) const MAX_GROWABLE_RATIO: f64 = 1.04;
pub(crate) const MAX_PLAIN_RATIO: f64 = 1.15;
pub(crate) const MAX_MEDIAN_PLAIN_RATIO: f64 = 1.06;
pub(crate) const MAX_CALLS_A_STEP: f64 = 0.5;

pub(crate) trait Allocator {
    type Block;

    fn allocate(&mut self, size: u64) -> Result<Self::Block>;
    fn free(&mut self, block: Self::Block);
    fn synchronize(&mut self) {}
    fn peak_reserved(&self) -> u64;
    /// How often it has taken memory from the driver, or given some back.
    fn driver_calls(&self) -> u64;
}

pub(crate) struct Figures {
    /// Peak reserved over peak live bytes.
    pub(crate) ratio: f64,
    /// Driver calls for each step after the warm-up, if the trace has such steps.
    pub(crate) calls_a_step: Option<f64>,
}

pub(crate) fn replay<A: Allocator>(trace: &Trace, mut allocator: A) -> Result<Figures> {
    let mut blocks = Vec::new();
    let mut calls_when_warm = None;
    let mut steps = 0u32;
    for &event in &trace.events {
        match event {
            Event::Allocate(size) => blocks.push(Some(allocator.allocate(size)?)),
            Event::Free(block) => allocator.free(blocks[block].take().context("a double free")?),
            Event::EndStep => {
                allocator.synchronize();
                steps += 1;
            }
            Event::EndWarmUp => {
                calls_when_warm = Some(allocator.driver_calls());
                steps = 0;
            }
        }
    }
    let calls = calls_when_warm.filter(|_| steps > 0).map(|warm| allocator.driver_calls() - warm);
    Ok(Figures {
        ratio: allocator.peak_reserved() as f64 / trace.peak_live as f64,
        calls_a_step: calls.map(|calls| calls as f64 / f64::from(steps)),
    })
}

/// A source that grants everything. Its pages are CUDA's, of 2 MiB.
struct Addresses {
    growable: bool,
}

impl SlabSource for Addresses {
    type Slab = ();

    fn allocate(&self, _bytes: u64) -> ebbtide_gc::Result<()> {
        Ok(())
    }

    fn free(&self, (): (), _bytes: u64) {}

    fn growable_slabs(&self) -> Option<&dyn GrowableSlabs<()>> {
        self.growable.then_some(self)
    }
}

impl GrowableSlabs<()> for Addresses {
    fn page_size(&self) -> u64 {
        2 << 20
    }

    fn reserve(&self, _bytes: u64) -> ebbtide_gc::Result<()> {
        Ok(())
    }

    fn commit(&self, (): (), _offset: u64, _bytes: u64) -> ebbtide_gc::Result<()> {
        Ok(())
    }

    fn release(&self, (): (), _offset: u64, _bytes: u64) {}

    fn unreserve(&self, (): (), _bytes: u64) {}
}

/// A pool and one stream. Each allocation is followed by a command, which may use any live block.
struct Ebbtide {
    pool: Arc<Pool<Addresses>>,
    stream: Arc<Timeline>,
    /// How many commands the device is behind.
    lag: Tick,
}

impl Allocator for Ebbtide {
    type Block = Block<()>;

    fn allocate(&mut self, size: u64) -> Result<Block<()>> {
        let (block, _) = self.pool.allocate(size, Some(&self.stream)).or_else(|_| {
            // This is where a real allocation would wait for the device.
            self.synchronize();
            self.pool.allocate(size, Some(&self.stream))
        })?;
        self.stream.complete(self.stream.issue().tick().saturating_sub(self.lag));
        Ok(block)
    }

    fn free(&mut self, block: Block<()>) {
        block.free(self.stream.latest().into());
    }

    fn synchronize(&mut self) {
        self.stream.complete(self.stream.latest().tick());
    }

    fn peak_reserved(&self) -> u64 {
        self.pool.stats().peak_bytes_reserved
    }

    fn driver_calls(&self) -> u64 {
        let stats = self.pool.stats();
        stats.num_driver_allocs + stats.num_driver_frees
    }
}

/// Replays a trace through the pool four times: with no limit and a device that keeps up, under a
/// limit of 1.25 times the live bytes, with the device 200 commands behind, and with both.
///
/// The result has the ratio of the first replay, and the most calls of any.
pub(crate) fn measure(trace: &Trace, growable: bool) -> Result<Figures> {
    let run = |limit: u64, lag: Tick| {
        let mut options = PoolOptions::default();
        options.alignment = ALIGNMENT;
        options.limit = limit;
        let pool = Pool::new(Addresses { growable }, options)?;
        replay(trace, Ebbtide { pool, stream: Timeline::new(&Workers::new()), lag })
    };
    let tight = trace.peak_live + trace.peak_live / 4;
    let mut figures = run(u64::MAX, 0)?;
    for (limit, lag) in [(tight, 0), (u64::MAX, 200), (tight, 200)] {
        let calls = run(limit, lag)?.calls_a_step;
        figures.calls_a_step = figures.calls_a_step.zip(calls).map(|(a, b)| a.max(b));
    }
    Ok(figures)
}

pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
