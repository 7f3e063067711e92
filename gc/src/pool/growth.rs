//! The slow path, for a request that the free blocks cannot meet at once.
//!
//! It first searches the free blocks thoroughly. Then `next_step` decides, without calling the
//! source, what to ask of it or give back to it, and `grow` carries that out and searches again.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use ebbtide_runtime_core::{Error, ErrorKind, Frontier, Result, error};

use super::extent::Extent;
use super::order::{Ordered, Pending};
use super::sizing::MAX_SMALL_SLAB;
use super::state::{Kind, Place, State, Taken};
use super::supply::{Extension, Idle, give_back, growable};
use super::{Block, Pool, PoolOptions, Shortage, SlabSource, StreamOrder};

/// A request, and what has been tried for it.
struct Request {
    size: u64,
    small: bool,
    order: Ordered,
    /// The size of a page, while the request may go to a growable slab.
    page: Option<u64>,
    /// The error with which the source last refused, and how many bytes it was asked for.
    refusal: Option<(Error, u64)>,
    /// The bytes of the idle slabs that went back to the source, to be replaced by one slab.
    traded: u64,
}

/// What to do next for a request.
enum Step {
    /// Give this idle memory back to the source.
    Return(Vec<Idle>),
    /// Reserve this many addresses, as a growable slab.
    Reserve(u64),
    /// Commit these pages of a growable slab.
    Commit(Extent),
    /// Allocate a plain slab of this many bytes.
    AddSlab(u64),
    /// The source has nothing more to give.
    Exhausted,
}

impl Request {
    /// How many bytes to ask the source for: `preferred` at first, and `least` after a refusal. It
    /// is `None` if even `least` passes the limit's `room` or has been refused.
    fn bytes_to_ask(&self, least: u64, preferred: u64, room: u64) -> Option<u64> {
        match self.refusal {
            _ if least > room => None,
            Some((_, refused)) => (least < refused).then_some(least),
            None => Some(preferred.min(room)),
        }
    }
}

fn total(idle: &[Idle]) -> u64 {
    idle.iter().map(|it| it.extent.len()).sum()
}

/// The shortest prefix of `idle` that has at least `bytes`, or else all of it.
fn enough_of(idle: impl IntoIterator<Item = Idle>, bytes: u64) -> Vec<Idle> {
    let mut found = 0;
    let still_short = |it: &Idle| {
        let short = found < bytes;
        found += it.extent.len();
        short
    };
    idle.into_iter().take_while(still_short).collect()
}

impl<S: Copy> State<S> {
    /// Takes a block if the cache has one that suits, given what the last `settle` returned.
    fn search(&mut self, request: &Request, pending: &Pending) -> Option<(Taken<S>, Frontier)> {
        let Request { size, small, order, .. } = request;
        match small {
            true => self.search_small(*size, order, pending),
            false => self.place_large(*size, order).map(|block| self.take_large(block)),
        }
    }

    /// Takes a block from any slab, even one that is meant for other sizes.
    fn search_anywhere(
        &mut self,
        Request { size, order, .. }: &Request,
        pending: &Pending,
    ) -> Option<(Taken<S>, Frontier)> {
        match self.place_anywhere(*size, order) {
            Some(block) => Some(self.take_large(block)),
            None if *size <= MAX_SMALL_SLAB => self.search_small(*size, order, pending),
            None => None,
        }
    }

    /// Decides how to get memory for a request that the cache cannot meet.
    fn next_step(&mut self, request: &mut Request, mut idle: Vec<Idle>, alignment: u64) -> Step {
        let Request { size, small, .. } = *request;
        idle.retain(|it| small || !self.is_kept_whole(it.extent, size));
        if let Some(other) = self.idle_of_other_kind(request, &idle) {
            return Step::Return(other);
        }
        if let Some(page) = request.page {
            let Some(extension) = self.extension(size, &request.order, page) else {
                // No addresses are reserved for what could never be committed.
                let reservation = self.sizing.reservation(size, page);
                let reservation = reservation.filter(|_| size <= self.stats.bytes_limit);
                return reservation.map_or(Step::Exhausted, Step::Reserve);
            };
            if let Some(step) = self.step_with_pages(request, extension, &idle, page) {
                return step;
            }
            // The limit may have no room for whole pages, but still for a plain slab of exactly
            // this size.
        }
        self.step_with_slabs(request, idle, alignment)
    }

