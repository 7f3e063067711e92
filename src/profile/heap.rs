//! Snapshots of the buffers that are alive now, taken by walking a client's registries.
//!
//! Heap profiles and out-of-memory errors use these. A recording does not: it must know the peak at
//! every moment, so it keeps a running count in `live_buffers`.

use std::collections::HashSet;

use ebbtide_profile::HeapSnapshot;
use ebbtide_runtime_core::MemoryId;
use ebbtide_runtime_core::observer::Purpose;

use super::{Profiler, Traceback};
use crate::{Client, Result};

/// What profiles know of a buffer. Each view of the buffer, and each charge for it, has a copy.
#[derive(Clone)]
pub(crate) struct BufferInfo {
    /// Where the buffer was allocated.
    pub(crate) site: Traceback,
    pub(crate) purpose: Purpose,
    /// The size of the whole buffer, without the allocator's padding.
    pub(crate) bytes: u64,
    /// The space that the buffer belongs to. This does not change while the buffer is spilled.
    pub(crate) memory: MemoryId,
    /// Whether other code owns the memory, so that it takes nothing from the space.
    pub(crate) aliased: bool,
}

/// Counts each of `buffers` once.
pub(super) fn snapshot_of<'a>(buffers: impl IntoIterator<Item = &'a BufferInfo>) -> HeapSnapshot {
    let mut snapshot = HeapSnapshot::default();
    for info in buffers {
        snapshot.add_buffer(&info.site.0, info.purpose, info.memory, info.bytes);
    }
    snapshot
}

impl Profiler {
    /// Counts each live buffer that is `wanted` once, however many views and charges it has.
    ///
    /// The second argument of `wanted` tells whether the buffer is spilled. It is a function so
    /// that the backend is asked only if the answer matters.
    pub(super) fn snapshot(
        &self,
        wanted: impl Fn(&BufferInfo, &dyn Fn() -> bool) -> bool,
    ) -> HeapSnapshot {
        let charges = self.charges.live();
        let views = self.arrays.live();
        let mut charged = HashSet::new();
        let mut infos = Vec::new();
        for charge in &charges {
            if charged.insert(charge.buffer_id()) && wanted(&charge.info, &|| charge.is_spilled()) {
                infos.push(&charge.info);
            }
        }
        // Most buffers have a single view, and need no entry in this set.
        let mut seen = HashSet::new();
        let counted = views.iter().filter(|view| {
            wanted(view.info(), &|| view.is_spilled())
                && !view.is_deleted()
                && !charged.contains(&view.buffer_id())
                && (!view.may_share_buffer() || seen.insert(view.buffer_id()))
        });
        snapshot_of(infos.into_iter().chain(counted.map(|view| view.info())))
    }
}

impl Client {
    /// The client's live buffers and executables, grouped by where they were made, as an
    /// uncompressed pprof profile.
    ///
    /// A buffer counts once and in full, however many views it has and whatever part they cover.
    /// Constants, scratch memory, staging, and buffers that only an export holds count too.
    pub fn heap_profile(&self) -> Result<Vec<u8>> {
        let mut snapshot = self.live()?.profiler.snapshot(|_, _| true);
        for executable in self.live_executables()? {
            snapshot.add_executable(&executable.traceback().0, executable.code_size());
        }
        Ok(snapshot.pprof(self.raw_platform()))
    }
}
