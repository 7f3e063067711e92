//! A picture of a pool's slabs.

use std::ops::Range;

use super::extent::Extent;
use super::state::{Kind, State};
use super::{Pool, SlabSource};

/// How many pages a [`Section`] of a growable slab has, unless its last block needs more.
const SECTION_PAGES: u64 = 64;

/// One slab, as it was at one moment.
///
/// Of a growable slab it shows only the committed pages, as if there were no gaps between them. So
/// where pages before a block have been released, its offset here is less than its real one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SlabMap {
    /// Tells it from the pool's other slabs. A later slab may get the same number.
    pub id: u32,
    /// Its bytes.
    pub size: u64,
    /// Its blocks, in order and without gaps.
    pub blocks: Vec<BlockMap>,
}

/// One block of a [`SlabMap`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockMap {
    /// Where in the slab it starts.
    pub offset: u64,
    /// Its bytes.
    pub size: u64,
    /// What it is used for.
    pub state: BlockState,
}

/// What a block is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BlockState {
    /// It is allocated, or a collector still has it.
    Live,
    /// It has been freed, and unfinished work may still use it.
    Pending,
    /// It has been freed, and no work uses it.
    Free,
}

impl SlabMap {
    /// The bytes of its blocks that are in this state.
    pub fn bytes(&self, state: BlockState) -> u64 {
        bytes_of(&self.blocks, state)
    }
}

/// A part of a pool that can go back to the source once its blocks have moved: a plain slab, or
/// adjacent committed pages of a growable one. No block lies across two sections.
#[derive(Clone, Debug)]
pub struct Section {
    /// The id of its slab.
    pub slab: u32,
    /// Its bytes in that slab.
    pub range: Range<u64>,
    /// Whether the slab is growable.
    pub growable: bool,
    /// Whether the slab is one for small blocks, which can be emptied only as a whole.
    pub small: bool,
    /// Its blocks, in order, with their offsets in the slab.
    pub blocks: Vec<BlockMap>,
}

impl Section {
    /// Its bytes.
    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// The bytes of its blocks that are in this state.
    pub fn bytes(&self, state: BlockState) -> u64 {
        bytes_of(&self.blocks, state)
    }

    /// The parts of the section that can go back to the source although the blocks that `stays`
    /// accepts cannot move. Such a block keeps all of a plain slab, but only its own pages of a
    /// growable one.
    pub fn around(self, stays: impl Fn(&BlockMap) -> bool) -> Vec<Self> {
        if !self.growable {
            return if self.blocks.iter().any(stays) { Vec::new() } else { vec![self] };
        }
        let part = |blocks: &[BlockMap]| {
            let first = blocks.first()?;
            let last = blocks.last()?;
            let range = first.offset..last.offset + last.size;
            Some(Self { range, blocks: blocks.to_vec(), ..self })
        };
        self.blocks.split(stays).filter_map(part).collect()
    }
}

pub(super) fn bytes_of(blocks: &[BlockMap], state: BlockState) -> u64 {
    blocks.iter().filter(|block| block.state == state).map(|block| block.size).sum()
}

impl<S: Copy> State<S> {
    /// The blocks in `window` as of the last `settle`. No block may lie across an end of the
    /// window. Pages that are not committed are left out.
    pub(super) fn blocks_in(&self, window: Extent) -> Vec<BlockMap> {
        if let Kind::Small { first_node } = self.slab(window.slab).kind {
            return self.small.map(first_node);
        }
        let live = self.large.live_in(window).map(|it| (it, Some(BlockState::Live)));
        let pending = self.large.in_flight_in(window).map(|it| (it.0, Some(BlockState::Pending)));
        let gaps = self.uncommitted.within(window).chain([Extent::new(window.after(), 0)]);
        let mut known: Vec<_> = live.chain(pending).chain(gaps.map(|it| (it, None))).collect();
        known.sort_by_key(|(extent, _)| extent.start);

        let mut blocks = Vec::new();
        let mut offset = window.start;
        for (extent, state) in known {
            if offset < extent.start {
                let size = extent.start - offset;
                blocks.push(BlockMap { offset, size, state: BlockState::Free });
            }
            let block = |state| BlockMap { offset: extent.start, size: extent.len(), state };
            blocks.extend(state.map(block));
            offset = extent.end;
        }
        blocks
    }

    fn map(&self) -> Vec<SlabMap> {
        let close_up = |(whole, _): (Extent, Kind)| {
            let mut blocks = self.blocks_in(whole);
            let mut size = 0;
            for block in &mut blocks {
                block.offset = size;
                size += block.size;
            }
            SlabMap { id: whole.slab, size, blocks }
        };
        self.all_slabs().map(close_up).filter(|slab| slab.size > 0).collect()
    }

    fn sections(&self, page: u64) -> Vec<Section> {
        let mut sections = Vec::<Section>::new();
        for (Extent { slab, .. }, kind) in self.all_slabs() {
            let growable = kind == Kind::Growable;
            let small = matches!(kind, Kind::Small { .. });
            for block in self.blocks_in(Extent::new((slab, 0), self.slab(slab).size)) {
                let range = block.offset..block.offset + block.size;
                let continues = |section: &&mut Section| {
                    let is_full = growable && section.size() >= SECTION_PAGES * page;
                    (section.slab, section.range.end) == (slab, range.start)
                        && !(is_full && block.state == BlockState::Live)
                };
                match sections.last_mut().filter(continues) {
                    Some(section) => {
                        section.range.end = range.end;
                        section.blocks.push(block);
                    }
                    None => {
                        sections.push(Section { slab, range, growable, small, blocks: vec![block] })
                    }
                }
            }
        }
        sections
    }
}

impl<S: SlabSource> Pool<S> {
    /// Every slab with its blocks. It takes time, under the pool's lock, for each block.
    pub fn slabs(&self) -> Vec<SlabMap> {
        self.refresh();
        let mut state = self.state.lock();
        state.settle();
        state.map()
    }

    /// Like [`slabs`](Self::slabs), in parts that are small enough to be emptied one at a time.
    #[doc(hidden)]
    pub fn sections(&self) -> Vec<Section> {
        self.refresh();
        let mut state = self.state.lock();
        state.settle();
        state.sections(self.page.unwrap_or(1))
    }
}
