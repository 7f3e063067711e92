//! Making room for a request that the pool cannot meet: what to move, and what to wait for.
//!
//! Note [Wanted]: a buffer that always has work in flight could never move. So a request that
//! waits for one marks it as wanted. Its next command then lets the earlier ones finish and waits for
//! the turn, which gives the request its chance.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use ebbtide_gc::{Block, Shortage, StreamOrder};
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::{
    Bytes, Error, ErrorKind, Frontier, MemoryId, MemoryStats, Point, Result, check_interrupt,
    error, sync,
};

use super::Turn;
use super::compact::Goal;
use super::spill::Choice;
use super::tenants::Tenant;
use crate::buffer::Buffer;
use crate::runtime::Handle;
use crate::space::Space;

/// How often one attempt moves buffers and looks again. Other threads may keep taking what it frees.
const ROUNDS: usize = 1000;
const POLL: Duration = Duration::from_millis(1);

type Allocation<D> = (Block<<D as Driver>::Slab>, Frontier);

/// What one request may still do.
struct Budget {
    brief_waits: u32,
    polls: u32,
    detour_through_host: bool,
}

/// Why the turn is given up.
enum Obstacle {
    Final(Box<Shortage>),
    /// One of these is worth a brief wait.
    Work(Vec<Point>),
    /// Another thread has a block that is about to become a buffer, or to be freed.
    Stray(Box<Shortage>),
}

impl From<Error> for Obstacle {
    fn from(error: Error) -> Self {
        Self::Final(error.into())
    }
}

/// Whether the request would fit if the holes between blocks were closed.
fn is_fragmented(Shortage { size, stats, .. }: &Shortage) -> bool {
    let taken = stats.bytes_in_use + stats.bytes_pending;
    *size <= stats.bytes_limit - taken && stats.bytes_reserved > taken
}

impl<D: Driver> Space<D> {
    /// Whether the slabs that exports keep in place leave no room for `size`, in them or beside them.
    fn is_pinned_against(&self, size: u64, limit: u64) -> bool {
        let pinned = self.tenants.survey().into_iter().filter(|tenant| tenant.pinned);
        let pinned: HashSet<_> = pinned.map(|tenant| tenant.slab).collect();
        if pinned.is_empty() {
            return false;
        }
        let slabs = self.pool.slabs().into_iter().filter(|slab| pinned.contains(&slab.id));
        let sizes: Vec<u64> = slabs.map(|slab| slab.size).collect();
        size > limit.saturating_sub(sizes.iter().sum()) && sizes.iter().all(|&it| it < size)
    }
}

impl<D: Driver> Handle<D> {
    #[inline]
    pub(crate) fn allocate(
        &self,
        memory: MemoryId,
        bytes: u64,
        stream: Option<&dyn StreamOrder>,
    ) -> Result<Allocation<D>> {
        self.check_usable(memory.device)?;
        let space = self.space(memory)?;
        space.pool.try_allocate(bytes, stream).or_else(|shortage| {
            if shortage.error.kind() != ErrorKind::OutOfMemory {
                return Err(shortage.error);
            } else if !space.is_movable() {
                return self.reclaim(space, || space.pool.try_allocate(bytes, stream));
            }
            // Where no move can help yet, the usual remedies come first.
            let known = Some(shortage).filter(|it| !space.spills && !is_fragmented(it));
            if known.is_none() {
                space.collector.expedite()?;
            }
            let claim = |budget: &mut _| self.claim(space, (bytes, stream), &[], budget);
            self.persist(space, known, claim).map(|(allocation, _turn)| allocation)
        })
    }

