//! Loom models of the real facade and engine, over the simulator. `cargo xtask loom` runs them.
//!
//! A model is a small concurrent test that loom runs under many schedules of its threads. The first
//! argument of `model` bounds the number of preemptions in a schedule. In a model's name, "a
//! against b" means that the two race. Mutants in `xtask/src/mutants/` refer to models by name, and
//! to the messages of their assertions.
#![cfg(ebbtide_loom)]

mod cluster;
mod loops;
mod moves;
mod ranges;
mod recording;
mod shortcut;

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ebbtide::{
    Array, Client, ClientBuilder, CollectorKind, ErrorKind, Future, Kernel, Source, Stream,
};
use ebbtide_runtime_core::sync::{model, spawn};
use ebbtide_testkit::{Fault, Sim, SimOptions, Tracked, on_drop};

/// What most models start from: a client of the simulator, two streams and a kernel.
struct Rig {
    sim: Sim,
    client: Client,
    a: Stream,
    b: Stream,
    /// A kernel that takes two arrays `(x, y)` of one element, and does `y += x`.
    add: Kernel,
}

/// Makes a client of a simulator with one device. With a `manual` clock the model must run the
/// device's commands itself; otherwise a thread of the simulator runs them.
fn client(manual: bool, options: impl FnOnce(ClientBuilder) -> ClientBuilder) -> (Sim, Client) {
    let sim = Sim::new(SimOptions::new().device_count(1).manual(manual));
    // Every schedule makes its slabs afresh, and under a low limit they are small.
    let client = options(sim.builder().memory_limit(64 << 10)).build().unwrap();
    (sim, client)
}

fn rig(manual: bool, options: impl FnOnce(ClientBuilder) -> ClientBuilder) -> Rig {
    let (sim, client) = client(manual, options);
    let add = Source::closure("add", |_: Range<usize>, x: &[u32], y: &mut [u32]| y[0] += x[0]);
    let a = client.stream().unwrap();
    let b = client.stream().unwrap();
    Rig { add: client.kernel(add).unwrap(), sim, client, a, b }
}

impl Rig {
    /// Makes an array of one element. It takes a block of 64 bytes, the simulator's alignment.
    fn put(&self, value: u32) -> Array {
        self.a.put([value], [1]).unwrap()
    }

    /// Races `y += x` on stream `a` against `x += y` on stream `b`, and returns their futures.
    fn launch_crosswise(&self, x: &Array, y: &Array) -> [Future; 2] {
        let b = self.b.clone();
        let add = self.add.clone();
        let their_x = x.clone();
        let their_y = y.clone();
        let other = thread(move || b.launch(&add, 1, (&their_y, &their_x)).unwrap());
        [self.a.launch(&self.add, 1, (x, y)).unwrap(), other()]
    }

    /// Tells loom to try no other schedules from here on, and runs the device's remaining commands.
    fn settle(&self) {
        loom::stop_exploring();
        self.sim.run();
    }

    /// Checks that the engine has kept the driver contract.
    fn finish(self) {
        assert_eq!(self.sim.take_violations(), [""; 0]);
    }
}

/// Reads an array's first element.
fn value(array: &Array) -> u32 {
    array.to_vec().unwrap()[0]
}

/// Runs `body` on a new thread of the model. Returns a function that joins it and gives its result.
fn thread<R: Send + 'static>(body: impl FnOnce() -> R + Send + 'static) -> impl FnOnce() -> R {
    let result = Arc::new(Mutex::new(None));
    let slot = result.clone();
    let handle = spawn("model", move || {
        let value = body();
        *slot.lock().unwrap() = Some(value);
    });
    move || {
        handle.unwrap().join().unwrap();
        result.lock().unwrap().take().unwrap()
    }
}

