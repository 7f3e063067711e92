//! x

use ebbtide_runtime_core::driver::{self, Command, Driver, Queue};
use ebbtide_runtime_core::{Result, Tick};
use smallvec::SmallVec;

use super::command::{HeldStep, Op, OpRef, Work};
use super::state::{HeldCommand, Sequencer, Wait, Waits};

impl<D: Driver> Sequencer<D> {
    /// Submits work that is direct, and returns what has to be held otherwise.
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
            Work::Device(op) if direct => HeldStep::Fail(self.submit(tick, waits, op, args).err()?),
            work => HeldStep::new(work, || args.into()),
        };
        Some(HeldCommand { tick, waits: waits.drain(..).collect(), step })
    }

    /// Hands a command to the driver. The caller holds the lock, nothing earlier is held, and every
    /// wait is complete or on a peer that has submitted it.
    #[inline]
    pub(super) fn submit(
        &self,
        tick: Tick,
        waits: &[Wait<D>],
        op: OpRef<'_, D>,
        args: &[driver::Arg<D::Slab>],
    ) -> Result<()> {
        use driver::Arg::{Array, Scalar};
        let command = match (op, args) {
            (Op::Launch(kernel, grid), _) => Command::Launch { kernel, grid, args },
            (Op::Replay(sequence), bindings) => Command::Replay { sequence, bindings },
            (Op::Fill, &[Array(dst, _), Scalar(value)]) if dst.len > 0 => {
                Command::Fill { dst, value }
            }
            (Op::Copy, &[Array(src, _), Array(dst, _)]) if dst.len > 0 => {
                Command::Copy { src, dst }
            }
            _ => Command::Barrier,
        };
        let mut queues = SmallVec::<[_; 8]>::new();
        for Wait { point, peer } in waits.iter().filter(|wait| !wait.point.is_complete()) {
            let queue = peer.as_ref().and_then(|peer| peer.queue.get());
            let queue = queue.expect("an unfinished wait has been submitted to a peer's queue");
            queue.flush(point.tick());
            queues.push((queue, point.tick()));
        }
        let queue = self.queue.get().expect("made when the command was issued");
        // SAFETY: the lock serialises the calls, in tick order. The waits were submitted and have
        // just been flushed. The regions' hazards name this tick, so they stay valid and every
        // conflicting use is ordered against it.
        unsafe { queue.submit(tick, &queues, command) }?;
        self.set_submitted(tick);
        Ok(())
    }
}
