//! x

use std::sync::Arc;

use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::sync::MutexGuard;
use ebbtide_runtime_core::{Failure, Frontier, Outcome, Point, Tick};

use super::uses::{Locked, Use, Uses};
use crate::buffer::BufferState;
use crate::sequencer::{Sequencer, SequencerState, Wait, Waits, Work};

impl<D: Driver> Sequencer<D> {
    /// Gives `work` the next tick, and finds its waits and the failures of its inputs. Also says
    /// whether the driver can have it at once.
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
        if !direct && !waits.is_empty() {
            self.timeline.hold(tick, waits.iter().map(|wait| wait.point.clone()));
        }
        (outcome, direct)
    }

    /// Finds the unfinished points of other timelines that the stream is not yet ordered after.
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

    /// Links the command to the unfinished producers of its inputs. Returns the cause if one of
    /// them has failed already.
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
            // Completion first: a failure is recorded before its tick completes.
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

/// Enters the command among its buffers' hazards.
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
