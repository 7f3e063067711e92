//! When each collector releases what.
#![cfg(not(ebbtide_loom))]

mod common;

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use common::{Slabs, on_drop, policy};
use ebbtide_gc::CollectorKind::{DefaultStream, Immediate, SideStream, StreamOrdered};
use ebbtide_gc::{
    Collector, CollectorBuilder, CollectorKind, Error, ErrorKind, ExternalTimeline, Frontier,
    Garbage, MemoryKind, Policy, Result, Settings, Streams, Threshold, Tick, Timeline, Workers,
};

const TIMEOUT: Duration = Duration::from_secs(5);

fn timeline() -> Arc<Timeline> {
    Timeline::new(&Workers::new())
}

fn unused(owner: &Arc<()>, bytes: u64) -> Garbage {
    Garbage::owner(owner.clone(), bytes, Frontier::new())
}

fn held(owner: &Arc<()>) -> usize {
    Arc::strong_count(owner) - 1
}

/// A collector that never goes idle by itself.
fn batching(threshold: Threshold) -> CollectorBuilder {
    Collector::builder(Policy::Immediate).threshold(threshold).idle_after(Duration::from_secs(3600))
}

#[test]
fn each_collector_returns_a_block_at_its_own_moment() {
    // Each row says whether the block's own stream gets the block back at three moments: at once,
    // after its use has completed, and after the other stream's work has too.
    let expected = [
        (Immediate, [false, true, true]),
        (StreamOrdered, [true, true, true]),
        (DefaultStream, [false, false, true]),
        (SideStream, [false, false, true]),
    ];
    for (kind, expected) in expected {
        let reusable = [0, 1, 2].map(|stage| {
            let user = timeline();
            let other = timeline();
            let pool = Slabs::default().pool(256);
            other.issue();
            let collector = Collector::builder(policy(kind, &other)).build();
            collector.add(Garbage::block(pool.allocate(1, None).unwrap().0, user.issue().into()));
            assert_eq!((pool.stats().bytes_in_use, pool.stats().bytes_pending), (0, 256));
            [&user, &other][..stage].iter().for_each(|stream| stream.complete(1));
            let reusable = pool.allocate(1, Some(&user)).is_ok();
            // The work is completed, since garbage that waits for it would otherwise never be
            // released.
            [&user, &other].iter().for_each(|stream| stream.complete(1));
            reusable
        });
        assert_eq!(reusable, expected, "{kind}");
    }
}

#[test]
fn no_collector_drops_an_owner_before_all_its_uses_complete() {
    for &kind in CollectorKind::ALL {
        let a = timeline();
        let b = timeline();
        let owner = Arc::new(());
        let collector = Collector::builder(policy(kind, &timeline())).build();
        collector.add(Garbage::owner(
            owner.clone(),
            1,
            Frontier::from_iter([a.issue(), b.issue()]),
        ));
        b.complete(1);
        let soon = Instant::now() + Duration::from_millis(10);
        assert_eq!(collector.wait(Some(soon)).unwrap_err().kind(), ErrorKind::Timeout);
        assert_eq!(held(&owner), 1);
        a.complete(1);
        collector.wait(None).unwrap();
        assert_eq!(held(&owner), 0);
    }
}

#[test]
fn a_batch_goes_when_it_reaches_the_threshold_and_the_hook_comes_first() {
    let owner = Arc::new(());
    let seen_by_hook = Arc::new(Mutex::new(Vec::new()));
    let watched = Arc::downgrade(&owner);
    let log = seen_by_hook.clone();
    let hook = move || log.lock().unwrap().push(watched.strong_count() - 1);
    let collector = batching(Threshold::Bytes(100)).before_release(hook).build();
    [60, 39].into_iter().for_each(|bytes| collector.add(unused(&owner, bytes)));
    assert_eq!(held(&owner), 2);
    collector.add(unused(&owner, 1));
    assert_eq!((held(&owner), &seen_by_hook.lock().unwrap()[..]), (0, &[3][..]));
}

