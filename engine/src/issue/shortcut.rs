//! The short way to issue the most common command: one for the device, on a few whole buffers,
//! which has nothing to wait for but its own stream.
//!
//! Note [The shortcut]: it takes the same locks as the general way, in the same order, and leaves
//! the same records. But it first only looks. If it finds anything else to do, such as a wait, a
//! restore, a failure or a refusal, it unlocks and leaves the whole command to the general way. So
//! it needs no list of waits, no merging of arguments, and no errors of its own.

use std::any::Any;
use std::sync::Arc;

use arrayvec::ArrayVec;
use ebbtide_runtime_core::client::Arg;
use ebbtide_runtime_core::driver::{self, Driver, Queue};
use ebbtide_runtime_core::kernel::Access;
use ebbtide_runtime_core::{Future, Outcome, Reach};

use crate::buffer::{Buffer, BufferGuard, BufferState};
use crate::sequencer::{HeldCommand, HeldStep, Op, OpRef, Sequencer, SequencerState};

/// The most arguments that a command may have to take the shortcut.
const MAX_ARGS: usize = 16;

type Few<T> = ArrayVec<T, MAX_ARGS>;

/// An argument that is the whole of a buffer.
struct WholeArg<'a, D: Driver> {
    buffer: &'a Buffer<D>,
    /// Its index among all the arguments.
    position: u8,
    access: Access,
}

/// Fills `arrays` with the arrays among `args`, in the order in which they are to be locked.
/// Returns `None` unless each is the whole of a buffer of its own, which the device can reach.
#[inline(always)]
fn sort_arrays<'a, D: Driver>(args: &[Arg<'a>], arrays: &mut Few<WholeArg<'a, D>>) -> Option<()> {
    for (position, arg) in (0..).zip(args) {
        let &Arg::Array(span, access) = arg else { continue };
        let buffer: &Buffer<D> = (span.buffer as &dyn Any).downcast_ref()?;
        if span.len != buffer.len || buffer.reach == Reach::None {
            return None;
        }
        let mut index = arrays.len();
        arrays.push(WholeArg { buffer, position, access });
        while index > 0 && arrays[index - 1].buffer.lock_order() >= buffer.lock_order() {
            if std::ptr::eq(arrays[index - 1].buffer, buffer) {
                return None;
            }
            arrays.swap(index - 1, index);
            index -= 1;
        }
    }
    Some(())
}

impl<D: Driver> Sequencer<D> {
    /// Issues `op` as [`issue`](Self::issue) would, or does nothing and returns `None`. See
    /// Note [The shortcut].
    #[inline(always)]
    pub(super) fn issue_by_shortcut(
        self: &Arc<Self>,
        op: OpRef<'_, D>,
        args: &[Arg<'_>],
    ) -> Option<Future> {
        let queue = self.queue().filter(|_| args.len() <= MAX_ARGS)?;
        let mut arrays = Few::new();
        sort_arrays::<D>(args, &mut arrays)?;

        let mut state = self.state.lock();
        let tick = state.issued + 1;
        if !state.held.is_empty() || state.run_ahead.is_tidy_due(tick) {
            return None;
        }
        self.check_usable().ok()?;
        let mut buffers = Few::<BufferGuard<'_, D>>::new();
        // For each array among the arguments, its index in `buffers`.
        let mut indices = [0u8; MAX_ARGS];
        let mut charge = 0;
        for (index, it) in (0..).zip(&arrays) {
            let buffer = it.buffer.lock();
            if !self.is_ready_for(&buffer, it.access) {
                return None;
            }
            charge += self.charge_for(it.buffer, &buffer);
            // Every position is below `MAX_ARGS`. The remainder only spares a check of bounds.
            indices[usize::from(it.position) % MAX_ARGS] = index;
            buffers.push(buffer);
        }
        if state.run_ahead.blocker(tick, charge, self.context.run_ahead_limits).is_some() {
            return None;
        }
        let mut resolved = Few::new();
        for (arg, index) in args.iter().zip(indices) {
            match *arg {
                Arg::Scalar(value) => resolved.push(driver::Arg::Scalar(value)),
                Arg::Array(_, access) => {
                    resolved.push(driver::Arg::Array(buffers[usize::from(index)].region, access));
                }
            }
        }
        if let Op::Launch(kernel, grid) = op {
            self.context.driver.check_launch(self.device, kernel, grid, &resolved).ok()?;
        }
        queue.check_ready().ok()?;

        // The command can no longer be left to the general way.
        if let Some(first) = arrays.first() {
            self.note_usage(first.buffer, &mut buffers);
        }
        let outcome = state.failures.ledger.open(tick);
        for (it, buffer) in arrays.iter().zip(&mut buffers) {
            record(&mut state, buffer, it.access, &outcome);
        }
        self.publish_ticks(&mut state, tick, charge);
        // Unlock the buffers. The stream stays locked, so commands reach the driver in tick order.
        buffers.clear();

        if let Err(error) = self.submit(tick, &[], op, &resolved) {
            let step = HeldStep::Fail(error);
            state.held.push_back(HeldCommand { tick, waits: Vec::new(), step });
            drop(state);
            self.resume_held();
        }
        Some(outcome.into())
    }

    /// Whether this stream can use the whole of a buffer as it is, with no wait and no failure.
    #[inline(always)]
    fn is_ready_for(&self, buffer: &BufferState<D>, access: Access) -> bool {
        let hazards = &buffer.hazards;
        // A failure on this stream is recorded under its lock, which the caller holds. One on
        // another timeline is recorded before its tick completes, so that is asked about first.
        let is_sound = |producer: &Outcome| {
            let is_own = Arc::ptr_eq(producer.timeline(), &self.timeline);
            (is_own || producer.timeline().is_complete(producer.tick()))
                && producer.failure().is_none()
        };
        !(buffer.deleted | buffer.is_spilled() | buffer.move_requested | hazards.is_split())
            && !hazards.must_wait(&self.timeline, access.writes())
            && (access == Access::Overwrite || hazards.producer.as_ref().is_none_or(is_sound))
    }
}

/// Links `command` to the producer of a buffer that [is ready](Sequencer::is_ready_for), and
/// records its use of the buffer.
#[inline(always)]
fn record<D: Driver>(
    state: &mut SequencerState<D>,
    buffer: &mut BufferState<D>,
    access: Access,
    command: &Outcome,
) {
    let hazards = &mut buffer.hazards;
    if access != Access::Overwrite
        && let Some(producer) = &hazards.producer
    {
        let is_own = Arc::ptr_eq(producer.timeline(), command.timeline());
        if is_own && producer.tick() > state.run_ahead.completed {
            state.failures.link(command.tick(), producer);
        } else if !access.writes() {
            hazards.producer = None;
        }
    }
    if access.writes() {
        hazards.record_write(command, |_| false);
    } else {
        hazards.record_read(command);
    }
}
