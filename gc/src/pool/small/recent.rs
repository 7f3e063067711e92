//! Small blocks that were freed lately, kept whole for the next request of the same size.
//!
//! Merging a freed block reads its node and both its neighbours, and in a large pool each of those
//! reads is a cache miss. A block that waits here costs none. The free lists still take such a
//! block for allocated, so the pool merges all of them before it gives up on a request or reports
//! its statistics.
//!
//! Each of the free lists has its own recent blocks. A pending one keeps the very point that it was
//! freed with, and hands that to its next owner, so no reference count changes.

use ebbtide_runtime_core::{Frontier, Point, Tick};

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
    stacks: Vec<Vec<(SmallPlace, Option<Point>)>>,
    count: usize,
}

impl Recent {
    pub(super) fn new(alignment: u64) -> Self {
        Self { shift: alignment.ilog2(), stacks: Vec::new(), count: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Keeps a block and takes its one use, if it has any. Returns whether there was room for it.
    #[inline]
    pub(super) fn keep(&mut self, spot: SmallPlace, size: u32, uses: &mut Frontier) -> bool {
        let index = (size >> self.shift) as usize;
        if index >= SIZES {
            return false;
        } else if index >= self.stacks.len() {
            self.stacks.resize_with(index + 1, Vec::new);
        }
        let stack = &mut self.stacks[index];
        let has_room = stack.len() < DEPTH;
        if has_room {
            stack.push((spot, uses.pop()));
            self.count += 1;
        }
        has_room
    }

    #[inline]
    pub(super) fn take(&mut self, size: u32) -> Option<(SmallPlace, Option<Point>)> {
        let kept = self.stacks.get_mut((size >> self.shift) as usize)?.pop()?;
        self.count -= 1;
        Some(kept)
    }

    /// Frees the stacks, if no block is kept. Each is as large as it has ever had to be, which for
    /// all sizes together may be a mebibyte.
    pub(super) fn free_stacks(&mut self) {
        if self.is_empty() {
            self.stacks = Vec::new();
        }
    }

    /// The highest mark of any kept block.
    pub(super) fn last_mark(&self) -> Option<Tick> {
        self.stacks
            .iter()
            .flatten()
            .filter_map(|(_, last_use)| last_use.as_ref().map(Point::tick))
            .max()
    }

    /// Gives every kept block to `each` with its mark, and forgets it.
    pub(super) fn drain(&mut self, mut each: impl FnMut(SmallPlace, Tick)) {
        if std::mem::take(&mut self.count) > 0 {
            let kept = self.stacks.iter_mut().flat_map(|stack| stack.drain(..));
            kept.for_each(|(spot, last_use)| each(spot, last_use.map_or(0, |it| it.tick())));
        }
    }
}
