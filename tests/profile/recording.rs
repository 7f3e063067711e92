//! Recordings of a live client: the peak, the samples, the timeline and the page.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ebbtide::{Array, Client, ErrorKind, Report, Result, Source, Threshold, with_stack};
use ebbtide_testkit::{Gate, assert_fails, eventually};
use serde_json::Value;

use crate::pprof::samples;
use crate::{KIB, cpu, script};

fn make(client: &Client, name: &str, bytes: usize) -> Result<Array> {
    with_stack(script(&[name]), || client.empty::<u8>([bytes]))
}

/// The timeline's events of one phase: `X` for slices, `M` for names, and `b` and `e` for the ends
/// of reads.
pub(crate) fn events(report: &Report, phase: &str) -> Vec<Value> {
    let trace: Value = serde_json::from_str(&report.timeline()).unwrap();
    trace["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["ph"] == phase)
        .cloned()
        .collect()
}

#[test]
fn the_peak_profile_has_exactly_what_was_alive_at_the_peak() -> Result<()> {
    let client = cpu().build()?;
    let _before = make(&client, "before", 1)?.slice(..0)?;
    let early = make(&client, "early", 20)?;
    let recording = client.record()?;
    drop((make(&client, "lower", 300)?, early));
    let deleted = make(&client, "deleted", 4000)?;
    deleted.delete();
    let big = make(&client, "big", 50_000)?;
    let views = [big.slice(..5)?, big.reshape([2, 25_000])?];
    drop(big);
    drop((make(&client, "brief", 600)?, views));
    let _after = make(&client, "after", 50_000)?;
    let report = recording.finish()?;
    assert_eq!(report.peak_bytes(), 50_601);
    let expected = [(1, "before"), (50_000, "big"), (600, "brief")];
    let expected = expected.map(|(n, name)| format!("1 {n} kind=buffer device=cpu:0 {name}.py:1"));
    assert_eq!(samples(&report.peak_profile()), expected);
    let usage = report.usage(&client.device(0)?.default_memory());
    assert_eq!(usage.iter().map(|it| it.arrays).max(), Some(50_601));
    assert_eq!(usage.last().unwrap().arrays, 50_001);
    Ok(())
}

#[test]
fn usage_tells_live_from_pending_and_cached() -> Result<()> {
    let client = cpu().gc_threshold(Threshold::Bytes(0)).build()?;
    let stream = client.stream()?;
    let gate = Gate::default();
    let recording = client.record()?;
    let _live = stream.empty::<u8>([64 * KIB])?;
    stream.call(gate.pass())?;
    drop(stream.zeros::<u8>([16 * KIB])?);
    let last = *recording.finish()?.usage(stream.memory()).last().unwrap();
    let cached = stream.memory().stats()?.bytes_reserved - (80 << 10);
    assert_eq!((last.live, last.pending, last.cached), (64 << 10, 16 << 10, cached));
    Ok(())
}

#[test]
fn a_client_has_one_recording_at_a_time_and_a_dropped_one_keeps_nothing() -> Result<()> {
    let client = cpu().build()?;
    let stack = script(&["f"]);
    let recording = client.record()?;
    assert_fails(client.record(), ErrorKind::InvalidArgument, "being recorded already");
    with_stack(stack.clone(), || client.empty::<u8>([8]))?;
    assert_eq!(Arc::strong_count(&stack), 2, "the peak has it");
    drop(recording);
    assert_eq!(Arc::strong_count(&stack), 1);
    let empty = client.record()?.finish()?;
    assert_eq!((empty.peak_bytes(), events(&empty, "X").len()), (0, 0));
    assert!(empty.html().contains("No array was alive"));
    Ok(())
}

#[test]
fn the_timeline_has_each_streams_commands_in_turn_until_they_end() -> Result<()> {
    let client = cpu().build()?;
    let a = client.current_stream()?;
    let b = client.stream()?;
    let gate = Gate::default();
    let recording = client.record()?;
    let x = a.empty::<u8>([KIB])?;
    a.call(|| thread::sleep(Duration::from_millis(20)))?;
    a.fill(&x, 1u8)?;
    b.copy_of(&x)?.to_vec::<u8>()?;
    b.call(gate.pass())?;
    let report = recording.finish()?;

    let slices = events(&report, "X");
    let names = events(&report, "M");
    let describe = |slice: &Value| {
        let thread = names.iter().find(|it| it["tid"] == slice["tid"]).unwrap();
        format!("{} {} {}", thread["args"]["name"], slice["name"], slice["args"]["bytes"])
    };
    let expected = [
        r#""default stream" "callback" null"#,
        r#""default stream" "fill" 1024"#,
        r#""stream 1" "copy" 1024"#,
        r#""stream 1" "callback" null"#,
    ];
    assert_eq!(slices.iter().map(describe).collect::<Vec<_>>(), expected);
    let time = |index: usize, key: &str| slices[index][key].as_f64().unwrap();
    assert!(time(0, "dur") >= 20_000.0 && time(1, "ts") >= time(0, "ts") + time(0, "dur"));
    assert!(slices[0]["args"]["cut_off"].is_null() && slices[3]["args"]["cut_off"] == true);
    assert_eq!((events(&report, "b").len(), events(&report, "e").len()), (1, 1));
    Ok(())
}

#[test]
fn a_long_recording_keeps_only_the_latest_commands() -> Result<()> {
    let client = cpu().build()?;
    let recording = client.record()?;
    let x = client.empty::<u8>([1])?;
    (0..100_007).try_for_each(|_| x.read_into(&mut [0u8]))?;
    let timeline = recording.finish()?.timeline();
    assert!(timeline.starts_with(r#"{"otherData":{"forgotten_commands":7}"#));
    assert_eq!(timeline.matches(r#""ph":"b""#).count(), 100_000);
    Ok(())
}

#[test]
fn the_slab_map_shows_wide_blocks_singly_and_stays_small_with_many() -> Result<()> {
    let client = cpu().build()?;
    let recording = client.record()?;
    let _wide = client.empty::<u8>([300 * KIB])?;
    let mut many = (0..20_000).map(|_| client.empty::<u8>([1])).collect::<Result<Vec<_>>>()?;
    many = many.into_iter().step_by(2).collect();
    let page = recording.finish()?.html();
    let (_, map) = page.split_once("Slabs at the end").unwrap();
    assert!(map.contains("<title>300.00 KiB live</title>") && map.contains(" cached</title>"));
    assert!(
        page.contains("Slabs near their fullest") && map.matches("<path").count() < many.len() / 4
    );
    Ok(())
}

#[test]
fn hostile_names_stay_text_on_the_page_and_the_timeline() -> Result<()> {
    let client = cpu().build()?;
    let recording = client.record()?;
    let long = "é".repeat(1 << 20);
    let names = ["</td><script>alert(1)</script>", "'\"&lt;<!--", "a\0\n\u{202e}b", &long];
    let _arrays = [
        with_stack(script(&names), || client.empty::<u8>([2]))?,
        with_stack(script(&names[..1]), || client.empty::<u8>([1]))?,
        with_stack(script(&[]), || client.empty::<u8>([1]))?,
    ];
    let odd = "\"}],\\\n\0";
    let stream = client.stream()?;
    for name in [odd, &format!("x{long}")] {
        let kernel = client.kernel(Source::closure(name, |_: std::ops::Range<usize>| ()))?;
        stream.launch(&kernel, 1, ())?;
    }
    let report = recording.finish()?;
    let page = report.html();
    let slices = events(&report, "X");
    assert!(slices[0]["name"] == odd && slices[1]["name"] == format!("x{}", &long[..198]));
    for raw in ["<script", "<!--", "&lt;", "\0", "\u{202e}"] {
        assert!(!page.contains(raw), "{raw:?}");
    }
    for shown in ["&#60;script&#62;alert(1)", r"a\u{0}\n\u{202e}b", "é…", "(unknown)"] {
        assert!(page.contains(shown), "{shown:?}");
    }
    assert!(page.len() < 100 * KIB);
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn an_idle_recording_never_wakes_and_an_ended_one_leaves_no_thread() {
    // How often the sampler's thread has been scheduled, or `None` if there is no such thread.
    let switches = || {
        let status = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("status"));
        let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let ours = tasks.flat_map(status).find(|it| it.contains("ebbtide-record"))?;
        ours.split_once("voluntary_ctxt_switches").map(|(_, counts)| counts.to_owned())
    };
    let await_sleep = || {
        eventually("the sampler sleeps for 200 ms", || {
            let before = switches();
            thread::sleep(Duration::from_millis(200));
            before.is_some() && before == switches()
        });
    };
    ebbtide_testkit::alone(&[], || {
        let client = cpu().build()?;
        let recording = client.record()?;
        await_sleep();
        let x = client.zeros::<u8>([KIB])?;
        await_sleep();
        drop(x);
        let usage = recording.finish()?.usage(&client.device(0)?.default_memory()).to_vec();
        assert!(usage.iter().any(|it| it.live == 1024), "the sampler did not wake: {usage:?}");
        eventually("the sampler has gone", || switches().is_none());
        Ok(())
    });
}
