//! What a backend says about its devices and their memory.

use std::fmt;

use crate::contract::Limits;
use crate::contract::module::OptionValue;

/// A backend and its devices. A device's id is its index here.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlatformInfo {
    /// The backend's own name, such as `cpu`, `cuda` or `vulkan`.
    pub name: String,
    /// The version of whatever the backend drives.
    pub version: String,
    /// At least one device.
    pub devices: Vec<DeviceInfo>,
    /// Further facts about the backend, each with a name, such as the CPU backend's `threads`.
    pub attributes: Vec<(String, OptionValue)>,
}

impl PlatformInfo {
    /// Describes a backend.
    pub fn new(name: &str, version: &str, devices: Vec<DeviceInfo>) -> Self {
        Self { name: name.to_owned(), version: version.to_owned(), devices, attributes: Vec::new() }
    }

    /// Adds an attribute.
    pub fn with(mut self, name: &str, value: impl Into<OptionValue>) -> Self {
        self.attributes.push((name.to_owned(), value.into()));
        self
    }
}

/// One device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The model's name.
    pub kind: String,
    /// Its memory spaces, at most one of each kind. The first is the default.
    pub memories: Vec<MemoryInfo>,
    /// What it allows its kernels and arrays. The backend must enforce all that this states.
    pub limits: Limits,
}

impl DeviceInfo {
    /// Describes a device. Its limits are at first only those of its default memory space.
    pub fn new(kind: &str, memories: Vec<MemoryInfo>) -> Self {
        let limits = memories.first().map(Limits::of_memory).unwrap_or_default();
        Self { kind: kind.to_owned(), memories, limits }
    }

    /// The device's memory space of this kind, if it has one.
    pub fn memory(&self, kind: MemoryKind) -> Option<&MemoryInfo> {
        self.memories.iter().find(|memory| memory.kind == kind)
    }
}

/// One memory space: one kind of memory of one device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// Which of the device's spaces it is.
    pub kind: MemoryKind,
    /// The most bytes that may be taken from it.
    pub capacity: u64,
    /// The largest single allocation.
    pub max_allocation: u64,
    /// A power of two, from 16 to 65,536, that every buffer's offset in its slab is a multiple of.
    pub alignment: u64,
    /// The size of the aligned units of a buffer within which accesses may disturb each other, even
    /// if they share no byte. Such accesses are ordered as if they overlapped. It is 1 unless, for
    /// example, the host has to flush whole cache lines, and it must divide `alignment`.
    pub granule: u64,
    /// Whether the host can read and write the space directly. If it cannot, transfers go through
    /// the device's [pinned](MemoryKind::PinnedHost) space, which must then exist and be
    /// host-visible.
    pub host_visible: bool,
    /// Which commands the device's queues can run on the space. Unless that is [`Reach::Full`], a
    /// host thread does the remaining fills and copies. For that the space must be host-visible,
    /// and the driver must have an [`Exporter`](crate::driver::Exporter).
    pub reach: Reach,
}

/// Which commands a device's queues can run on a memory space, without blocking the thread that
/// submits them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reach {
    /// Every command.
    Full,
    /// Launches, and copies to or from a space of full reach.
    Transfers,
    /// No command.
    None,
}

impl Reach {
    /// Whether a queue can copy, in either direction, between a space of this reach and one of
    /// `other`.
    pub fn copies_with(self, other: Self) -> bool {
        matches!(
            (self, other),
            (Self::Full, Self::Full | Self::Transfers) | (Self::Transfers, Self::Full)
        )
    }
}

impl MemoryInfo {
    /// A host-visible space with 256-byte alignment, all of which one allocation may take.
    pub fn new(kind: MemoryKind, capacity: u64) -> Self {
        Self {
            kind,
            capacity,
            max_allocation: capacity,
            alignment: 256,
            granule: 1,
            host_visible: true,
            reach: Reach::Full,
        }
    }
}

/// The kinds of memory that a device may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The memory that kernels use best.
    Device,
    /// Host memory that the device can reach directly.
    PinnedHost,
    /// Ordinary host memory.
    UnpinnedHost,
}

impl MemoryKind {
    /// Every kind.
    pub const ALL: &[Self] = &[Self::Device, Self::PinnedHost, Self::UnpinnedHost];

    /// `device`, `pinned_host` or `unpinned_host`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Device => "device",
            Self::PinnedHost => "pinned_host",
            Self::UnpinnedHost => "unpinned_host",
        }
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Names a memory space within a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemoryId {
    /// The device's id.
    pub device: usize,
    /// Which of the device's spaces it is.
    pub kind: MemoryKind,
}

/// A snapshot of one memory space. Sizes count blocks, which are rounded up to the alignment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// Allocations made so far.
    pub num_allocs: u64,
    /// Bytes of live buffers.
    pub bytes_in_use: u64,
    /// The most that `bytes_in_use` has been.
    pub peak_bytes_in_use: u64,
    /// Bytes of dropped buffers that are not free yet, because work still uses them or the
    /// collector has not released them.
    pub bytes_pending: u64,
    /// The largest allocation so far.
    pub largest_alloc_size: u64,
    /// The most that `bytes_reserved` may be.
    pub bytes_limit: u64,
    /// Bytes taken from the system: live, pending and cached.
    pub bytes_reserved: u64,
    /// The most that `bytes_reserved` has been.
    pub peak_bytes_reserved: u64,
    /// The largest cached block that any stream could use now.
    pub largest_free_block_bytes: u64,
    /// Bytes of the space's arrays that are spilled to host memory now, and so not in
    /// `bytes_in_use`.
    pub bytes_spilled: u64,
    /// Bytes that spilling, and executions in segments, have copied to host memory so far.
    pub bytes_moved_out: u64,
    /// Bytes that they have copied back so far.
    pub bytes_moved_in: u64,
    /// Bytes that defragmenting has moved so far.
    pub bytes_defragmented: u64,
    /// Requests that the driver has granted so far: for a slab, for addresses or for a run of
    /// pages.
    pub num_driver_allocs: u64,
    /// How often a slab, a run of pages or a range of addresses has gone back to the driver.
    pub num_driver_frees: u64,
}