#[test]
fn a_threshold_of_zero_or_one_batches_nothing_and_a_closure_never_waits_for_a_batch() {
    let owner = Arc::new(());
    for bytes in [0, 1] {
        let collector = batching(Threshold::Bytes(bytes)).build();
        collector.add(unused(&owner, 0));
        assert_eq!(held(&owner), 0);
    }
    let collector = batching(Threshold::Off).build();
    let moved = owner.clone();
    collector.defer(Frontier::new(), move || drop(moved));
    assert_eq!(held(&owner), 0);
}

#[test]
fn garbage_under_the_threshold_goes_on_wait_reconfigure_and_drop() {
    let ways: [fn(Collector) -> Option<Collector>; 3] = [
        |collector| collector.wait(None).ok().map(|()| collector),
        |collector| (collector.reconfigure(Policy::Immediate, Threshold::Off), Some(collector)).1,
        |_| None,
    ];
    for (way, threshold) in
        ways.iter().flat_map(|it| [(it, Threshold::Off), (it, Threshold::Bytes(9))])
    {
        let collector = batching(threshold).build();
        let owner = Arc::new(());
        collector.add(unused(&owner, 8));
        assert_eq!(held(&owner), 1);
        let _kept = way(collector);
        assert_eq!(held(&owner), 0);
    }
}

#[test]
fn garbage_under_the_threshold_goes_when_the_program_is_idle() {
    let collector = Collector::builder(Policy::Immediate).threshold(Threshold::Bytes(100)).build();
    for _ in 0..2 {
        let (sender, receiver) = mpsc::channel::<()>();
        collector.add(Garbage::owner(sender, 1, Frontier::new()));
        assert_eq!(receiver.recv_timeout(TIMEOUT), Err(mpsc::RecvTimeoutError::Disconnected));
    }
}

#[test]
fn a_wait_covers_a_deep_cascade_without_recursion() {
    fn chain(collector: Arc<Collector>, end: Arc<()>, left: usize) {
        let next = collector.clone();
        let link = on_drop(move || if left > 0 { chain(next, end, left - 1) } else { drop(end) });
        collector.add(Garbage::owner(link, 1, Frontier::new()));
    }
    for threshold in [Threshold::Bytes(0), Threshold::Off] {
        let collector = Arc::new(batching(threshold).build());
        let end = Arc::new(());
        chain(collector.clone(), end.clone(), 20_000);
        collector.wait(None).unwrap();
        assert_eq!(held(&end), 0);
    }
}

#[test]
fn a_panicking_destructor_or_hook_loses_nothing() {
    let collector = batching(Threshold::Off).before_release(|| panic!("hook")).build();
    let owner = Arc::new(());
    collector.add(Garbage::owner(on_drop(|| panic!("destructor")), 1, Frontier::new()));
    collector.add(unused(&owner, 1));
    collector.wait(None).unwrap();
    assert_eq!(held(&owner), 0);
}

#[test]
fn a_panicking_side_stream_releases_nothing_early() {
    struct Broken;
    impl ebbtide_gc::SideStream for Broken {
        fn follow(&self, _: &Frontier) -> Option<ebbtide_gc::Point> {
            panic!("on purpose")
        }
    }
    for threshold in [0, 2].map(Threshold::Bytes) {
        let collector =
            Collector::builder(Policy::SideStream(Arc::new(Broken))).threshold(threshold).build();
        let stream = timeline();
        let owner = Arc::new(());
        collector.add(Garbage::owner(owner.clone(), 2, stream.issue().into()));
        assert_eq!(held(&owner), 1);
        stream.complete(1);
        collector.wait(None).unwrap();
        assert_eq!(held(&owner), 0);
    }
}

