//! x

use ebbtide_runtime_core::driver::{self, Driver};
use ebbtide_runtime_core::sync::MutexGuard;
use ebbtide_runtime_core::{Reach, Result, Tick, ensure, scope};

use super::uses::{Locked, Use, Uses};
use crate::sequencer::{Op, OpRef, QueueKind, Sequencer, SequencerState};
use crate::support::MoveGuard;

/// However far a stream may run ahead, it forgets finished commands this often.
const TIDY_EVERY: Tick = 1024;

impl<D: Driver> Sequencer<D> {
    /// Takes the locks once the buffers are on the device and the stream has room, if it is `bounded`.
    /// Returns the command's charge in bytes. It holds no lock while it waits. A `turn` that it has
    /// to take must outlast the locks.
    #[inline(always)]
    pub(super) fn admit<'a>(
        &self,
        bounded: bool,
        uses: &Uses<'a, D>,
        buffers: &mut Locked<'a, D>,
        move_guard: &mut Option<MoveGuard>,
    ) -> Result<(MutexGuard<'_, SequencerState<D>>, u64)> {
        let limits = self.context.run_ahead_limits;
        loop {
            let mut state = self.state.lock();
            self.check_usable()?;
            let mut charge = 0;
            let mut must_restore = false;
            for it in uses {
                let buffer = it.buffer.lock_live()?;
                charge += if buffer.hazards.is_used_on(&self.timeline) { 0 } else { it.buffer.len };
                must_restore |= buffer.is_spilled() | buffer.move_requested;
                buffers.push(buffer);
            }
            let next = state.issued + 1;
            let mut blocker = state.run_ahead.blocker(next, charge, limits);
            if blocker.is_some() || next.is_multiple_of(TIDY_EVERY) {
                let completed = self.timeline.completed();
                state.run_ahead.advance(completed);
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
                    // See Note [The turn]: with it, this is not reached again.
                    let needed: Vec<_> = uses.iter().map(|it| it.buffer).collect();
                    *move_guard = Some(needed[0].runtime.restore_spilled(&needed)?);
                }
                _ => {
                    if self.context.spill
                        && self.queue_kind != QueueKind::Transfers
                        && !uses.is_empty()
                    {
                        let now = uses[0].buffer.runtime.advance_usage_clock();
                        buffers.iter_mut().for_each(|buffer| buffer.usage.touch(now));
                    }
                    return Ok((state, charge));
                }
            }
        }
    }

    /// The last steps that can refuse a command.
    #[inline]
    pub(super) fn prepare(
        &self,
        op: &OpRef<'_, D>,
        uses: &Uses<'_, D>,
        args: &[driver::Arg<D::Slab>],
    ) -> Result<()> {
        if let Op::Launch(kernel, grid) = op {
            for Use { buffer, .. } in uses {
                ensure!(
                    buffer.reach != Reach::None,
                    InvalidArgument,
                    "a kernel of this device cannot reach {} memory; use `copy_to` first",
                    buffer.memory.kind
                );
            }
            self.context.driver.check_launch(self.device, kernel, *grid, args)?;
        }
        self.ensure_queue()
    }
}
