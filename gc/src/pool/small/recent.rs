//! Small blocks that were freed lately, kept whole for the next request of the same size.
//!
//! Merging a freed block reads its node and both its neighbours, and in a large pool each of those
//! reads is a cache miss. A block that waits here costs none. The free lists still take such a
//! block for allocated, so the pool merges all of them before it gives up on a request or reports
//! its statistics.
//!
//! Each of the free lists has its own recent blocks, which keep the marks that they would have there.

use ebbtide_runtime_core::Tick;

/// A block is kept only if its size is less than this many times the alignment.
const SIZES: usize = 512;
/// How many blocks of one size are kept.
const DEPTH: usize = 64;

/// Where a small block is.
#[derive(Clone, Copy)]
pub(in crate::pool) struct SmallPlace {
    pub(in crate::pool) node: u32,
    pub(in crate::pool) slab: u32,
    pub(in crate::pool) offset: u32,
}

pub(super) struct Recent {
    /// The logarithm of the pool's alignment.
    shift: u32,
    /// A stack for each size.
    stacks: Vec<Vec<(SmallPlace, Tick)>>,
    count: usize,
}

impl Recent {
    pub(super) fn new(alignment: u64) -> Self {
        Self { shift: alignment.ilog2(), stacks: Vec::new(), count: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Keeps a block, and says whether there was room for it.
    #[inline]
    pub(super) fn keep(&mut self, spot: SmallPlace, size: u32, mark: Tick) -> bool {
        let index = (size >> self.shift) as usize;
        if index >= SIZES {
            return false;
        } else if index >= self.stacks.len() {
            self.stacks.resize_with(index + 1, Vec::new);
        }
        let stack = &mut self.stacks[index];
        let has_room = stack.len() < DEPTH;
        if has_room {
            stack.push((spot, mark));
            self.count += 1;
        }
        has_room
    }

    #[inline]
    pub(super) fn take(&mut self, size: u32) -> Option<(SmallPlace, Tick)> {
        let kept = self.stacks.get_mut((size >> self.shift) as usize)?.pop()?;
        self.count -= 1;
        Some(kept)
    }

    /// The highest mark of any kept block.
    pub(super) fn last_mark(&self) -> Option<Tick> {
        self.stacks.iter().flatten().map(|&(_, mark)| mark).max()
    }

    /// Gives every kept block to `each`, and forgets it.
    pub(super) fn drain(&mut self, mut each: impl FnMut((SmallPlace, Tick))) {
        if std::mem::take(&mut self.count) > 0 {
            self.stacks.iter_mut().flat_map(|stack| stack.drain(..)).for_each(&mut each);
        }
    }
}