    /// Brings back those of `buffers` that are spilled. All of them, which are in the order that
    /// they are locked in, then stay until the turn ends.
    #[cold]
    pub(crate) fn bring_back(&self, buffers: &[&Buffer<D>]) -> Result<Turn> {
        let mut memory = buffers[0].memory;
        for buffer in buffers {
            let state = buffer.lock();
            memory = if state.is_spilled() { buffer.memory } else { memory };
            // See Note [Wanted].
            let earlier = if state.wanted { state.hazards.unfinished() } else { Frontier::new() };
            drop(state);
            self.stalls.outwait(&earlier)?;
        }
        let restore = |budget: &mut _| {
            for buffer in buffers.iter().filter(|buffer| buffer.lock().is_spilled()) {
                let space = self.known_space(buffer.memory);
                buffer.return_to(self.claim(space, (buffer.len, None), buffers, budget)?.0)?;
            }
            buffers.iter().for_each(|buffer| buffer.lock().wanted = false);
            Ok(())
        };
        self.persist(self.known_space(memory), None, restore).map(|((), turn)| turn)
    }

    /// Repeats `attempt`, each time with the turn, and waits in between without it. A shortage that
    /// is `known` stands for the first attempt.
    #[cold]
    fn persist<R>(
        &self,
        space: &Space<D>,
        mut known: Option<Box<Shortage>>,
        mut attempt: impl FnMut(&mut Budget) -> Result<R, Obstacle>,
    ) -> Result<(R, Turn)> {
        let mut budget = Budget { brief_waits: 64, polls: 10_000, detour_through_host: true };
        self.reclaim(space, || {
            known.take().map_or(Ok(()), Err)?;
            loop {
                let turn = self.turns.take(&self.workers)?;
                let obstacle = match turn.run(|| attempt(&mut budget)) {
                    Ok(result) => return Ok((result, turn)),
                    Err(obstacle) => obstacle,
                };
                drop(turn);
                match obstacle {
                    Obstacle::Work(points) => {
                        budget.brief_waits -= 1;
                        self.stalls.wait_briefly(&points)?;
                    }
                    Obstacle::Stray(_) if budget.polls > 0 => {
                        budget.polls -= 1;
                        check_interrupt()?;
                        sync::sleep(POLL);
                    }
                    Obstacle::Stray(shortage) | Obstacle::Final(shortage) => return Err(shortage),
                }
            }
        })
    }

    /// Allocates, moving other buffers if it must. It spills none of `keep`. The caller has the turn.
    fn claim(
        &self,
        space: &Space<D>,
        (bytes, stream): (u64, Option<&dyn StreamOrder>),
        keep: &[&Buffer<D>],
        budget: &mut Budget,
    ) -> Result<Allocation<D>, Obstacle> {
        if space.spills {
            space.collector.expedite()?;
        }
        let mut rounds = 0..ROUNDS;
        loop {
            match space.pool.try_allocate(bytes, stream) {
                Ok(allocation) => return Ok(allocation),
                Err(shortage)
                    if shortage.error.kind() == ErrorKind::OutOfMemory
                        && rounds.next().is_some() =>
                {
                    self.relieve(space, shortage, keep, budget)?;
                }
                Err(shortage) => return Err(Obstacle::Final(shortage)),
            }
        }
    }

