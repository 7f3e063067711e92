//! Ordering a command against the earlier uses of its buffers. This is where commands read and
//! update `Hazards`. Everything here runs under the stream's and the buffers' locks, and cannot
//! fail.
//!
//! A command depends on earlier work in two separate ways:
//!
//! - It *waits* for every conflicting use on another timeline, so that it runs after that use.
//! - It is *linked* to the last writer of each byte that it reads, on any timeline, so that it
//!   fails if that writer does. Bytes that it only overwrites need no link, and so lose their mark.
//!
//! Most commands use whole buffers, and take a short path that never looks at a range.

use std::ops::Range;
use std::sync::Arc;

use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::kernel::Access;
use ebbtide_runtime_core::sync::MutexGuard;
use ebbtide_runtime_core::{Failure, Frontier, Outcome, Point, Tick};

use super::uses::{Locked, Part, Use, Uses};
use crate::buffer::BufferState;
use crate::hazards::Hazards;
use crate::sequencer::{Sequencer, SequencerState, Wait, Waits, Work};

impl<D: Driver> Sequencer<D> {
    /// Gives `work` the next tick, fills `waits`, and links the command to the producers of its
    /// inputs. If one of those has failed, the command is marked as failed at once.
    ///
    /// Returns the command's outcome, and whether it is *direct*, which means that the driver can
    /// have it now and it need not be held.
    #[inline(always)]
    pub(super) fn assign_tick(
        &self,
        state: &mut SequencerState<D>,
        work: &Work<'_, D>,
        uses: &Uses<'_, D>,
        buffers: &mut Locked<'_, D>,
        after: &[Point],
        waits: &mut Waits<D>,
    ) -> (Outcome, bool) {
        let tick = state.issued + 1;
        let outcome = state.failures.ledger.open(tick);
        self.gather_waits(state, uses, buffers, after, waits);
        let failure = self.link_inputs(state, tick, uses, buffers);
        let failed = failure.map(|cause| self.mark_failed_locked(&mut state.failures, tick, cause));
        let direct = matches!(work, Work::Device(_))
            && failed.is_none()
            && state.held.is_empty()
            && waits.iter().all(Wait::driver_can_take);
        // Tell deadlock detection what the held command will be waiting for.
        if !direct && !waits.is_empty() {
            self.timeline.hold(tick, waits.iter().map(|wait| wait.point.clone()));
        }
        (outcome, direct)
    }

    /// Fills `waits` with the unfinished points on other timelines that the command must follow,
    /// and that no earlier command of this stream has made the stream follow. There is at most one
    /// for each timeline.
    #[inline(always)]
    fn gather_waits(
        &self,
        state: &mut SequencerState<D>,
        uses: &Uses<'_, D>,
        buffers: &Locked<'_, D>,
        after: &[Point],
        waits: &mut Waits<D>,
    ) {
        let is_own = |(it, buffer): (&Use<'_, D>, &MutexGuard<'_, BufferState<D>>)| {
            buffer.hazards.conflicts(&self.timeline, it.writes).next().is_none()
        };
        // The common case: only this stream has used the buffers.
        if after.is_empty() && uses.iter().zip(buffers).all(is_own) {
            return;
        }
        let mut needed = Frontier::new();
        let mut consider = |point: &Point| {
            if !state.waited.covers(point) && !point.is_complete() {
                needed.raise(point.timeline(), point.tick());
            }
        };
        if uses.are_whole() {
            for (it, buffer) in uses.iter().zip(buffers) {
                buffer.hazards.conflicts(&self.timeline, it.writes).for_each(&mut consider);
            }
        } else {
            self.visit_conflicts_of_parts(uses, buffers, &mut consider);
        }
        after.iter().filter(|point| !point.is_on(&self.timeline)).for_each(consider);
        for point in needed.iter() {
            let wait = self.classify_wait(point.clone());
            if wait.peer.is_some() {
                state.waited.raise(point.timeline(), point.tick());
            }
            waits.push(wait);
        }
    }

