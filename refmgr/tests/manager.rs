//! The manager's behaviour, on real threads.
#![cfg(not(ebbtide_loom))]

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::thread;

use ebbtide_refmgr::{KeepAlive, RefManager, Release};

struct OnDrop(Option<Box<dyn FnOnce() + Send + Sync>>);

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.0.take().unwrap()();
    }
}

fn on_drop(action: impl FnOnce() + Send + Sync + 'static) -> OnDrop {
    OnDrop(Some(Box::new(action)))
}

/// Records what it releases in the context.
enum Log {}

impl<T: 'static> Release<T> for Log {
    type Context<'a> = &'a RefCell<Vec<T>>;

    fn release(item: T, log: &Self::Context<'_>) {
        log.borrow_mut().push(item);
    }
}

fn count_wakes<T>(manager: &RefManager<T>) -> Arc<AtomicUsize> {
    let wakes = Arc::new(AtomicUsize::new(0));
    let counter = wakes.clone();
    assert!(manager.set_wake_hook(move || _ = counter.fetch_add(1, SeqCst)));
    wakes
}

#[test]
fn items_of_many_threads_are_released_once_and_in_each_threads_order() {
    const THREADS: usize = 70;
    const EACH: usize = 3_000;
    let manager = RefManager::<(usize, usize), Log>::new();
    let log = RefCell::new(Vec::new());
    let all_started = Barrier::new(THREADS);
    thread::scope(|scope| {
        for thread in 0..THREADS {
            let manager = &manager;
            let all_started = &all_started;
            scope.spawn(move || {
                manager.add((thread, 0));
                all_started.wait();
                (1..EACH).for_each(|item| manager.add((thread, item)));
            });
            manager.collect(&log);
        }
    });
    manager.collect(&log);
    let mut next = [0; THREADS];
    for (thread, item) in log.take() {
        assert_eq!(item, next[thread]);
        next[thread] += 1;
    }
    assert_eq!(next, [EACH; THREADS]);
}

#[test]
fn a_thread_local_destructor_can_add_and_collect() {
    static MANAGER: RefManager<u8> = RefManager::new();
    thread_local!(static LAST: OnDrop = on_drop(|| {
        MANAGER.add(2);
        assert_eq!(MANAGER.collect(()), 2);
        MANAGER.add(3);
    }));
    // The destructor of `LAST` is registered first, so it runs after the thread has given up its
    // producer id.
    thread::spawn(|| LAST.with(|_| MANAGER.add(1))).join().unwrap();
    assert_eq!(MANAGER.collect(()), 1);
}

#[test]
fn a_collect_is_due_from_the_threshold() {
    let manager = RefManager::<u8>::new();
    (0..99).for_each(|_| manager.add_all_lazy([1, 2]));
    manager.add_all([]);
    assert_eq!(manager.maybe_collect(()), 0);
    manager.add_lazy(3);
    assert_eq!(manager.maybe_collect(()), 199);
    assert!(!manager.should_collect());
    manager.add(4);
    assert_eq!(manager.maybe_collect(()), 1);
}

#[test]
fn a_new_threshold_applies_to_what_is_queued() {
    let manager = RefManager::<u8>::new();
    manager.set_threshold(250);
    manager.add(1);
    manager.add_all([2, 3]);
    assert!(!manager.should_collect());
    manager.set_threshold(200);
    assert_eq!(manager.maybe_collect(()), 3);
    manager.set_threshold(0);
    assert!(!manager.should_collect());
}

#[test]
fn only_the_first_urgent_item_after_a_collect_wakes() {
    let manager = RefManager::<u8>::new();
    let wakes = count_wakes(&manager);
    (0..200).for_each(|item| manager.add_lazy(item));
    assert_eq!(wakes.load(SeqCst), 0);
    manager.add(1);
    manager.add(2);
    assert_eq!(wakes.load(SeqCst), 1);
    manager.collect(());
    manager.add_all([3]);
    assert_eq!(wakes.load(SeqCst), 2);
    assert!(!manager.set_wake_hook(|| unreachable!()));
}

