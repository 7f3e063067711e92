//! A picture of a pool's slabs.

use super::arena::Arena;
use super::fit::{CLEAN, PLUGGED, USED};
use super::state::State;
use super::{Pool, SlabSource};

/// One slab, as it was at one moment.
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
    /// Anyone may have it.
    Free,
}

impl SlabMap {
    /// The bytes of its blocks that are in this state.
    pub fn bytes(&self, state: BlockState) -> u64 {
        self.blocks.iter().filter(|block| block.state == state).map(|block| block.size).sum()
    }
}

impl Arena {
    fn map(&self, first: u32) -> Vec<BlockMap> {
        let describe = |id| {
            let node = self.fit.node(id);
            let state = match node.list {
                USED => BlockState::Live,
                CLEAN | PLUGGED => BlockState::Free,
                _ => BlockState::Pending,
            };
            BlockMap { offset: node.offset.into(), size: node.size.into(), state }
        };
        self.fit.blocks(first).map(describe).collect()
    }
}

impl<S: Copy> State<S> {
    fn map(&self) -> Vec<SlabMap> {
        let mut whole = vec![BlockState::Live; self.slabs.len()];
        for (slab, uses) in &self.large {
            whole[*slab as usize] =
                if uses.is_empty() { BlockState::Free } else { BlockState::Pending };
        }
        let slabs = (0..).zip(&self.slabs).zip(whole).filter_map(|((id, slab), state)| {
            let (size, first) = slab.as_ref().map(|slab| (slab.size, slab.first))?;
            let own = || vec![BlockMap { offset: 0, size, state }];
            Some(SlabMap { id, size, blocks: first.map_or_else(own, |it| self.arena.map(it)) })
        });
        slabs.collect()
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
}
