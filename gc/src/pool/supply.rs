//! The bookkeeping of memory that comes from the source or goes back to it.
//!
//! Note [Pages come and go under the growth lock]: the pool calls its source without the lock on
//! its free blocks, so that a slow driver delays no free. Memory that is on its way back to the
//! source has left the free blocks already, so no request gets it. The growth lock is held until
//! the source has that memory. So no other thread commits the same pages meanwhile, or counts on
//! room that the source has not got back yet.

use ebbtide_runtime_core::process;

use super::extent::Extent;
use super::order::Ordered;
use super::state::{Kind, Slab, State};
use super::{GrowableSlabs, SlabSource};

/// Memory that nothing uses, and that could go back to the source.
#[derive(Clone, Copy)]
pub(super) struct Idle {
    /// A whole plain slab, or whole pages of a growable one.
    pub(super) extent: Extent,
    pub(super) kind: Kind,
}

impl Idle {
    pub(super) fn is_small(&self) -> bool {
        matches!(self.kind, Kind::Small { .. })
    }
}

/// Memory or addresses that the pool has struck from its books, and has yet to give back to its
/// source.
#[must_use]
pub(super) enum Surplus<S> {
    Slab { slab: S, bytes: u64 },
    Pages { slab: S, offset: u64, bytes: u64 },
    Addresses { slab: S, bytes: u64 },
}

/// Where a request could go in a growable slab.
#[derive(Clone, Copy)]
pub(super) struct Extension {
    /// Pages that have no memory.
    pub(super) gap: Extent,
    /// How many bytes at its start the request needs.
    pub(super) needed: u64,
}

impl<S: Copy> State<S> {
    /// Counts a call that the source has granted, and the bytes that it gave.
    fn note_growth(&mut self, bytes: u64) {
        let stats = &mut self.stats;
        stats.num_driver_allocs += 1;
        stats.bytes_reserved += bytes;
        stats.peak_bytes_reserved = stats.peak_bytes_reserved.max(stats.bytes_reserved);
    }

    fn vacant_id(&mut self) -> u32 {
        let vacant = self.slabs.iter().position(Option::is_none).unwrap_or_else(|| {
            self.slabs.push(None);
            self.slabs.len() - 1
        });
        vacant as u32
    }

    /// Adds a free slab for small blocks, and returns its first node.
    pub(super) fn add_small_slab(&mut self, handle: S, size: u64) -> u32 {
        let id = self.vacant_id();
        let first_node = self.small.add_slab(id, size as u32);
        self.slabs[id as usize] = Some(Slab { handle, size, kind: Kind::Small { first_node } });
        self.small_bytes += size;
        self.note_growth(size);
        first_node
    }

    /// Adds a free plain slab for large blocks.
    pub(super) fn add_large_slab(&mut self, handle: S, size: u64) -> Extent {
        let whole = Extent::new((self.vacant_id(), 0), size);
        let kind = Kind::Large { spent_to_keep_whole: 0, live_beside: 0 };
        self.slabs[whole.slab as usize] = Some(Slab { handle, size, kind });
        self.large.free.insert(whole);
        self.note_growth(size);
        whole
    }

    /// Adds a growable slab with no page committed.
    pub(super) fn add_growable_slab(&mut self, handle: S, size: u64) {
        let id = self.vacant_id();
        self.slabs[id as usize] = Some(Slab { handle, size, kind: Kind::Growable });
        self.uncommitted.insert(Extent::new((id, 0), size));
        self.note_growth(0);
    }

    /// Adds pages that the source has just committed to the free large blocks.
    pub(super) fn add_pages(&mut self, pages: Extent) {
        self.uncommitted.remove(pages);
        self.large.free.insert(pages);
        self.note_growth(pages.len());
    }

