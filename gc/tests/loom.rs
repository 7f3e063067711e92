//! Models of the collectors and the pool. `cargo xtask loom` runs them.
#![cfg(ebbtide_loom)]

mod common;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use common::{After, Slabs, on_drop, policy, timeline};
use ebbtide_gc::CollectorKind::{self, DefaultStream, Immediate, SideStream, StreamOrdered};
use ebbtide_gc::{Block, Collector, ErrorKind, Frontier, Garbage, Threshold, Timeline, Workers};
use ebbtide_runtime_core::sync::{model, spawn};

/// A collector, and a stream with one unfinished tick.
fn setup(kind: CollectorKind, threshold: Threshold) -> (Arc<Collector>, Arc<Timeline>) {
    let workers = Workers::new();
    let stream = Timeline::new(&workers);
    stream.issue();
    let builder = Collector::builder(policy(kind, &stream)).workers(&workers);
    (Arc::new(builder.threshold(threshold).idle_after(Duration::from_secs(3600)).build()), stream)
}

fn counted(drops: &Arc<AtomicUsize>, uses: Frontier) -> Garbage {
    let drops = drops.clone();
    Garbage::owner(on_drop(move || _ = drops.fetch_add(1, SeqCst)), 8, uses)
}

fn a_destructor_adds_and_collects(kind: CollectorKind) {
    for threshold in [Threshold::Bytes(0), Threshold::Off] {
        model(2, move || {
            let (collector, stream) = setup(kind, threshold);
            let drops = Arc::new(AtomicUsize::new(0));
            let inner = collector.clone();
            let child = drops.clone();
            let used = stream.latest();
            let parent = on_drop(move || {
                let was_complete = used.is_complete();
                inner.add(counted(&child, Frontier::new()));
                let waited = inner.wait(None).map_err(|error| error.kind());
                if was_complete && matches!(waited, Ok(()) | Err(ErrorKind::WouldDeadlock)) {
                    child.fetch_add(10, SeqCst);
                }
            });
            let uses = stream.latest().into();
            let device = stream.clone();
            let device = spawn("device", move || device.complete(1)).unwrap();
            collector.add(Garbage::owner(parent, 8, uses));
            collector.wait(None).unwrap();
            assert_eq!(drops.load(SeqCst), 11);
            device.join().unwrap();
        });
    }
}

fn drop_against_completion_against_allocation(kind: CollectorKind) {
    model(3, move || {
        let (collector, stream) = setup(kind, Threshold::Bytes(0));
        let pool = Slabs::default().pool(256);
        let (block, _) = pool.allocate(256, Some(&stream)).unwrap();
        let used = stream.latest();
        let device = stream.clone();
        let device = spawn("device", move || device.complete(1)).unwrap();
        let garbage = Garbage::block(block, used.clone().into());
        let dropped = Arc::new(AtomicUsize::new(0));
        let dropper = collector.clone();
        let flag = dropped.clone();
        let dropper = spawn("dropper", move || {
            dropper.add(garbage);
            flag.store(1, SeqCst);
        });

        let must_succeed = dropped.load(SeqCst) == 1;
        let first = pool.allocate_or_reclaim(256, None, &collector, &[]);
        assert!(first.is_ok() || !must_succeed);
        let early = first.is_ok() && !used.is_complete();
        dropper.unwrap().join().unwrap();
        let (block, _) =
            first.or_else(|_| pool.allocate_or_reclaim(256, None, &collector, &[])).unwrap();
        assert!(!early && used.is_complete(), "the block was reused early");
        device.join().unwrap();
        block.free(Frontier::new());
        let stats = pool.stats();
        assert_eq!((stats.bytes_in_use, stats.bytes_pending), (0, 0));
    });
}

macro_rules! in_every_collector {
    ($($module:ident: $kind:expr),*) => {$(
        mod $module {
            use super::*;

            #[test]
            fn a_destructor_adds_and_collects() {
                super::a_destructor_adds_and_collects($kind);
            }

            #[test]
            fn drop_against_completion_against_allocation() {
                super::drop_against_completion_against_allocation($kind);
            }
        }
    )*};
}