fn drop_against_completion_against_allocation(collector: CollectorKind) {
    model(3, move || {
        let rig = rig(true, |it| it.collector(collector).memory_limit(128));
        let x = rig.put(5);
        let sum = rig.put(1);
        rig.b.launch(&rig.add, 1, (&x, &sum)).unwrap();
        let sim = rig.sim.clone();
        let device = thread(move || sim.step());
        let dropper = thread(move || drop(x));
        // The only room for this array is the block of `x`, and the host overwrites that at once.
        // So reusing the block before the launch has read it would change `sum`.
        let early = rig.a.put([9u32], [1]);
        dropper();
        let y = early.or_else(|_| rig.a.put([9u32], [1])).unwrap();
        assert!(device());
        rig.settle();
        assert_eq!((value(&sum), value(&y)), (6, 9));
        rig.finish();
    });
}

mod drop_against_completion_against_allocation {
    use super::{CollectorKind, drop_against_completion_against_allocation as check};

    #[test]
    fn immediate() {
        check(CollectorKind::Immediate);
    }

    #[test]
    fn stream_ordered() {
        check(CollectorKind::StreamOrdered);
    }

    #[test]
    fn default_stream() {
        check(CollectorKind::DefaultStream);
    }

    #[test]
    fn side_stream() {
        check(CollectorKind::SideStream);
    }
}

#[test]
fn two_threads_submit_crosswise_on_two_streams() {
    model(5, || {
        let rig = rig(true, |it| it);
        let x = rig.put(1);
        let y = rig.put(10);
        let futures = rig.launch_crosswise(&x, &y);
        rig.settle();
        assert!(futures.iter().all(|future| future.is_ready()), "a command is still held");
        let result = (value(&x), value(&y));
        assert!(result == (12, 11) || result == (11, 21), "{result:?}");
        rig.finish();
    });
}

#[test]
fn completion_against_a_waiter_and_a_full_queue() {
    model(3, || {
        let rig = rig(false, |it| it.run_ahead_commands(1));
        let x = rig.put(1);
        let sum = rig.put(0);
        rig.a.launch(&rig.add, 1, (&x, &sum)).unwrap();
        rig.a.launch(&rig.add, 1, (&x, &sum)).unwrap().wait().unwrap();
        rig.settle();
        assert_eq!(value(&sum), 2);
        rig.finish();
    });
}

#[test]
fn a_host_read_against_a_write_sees_one_whole_value() {
    model(3, || {
        let rig = rig(false, |it| it);
        let set = Source::closure("set", |_: Range<usize>, both: &mut [u32]| {
            both[0] = 1;
            loom::thread::yield_now();
            both[1] = 1;
        });
        let set = rig.client.kernel(set).unwrap();
        let x = rig.a.put([0u32, 0], [2]).unwrap();
        let read = x.clone();
        let reader = thread(move || read.to_vec::<u32>().unwrap());
        rig.a.launch(&set, 1, (&x,)).unwrap().wait().unwrap();
        let seen = reader();
        assert!(seen == [0, 0] || seen == [1, 1], "the read was torn");
        rig.settle();
        rig.finish();
    });
}

#[test]
fn held_work_against_the_end_of_its_callback() {
    model(3, || {
        let rig = rig(true, |it| it);
        let x = rig.put(1);
        let y = rig.put(10);
        let z = rig.put(100);
        let called = rig.a.call(|| ()).unwrap();
        rig.a.launch(&rig.add, 1, (&x, &y)).unwrap();
        let last = rig.b.launch(&rig.add, 1, (&y, &z)).unwrap();
        called.wait().unwrap();
        loom::stop_exploring();
        while !last.is_ready() {
            rig.sim.run();
            loom::thread::yield_now();
        }
        assert_eq!(value(&z), 111);
        rig.finish();
    });
}

#[test]
fn a_callback_re_enters_the_runtime() {
    model(2, || {
        let rig = rig(false, |it| it.run_ahead_commands(1));
        let x = rig.put(1);
        let sum = rig.put(0);
        let own = rig.a.clone();
        let add = rig.add.clone();
        let their_x = x.clone();
        let their_sum = sum.clone();
        let called = rig.a.call(move || {
            let behind = own.launch(&add, 1, (&their_x, &their_sum)).unwrap();
            assert_eq!(behind.wait().unwrap_err().kind(), ErrorKind::WouldDeadlock);
        });
        rig.b.launch(&rig.add, 1, (&x, &sum)).unwrap();
        called.unwrap().wait().unwrap();
        rig.settle();
        assert_eq!(value(&sum), 2);
        rig.finish();
    });
}

