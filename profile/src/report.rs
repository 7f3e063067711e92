//! A finished recording, as plain data. The `html` and `perfetto` modules write it out.

use std::time::Duration;

use crate::{HeapSnapshot, MemoryId, Usage, html, perfetto};

/// Everything that one recording saw. Each time in it is measured from the recording's start.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The backend's name, such as `cuda`. Devices are labelled with it, as in `cuda:0`.
    pub platform: String,
    /// How long the recording lasted.
    pub duration: Duration,
    /// When the buffers of all memory spaces together held the most bytes.
    pub peak_at: Duration,
    /// The buffers that were alive at that moment.
    pub at_peak: HeapSnapshot,
    /// The buffers that were alive when the recording ended.
    pub at_end: HeapSnapshot,
    /// The memory spaces, in the order in which the page shows them.
    pub spaces: Vec<SpaceReport>,
    /// The commands, in the order in which they were issued.
    pub commands: Vec<Command>,
    /// How many earlier commands were discarded to bound the recording's size.
    pub forgotten_commands: u64,
}

impl Report {
    /// A report with no buffers, memory spaces or commands yet.
    pub fn new(platform: &str, duration: Duration) -> Self {
        Self {
            platform: platform.to_owned(),
            duration,
            peak_at: Duration::ZERO,
            at_peak: HeapSnapshot::default(),
            at_end: HeapSnapshot::default(),
            spaces: Vec::new(),
            commands: Vec::new(),
            forgotten_commands: 0,
        }
    }

    /// An HTML page that shows memory over time, the slabs, and the call sites that hold the most.
    /// It has no script, and loads nothing.
    pub fn html(&self) -> String {
        html::Page(self).to_string()
    }

    /// The commands and the use of memory over time, in the JSON trace format that Perfetto opens.
    pub fn timeline(&self) -> String {
        perfetto::Trace(self).to_string()
    }
}

/// What a recording saw of one memory space.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SpaceReport {
    /// Which space this is.
    pub id: MemoryId,
    /// The heading of the space's section of the page, such as `cuda:0:device`.
    pub name: String,
    /// The samples, in order of time.
    pub usage: Vec<Usage>,
    /// The most bytes that the space may hold. `None` means that the backend has no statistics, and
    /// the writers then show only [`Usage::arrays`].
    pub limit: Option<u64>,
    /// The slabs at about the time when the most bytes were live.
    pub fullest_slabs: SlabSnapshot,
    /// The slabs when the recording ended.
    pub final_slabs: SlabSnapshot,
}

impl SpaceReport {
    /// A space with no samples, limit or slabs yet.
    pub fn new(id: MemoryId, name: &str) -> Self {
        Self {
            id,
            name: name.to_owned(),
            usage: Vec::new(),
            limit: None,
            fullest_slabs: SlabSnapshot::default(),
            final_slabs: SlabSnapshot::default(),
        }
    }
}

/// The slabs of one memory space at one moment. The page leaves out a snapshot that has none.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SlabSnapshot {
    /// When the snapshot was taken.
    pub at: Duration,
    /// The slabs, in any order.
    pub slabs: Vec<Slab>,
}

/// One large allocation from a driver, which an allocator has divided into blocks.
#[derive(Clone, Debug, Default)]
pub struct Slab {
    pub(crate) blocks: Vec<Block>,
}

impl Slab {
    /// Adds a block directly after the previous one. A slab is as large as its blocks together.
    pub fn push(&mut self, state: BlockUse, bytes: u64) {
        self.blocks.push(Block { state, bytes });
    }

    pub(crate) fn bytes(&self) -> u64 {
        bytes_of(&self.blocks)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub(crate) state: BlockUse,
    pub(crate) bytes: u64,
}

pub(crate) fn bytes_of(blocks: &[Block]) -> u64 {
    blocks.iter().map(|block| block.bytes).sum()
}

/// What a block of a [`Slab`] is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BlockUse {
    /// The block is allocated.
    Live,
    /// The block has been freed, but unfinished work may still use it.
    Pending,
    /// The block is free, and kept for reuse.
    Cached,
}

/// One piece of work on the timeline, such as a kernel's launch, a copy or a read by the host.
///
/// `issued` and `ended` are observed on the host, so the span between them includes any wait for
/// earlier work. `device_work` says when the command really ran.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Command {
    /// The id of the device that ran the command.
    pub device: usize,
    /// The row of that device's timeline on which the command is shown.
    pub track: Track,
    /// The kernel's or executable's name, or the kind of command, such as `copy`.
    pub name: String,
    /// How many bytes the command transferred or filled, if it is of a kind that does.
    pub bytes: Option<u64>,
    /// When the program issued the command.
    pub issued: Duration,
    /// When the host saw the command end, or `None` if the recording ended first.
    pub ended: Option<Duration>,
    /// The kernels, fills and copies that the command ran, in order, as its device timed them. It is
    /// empty if the device timed none.
    pub device_work: Vec<DeviceWork>,
}

impl Command {
    /// A command that has not ended, and has no count of bytes.
    pub fn new(device: usize, track: Track, name: &str, issued: Duration) -> Self {
        let name = name.to_owned();
        Self { device, track, name, bytes: None, issued, ended: None, device_work: Vec::new() }
    }
}

/// One kernel, fill or copy of a [`Command`], as its device timed it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceWork {
    /// The kernel's name, or the kind of work, such as `copy`.
    pub name: String,
    /// When the work began, after any wait.
    pub start: Duration,
    /// How long the work took.
    pub duration: Duration,
}

impl DeviceWork {
    /// Work that ran for `duration` from `start` on.
    pub fn new(name: &str, start: Duration, duration: Duration) -> Self {
        Self { name: name.to_owned(), start, duration }
    }
}

/// A row of one device's timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Track {
    /// The device's default stream.
    DefaultStream,
    /// Another stream, identified by any number that no other stream of the device has. The trace
    /// does not show that number: it numbers the streams in the order of their first commands.
    Stream(usize),
    /// Reads by the host. Unlike the commands of a stream, they may overlap in time.
    Reads,
}