    /// Calls `visit` with the points on other timelines that conflict with the command's arguments.
    #[inline(never)]
    fn visit_conflicts_of_parts(
        &self,
        uses: &Uses<'_, D>,
        buffers: &Locked<'_, D>,
        mut visit: impl FnMut(&Point),
    ) {
        let mut visit_foreign = |point: &Point| {
            if !point.is_on(&self.timeline) {
                visit(point);
            }
        };
        for Part { index, bytes, access } in uses.parts() {
            let hazards = &buffers[index].hazards;
            hazards.visit_writes(&bytes, &mut visit_foreign);
            if access.writes() {
                hazards.visit_reads(&bytes, &mut visit_foreign);
            }
        }
    }

    /// Links the command at `tick` to the unfinished producers of its inputs. Returns the cause if
    /// one of them has failed already.
    #[inline(always)]
    fn link_inputs(
        &self,
        state: &mut SequencerState<D>,
        tick: Tick,
        uses: &Uses<'_, D>,
        buffers: &mut Locked<'_, D>,
    ) -> Option<Failure> {
        if !uses.are_whole() {
            return link_parts(state, tick, uses, buffers);
        }
        for (it, buffer) in uses.iter().zip(buffers).filter(|(it, _)| it.reads) {
            if buffer.hazards.is_split() {
                match link_bytes(state, tick, &buffer.hazards, 0..it.buffer.len) {
                    None => continue,
                    failure => return failure,
                }
            }
            let Some(producer) = &buffer.hazards.producer else { continue };
            // Check for completion before checking for failure. A failure is recorded before its
            // tick completes, so a producer that was finished and then shows none has succeeded.
            let finished = match Arc::ptr_eq(producer.timeline(), &self.timeline) {
                true => producer.tick() <= state.run_ahead.completed,
                false => producer.timeline().is_complete(producer.tick()),
            };
            match producer.failure() {
                Some(failure) => return Some(failure),
                None if finished => buffer.hazards.producer = None,
                None => state.failures.link(tick, producer),
            }
        }
        None
    }
}

/// Does the work of [`Sequencer::link_inputs`] for a command that uses a part of some buffer.
#[inline(never)]
fn link_parts<D: Driver>(
    state: &mut SequencerState<D>,
    tick: Tick,
    uses: &Uses<'_, D>,
    buffers: &Locked<'_, D>,
) -> Option<Failure> {
    let mut inputs = uses.parts().filter(|part| part.access != Access::Overwrite);
    inputs.find_map(|part| link_bytes(state, tick, &buffers[part.index].hazards, part.bytes))
}

/// Links the command at `tick` to the unfinished producers of `bytes`. Returns the cause if one of
/// them has failed already.
#[inline(never)]
fn link_bytes<D: Driver>(
    state: &mut SequencerState<D>,
    tick: Tick,
    hazards: &Hazards,
    bytes: Range<u64>,
) -> Option<Failure> {
    for producer in hazards.producers_of(&bytes) {
        match producer.failure() {
            None => state.failures.link(tick, producer),
            failure => return failure,
        }
    }
    None
}

/// Records `command` in the hazards of each of its buffers, as a read or as a write.
#[inline(always)]
pub(super) fn record_hazards<D: Driver>(
    command: &Outcome,
    uses: &Uses<'_, D>,
    buffers: &mut Locked<'_, D>,
    waits: &[Wait<D>],
) {
    if !uses.are_whole() {
        return record_parts(command, uses, buffers, waits);
    }
    for (it, buffer) in uses.iter().zip(buffers) {
        if it.writes {
            buffer.hazards.record_write(command, |point| is_gate(waits, point));
        } else {
            buffer.hazards.record_read(command);
        }
    }
}

/// Does the work of [`record_hazards`] for a command that uses a part of some buffer.
#[inline(never)]
fn record_parts<D: Driver>(
    command: &Outcome,
    uses: &Uses<'_, D>,
    buffers: &mut Locked<'_, D>,
    waits: &[Wait<D>],
) {
    for Part { index, bytes, access } in uses.parts() {
        let hazards = &mut buffers[index].hazards;
        if access.writes() {
            hazards.record_write_of(&bytes, command, |point| is_gate(waits, point));
        } else {
            hazards.record_read_of(&bytes, command);
        }
    }
}

/// Whether a command with these `waits` waits for the timeline of `point` on the host.
#[inline]
fn is_gate<D: Driver>(waits: &[Wait<D>], point: &Point) -> bool {
    waits.iter().any(|wait| wait.peer.is_none() && wait.point.is_on(point.timeline()))
}
