//! Writes a report as one HTML page, which has no script and loads nothing.
//!
//! The page has a section for each memory space, with a chart of its use over time (`chart`) and
//! maps of its slabs (`slabs`). Then come tables of the call sites at the peak and at the end, and
//! of the time that each kernel took (`kernels`).
//!
//! Names come from the recorded program and may contain anything, so each must be written through
//! [`Text`], which escapes it.

mod chart;
mod kernels;
mod slabs;

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter, Write};

use ebbtide_runtime_core::Bytes;

use self::chart::Chart;
use self::kernels::Kernels;
use self::slabs::Slabs;
use crate::heap::{StackTotal, Total, counted, describe, largest_first};
use crate::{Frame, HeapSnapshot, Purpose, Report, Slab, SlabSnapshot, SpaceReport, Usage};

/// The most rows in a table of call sites. Each row is one line of source.
const MAX_SITES: usize = 20;
/// The most paths that are shown for one row. A path is a chain of callers that leads to the line.
const MAX_PATHS: usize = 4;
/// The most frames that are shown of one path.
const MAX_FRAMES: usize = 64;
/// The most characters that are shown of one name.
const MAX_CHARACTERS: usize = 500;

/// Displays any string so that it is safe as the text of an element, and cuts a long one short.
struct Text<'a>(&'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (index, character) in self.0.chars().enumerate() {
            match character {
                _ if index == MAX_CHARACTERS => return f.write_char('…'),
                '<' | '>' | '&' | '"' | '\'' => write!(f, "&#{};", u32::from(character))?,
                // Control characters would be invisible, and the bidirectional controls would
                // reverse the text that follows them. Both are shown as escapes.
                '\0'..' '
                | '\x7f'..='\u{9f}'
                | '\u{202a}'..='\u{202e}'
                | '\u{2066}'..='\u{2069}' => {
                    write!(f, "{}", character.escape_default())?;
                }
                _ => f.write_char(character)?,
            }
        }
        Ok(())
    }
}

/// Displays as the whole page.
pub(crate) struct Page<'a>(pub(crate) &'a Report);

impl Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let report = self.0;
        let platform = Text(&report.platform);
        write!(
            f,
            "<!doctype html><html lang='en'><meta charset='utf-8'>\
             <meta name='viewport' content='width=device-width, initial-scale=1'>\
             <meta http-equiv='Content-Security-Policy' \
             content=\"default-src 'none'; style-src 'unsafe-inline'\">\
             <title>Memory on {platform}</title><style>{}</style>\
             <main><h1>Memory on {platform} <small>recorded by Ebbtide</small></h1><dl>",
            include_str!("page.css")
        )?;
        let at_end = report.at_end.bytes();
        for (name, value) in [
            ("Held at the peak", Bytes(report.at_peak.bytes()).to_string()),
            ("Held at the end", Bytes(at_end).to_string()),
            ("Duration", format!("{:.1?}", report.duration)),
            ("Commands", (report.forgotten_commands + report.commands.len() as u64).to_string()),
        ] {
            write!(f, "<div><dt>{name}</dt><dd>{value}</dd></div>")?;
        }
        f.write_str("</dl>")?;
        report.spaces.iter().try_for_each(|it| write_space(f, report, it))?;
        write_sites(f, "at the peak", &report.at_peak)?;
        write_sites(f, "at the end", &report.at_end)?;
        Kernels(&report.commands).fmt(f)?;
        f.write_str("</main></html>\n")
    }
}

/// Writes the section of one memory space: its legend, its chart and its slabs.
fn write_space(f: &mut Formatter<'_>, report: &Report, space: &SpaceReport) -> fmt::Result {
    write!(f, "<section><h2>{} <small>", Text(&space.name))?;
    match space.limit {
        Some(limit) => write!(f, "limit {}", Bytes(limit))?,
        None => f.write_str("the backend has no statistics, so only arrays are counted")?,
    }
    f.write_str("</small></h2><ul class='legend'>")?;
    let mut legend = |class: &str, label: &str, bytes: fn(&Usage) -> u64| {
        let most = Bytes(space.usage.iter().map(bytes).fold(0, u64::max));
        write!(f, "<li><i class='{class}'></i>{label} <small>up to {most}</small></li>")
    };
    if space.limit.is_some() {
        legend("live", "Live", |it| it.live)?;
        legend("pending", "Pending", |it| it.pending)?;
        legend("cached", "Cached", |it| it.cached)?;
    }
    legend("arrays", "Held by call sites", |it| it.arrays)?;
    write!(f, "</ul>{}", Chart::new(report, space))?;
    write_slabs(f, "near their fullest", &space.fullest_slabs)?;
    write_slabs(f, "at the end", &space.final_slabs)?;
    f.write_str("</section>")
}

