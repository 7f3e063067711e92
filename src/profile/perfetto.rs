//! A recording as a JSON trace: a process for each device, and a thread for each of its streams.
//!
//! It does without `serde_json`, whose `PartialEq` impls for numbers would reach every user of this
//! crate and break inference in code such as `assert_eq!(values, [])`.

use std::collections::{BTreeSet, HashMap};
use std::fmt::{self, Display, Formatter, Write};
use std::time::Duration;

use super::recorder::{Command, Lane};
use super::{Report, Usage};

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

/// Rounds to an eighth of a microsecond, which is a whole number of nanoseconds and exact as a
/// float. So a slice's start and length add up to no more than the next one's start.
fn micros(time: Duration) -> f64 {
    (time.as_nanos() / 125) as f64 / 8.0
}

/// Viewers treat process 0 as the kernel's.
fn process(device: usize) -> usize {
    device + 1
}

/// The array of events.
struct Events<'a, 'b> {
    out: &'a mut Formatter<'b>,
    separator: &'static str,
}

impl Events<'_, '_> {
    fn add(&mut self, phase: char, name: &str, device: usize, rest: impl Display) -> fmt::Result {
        let (separator, name, pid) =
            (std::mem::replace(&mut self.separator, ",\n"), Quoted(name), process(device));
        write!(self.out, r#"{separator}{{"ph":"{phase}","name":{name},"pid":{pid},{rest}}}"#)
    }

    fn name(&mut self, what: &str, device: usize, tid: usize, name: &str) -> fmt::Result {
        self.add(
            'M',
            what,
            device,
            format_args!(r#""tid":{tid},"args":{{"name":{}}}"#, Quoted(name)),
        )
    }

    /// The streams' threads are numbered from `first_thread`.
    fn commands(&mut self, report: &Report, first_thread: usize) -> fmt::Result {
        let (mut lanes, mut streams) = (HashMap::new(), 0);
        for (number, command) in report.commands.iter().enumerate() {
            let Command { device, lane, ref name, bytes, issued, ended } = *command;
            let (issued, end) = (micros(issued), micros(ended.unwrap_or(report.duration)));
            let bytes = bytes.map(|bytes| format!(r#","bytes":{bytes}"#)).unwrap_or_default();
            let cut_off = if ended.is_none() { r#","cut_off":true"# } else { "" };
            let args = format_args!(r#""args":{{"issued_us":{issued}{bytes}{cut_off}}}"#);
            if lane == Lane::Reads {
                let id = format_args!(r#""cat":"read","id2":{{"local":"{number}"}}"#);
                self.add('b', name, device, format_args!(r#""ts":{issued},{id},{args}"#))?;
                self.add('e', name, device, format_args!(r#""ts":{end},{id}"#))?;
                continue;
            }
            let unused = first_thread + lanes.len();
            let (tid, free_from) = lanes.entry((device, lane)).or_insert((unused, 0.0));
            if *tid == unused && lane == Lane::DefaultStream {
                self.name("thread_name", device, unused, "default stream")?;
            } else if *tid == unused {
                streams += 1;
                self.name("thread_name", device, unused, &format!("stream {streams}"))?;
            }
            // A command starts once it has been issued and the one before it has ended.
            let ts = issued.max(*free_from);
            *free_from = end.max(ts);
            let dur = *free_from - ts;
            self.add(
                'X',
                name,
                device,
                format_args!(r#""tid":{tid},"ts":{ts},"dur":{dur},{args}"#),
            )?;
        }
        Ok(())
    }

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

pub(super) struct Trace<'a>(pub(super) &'a Report);

impl Display for Trace<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (report, forgotten) = (self.0, self.0.forgotten);
        write!(f, r#"{{"otherData":{{"forgotten_commands":{forgotten}}},"traceEvents":["#)?;
        let mut events = Events { out: f, separator: "\n" };
        let mut devices: BTreeSet<_> = report.commands.iter().map(|it| it.device).collect();
        devices.extend(report.spaces.iter().map(|it| it.id.device));
        for &device in &devices {
            let name = format!("{}:{device}", report.platform);
            events.name("process_name", device, process(device), &name)?;
        }
        // A thread that had its process's id would be shown as the main thread.
        events.commands(report, devices.last().map_or(0, |&last| process(last)) + 1)?;
        events.counters(report)?;
        f.write_str("\n]}\n")
    }
}
