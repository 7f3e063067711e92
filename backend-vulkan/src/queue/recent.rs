//! The launches that a batch has prepared lately, so that repeating one only has to record it.
//!
//! Everything that a prepared launch uses lasts as long as its batch: the kernel, the descriptor
//! set, the constants and any scratch memory. So it is valid again for the same kernel, grid and
//! arguments, until the batch is cleared.

use ebbtide_runtime_core::driver::Arg;
use ebbtide_runtime_core::kernel::Grid;

use super::command::PreparedLaunch;
use crate::kernel::VulkanKernel;
use crate::memory::VulkanSlab;

/// How many launches are remembered. That is enough for the step of a simple solver.
const REMEMBERED: usize = 4;

struct Entry {
    /// The kernel's address. The batch keeps the kernel, so no other can have it.
    kernel: usize,
    grid: Grid,
    args: Vec<Arg<VulkanSlab>>,
    prepared: PreparedLaunch,
}

#[derive(Default)]
pub(super) struct RecentLaunches {
    entries: Vec<Entry>,
    /// How many launches have been added since the last `clear`. Entries past that are stale, and
    /// are kept only for their memory.
    added: usize,
}

#[inline]
fn is_same(ours: &Arg<VulkanSlab>, theirs: &Arg<VulkanSlab>) -> bool {
    match (ours, theirs) {
        (Arg::Array(a, a_access), Arg::Array(b, b_access)) => {
            (a.offset, a.len, a.slab.serial, a_access) == (b.offset, b.len, b.slab.serial, b_access)
        }
        (Arg::Scalar(a), Arg::Scalar(b)) => a.bytes() == b.bytes(),
        _ => false,
    }
}

impl RecentLaunches {
    /// The prepared form of this launch, if it is among the recent ones.
    #[inline]
    pub(super) fn find(
        &self,
        kernel: &VulkanKernel,
        grid: Grid,
        args: &[Arg<VulkanSlab>],
    ) -> Option<&PreparedLaunch> {
        let is_it = |entry: &&Entry| {
            entry.kernel == std::ptr::from_ref(kernel).addr()
                && entry.grid == grid
                && entry.args.len() == args.len()
                && entry.args.iter().zip(args).all(|(ours, theirs)| is_same(ours, theirs))
        };
        self.entries.iter().take(self.added).find(is_it).map(|entry| &entry.prepared)
    }

    /// Remembers a launch, in place of the oldest.
    #[inline]
    pub(super) fn add(
        &mut self,
        kernel: &VulkanKernel,
        grid: Grid,
        args: &[Arg<VulkanSlab>],
        prepared: PreparedLaunch,
    ) {
        let kernel = std::ptr::from_ref(kernel).addr();
        match self.entries.get_mut(self.added % REMEMBERED) {
            Some(entry) => {
                entry.kernel = kernel;
                entry.grid = grid;
                args.clone_into(&mut entry.args);
                entry.prepared = prepared;
            }
            None => self.entries.push(Entry { kernel, grid, args: args.to_vec(), prepared }),
        }
        self.added += 1;
    }

    /// Forgets all launches, because their batch no longer keeps what they refer to.
    pub(super) fn clear(&mut self) {
        self.added = 0;
    }
}
