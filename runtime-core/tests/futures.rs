//! Futures, workers and frontiers, on real threads.
#![cfg(not(ebbtide_loom))]

use std::future::Future as _;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use ebbtide_runtime_core::{
    Bytes, ErrorKind, Failure, Future, Ledger, Offloaded, Promise, Timeline, Until, Workers, after,
    error, interruptible,
};

const TIMEOUT: Duration = Duration::from_secs(5);

fn promise() -> Promise {
    Promise::new(&Workers::new(), &[])
}

#[test]
fn an_abandoned_wait_leaves_nothing_behind() {
    let promise = promise();
    let mut future = promise.future();
    let timeline = promise.point().timeline().clone();
    let timed_out = future.wait_timeout(Duration::from_millis(1));
    assert_eq!(timed_out.unwrap_err().kind(), ErrorKind::Timeout);
    let asked = AtomicUsize::new(0);
    let interrupted = interruptible(|| asked.fetch_add(1, SeqCst) == 2, || future.wait());
    assert_eq!(interrupted.unwrap_err().kind(), ErrorKind::Interrupted);
    for _ in 0..3 {
        assert!(Pin::new(&mut future).poll(&mut Context::from_waker(Waker::noop())).is_pending());
    }
    assert_eq!(timeline.watchers(), 1);
    drop(future);
    assert_eq!(timeline.watchers(), 0);
}

#[test]
fn a_timeout_too_long_to_count_waits_for_ever() {
    let promise = promise();
    let future = promise.future();
    thread::spawn(move || (thread::sleep(Duration::from_millis(5)), promise.finish(Ok(()))));
    future.wait_timeout(Duration::MAX).unwrap();
}

#[test]
fn a_join_waits_for_all_and_gives_the_first_error_in_order() {
    let [first, second, last] = [(); 3].map(|()| promise());
    let all = Future::join([&first, &second, &last].map(Promise::future));
    second.finish(Err(error!(Driver, "second")));
    drop(first);
    assert!(!all.is_ready());
    last.finish(Ok(()));
    assert_eq!(all.wait().unwrap_err().kind(), ErrorKind::Cancelled);
    pollster::block_on(Future::join([])).unwrap();
}

#[test]
fn a_callback_runs_on_another_thread_even_if_the_future_is_ready() {
    let (sender, receiver) = mpsc::channel();
    Future::ready().on_ready(move |result| _ = sender.send((result, thread::current().id())));
    let (result, thread) = receiver.recv_timeout(TIMEOUT).unwrap();
    assert!(result.is_ok() && thread != thread::current().id());
}

#[test]
fn workers_outlive_a_panicking_task() {
    let workers = Workers::new();
    let (sender, receiver) = mpsc::channel::<()>();
    workers.spawn(|| panic!("on purpose"));
    drop(Offloaded::new(sender, &workers));
    assert_eq!(receiver.recv_timeout(TIMEOUT), Err(mpsc::RecvTimeoutError::Disconnected));
}

#[test]
fn failures_last_as_long_as_their_futures_and_no_longer() {
    let timeline = Timeline::new(&Workers::new());
    let mut ledger = Ledger::new(&timeline);
    let mut run = |tick| {
        let outcome = ledger.open(tick);
        if tick % 2 == 1 {
            outcome.fail(Failure::new(error!(Driver, "tick {tick}")));
        }
        timeline.complete(tick);
        Future::from(outcome)
    };
    let kept = [run(1), run(2)];
    (3..10_000).for_each(|tick| drop(run(tick)));
    assert_eq!(kept[0].wait().unwrap_err().to_string(), "tick 1");
    kept[1].wait().unwrap();
    // Each page of failures holds a reference to the timeline, so this counts the pages that are
    // left.
    assert!(Arc::strong_count(&timeline) < 10);
}

#[test]
fn a_long_chain_of_completions_does_not_recurse() {
    let workers = Workers::new();
    let first = Promise::new(&workers, &[]);
    let last = (0..100_000).fold(first.point(), |previous, _| {
        let next = Promise::new(&workers, &[]);
        let point = next.point();
        after(&[previous], Until::Complete, move || next.finish(Ok(())));
        point
    });
    first.finish(Ok(()));
    assert!(last.is_complete());
}

#[test]
fn sizes_display_in_binary_units() {
    let shown = [0, 1023, 1536, 3 << 30, u64::MAX].map(|bytes| Bytes(bytes).to_string());
    assert_eq!(shown, ["0 B", "1023 B", "1.50 KiB", "3.00 GiB", "16.00 EiB"]);
}

#[test]
fn a_burst_of_brief_tasks_starts_few_threads() {
    let workers = Workers::new();
    let (sender, threads) = mpsc::channel();
    // All the tasks wait for one lock, as callbacks do for an interpreter's.
    let lock = Arc::new(std::sync::Mutex::new(()));
    for _ in 0..2000 {
        let lock = lock.clone();
        let sender = sender.clone();
        workers.spawn(move || {
            let queueing = ebbtide_runtime_core::process::Queueing::begin();
            let _guard = lock.lock().unwrap();
            drop(queueing);
            thread::sleep(Duration::from_micros(50));
            sender.send(thread::current().id()).unwrap();
        });
    }
    drop(sender);
    let count = threads.iter().collect::<std::collections::HashSet<_>>().len();
    assert!(count < 64, "{count} threads");
}

#[test]
fn a_frontier_of_many_promises_stays_short_and_completes_after_all() {
    let workers = Workers::new();
    let mut frontier = ebbtide_runtime_core::Frontier::new();
    let mut promises: Vec<_> = (0..1000).map(|_| Promise::new(&workers, &[])).collect();
    for promise in &promises {
        frontier.condense(&workers);
        frontier.join(&[promise.point()]);
    }
    assert!(frontier.len() <= 17);
    promises.drain(1..).for_each(|promise| promise.finish(Ok(())));
    assert!(!frontier.is_complete());
    drop(promises);
    frontier.iter().for_each(|point| point.wait(None).unwrap());
}
