//! Fakes that the tests and the models share. They use `std`, so they add no ordering to a model.
#![allow(dead_code, reason = "each test file uses some")]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use ebbtide_gc::{
    CollectorKind, Error, ErrorKind, Frontier, MemoryKind, Point, Policy, Pool, PoolOptions,
    Result, Settings, SideStream, SlabSource, Streams, Timeline,
};

/// Hands out numbered slabs, and keeps their sizes.
#[derive(Clone, Default)]
pub(crate) struct Slabs(Arc<Mutex<Ledger>>);

#[derive(Default)]
struct Ledger {
    live: BTreeMap<u32, u64>,
    made: u32,
    cap: Option<u64>,
}

impl Slabs {
    pub(crate) fn bytes(&self) -> u64 {
        self.0.lock().unwrap().live.values().sum()
    }

    pub(crate) fn size_of(&self, slab: u32) -> Option<u64> {
        self.0.lock().unwrap().live.get(&slab).copied()
    }

    pub(crate) fn set_cap(&self, cap: u64) {
        self.0.lock().unwrap().cap = Some(cap);
    }

    pub(crate) fn pool(&self, limit: u64) -> Arc<Pool<Self>> {
        let mut options = PoolOptions::default();
        options.limit = limit;
        Pool::new(self.clone(), options).unwrap()
    }
}

impl SlabSource for Slabs {
    type Slab = u32;

    fn allocate(&self, bytes: u64) -> Result<u32> {
        let total = self.bytes() + bytes;
        let Ledger { live, made, cap } = &mut *self.0.lock().unwrap();
        if cap.is_some_and(|cap| total > cap) {
            return Err(Error::new(ErrorKind::OutOfMemory, "the card is full"));
        }
        *made += 1;
        live.insert(*made, bytes);
        Ok(*made)
    }

    fn free(&self, slab: u32, bytes: u64) {
        assert_eq!(self.0.lock().unwrap().live.remove(&slab), Some(bytes));
    }
}

/// A side stream that is always at this point.
pub(crate) struct Side(pub(crate) Point);

impl SideStream for Side {
    fn follow(&self, _uses: &Frontier) -> Option<Point> {
        Some(self.0.clone())
    }
}

/// The collector `kind`, with `stream` as whichever stream it needs.
pub(crate) fn policy(kind: CollectorKind, stream: &Arc<Timeline>) -> Policy {
    let mut settings = Settings::default();
    settings.collector = Some(kind);
    let side = Arc::new(Side(stream.latest()));
    let streams = Streams::new(Some(stream.clone()), Some(side));
    Policy::select(MemoryKind::Device, &settings, &streams).unwrap()
}

pub(crate) fn on_drop<F: FnOnce() + Send + 'static>(action: F) -> impl Send + 'static {
    struct OnDrop<F: FnOnce()>(Option<F>);
    impl<F: FnOnce()> Drop for OnDrop<F> {
        fn drop(&mut self) {
            self.0.take().unwrap()();
        }
    }
    OnDrop(Some(action))
}
