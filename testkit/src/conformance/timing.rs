//! Scenarios about time on the device: timestamps, and the kernels in a recording. They are the
//! groups `clock` and `timed_library_calls`.

use std::thread;
use std::time::{Duration, Instant};

use ebbtide::ErrorKind::InvalidArgument;
use ebbtide::{Graph, LoadOptions, Report, Result, Scalar};

use super::library_calls::{CallsLibraries, copy_and};
use super::{Case, Rig, Stall, ramp, values};
use crate::assert_fails;

const LEN: usize = 256;
/// How long the scenarios keep work waiting. It is far longer than any of their kernels runs.
const DELAY: Duration = Duration::from_millis(300);

/// A slice of a recording's timeline, whose times are in microseconds.
#[derive(Debug)]
struct Slice {
    name: String,
    start: f64,
    length: f64,
}

/// The slices that have the device's times. The timeline has each event on a line of its own.
fn device_slices(report: &Report) -> Vec<Slice> {
    let parse = |line: &str| {
        let field = |key: &str| {
            let (_, rest) = line.split_once(&format!("\"{key}\":")).unwrap();
            rest.split(',').next().unwrap().trim_matches('"').to_owned()
        };
        let number = |key| field(key).parse().unwrap();
        Slice { name: field("name"), start: number("ts"), length: number("dur") }
    };
    report.timeline().lines().filter(|it| it.contains(r#""clock":"device""#)).map(parse).collect()
}

fn names(slices: &[Slice]) -> Vec<&str> {
    slices.iter().map(|it| &*it.name).collect()
}

pub fn timestamps_measure_the_device_and_not_the_host(case: &Case) -> Result<()> {
    for how in Stall::BOTH {
        let Rig { a, b, increase, .. } = &case.rig()?;
        let x = a.put(ramp(0, LEN), [LEN])?;
        a.launch(increase, LEN, (&x, 1u32))?.wait()?;
        let began = Instant::now();
        let first = a.timestamp()?;
        first.future().wait()?;
        let stall = case.stall(a, how)?;
        let second = a.timestamp()?;
        a.launch(increase, LEN, (&x, 1u32))?;
        let third = a.timestamp()?;
        thread::sleep(DELAY);
        assert!(!second.future().is_ready());
        drop(stall);

        let kernel = third.duration_since(&second)?;
        let stalled = second.duration_since(&first)?;
        assert!(kernel < DELAY, "the kernel took {kernel:?}");
        let plausible = DELAY.mul_f64(0.9)..began.elapsed().mul_f64(1.1);
        assert!(plausible.contains(&stalled), "the stall took {stalled:?}, not {plausible:?}");
        assert_eq!(third.duration_since(&first)?, stalled + kernel);
        assert_eq!(third.duration_since(&third)?, Duration::ZERO);
        assert_fails(first.duration_since(&third), InvalidArgument, "swap the two");
        assert_fails(b.timestamp()?.duration_since(&first), InvalidArgument, "different streams");
        // A timestamp may be dropped before the device has reached it.
        a.timestamp()?;
        assert_eq!(values(&x)?, ramp(2, LEN));
    }
    Ok(())
}

pub fn a_recording_has_each_kernel_without_its_wait(case: &Case) -> Result<()> {
    let Rig { client, a, b, add, increase } = &case.rig()?;
    let mut graph = Graph::new("model");
    let input = graph.parameter::<u32>([LEN])?;
    let ones = graph.temporary::<u32>([LEN])?;
    let sum = graph.temporary::<u32>([LEN])?;
    graph.fill(&ones, 1u32);
    graph.launch(add, LEN, (&input, &ones, &sum));
    graph.launch(increase, LEN, (&sum, 1u32));
    graph.result(&sum);
    let model = client.compile_and_load(&graph, LoadOptions::new())?;
    let x = a.put(ramp(0, LEN), [LEN])?;
    b.execute(&model, &[&x])?.future.wait()?;

    // The fill was issued before the recording, and so is no part of it.
    let stall = case.stall(a, Stall::Device)?;
    a.fill(&x, 5u32)?;
    let recording = client.record()?;
    b.launch(increase, LEN, (&x, 1u32))?;
    let result = b.execute(&model, &[&x])?.outputs.remove(0);
    thread::sleep(DELAY);
    drop(stall);
    assert_eq!(values(&result)?, [8; LEN]);
    let report = recording.finish()?;

    let slices = device_slices(&report);
    assert_eq!(names(&slices), [increase.name(), "model", "fill", add.name(), increase.name()]);
    let delay = DELAY.as_secs_f64() * 1e6;
    assert!(slices[0].start > 0.9 * delay && slices[0].length < delay, "{slices:?}");
    let end = |index: usize| slices[index].start + slices[index].length;
    let in_order = [(0, 1), (2, 3), (3, 4)].map(|(first, next)| end(first) <= slices[next].start);
    assert_eq!((in_order, slices[1].start, end(1)), ([true; 3], slices[2].start, end(4)));
    assert!(report.html().contains(&format!("<td>{}</td></tr>", add.name())));

    // The next recording starts afresh, and the graph replays as it did before.
    assert_eq!(values(&b.execute(&model, &[&x])?.outputs[0])?, [8; LEN]);
    assert!(device_slices(&client.record()?.finish()?).is_empty());
    Ok(())
}

pub fn a_recording_times_library_calls<T: CallsLibraries>(case: &Case<T>) -> Result<()> {
    let Rig { client, a, .. } = &case.rig()?;
    let copy = copy_and::<T>(client, |_| Ok(()))?;
    let x = a.put(ramp(0, LEN), [LEN])?;
    let y = a.empty::<u32>([LEN])?;
    let stall = case.stall(a, Stall::Device)?;
    let recording = client.record()?;
    a.launch(&copy, 1, (&x, &y, 0u32))?;
    thread::sleep(DELAY);
    drop(stall);
    assert_eq!(values(&y)?, ramp(0, LEN));
    let slices = device_slices(&recording.finish()?);
    assert_eq!(names(&slices), ["native_copy"]);
    assert!(slices[0].length < DELAY.as_secs_f64() * 1e6, "{slices:?}");
    Ok(())
}

pub fn a_recording_has_the_kernels_of_a_loop(case: &Case) -> Result<()> {
    let Rig { client, a, increase, .. } = &case.rig()?;
    let mut graph = Graph::new("loop");
    let count = graph.integer(0..=1000)?;
    let sum = graph.temporary::<u32>([LEN])?;
    graph.fill(&sum, 0u32);
    // The first iteration has nothing to do.
    graph.repeat(&count, |graph, index| {
        let size = index.min(1);
        graph.launch_sized(increase, &size, (&sum.slice_at(0, &size)?, 1u32));
        Ok(())
    })?;
    graph.result(&sum);
    let loaded = client.compile_and_load(&graph, LoadOptions::new())?;
    let recording = client.record()?;
    assert_eq!(values(&a.execute_with(&loaded, &[], &[Scalar::new(4u32)])?.outputs[0])?[0], 3);
    let slices = device_slices(&recording.finish()?);
    assert_eq!(names(&slices), [&["loop", "fill"][..], &[increase.name(); 3]].concat());
    Ok(())
}