#[test]
fn a_callback_that_waits_for_work_being_queued_behind_it_is_told() {
    model(2, || {
        let rig = rig(false, |it| it);
        let x = rig.put(1);
        let y = rig.put(10);
        let awaited = y.clone();
        let called = rig.a.call(move || {
            let waited = awaited.block_until_ready().map_err(|error| error.kind());
            assert!(matches!(waited, Ok(()) | Err(ErrorKind::WouldDeadlock)));
        });
        rig.a.fill(&x, 2u32).unwrap();
        rig.b.launch(&rig.add, 1, (&x, &y)).unwrap();
        called.unwrap().wait().unwrap();
        rig.settle();
        assert_eq!(value(&y), 12);
        rig.finish();
    });
}

#[test]
fn a_failure_reaches_a_chain_that_is_being_issued() {
    model(3, || {
        let rig = rig(true, |it| it);
        let x = rig.put(1);
        let y = rig.put(10);
        let z = rig.put(100);
        rig.sim.inject(Fault::Execute);
        rig.b.fill(&x, 2u32).unwrap();
        let sim = rig.sim.clone();
        let device = thread(move || sim.step());
        rig.b.launch(&rig.add, 1, (&x, &y)).unwrap();
        let last = rig.a.launch(&rig.add, 1, (&y, &z)).unwrap();
        assert!(device());
        rig.settle();
        assert_eq!(last.wait().unwrap_err().kind(), ErrorKind::Driver);
        rig.finish();
    });
}

#[test]
fn device_loss_against_completion_and_a_launch() {
    model(3, || {
        let rig = rig(true, |it| it);
        let x = rig.put(1);
        let y = rig.put(10);
        let first = rig.a.fill(&x, 2u32).unwrap();
        let sim = rig.sim.clone();
        let driver = rig.sim.clone();
        let device = thread(move || sim.step());
        let loss = thread(move || driver.lose_device(0));
        let second = rig.b.launch(&rig.add, 1, (&x, &y)).and_then(|future| future.wait());
        assert_eq!(second.unwrap_err().kind(), ErrorKind::DeviceLost);
        device();
        loss();
        rig.settle();
        assert!(first.is_ready());
        rig.finish();
    });
}

#[test]
fn close_against_a_launch_loses_no_work() {
    model(2, || {
        let (sim, client) = client(false, |it| it);
        let a = client.stream().unwrap();
        let x = client.put([1u32], [1]).unwrap();
        // The array is leaked, because dropping it after the close would start one more thread than
        // loom allows.
        let x = std::mem::ManuallyDrop::new(x);
        let launcher = thread(move || a.fill(&x, 2u32));
        client.close(Duration::MAX).unwrap();
        match launcher() {
            Ok(future) => assert!(future.is_ready() && future.wait().is_ok()),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Closed),
        }
        loom::stop_exploring();
        assert_eq!(sim.take_violations(), [""; 0]);
    });
}

#[test]
fn shutdown_with_work_pending_releases_everything() {
    model(2, || {
        let (sim, client) = client(true, |it| it);
        let (sender, released) = loom::sync::mpsc::channel();
        let sender = Mutex::new(sender);
        let owner =
            Tracked(vec![1], Box::new(on_drop(move || sender.lock().unwrap().send(()).unwrap())));
        let stream = client.stream().unwrap();
        let copied = stream.put_lent(owner, [1]).unwrap().ready().unwrap();
        drop((stream, client));
        assert!(sim.step());
        copied.wait().unwrap();
        released.recv().unwrap();
        loom::stop_exploring();
        while sim.allocated_bytes() > 0 {
            loom::thread::yield_now();
        }
        sim.assert_clean();
    });
}

#[test]
fn an_array_dropped_against_a_close_goes_back_to_the_driver() {
    model(2, || {
        let (sim, client) = client(true, |it| it);
        let x = client.put([1u32], [1]).unwrap();
        let dropper = thread(move || drop(x));
        client.close(Duration::MAX).unwrap();
        dropper();
        loom::stop_exploring();
        let is_back = (0..100).any(|_| {
            loom::thread::yield_now();
            sim.allocated_bytes() == 0
        });
        assert!(is_back, "the memory stayed cached");
    });
}