    /// The idle memory of small blocks for a large request, or the other way round, if there is too
    /// much of it.
    fn idle_of_other_kind(&mut self, request: &Request, idle: &[Idle]) -> Option<Vec<Idle>> {
        let other: Vec<_> =
            idle.iter().copied().filter(|it| it.is_small() != request.small).collect();
        let own = match request.small {
            true => self.small_bytes,
            false => self.stats.bytes_reserved - self.small_bytes,
        };
        let overlap = total(&other).min(own.saturating_add(request.size));
        if !self.sizing.has_too_much_idle(
            overlap,
            self.stats.peak_bytes_in_use,
            self.returned_for_other_kind,
        ) {
            return None;
        }
        self.returned_for_other_kind += total(&other);
        Some(other)
    }

    /// The next step towards committing pages. It is `None` if there is no room for them, and no
    /// idle memory to give back either.
    fn step_with_pages(
        &self,
        request: &Request,
        Extension { gap, needed }: Extension,
        idle: &[Idle],
        page: u64,
    ) -> Option<Step> {
        let room = self.room() - self.room() % page;
        let preferred = self.sizing.pages(needed, self.stats.bytes_reserved, page).min(gap.len());
        let commit = |bytes| Step::Commit(Extent::new(gap.first(), bytes));
        let step = request.bytes_to_ask(needed, preferred, room).map(commit);
        // The pages beside the gap go last, since the request would use them.
        let is_beside = |it: &Idle| it.extent.after() == gap.first();
        step.or_else(|| {
            let mut idle = idle.to_vec();
            idle.sort_by_key(|it| (is_beside(it), Reverse(it.extent.len())));
            let short = if request.refusal.is_some() { needed } else { needed - room };
            Some(enough_of(idle, short)).filter(|it| !it.is_empty()).map(Step::Return)
        })
    }

    /// The next step towards a new plain slab.
    fn step_with_slabs(
        &mut self,
        request: &mut Request,
        mut idle: Vec<Idle>,
        alignment: u64,
    ) -> Step {
        let Request { size, small, traded, .. } = *request;
        let stats = &self.stats;
        let preferred = match small {
            true => self.sizing.small_slab(size, self.small_bytes),
            false if self.has_traded => self.sizing.roomy_slab(size, stats.bytes_reserved, traded),
            false => self.sizing.large_slab(size, stats.bytes_reserved),
        };
        let preferred = preferred & !(alignment - 1);
        if !small && traded == 0 && request.refusal.is_none() {
            let peak_live = stats.peak_bytes_in_use.max(stats.bytes_in_use.saturating_add(size));
            let most = self.sizing.trade(stats.bytes_reserved.saturating_add(preferred), peak_live);
            let offered = slabs_to_trade(&idle, most);
            if !offered.is_empty() {
                request.traded = total(&offered);
                self.has_traded = true;
                return Step::Return(offered);
            }
        }
        if !idle.is_empty() && (self.room() < preferred || request.refusal.is_some()) {
            idle.sort_by_key(|it| it.extent.len());
            let short = if request.refusal.is_some() { u64::MAX } else { preferred - self.room() };
            return Step::Return(enough_of(idle, short));
        }
        let room = self.room() & !(alignment - 1);
        request.bytes_to_ask(size, preferred, room).map_or(Step::Exhausted, Step::AddSlab)
    }

    /// Adds a new plain slab, and takes the request's block from its start.
    fn take_from_new_slab(&mut self, handle: S, bytes: u64, size: u64, small: bool) -> Taken<S> {
        if small {
            let first = self.add_small_slab(handle, bytes);
            let spot = self.small.take_from(first, size as u32);
            return self.hand_out(Place::small(spot, size));
        }
        // The new slab counts against the budget of each slab that was passed over to keep it
        // whole.
        let ranges = self.large.free.at_least(size);
        let passed_over = ranges.filter(|&it| self.is_kept_whole(it, size)).map(|it| it.slab);
        for id in BTreeSet::from_iter(passed_over) {
            if let Some(slab) = &mut self.slabs[id as usize]
                && let Kind::Large { spent_to_keep_whole, .. } = &mut slab.kind
            {
                *spent_to_keep_whole += bytes;
            }
        }
        let whole = self.add_large_slab(handle, bytes);
        self.take_large(Extent::new(whole.first(), size)).0
    }
}

/// The smallest of the idle plain slabs for large blocks, up to `most` bytes in all.
fn slabs_to_trade(idle: &[Idle], most: u64) -> Vec<Idle> {
    let mut slabs = idle.to_vec();
    slabs.retain(|it| matches!(it.kind, Kind::Large { .. }));
    slabs.sort_by_key(|it| it.extent.len());
    let mut sum = 0;
    slabs.retain(|it| {
        sum += it.extent.len();
        sum <= most
    });
    slabs
}

