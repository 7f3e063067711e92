//! Models of timelines, futures and workers. `cargo xtask loom` runs them.
#![cfg(ebbtide_loom)]

mod batching;
mod process_lock;

use std::future::Future as _;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use ebbtide_runtime_core::sync::{model, refuse_threads, spawn};
use ebbtide_runtime_core::{
    ErrorKind, ExternalTimeline, Frontier, Future, Ledger, Promise, Result, Tick, Timeline,
    Workers, error,
};
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, Ordering};
use loom::sync::mpsc;

/// Starts a thread of the model, and returns a function that joins it.
fn thread(body: impl FnOnce() + Send + 'static) -> impl FnOnce() {
    let handle = spawn("model", body).unwrap();
    || handle.join().unwrap()
}

/// Memory that loom watches for races.
struct Memory(UnsafeCell<u32>);

// SAFETY: loom fails the model on any unordered access.
unsafe impl Sync for Memory {}

#[test]
fn completion_against_two_blocking_waiters_wakes_both() {
    model(3, || {
        let timeline = Timeline::new(&Workers::new());
        let first = timeline.issue();
        let second = timeline.issue();
        let memory = Arc::new(Memory(UnsafeCell::new(0)));
        let written = memory.clone();
        let device = thread(move || {
            timeline.complete(1);
            // SAFETY: loom fails the model if this write races with the read below.
            written.0.with_mut(|value| unsafe { *value = 7 });
            timeline.complete(2);
        });
        let other = thread(move || first.wait(None).unwrap());
        second.wait(None).unwrap();
        // SAFETY: loom fails the model if this read races with the write above.
        assert_eq!(memory.0.with(|value| unsafe { *value }), 7);
        device();
        other();
    });
}

#[test]
fn completion_against_a_callback_calls_it_once_with_the_result() {
    model(3, || {
        let workers = Workers::new();
        let good = Promise::new(&workers, &[]);
        let bad = Promise::new(&workers, &[]);
        let both = Future::join([good.future(), bad.future()]);
        let finisher = thread(move || {
            bad.finish(Err(error!(Driver, "no")));
            good.finish(Ok(()));
        });
        let (sender, receiver) = mpsc::channel();
        both.on_ready(move |result| sender.send(result).unwrap());
        assert_eq!(receiver.recv().unwrap().unwrap_err().kind(), ErrorKind::Driver);
        finisher();
    });
}

#[test]
fn completion_against_a_poll_wakes_the_task() {
    struct Task(loom::sync::Notify);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.0.notify();
        }
    }
    model(3, || {
        let promise = Promise::new(&Workers::new(), &[]);
        let mut future = promise.future();
        let point = promise.point();
        let finisher = thread(move || promise.finish(Ok(())));
        let task = Arc::new(Task(loom::sync::Notify::new()));
        let waker = Waker::from(task.clone());
        while Pin::new(&mut future).poll(&mut Context::from_waker(&waker)).is_pending() {
            task.0.wait();
        }
        finisher();
        assert_eq!(point.timeline().watchers(), 0);
    });
}

#[test]
fn loss_against_completion_gives_one_answer_for_good() {
    model(3, || {
        let timeline = Timeline::new(&Workers::new());
        let future = Future::from(Ledger::new(&timeline).open(1));
        let device = timeline.clone();
        let driver = timeline.clone();
        let completer = thread(move || device.complete(1));
        let loser = thread(move || driver.lose(&error!(DeviceLost, "gone")));
        let first = future.wait().is_ok();
        completer();
        loser();
        assert_eq!((future.wait().is_ok(), timeline.is_complete(1)), (first, first));
    });
}

#[test]
fn a_blocked_task_does_not_hold_up_the_next() {
    model(3, || {
        let workers = Workers::new();
        let second_ran = Promise::new(&workers, &[]);
        let all_ran = Promise::new(&workers, &[]);
        let second = second_ran.future();
        let all = all_ran.future();
        workers.spawn(move || all_ran.finish(second.wait()));
        workers.spawn(move || second_ran.finish(Ok(())));
        all.wait().unwrap();
    });
}

