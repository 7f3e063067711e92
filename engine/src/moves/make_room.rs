//! Acting on a shortage: gathering the facts, and carrying out the [`Action`] that they call for.
//!
//! Note [Move requests]: a buffer that always has work in flight could never move. So an allocation
//! that is waiting to move one sets its `move_requested` flag. The next command on that buffer then
//! lets the earlier ones finish, and queues for the move lock, before it is issued. That leaves the
//! buffer idle for long enough to give the allocation its chance.

use std::collections::{BTreeMap, HashSet};
use std::mem;
use std::sync::Arc;

use ebbtide_gc::Shortage;
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::{Bytes, Error, Point, Result, error};

use super::candidates::Candidate;
use super::compact::Goal;
use super::decide::{Action, Reason, Situation};
use super::spill::Choice;
use crate::buffer::Buffer;
use crate::runtime::{Handle, Space};

/// What one allocation may still spend, so that it ends even while other threads compete with it.
pub(super) struct Budget {
    /// How many more times it may wait for work in preference to a move.
    pub(super) brief_waits: u32,
    /// How many more times it may sleep because of an [`Obstacle::UnlistedBlock`].
    pub(super) polls: u32,
    pub(super) may_repack_through_host: bool,
}

/// Why an attempt has ended without its memory, so that the move lock is released.
pub(super) enum Obstacle {
    /// No move helps now. The shortage goes to `Runtime::reclaim`, which waits for the work that it
    /// names, or fails.
    Final(Box<Shortage>),
    /// The completion of any of these points may help, and is worth a brief wait.
    Work(Vec<Point>),
    /// A live block belongs to none of the candidates. Another thread is about to make it a buffer
    /// or to free it, and there is no point to wait for, so the caller polls.
    UnlistedBlock(Box<Shortage>),
}

impl From<Error> for Obstacle {
    fn from(error: Error) -> Self {
        Self::Final(error.into())
    }
}

impl<D: Driver> Space<D> {
    /// Whether the pinned buffers among `candidates` leave no room for `size` bytes under `limit`,
    /// either between them in their slabs or in new memory.
    fn is_pinned_against(&self, candidates: &[Candidate<D>], size: u64, limit: u64) -> bool {
        let pinned = candidates.iter().filter(|candidate| candidate.pinned);
        let pinned: BTreeMap<_, _> = pinned.map(|it| ((it.slab, it.offset), it.size)).collect();
        if pinned.is_empty() {
            return false;
        }
        // Count the memory that cannot go back to the driver. A pinned block keeps all of a plain
        // slab, but only its own pages of a growable one.
        let mut kept = 0;
        for section in self.pool.sections() {
            let within = (section.slab, section.range.start)..(section.slab, section.range.end);
            let pins: Vec<_> = pinned.range(within).map(|(at, len)| at.1..at.1 + len).collect();
            if section.growable || pins.is_empty() {
                kept += pins.iter().map(|pin| pin.end - pin.start).sum::<u64>();
                continue;
            }
            let starts = [section.range.start].into_iter().chain(pins.iter().map(|pin| pin.end));
            let ends = pins.iter().map(|pin| pin.start).chain([section.range.end]);
            if starts.zip(ends).any(|(start, end)| end.saturating_sub(start) >= size) {
                return false;
            }
            kept += section.size();
        }
        size > limit.saturating_sub(kept)
    }
}

/// Adds to a shortage's error why no move can help.
fn give_up(mut shortage: Box<Shortage>, reason: Reason, unspillable: u64) -> Obstacle {
    let cause = match reason {
        Reason::Full => return Obstacle::Final(shortage),
        Reason::Pinned => {
            "No move can help: too much of it is in slabs that are pinned by exports".to_owned()
        }
        Reason::TooLarge => {
            "Spilling cannot help: an array spills whole, and this one is past the limit; split it"
                .to_owned()
        }
        Reason::Unspillable => format!(
            "Spilling cannot help: {} of that is pinned, or needed by the same command",
            Bytes(unspillable)
        ),
    };
    shortage.error = error!(OutOfMemory, "{}. {cause}", shortage.error);
    Obstacle::Final(shortage)
}