fn write_slabs(f: &mut Formatter<'_>, when: &str, snapshot: &SlabSnapshot) -> fmt::Result {
    let SlabSnapshot { at, slabs } = snapshot;
    if slabs.is_empty() {
        return Ok(());
    }
    let bytes = Bytes(slabs.iter().map(Slab::bytes).sum());
    let number = counted(slabs.len() as u64, "slab");
    write!(f, "<h3>Slabs {when} <small>{bytes} in {number}, at {at:.1?}</small></h3>")?;
    Slabs(slabs).fmt(f)
}

/// The key of a stack's row in a table of call sites: the file and line of its innermost frame. The
/// function's name stands in for an unknown file. Stacks that have no frames total the key `None`.
fn line_of(stack: &StackTotal) -> Option<(&str, u32)> {
    let Frame { function_name, file_name, line_num } = stack.frames.first()?;
    Some((if file_name.is_empty() { function_name } else { file_name }, *line_num))
}

/// Writes the last cell of a row: the line that all of `stacks` end in, which the reader can expand
/// to see the paths that lead to it.
fn write_site(f: &mut Formatter<'_>, stacks: &[&StackTotal]) -> fmt::Result {
    let mut name = stacks[0].frames.first().cloned().unwrap_or_default().to_string();
    let purposes: BTreeSet<_> = stacks.iter().map(|it| it.purpose).collect();
    if purposes.iter().any(|&it| it != Purpose::Array) {
        name += &format!(" ({})", Vec::from_iter(purposes.into_iter().map(describe)).join(", "));
    }
    let paths =
        largest_first(stacks.iter().map(|it| (it.frames.get(1..).unwrap_or(&[]), it.total)));
    if paths.iter().all(|(callers, _)| callers.is_empty()) {
        return Text(&name).fmt(f);
    }
    write!(f, "<details><summary>{}</summary>", Text(&name))?;
    for (callers, total) in paths.iter().take(MAX_PATHS) {
        if paths.len() > 1 {
            let how = if callers.is_empty() { "with no caller" } else { "called from" };
            write!(f, "<div><b>{} {how}</b></div>", Bytes(total.bytes))?;
        }
        for caller in callers.iter().take(MAX_FRAMES) {
            write!(f, "<div>{}</div>", Text(&caller.to_string()))?;
        }
    }
    if let Some(rest @ [_, ..]) = paths.get(MAX_PATHS..) {
        let bytes = Bytes(rest.iter().map(|(_, total)| total.bytes).sum());
        write!(f, "<div><b>{bytes} by {}</b></div>", counted(rest.len() as u64, "other path"))?;
    }
    f.write_str("</details>")
}

/// Writes the table of the source lines that hold the most bytes in `heap`.
fn write_sites(f: &mut Formatter<'_>, when: &str, heap: &HeapSnapshot) -> fmt::Result {
    let stacks = heap.stacks();
    let sites = largest_first(stacks.iter().map(|it| (line_of(it), it.total)));
    write!(f, "<section><h2>Call sites {when}</h2>")?;
    if sites.is_empty() {
        return f.write_str("<p>No array was alive.</p></section>");
    }
    let all_bytes = sites.iter().map(|(_, total)| total.bytes).sum::<u64>().max(1);
    f.write_str("<table><tr><th>Bytes</th><th>Share</th><th>Buffers</th><th>Made at</th></tr>")?;
    for (line, Total { buffers, bytes }) in sites.iter().take(MAX_SITES) {
        let size = Bytes(*bytes);
        let percent = 100.0 * *bytes as f64 / all_bytes as f64;
        write!(
            f,
            "<tr><td>{size}</td><td><span class='bar'><i style='width:{percent:.1}%'></i></span>\
             {percent:.0}%</td><td>{buffers}</td><td>"
        )?;
        write_site(f, &Vec::from_iter(stacks.iter().filter(|it| line_of(it) == *line)))?;
        f.write_str("</td></tr>")?;
    }
    f.write_str("</table>")?;
    if let Some(rest @ [_, ..]) = sites.get(MAX_SITES..) {
        let bytes = Bytes(rest.iter().map(|(_, total)| total.bytes).sum());
        write!(f, "<p>And {bytes} at {}.</p>", counted(rest.len() as u64, "other site"))?;
    }
    f.write_str("</section>")
}
