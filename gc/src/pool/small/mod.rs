//! The slabs that are kept for small blocks, and which stream may reuse which of their free blocks.
//!
//! Note [Pending small blocks]: a free block that nothing uses is in the *clean* list. One that
//! only a single timeline still uses goes to a list for that timeline, where the timeline's stream
//! finds it in O(1). One that several timelines use is *set aside* with its uses.
//!
//! A pending block merges only with blocks that wait for the same point, so it never holds back
//! memory that would be free sooner. Only a request that finds nothing pays for moving completed
//! blocks to the clean list, and for merging as many others as it needs.

mod bins;
mod free_lists;
mod recent;

use std::sync::Arc;

use ebbtide_runtime_core::{Frontier, Point, Tick, Timeline};

use self::free_lists::{ASIDE, CLEAN, FreeLists, USED, WITHHELD};
use self::recent::Recent;
pub(super) use self::recent::SmallPlace;
use super::map::{BlockMap, BlockState};
use super::order::{Ordered, Pending};

const MAX_TIMELINE_LISTS: usize = 32;

pub(super) struct SmallBlocks {
    blocks: FreeLists,
    /// The recent blocks of each list, by its number.
    recent: Vec<Recent>,
    alignment: u64,
    /// The timelines that have a list. That of timeline `i` is list `i + 1`, and each block in it
    /// is marked with the tick of its last use.
    timelines: Vec<Arc<Timeline>>,
    /// The blocks that are set aside, with their uses. Each is marked with its index here.
    aside: Vec<(u32, Frontier)>,
}

impl SmallBlocks {
    pub(super) fn new(alignment: u64) -> Self {
        Self {
            blocks: FreeLists::new(),
            recent: vec![Recent::new(alignment)],
            alignment,
            timelines: Vec::new(),
            aside: Vec::new(),
        }
    }

    #[inline]
    fn list_of_timeline(&self, timeline: &Timeline) -> Option<u32> {
        let index = self.timelines.iter().position(|known| std::ptr::eq(&**known, timeline))?;
        Some(index as u32 + 1)
    }

    /// Gives a timeline a list, if one is empty or there is room for another.
    fn open_list(&mut self, timeline: &Arc<Timeline>) -> Option<u32> {
        let is_empty =
            |&list: &u32| self.blocks.is_empty(list) && self.recent[list as usize].is_empty();
        if let Some(list) = self.timeline_lists().find(is_empty) {
            self.timelines[list as usize - 1] = timeline.clone();
            return Some(list);
        }
        (self.timelines.len() < MAX_TIMELINE_LISTS).then(|| {
            self.timelines.push(timeline.clone());
            self.blocks.add_list();
            self.recent.push(Recent::new(self.alignment));
            self.timelines.len() as u32
        })
    }

    fn timeline_lists(&self) -> impl Iterator<Item = u32> + use<> {
        1..=self.timelines.len() as u32
    }

    /// Takes a block in O(1), from the list of the stream's own timeline or from the clean list.
    /// Returns it with its last use, if that may be unfinished.
    #[inline(always)]
    pub(super) fn take(
        &mut self,
        size: u32,
        stream: Option<&Timeline>,
    ) -> Option<(SmallPlace, Option<Point>)> {
        let own = stream.and_then(|timeline| self.list_of_timeline(timeline));
        let recent = self.recent[own.unwrap_or(CLEAN) as usize].take(size);
        recent.or_else(|| self.search_lists(size, own))
    }

    /// The rest of [`take`](Self::take). `own` is the stream's list.
    #[inline(never)]
    fn search_lists(&mut self, size: u32, own: Option<u32>) -> Option<(SmallPlace, Option<Point>)> {
        let attempt = |this: &mut Self| {
            own.into_iter().chain([CLEAN]).find_map(|list| this.take_from_list(list, size))
        };
        attempt(self).or_else(|| {
            self.merge_recent();
            attempt(self)
        })
    }

    fn take_from_list(&mut self, list: u32, size: u32) -> Option<(SmallPlace, Option<Point>)> {
        self.recent[list as usize].take(size).or_else(|| {
            let id = self.blocks.find(list, size)?;
            if list == CLEAN {
                return Some((self.carve(id, size, CLEAN, 0), None));
            }
            let mark = self.blocks.mark(id);
            let last_use = self.timelines[list as usize - 1].point(mark);
            Some((self.carve(id, size, list, mark), Some(last_use)))
        })
    }

    fn merge_recent(&mut self) {
        for (list, recent) in (0..).zip(&mut self.recent) {
            recent.drain(|spot, mark| self.blocks.free(spot.node, list, mark));
        }
    }

