//! Models of commands that take the engine's shortcut. Only a stream that has run a command has
//! the queue that it needs, so each model begins by running one on both streams.

use ebbtide::ErrorKind;
use ebbtide_runtime_core::sync::model;
use ebbtide_testkit::Fault;

use crate::{Rig, rig, thread, value};

fn warm_rig() -> Rig {
    let rig = rig(true, |it| it);
    rig.a.mark().unwrap();
    rig.b.mark().unwrap();
    rig.sim.run();
    rig
}

#[test]
fn two_threads_launch_crosswise_and_the_later_waits() {
    model(3, || {
        let rig = warm_rig();
        let x = rig.put(1);
        let y = rig.put(10);
        rig.launch_crosswise(&x, &y);
        rig.settle();
        assert_eq!(rig.sim.waits(), 1, "the launches were not ordered");
        let result = (value(&x), value(&y));
        assert!(result == (12, 11) || result == (11, 21), "{result:?}");
        rig.finish();
    });
}

#[test]
fn a_launch_against_a_delete_is_refused_or_keeps_the_block() {
    model(3, || {
        let rig = warm_rig();
        let x = rig.put(5);
        let sum = rig.put(1);
        let theirs = x.clone();
        let deleter = thread(move || theirs.delete());
        let launched = rig.a.launch(&rig.add, 1, (&x, &sum));
        deleter();
        // This takes the block of `x` if that is free, and the host overwrites it at once.
        let _next = rig.put(9);
        rig.settle();
        assert_eq!(value(&sum), if launched.is_ok() { 6 } else { 1 }, "reused early");
        rig.finish();
    });
}

#[test]
fn a_failure_against_its_reader_on_the_same_stream_reaches_that_reader() {
    model(3, || {
        let rig = warm_rig();
        let x = rig.put(1);
        let y = rig.put(10);
        rig.sim.inject(Fault::Execute);
        rig.a.fill(&x, 2u32).unwrap();
        let sim = rig.sim.clone();
        let device = thread(move || sim.step());
        let reader = rig.a.launch(&rig.add, 1, (&x, &y)).unwrap();
        assert!(device());
        rig.settle();
        let failure = reader.wait().err().map(|error| error.kind());
        assert_eq!(failure, Some(ErrorKind::Driver), "the failure was lost");
        rig.finish();
    });
}

#[test]
fn a_write_against_a_read_on_another_stream_is_ordered() {
    model(3, || {
        let rig = warm_rig();
        let x = rig.put(1);
        let sum = rig.put(10);
        let b = rig.b.clone();
        let theirs = x.clone();
        let writer = thread(move || b.fill(&theirs, 2u32).unwrap());
        rig.a.launch(&rig.add, 1, (&x, &sum)).unwrap();
        writer();
        rig.settle();
        assert_eq!(rig.sim.waits(), 1, "the commands were not ordered");
        rig.finish();
    });
}
