//! Models in which an array is defragmented, spilled or donated while another thread launches on
//! it, reads it, exports it or deletes it.

use ebbtide::{
    Array, Call, ErrorKind, Graph, HostCallback, LoadOptions, LoadedExecutable, MemoryStats,
    interruptible,
};
use ebbtide_runtime_core::sync::model;
use ebbtide_testkit::Sim;

use super::{Rig, rig, thread, value};

/// Runs `body`, and runs the device's commands whenever `body` blocks and once more at its end.
///
/// A separate thread for the device would multiply the schedules. It is not needed, since the other
/// racing thread runs commands too, and loom can schedule that at any moment.
fn stepping<R>(sim: &Sim, body: impl FnOnce() -> R) -> R {
    let result = interruptible(
        || {
            sim.run();
            false
        },
        body,
    );
    sim.run();
    result
}

impl Rig {
    /// A rig whose arrays leave most of a shared slab free, so that defragmenting moves them.
    pub(super) fn with_spare_room() -> Self {
        rig(true, |it| it.memory_limit(4096))
    }

    /// A rig whose device holds only one array, so that making or using another spills it.
    fn with_room_for_one_array() -> Self {
        rig(true, |it| it.memory_limit(64).spill(true))
    }

    /// Runs `theirs` on another thread and `ours` on this one, and then stops exploring.
    pub(super) fn race<A: Send + 'static, B>(
        &self,
        theirs: impl FnOnce() -> A + Send + 'static,
        ours: impl FnOnce() -> B,
    ) -> (A, B) {
        let sim = self.sim.clone();
        let theirs = thread(move || stepping(&sim, theirs));
        let ours = stepping(&self.sim, ours);
        let theirs = theirs();
        self.settle();
        (theirs, ours)
    }

    fn stats(&self) -> MemoryStats {
        self.client.device(0).unwrap().memory_stats().unwrap()
    }

    /// An executable that takes its argument as a donation, and sets it to 7.
    fn donating_executable(&self) -> LoadedExecutable {
        let mut graph = Graph::new("donee");
        let x = graph.parameter::<u32>([1]).unwrap();
        graph.donate(&x).unwrap();
        graph.fill(&x, 7u32);
        graph.result(&x);
        self.client.compile_and_load(&graph, LoadOptions::new()).unwrap()
    }
}

/// Returns two handles to the array, one for each thread.
fn shared(array: Array) -> (Array, Array) {
    (array.clone(), array)
}

#[test]
fn defragmenting_against_a_launch_loses_no_write() {
    model(2, || {
        let rig = Rig::with_spare_room();
        let one = rig.put(1);
        let (sum, theirs) = shared(rig.put(10));
        let a = rig.a.clone();
        let add = rig.add.clone();
        let launch = move || (a.launch(&add, 1, (&one, &theirs)).unwrap(), one);
        rig.race(launch, || rig.client.defragment().unwrap());
        assert_eq!(rig.sim.take_violations(), [""; 0], "a move was not ordered");
        assert_eq!(value(&sum), 11, "a write was lost");
    });
}

#[test]
fn spilling_against_a_launch_loses_no_write() {
    model(3, || {
        let rig = Rig::with_room_for_one_array();
        let x = rig.put(1);
        let b = rig.b.clone();
        let (y, _) =
            rig.race(move || b.put([9u32], [1]).unwrap(), || rig.a.fill(&x, 2u32).unwrap());
        assert_eq!((value(&x), value(&y)), (2, 9), "a write was lost");
        rig.finish();
    });
}

#[test]
fn spilling_against_a_delete_and_a_drop_leaks_nothing() {
    for delete in [true, false] {
        model(3, move || {
            let rig = Rig::with_room_for_one_array();
            let x = rig.put(1);
            let b = rig.b.clone();
            let give_up = || if delete { x.delete() } else { drop(x) };
            let (y, ()) = rig.race(move || b.put([9u32], [1]).unwrap(), give_up);
            let stats = rig.stats();
            assert_eq!((value(&y), stats.bytes_in_use, stats.bytes_spilled), (9, 64, 0));
            rig.finish();
        });
    }
}

#[test]
fn defragmenting_against_an_export_leaves_the_address_valid() {
    model(3, || {
        let rig = Rig::with_spare_room();
        let x = rig.put(1);
        let client = rig.client.clone();
        let (_, export) = rig.race(move || client.defragment().unwrap(), || x.export().unwrap());
        assert_eq!(x.export().unwrap().address(), export.address(), "an exported array moved");
        assert_eq!(value(&x), 1);
        rig.finish();
    });
}