/// Makes `shortage` name the work to wait for: the uses of the `busy` buffers, and the pending
/// frees. It also requests those buffers' moves. See Note [Move requests].
fn wait_for<D: Driver>(shortage: &mut Shortage, busy: &[Candidate<D>]) {
    for candidate in busy {
        candidate.buffer.lock().move_requested = true;
        shortage.busy.extend(candidate.uses.iter().cloned());
    }
    shortage.busy.extend(shortage.freeing.iter().cloned());
    // Keep only the earliest point of each timeline, since that is the first to complete.
    shortage.busy.sort_by_key(Point::tick);
    let mut timelines = HashSet::new();
    shortage.busy.retain(|point| timelines.insert(Arc::as_ptr(point.timeline())));
}

impl<D: Driver> Handle<D> {
    /// Makes one round of moves for `shortage`, after which the allocation is worth trying again,
    /// or returns what is in the way.
    ///
    /// It spills none of `keep`, which must be sorted by lock order. The caller must hold the move
    /// lock.
    pub(super) fn make_room(
        &self,
        space: &Space<D>,
        mut shortage: Box<Shortage>,
        keep: &[&Buffer<D>],
        budget: &mut Budget,
    ) -> Result<(), Obstacle> {
        let mut situation = Situation::new(shortage.size, &shortage.stats, space.spills);
        let Situation { size, limit, live, .. } = situation;
        let candidates = if situation.moves_might_help() { space.candidates() } else { Vec::new() };
        situation.ruled_out_by_pins = space.is_pinned_against(&candidates, size, limit);
        let has_unlisted_blocks =
            space.spills && candidates.iter().map(|it| it.size).sum::<u64>() < live;
        let stays = |candidate: &Candidate<D>| {
            let order = candidate.buffer.lock_order();
            candidate.pinned || keep.binary_search_by_key(&order, |it| it.lock_order()).is_ok()
        };
        let (staying, mut spillable): (Vec<_>, _) = candidates.into_iter().partition(stays);
        situation.unspillable = staying.iter().map(|candidate| candidate.size).sum();
        let may_wait = budget.brief_waits > 0;
        let mut coming = shortage.freeing.clone();
        coming.retain(|point| may_wait && !self.stalls.is_stalled(point));
        situation.frees_are_coming = !coming.is_empty();

        let mut busy = Vec::new();
        let mut unplaced = Vec::new();
        loop {
            match situation.next_action() {
                Action::GiveUp(reason) => {
                    return Err(give_up(shortage, reason, situation.unspillable));
                }
                Action::WaitForFrees => return Err(Obstacle::Work(coming)),
                Action::Compact { shrink_by } => {
                    let pass = self.compact(space, Goal::Room { shrink_by, hole: size })?;
                    if pass.progressed {
                        return Ok(());
                    } else if situation.holes_are_enough() {
                        busy.extend(pass.busy);
                    }
                    unplaced = pass.unplaced;
                    situation.tried_compacting = true;
                    situation.can_repack_through_host = !unplaced.is_empty()
                        && space.has_spill_space
                        && budget.may_repack_through_host;
                }
                Action::Spill { bytes } => {
                    match self.choose_victims(mem::take(&mut spillable), bytes, may_wait) {
                        Choice::Spill(victims) => return Ok(self.spill(&victims)?),
                        Choice::Await(work) => return Err(Obstacle::Work(work)),
                        Choice::AllBusy(at_work) => busy.extend(at_work),
                    }
                    situation.tried_spilling = true;
                }
                Action::RepackThroughHost => {
                    self.repack_through_host(space, &unplaced)?;
                    // Another trip through the host is worth making only if this one has shrunk the
                    // pool.
                    let reserved = space.pool.stats().bytes_reserved;
                    budget.may_repack_through_host = reserved < situation.reserved;
                    return Ok(());
                }
                Action::WaitForBusyBuffers => {
                    wait_for(&mut shortage, &busy);
                    let obstacle =
                        if has_unlisted_blocks { Obstacle::UnlistedBlock } else { Obstacle::Final };
                    return Err(obstacle(shortage));
                }
            }
        }
    }
}
