//! Defragmenting: emptying the slabs with the fewest live bytes, so that they go back to the driver.

use std::collections::BTreeMap;
use std::sync::Arc;

use ebbtide_gc::BlockState;
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::sync::Ordering;
use ebbtide_runtime_core::{Frontier, Result};

use super::tenants::Tenant;
use super::transit::Transit;
use crate::buffer::Backing;
use crate::runtime::Handle;
use crate::space::Space;

/// How many copies are in flight at once.
const BATCH: usize = 256;
/// A smaller slab is what an earlier pass left, and is merged into others even if it is full.
const SCRAP: u64 = 64 << 10;

/// What a pass is for.
#[derive(Clone, Copy)]
pub(super) enum Goal {
    /// The user has asked: every slab that is worth it.
    Tidiness,
    /// An allocation needs the pool to shrink by this many bytes, at once.
    Room(u64),
}

/// What a pass has done, and what was in its way.
pub(super) struct Pass<D: Driver> {
    pub(super) moved: u64,
    /// Whether it has begun to empty any slab.
    pub(super) progressed: bool,
    /// The buffers whose work kept a slab from being emptied.
    pub(super) busy: Vec<Tenant<D>>,
    /// The buffers of the first slab that stayed only for lack of anywhere to put them.
    pub(super) cornered: Vec<Tenant<D>>,
}

impl<D: Driver> Handle<D> {
    /// Compacts every space that its device can copy within, and says how many bytes have moved.
    pub(crate) fn defragment(&self) -> Result<u64> {
        let mut moved = 0;
        for space in self.spaces().filter(|space| space.is_movable()) {
            self.check_usable(space.id.device)?;
            space.collector.expedite()?;
            let mut earlier = space.pool.pending();
            let turn = self.turns.take(&self.workers)?;
            space.tenants.survey().iter().for_each(|tenant| earlier.join(&tenant.uses));
            drop(turn);
            self.stalls.outwait(&earlier)?;
            space.pool.trim();

            let turn = self.turns.take(&self.workers)?;
            moved += turn.run(|| self.compact(space, Goal::Tidiness))?.moved;
            drop(turn);
            self.stalls.outwait(&space.pool.pending())?;
        }
        self.trim()?;
        Ok(moved)
    }

    /// Goes over the slabs once. The caller has the turn.
    pub(super) fn compact(&self, space: &Space<D>, goal: Goal) -> Result<Pass<D>> {
        let mut by_slab = BTreeMap::<u32, Vec<Tenant<D>>>::new();
        for tenant in space.tenants.survey() {
            by_slab.entry(tenant.slab).or_default().push(tenant);
        }
        let mut slabs = space.pool.slabs();
        slabs.sort_by_cached_key(|slab| slab.bytes(BlockState::Live));
        let reserved: u64 = slabs.iter().map(|slab| slab.size).sum();

        let mut pass = Pass { moved: 0, progressed: false, busy: Vec::new(), cornered: Vec::new() };
        for slab in slabs {
            let Some(tenants) = by_slab.remove(&slab.id) else { continue };
            let sizes: Vec<_> = tenants.iter().map(|tenant| tenant.size).collect();
            let spare = slab.size.saturating_sub(sizes.iter().sum());
            let worth_it = match goal {
                Goal::Tidiness => spare >= slab.size / 16 || slab.size < SCRAP,
                Goal::Room(_) => spare > 0,
            };
            if !worth_it || tenants.iter().any(|tenant| tenant.pinned) {
                continue;
            }
            // An old block is free only when its readers are done, and an allocation cannot wait.
            let in_the_way = |tenant: &Tenant<D>| match goal {
                Goal::Tidiness => {
                    tenant.being_written || tenant.uses.iter().any(|it| self.stalls.hold(it))
                }
                Goal::Room(_) => !tenant.uses.is_empty(),
            };
            if tenants.iter().any(in_the_way) {
                pass.busy.extend(tenants.into_iter().filter(in_the_way));
                continue;
            }
            let Some((mut evacuation, homes)) = space.pool.evacuate(slab.id, &sizes)? else {
                let all_known = slab.size - slab.bytes(BlockState::Free) == sizes.iter().sum();
                if pass.cornered.is_empty() && all_known {
                    pass.cornered = tenants;
                }
                continue;
            };
            pass.progressed = true;

            let mut moves = tenants.iter().zip(homes);
            let result = (|| {
                while moves.len() > 0 {
                    let batch = moves.by_ref().take(BATCH).map(|(Tenant { buffer, .. }, home)| {
                        Transit::start(buffer, space.id, home).map(|transit| (buffer, transit))
                    });
                    for (buffer, transit) in batch.collect::<Result<Vec<_>>>()? {
                        let Some((mut state, home)) = transit.arrive()? else {
                            buffer.lock().wanted |= matches!(goal, Goal::Room(_));
                            continue;
                        };
                        let (old, uses) = state.rehouse(home, Backing::Pooled);
                        drop(state);
                        evacuation.leave(old, uses);
                        pass.moved += buffer.len;
                        space.traffic.defragmented.fetch_add(buffer.len, Ordering::SeqCst);
                        if let Some(moved) = Tenant::of(Arc::clone(buffer)) {
                            by_slab.entry(moved.slab).or_default().push(moved);
                        }
                    }
                }
                Ok(())
            })();
            moves.for_each(|(_, home)| home.free(Frontier::new()));
            drop(evacuation);
            result?;
            if let Goal::Room(bytes) = goal
                && reserved.saturating_sub(space.pool.stats().bytes_reserved) >= bytes
            {
                break;
            }
        }
        Ok(pass)
    }
}