    /// Moves something that brings the request closer, or says why it cannot.
    fn relieve(
        &self,
        space: &Space<D>,
        mut shortage: Box<Shortage>,
        keep: &[&Buffer<D>],
        budget: &mut Budget,
    ) -> Result<(), Obstacle> {
        let size = shortage.size;
        let MemoryStats { bytes_limit, bytes_reserved, bytes_in_use, bytes_pending, .. } =
            shortage.stats;
        let free = bytes_limit - bytes_in_use - bytes_pending;
        let holes = bytes_reserved - bytes_in_use - bytes_pending;
        let fragmented = is_fragmented(&shortage);
        if !fragmented && !space.spills {
            return Err(Obstacle::Final(shortage));
        }
        if space.is_pinned_against(size, bytes_limit) {
            let cause = "No move can help: too much of it is in slabs that are pinned by exports";
            shortage.error = error!(OutOfMemory, "{}. {cause}", shortage.error);
            return Err(Obstacle::Final(shortage));
        }
        let patient = budget.brief_waits > 0;
        if patient && (bytes_pending >= size || size > free) {
            let freeing = shortage.freeing.iter().filter(|point| !self.stalls.hold(point));
            let freeing: Vec<_> = freeing.cloned().collect();
            if !freeing.is_empty() {
                return Err(Obstacle::Work(freeing));
            }
        }

        // Where the limit leaves room it is the driver that has refused, and none is certain.
        let room = Some(bytes_limit - bytes_reserved).filter(|&room| room < size).unwrap_or(0);
        let (mut busy, mut cornered) = (Vec::new(), Vec::new());
        let mut compact = || -> Result<bool> {
            let pass = self.compact(space, Goal::Room(size - room))?;
            // Holes that might be enough are worth closing, but not a wait or a trip to the host.
            if room + holes >= size {
                (busy, cornered) = (pass.busy, pass.cornered);
            }
            Ok(pass.progressed)
        };
        // While spilling makes holes all the time, closing every one would cost more than it gains.
        let eager = !space.spills || holes > bytes_reserved / 16;
        if fragmented && eager && compact()? {
            return Ok(());
        }
        let (mut victims_at_work, mut surveyed) = (Vec::new(), bytes_in_use);
        if space.spills {
            let stays = |tenant: &Tenant<D>| {
                let order = tenant.buffer.lock_order();
                tenant.pinned || keep.binary_search_by_key(&order, |it| it.lock_order()).is_ok()
            };
            let tenants = space.tenants.survey();
            surveyed = tenants.iter().map(|tenant| tenant.size).sum();
            let (fixed, candidates): (Vec<_>, _) = tenants.into_iter().partition(stays);
            let fixed: u64 = fixed.iter().map(|tenant| tenant.size).sum();
            if size > bytes_limit - fixed {
                let cause = match size > bytes_limit {
                    true => {
                        "an array spills whole, and this one is past the limit; split it".to_owned()
                    }
                    false => {
                        format!("{} of that is pinned, or needed by the same command", Bytes(fixed))
                    }
                };
                shortage.error =
                    error!(OutOfMemory, "{}. Spilling cannot help: {cause}", shortage.error);
                return Err(Obstacle::Final(shortage));
            }
            // A survey takes time for each buffer, so small ones go in batches.
            let wanted = size.saturating_sub(free).max(bytes_reserved / 64);
            match self.choose_victims(candidates, wanted, patient) {
                Choice::Spill(victims) => return Ok(self.spill(&victims)?),
                Choice::Await(work) => return Err(Obstacle::Work(work)),
                Choice::Stuck(busy) => victims_at_work = busy,
            }
        }
        if fragmented && !eager && compact()? {
            return Ok(());
        }
        if !cornered.is_empty()
            && space.has_refuge
            && std::mem::take(&mut budget.detour_through_host)
        {
            return Ok(self.repack_through_host(space, &cornered)?);
        }

        for tenant in busy.iter().chain(&victims_at_work) {
            tenant.buffer.lock().wanted = true;
            shortage.busy.extend(tenant.uses.iter().cloned());
        }
        shortage.busy.extend(shortage.freeing.iter().cloned());
        // The first to finish on each timeline is the one to wake for.
        shortage.busy.sort_by_key(Point::tick);
        let mut timelines = HashSet::new();
        shortage.busy.retain(|point| timelines.insert(Arc::as_ptr(point.timeline())));
        Err(if surveyed < bytes_in_use { Obstacle::Stray } else { Obstacle::Final }(shortage))
    }

    /// In a full pool whose holes fit no live block, nothing can move until one slab has gone. So its
    /// buffers wait on the host while the others close up. If they then cannot return, they do so at
    /// their next use.
    fn repack_through_host(&self, space: &Space<D>, tenants: &[Tenant<D>]) -> Result<()> {
        let compacted = self.spill(tenants).and_then(|()| {
            space.pool.trim();
            self.compact(space, Goal::Room(u64::MAX))
        });
        for Tenant { buffer, .. } in tenants.iter().filter(|it| it.buffer.lock().is_spilled()) {
            buffer.return_to(space.pool.allocate(buffer.len, None)?.0)?;
            buffer.free_host_copy();
        }
        match compacted {
            // The request's own error says more than one about the host's memory.
            Err(error) if error.kind() != ErrorKind::OutOfMemory => Err(error),
            _ => Ok(()),
        }
    }
}