    /// Frees those records on the host that are empty, and would otherwise stay at their peak size.
    pub(super) fn free_records(&mut self) {
        self.blocks.free_nodes();
        self.aside.shrink_to_fit();
        self.recent.iter_mut().for_each(Recent::free_stacks);
    }

    #[inline]
    fn spot(&self, id: u32) -> SmallPlace {
        let node = self.blocks.node(id);
        SmallPlace { node: id, slab: node.slab, offset: node.offset }
    }

    /// Allocates the first `size` bytes of a free block, and files the rest in `list` with the mark
    /// `tick`.
    #[inline]
    fn carve(&mut self, id: u32, size: u32, list: u32, tick: Tick) -> SmallPlace {
        self.blocks.claim(id);
        if let Some(rest) = self.blocks.split(id, size) {
            self.blocks.file(rest, list, tick);
        }
        self.spot(id)
    }

    /// Frees an allocated block of `size`, and may take its `uses`. See
    /// Note [Pending small blocks].
    #[inline]
    pub(super) fn free(&mut self, spot: SmallPlace, size: u32, uses: &mut Frontier) {
        match self.list_for(uses) {
            Some((list, _)) if self.recent[list as usize].keep(spot, size, uses) => {}
            _ => self.free_node(spot.node, uses),
        }
    }

    /// The list for a free block that has these uses, and its mark there. There is none for a block
    /// that must be set aside.
    #[inline]
    fn list_for(&mut self, uses: &[Point]) -> Option<(u32, Tick)> {
        match uses {
            [] => Some((CLEAN, 0)),
            [only] => {
                let known = self.list_of_timeline(only.timeline());
                Some((known.or_else(|| self.open_list(only.timeline()))?, only.tick()))
            }
            _ => None,
        }
    }

    /// Frees an allocated block, and merges it with its neighbours at once.
    pub(super) fn free_node(&mut self, id: u32, uses: &[Point]) {
        if let Some((list, mark)) = self.list_for(uses) {
            return self.blocks.free(id, list, mark);
        }
        self.blocks.set_aside(id, self.aside.len() as Tick);
        self.aside.push((id, uses.iter().cloned().collect()));
    }

    /// Makes any free block allocated, and returns its uses.
    fn claim(&mut self, id: u32) -> Frontier {
        let list = self.blocks.list_of(id);
        let mark = self.blocks.mark(id);
        self.blocks.claim(id);
        match list {
            CLEAN => Frontier::new(),
            ASIDE => {
                let (_, uses) = self.aside.swap_remove(mark as usize);
                if let Some(&(moved, _)) = self.aside.get(mark as usize) {
                    self.blocks.set_aside(moved, mark);
                }
                uses
            }
            list => self.timelines[list as usize - 1].point(mark).into(),
        }
    }

    /// Moves blocks whose uses have completed to the clean list, and counts the others.
    pub(super) fn settle(&mut self, pending: &mut Pending) {
        self.merge_recent();
        let mut done = Vec::new();
        for (list, timeline) in self.timeline_lists().zip(&self.timelines) {
            let mut earliest = Tick::MAX;
            for id in self.blocks.members(list) {
                if timeline.is_complete(self.blocks.mark(id)) {
                    done.push(id);
                } else {
                    earliest = earliest.min(self.blocks.mark(id));
                    pending.blocks += 1;
                    pending.bytes += u64::from(self.blocks.node(id).size);
                }
            }
            if earliest != Tick::MAX {
                pending.add(0, &[timeline.point(earliest)]);
            }
        }
        for (id, uses) in &mut self.aside {
            uses.prune();
            match uses.is_empty() {
                true => done.push(*id),
                false => pending.add(self.blocks.node(*id).size.into(), uses),
            }
        }
        for id in done {
            self.claim(id);
            self.free_node(id, &[]);
        }
    }

    /// Takes a block that nothing uses, if any is large enough.
    pub(super) fn take_clean(&mut self, size: u32) -> Option<SmallPlace> {
        self.blocks.find_thoroughly(CLEAN, size).map(|id| self.carve(id, size, CLEAN, 0))
    }