in_every_collector!(
    immediate: Immediate,
    stream_ordered: StreamOrdered,
    default_stream: DefaultStream,
    side_stream: SideStream
);

#[test]
fn a_wait_covers_a_batch_that_another_thread_has_detached() {
    model(2, || {
        let (collector, _) = setup(Immediate, Threshold::Bytes(16));
        let ours = Arc::new(AtomicUsize::new(0));
        let theirs = Arc::new(AtomicUsize::new(0));
        collector.add(counted(&ours, Frontier::new()));
        let adder = collector.clone();
        let garbage = counted(&theirs, Frontier::new());
        let adder = spawn("adder", move || adder.add(garbage)).unwrap();
        collector.wait(None).unwrap();
        assert_eq!(ours.load(SeqCst), 1);
        adder.join().unwrap();
        collector.wait(None).unwrap();
        assert_eq!((ours.load(SeqCst), theirs.load(SeqCst)), (1, 1));
    });
}

#[test]
fn an_allocation_finds_a_block_that_another_thread_is_flushing() {
    model(3, || {
        let (collector, _) = setup(Immediate, Threshold::Off);
        let pool = Slabs::default().pool(256);
        collector.add(Garbage::block(pool.allocate(256, None).unwrap().0, Frontier::new()));
        let flusher = collector.clone();
        let flusher = spawn("flusher", move || flusher.flush()).unwrap();
        pool.allocate_or_reclaim(256, None, &collector, &[]).unwrap().0.free(Frontier::new());
        flusher.join().unwrap();
    });
}

#[test]
fn a_waiting_allocation_against_a_drop_is_woken() {
    for threshold in [Threshold::Bytes(0), Threshold::Off] {
        model(3, move || {
            let (collector, stalled) = setup(Immediate, threshold);
            let pool = Slabs::default().pool(512);
            let [pending, live] = [(); 2].map(|()| pool.allocate(256, None).unwrap().0);
            pending.free(stalled.latest().into());
            let dropper = collector.clone();
            let dropper =
                spawn("dropper", move || dropper.add(Garbage::block(live, Frontier::new())));
            pool.allocate_or_reclaim(256, None, &collector, &[]).unwrap().0.free(Frontier::new());
            dropper.unwrap().join().unwrap();
            stalled.complete(1);
        });
    }
}

#[test]
fn growth_against_a_trim_keeps_the_limit() {
    model(3, || {
        let slabs = Slabs::default();
        slabs.set_cap(1024);
        let pool = slabs.pool(1024);
        pool.allocate(768, None).unwrap().0.free(Frontier::new());
        let trimmer = pool.clone();
        let trimmer = spawn("trimmer", move || _ = trimmer.trim()).unwrap();
        let (block, _) = pool.allocate(1024, None).unwrap();
        trimmer.join().unwrap();
        assert_eq!((slabs.bytes(), pool.stats().bytes_reserved), (1024, 1024));
        block.free(Frontier::new());
    });
}

/// Blocks of this size are large under a limit of `LIMIT`, and take two pages.
const LARGE: u64 = 512;
const LIMIT: u64 = 16 * LARGE;

fn has_memory(slabs: &Slabs, block: &Block<u32>) -> bool {
    slabs.has_memory(*block.slab(), block.offset()..block.offset() + block.size())
}

#[test]
fn a_trim_against_a_free_and_a_completion_releases_no_page_in_flight() {
    model(3, || {
        let slabs = Slabs::growable(256);
        let stream = timeline();
        let pool = slabs.pool(LIMIT);
        let [idle, busy] = [(); 2].map(|()| pool.allocate(LARGE, None).unwrap().0);
        let slab = *busy.slab();
        let bytes = busy.offset()..busy.offset() + LARGE;
        idle.free(Frontier::new());
        let uses = stream.issue().into();
        let user = spawn("user", move || busy.free(uses)).unwrap();
        pool.trim();
        user.join().unwrap();
        assert!(slabs.has_memory(slab, bytes), "a page was released in flight");
        let device = spawn("device", move || stream.complete(1)).unwrap();
        pool.trim();
        device.join().unwrap();
        pool.trim();
        assert_eq!((slabs.bytes(), slabs.reservations()), (0, 0));
    });
}

