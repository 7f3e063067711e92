//! Defragmenting: emptying the sections of a pool that have the fewest live bytes, so that their
//! memory can go back to the driver. A *section* is a plain slab, or a run of a growable slab's
//! pages.
//!
//! It runs when the user asks, and when an allocation fails although enough bytes are free.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use ebbtide_gc::{BlockMap, BlockState, Section};
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::sync::Ordering;
use ebbtide_runtime_core::{ErrorKind, Frontier, Result};

use super::candidates::Candidate;
use super::pending_move::PendingMove;
use crate::buffer::{Backing, Buffer};
use crate::runtime::{Handle, Space};

/// How many copies are in flight at once.
const BATCH: usize = 256;
/// The most passes of one defragmentation. A second pass may help, because emptying one section can
/// make room for another's buffers.
const PASSES: usize = 4;
/// A section smaller than this is a remnant of an earlier pass, and is merged into others even if
/// it is full.
const TINY_SECTION: u64 = 64 << 10;

/// What a pass is for.
#[derive(Clone, Copy)]
pub(super) enum Goal {
    /// The user has called `defragment`: empty every section that is worth it.
    Defragment,
    /// An allocation needs room now: either the pool must shrink by `shrink_by` bytes, or it must
    /// have `hole` adjacent free bytes.
    Room { shrink_by: u64, hole: u64 },
}

/// What a pass has done, and what was in its way.
pub(super) struct Pass<D: Driver> {
    /// The bytes of the buffers that have moved.
    pub(super) moved: u64,
    /// Whether it has begun to empty any section.
    pub(super) progressed: bool,
    /// The buffers whose work kept a section from being emptied.
    pub(super) busy: Vec<Candidate<D>>,
    /// Some sections may have stayed only because the pool had nowhere to put their buffers. These
    /// are the buffers of the one with the most free bytes.
    pub(super) unplaced: Vec<Candidate<D>>,
}

/// Candidates, by their slab and their offset in it.
type Addresses<D> = BTreeMap<(u32, u64), Candidate<D>>;

/// Removes and returns the candidates whose blocks start within `range` of `slab`.
fn take_within<D: Driver>(
    all: &mut Addresses<D>,
    slab: u32,
    range: &Range<u64>,
) -> Vec<Candidate<D>> {
    let within = all.extract_if((slab, range.start)..(slab, range.end), |_, _| true);
    within.map(|(_, candidate)| candidate).collect()
}

/// Finds the cheapest place for a hole of `size` bytes: among the runs of adjacent blocks that are
/// that long and can all be cleared, the one with the fewest live bytes. Returns the number of
/// those bytes, and the run's range.
fn cheapest_run(
    blocks: &[BlockMap],
    size: u64,
    can_clear: impl Fn(&BlockMap) -> bool,
) -> Option<(u64, Range<u64>)> {
    let live_in = |block: &BlockMap| if block.state == BlockState::Live { block.size } else { 0 };
    let mut best = None::<(u64, Range<u64>)>;
    for run in blocks.split(|block| !can_clear(block)) {
        let mut first = 0;
        let mut live = 0;
        for (last, block) in run.iter().enumerate() {
            let end = block.offset + block.size;
            live += live_in(block);
            while first < last && end - run[first + 1].offset >= size {
                live -= live_in(&run[first]);
                first += 1;
            }
            let range = run[first].offset..end;
            if end - range.start >= size && best.as_ref().is_none_or(|(least, _)| live < *least) {
                best = Some((live, range));
            }
        }
    }
    best
}

impl<D: Driver> Handle<D> {
    /// Compacts every space that its device can copy within, and returns how many bytes have moved.
    pub(crate) fn defragment(&self) -> Result<u64> {
        let mut moved = 0;
        for space in self.spaces().filter(|space| space.is_movable()) {
            self.check_usable(space.id.device)?;
            space.collector.expedite()?;
            // Busy buffers cannot move, so first let the work issued so far finish, unless it is
            // stalled. That wait must happen without the move lock.
            let mut earlier = space.pool.pending();
            let move_guard = self.move_lock.acquire(&self.workers)?;
            space.candidates().iter().for_each(|candidate| earlier.join(&candidate.uses));
            drop(move_guard);
            self.stalls.wait_unless_stalled(&earlier)?;
            space.pool.trim();

            let move_guard = self.move_lock.acquire(&self.workers)?;
            moved += move_guard.run(|| self.compact_fully(space))?;
            drop(move_guard);
            self.stalls.wait_unless_stalled(&space.pool.pending())?;
        }
        self.trim()?;
        Ok(moved)
    }

