//! Tests of calls that the driver refuses in the middle of a command, with an error that is not
//! sticky.

use std::time::Duration;

use ebbtide::ErrorKind::{Driver, Timeout};
use ebbtide::{Array, Client, Graph, GraphKernel, LoadOptions, LoadedExecutable, Result, Stream};
use ebbtide_testkit::assert_fails;
use ebbtide_testkit::conformance::Target;

use crate::sharing::exercise;
use crate::target::{Cuda, on_cuda, set, setting};

/// An executable that adds one to `x` three times.
fn three_launches(client: &Client, x: &Array) -> Result<LoadedExecutable> {
    let mut graph = Graph::new("three launches");
    let increase = GraphKernel::from(Cuda.increase());
    let held = graph.hold_mut(x);
    (0..3).for_each(|_| graph.launch(&increase, 1, (&held, 1u32)));
    client.compile_and_load(&graph, LoadOptions::new())
}

/// Executes three launches step by step, which `prevent_graph` arranges until its result is
/// dropped, and has the driver refuse the second.
fn check_refused_step<R>(
    client: &Client,
    stream: &Stream,
    prevent_graph: impl FnOnce() -> Result<R>,
) -> Result<()> {
    let x = stream.zeros::<u32>([1])?;
    let loaded = three_launches(client, &x)?;
    let stall = Cuda.occupy(stream)?;
    let prevented = prevent_graph()?;
    set(c"launches", 0);
    set(c"failing_launch", 2);
    let future = stream.execute(&loaded, &[])?.future;
    assert_eq!(set(c"launches", 0), 1);
    drop(prevented);
    let reader = client.stream()?.copy_of(&x)?;
    // The first step is still queued, so the stand-in would abort if its kernel were unloaded.
    drop(loaded);
    assert_fails(future.wait_timeout(Duration::from_millis(50)), Timeout, "");
    drop(stall);
    assert_fails(future.wait(), Driver, "OUT_OF_RESOURCES");
    assert_fails(reader.to_vec::<u32>(), Driver, "OUT_OF_RESOURCES");
    stream.fill(&x, 7u32)?;
    assert_eq!(x.to_vec::<u32>()?, [7]);
    exercise(client, 0)
}

#[test]
fn a_refused_step_of_a_timed_execution_fails_only_what_depends_on_it() -> Result<()> {
    on_cuda(|client, stream| check_refused_step(client, stream, || client.record()))
}

#[test]
fn a_refused_step_of_an_execution_with_no_graph_fails_only_what_depends_on_it() -> Result<()> {
    on_cuda(|client, stream| check_refused_step(client, stream, || Ok(setting(c"memory", 0))))
}

#[test]
fn an_execution_whose_clock_cannot_be_read_runs_each_step_once() -> Result<()> {
    on_cuda(|client, stream| {
        let x = stream.zeros::<u32>([1])?;
        let loaded = three_launches(client, &x)?;
        let _recording = client.record()?;
        for reading in 1..=4 {
            set(c"failing_reading", reading);
            stream.execute(&loaded, &[])?.future.wait()?;
            assert_eq!(set(c"failing_reading", 0), 0);
            assert_eq!(x.to_vec::<u32>()?, [3 * reading as u32]);
        }
        Ok(())
    })
}
