//! Memory that no array holds: constants, scratch memory, staging, and buffers behind exports.

use std::sync::Arc;

use ebbtide::{
    Client, ErrorKind, Frame, Graph, LoadOptions, LoadedExecutable, MemoryKind, Result, Stack,
    with_stack,
};
use ebbtide_runtime_core::{Promise, error};
use ebbtide_testkit::{Sim, SimOptions, assert_fails};

use crate::pprof::samples;
use crate::{KIB, cpu, script};

/// Loads an executable that has 64 KiB of constants, 128 KiB of scratch memory and an output of
/// `output` bytes.
fn load(client: &Client, output: usize) -> Result<LoadedExecutable> {
    let mut graph = Graph::new("model");
    let constant = graph.constant(&vec![1u8; 64 * KIB][..], [64 * KIB])?;
    let temporary = graph.temporary::<u8>([128 * KIB])?;
    let result = graph.temporary::<u8>([output])?;
    graph.fill(&result, 0u8);
    graph.copy(&constant, &temporary.slice(..64 * KIB)?);
    graph.copy(&temporary.slice(..64)?, &result.slice(..64)?);
    graph.result(&result);
    with_stack(script(&["load"]), || client.compile_and_load(&graph, LoadOptions::new()))
}

fn buffers(profile: &[u8]) -> Vec<String> {
    samples(profile).into_iter().filter(|it| !it.contains("kind=executable")).collect()
}

fn heap(client: &Client) -> Vec<String> {
    buffers(&client.heap_profile().unwrap())
}

#[test]
fn constants_and_scratch_memory_are_charged_to_the_load_and_the_execution() -> Result<()> {
    let client = cpu().build()?;
    let loaded = load(&client, KIB)?;
    let constants = "1 65536 kind=constants device=cpu:0 load.py:1";
    assert_eq!(heap(&client), [constants]);
    assert_eq!(client.device(0)?.memory_stats()?.bytes_in_use, 65536);

    let recording = client.record()?;
    with_stack(script(&["run"]), || loaded.execute(&[]))?;
    let report = recording.finish()?;
    let peak = [
        "1 1024 kind=buffer device=cpu:0 run.py:1",
        "1 131072 kind=scratch device=cpu:0 run.py:1",
        constants,
    ];
    assert_eq!(buffers(&report.peak_profile()), peak);
    assert_eq!(report.peak_bytes(), client.device(0)?.memory_stats()?.peak_bytes_in_use);
    assert!(report.html().contains("run (run.py:1) (arrays, scratch memory)"));
    drop(loaded);
    assert_eq!(heap(&client), [""; 0]);
    Ok(())
}

#[test]
fn the_rows_of_an_error_add_up_to_the_live_bytes() -> Result<()> {
    let client = cpu().memory_limit(1 << 20).build()?;
    let loaded = load(&client, 900 * KIB)?;
    let export = with_stack(script(&["shared"]), || client.zeros::<u8>([32 * KIB]))?.export()?;
    let _tiny = with_stack(script(&["tiny"]), || client.zeros::<u8>([4]))?;
    let text = with_stack(script(&["run"]), || loaded.execute(&[])).unwrap_err().to_string();
    let rows = "
  128.00 KiB of scratch memory at run (run.py:1)
  64.00 KiB of constants at load (load.py:1)
  32.00 KiB in 1 buffer at shared (shared.py:1)
  4 B in 1 buffer at tiny (tiny.py:1)
  60 B of padding, and of arrays that are being made";
    assert!(text.contains("224.06 KiB is live") && text.ends_with(rows), "{text}");
    drop(export);
    Ok(())
}

