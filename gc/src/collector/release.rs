//! Releasing garbage: at once if nothing uses it, and otherwise when its uses complete.
//!
//! Note [Outstanding]: garbage that has been handed over, and is neither in the batch nor released,
//! has an entry in the collector's table. Each entry has a point that completes when the entry is
//! removed. `Collector::wait` is then an ordinary wait on points, and gets their deadlines,
//! interrupts and deadlock detection.

use std::cell::Cell;
use std::sync::Arc;

use ebbtide_runtime_core::sync::{Mutex, Ordering, Rank};
use ebbtide_runtime_core::{
    ErrorKind, Frontier, Point, Promise, Result, Until, after, catch_panic, local, scope,
};

use super::{Shared, State};
use crate::garbage::Payload;
use crate::{Garbage, Policy};

// Whether this thread is in a destructor that a collector runs.
local!(RELEASING: Cell<bool> = Cell::new(false));

/// The key of an entry. Its first number, the epoch, says when the garbage was handed over or left
/// the batch; all the items of one batch share it. The second makes the key unique.
pub(super) type Key = (u64, u64);

/// An entry of the table. See Note [Outstanding].
#[derive(Clone)]
pub(super) struct Outstanding {
    /// The work that must complete before the garbage can be released.
    pub(super) after: Frontier,
    /// Completes when the entry has been removed.
    pub(super) done: Point,
    stage: Stage,
}

#[derive(Clone)]
enum Stage {
    /// A batch that some thread has detached, and whose items it is freeing or deferring.
    Sorting,
    /// A block that waits for its uses. `expedite` may send it to its pool early.
    Block(Arc<Deferred>),
    /// Owners that wait for their uses, or whose destructors are running.
    Owner,
}

/// Stands for one entry of the table. Whoever has it must give it to `leave`.
pub(super) struct EntryHandle {
    key: Key,
    promise: Promise,
}

/// One item that waits for its uses to complete.
struct Deferred {
    collector: Arc<Shared>,
    uses: Frontier,
    item: Mutex<Option<(Payload, EntryHandle)>>,
}

impl State {
    fn key(&mut self, epoch: Option<u64>) -> Key {
        self.keys_made += 1;
        (epoch.unwrap_or(self.keys_made), self.keys_made)
    }
}

impl Shared {
    /// Adds an entry that waits for no device work.
    fn enter(&self, state: &mut State, epoch: Option<u64>, stage: Stage) -> EntryHandle {
        let handle = EntryHandle {
            key: state.key(epoch),
            promise: Promise::new(&self.options.workers, &[]),
        };
        let entry = Outstanding { after: Frontier::new(), done: handle.promise.point(), stage };
        state.outstanding.insert(handle.key, entry);
        handle
    }

    /// Removes an entry, and wakes those who wait for it.
    fn leave(&self, handle: EntryHandle) {
        let entry = self.state.lock().outstanding.remove(&handle.key);
        drop(entry);
        handle.promise.finish(Ok(()));
    }

    pub(super) fn begin_sorting(&self, state: &mut State) -> EntryHandle {
        self.enter(state, None, Stage::Sorting)
    }

    /// The oldest entry, if its epoch is at most `horizon`.
    pub(super) fn oldest(&self, horizon: u64) -> Option<Outstanding> {
        let state = self.state.lock();
        state.outstanding.range(..=(horizon, u64::MAX)).next().map(|(_, entry)| entry.clone())
    }

    #[inline]
    pub(super) fn note_if_from_destructor(&self) {
        if RELEASING.try_with(Cell::get).unwrap_or(false) {
            self.added_by_destructors.fetch_add(1, Ordering::SeqCst);
        }
    }

    fn may_run_destructors(&self) -> bool {
        self.options.inline_destructors && !scope::in_runtime_code()
    }

    /// Releases one item that was never in the batch.
    #[inline]
    pub(super) fn release_one(self: &Arc<Self>, policy: &Policy, garbage: Garbage) {
        let gate = policy.gate([&garbage.uses].into_iter());
        let inline = self.may_run_destructors();
        if let Some(owner) = self.dispatch(policy, gate.as_ref(), garbage, None, inline) {
            destroy(None, [owner]);
        }
    }

    pub(super) fn release_batch(self: &Arc<Self>, sorting: EntryHandle, items: Vec<Garbage>) {
        let epoch = Some(sorting.key.0);
        let inline = self.may_run_destructors();
        let owners: Vec<_> = scope::as_task(Some(&sorting.promise.point()), || {
            self.before_release();
            let policy = Policy::clone(&self.policy.load());
            let gate = policy.gate(items.iter().map(|item| &item.uses));
            let dispatch = |item| self.dispatch(&policy, gate.as_ref(), item, epoch, inline);
            items.into_iter().filter_map(dispatch).collect()
        });
        // The batch's entry is removed before any destructor runs, since an allocation may be
        // waiting for that entry and a destructor may block.
        let destructors =
            (!owners.is_empty()).then(|| self.enter(&mut self.state.lock(), epoch, Stage::Owner));
        self.leave(sorting);
        if let Some(handle) = destructors {
            destroy(Some(&handle.promise.point()), owners);
            self.leave(handle);
        }
    }