/// If the destructor never ends, loom fails the model with a deadlock.
#[test]
fn a_lent_owners_destructor_drops_allocates_and_collects() {
    model(2, || {
        let (sim, client) = client(true, |it| it.memory_limit(128));
        let stream = client.stream().unwrap();
        let victim = client.put([1u32], [1]).unwrap();
        let inner = client.clone();
        let (sender, ended) = loom::sync::mpsc::channel();
        let sender = Mutex::new(sender);
        let destructor = on_drop(move || {
            drop(victim);
            // There is room only in the block of the array that has just been dropped.
            let allocated = inner.put([2u32], [1]).map(drop);
            let collected = inner.collect_garbage().map_err(|error| error.kind());
            sender.lock().unwrap().send((allocated, collected)).unwrap();
        });
        let _copy = stream.put_lent(Tracked(vec![1], Box::new(destructor)), [1]).unwrap();
        assert!(sim.step());
        client.collect_garbage().unwrap();
        let (allocated, collected) = ended.recv().unwrap();
        loom::stop_exploring();
        allocated.unwrap();
        assert!(matches!(collected, Ok(()) | Err(ErrorKind::WouldDeadlock)));
        assert_eq!(sim.take_violations(), [""; 0]);
    });
}

#[test]
fn listing_live_arrays_against_the_last_drop() {
    model(5, || {
        let rig = rig(true, |it| it);
        let x = rig.put(1);
        let kept = rig.put(2);
        let dropper = thread(move || drop(x));
        assert!((1..=2).contains(&rig.client.live_arrays().unwrap().len()));
        dropper();
        rig.settle();
        assert_eq!(rig.client.live_arrays().unwrap().iter().map(value).collect::<Vec<_>>(), [2]);
        drop(kept);
        rig.finish();
    });
}

#[test]
fn an_export_released_during_a_synchronisation_gets_a_later_one() {
    model(2, || {
        let (sim, client) = client(true, |it| it.collector(CollectorKind::StreamOrdered));
        let [x, y] = [(); 2].map(|()| client.empty::<u8>([1]).unwrap().export().unwrap());
        drop(x);
        let before = sim.device_synchronizations();
        drop(y);
        client.collect_garbage().unwrap();
        assert!(sim.device_synchronizations() > before);
        loom::stop_exploring();
    });
}

#[test]
fn a_copy_on_the_host_against_a_drop_and_a_later_write_keeps_its_place() {
    model(2, || {
        let options = SimOptions::new().device_count(1).manual(true).discrete(true);
        let sim = Sim::new(options);
        let client = sim.builder().build().unwrap();
        let [a, b] = [(); 2].map(|()| {
            client.stream().unwrap().with_memory(ebbtide::MemoryKind::UnpinnedHost).unwrap()
        });
        let x = a.put([5u32], [1]).unwrap();
        let copy = a.copy_of(&x).unwrap();
        let overwritten = b.fill(&x, 6u32).unwrap();
        drop(x);
        overwritten.wait().unwrap();
        assert!(copy.is_ready().unwrap(), "the write overtook the copy");
        assert_eq!(value(&copy), 5);
        loom::stop_exploring();
        assert_eq!(sim.take_violations(), [""; 0]);
    });
}

#[test]
fn a_choice_against_another_gives_both_one_answer() {
    model(3, || {
        let choices = Arc::new(ebbtide_program::SettledChoices::default());
        let answers = Arc::new(Mutex::new(Vec::new()));
        let choose = |own| {
            let (choices, answers) = (choices.clone(), answers.clone());
            move || {
                let answer = choices.get("tiles", &ebbtide::CompileCache::off(), || Ok(own));
                answers.lock().unwrap().push(answer.unwrap());
            }
        };
        let other = spawn("other", choose(1)).unwrap();
        choose(2)();
        other.join().unwrap();
        let answers = answers.lock().unwrap();
        assert_eq!(answers[0], answers[1], "the threads chose differently");
    });
}
