//! How executables and their outputs appear in tracebacks, profiles and out-of-memory errors.

use ebbtide::{ErrorKind, Executable, Graph, LoadOptions, Result, with_stack};
use ebbtide_testkit::assert_fails;

use crate::pprof::samples;
use crate::recording::events;
use crate::sites::{assert_here, assert_made_here};
use crate::{KIB, cpu, script};

/// A graph with one donated parameter of 8 bytes. It returns that parameter, and a new array of
/// `fresh` bytes.
pub(crate) fn graph(fresh: usize) -> Result<Graph> {
    let mut graph = Graph::new("step");
    let given = graph.parameter::<u8>([8])?;
    let made = graph.temporary::<u8>([fresh])?;
    graph.donate(&given)?;
    graph.fill(&made, 1u8);
    graph.result(&given);
    graph.result(&made);
    Ok(graph)
}

#[test]
fn executables_and_their_outputs_record_the_callers_line() -> Result<()> {
    let client = cpu().build()?;
    let graph = graph(1)?;
    let new = LoadOptions::new;
    let compiled = client.compile(&graph)?;
    let loaded = client.load(&compiled, new())?;
    let bytes = compiled.serialize()?;
    assert_here(client.compile(&graph)?.traceback());
    assert_here(client.load(&compiled, new())?.traceback());
    assert_here(client.compile_and_load(&graph, new())?.traceback());
    // SAFETY: the bytes are those that `serialize` has just returned, unchanged.
    unsafe {
        assert_here(Executable::deserialize(&bytes)?.traceback());
        assert_here(client.deserialize_executable(&bytes, new())?.traceback());
    }
    let stream = client.stream()?;
    let x = || client.empty::<u8>([8]);
    assert_made_here(loaded.execute(&[&x()?]).map(|mut it| it.outputs.remove(0)));
    assert_made_here(stream.execute(&loaded, &[&x()?]).map(|mut it| it.outputs.remove(1)));
    Ok(())
}

#[test]
fn profiles_have_executables_and_count_a_donated_buffer_once() -> Result<()> {
    let client = cpu().build()?;
    let graph = graph(100)?;
    let load = || client.compile_and_load(&graph, LoadOptions::new());
    let loaded = with_stack(script(&["load"]), || [load().unwrap(), load().unwrap()]);
    let x = client.zeros::<u8>([8])?;
    let recording = client.record()?;
    let _run = with_stack(script(&["run"]), || loaded[0].execute(&[&x]))?;
    let report = recording.finish()?;
    let expected = [
        "1 100 kind=buffer device=cpu:0 run.py:1",
        "1 8 kind=buffer device=cpu:0 run.py:1",
        &format!("2 {} kind=executable load.py:1", 2 * loaded[0].code_size()),
    ];
    assert_eq!(samples(&client.heap_profile()?), expected);
    assert_eq!(samples(&report.peak_profile()), expected[..2]);
    assert_eq!(events(&report, "X")[0]["name"], "step");
    Ok(())
}

#[test]
fn an_execution_that_runs_out_of_memory_names_the_sites_of_the_device_that_did() -> Result<()> {
    let client = cpu().device_count(2).memory_limit(1 << 20).build()?;
    let options = LoadOptions::new().devices(client.devices());
    let loaded = client.compile_and_load(&graph(600 * KIB)?, options)?;
    let stream = client.device(1)?.stream()?;
    let _held = with_stack(script(&["hog"]), || stream.empty::<u8>([600 * KIB]))?;
    let sites = "most of cpu:1:device:\n  600.00 KiB in 1 buffer at hog (hog.py:1)";
    let failed = stream.execute(&loaded, &[&stream.empty::<u8>([8])?]);
    assert_fails(failed, ErrorKind::OutOfMemory, sites);
    Ok(())
}
