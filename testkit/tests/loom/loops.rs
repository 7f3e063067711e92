//! Models of the job that drives a graph's loop on a stream that it has borrowed.

use ebbtide::{Graph, LoadOptions};
use ebbtide_runtime_core::sync::model;
use ebbtide_testkit::Fault;

use crate::rig;

#[test]
fn a_loss_against_the_end_of_a_loop_that_has_failed_keeps_its_memory_in_quarantine() {
    model(2, || {
        loom::stop_exploring();
        let rig = rig(true, |it| it);
        let mut graph = Graph::new("loop");
        let x = graph.parameter::<u32>([1]).unwrap();
        let sum = graph.temporary::<u32>([1]).unwrap();
        graph.fill(&sum, 0u32);
        // A loop that may be long is unrolled further than two iterations, so each is a command.
        let count = graph.integer(0..=200).unwrap();
        graph
            .repeat(&count, |graph, _| {
                graph.launch(&rig.add, 1, (&x, &sum));
                Ok(())
            })
            .unwrap();
        graph.result(&sum);
        let looping = rig.client.compile_and_load(&graph, LoadOptions::new()).unwrap();
        // A loss reaches the streams in the order of their age, and the job borrows the older.
        let crate::Rig { sim, a, b, .. } = rig;
        let x = b.put([1u32], [1]).unwrap();
        drop(a);
        let scalars = [ebbtide::Scalar::new(2i64)];
        let execution = b.execute_with(&looping, &[&x], &scalars).unwrap();
        assert!(sim.step());
        while sim.submissions() < 3 {
            loom::thread::yield_now();
        }
        // The first iteration fails, and the second is still on the device.
        sim.inject(Fault::Execute);
        assert!(sim.step());
        loom::explore();
        sim.lose_device(0);
        loom::stop_exploring();
        // SAFETY: the points are only read.
        let is_kept = unsafe { execution.future.points() }.all(|point| point.is_quarantined());
        assert!(is_kept, "the loop's memory left quarantine");
    });
}
