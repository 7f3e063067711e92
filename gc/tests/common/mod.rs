//! Fakes that the tests and the models share. They use `std`, so they add no ordering to a model.
#![allow(dead_code, reason = "each test file uses some")]

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ebbtide_gc::{
    CollectorKind, Error, ErrorKind, Frontier, GrowableSlabs, MemoryKind, Point, Policy, Pool,
    PoolOptions, Result, Settings, SideStream, SlabSource, StreamOrder, Streams, Timeline, Workers,
};

/// A source that hands out numbered slabs and keeps their sizes. It panics at any call that breaks
/// the contract.
#[derive(Clone, Default)]
pub(crate) struct Slabs(Arc<Mutex<Ledger>>);

#[derive(Default)]
struct Ledger {
    live: BTreeMap<u32, u64>,
    made: u32,
    cap: Option<u64>,
    page: Option<u64>,
    /// The size of each reservation, and the numbers of its committed pages.
    reserved: BTreeMap<u32, (u64, BTreeSet<u64>)>,
    refuses_to_reserve: bool,
    cannot_commit: bool,
    calls: u64,
}

impl Ledger {
    fn bytes(&self) -> u64 {
        let pages: usize = self.reserved.values().map(|(_, pages)| pages.len()).sum();
        self.live.values().sum::<u64>() + pages as u64 * self.page.unwrap_or(0)
    }

    fn grant(&mut self, bytes: u64) -> Result<()> {
        if self.cap.is_some_and(|cap| self.bytes() + bytes > cap) {
            return Err(Error::new(ErrorKind::OutOfMemory, "the card is full"));
        }
        self.calls += 1;
        Ok(())
    }

    /// The numbers of these pages, and the reservation's committed ones.
    fn pages(&mut self, slab: u32, offset: u64, bytes: u64) -> (Range<u64>, &mut BTreeSet<u64>) {
        let page = self.page.unwrap();
        let (size, committed) = self.reserved.get_mut(&slab).unwrap();
        assert!(bytes > 0 && (offset | bytes).is_multiple_of(page) && offset + bytes <= *size);
        (offset / page..(offset + bytes) / page, committed)
    }
}

impl Slabs {
    pub(crate) fn growable(page: u64) -> Self {
        Self(Arc::new(Mutex::new(Ledger { page: Some(page), ..Ledger::default() })))
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.0.lock().unwrap().bytes()
    }

    /// How many calls it has granted.
    pub(crate) fn calls(&self) -> u64 {
        self.0.lock().unwrap().calls
    }

    pub(crate) fn reservations(&self) -> usize {
        self.0.lock().unwrap().reserved.len()
    }

    pub(crate) fn refuse_to_reserve(&self) {
        self.0.lock().unwrap().refuses_to_reserve = true;
    }

    pub(crate) fn fail_to_commit(&self) {
        self.0.lock().unwrap().cannot_commit = true;
    }

    /// Whether there is memory behind all these bytes of a slab.
    pub(crate) fn has_memory(&self, slab: u32, bytes: Range<u64>) -> bool {
        let ledger = self.0.lock().unwrap();
        match (ledger.reserved.get(&slab), ledger.page) {
            (Some((_, committed)), Some(page)) => {
                (bytes.start / page..bytes.end.div_ceil(page)).all(|it| committed.contains(&it))
            }
            _ => ledger.live.get(&slab).is_some_and(|&size| bytes.end <= size),
        }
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

/// A call of a driver takes time, so a model may run another thread here.
fn take_time() {
    #[cfg(ebbtide_loom)]
    ebbtide_runtime_core::sync::sleep(Duration::ZERO);
}

impl SlabSource for Slabs {
    type Slab = u32;

    fn allocate(&self, bytes: u64) -> Result<u32> {
        let mut ledger = self.0.lock().unwrap();
        ledger.grant(bytes)?;
        ledger.made += 1;
        let slab = ledger.made;
        ledger.live.insert(slab, bytes);
        Ok(slab)
    }

    fn free(&self, slab: u32, bytes: u64) {
        take_time();
        let mut ledger = self.0.lock().unwrap();
        ledger.calls += 1;
        assert_eq!(ledger.live.remove(&slab), Some(bytes));
    }

    fn growable_slabs(&self) -> Option<&dyn GrowableSlabs<u32>> {
        self.0.lock().unwrap().page.map(|_| self as _)
    }
}

impl GrowableSlabs<u32> for Slabs {
    fn page_size(&self) -> u64 {
        self.0.lock().unwrap().page.unwrap()
    }

    fn reserve(&self, bytes: u64) -> Result<u32> {
        let mut ledger = self.0.lock().unwrap();
        if ledger.refuses_to_reserve {
            return Err(Error::new(ErrorKind::Unsupported, "there are no addresses to spare"));
        }
        ledger.calls += 1;
        ledger.made += 1;
        let slab = ledger.made;
        ledger.reserved.insert(slab, (bytes, BTreeSet::new()));
        Ok(slab)
    }

    fn commit(&self, slab: u32, offset: u64, bytes: u64) -> Result<()> {
        let mut ledger = self.0.lock().unwrap();
        if ledger.cannot_commit {
            return Err(Error::new(ErrorKind::Driver, "pages cannot be mapped here"));
        }
        ledger.grant(bytes)?;
        let (mut pages, committed) = ledger.pages(slab, offset, bytes);
        assert!(pages.all(|it| committed.insert(it)), "a page was committed twice");
        Ok(())
    }

    fn release(&self, slab: u32, offset: u64, bytes: u64) {
        take_time();
        let mut ledger = self.0.lock().unwrap();
        ledger.calls += 1;
        let (mut pages, committed) = ledger.pages(slab, offset, bytes);
        assert!(pages.all(|it| committed.remove(&it)), "a page was released twice");
    }

    fn unreserve(&self, slab: u32, bytes: u64) {
        let mut ledger = self.0.lock().unwrap();
        ledger.calls += 1;
        assert_eq!(ledger.reserved.remove(&slab), Some((bytes, BTreeSet::new())));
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

pub(crate) fn timeline() -> Arc<Timeline> {
    Timeline::new(&Workers::new())
}

/// A stream that has waited for a frontier.
pub(crate) struct After(pub(crate) Arc<Timeline>, pub(crate) Frontier);

impl StreamOrder for After {
    fn timeline(&self) -> &Arc<Timeline> {
        &self.0
    }

    fn ordered_after(&self) -> Frontier {
        self.1.clone()
    }
}

/// Waits for another thread to make `holds` true.
#[track_caller]
pub(crate) fn eventually(holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(10);
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::yield_now();
    }
}