#[test]
fn an_exported_buffer_counts_once_until_its_last_export_is_released() -> Result<()> {
    let client = cpu().build()?;
    let counted = ["1 64 kind=buffer device=cpu:0 shared.py:1"];
    for delete in [false, true] {
        let x = with_stack(script(&["shared"]), || client.zeros::<u8>([64]))?;
        let first = x.export()?;
        let second = x.slice(1..)?.export()?;
        assert_eq!(heap(&client), counted);
        let recording = client.record()?;
        let _deleted = Some(x).filter(|_| delete).inspect(|x| x.delete());
        drop(first);
        assert_eq!(heap(&client), counted);
        let _later = with_stack(script(&["later"]), || client.zeros::<u8>([8]))?;
        drop(second);
        let report = recording.finish()?;
        assert_eq!(report.peak_bytes(), 72);
        assert_eq!(report.usage(_later.memory()).last().map(|it| it.arrays), Some(8));
    }
    assert_eq!(heap(&client), [""; 0]);
    Ok(())
}

#[test]
fn staging_is_charged_to_the_array_that_it_carries_on_any_thread() -> Result<()> {
    let client = Sim::new(SimOptions::new().discrete(true)).builder().build()?;
    let recording = client.record()?;
    let x = with_stack(script(&["upload"]), || client.put([1u8; KIB], [KIB]))?;
    let both = [
        "1 1024 kind=buffer device=sim:0 upload.py:1",
        "1 1024 kind=staging device=sim:0 upload.py:1",
    ];
    assert_eq!(samples(&recording.finish()?.peak_profile()), both);

    let recording = client.record()?;
    x.read::<u8>()?.wait()?;
    assert_eq!(samples(&recording.finish()?.peak_profile()), both);
    Ok(())
}

#[test]
fn an_error_that_arrives_through_a_future_names_who_held_the_memory_then() -> Result<()> {
    let client = Sim::new(SimOptions::new().discrete(true).capacity(1 << 20)).builder().build()?;
    let x = client.zeros::<u8>([KIB])?;
    let pinned = client.stream()?.with_memory(MemoryKind::PinnedHost)?;
    let hog = with_stack(script(&["hog"]), || pinned.empty::<u8>([1 << 20]))?;
    let read = x.read::<u8>()?;
    ebbtide_testkit::eventually("the read fails", || read.future().is_ready());
    drop(hog);
    let rows = "most of sim:0:pinned_host:\n  1.00 MiB in 1 buffer at hog (hog.py:1)";
    assert_fails(read.wait(), ErrorKind::OutOfMemory, rows);
    Ok(())
}

#[test]
fn a_backends_own_error_in_a_future_names_the_sites_of_the_fullest_space() -> Result<()> {
    let client = cpu().build()?;
    let hog = with_stack(script(&["hog"]), || client.zeros::<u8>([KIB]))?;
    // SAFETY: the point is used only to reach the client's workers, and its timeline is never
    // advanced.
    let point = unsafe { hog.ready()?.points().collect::<Vec<_>>() }.remove(0);
    let promise = Promise::new(point.timeline().workers(), &[]);
    let future = promise.future();
    promise.finish(Err(error!(OutOfMemory, "the plugin has run out")));
    let rows =
        "run out\nThe call sites that hold most of cpu:0:device:\n  1.00 KiB in 1 buffer at hog";
    assert_fails(future.wait(), ErrorKind::OutOfMemory, rows);
    Ok(())
}

#[test]
fn one_source_line_is_one_row_of_the_page() -> Result<()> {
    /// A stack whose key depends on something finer than its lines. Python's depend on the bytecode
    /// instruction.
    struct Instruction(u64);
    impl Stack for Instruction {
        fn key(&self) -> u64 {
            self.0
        }

        fn frames(&self) -> Vec<Frame> {
            let caller = Frame::new("main.py".to_owned(), "main".to_owned(), self.0 as u32 % 2);
            vec![Frame::new("loop.py".to_owned(), "step".to_owned(), 7), caller]
        }
    }
    let client = cpu().build()?;
    let recording = client.record()?;
    let make = |key| with_stack(Arc::new(Instruction(key)), || client.empty::<u8>([KIB]));
    let _arrays = [make(1)?, make(2)?, make(3)?];
    let page = recording.finish()?.html();
    // There is a table for the peak, and one for the end.
    assert_eq!(page.matches("step (loop.py:7)").count(), 2, "{page}");
    assert!(page.contains("<td>3.00 KiB</td>") && page.contains("2.00 KiB called from"), "{page}");
    Ok(())
}
