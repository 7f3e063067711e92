//! Tests of what library calls ask of the driver. The conformance suite covers their results.

use std::time::Duration;

use cudarc::driver::sys::CUstream;
use ebbtide::ErrorKind::{CallbackFailed, Timeout};
use ebbtide::{Access, Graph, LibraryCall, LoadOptions, Param, Result, Source};
use ebbtide_testkit::conformance::{CallsLibraries, Target, ramp};
use ebbtide_testkit::{Gate, assert_fails};

use crate::target::{Cuda, on_cuda, queue_host_function, set};

#[test]
fn kernels_around_a_library_call_replay_as_graphs_and_nothing_synchronises() -> Result<()> {
    on_cuda(|client, stream| {
        let native_copy = Cuda::native_copy(client)?;
        let params = [Param::array(None, Access::Read), Param::array(None, Access::Overwrite)];
        let function = move |call: &mut LibraryCall| {
            native_copy(call);
            Ok(())
        };
        // SAFETY: the graph launches it on two arrays of one size.
        let copy = client.kernel(unsafe { Source::library_call("copy", &params, function) })?;
        let increase = client.kernel(Cuda.increase())?;
        let x = stream.put(ramp(0, 64), [64])?;
        let y = stream.empty::<u32>([64])?;
        let mut graph = Graph::new("around");
        let src = graph.hold_mut(&x);
        let dst = graph.hold_mut(&y);
        (0..8).for_each(|_| graph.launch(&increase, 64, (&src, 1u32)));
        graph.launch(&copy, 1, (&src, &dst));
        (0..8).for_each(|_| graph.launch(&increase, 64, (&dst, 1u32)));
        let loaded = client.compile_and_load(&graph, LoadOptions::new())?;

        set(c"graph_launches", 0);
        set(c"synchronizations", 0);
        (0..5).try_for_each(|_| stream.execute(&loaded, &[]).map(drop))?;
        assert_eq!(y.to_vec::<u32>()?, ramp(48, 64));
        drop((x, y, graph, loaded));
        client.collect_garbage()?;
        assert_eq!((set(c"graph_launches", 0), set(c"synchronizations", 0)), (10, 0));
        Ok(())
    })
}

#[test]
fn a_library_call_that_fails_ends_only_after_the_work_that_it_has_queued() -> Result<()> {
    on_cuda(|client, stream| {
        let gate = Gate::default();
        let pass = gate.pass();
        let function = move |call: &mut LibraryCall| {
            queue_host_function(call.stream as CUstream, pass.clone());
            Err("it gave up half way".into())
        };
        let params = [Param::array(None, Access::Overwrite)];
        // SAFETY: the work touches no memory, and is on the given stream.
        let kernel = client.kernel(unsafe { Source::library_call("half", &params, function) })?;
        let failed = stream.launch(&kernel, 1, &stream.empty::<u8>([256])?)?;
        assert_fails(failed.wait_timeout(Duration::from_millis(100)), Timeout, "");
        let stats = client.device(0)?.memory_stats()?;
        assert_eq!(stats.bytes_in_use + stats.bytes_pending, 256);
        drop(gate);
        assert_fails(failed.wait(), CallbackFailed, "half way");
        Ok(())
    })
}
