//! Admitting a command: all the waiting, and all the checks that can refuse it, before it has a
//! tick.

use ebbtide_runtime_core::driver::{self, Driver, Queue};
use ebbtide_runtime_core::sync::MutexGuard;
use ebbtide_runtime_core::{Reach, Result, ensure, scope};

use super::uses::{Locked, Use, Uses};
use crate::buffer::{Buffer, BufferGuard, BufferState};
use crate::sequencer::{Op, OpRef, QueueKind, Sequencer, SequencerState};
use crate::support::MoveGuard;

impl<D: Driver> Sequencer<D> {
    /// Locks the stream, and then the buffers of `uses` into `buffers`. Returns the stream's lock,
    /// and the bytes that the command is charged for its run-ahead.
    ///
    /// There are two reasons to wait first, and it releases the locks for both:
    ///
    /// - The stream has run too far ahead. This applies only if the command is `bounded`, and never
    ///   in a callback or destructor, which the stream might be waiting for, or once the move lock
    ///   is held.
    /// - A buffer is spilled, or an allocation has asked to move it. Then this takes the move lock
    ///   into `move_guard`, and restores the buffers. The caller must keep that guard until it has
    ///   released the other locks.
    ///
    /// If `resident` is given, it always takes the move lock, and restores only those buffers. They
    /// are at least one of `uses`, in the same order.
    ///
    /// It fails if the client is closed, the device is lost, a buffer is deleted, a wait fails, or
    /// there is no room for a spilled buffer.
    #[inline(always)]
    pub(super) fn admit<'a>(
        &self,
        bounded: bool,
        uses: &Uses<'a, D>,
        resident: Option<&[&Buffer<D>]>,
        buffers: &mut Locked<'a, D>,
        move_guard: &mut Option<MoveGuard>,
    ) -> Result<(MutexGuard<'_, SequencerState<D>>, u64)> {
        let limits = self.context.run_ahead_limits;
        loop {
            let mut state = self.state.lock();
            self.check_usable()?;
            let mut charge = 0;
            let mut must_restore = false;
            for it in uses.iter() {
                let buffer = it.buffer.lock_live()?;
                charge += self.charge_for(it.buffer, &buffer);
                must_restore |= buffer.is_spilled() | buffer.move_requested;
                buffers.push(buffer);
            }
            if resident.is_some() {
                must_restore = move_guard.is_none();
            }
            let next = state.issued + 1;
            let mut blocker = state.run_ahead.blocker(next, charge, limits);
            // The stream's idea of what has completed may be old, so refresh it before deciding to
            // wait.
            if blocker.is_some() || state.run_ahead.is_tidy_due(next) {
                let completed = self.timeline.completed();
                state.run_ahead.tidy(next, completed);
                state.failures.forget_links(completed);
                blocker = state.run_ahead.blocker(next, charge, limits);
            }
            match blocker {
                Some(tick) if bounded && move_guard.is_none() && !scope::in_runtime_code() => {
                    buffers.clear();
                    drop(state);
                    self.timeline.point(tick).wait(None)?;
                }
                _ if must_restore => {
                    buffers.clear();
                    drop(state);
                    // No other thread can move the buffers while this one holds the move lock, so
                    // this arm is taken at most once. See Note [The move lock] in `moves/mod.rs`.
                    let needed: Vec<_> = uses.iter().map(|it| it.buffer).collect();
                    let needed = resident.unwrap_or(&needed);
                    *move_guard = Some(needed[0].runtime.restore_spilled(needed)?);
                }
                _ => {
                    if let Some(first) = uses.first() {
                        self.note_usage(first.buffer, buffers);
                    }
                    return Ok((state, charge));
                }
            }
        }
    }

    /// The bytes that a use of `buffer` adds to this stream's run-ahead.
    #[inline(always)]
    pub(super) fn charge_for(&self, buffer: &Buffer<D>, locked: &BufferState<D>) -> u64 {
        if locked.hazards.is_used_on(&self.timeline) { 0 } else { buffer.len }
    }

    /// Records a use of `buffers`, of which `any` is one, for the choice of buffers to spill. The
    /// engine's own transfers do not count.
    #[inline(always)]
    pub(super) fn note_usage(&self, any: &Buffer<D>, buffers: &mut [BufferGuard<'_, D>]) {
        if self.context.spill && self.queue_kind != QueueKind::Transfers {
            let now = any.runtime.advance_usage_clock();
            buffers.iter_mut().for_each(|buffer| buffer.usage.touch(now));
        }
    }

    /// The last steps that can refuse an operation of the device: checking a launch against what
    /// the device can do, making the stream's queue, and asking whether that can take work. A
    /// check that is added here belongs in `shortcut.rs` too.
    #[inline(always)]
    pub(super) fn prepare(
        &self,
        state: &SequencerState<D>,
        op: &OpRef<'_, D>,
        uses: &Uses<'_, D>,
        args: &[driver::Arg<D::Slab>],
    ) -> Result<()> {
        if let Op::Launch(kernel, grid) = op {
            for Use { buffer, .. } in uses.iter() {
                ensure!(
                    buffer.reach != Reach::None,
                    InvalidArgument,
                    "a kernel of this device cannot reach {} memory; first copy the array, with \
                     `copy_to`, or `copy` in Python",
                    buffer.memory.kind
                );
            }
            self.context.driver.check_launch(self.device, kernel, *grid, args)?;
        }
        let queue = self.ensure_queue()?;
        // A command that will be held meets the queue as it is later. Until then, a library call
        // that is ahead of it may be using the queue in any way.
        if state.held.is_empty() { queue.check_ready() } else { Ok(()) }
    }
}
