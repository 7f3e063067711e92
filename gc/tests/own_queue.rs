//! The crate over a queue of the user's own, which may be lazy or get lost.
#![cfg(not(ebbtide_loom))]

mod common;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use common::{Slabs, eventually, timeline};
use ebbtide_gc::{
    Collector, Error, ErrorKind, ExternalTimeline, Frontier, Garbage, Policy, Result, Tick,
    Timeline, Workers,
};

/// A queue that starts nothing until it is flushed, and then finishes at once.
#[derive(Default)]
struct LazyQueue {
    recorded: AtomicU64,
    finished: AtomicU64,
    lost: AtomicBool,
}

impl ExternalTimeline for LazyQueue {
    fn issued(&self) -> Tick {
        self.recorded.load(SeqCst)
    }

    fn completed(&self) -> Result<Tick> {
        match self.lost.load(SeqCst) {
            true => Err(Error::new(ErrorKind::DeviceLost, "the card fell off the bus")),
            false => Ok(self.finished.load(SeqCst)),
        }
    }

    fn request_flush(&self, tick: Tick) {
        self.finished.fetch_max(tick.min(self.issued()), SeqCst);
    }
}

fn lazy_queue(recorded: Tick) -> (Arc<LazyQueue>, Arc<Timeline>) {
    let queue = Arc::new(LazyQueue { recorded: recorded.into(), ..LazyQueue::default() });
    (queue.clone(), Timeline::external(&Workers::new(), queue))
}

#[test]
fn a_lazy_queue_is_flushed_by_whoever_waits_for_it_and_by_nobody_else() {
    let (queue, stream) = lazy_queue(2);
    let pool = Slabs::default().pool(1024);
    let collector = Collector::builder(Policy::Immediate).build();
    collector.add(Garbage::block(pool.allocate(1024, None).unwrap().0, stream.point(1).into()));
    collector.add(Garbage::owner((), 0, stream.point(2).into()));
    assert!(pool.allocate(1024, None).is_err() && queue.finished.load(SeqCst) == 0);

    let deadline = Instant::now() + Duration::from_secs(10);
    let allocate = || pool.allocate_or_reclaim(1024, None, &collector, &[]);
    let _block =
        ebbtide_runtime_core::interruptible(|| Instant::now() > deadline, allocate).unwrap();
    assert_eq!(queue.finished.load(SeqCst), 1);
    collector.wait(Some(deadline)).unwrap();
}

#[test]
fn a_tick_issued_on_an_external_timeline_covers_all_the_work_of_its_source() {
    let (queue, stream) = lazy_queue(5);
    let issued = stream.issue();
    assert_eq!((issued.tick(), issued.is_complete()), (5, false));
    issued.wait(None).unwrap();
    queue.recorded.store(20, SeqCst);
    assert_eq!(stream.issue().tick(), 20);

    // A program may also announce each submission just before it.
    let (queue, stream) = lazy_queue(0);
    for submission in 1..4 {
        assert_eq!(stream.issue().tick(), submission);
        queue.recorded.store(submission, SeqCst);
    }
}

#[test]
fn a_lost_device_is_not_blamed_while_a_wait_could_help() {
    let pool = Slabs::default().pool(4096);
    let lost = timeline();
    let healthy = timeline();
    let blocks = [256, 3840].map(|bytes| pool.allocate(bytes, None).unwrap().0);
    blocks.into_iter().zip([&lost, &healthy]).for_each(|(it, on)| it.free(on.issue().into()));
    lost.lose(&Error::new(ErrorKind::DeviceLost, "gone"));
    assert_eq!(pool.allocate(2048, None).unwrap_err().kind(), ErrorKind::OutOfMemory);
    healthy.complete(1);
    lost.stop();
}

#[test]
fn a_shortage_after_a_lost_device_says_so() {
    for policy in [Policy::Immediate, Policy::StreamOrdered] {
        let (queue, stream) = lazy_queue(1);
        let pool = Slabs::default().pool(1024);
        let collector = Collector::builder(policy).build();
        collector.add(Garbage::block(pool.allocate(1024, None).unwrap().0, stream.latest().into()));
        queue.lost.store(true, SeqCst);
        let reclaimed = pool.allocate_or_reclaim(1024, None, &collector, &[]);
        for attempt in [reclaimed, pool.allocate(1024, None), pool.allocate(4096, Some(&stream))] {
            let error = attempt.unwrap_err();
            let text = error.to_string();
            assert_eq!(error.kind(), ErrorKind::DeviceLost, "{text}");
            assert!(text.contains("fell off the bus") && !text.contains("Drop some"), "{text}");
        }
        // A request that could never fit is out of memory, whether or not a device is lost.
        assert_eq!(pool.allocate(4096, None).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}

#[test]
fn dropped_garbage_keeps_its_owner_until_its_uses_complete() {
    let owner = Arc::new(());
    let stream = timeline();
    drop(Garbage::owner(owner.clone(), 8, Frontier::new()));
    drop(Garbage::owner(owner.clone(), 8, stream.issue().into()));
    assert_eq!(Arc::strong_count(&owner), 2);
    stream.complete(1);
    eventually(|| Arc::strong_count(&owner) == 1);
}

#[test]
fn dropped_garbage_keeps_its_owner_when_nothing_else_has_its_timeline() {
    let owner = Arc::new(());
    let (queue, stream) = lazy_queue(1);
    drop(Garbage::owner(owner.clone(), 8, stream.latest().into()));
    drop(stream);
    assert_eq!(Arc::strong_count(&owner), 2);
    queue.request_flush(1);
    eventually(|| Arc::strong_count(&owner) == 1);
}

#[test]
fn dropped_garbage_returns_its_block_with_its_uses() {
    let pool = Slabs::default().pool(1024);
    let stream = timeline();
    drop(Garbage::block(pool.allocate(1024, None).unwrap().0, stream.issue().into()));
    assert!(pool.allocate(1024, None).is_err());
    stream.complete(1);
    assert!(pool.allocate(1024, None).is_ok());
}
