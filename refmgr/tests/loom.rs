//! Models of the manager. `cargo xtask loom` runs them.
#![cfg(ebbtide_loom)]

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use ebbtide_refmgr::{Drainer, RefManager, ShutdownGate};
use loom::thread;

/// Explores every schedule with up to `preemptions`, under no cap on time or permutations.
fn model(preemptions: usize, body: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.max_duration = None;
    builder.max_permutations = None;
    builder.checkpoint_file = None;
    builder.check(move || {
        // Loom orders the first use of a static before all its other uses, which could hide a race.
        // So the list of producer ids is used once before any thread starts.
        RefManager::<()>::new().add(());
        body();
    });
}

/// Runs a closure when dropped. The counters are `std`'s, so they add no ordering to the model.
struct Item(Option<Box<dyn FnOnce() + Send>>);

impl Drop for Item {
    fn drop(&mut self) {
        self.0.take().expect("dropped twice")();
    }
}

fn counted(drops: &Arc<AtomicUsize>) -> Item {
    let drops = drops.clone();
    Item(Some(Box::new(move || _ = drops.fetch_add(1, SeqCst))))
}

/// What the threads of a model share.
#[derive(Clone, Default)]
struct Shared {
    manager: Arc<RefManager<Item>>,
    drops: Arc<AtomicUsize>,
}

fn spawn(
    shared: &Shared,
    work: fn(&Arc<RefManager<Item>>, &Arc<AtomicUsize>),
) -> thread::JoinHandle<()> {
    let Shared { manager, drops } = shared.clone();
    thread::spawn(move || work(&manager, &drops))
}

#[test]
fn add_against_two_collects_releases_each_item_once() {
    model(3, || {
        let shared @ Shared { manager, drops } = &Shared::default();
        let producer = spawn(shared, |manager, drops| {
            (0..3).for_each(|_| manager.add(counted(drops)));
        });
        let collector = spawn(shared, |manager, _| _ = manager.collect(()));
        manager.collect(());
        producer.join().unwrap();
        collector.join().unwrap();
        manager.collect(());
        assert_eq!(drops.load(SeqCst), 3);
    });
}

#[test]
fn an_item_counts_as_released_only_after_its_destructor() {
    model(3, || {
        let shared @ Shared { manager, drops } = &Shared::default();
        let later = drops.clone();
        manager.add(Item(Some(Box::new(move || {
            thread::yield_now();
            later.fetch_add(1, SeqCst);
        }))));
        let collector = spawn(shared, |manager, _| _ = manager.collect(()));
        manager.collect(());
        assert!(manager.released() <= drops.load(SeqCst) as u64, "counted early");
        collector.join().unwrap();
        assert_eq!(manager.released(), 1);
    });
}

#[test]
fn producers_that_come_and_go_never_share_a_queue() {
    model(3, || {
        let shared @ Shared { manager, drops } = &Shared::default();
        let producers = [(); 2].map(|()| spawn(shared, |to, drops| to.add(counted(drops))));
        manager.add(counted(drops));
        producers.into_iter().for_each(|producer| producer.join().unwrap());
        assert_eq!((manager.collect(()), drops.load(SeqCst)), (3, 3));
    });
}

#[test]
fn an_item_that_a_collect_missed_has_woken_and_is_due() {
    model(4, || {
        let shared @ Shared { manager, drops } = &Shared::default();
        let wakes = Arc::new(AtomicUsize::new(0));
        let counter = wakes.clone();
        assert!(manager.set_wake_hook(move || _ = counter.fetch_add(1, SeqCst)));
        manager.add(counted(drops));
        let producer = spawn(shared, |manager, drops| manager.add(counted(drops)));
        manager.collect(());
        producer.join().unwrap();
        if drops.load(SeqCst) < 2 {
            assert_eq!(wakes.load(SeqCst), 2, "left without a wake-up");
            assert_eq!(manager.maybe_collect(()), 1, "left without being due");
        }
    });
}

#[test]
fn a_destructor_may_add_and_collect_during_a_collect() {
    model(3, || {
        let shared @ Shared { manager, drops } = &Shared::default();
        let inner = manager.clone();
        let child = counted(drops);
        manager.add(Item(Some(Box::new(move || {
            inner.add(child);
            inner.collect(());
        }))));
        let other = spawn(shared, |manager, drops| {
            manager.add(counted(drops));
            manager.collect(());
        });
        manager.collect(());
        other.join().unwrap();
        assert_eq!(drops.load(SeqCst), 2);
    });
}

#[test]
fn a_gate_that_is_closed_and_empty_has_nobody_behind_it() {
    model(4, || {
        let gate = Rc::new(ShutdownGate::new());
        let runtime = Rc::new(loom::cell::UnsafeCell::new("running"));
        let visitors = [(); 2].map(|()| {
            let gate = gate.clone();
            let runtime = runtime.clone();
            thread::spawn(move || {
                let Some(_inside) = gate.enter() else { return };
                // SAFETY: loom reports it if this races with the end.
                assert_eq!(runtime.with(|runtime| unsafe { *runtime }), "running");
            })
        });
        gate.close();
        if gate.is_empty() {
            // SAFETY: loom reports it if this races with a visitor's read.
            runtime.with_mut(|runtime| unsafe { *runtime = "ended" });
        }
        visitors.into_iter().for_each(|visitor| visitor.join().unwrap());
        assert!(gate.is_empty());
    });
}

/// If the item were left, the drainer would sleep for ever, which loom reports.
#[test]
fn a_drainer_that_is_starting_or_sleeping_misses_no_item() {
    model(4, || {
        let manager = Arc::new(RefManager::<()>::new());
        let drainer = &*Box::leak(Box::new(Drainer::new()));
        assert!(manager.set_wake_hook(|| drainer.wake()));
        let drained = manager.clone();
        let mut left = 2;
        let (done, finished) = loom::sync::mpsc::channel();
        let collect = move || {
            left -= drained.collect(());
            left > 0 || done.send(()).is_err()
        };
        drainer.start("drainer", collect).unwrap();
        manager.add(());
        manager.add(());
        finished.recv().unwrap();
    });
}