#[test]
fn the_last_release_runs_no_user_code_on_the_completing_thread() {
    struct Source(#[expect(dead_code)] Mutex<Box<dyn Send>>);
    impl ebbtide_gc::SlabSource for Source {
        type Slab = ();
        fn allocate(&self, _: u64) -> Result<()> {
            Ok(())
        }
        fn free(&self, (): (), _: u64) {}
    }
    let (sender, threads) = mpsc::channel();
    let witness = || {
        let sender = sender.clone();
        Mutex::new(Box::new(on_drop(move || _ = sender.send(std::thread::current().id())))
            as Box<dyn Send>)
    };
    let pool = ebbtide_gc::Pool::new(Source(witness()), Default::default()).unwrap();
    let in_hook = witness();
    let collector =
        Collector::builder(Policy::Immediate).before_release(move || _ = &in_hook).build();
    let stream = timeline();
    collector.add(Garbage::block(pool.allocate(1, None).unwrap().0, stream.issue().into()));
    drop((pool, collector));
    stream.complete(1);
    for _ in 0..2 {
        assert_ne!(threads.recv_timeout(TIMEOUT).unwrap(), std::thread::current().id());
    }
}

#[test]
fn a_lost_device_keeps_its_garbage_until_it_has_stopped() {
    let stream = timeline();
    let owner = Arc::new(());
    let collector = Collector::builder(Policy::StreamOrdered).build();
    collector.add(Garbage::owner(owner.clone(), 1, stream.issue().into()));
    stream.lose(&Error::new(ErrorKind::DeviceLost, "gone"));
    stream.complete(1);
    assert_eq!(
        (collector.wait(None).unwrap_err().kind(), held(&owner)),
        (ErrorKind::DeviceLost, 1)
    );
    stream.stop();
    collector.wait(None).unwrap();
    assert_eq!(held(&owner), 0);
}

#[test]
fn an_external_timeline_is_polled_only_while_garbage_waits_for_it() {
    #[derive(Default)]
    struct Queue {
        done: AtomicU64,
        polls: AtomicU64,
    }
    impl ExternalTimeline for Queue {
        fn issued(&self) -> Tick {
            1
        }
        fn completed(&self) -> Result<Tick> {
            self.polls.fetch_add(1, SeqCst);
            Ok(self.done.load(SeqCst))
        }
    }
    let queue = Arc::new(Queue::default());
    let stream = Timeline::external(&Workers::new(), queue.clone());
    let (sender, receiver) = mpsc::channel::<()>();
    Collector::builder(Policy::Immediate).build().add(Garbage::owner(
        sender,
        1,
        stream.latest().into(),
    ));
    assert_eq!(
        receiver.recv_timeout(Duration::from_millis(10)),
        Err(mpsc::RecvTimeoutError::Timeout)
    );
    queue.done.store(1, SeqCst);
    assert_eq!(receiver.recv_timeout(TIMEOUT), Err(mpsc::RecvTimeoutError::Disconnected));
    let polls = queue.polls.load(SeqCst);
    std::thread::sleep(Duration::from_millis(20));
    assert_eq!(queue.polls.load(SeqCst), polls);
}

#[test]
fn the_factory_picks_by_place_and_mode_or_says_what_is_missing() {
    let streams = Streams::new(Some(timeline()), None);
    let pick = |memory, fast, collector| {
        let mut settings = Settings::default();
        settings.fast = fast;
        settings.collector = collector;
        Policy::select(memory, &settings, &streams).map(|policy| policy.kind())
    };
    assert_eq!(pick(MemoryKind::Device, true, None).unwrap(), StreamOrdered);
    assert_eq!(pick(MemoryKind::Device, false, None).unwrap(), DefaultStream);
    assert_eq!(pick(MemoryKind::PinnedHost, true, None).unwrap(), Immediate);
    assert_eq!(pick(MemoryKind::UnpinnedHost, false, None).unwrap(), Immediate);
    assert_eq!(pick(MemoryKind::PinnedHost, false, Some(StreamOrdered)).unwrap(), StreamOrdered);
    let missing = pick(MemoryKind::Device, true, Some(SideStream)).unwrap_err();
    assert!(missing.to_string().contains("side-stream collector"));
}
