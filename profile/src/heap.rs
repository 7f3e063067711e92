//! The buffers that were alive at one moment, and the ways to add them up by call site.
//!
//! A [`HeapSnapshot`] feeds three outputs: a pprof profile, the page's tables of call sites, and
//! the list of sites in an out-of-memory error.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt::{self, Write};
use std::hash::Hash;

use ebbtide_runtime_core::Bytes;

use crate::pprof::Profile;
use crate::{Frame, MemoryId, Purpose, Site};

/// Looking up a stack's frames is slow, so a page or an error does it only for this many stacks,
/// those that hold the most. The others are shown as unknown.
const RESOLVED_STACKS: usize = 1024;
/// How many sites [`HeapSnapshot::list_sites`] names.
const LISTED_SITES: usize = 5;
/// How many frames of each site it shows.
const LISTED_FRAMES: usize = 3;

/// The buffers and executables that were alive at one moment, with the sites that made them.
///
/// Objects that are alike in every respect share one entry, so a million arrays from one loop take
/// no more room than one.
#[derive(Clone, Default)]
pub struct HeapSnapshot {
    /// How many buffers there are of each description.
    buffers: HashMap<Buffer, u64>,
    /// How many executables there are for each site and size of code.
    executables: HashMap<(Site, u64), u64>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Buffer {
    site: Site,
    purpose: Purpose,
    memory: MemoryId,
    bytes: u64,
}

/// The number and the total size of a group of buffers.
#[derive(Clone, Copy, Default)]
pub(crate) struct Total {
    pub(crate) buffers: u64,
    pub(crate) bytes: u64,
}

/// The buffers that one call stack has made for one purpose.
pub(crate) struct StackTotal {
    /// Innermost first. There are none if the stack was not looked up.
    pub(crate) frames: Vec<Frame>,
    pub(crate) purpose: Purpose,
    pub(crate) total: Total,
}

impl HeapSnapshot {
    /// Counts one buffer of `bytes` bytes in `memory`.
    pub fn add_buffer(&mut self, site: &Site, purpose: Purpose, memory: MemoryId, bytes: u64) {
        let buffer = Buffer { site: site.clone(), purpose, memory, bytes };
        *self.buffers.entry(buffer).or_default() += 1;
    }

    /// Counts one executable with `code_bytes` bytes of code. Only [`pprof`](Self::pprof) shows
    /// executables, since their code is in no memory space.
    pub fn add_executable(&mut self, site: &Site, code_bytes: u64) {
        *self.executables.entry((site.clone(), code_bytes)).or_default() += 1;
    }

    /// The bytes of all the buffers together.
    pub fn bytes(&self) -> u64 {
        self.buffers.iter().map(|(buffer, count)| count * buffer.bytes).sum()
    }

    /// The memory space in which the buffers take the most bytes, unless there are no buffers.
    // Hidden because only the `ebbtide` crate needs it, to explain a backend's lack of memory.
    #[doc(hidden)]
    pub fn fullest_space(&self) -> Option<MemoryId> {
        self.group(|it| it.memory).first().map(|&(memory, _)| memory)
    }

    /// The snapshot as an uncompressed pprof profile. Each sample has the label `kind`, and a
    /// sample of buffers also has `device`, whose value is `platform` and the device's id.
    pub fn pprof(&self, platform: &str) -> Vec<u8> {
        let mut profile = Profile::new();
        let samples = self.group(|it| (&it.site, it.purpose, it.bytes, it.memory.device));
        for ((site, purpose, bytes, device), total) in samples {
            let device = format!("{platform}:{device}");
            let labels = [("kind", pprof_kind(purpose)), ("device", &device)];
            profile.add(site, total.buffers, bytes, &labels);
        }
        for ((site, code_bytes), &count) in &self.executables {
            profile.add(site, count, *code_bytes, &[("kind", "executable")]);
        }
        profile.encode()
    }

