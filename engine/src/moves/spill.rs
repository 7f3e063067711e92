//! Spilling: which buffers go to the host, and their ways out and back.
//!
//! Note [Victims]: the best victim is the buffer whose next use is furthest off. A program repeats
//! itself, so that use is expected one *period* after the last, where the period is the longest
//! recent gap between the buffer's uses. The victim is the buffer that is furthest from its expected
//! use, in either direction. In a cyclic sweep that is the one just used, so most of the others stay.
//! A buffer that is overdue, or has been used only once, gets colder with age, as under LRU.

use std::cmp::Reverse;

use ebbtide_gc::Block;
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::sync::Ordering;
use ebbtide_runtime_core::{ErrorKind, Point, Result};

use super::tenants::Tenant;
use super::transit::Transit;
use crate::buffer::{Backing, Buffer, Guard, HostCopy};
use crate::runtime::Handle;

/// When a buffer is used, by a clock that counts a client's commands and allocations.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    last: u64,
    period: u64,
    /// When the period was set, and the longest gap since.
    since: u64,
    longest: u64,
}

impl Usage {
    pub(crate) fn new(now: u64) -> Self {
        Self { last: now, since: now, ..Self::default() }
    }

    pub(crate) fn touch(&mut self, now: u64) {
        let gap = now.saturating_sub(self.last);
        (self.last, self.longest) = (now, self.longest.max(gap));
        if gap >= self.period || now.saturating_sub(self.since) > 2 * self.period {
            (self.period, self.since, self.longest) = (self.longest, now, 0);
        }
    }

    /// See Note [Victims].
    fn coldness(&self, now: u64) -> u64 {
        now.abs_diff(self.last + self.period)
    }
}

/// What to do about a lack of memory.
pub(super) enum Choice<D: Driver> {
    Spill(Vec<Tenant<D>>),
    /// The best victim has this work to finish first.
    Await(Vec<Point>),
    /// All that could go are busy.
    Stuck(Vec<Tenant<D>>),
}

impl<D: Driver> Handle<D> {
    /// Advances the clock of [`Usage`], and returns its time.
    pub(crate) fn tick(&self) -> u64 {
        self.clock.fetch_add(1, Ordering::SeqCst) + 1
    }

    /// Picks idle buffers of about `bytes` in all. If `patient`, it would sooner wait for a colder
    /// one whose work is getting on.
    pub(super) fn choose_victims(
        &self,
        mut candidates: Vec<Tenant<D>>,
        bytes: u64,
        patient: bool,
    ) -> Choice<D> {
        let now = self.clock.load(Ordering::SeqCst);
        candidates.sort_by_key(|tenant| Reverse(tenant.usage.coldness(now)));
        let (mut victims, mut busy, mut found) = (Vec::new(), Vec::new(), 0);
        for tenant in candidates {
            if tenant.uses.is_empty() {
                found += tenant.size;
                victims.push(tenant);
                if found >= bytes {
                    break;
                }
            } else if !patient || tenant.uses.iter().any(|point| self.stalls.hold(point)) {
                busy.push(tenant);
            } else if victims.is_empty() {
                tenant.buffer.lock().wanted = true;
                return Choice::Await(tenant.uses.to_vec());
            } else {
                break;
            }
        }
        if victims.is_empty() { Choice::Stuck(busy) } else { Choice::Spill(victims) }
    }

    /// Moves `victims` to the host, except those that are written meanwhile. The caller has the turn.
    pub(super) fn spill(&self, victims: &[Tenant<D>]) -> Result<()> {
        let mut transits = Vec::new();
        for Tenant { buffer, .. } in victims {
            if !buffer.spill_without_copying() {
                buffer.free_host_copy();
                let home = match self.allocate_on_host(buffer) {
                    // Those on their way may be enough.
                    Err(_) if !transits.is_empty() => break,
                    home => home?,
                };
                transits.push((buffer, Transit::start(buffer, buffer.refuge(), home)?));
            }
        }
        for (buffer, transit) in transits {
            let Some((state, home)) = transit.arrive()? else {
                buffer.lock().wanted = true;
                continue;
            };
            buffer.leave_device(state, home);
            buffer.traffic().moved_out.fetch_add(buffer.len, Ordering::SeqCst);
        }
        Ok(())
    }

    /// It waits for no work, since the caller has the turn.
    fn allocate_on_host(&self, buffer: &Buffer<D>) -> Result<Block<D::Slab>> {
        let host = self.known_space(buffer.refuge());
        let allocated = host.pool.allocate(buffer.len, None).or_else(|error| match error.kind() {
            ErrorKind::OutOfMemory => {
                self.trim().and_then(|_| host.pool.allocate(buffer.len, None))
            }
            _ => Err(error),
        });
        allocated.map(|(block, _)| block).map_err(|error| error.within("spilling an array"))
    }
}

impl<D: Driver> Buffer<D> {
    /// Spills it, if the host still has its value, and says whether it did.
    fn spill_without_copying(&self) -> bool {
        let mut state = self.lock();
        let current = state.may_move().then_some(state.hazards.version);
        let copy = state.host_copy.take_if(|copy| Some(copy.version) == current);
        copy.map(|copy| self.leave_device(state, copy.block)).is_some()
    }

    pub(super) fn free_host_copy(&self) {
        let mut state = self.lock();
        let (copy, uses) = (state.host_copy.take(), state.hazards.unfinished());
        drop(state);
        if let Some(copy) = copy {
            copy.block.free(uses);
        }
    }

    fn leave_device(&self, mut state: Guard<'_, D>, home: Block<D::Slab>) {
        let (old, uses) = state.rehouse(home, Backing::Spilled);
        self.traffic().spilled.fetch_add(self.len, Ordering::SeqCst);
        drop(state);
        old.free(uses);
    }

    /// Copies a spilled buffer to `home`, a block of its own space that nothing uses. The caller has
    /// the turn, so nothing but a delete can come between.
    pub(super) fn return_to(&self, home: Block<D::Slab>) -> Result<()> {
        if let Some((mut state, home)) = Transit::start(self, self.memory, home)?.arrive()? {
            let (block, _) = state.rehouse(home, Backing::Pooled);
            state.host_copy = Some(Box::new(HostCopy { block, version: state.hazards.version }));
            self.traffic().spilled.fetch_sub(self.len, Ordering::SeqCst);
            self.traffic().moved_in.fetch_add(self.len, Ordering::SeqCst);
        }
        Ok(())
    }
}
