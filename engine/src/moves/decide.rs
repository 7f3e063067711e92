//! Choosing what to do about an allocation that the pool cannot meet. This is a pure function of
//! the facts, so a table can test it. `make_room.rs` gathers the facts and acts.

use ebbtide_runtime_core::MemoryStats;

/// What is known about a shortage, and what has already been tried without success. Sizes are in
/// bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Situation {
    /// The size of the request.
    pub(super) size: u64,
    /// The most that the pool may take from the driver.
    pub(super) limit: u64,
    /// What the pool has taken from the driver.
    pub(super) reserved: u64,
    /// The part of `reserved` that buffers hold.
    pub(super) live: u64,
    /// The part of `reserved` that has been freed, but that unfinished work still uses.
    pub(super) pending: u64,
    /// Whether the space's buffers may be spilled.
    pub(super) spills: bool,
    /// Whether pinned buffers leave no place for the request, whatever else moves.
    pub(super) ruled_out_by_pins: bool,
    /// The live bytes that are pinned, or that the command which needs the room also uses.
    pub(super) unspillable: u64,
    /// Whether a stream that is not stalled has frees pending, and the request has brief waits left
    /// in its budget.
    pub(super) frees_are_coming: bool,
    pub(super) tried_compacting: bool,
    pub(super) tried_spilling: bool,
    /// Whether compacting failed only because there was nowhere to put some buffers, and the host
    /// may hold those for a moment.
    pub(super) can_repack_through_host: bool,
}

/// The next thing to try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// No move can help.
    GiveUp(Reason),
    /// Wait briefly for a pending free, which is cheaper than a move.
    WaitForFrees,
    /// Close holes until the pool has given this many bytes back to the driver.
    Compact { shrink_by: u64 },
    /// Move cold buffers of about this many bytes to the host.
    Spill { bytes: u64 },
    /// Spill one section's buffers, compact the rest, and restore them.
    RepackThroughHost,
    /// Every buffer whose move could help is busy, so wait for one with no time limit.
    WaitForBusyBuffers,
}

/// Why no move can help.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reason {
    /// Spilling is off, and closing the holes would not free enough.
    Full,
    /// Pinned buffers leave no place for the request.
    Pinned,
    /// The request alone is past the limit.
    TooLarge,
    /// The request does not fit beside the bytes that cannot be spilled.
    Unspillable,
}

impl Situation {
    /// The facts that the pool's statistics give. The caller fills in those about the buffers.
    pub(crate) fn new(size: u64, stats: &MemoryStats, spills: bool) -> Self {
        Self {
            size,
            limit: stats.bytes_limit,
            reserved: stats.bytes_reserved,
            live: stats.bytes_in_use,
            pending: stats.bytes_pending,
            spills,
            ..Self::default()
        }
    }

    /// The bytes under the limit that are neither live nor pending.
    fn free(&self) -> u64 {
        self.limit - self.live - self.pending
    }

    /// The free bytes that lie between the pool's blocks.
    fn holes(&self) -> u64 {
        self.reserved - self.live - self.pending
    }

    /// What the pool could still take from the driver. If the limit leaves room for the whole
    /// request, then it is the driver that has refused, and nothing more can be counted on.
    fn room(&self) -> u64 {
        Some(self.limit - self.reserved).filter(|&room| room < self.size).unwrap_or(0)
    }

    /// Whether the request would fit under the limit if the holes were closed.
    fn is_fragmented(&self) -> bool {
        self.size <= self.free() && self.holes() > 0
    }

    /// Whether any move could help. If not, the action is to give up, and the caller need not look
    /// at the buffers.
    pub(crate) fn moves_might_help(&self) -> bool {
        self.spills || self.is_fragmented()
    }

    /// Whether closing all the holes is certain to make room. Holes that only might be enough are
    /// worth closing, but not worth a wait or a trip through the host.
    pub(super) fn holes_are_enough(&self) -> bool {
        self.room() + self.holes() >= self.size
    }