#[test]
fn defragmenting_against_the_release_of_an_export_follows_its_consumer() {
    model(2, || {
        let rig = Rig::with_spare_room();
        let x = rig.put(1);
        let export = x.export().unwrap();
        let (_, moved) = rig.race(move || drop(export), || rig.client.defragment().unwrap());
        let synchronized = rig.sim.device_synchronizations() > 0;
        assert!(moved == 0 || synchronized, "it moved before the consumer's work had ended");
        assert_eq!(value(&x), 1);
        rig.finish();
    });
}

#[test]
fn spilling_against_a_host_read_keeps_the_block_until_it_ends() {
    model(3, || {
        let rig = Rig::with_room_for_one_array();
        let x = rig.put(1);
        let b = rig.b.clone();
        // The new array gets the old block of `x`, and the host overwrites it at once.
        let (y, read) = rig.race(move || b.put([9u32], [1]).unwrap(), || value(&x));
        assert_eq!((read, value(&x), value(&y)), (1, 1, 9), "a block was reused early");
        rig.finish();
    });
}

#[test]
fn two_commands_that_need_the_same_room_take_turns() {
    model(2, || {
        let rig = Rig::with_room_for_one_array();
        let arrays = stepping(&rig.sim, || [1, 2, 3].map(|it| rig.put(it)));
        let b = rig.b.clone();
        let theirs = arrays[1].clone();
        rig.race(move || b.fill(&theirs, 5u32).unwrap(), || rig.a.fill(&arrays[0], 4u32).unwrap());
        assert_eq!(rig.stats().bytes_spilled, 8, "two threads moved one array");
        assert_eq!(arrays.each_ref().map(value), [4, 5, 3]);
        rig.finish();
    });
}

/// See Note [Spilled writes] in the engine's `issue/series.rs`.
#[test]
fn restoring_an_array_against_an_execution_that_writes_it_on_the_host() {
    const LEN: usize = 4096;
    model(1, || {
        // There is room for one array beside an execution's own blocks. The third array spills the
        // other two, and then leaves the device empty.
        let rig = rig(true, |it| it.memory_limit(4 * LEN as u64 + 2048).spill(true));
        let put = |value: u32| rig.a.put(vec![value; LEN], [LEN]).unwrap();
        let [x, y, third] = stepping(&rig.sim, || [1, 2, 3].map(put));
        stepping(&rig.sim, || drop(third));
        // The two arrays do not fit together, so this copies `y` to `x` where they lie.
        let mut graph = Graph::new("in segments");
        let from = graph.hold(&y);
        let to = graph.hold_mut(&x);
        graph.call(0, &[&from], &[&to]);
        let echo =
            HostCallback::new(|call: Call| Ok(call.operands.into_iter().flatten().collect()));
        let options = LoadOptions::new().callback(echo);
        let copy = stepping(&rig.sim, || rig.client.compile_and_load(&graph, options).unwrap());
        let b = rig.b.clone();
        let execute = move || b.execute(&copy, &[]).unwrap().future;
        let (executed, export) = rig.race(execute, || x.export().unwrap());
        stepping(&rig.sim, || executed.wait()).unwrap();
        assert_eq!(rig.stats().bytes_spilled, 4 * LEN as u64, "the array was not restored");
        drop(export);
        assert_eq!(stepping(&rig.sim, || value(&x)), 2, "the execution's write was lost");
        rig.finish();
    });
}

#[test]
fn a_donation_against_a_delete_frees_the_block_once() {
    model(3, || {
        let rig = Rig::with_spare_room();
        let executable = rig.donating_executable();
        let (x, theirs) = shared(rig.put(1));
        let others = rig.stats().bytes_in_use - 64;
        let ((), executed) =
            rig.race(move || theirs.delete(), || rig.a.execute(&executable, &[&x]));
        let outputs = executed.map(|it| it.outputs).map_err(|error| error.kind());
        let dead = outputs.iter().flatten().any(Array::is_deleted);
        assert!(!dead, "a deleted array was donated");
        let values = outputs.as_ref().map(|it| value(&it[0]));
        assert!(matches!(values, Ok(7) | Err(ErrorKind::InvalidArgument)), "{values:?}");
        let live = rig.stats().bytes_in_use - others;
        assert_eq!(live, 64 * u64::from(values.is_ok()), "an output has no memory of its own");
        rig.finish();
    });
}

#[test]
fn a_donation_against_an_export_refuses_one_of_them() {
    model(3, || {
        let rig = Rig::with_spare_room();
        let executable = rig.donating_executable();
        let (x, theirs) = shared(rig.put(1));
        let (export, executed) =
            rig.race(move || theirs.export(), || rig.a.execute(&executable, &[&x]));
        assert_ne!(export.is_ok(), executed.is_ok(), "an exported array was donated");
        match executed {
            Ok(executed) => assert_eq!(value(&executed.outputs[0]), 7),
            Err(_) => assert_eq!(value(&x), 1),
        }
        rig.finish();
    });
}