    /// Takes a block if any run of adjacent free blocks that the stream may use is large enough.
    pub(super) fn take_thoroughly(
        &mut self,
        size: u32,
        order: &Ordered,
    ) -> Option<(SmallPlace, Frontier)> {
        if let Some(spot) = self.take_clean(size) {
            return Some((spot, Frontier::new()));
        }
        let listed = self.timeline_lists().flat_map(|list| self.blocks.members(list));
        let mut pending = listed.chain(self.aside.iter().map(|&(id, _)| id));
        let first = pending.find_map(|id| self.run_around(id, size, order))?;
        drop(pending);

        let mut inherited = self.claim(first);
        let mut last_uses = inherited.clone();
        while self.blocks.node(first).size < size {
            last_uses = self.claim(self.blocks.node(first).right);
            inherited.join(&last_uses);
            self.blocks.absorb_right(first);
        }
        if let Some(rest) = self.blocks.split(first, size) {
            self.free_node(rest, &last_uses);
        }
        Some((self.spot(first), inherited))
    }

    /// Looks at the run of adjacent free blocks that the request may use and whose first pending
    /// block is `id`. Returns the run's first block, if the run has `size` bytes.
    fn run_around(&self, id: u32, size: u32, order: &Ordered) -> Option<u32> {
        let left = self.blocks.node(id).left;
        let first = if self.blocks.list_of(left) == CLEAN { left } else { id };
        if !self.is_usable(id, order) || self.is_usable(self.blocks.node(first).left, order) {
            return None;
        }
        let mut block = first;
        let mut found = 0;
        while found < size && self.is_usable(block, order) {
            found += self.blocks.node(block).size;
            block = self.blocks.node(block).right;
        }
        (found >= size).then_some(first)
    }

    fn is_usable(&self, id: u32, order: &Ordered) -> bool {
        match self.blocks.list_of(id) {
            CLEAN => true,
            ASIDE => order.follows_all(&self.aside[self.blocks.mark(id) as usize].1),
            list => (self.timelines.get(list as usize - 1))
                .is_some_and(|timeline| order.follows(&timeline.point(self.blocks.mark(id)))),
        }
    }

    /// Extends `uses` by those of every free block.
    pub(super) fn all_uses(&self, uses: &mut Frontier) {
        for (list, timeline) in self.timeline_lists().zip(&self.timelines) {
            let marks = self.blocks.members(list).map(|id| self.blocks.mark(id));
            let marks = marks.chain(self.recent[list as usize].last_mark());
            marks.for_each(|tick| uses.raise(timeline, tick));
        }
        self.aside.iter().for_each(|(_, aside)| uses.join(aside));
    }
}

/// The operations on whole slabs, each of which is named by its first node. All but `add_slab` see
/// the blocks as they were at the last `settle`.
impl SmallBlocks {
    /// Adds a slab, all of which is free, and returns its first node.
    pub(super) fn add_slab(&mut self, slab: u32, size: u32) -> u32 {
        let first = self.blocks.add_slab(slab, size);
        self.blocks.file(first, CLEAN, 0);
        first
    }

    /// Takes `size` bytes from the start of a clean block. The rest of that block stays free.
    pub(super) fn take_from(&mut self, id: u32, size: u32) -> SmallPlace {
        self.carve(id, size, CLEAN, 0)
    }

    /// The block after this one in its slab.
    pub(super) fn next(&self, spot: SmallPlace) -> u32 {
        self.blocks.node(spot.node).right
    }

    /// Whether a slab is wholly free, and nothing uses it.
    pub(super) fn is_idle(&self, first: u32) -> bool {
        self.blocks.is_idle(first)
    }

    /// Forgets an idle slab.
    pub(super) fn remove_slab(&mut self, first: u32) {
        self.blocks.remove_slab(first);
    }

    pub(super) fn largest_idle(&self) -> u64 {
        self.blocks.largest(CLEAN).into()
    }

    /// Takes a slab's clean blocks off their list, until `free_node` is given each.
    pub(super) fn withhold(&mut self, first: u32) -> Vec<u32> {
        let clean: Vec<_> =
            self.blocks.blocks(first).filter(|&id| self.blocks.list_of(id) == CLEAN).collect();
        clean.iter().for_each(|&id| self.blocks.withhold(id));
        clean
    }

    /// Whether an evacuation has taken any of a slab's blocks off their list.
    pub(super) fn has_withheld_blocks(&self, first: u32) -> bool {
        self.blocks.blocks(first).any(|id| self.blocks.list_of(id) == WITHHELD)
    }

    pub(super) fn map(&self, first: u32) -> Vec<BlockMap> {
        let describe = |id| {
            let node = self.blocks.node(id);
            let state = match node.list {
                USED => BlockState::Live,
                CLEAN | WITHHELD => BlockState::Free,
                _ => BlockState::Pending,
            };
            BlockMap { offset: node.offset.into(), size: node.size.into(), state }
        };
        self.blocks.blocks(first).map(describe).collect()
    }
}