    /// Chooses the cheapest action that may help and has not been tried.
    pub(super) fn next_action(&self) -> Action {
        if !self.moves_might_help() {
            return Action::GiveUp(Reason::Full);
        } else if self.ruled_out_by_pins {
            return Action::GiveUp(Reason::Pinned);
        } else if self.frees_are_coming && (self.pending >= self.size || self.size > self.free()) {
            return Action::WaitForFrees;
        }
        let can_compact = self.is_fragmented() && !self.tried_compacting;
        let compact = Action::Compact { shrink_by: self.size - self.room() };
        // Spilling makes holes all the time, and closing every one would cost more than it gains.
        // So compacting comes first only when more than a sixteenth of the pool is holes.
        if can_compact && self.holes() > self.reserved / 16 {
            compact
        } else if self.spills && !self.tried_spilling {
            self.spill()
        } else if can_compact {
            compact
        } else if self.can_repack_through_host && self.holes_are_enough() {
            Action::RepackThroughHost
        } else {
            Action::WaitForBusyBuffers
        }
    }

    fn spill(&self) -> Action {
        if self.size > self.limit {
            Action::GiveUp(Reason::TooLarge)
        } else if self.size > self.limit.saturating_sub(self.unspillable) {
            Action::GiveUp(Reason::Unspillable)
        } else {
            // Choosing victims looks at every buffer, so for small requests a batch is spilled at
            // once.
            Action::Spill { bytes: self.size.saturating_sub(self.free()).max(self.reserved / 64) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Action::*;
    use super::Reason::*;
    use super::*;

    #[test]
    fn each_situation_has_its_action() {
        let full =
            Situation { size: 100, limit: 640, reserved: 640, live: 640, ..Situation::default() };
        let holed = Situation { live: 320, ..full };
        let compacted = Situation { tried_compacting: true, ..holed };
        let unplaced = Situation { can_repack_through_host: true, ..compacted };
        let spilling = Situation { spills: true, ..full };
        let few_holes = Situation { size: 20, live: 610, ..spilling };
        let refused = Situation { limit: 10_000, ..holed };
        let coming = |pending, it| Situation { pending, frees_are_coming: true, ..it };
        let table = [
            ("no free bytes", full, GiveUp(Full)),
            ("too few free bytes", Situation { live: 541, ..full }, GiveUp(Full)),
            ("just enough holes", Situation { live: 540, ..full }, Compact { shrink_by: 100 }),
            ("the driver refuses a full pool", Situation { limit: 10_000, ..full }, GiveUp(Full)),
            ("room counts", Situation { reserved: 600, ..holed }, Compact { shrink_by: 60 }),
            ("refused room does not", refused, Compact { shrink_by: 100 }),
            ("pins", Situation { ruled_out_by_pins: true, ..coming(100, holed) }, GiveUp(Pinned)),
            ("enough is pending", coming(100, holed), WaitForFrees),
            ("too little is pending", coming(99, holed), Compact { shrink_by: 100 }),
            (
                "the frees are stalled",
                Situation { pending: 100, ..holed },
                Compact { shrink_by: 100 },
            ),
            (
                "any free saves spilling",
                coming(10, Situation { live: 630, ..spilling }),
                WaitForFrees,
            ),
            ("compacting has failed", compacted, WaitForBusyBuffers),
            ("no hole fits a buffer", unplaced, RepackThroughHost),
            (
                "the trip would not do",
                Situation { size: 400, limit: 10_000, ..unplaced },
                WaitForBusyBuffers,
            ),
            ("spilling", spilling, Spill { bytes: 100 }),
            ("only what is missing", Situation { live: 600, ..spilling }, Spill { bytes: 60 }),
            ("a batch of small ones", Situation { size: 1, ..spilling }, Spill { bytes: 10 }),
            (
                "many holes go first",
                Situation { spills: true, ..holed },
                Compact { shrink_by: 100 },
            ),
            ("then spilling", Situation { spills: true, ..unplaced }, Spill { bytes: 10 }),
            ("few holes go last", few_holes, Spill { bytes: 10 }),
            (
                "but they do go",
                Situation { tried_spilling: true, ..few_holes },
                Compact { shrink_by: 20 },
            ),
            (
                "every victim is busy",
                Situation { tried_spilling: true, ..spilling },
                WaitForBusyBuffers,
            ),
            ("past the limit", Situation { size: 641, ..spilling }, GiveUp(TooLarge)),
            (
                "just enough can go",
                Situation { unspillable: 540, ..spilling },
                Spill { bytes: 100 },
            ),
            ("too much must stay", Situation { unspillable: 541, ..spilling }, GiveUp(Unspillable)),
        ];
        for (name, situation, action) in table {
            assert_eq!(situation.next_action(), action, "{name}: {situation:?}");
        }
    }
}
