//! Ordering a command against the earlier uses of its buffers. This is where commands read and
//! update `Hazards`. Everything here runs under the stream's and the buffers' locks, and cannot
//! fail.
//!
//! A command depends on earlier work in two separate ways:
//!
//! - It *waits* for every conflicting use on another timeline, so that it runs after that use.
//! - It is *linked* to the last writer of each buffer whose old contents matter, on any timeline,
//!   so that it fails if that writer does.

use std::sync::Arc;

use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::sync::MutexGuard;
use ebbtide_runtime_core::{Failure, Frontier, Outcome, Point, Tick};

use super::uses::{Locked, Use, Uses};
use crate::buffer::BufferState;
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
    #[inline]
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
        for (it, buffer) in uses.iter().zip(buffers) {
            buffer.hazards.conflicts(&self.timeline, it.writes).for_each(&mut consider);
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

    /// Links the command at `tick` to the unfinished producers of its inputs. Returns the cause if
    /// one of them has failed already.
    ///
    /// A buffer that is only partly overwritten counts as an input, since the rest keeps its old
    /// contents and its failure mark. Only overwriting all of it, without reading it, clears the
    /// mark.
    #[inline]
    fn link_inputs(
        &self,
        state: &mut SequencerState<D>,
        tick: Tick,
        uses: &Uses<'_, D>,
        buffers: &mut Locked<'_, D>,
    ) -> Option<Failure> {
        for (_, buffer) in uses.iter().zip(buffers).filter(|(it, _)| it.reads || !it.replaces) {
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

/// Records `command` in the hazards of each of its buffers, as a read or as a write.
#[inline]
pub(super) fn record_hazards<D: Driver>(
    command: &Outcome,
    uses: &Uses<'_, D>,
    buffers: &mut Locked<'_, D>,
    waits: &[Wait<D>],
) {
    let is_gate = |point: &Point| {
        waits.iter().any(|wait| wait.peer.is_none() && wait.point.is_on(point.timeline()))
    };
    for (it, buffer) in uses.iter().zip(buffers) {
        if it.writes {
            buffer.hazards.record_write(command, is_gate);
        } else {
            buffer.hazards.record_read(command);
        }
    }
}
