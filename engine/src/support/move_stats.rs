//! x

use ebbtide_runtime_core::MemoryStats;
use ebbtide_runtime_core::sync::{AtomicU64, Ordering};

/// What has moved in one space, in bytes.
#[derive(Default)]
pub(crate) struct MoveStats {
    pub(crate) spilled: AtomicU64,
    pub(crate) moved_out: AtomicU64,
    pub(crate) moved_in: AtomicU64,
    pub(crate) defragmented: AtomicU64,
}

impl MoveStats {
    pub(crate) fn add_to(&self, mut stats: MemoryStats) -> MemoryStats {
        stats.bytes_spilled = self.spilled.load(Ordering::SeqCst);
        stats.bytes_moved_out = self.moved_out.load(Ordering::SeqCst);
        stats.bytes_moved_in = self.moved_in.load(Ordering::SeqCst);
        stats.bytes_defragmented = self.defragmented.load(Ordering::SeqCst);
        stats
    }
}
