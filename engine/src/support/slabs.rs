//! The adapter through which a pool takes memory from the driver.

use std::sync::Arc;

use ebbtide_gc::{GrowableSlabs, SlabSource};
use ebbtide_runtime_core::driver::{Driver, Pager, Region};
use ebbtide_runtime_core::{MemoryId, Result};

use crate::options::Options;

/// The source of one memory space's slabs.
pub(crate) struct Slabs<D> {
    driver: Arc<D>,
    pub(crate) memory: MemoryId,
    /// The size of the pages of growable slabs, or `None` if this space has only plain slabs.
    page_size: Option<u64>,
}

impl<D: Driver> Slabs<D> {
    pub(crate) fn new(driver: &Arc<D>, memory: MemoryId, options: &Options) -> Self {
        let pager = driver.pager().filter(|_| options.growable_slabs);
        let page_size = pager.and_then(|pager| pager.page_size(memory));
        Self { driver: driver.clone(), memory, page_size }
    }

    fn pager(&self) -> &dyn Pager<D::Slab> {
        self.driver.pager().expect("a driver that has given a page size keeps its pager")
    }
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

    fn growable_slabs(&self) -> Option<&dyn GrowableSlabs<D::Slab>> {
        self.page_size.map(|_| self as _)
    }
}

impl<D: Driver> GrowableSlabs<D::Slab> for Slabs<D> {
    fn page_size(&self) -> u64 {
        self.page_size.unwrap_or_default()
    }

    fn reserve(&self, bytes: u64) -> Result<D::Slab> {
        self.pager().reserve(self.memory, bytes)
    }

    fn commit(&self, slab: D::Slab, offset: u64, len: u64) -> Result<()> {
        // SAFETY: the pool commits only pages of its reservations that have no memory.
        unsafe { self.pager().commit(Region { slab, offset, len }) }
    }

    fn release(&self, slab: D::Slab, offset: u64, len: u64) {
        // SAFETY: the pool releases only committed pages that are free and out of use.
        unsafe { self.pager().release(Region { slab, offset, len }) }
    }

    fn unreserve(&self, slab: D::Slab, bytes: u64) {
        // SAFETY: the pool gives a reservation up once, after it has released all its pages.
        unsafe { self.pager().unreserve(slab, bytes) }
    }
}