    /// The place in a growable slab where a request needs the fewest new pages. The free bytes on
    /// either side of those pages count, where the request may use them.
    pub(super) fn extension(&self, size: u64, order: &Ordered, page: u64) -> Option<Extension> {
        let free = &self.large.free;
        let extend = |gap: Extent| {
            let before = free.ending_at(gap.first());
            let before = before.and_then(|range| self.large.usable(range, order).last());
            let before = before.filter(|it| it.end == gap.start).map_or(0, Extent::len);
            let after = free.starting_at(gap.after());
            let after = after.and_then(|range| self.large.usable(range, order).next());
            let after = after.filter(|it| it.start == gap.end).map_or(0, Extent::len);
            let missing = size.saturating_sub(before).max(1);
            let needed = missing.min(gap.len()).next_multiple_of(page);
            (missing <= gap.len() + after).then_some(Extension { gap, needed })
        };
        self.uncommitted.at_least(0).filter_map(extend).min_by_key(|it| it.needed)
    }

    /// What could go back to the source, as of the last `settle`.
    pub(super) fn idle(&self, page: Option<u64>) -> Vec<Idle> {
        let host = Ordered::HOST;
        let mut idle = Vec::new();
        for (extent, kind) in self.all_slabs() {
            let is_idle = match kind {
                Kind::Small { first_node } => self.small.is_idle(first_node),
                Kind::Large { .. } => self.large.is_idle(extent),
                Kind::Growable => {
                    let ranges = self.large.free.within(extent);
                    let unused = ranges.flat_map(|range| self.large.usable(range, &host));
                    let pages = unused.filter_map(|stretch| stretch.whole_pages(page?));
                    idle.extend(pages.map(|extent| Idle { extent, kind }));
                    false
                }
            };
            idle.extend(is_idle.then_some(Idle { extent, kind }));
        }
        idle
    }

    /// Lets go of idle memory, which the caller must then give back under the growth lock.
    pub(super) fn let_go(&mut self, Idle { extent, kind }: Idle) -> Surplus<S> {
        let slab = self.slab(extent.slab).handle;
        let bytes = extent.len();
        self.stats.bytes_reserved -= bytes;
        self.stats.num_driver_frees += 1;
        if let Kind::Small { first_node } = kind {
            self.small.remove_slab(first_node);
            self.small_bytes -= bytes;
        } else {
            self.large.withdraw(extent);
        }
        if kind == Kind::Growable {
            self.uncommitted.insert(extent);
            return Surplus::Pages { slab, offset: extent.start, bytes };
        }
        self.slabs[extent.slab as usize] = None;
        Surplus::Slab { slab, bytes }
    }

    /// Lets go of all idle memory, and of the growable slabs that this leaves with no page.
    pub(super) fn let_go_of_all(&mut self, page: Option<u64>) -> Vec<Surplus<S>> {
        let mut surplus: Vec<_> = self.idle(page).into_iter().map(|it| self.let_go(it)).collect();
        let is_empty = |whole: &Extent| self.uncommitted.starting_at(whole.first()) == Some(*whole);
        let empty: Vec<_> = self.all_slabs().map(|(whole, _)| whole).filter(is_empty).collect();
        for whole in empty {
            let slab = self.slab(whole.slab).handle;
            self.slabs[whole.slab as usize] = None;
            self.uncommitted.remove(whole);
            self.stats.num_driver_frees += 1;
            surplus.push(Surplus::Addresses { slab, bytes: whole.len() });
        }
        surplus
    }
}

/// The [`GrowableSlabs`] of a source that is known to have them.
pub(super) fn growable<S: SlabSource>(source: &S) -> &dyn GrowableSlabs<S::Slab> {
    source.growable_slabs().expect("a source that has had growable slabs keeps that ability")
}

/// Gives memory back to its source, and says how many bytes that was. Once the process is exiting,
/// the rest is leaked.
pub(super) fn give_back<S: SlabSource>(source: &S, surplus: Vec<Surplus<S::Slab>>) -> u64 {
    let give = |surplus| match surplus {
        Surplus::Slab { slab, bytes } => {
            source.free(slab, bytes);
            bytes
        }
        Surplus::Pages { slab, offset, bytes } => {
            growable(source).release(slab, offset, bytes);
            bytes
        }
        Surplus::Addresses { slab, bytes } => {
            growable(source).unreserve(slab, bytes);
            0
        }
    };
    surplus.into_iter().take_while(|_| !process::is_exiting()).map(give).sum()
}
