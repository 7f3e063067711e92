//! Handing a command to the driver. Every command that a device runs passes through
//! [`Sequencer::submit`], either directly from the thread that issues it or later from `held.rs`.
//! The one exception is a library call, which `api/library.rs` submits.

use std::sync::Arc;

use ebbtide_runtime_core::contract::timing::Timestamps;
use ebbtide_runtime_core::driver::{self, Command, Driver, Queue};
use ebbtide_runtime_core::{ErrorKind, Result, Tick};
use smallvec::SmallVec;

use super::command::{HeldStep, Op, OpRef, Work};
use super::state::{HeldCommand, QueueKind, Sequencer, Wait, Waits};
use super::timing::shortened;

impl<D: Driver> Sequencer<D> {
    /// Starts a command that has just been given `tick`. If it is `direct` it is submitted now.
    /// Otherwise, or if the driver refuses it, this returns a held command, which the caller must
    /// add to the stream's before it releases the stream's lock.
    #[inline]
    pub(crate) fn submit_or_hold(
        &self,
        tick: Tick,
        work: Work<'_, D>,
        direct: bool,
        waits: &mut Waits<D>,
        args: &[driver::Arg<D::Slab>],
    ) -> Option<HeldCommand<D>> {
        let step = match work {
            // After a successful submission there is no error, and `?` returns `None`.
            Work::Device(op) if direct => HeldStep::Fail(self.submit(tick, waits, op, args).err()?),
            work => HeldStep::new(work, || args.into()),
        };
        Some(HeldCommand { tick, waits: waits.drain(..).collect(), step })
    }

    /// Translates a command into the driver's form, and queues it there.
    ///
    /// The caller holds the stream's lock, no earlier command is held, and each of `waits` has
    /// completed or is for a tick that a peer has submitted.
    #[inline(always)]
    pub(crate) fn submit(
        &self,
        tick: Tick,
        waits: &[Wait<D>],
        op: OpRef<'_, D>,
        args: &[driver::Arg<D::Slab>],
    ) -> Result<()> {
        use driver::Arg::{Array, Scalar};
        let mut timestamps = None;
        let command = match (op, args) {
            (Op::Launch(kernel, grid), _) => Command::Launch { kernel, grid, args },
            (Op::Replay(sequence), bindings) => Command::Replay { sequence, bindings },
            (Op::Fill, &[Array(dst, _), Scalar(value)]) if dst.len > 0 => {
                Command::Fill { dst, value }
            }
            (Op::Copy, &[Array(src, _), Array(dst, _)]) if dst.len > 0 => {
                Command::Copy { src, dst }
            }
            (Op::Timestamp(it), _) => {
                timestamps = Some(it);
                Command::Barrier
            }
            // A fill or copy of no bytes has nothing to do, but still takes its tick.
            (Op::Fill | Op::Copy | Op::Barrier, _) => Command::Barrier,
        };
        let mut queues = SmallVec::<[_; 8]>::new();
        for Wait { point, peer } in waits.iter().filter(|wait| !wait.point.is_complete()) {
            let queue = peer.as_ref().and_then(|peer| peer.queue.get());
            let queue = queue.expect("an unfinished wait has been submitted to a peer's queue");
            // The peer may be keeping the tick in a batch that it has not started yet.
            queue.flush(point.tick());
            queues.push((queue, point.tick()));
        }
        let queue = self.queue.get().expect("made when the command was issued");
        // SAFETY: the stream's lock keeps the calls from overlapping, and they come in the order of
        // the ticks. Each wait was submitted to its queue and has just been flushed. The hazards of
        // the arguments' buffers name this tick or a later one of its series, so the regions stay
        // valid, and every conflicting use is ordered before or after it.
        // A timestamp is issued only on a device that has a clock.
        unsafe {
            match timestamps {
                Some(timestamps) => queue.submit_timed(tick, &queues, command, timestamps),
                None if self.is_timed() => self.submit_recorded(queue, tick, &queues, command),
                None => queue.submit(tick, &queues, command),
            }
        }?;
        self.set_submitted(tick);
        Ok(())
    }

    /// Whether this stream's commands are to be timed, because the client is being recorded.
    #[inline]
    pub(crate) fn is_timed(&self) -> bool {
        self.context.timing.is_on()
            && self.queue_kind != QueueKind::Transfers
            && self.context.driver.has_clock(self.device)
    }

    /// Submits a command, and logs its times for the recording.
    ///
    /// # Safety
    /// The caller owes what the caller of `Queue::submit_timed` does.
    #[cold]
    #[inline(never)]
    unsafe fn submit_recorded(
        &self,
        queue: &D::Queue,
        tick: Tick,
        waits: &[(&D::Queue, Tick)],
        command: Command<'_, D>,
    ) -> Result<()> {
        let mut names = Vec::new();
        command.try_for_each_part(|part| {
            names.push(shortened(match &part {
                Command::Launch { kernel, .. } => self.context.driver.kernel_name(kernel),
                Command::Fill { .. } => "fill",
                _ => "copy",
            }));
            Ok(())
        })?;
        if !names.is_empty() {
            let timestamps = Arc::<Timestamps>::default();
            // The command is logged first, because once it has been submitted it may end, and its
            // recording with it, at any moment.
            self.context.timing.add(self.timeline.point(tick), names, timestamps.clone());
            // SAFETY: our caller owes the same promises.
            match unsafe { queue.submit_timed(tick, waits, command, &timestamps) } {
                Ok(()) => return Ok(()),
                Err(error) if error.kind() == ErrorKind::DeviceLost => return Err(error),
                // A second try would run that part twice.
                Err(error) if queue.has_queued_part() => return Err(error),
                // The driver may lack only the means to time the command, and a recording must not
                // make work fail.
                Err(_) => {}
            }
        }
        // SAFETY: our caller owes the same promises, and nothing has been queued as this tick.
        unsafe { queue.submit(tick, waits, command) }
    }
}
