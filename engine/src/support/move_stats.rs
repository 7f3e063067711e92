//! The counters behind the statistics on spilling and defragmenting.

use ebbtide_runtime_core::MemoryStats;
use ebbtide_runtime_core::sync::{AtomicU64, Ordering};

/// How many bytes of one space's buffers have moved.
#[derive(Default)]
pub(crate) struct MoveStats {
    /// On the host at present.
    pub(crate) spilled: AtomicU64,
    /// Copied to the host, in total.
    pub(crate) moved_out: AtomicU64,
    /// Copied back from the host, in total.
    pub(crate) moved_in: AtomicU64,
    /// Moved to another place in the same space, in total.
    pub(crate) defragmented: AtomicU64,
}

impl MoveStats {
    /// Completes a pool's statistics with these counters.
    pub(crate) fn add_to(&self, mut stats: MemoryStats) -> MemoryStats {
        stats.bytes_spilled = self.spilled.load(Ordering::SeqCst);
        stats.bytes_moved_out = self.moved_out.load(Ordering::SeqCst);
        stats.bytes_moved_in = self.moved_in.load(Ordering::SeqCst);
        stats.bytes_defragmented = self.defragmented.load(Ordering::SeqCst);
        stats
    }
}