impl<S: SlabSource> Pool<S> {
    /// Meets a request that the O(1) way has not met.
    pub(crate) fn allocate_slowly(
        self: &Arc<Self>,
        bytes: u64,
        stream: Option<&dyn StreamOrder>,
    ) -> Result<(Block<S::Slab>, Frontier), Box<Shortage>> {
        let PoolOptions { name, max_allocation, .. } = &self.options;
        let size = self.round(bytes).filter(|size| size <= max_allocation).ok_or_else(|| {
            error!(
                LimitExceeded,
                "{bytes} bytes is more than the {max_allocation} that one allocation of {name} \
                 may have; split the array"
            )
        })?;
        let small = self.sizing.is_small(size);
        let page = self.page.filter(|_| !small);
        let order = Ordered::new(stream);
        let request = Request { size, small, order, page, refusal: None, traded: 0 };
        let (taken, inherited) = match self.take_cached(&request) {
            Some(found) => found,
            None => self.grow(request, stream)?,
        };
        Ok((Block::new(self.clone(), taken), inherited))
    }

    /// Looks in the cache without waiting for a thread that is calling the source.
    fn take_cached(&self, request: &Request) -> Option<(Taken<S::Slab>, Frontier)> {
        let mut state = self.state.lock();
        if !request.small {
            let block = state.place_large(request.size, &request.order)?;
            return Some(state.take_large(block));
        }
        if state.searched_too_recently() {
            drop(state);
            return self.grow_instead_of_searching(request.size).map(|it| (it, Frontier::new()));
        }
        let pending = state.settle();
        state.search(request, &pending)
    }

    /// Adds a slab for a small request, without searching first.
    ///
    /// A search takes time for each pending block. When searches come too close together, the pool
    /// is too tight, and another slab keeps allocation at O(1) on average.
    #[cold]
    fn grow_instead_of_searching(&self, size: u64) -> Option<Taken<S::Slab>> {
        let _growth = self.growth.lock();
        let state = self.state.lock();
        let bytes = self.sizing.small_slab(size, state.small_bytes);
        // The last quarter of the limit is kept for requests that have no other way.
        let has_room = state.stats.bytes_reserved + bytes <= self.options.limit / 4 * 3;
        drop(state);
        let slab = has_room.then(|| self.source.allocate(bytes))?.ok()?;
        Some(self.state.lock().take_from_new_slab(slab, bytes, size, true))
    }

    /// Takes one step after another, and looks in the cache again after each.
    #[cold]
    fn grow(
        &self,
        mut request: Request,
        stream: Option<&dyn StreamOrder>,
    ) -> Result<(Taken<S::Slab>, Frontier), Box<Shortage>> {
        self.refresh();
        let stream_loss = stream.and_then(|stream| stream.timeline().lost());
        let _growth = self.growth.lock();
        loop {
            let mut state = self.state.lock();
            let pending = state.settle();
            if let Some(found) = state.search(&request, &pending) {
                return Ok(found);
            }
            let idle = state.idle(self.page);
            let (asked, error) = match state.next_step(&mut request, idle, self.options.alignment) {
                Step::Return(idle) => {
                    let surplus = idle.into_iter().map(|it| state.let_go(it)).collect();
                    drop(state);
                    give_back(&*self.source, surplus);
                    request.refusal = None;
                    continue;
                }
                Step::Reserve(bytes) => {
                    drop(state);
                    match growable(&*self.source).reserve(bytes) {
                        Ok(slab) => self.state.lock().add_growable_slab(slab, bytes),
                        Err(_) => request.page = None,
                    }
                    continue;
                }
                Step::Commit(pages) => {
                    let slab = state.slab(pages.slab).handle;
                    drop(state);
                    match growable(&*self.source).commit(slab, pages.start, pages.len()) {
                        Ok(()) => {
                            self.state.lock().add_pages(pages);
                            continue;
                        }
                        Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                            (pages.len(), error)
                        }
                        // A device may be unable to map pages, and still have plain slabs.
                        Err(_) => {
                            request.page = None;
                            continue;
                        }
                    }
                }
                Step::AddSlab(bytes) => {
                    drop(state);
                    match self.source.allocate(bytes) {
                        Ok(slab) => {
                            let Request { size, small, .. } = request;
                            let taken =
                                self.state.lock().take_from_new_slab(slab, bytes, size, small);
                            return Ok((taken, Frontier::new()));
                        }
                        Err(error) => (bytes, error),
                    }
                }
                Step::Exhausted => {
                    if let Some(found) = state.search_anywhere(&request, &pending) {
                        return Ok(found);
                    }
                    let refusal = request.refusal.map(|(error, _)| error);
                    return Err(self.shortage(request.size, state, pending, refusal, stream_loss));
                }
            };
            if error.kind() != ErrorKind::OutOfMemory {
                return Err(error.into());
            }
            request.refusal = Some((error, asked));
        }
    }
}
