//! Writes a report as a trace in Chrome's JSON format, which Perfetto opens.
//!
//! The format describes processes and their threads. Here each device is a process, and each of its
//! streams is a thread.
//!
//! The JSON is written by hand. `serde_json` implements `PartialEq<Value>` for numbers, and those
//! impls would reach every program that links this crate, where they break type inference in code
//! such as `assert_eq!(values, [])`.

use std::collections::{BTreeSet, HashMap};
use std::fmt::{self, Display, Formatter, Write};
use std::ops::Range;
use std::time::Duration;

use crate::{Command, DeviceWork, Report, Track, Usage};

/// The argument that marks a slice whose times come from the device.
const DEVICE_CLOCK: &str = r#","clock":"device""#;

/// Displays as a JSON string.
struct Quoted<'a>(&'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.chars().try_for_each(|character| match character {
            '\0'..' ' | '"' | '\\' => write!(f, "\\u{:04x}", u32::from(character)),
            _ => f.write_char(character),
        })?;
        f.write_char('"')
    }
}

/// Converts a time to microseconds, rounded down to an eighth of one. Eighths are exact as floats
/// and are whole numbers of nanoseconds, so no rounding in a viewer can make a slice's start plus
/// its length exceed the next slice's start.
fn micros(time: Duration) -> f64 {
    (time.as_nanos() / 125) as f64 / 8.0
}

/// The process id of a device. It is never 0, which viewers treat as the operating system's kernel.
fn process(device: usize) -> usize {
    device + 1
}

/// The microseconds that each piece of `work` covers. A device's times are placed on the host's
/// clock only roughly, so work that would begin before `earliest`, or before the previous piece has
/// ended, is moved later. It keeps its length.
fn place(work: &[DeviceWork], mut earliest: f64) -> Vec<Range<f64>> {
    let place = |work: &DeviceWork| {
        let start = micros(work.start).max(earliest);
        earliest = start + micros(work.duration);
        start..earliest
    };
    work.iter().map(place).collect()
}

/// Writes the elements of the trace's array of events.
struct Events<'a, 'b> {
    out: &'a mut Formatter<'b>,
    /// What to write before the next event. It has no comma before the first.
    separator: &'static str,
}

impl Events<'_, '_> {
    /// Writes one event, with `rest` as its remaining fields. The `phase` is the kind of event: `X`
    /// is a slice of a thread, `b` and `e` are the ends of a slice that may overlap others, `C` is
    /// a sample of counters, and `M` is metadata.
    fn add(&mut self, phase: char, name: &str, device: usize, rest: impl Display) -> fmt::Result {
        let separator = std::mem::replace(&mut self.separator, ",\n");
        let name = Quoted(name);
        let pid = process(device);
        write!(self.out, r#"{separator}{{"ph":"{phase}","name":{name},"pid":{pid},{rest}}}"#)
    }

    /// Gives a process or a thread its `name`. `what` is `process_name` or `thread_name`.
    fn name(&mut self, what: &str, device: usize, tid: usize, name: &str) -> fmt::Result {
        self.add(
            'M',
            what,
            device,
            format_args!(r#""tid":{tid},"args":{{"name":{}}}"#, Quoted(name)),
        )
    }

    /// Writes a slice for each command. The streams get thread ids from `first_thread` upwards.
    fn commands(&mut self, report: &Report, first_thread: usize) -> fmt::Result {
        // For each stream so far: its thread id, and the time at which its last slice ends.
        let mut threads = HashMap::new();
        let mut streams = 0;
        for (number, command) in report.commands.iter().enumerate() {
            let Command { device, track, ref name, bytes, issued, ended, ref device_work } =
                *command;
            let issued = micros(issued);
            let end = micros(ended.unwrap_or(report.duration));
            let bytes = bytes.map(|bytes| format!(r#","bytes":{bytes}"#)).unwrap_or_default();
            let cut_off = if ended.is_none() { r#","cut_off":true"# } else { "" };
            let clock = if device_work.is_empty() { "" } else { DEVICE_CLOCK };
            let args = format_args!(r#""args":{{"issued_us":{issued}{bytes}{cut_off}{clock}}}"#);
            if track == Track::Reads {
                let id = format_args!(r#""cat":"read","id2":{{"local":"{number}"}}"#);
                self.add('b', name, device, format_args!(r#""ts":{issued},{id},{args}"#))?;
                self.add('e', name, device, format_args!(r#""ts":{end},{id}"#))?;
                continue;
            }
            let next_tid = first_thread + threads.len();
            let (tid, free_from) = threads.entry((device, track)).or_insert((next_tid, 0.0));
            if *tid == next_tid && track == Track::DefaultStream {
                self.name("thread_name", device, next_tid, "default stream")?;
            } else if *tid == next_tid {
                streams += 1;
                self.name("thread_name", device, next_tid, &format!("stream {streams}"))?;
            }
            // A command starts once it has been issued and the one before it has ended.
            let earliest = issued.max(*free_from);
            let parts = place(device_work, earliest);
            let ts = parts.first().map_or(earliest, |first| first.start);
            *free_from = parts.last().map_or(end.max(ts), |last| last.end);
            let dur = *free_from - ts;
            self.add(
                'X',
                name,
                device,
                format_args!(r#""tid":{tid},"ts":{ts},"dur":{dur},{args}"#),
            )?;
            // The slices of an execution's kernels nest within its own. A plain launch needs none.
            if !matches!(&device_work[..], [only] if only.name == *name) {
                for (work, Range { start, end }) in device_work.iter().zip(parts) {
                    let dur = end - start;
                    let args = format_args!(r#""args":{{"issued_us":{issued}{DEVICE_CLOCK}}}"#);
                    let rest = format_args!(r#""tid":{tid},"ts":{start},"dur":{dur},{args}"#);
                    self.add('X', &work.name, device, rest)?;
                }
            }
        }
        Ok(())
    }

    /// Writes the samples of each memory space as counters of its device.
    fn counters(&mut self, report: &Report) -> fmt::Result {
        for space in &report.spaces {
            for &Usage { at, arrays, live, pending, cached } in &space.usage {
                let values = match space.limit {
                    Some(_) => format!(r#""live":{live},"pending":{pending},"cached":{cached}"#),
                    None => format!(r#""arrays":{arrays}"#),
                };
                let rest = format_args!(r#""ts":{},"args":{{{values}}}"#, micros(at));
                self.add('C', space.id.kind.name(), space.id.device, rest)?;
            }
        }
        Ok(())
    }
}

/// Displays as the whole trace.
pub(crate) struct Trace<'a>(pub(crate) &'a Report);

impl Display for Trace<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let report = self.0;
        let forgotten = report.forgotten_commands;
        write!(f, r#"{{"otherData":{{"forgotten_commands":{forgotten}}},"traceEvents":["#)?;
        let mut events = Events { out: f, separator: "\n" };
        let mut devices: BTreeSet<_> = report.commands.iter().map(|it| it.device).collect();
        devices.extend(report.spaces.iter().map(|it| it.id.device));
        for &device in &devices {
            let name = format!("{}:{device}", report.platform);
            events.name("process_name", device, process(device), &name)?;
        }
        // Thread ids start above every process id, because a viewer shows a thread that has its
        // process's id as the main thread.
        events.commands(report, devices.last().map_or(0, |&last| process(last)) + 1)?;
        events.counters(report)?;
        f.write_str("\n]}\n")
    }
}
