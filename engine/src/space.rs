//! A memory space: its pool and its collector.

use std::sync::Arc;

use ebbtide_gc::{Collector, Policy, Pool, PoolOptions, SlabSource};
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::{MemoryId, MemoryInfo, Reach, Result, Workers};

use crate::Options;
use crate::moves::{Tenants, Traffic};

pub(crate) struct Space<D: Driver> {
    pub(crate) id: MemoryId,
    pub(crate) info: MemoryInfo,
    pub(crate) pool: Arc<Pool<Slabs<D>>>,
    pub(crate) collector: Collector,
    pub(crate) tenants: Tenants<D>,
    pub(crate) traffic: Traffic,
    /// Its buffers could be copied to the device's pinned space, and back.
    pub(crate) has_refuge: bool,
    /// They are, under pressure.
    pub(crate) spills: bool,
}

pub(crate) struct Slabs<D> {
    pub(crate) driver: Arc<D>,
    pub(crate) memory: MemoryId,
}

impl<D: Driver> SlabSource for Slabs<D> {
    type Slab = D::Slab;

    fn allocate(&self, bytes: u64) -> Result<D::Slab> {
        self.driver.allocate(self.memory, bytes)
    }

    fn free(&self, slab: D::Slab, _bytes: u64) {
        // SAFETY: the pool frees a slab once, when all its blocks are free and out of use.
        unsafe { self.driver.free(slab) }
    }
}

impl<D: Driver> Space<D> {
    pub(crate) fn new(
        slabs: Slabs<D>,
        (name, info): (String, MemoryInfo),
        policy: Policy,
        options: &Options,
        workers: &Workers,
    ) -> Result<Self> {
        let mut pool = PoolOptions::default();
        (pool.name, pool.limit) = (name, info.capacity);
        (pool.alignment, pool.max_allocation) = (info.alignment, info.max_allocation);
        let collector = Collector::builder(policy)
            .threshold(options.gc.threshold)
            .idle_after(options.gc_idle_after)
            .workers(workers)
            .build();
        Ok(Self {
            id: slabs.memory,
            info,
            pool: Pool::new(slabs, pool)?,
            collector,
            tenants: Tenants::new(),
            traffic: Traffic::default(),
            has_refuge: false,
            spills: false,
        })
    }

    /// Whether its device can copy within it.
    #[inline]
    pub(crate) fn is_movable(&self) -> bool {
        self.info.reach == Reach::Full
    }
}