/// The second worker starts while the first may be blocked on the task that is still queued. Only
/// the end of its holding back can run that task.
#[test]
fn a_worker_that_holds_back_joins_in_once_the_queue_stalls() {
    model(3, || {
        let workers = Workers::new();
        workers.pretend_to_be_busy();
        let (sender, second) = mpsc::channel();
        let (ended, end) = mpsc::channel();
        workers.spawn(move || ended.send(second.recv().is_ok()).unwrap());
        workers.spawn(move || sender.send(()).unwrap());
        assert!(end.recv().unwrap());
    });
}

/// A worker starts to follow the condensed points while this thread completes them.
#[test]
fn a_condensed_frontier_completes_after_all_its_points_and_not_before() {
    const COUNT: usize = 16;
    for last in [0, COUNT - 1] {
        model(2, move || {
            let workers = Workers::new();
            let mut promises: Vec<_> = (0..COUNT).map(|_| Promise::new(&workers, &[])).collect();
            let mut frontier: Frontier = promises.iter().map(Promise::point).collect();
            frontier.condense(&workers);
            assert_eq!(frontier.len(), 1);

            let last = promises.remove(last);
            promises.into_iter().for_each(|promise| promise.finish(Ok(())));
            assert!(!frontier.is_complete(), "complete before its last point");
            last.finish(Ok(()));
            frontier[0].wait(None).unwrap();
        });
    }
}

#[test]
fn a_refused_thread_is_tried_again_while_every_worker_is_blocked() {
    model(2, || {
        let workers = Workers::new();
        workers.reserve().unwrap();
        // The threads block on channels and not on futures, so only the keeper can retry the
        // refused thread.
        let (sender, second) = mpsc::channel();
        let (ended, end) = mpsc::channel();
        refuse_threads(2);
        workers.spawn(move || ended.send(second.recv().is_ok()).unwrap());
        workers.spawn(move || sender.send(()).unwrap());
        assert!(end.recv().unwrap());
    });
}

#[test]
fn tasks_that_wait_crosswise_are_told() {
    model(3, || {
        let workers = Workers::new();
        let a = Promise::new(&workers, &[]);
        let b = Promise::new(&workers, &[]);
        let future_a = a.future();
        let future_b = b.future();
        let both = Future::join([a.future(), b.future()]);
        let run = |own: Promise, other: Future| {
            let result = own.point().run_callback(|| Ok(other.wait()?));
            own.finish(result);
        };
        let other = thread(move || run(b, future_a));
        run(a, future_b);
        other();
        assert!(both.wait().unwrap_err().to_string().contains("cannot finish until"));
    });
}

#[test]
fn an_external_timeline_is_polled_while_anyone_waits() {
    /// Gets one tick further each time it is asked.
    struct Queue(AtomicU64);
    impl ExternalTimeline for Queue {
        fn issued(&self) -> Tick {
            4
        }
        fn completed(&self) -> Result<Tick> {
            Ok(self.0.fetch_add(1, Ordering::SeqCst))
        }
    }
    model(2, || {
        let timeline = Timeline::external(&Workers::new(), Queue(AtomicU64::new(0)));
        timeline.point(1).wait(None).unwrap();
        timeline.latest().wait(None).unwrap();
    });
}

#[test]
fn the_result_of_abandoned_work_is_dropped_once() {
    for interrupt in [false, true] {
        model(3, move || {
            let result = Arc::new(());
            let asked = std::cell::Cell::new(0);
            let made = result.clone();
            let (ended, end) = mpsc::channel();
            let workers = Workers::new();
            let outcome = ebbtide_runtime_core::interruptible(
                || asked.replace(asked.get() + 1) > 0 && interrupt,
                || workers.run_abandonable(move || Ok((made, SendOnDrop(ended)))).map(drop),
            );
            assert!(outcome.is_ok() || interrupt);
            end.recv().unwrap();
            assert_eq!(Arc::strong_count(&result), 1);
        });
    }
}

struct SendOnDrop(mpsc::Sender<()>);

impl Drop for SendOnDrop {
    fn drop(&mut self) {
        self.0.send(()).unwrap();
    }
}