#[test]
fn a_trim_against_growth_leaves_the_new_block_its_pages() {
    model(3, || {
        let slabs = Slabs::growable(256);
        let pool = slabs.pool(LIMIT);
        let [kept, freed] = [(); 2].map(|()| pool.allocate(LARGE, None).unwrap().0);
        freed.free(Frontier::new());
        let trimmer = pool.clone();
        let trimmer = spawn("trimmer", move || _ = trimmer.trim()).unwrap();
        let (block, _) = pool.allocate(2 * LARGE, None).unwrap();
        trimmer.join().unwrap();
        assert!(has_memory(&slabs, &block) && has_memory(&slabs, &kept));
        assert_eq!(slabs.bytes(), pool.stats().bytes_reserved);
        [block, kept].into_iter().for_each(|it| it.free(Frontier::new()));
    });
}

#[test]
fn a_split_against_a_completion_leaves_the_rest_of_the_block_its_uses() {
    model(3, || {
        let pool = Slabs::default().pool(2 * LARGE);
        let stream = timeline();
        let used = stream.issue();
        pool.allocate(2 * LARGE, None).unwrap().0.free(used.clone().into());
        let theirs = pool.clone();
        let (sender, taken) = std::sync::mpsc::channel();
        let owner = spawn("owner", move || {
            sender.send(theirs.allocate(LARGE, Some(&stream)).unwrap().0).unwrap();
            stream.complete(1);
        });
        let ours = pool.allocate(LARGE, None);
        assert!(ours.is_err() || used.is_complete(), "the rest was reused early");
        owner.unwrap().join().unwrap();
        let half = taken.recv().unwrap();
        let (rest, _) = ours.or_else(|_| pool.allocate(LARGE, None)).unwrap();
        assert_ne!(half.offset(), rest.offset());
        [half, rest].into_iter().for_each(|it| it.free(Frontier::new()));
    });
}

#[test]
fn frees_on_two_threads_merge_and_keep_both_uses() {
    model(3, || {
        let pool = Slabs::default().pool(2 * LARGE);
        let a = timeline();
        let b = timeline();
        pool.allocate(2 * LARGE, None).unwrap().0.free(Frontier::new());
        let [left, right] = [(); 2].map(|()| pool.allocate(LARGE, None).unwrap().0);
        let on_a = a.issue();
        let on_b = b.issue();
        let theirs = on_b.clone();
        let other = spawn("other", move || right.free(theirs.into())).unwrap();
        left.free(on_a.clone().into());
        assert!(pool.allocate(2 * LARGE, Some(&a)).is_err(), "a block was reused early");
        other.join().unwrap();
        let follower = After(a.clone(), on_b.clone().into());
        let (whole, inherited) = pool.allocate(2 * LARGE, Some(&follower)).unwrap();
        assert!(inherited.covers(&on_a) && inherited.covers(&on_b), "a merge lost a use");
        whole.free(Frontier::new());
    });
}

#[test]
fn dropped_garbage_against_a_completion_keeps_its_owner_until_then() {
    model(3, || {
        let stream = timeline();
        let used = stream.issue();
        let released = used.clone();
        let done = Timeline::new(stream.workers());
        let finished = done.issue();
        let early = Arc::new(AtomicUsize::new(0));
        let flag = early.clone();
        let owner = on_drop(move || {
            flag.store(usize::from(!released.is_complete()), SeqCst);
            done.complete(1);
        });
        let device = spawn("device", move || stream.complete(1)).unwrap();
        drop(Garbage::owner(owner, 8, used.into()));
        finished.wait(None).unwrap();
        assert_eq!(early.load(SeqCst), 0, "the owner was dropped early");
        device.join().unwrap();
    });
}