    /// Compacts a space for as long as that shrinks it, and returns how many bytes have moved. The
    /// caller must hold the move lock.
    fn compact_fully(&self, space: &Space<D>) -> Result<u64> {
        let mut moved = 0;
        let mut unplaced = Vec::new();
        for _ in 0..PASSES {
            let reserved = space.pool.stats().bytes_reserved;
            let pass = self.compact(space, Goal::Defragment)?;
            moved += pass.moved;
            unplaced = pass.unplaced;
            if space.pool.stats().bytes_reserved >= reserved {
                break;
            }
        }
        if unplaced.is_empty() || !space.has_spill_space {
            return Ok(moved);
        }
        match self.repack_through_host(space, &unplaced) {
            // Another thread has taken the room. The buffers that are left on the host are restored
            // at their next use.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(moved),
            repacked => Ok(moved + repacked?),
        }
    }

    /// Defragments a full pool whose holes fit no live block, where nothing can move until one
    /// section has been emptied. It spills `candidates`, which are that section's buffers, compacts
    /// the rest, and restores them. Any that no longer fit are restored at their next use.
    ///
    /// Returns how many bytes have moved. The caller must hold the move lock.
    pub(super) fn repack_through_host(
        &self,
        space: &Space<D>,
        candidates: &[Candidate<D>],
    ) -> Result<u64> {
        let compacted = self.spill(candidates).and_then(|()| {
            space.pool.trim();
            self.compact(space, Goal::Room { shrink_by: u64::MAX, hole: u64::MAX })
        });
        let mut moved = 0;
        for Candidate { buffer, .. } in candidates.iter().filter(|it| it.buffer.lock().is_spilled())
        {
            buffer.return_to(space.pool.allocate(buffer.len, None)?.0)?;
            buffer.free_host_copy();
            space.move_stats.defragmented.fetch_add(buffer.len, Ordering::SeqCst);
            moved += buffer.len;
        }
        space.pool.trim();
        match compacted {
            // If the host had no room, let the allocation fail with its own error, which says more
            // than one about the host's memory.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(moved),
            pass => Ok(moved + pass?.moved),
        }
    }

    /// Makes one pass over the sections, from the fewest live bytes to the most, and empties those
    /// that help towards `goal`. The caller must hold the move lock.
    pub(super) fn compact(&self, space: &Space<D>, goal: Goal) -> Result<Pass<D>> {
        let mut all = space.candidates_by_address();
        let sections = space.pool.sections();
        let reserved: u64 = sections.iter().map(Section::size).sum();
        let around_pins = |section: &Section| {
            let candidate = |block: &BlockMap| all.get(&(section.slab, block.offset));
            section.clone().around(|block| candidate(block).is_some_and(|it| it.pinned))
        };
        let mut movable: Vec<_> = sections.iter().flat_map(around_pins).collect();
        movable.sort_by_cached_key(|section| section.bytes(BlockState::Live));

        let mut pass = Pass { moved: 0, progressed: false, busy: Vec::new(), unplaced: Vec::new() };
        let mut unplaced_spare = 0;
        for section in &movable {
            let candidates = take_within(&mut all, section.slab, &section.range);
            let live: u64 = candidates.iter().map(|candidate| candidate.size).sum();
            let spare = section.size().saturating_sub(live);
            let worth_it = match goal {
                Goal::Defragment => spare >= section.size() / 16 || section.size() < TINY_SECTION,
                Goal::Room { .. } => spare > 0,
            };
            if candidates.is_empty() || !worth_it {
                continue;
            }
            // A buffer that is only being read can move, but its old block is free only when the
            // readers have finished. That is too late for an allocation.
            let in_the_way = |candidate: &Candidate<D>| match goal {
                Goal::Defragment => {
                    candidate.being_written
                        || candidate.uses.iter().any(|it| self.stalls.is_stalled(it))
                }
                Goal::Room { .. } => !candidate.uses.is_empty(),
            };
            if candidates.iter().any(in_the_way) {
                pass.busy.extend(candidates.into_iter().filter(in_the_way));
                continue;
            }
            let Some(moved) = self.evacuate(space, &candidates, &section.range, goal)? else {
                // Spilling the candidates empties the section only if it has no other live or
                // pending block.
                let all_known = section.size() - section.bytes(BlockState::Free) == live;
                // If no allocation needs the room, only a plain slab that is mostly free, and whose
                // buffers are idle, is worth a trip through the host.
                let worth_the_host = matches!(goal, Goal::Room { .. })
                    || (!section.growable
                        && spare > live
                        && candidates.iter().all(|it| it.uses.is_empty()));
                if all_known && worth_the_host && spare > unplaced_spare {
                    unplaced_spare = spare;
                    pass.unplaced = candidates;
                }
                continue;
            };
            pass.progressed = true;
            pass.moved += moved.iter().map(|buffer| buffer.len).sum::<u64>();
            all.extend(
                moved.into_iter().filter_map(Candidate::of).map(|it| ((it.slab, it.offset), it)),
            );
            if let Goal::Room { shrink_by, .. } = goal
                && reserved.saturating_sub(space.pool.stats().bytes_reserved) >= shrink_by
            {
                break;
            }
        }
        if let Goal::Room { hole, .. } = goal
            && !pass.progressed
        {
            pass.progressed = self.open_hole(space, &sections, hole, goal)?;
        }
        Ok(pass)
    }

