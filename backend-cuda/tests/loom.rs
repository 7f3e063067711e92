//! Loom models of this backend's shared state: a stream's events and a sequence's graphs. Numbers
//! stand for the events and the graphs. `cargo xtask loom` runs the models.
#![cfg(ebbtide_loom)]

use std::sync::Arc;

use ebbtide_backend_cuda::events::StreamEvents;
use ebbtide_backend_cuda::instances::Instances;
use ebbtide_runtime_core::sync::{model, spawn};
use loom::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// Loom never times a wait out, so a pause that misses the wake-up is a deadlock here.
#[test]
fn a_wait_against_a_pause_always_ends_it() {
    model(4, || {
        let events = Arc::new(StreamEvents::default());
        events.add(2, || Ok(0), |_| Ok(())).unwrap();
        let waiters = [1, 2].map(|tick| {
            let events = events.clone();
            spawn("waiter", move || events.note_waiter(tick)).unwrap()
        });
        while !events.pause() {}
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
    });
}

#[test]
fn a_lookup_against_reuse_never_gives_an_event_before_the_tick() {
    model(4, || {
        let events = Arc::new(StreamEvents::default());
        let recorded = Arc::new([0, 0, 0].map(AtomicU64::new));
        let add = |tick: u64| {
            let record = |event: usize| {
                recorded[event].store(tick, SeqCst);
                Ok(())
            };
            events.add(tick, || Ok(tick as usize - 1), record).unwrap();
        };
        add(1);
        add(2);
        let polled = events.clone();
        let ticks = recorded.clone();
        let thread = spawn("progress", move || {
            assert_eq!(polled.poll(|event| Ok(ticks[event].load(SeqCst) == 1)).unwrap(), 1);
        });
        add(3);
        for tick in [2, 3] {
            assert!(
                recorded[events.event_after(tick).expect("it is not reached")].load(SeqCst) >= tick
            );
        }
        thread.unwrap().join().unwrap();
        assert_eq!(events.event_after(1), None);
    });
}

/// Each instance is a number: that of the queue whose unfinished work uses it, or zero if it is
/// idle.
#[test]
fn a_queue_never_gets_an_instance_that_another_is_running_and_none_is_lost() {
    model(4, || {
        let instances = Arc::new(Instances::<usize>::default());
        assert_eq!(instances.put(9, 0), None);
        let queues = [1, 2].map(|queue| {
            let instances = instances.clone();
            let replay = move || {
                let kept = instances.take(queue, |user| *user == 0);
                assert!(kept.is_none_or(|user| user == 0 || user == queue));
                let retired = instances.put(queue, queue);
                i64::from(kept.is_none()) - i64::from(retired.is_some())
            };
            loom::thread::spawn(move || replay() + replay())
        });
        let gained: i64 = queues.into_iter().map(|queue| queue.join().unwrap()).sum();
        assert_eq!(gained, 0);
    });
}