#[test]
fn a_late_hook_hears_of_waiting_items() {
    let manager = RefManager::<u8>::new();
    manager.add(1);
    assert_eq!(count_wakes(&manager).load(SeqCst), 1);
}

#[test]
fn a_deep_cascade_that_collects_at_each_step_does_not_recurse() {
    static MANAGER: RefManager<OnDrop> = RefManager::new();
    fn chain(left: usize) -> OnDrop {
        on_drop(move || {
            if left > 0 {
                MANAGER.add(chain(left - 1));
                assert_eq!(MANAGER.collect(()), 0);
            }
        })
    }
    MANAGER.add(chain(200_000));
    assert_eq!(MANAGER.collect(()), 200_001);
}

#[test]
fn a_panicking_destructor_loses_nothing_else() {
    let manager = RefManager::<OnDrop>::new();
    let alive = Arc::new(());
    for index in 0..6 {
        let alive = alive.clone();
        manager.add(on_drop(move || assert!(index % 2 == 0, "item {index} of {alive:?}")));
    }
    let panic = catch_unwind(AssertUnwindSafe(|| manager.collect(()))).unwrap_err();
    assert_eq!(panic.downcast_ref::<String>().unwrap(), "item 1 of ()");
    assert_eq!(Arc::strong_count(&alive), 1);
    manager.add(on_drop(|| ()));
    assert_eq!(manager.collect(()), 1);
}

#[test]
fn a_batch_that_panics_half_way_still_wakes() {
    let manager = RefManager::<u8>::new();
    let wakes = count_wakes(&manager);
    let batch = (0..3).inspect(|&item| assert!(item < 2));
    catch_unwind(AssertUnwindSafe(|| manager.add_all(batch))).unwrap_err();
    assert_eq!((wakes.load(SeqCst), manager.collect(())), (1, 2));
}

#[test]
fn a_keep_alive_queues_when_its_last_clone_is_dropped_or_overwritten() {
    let manager = Arc::new(RefManager::<u8>::new());
    let mut kept = KeepAlive::new(manager.clone(), [1, 2]);
    drop(kept.clone());
    assert_eq!((manager.collect(()), &kept[..]), (0, &[1, 2][..]));
    kept = KeepAlive::new(manager.clone(), [3]);
    assert_eq!(manager.maybe_collect(()), 2);
    drop(kept);
    assert_eq!(manager.maybe_collect(()), 1);
}

#[test]
fn a_dropped_manager_releases_only_if_it_needs_no_context() {
    let item = Arc::new(());
    RefManager::<_>::new().add(item.clone());
    assert_eq!(Arc::strong_count(&item), 1);
    RefManager::<_, Log>::new().add(item.clone());
    assert_eq!(Arc::strong_count(&item), 2);
}

#[test]
fn a_drainer_outlives_a_panic_and_can_start_again_once_it_has_ended() {
    static DRAINER: ebbtide_refmgr::Drainer = ebbtide_refmgr::Drainer::new();
    let (sender, calls) = std::sync::mpsc::channel();
    let next = || calls.recv_timeout(std::time::Duration::from_secs(5));
    let first = sender.clone();
    let mut count = 0;
    let collect = move || {
        count += 1;
        first.send(count).unwrap();
        assert!(count > 1, "planned");
        false
    };
    DRAINER.start("drainer", collect).unwrap();
    assert_eq!(next(), Ok(1));
    DRAINER.wake();
    assert_eq!(next(), Ok(2));
    let restarted = (0..5000).any(|_| {
        let sender = sender.clone();
        DRAINER.start("drainer", move || sender.send(0).is_err()).unwrap();
        calls.recv_timeout(std::time::Duration::from_millis(1)).is_ok()
    });
    assert!(restarted);
}