    /// The five sites that hold the most bytes, with up to three frames of each, as text for an
    /// out-of-memory error. Each row starts with a line break and is indented, so that the text can
    /// follow a heading. It is empty if there is nothing to list.
    ///
    /// `live_bytes` is the allocator's own count, or 0 if that is unknown. If it exceeds the bytes
    /// of the buffers, a last row accounts for the difference.
    pub fn list_sites(&self, live_bytes: u64) -> String {
        let innermost = |mut frames: Vec<Frame>| {
            frames.resize(frames.len().clamp(1, LISTED_FRAMES), Frame::default());
            frames.iter().map(Frame::to_string).collect::<Vec<_>>().join(", from ")
        };
        let stacks = self.stacks().into_iter();
        let sites = largest_first(stacks.map(|it| ((it.purpose, innermost(it.frames)), it.total)));
        let mut text = String::new();
        for ((purpose, site), Total { buffers, bytes }) in sites.iter().take(LISTED_SITES) {
            let what = match purpose {
                Purpose::Array => format!("in {}", counted(*buffers, "buffer")),
                other => format!("of {}", describe(*other)),
            };
            let _ = write!(text, "\n  {} {what} at {site}", Bytes(*bytes));
        }
        if let Some(rest @ [_, ..]) = sites.get(LISTED_SITES..) {
            let bytes = Bytes(rest.iter().map(|(_, total)| total.bytes).sum());
            let _ = write!(text, "\n  {bytes} at {}", counted(rest.len() as u64, "other site"));
        }
        let unlisted = live_bytes.saturating_sub(self.bytes());
        if unlisted > 0 {
            let bytes = Bytes(unlisted);
            let _ = write!(text, "\n  {bytes} of padding, and of arrays that are being made");
        }
        text
    }

    /// The totals of each stack and purpose, the largest first. Several entries may have the same
    /// frames, because a stack's key may depend on something finer than its lines.
    pub(crate) fn stacks(&self) -> Vec<StackTotal> {
        let ranked = self.group(|it| (&it.site, it.purpose)).into_iter().enumerate();
        ranked
            .map(|(rank, ((site, purpose), total))| {
                let frames = if rank < RESOLVED_STACKS { site.frames() } else { Vec::new() };
                StackTotal { frames, purpose, total }
            })
            .collect()
    }

    /// Adds up the buffers that have the same `key`, and puts the largest total first.
    fn group<'a, K: Eq + Hash>(&'a self, key: impl Fn(&'a Buffer) -> K) -> Vec<(K, Total)> {
        largest_first(self.buffers.iter().map(|(buffer, &count)| {
            (key(buffer), Total { buffers: count, bytes: count * buffer.bytes })
        }))
    }
}

/// Leaves the sites out, since looking up their frames is slow.
impl fmt::Debug for HeapSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HeapSnapshot({} bytes)", self.bytes())
    }
}

/// Adds up the totals that have the same key, and puts the largest sum first.
pub(crate) fn largest_first<K: Eq + Hash>(
    totals: impl IntoIterator<Item = (K, Total)>,
) -> Vec<(K, Total)> {
    let mut sums = HashMap::<K, Total>::new();
    for (key, total) in totals {
        let sum = sums.entry(key).or_default();
        sum.buffers += total.buffers;
        sum.bytes += total.bytes;
    }
    let mut sums = Vec::from_iter(sums);
    sums.sort_by_key(|(_, total)| Reverse((total.bytes, total.buffers)));
    sums
}

/// The words for a purpose on the page and in errors.
pub(crate) fn describe(purpose: Purpose) -> &'static str {
    match purpose {
        Purpose::Array => "arrays",
        Purpose::Constants => "constants",
        Purpose::Scratch => "scratch memory",
        Purpose::Staging => "staging",
        _ => "other memory",
    }
}

/// The value of a pprof sample's `kind` label.
fn pprof_kind(purpose: Purpose) -> &'static str {
    match purpose {
        Purpose::Array => "buffer",
        Purpose::Constants => "constants",
        Purpose::Scratch => "scratch",
        Purpose::Staging => "staging",
        _ => "other",
    }
}

/// A number with its noun in the singular or the plural: `1 buffer`, `2 buffers`.
pub(crate) fn counted(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
