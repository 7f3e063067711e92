//! Which stream may reuse which free block of the shared slabs.
//!
//! Note [Lanes]: a block that only one timeline still uses goes to that timeline's lane, where its
//! stream finds it in O(1). Other pending blocks are set aside. A pending block merges only with
//! blocks of the same point, so that it never holds back memory that would be free sooner. Only a
//! request that finds nothing pays for moving completed blocks to the clean list, and for merging
//! as many others as it needs.

use std::sync::Arc;

use ebbtide_runtime_core::{Frontier, Point, Tick, Timeline};

use super::fit::{ASIDE, CLEAN, Fit};
use super::{Ordered, Pending};

const MAX_LANES: usize = 32;

pub(super) struct Arena {
    pub(super) fit: Fit,
    /// Lane `i` is list `i + 1`, and marks its blocks with their ticks.
    lanes: Vec<Arc<Timeline>>,
    /// These blocks are marked with their index here.
    aside: Vec<(u32, Frontier)>,
}

impl Arena {
    pub(super) fn new() -> Self {
        Self { fit: Fit::new(), lanes: Vec::new(), aside: Vec::new() }
    }

    #[inline]
    fn lane_of(&self, timeline: &Timeline) -> Option<u32> {
        let index = self.lanes.iter().position(|lane| std::ptr::eq(&**lane, timeline))?;
        Some(index as u32 + 1)
    }

    fn open_lane(&mut self, timeline: &Arc<Timeline>) -> Option<u32> {
        if let Some(list) = self.lane_lists().find(|&list| self.fit.is_empty(list)) {
            self.lanes[list as usize - 1] = timeline.clone();
            return Some(list);
        }
        (self.lanes.len() < MAX_LANES).then(|| {
            self.lanes.push(timeline.clone());
            self.fit.add_list();
            self.lanes.len() as u32
        })
    }

    fn lane_lists(&self) -> impl Iterator<Item = u32> + use<> {
        1..=self.lanes.len() as u32
    }

    /// Takes a block in O(1), from the stream's own lane or the clean list, and extends `inherited`
    /// by the uses that it still has.
    #[inline]
    pub(super) fn take(
        &mut self,
        size: u32,
        stream: Option<&Timeline>,
        inherited: &mut Frontier,
    ) -> Option<u32> {
        if let Some(list) = stream.and_then(|timeline| self.lane_of(timeline))
            && let Some(id) = self.fit.find(list, size)
        {
            let tick = self.fit.mark(id);
            inherited.raise(&self.lanes[list as usize - 1], tick);
            return Some(self.carve(id, size, list, tick));
        }
        self.fit.find(CLEAN, size).map(|id| self.carve(id, size, CLEAN, 0))
    }

    #[inline]
    fn carve(&mut self, id: u32, size: u32, list: u32, tick: Tick) -> u32 {
        self.fit.claim(id);
        if let Some(rest) = self.fit.split(id, size) {
            self.fit.file(rest, list, tick);
        }
        id
    }

    /// Frees an allocated block. See Note [Lanes].
    #[inline]
    pub(super) fn free(&mut self, id: u32, uses: &[Point]) {
        match uses {
            [] => self.fit.free(id, CLEAN, 0),
            _ => self.free_pending(id, uses),
        }
    }

    fn free_pending(&mut self, id: u32, uses: &[Point]) {
        if let [only] = uses
            && let Some(list) =
                self.lane_of(only.timeline()).or_else(|| self.open_lane(only.timeline()))
        {
            return self.fit.free(id, list, only.tick());
        }
        self.fit.set_aside(id, self.aside.len() as Tick);
        self.aside.push((id, uses.iter().cloned().collect()));
    }

    /// Makes any free block allocated, and returns its uses.
    fn claim(&mut self, id: u32) -> Frontier {
        let (list, mark) = (self.fit.list_of(id), self.fit.mark(id));
        self.fit.claim(id);
        match list {
            CLEAN => Frontier::new(),
            ASIDE => {
                let (_, uses) = self.aside.swap_remove(mark as usize);
                if let Some(&(moved, _)) = self.aside.get(mark as usize) {
                    self.fit.set_aside(moved, mark);
                }
                uses
            }
            lane => self.lanes[lane as usize - 1].point(mark).into(),
        }
    }

    /// Moves blocks whose uses have completed to the clean list, and counts the others.
    pub(super) fn settle(&mut self, pending: &mut Pending) {
        let mut done = Vec::new();
        for (list, timeline) in self.lane_lists().zip(&self.lanes) {
            let mut earliest = Tick::MAX;
            for id in self.fit.members(list) {
                if timeline.is_complete(self.fit.mark(id)) {
                    done.push(id);
                } else {
                    earliest = earliest.min(self.fit.mark(id));
                    pending.blocks += 1;
                    pending.bytes += u64::from(self.fit.node(id).size);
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
                false => pending.add(self.fit.node(*id).size.into(), uses),
            }
        }
        for id in done {
            self.claim(id);
            self.free(id, &[]);
        }
    }

    /// Takes a block that nothing uses, if any is large enough.
    pub(super) fn take_clean(&mut self, size: u32) -> Option<u32> {
        self.fit.find_thoroughly(CLEAN, size).map(|id| self.carve(id, size, CLEAN, 0))
    }

    /// Takes a block if any run of adjacent free blocks that the stream may use is large enough.
    pub(super) fn take_thoroughly(
        &mut self,
        size: u32,
        order: &Ordered,
    ) -> Option<(u32, Frontier)> {
        if let Some(id) = self.take_clean(size) {
            return Some((id, Frontier::new()));
        }
        let in_lanes = self.lane_lists().flat_map(|list| self.fit.members(list));
        let mut pending = in_lanes.chain(self.aside.iter().map(|&(id, _)| id));
        let first = pending.find_map(|id| self.run_around(id, size, order))?;
        drop(pending);

        let mut inherited = self.claim(first);
        let mut last_uses = inherited.clone();
        while self.fit.node(first).size < size {
            last_uses = self.claim(self.fit.node(first).right);
            inherited.join(&last_uses);
            self.fit.absorb_right(first);
        }
        if let Some(rest) = self.fit.split(first, size) {
            self.free(rest, &last_uses);
        }
        Some((first, inherited))
    }

    /// The start of the usable run whose first pending block is `id`, if the run has `size` bytes.
    fn run_around(&self, id: u32, size: u32, order: &Ordered) -> Option<u32> {
        let left = self.fit.node(id).left;
        let first = if self.fit.list_of(left) == CLEAN { left } else { id };
        if !self.is_usable(id, order) || self.is_usable(self.fit.node(first).left, order) {
            return None;
        }
        let (mut block, mut found) = (first, 0);
        while found < size && self.is_usable(block, order) {
            found += self.fit.node(block).size;
            block = self.fit.node(block).right;
        }
        (found >= size).then_some(first)
    }

    fn is_usable(&self, id: u32, order: &Ordered) -> bool {
        match self.fit.list_of(id) {
            CLEAN => true,
            ASIDE => order.follows_all(&self.aside[self.fit.mark(id) as usize].1),
            list => (self.lanes.get(list as usize - 1))
                .is_some_and(|lane| order.follows(&lane.point(self.fit.mark(id)))),
        }
    }

    /// Extends `uses` by those of every free block.
    pub(super) fn all_uses(&self, uses: &mut Frontier) {
        for (list, timeline) in self.lane_lists().zip(&self.lanes) {
            self.fit.members(list).for_each(|id| uses.raise(timeline, self.fit.mark(id)));
        }
        self.aside.iter().for_each(|(_, aside)| uses.join(aside));
    }
}
