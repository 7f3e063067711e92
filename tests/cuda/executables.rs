//! Tests of CUDA graphs, stored binaries and users' cubins that need none of the stand-in's counts,
//! and so hold on a real GPU too.

use ebbtide::ErrorKind::InvalidArgument;
use ebbtide::{
    Client, Graph, GraphKernel, LoadOptions, LoadedExecutable, Result, Source, Stream, Topology,
};
use ebbtide_testkit::assert_fails;
use ebbtide_testkit::conformance::Target;

use crate::kernels::{SAXPY, check_saxpy, compiled};
use crate::target::{Cuda, on_cuda, with_cubins};

/// A graph whose result is its input times `launches + 1`. It has copies, fills and launches.
pub(crate) fn chain(add: Source, launches: usize, len: usize) -> Result<Graph> {
    let mut graph = Graph::new("chain");
    let add = GraphKernel::from(add);
    let input = graph.parameter::<u32>([len])?;
    let step = graph.temporary::<u32>([len])?;
    graph.copy(&input, &step);
    let mut sum = step.clone();
    for _ in 0..launches {
        let next = graph.temporary::<u32>([len])?;
        graph.fill(&next, 0u32);
        graph.launch(&add, len, (&sum, &step, &next));
        sum = next;
    }
    graph.result(&sum);
    Ok(graph)
}

/// Requires that `loaded` has launched CUDA graphs `launches` times, and has never done without.
#[track_caller]
fn assert_ran_as_graphs(loaded: &LoadedExecutable, launches: u64) {
    let stats = loaded.replay_stats().unwrap();
    assert_eq!((stats.graph_launches, stats.fallbacks), (launches, 0), "{stats:?}");
}

/// Executes a [`chain`] of 3 launches on 10 inputs at once, and checks the results.
fn check_chain(stream: &Stream, loaded: &LoadedExecutable, len: usize) -> Result<()> {
    let put = |value: u32| stream.put(vec![value; len], [len]);
    let inputs = (0..10).map(put).collect::<Result<Vec<_>>>()?;
    let execute = |input| stream.execute(loaded, &[input]);
    let executions = inputs.iter().map(execute).collect::<Result<Vec<_>>>()?;
    for (value, execution) in (0u32..).zip(executions) {
        assert!(execution.outputs[0].to_vec::<u32>()? == vec![4 * value; len], "{value}");
    }
    Ok(())
}

/// The architecture of the client's first GPU, such as `sm_90`.
fn architecture(client: &Client) -> Result<String> {
    use cudarc::driver::sys::CUdevice_attribute::*;
    let device = client.device(0)?.native_handle("CUdevice")? as i32;
    let [major, minor] = [
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    ]
    .map(|attribute| {
        let mut value = 0;
        crate::target::cu!(cuDeviceGetAttribute(&raw mut value, attribute, device));
        value
    });
    Ok(format!("sm_{major}{minor}"))
}

#[test]
fn executions_on_new_arrays_update_and_launch_one_cuda_graph() -> Result<()> {
    // Small arrays lie in plain slabs, and large ones across the pages of a growable slab.
    for len in [4, 600_000] {
        on_cuda(|client, stream| {
            let loaded =
                client.compile_and_load(&chain(Cuda.add(), 3, len)?, LoadOptions::new())?;
            assert_ran_as_graphs(&loaded, 0);
            check_chain(stream, &loaded, len)?;
            assert_ran_as_graphs(&loaded, 10);
            let stats = loaded.replay_stats()?;
            assert_eq!(stats.graph_builds, 1, "{len} elements: {stats:?}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn an_execution_is_still_a_cuda_graph_after_its_memory_was_released_and_on_another_stream()
-> Result<()> {
    const LEN: usize = 100_000;
    on_cuda(|client, stream| {
        let loaded = client.compile_and_load(&chain(Cuda.add(), 3, LEN)?, LoadOptions::new())?;
        check_chain(stream, &loaded, LEN)?;
        client.collect_garbage()?;
        assert!(client.trim()? > 0);
        check_chain(stream, &loaded, LEN)?;
        check_chain(&client.stream()?, &loaded, LEN)?;
        assert_ran_as_graphs(&loaded, 30);
        Ok(())
    })
}

#[test]
fn what_is_compiled_ahead_of_time_and_stored_runs_as_a_cuda_graph() -> Result<()> {
    let _cubins = with_cubins();
    on_cuda(|client, stream| {
        // SAFETY: the flag only adds line information to the cubin.
        let graph = chain(unsafe { Cuda.add().flag("-lineinfo") }, 3, 4)?;
        let bytes = Topology::new("cuda", &architecture(client)?)?.compile(&graph)?.serialize()?;
        // SAFETY: the bytes come from this test's own compilation.
        let loaded = unsafe { client.deserialize_executable(&bytes, LoadOptions::new()) }?;
        check_chain(stream, &loaded, 4)?;
        assert_ran_as_graphs(&loaded, 10);
        Ok(())
    })
}

#[test]
fn the_file_of_version_1_runs_on_its_own_architecture_and_is_refused_on_others() -> Result<()> {
    let _cubins = with_cubins();
    let file = include_bytes!("../fixtures/v1-cuda-sm_90.ebbtide");
    on_cuda(|client, _| {
        if architecture(client)? == "sm_90" {
            return crate::fixtures::run_version_1(client, file);
        }
        assert_fails(crate::fixtures::run_version_1(client, file), InvalidArgument, "sm_90");
        Ok(())
    })
}

#[test]
fn a_users_cubin_runs_alone_and_in_a_stored_graph() -> Result<()> {
    let _cubins = with_cubins();
    on_cuda(|client, stream| {
        let cubin = compiled(&["-lineinfo", &format!("-arch={}", architecture(client)?)])?;
        assert!(cubin.starts_with(b"\x7fELF"));
        // SAFETY: `SAXPY` has the kernel's parameters, and each launch has arrays of its size.
        let described = || unsafe { Source::cubin(&cubin).entry("saxpy").params(&SAXPY) };
        check_saxpy(client, described())?;
        // SAFETY: each launch has arrays of its size. Here the driver tells the parameters.
        check_saxpy(client, unsafe { Source::cubin(&cubin) })?;

        let mut graph = Graph::new("saxpy");
        let x = graph.temporary::<f32>([100])?;
        let y = graph.temporary::<f32>([100])?;
        graph.fill(&x, 2f32);
        graph.fill(&y, 1f32);
        graph.launch(GraphKernel::from(described()), 100, (&x, &y, 3f32, 100));
        graph.result(&y);
        let bytes = client.compile(&graph)?.serialize()?;
        // SAFETY: the bytes come from this test's own compilation.
        let loaded = unsafe { client.deserialize_executable(&bytes, LoadOptions::new()) }?;
        assert_eq!(stream.execute(&loaded, &[])?.outputs[0].to_vec::<f32>()?, [7.0; 100]);
        assert_ran_as_graphs(&loaded, 1);
        Ok(())
    })
}