    /// Clears `size` adjacent bytes within a plain slab, and returns whether it found a place to
    /// begin. This helps when a slab is too large to be emptied, and so is large enough to hold the
    /// request.
    fn open_hole(
        &self,
        space: &Space<D>,
        sections: &[Section],
        size: u64,
        goal: Goal,
    ) -> Result<bool> {
        let large_enough =
            sections.iter().filter(|it| !it.growable && !it.small && it.size() > size);
        if large_enough.clone().next().is_none() {
            return Ok(false);
        }
        let mut all = space.candidates_by_address();
        let runs = large_enough.filter_map(|section| {
            let can_clear = |block: &BlockMap| {
                let candidate = all.get(&(section.slab, block.offset));
                block.state == BlockState::Free
                    || candidate.is_some_and(|it| !it.pinned && it.uses.is_empty())
            };
            Some((section.slab, cheapest_run(&section.blocks, size, can_clear)?))
        });
        let Some((slab, (_, range))) = runs.min_by_key(|(_, (live, _))| *live) else {
            return Ok(false);
        };
        let candidates = take_within(&mut all, slab, &range);
        Ok(self.evacuate(space, &candidates, &range, goal)?.is_some())
    }

    /// Moves `candidates`, which are all the buffers that start in `range` of their slab, out of
    /// that range. Returns the buffers that have moved, or `None` if the pool has no places for
    /// them.
    fn evacuate(
        &self,
        space: &Space<D>,
        candidates: &[Candidate<D>],
        range: &Range<u64>,
        goal: Goal,
    ) -> Result<Option<Vec<Arc<Buffer<D>>>>> {
        let Some(slab) = candidates.first().map(|candidate| candidate.slab) else {
            return Ok(None);
        };
        let sizes: Vec<_> = candidates.iter().map(|candidate| candidate.size).collect();
        let Some((mut evacuation, new_blocks)) =
            space.pool.evacuate_range(slab, range.clone(), &sizes)?
        else {
            return Ok(None);
        };
        let mut moves = candidates.iter().zip(new_blocks);
        let mut moved = Vec::new();
        let result = (|| {
            while moves.len() > 0 {
                let batch =
                    moves.by_ref().take(BATCH).map(|(Candidate { buffer, .. }, new_block)| {
                        PendingMove::start(buffer, space.id, new_block)
                            .map(|pending_move| (buffer, pending_move))
                    });
                for (buffer, pending_move) in batch.collect::<Result<Vec<_>>>()? {
                    let Some((mut state, new_block)) = pending_move.finish()? else {
                        buffer.lock().move_requested |= matches!(goal, Goal::Room { .. });
                        continue;
                    };
                    let (old, uses) = state.replace_block(new_block, Backing::Pooled);
                    drop(state);
                    evacuation.leave(old, uses);
                    space.move_stats.defragmented.fetch_add(buffer.len, Ordering::SeqCst);
                    moved.push(Arc::clone(buffer));
                }
            }
            Ok(())
        })();
        // After an error, free the new blocks of the moves that never began.
        moves.for_each(|(_, new_block)| new_block.free(Frontier::new()));
        drop(evacuation);
        result.map(|()| Some(moved))
    }
}

impl<D: Driver> Space<D> {
    fn candidates_by_address(&self) -> Addresses<D> {
        self.candidates().into_iter().map(|it| ((it.slab, it.offset), it)).collect()
    }
}
