//! The writers, on recordings that are built by hand, so that every time and size is known.

use std::sync::Arc;
use std::time::Duration;

use ebbtide_profile::{
    BlockUse, Command, Frame, HeapSnapshot, MemoryId, MemoryKind, Purpose, Report, Site, Slab,
    SpaceReport, Stack, Track, Usage,
};
use prost::Message;
use serde_json::{Value, json};

const MEMORY: MemoryId = MemoryId { device: 0, kind: MemoryKind::Device };

/// A stack of one frame, whose line is also its key.
struct OneFrame(Frame);

impl Stack for OneFrame {
    fn key(&self) -> u64 {
        self.0.line_num.into()
    }

    fn frames(&self) -> Vec<Frame> {
        vec![self.0.clone()]
    }
}

fn site(function: &str, line: u32) -> Site {
    let frame = Frame::new("a.py".to_owned(), function.to_owned(), line);
    Site::from(Arc::new(OneFrame(frame)) as Arc<dyn Stack>)
}

fn command(track: Track, name: &str, issued_us: u64, ended_us: Option<u64>) -> Command {
    let mut command = Command::new(0, track, name, Duration::from_micros(issued_us));
    command.ended = ended_us.map(Duration::from_micros);
    command
}

/// A report of 100 µs with one space, which has one sample.
fn report_with_limit(limit: Option<u64>) -> Report {
    let mut usage = Usage::default();
    usage.arrays = 1000;
    usage.live = 1024;
    usage.pending = 2048;
    usage.cached = 4096;
    let mut space = SpaceReport::new(MEMORY, "demo:0:device");
    space.limit = limit;
    space.usage.push(usage);
    let mut report = Report::new("demo", Duration::from_micros(100));
    report.spaces.push(space);
    report
}

/// The trace's events of one phase, such as `X` for slices or `C` for counters.
fn events(report: &Report, phase: &str) -> Vec<Value> {
    let trace: Value = serde_json::from_str(&report.timeline()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter();
    events.filter(|it| it["ph"] == phase).cloned().collect()
}

#[test]
fn a_slice_starts_when_its_command_is_issued_and_the_previous_one_of_its_stream_has_ended() {
    let mut report = Report::new("demo", Duration::from_micros(100));
    report.commands = vec![
        command(Track::DefaultStream, "first", 10, Some(40)),
        command(Track::DefaultStream, "queued", 20, Some(50)),
        command(Track::Stream(77), "unfinished", 30, None),
    ];
    let slices = events(&report, "X");
    let times: Vec<_> = slices.iter().map(|it| json!([it["ts"], it["dur"]])).collect();
    assert_eq!(times, [json!([10, 30]), json!([40, 10]), json!([30, 70])]);
    assert_eq!(slices[1]["args"], json!({"issued_us": 20}));
    assert_eq!(slices[2]["args"], json!({"issued_us": 30, "cut_off": true}));
    let names: Vec<_> = events(&report, "M").iter().map(|it| it["args"]["name"].clone()).collect();
    assert_eq!(names, ["demo:0", "default stream", "stream 1"]);
}

#[test]
fn reads_may_overlap() {
    let mut report = Report::new("demo", Duration::from_micros(100));
    report.commands = vec![
        command(Track::Reads, "read", 10, Some(40)),
        command(Track::Reads, "read", 20, Some(30)),
    ];
    let times = |phase| Vec::from_iter(events(&report, phase).iter().map(|it| it["ts"].clone()));
    assert_eq!(times("b"), [10, 20]);
    assert_eq!(times("e"), [40, 30]);
}

#[test]
fn a_space_without_statistics_shows_only_its_arrays() {
    let with = report_with_limit(Some(8192));
    assert_eq!(
        events(&with, "C")[0]["args"],
        json!({"live": 1024, "pending": 2048, "cached": 4096})
    );
    assert!(with.html().contains("Pending <small>up to 2.00 KiB"));

    let without = report_with_limit(None);
    assert_eq!(events(&without, "C")[0]["args"], json!({"arrays": 1000}));
    assert!(without.html().contains("no statistics") && !without.html().contains("Pending"));
}

#[test]
fn the_page_draws_each_block_of_a_slab() {
    let mut slab = Slab::default();
    slab.push(BlockUse::Live, 1024);
    slab.push(BlockUse::Pending, 2048);
    slab.push(BlockUse::Cached, 4096);
    let mut report = report_with_limit(Some(8192));
    report.spaces[0].final_slabs.slabs.push(slab);
    let page = report.html();
    assert!(page.contains("Slabs at the end <small>7.00 KiB in 1 slab"));
    assert!(!page.contains("near their fullest"));
    for block in ["1.00 KiB live", "2.00 KiB pending", "4.00 KiB cached"] {
        assert!(page.contains(&format!("<title>{block}</title>")), "{block}");
    }
}

#[test]
fn names_stay_text_on_the_page_and_in_the_trace() {
    let name = "<b>\"\\\n";
    let mut report = Report::new(name, Duration::ZERO);
    report.spaces.push(SpaceReport::new(MEMORY, name));
    report.at_end.add_buffer(&site(name, 1), Purpose::Array, MEMORY, 8);
    report.commands.push(command(Track::DefaultStream, name, 0, None));
    assert_eq!(events(&report, "X")[0]["name"], name);
    assert!(!report.html().contains("<b>") && report.html().contains("&#60;b&#62;&#34;"));
}

#[test]
fn a_profile_has_one_sample_for_objects_that_are_alike() {
    /// The fields of pprof's `Profile` message that this test reads.
    #[derive(Message)]
    struct Profile {
        #[prost(message, repeated, tag = "2")]
        samples: Vec<Sample>,
        #[prost(string, repeated, tag = "6")]
        strings: Vec<String>,
    }
    #[derive(Message)]
    struct Sample {
        #[prost(uint64, repeated, tag = "2")]
        values: Vec<u64>,
    }
    let mut heap = HeapSnapshot::default();
    for bytes in [8, 8, 100] {
        heap.add_buffer(&site("f", 1), Purpose::Array, MEMORY, bytes);
    }
    heap.add_executable(&site("g", 2), 500);
    assert_eq!(heap.bytes(), 116);
    let profile = Profile::decode(&*heap.pprof("demo")).unwrap();
    let values: Vec<_> = profile.samples.into_iter().map(|it| it.values).collect();
    assert_eq!(values, [[1, 100], [2, 16], [1, 500]]);
    for text in ["buffer", "executable", "demo:0", "a.py", "f", "g"] {
        assert!(profile.strings.iter().any(|it| it == text), "{text}");
    }
}

#[test]
fn the_listed_sites_add_up_to_the_live_bytes() {
    let mut heap = HeapSnapshot::default();
    assert_eq!((heap.list_sites(0).as_str(), heap.fullest_space()), ("", None));
    for line in 1..=6 {
        heap.add_buffer(&site("f", line), Purpose::Array, MEMORY, line.into());
    }
    let pinned = MemoryId { kind: MemoryKind::PinnedHost, ..MEMORY };
    heap.add_buffer(&site("g", 7), Purpose::Staging, pinned, 30);
    let expected = "
  30 B of staging at g (a.py:7)
  6 B in 1 buffer at f (a.py:6)
  5 B in 1 buffer at f (a.py:5)
  4 B in 1 buffer at f (a.py:4)
  3 B in 1 buffer at f (a.py:3)
  3 B at 2 other sites
  9 B of padding, and of arrays that are being made";
    assert_eq!(heap.list_sites(60), expected);
    assert_eq!(heap.fullest_space(), Some(pinned));
}