    /// Frees a block now, or arranges for the garbage to be released later. `gate` is what the
    /// policy waits for besides the uses. If `inline`, an owner that nothing uses is returned for
    /// the caller to drop.
    #[inline]
    fn dispatch(
        self: &Arc<Self>,
        policy: &Policy,
        gate: Option<&Point>,
        garbage: Garbage,
        epoch: Option<u64>,
        inline: bool,
    ) -> Option<Box<dyn Send>> {
        let (payload, uses) = garbage.into_parts();
        let due = || uses.is_complete() && gate.is_none_or(Point::is_complete);
        match payload {
            Payload::Block(untyped) if matches!(policy, Policy::StreamOrdered) || due() => {
                untyped.free(uses);
            }
            Payload::Owner(owner) if inline && due() => return Some(owner),
            payload => self.defer(payload, uses, gate, epoch),
        }
        None
    }

    /// Enters an item in the table, and has it released when its uses and `gate` have completed.
    fn defer(
        self: &Arc<Self>,
        mut payload: Payload,
        uses: Frontier,
        gate: Option<&Point>,
        epoch: Option<u64>,
    ) {
        let frontier: Frontier = uses.iter().chain(gate).cloned().collect();
        let promise = Promise::new(&self.options.workers, &frontier);
        let item = Mutex::new(Rank::Release, None);
        let deferred = Arc::new(Deferred { collector: self.clone(), uses, item });
        let stage = match payload {
            Payload::Block(_) => Stage::Block(deferred.clone()),
            Payload::Owner(_) => Stage::Owner,
        };
        let entry = Outstanding { after: frontier.clone(), done: promise.point(), stage };

        let mut state = self.state.lock();
        let key = state.key(epoch);
        let after_unlock = payload.mark_dropped();
        *deferred.item.lock() = Some((payload, EntryHandle { key, promise }));
        state.outstanding.insert(key, entry);
        drop(state);
        after_unlock.into_iter().for_each(|it| it.finish(&self.options.workers));
        after(&frontier, Until::Complete, move || deferred.release());
    }

    /// Sends every deferred block to its pool. It first waits for batches that other threads are
    /// sorting, since their blocks are not in the table yet.
    pub(super) fn expedite(&self) -> Result<()> {
        let stages = || -> Vec<_> {
            let state = self.state.lock();
            state
                .outstanding
                .values()
                .map(|entry| (entry.stage.clone(), entry.done.clone()))
                .collect()
        };
        for (stage, done) in stages() {
            if let Stage::Sorting = stage {
                match done.wait(None) {
                    Err(error) if error.kind() != ErrorKind::WouldDeadlock => return Err(error),
                    _ => {}
                }
            }
        }
        for (stage, _) in stages() {
            if let Stage::Block(deferred) = stage {
                deferred.release();
            }
        }
        Ok(())
    }
}

impl Deferred {
    /// Releases the item, unless another thread has. A block may be released before its uses have
    /// completed, since it takes them along to the pool.
    fn release(&self) {
        let mut item = self.item.lock();
        match item.take() {
            None => {}
            Some((Payload::Block(untyped), handle)) => {
                // The block is freed under the item's lock, so that a thread which finds the item
                // gone also finds the block in the pool.
                let after_unlock = untyped.free_under_lock(self.uses.clone());
                drop(item);
                self.collector.leave(handle);
                after_unlock.finish(&self.collector.options.workers);
            }
            Some((Payload::Owner(owner), handle)) => {
                drop(item);
                let collector = self.collector.clone();
                self.collector.options.workers.spawn(move || {
                    destroy(Some(&handle.promise.point()), [owner]);
                    collector.leave(handle);
                });
            }
        }
    }
}

/// Drops `owners`. If a destructor panics, the panic hook reports it and the others still run.
///
/// `point` completes only after this returns, so a destructor that waits for it gets
/// `WouldDeadlock`.
fn destroy(point: Option<&Point>, owners: impl IntoIterator<Item = Box<dyn Send>>) {
    let mark = |releasing| RELEASING.try_with(|flag| flag.set(releasing));
    let _ = mark(true);
    scope::as_task(point, || owners.into_iter().for_each(|owner| _ = catch_panic(|| drop(owner))));
    let _ = mark(false);
}
