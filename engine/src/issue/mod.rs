//! Issuing a command: giving it its place in the order of work, from the buffers that it uses.
//!
//! [`Sequencer::issue`] is the one function to read first. It calls the other files in this order:
//!
//! 1. `uses` reduces the arguments to one use for each buffer.
//! 2. `admit` takes the locks, after any waiting, and makes the checks that can refuse the command.
//! 3. `order` takes the tick, finds what the command must wait for, and records it in the hazards.
//!
//! The command then goes to `sequencer`, to be submitted or held. `series` takes the same steps for
//! several commands at once. Most commands need only a few of those steps, and take the `shortcut`.
//!
//! Note [One step]: a command takes its tick, reads its buffers' hazards and updates them while it
//! holds its stream's lock and the locks of all those buffers. So any two commands that share a
//! buffer agree on which came first, and commands wait only on earlier ones.

mod admit;
mod order;
mod series;
mod shortcut;
mod uses;

use std::sync::Arc;

use ebbtide_gc::SideStream;
use ebbtide_runtime_core::client::{Arg, Span};
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::kernel::Access;
use ebbtide_runtime_core::{Frontier, Future, Point, Result};

use self::order::record_hazards;
use self::uses::{Locked, Resolved, Uses, gather_uses, resolve};
use crate::sequencer::{Op, Sequencer, Waits, Work};
use crate::support::points_of;

impl<D: Driver> Sequencer<D> {
    /// Issues a command that follows the conflicting earlier uses of its arguments, and the points
    /// in `after`. It may block first, as [`admit`](Self::admit) describes.
    ///
    /// An error means that no command was issued. Whatever goes wrong later is reported by the
    /// future. See Note [One step].
    pub(crate) fn issue(
        self: &Arc<Self>,
        work: Work<'_, D>,
        args: &[Arg<'_>],
        after: &[Point],
    ) -> Result<Future> {
        if let (&Work::Device(op), []) = (&work, after)
            && let Some(future) = self.issue_by_shortcut(op, args)
        {
            return Ok(future);
        }
        self.issue_in_general(work, args, after)
    }

    #[inline(never)]
    fn issue_in_general(
        self: &Arc<Self>,
        work: Work<'_, D>,
        args: &[Arg<'_>],
        after: &[Point],
    ) -> Result<Future> {
        let mut uses = Uses::new();
        gather_uses(args, &mut uses)?;
        // This is declared before the locks so that it is dropped after them.
        let mut move_guard = None;
        let mut buffers = Locked::new();
        let bounded = !matches!(work, Work::Marker);
        let (mut state, charge) =
            self.admit(bounded, &uses, None, &mut buffers, &mut move_guard)?;
        let mut resolved = Resolved::<D>::new();
        resolve(args, &uses, &buffers, &mut resolved);
        if let Work::Device(op) = &work {
            self.prepare(&state, op, &uses, &resolved)?;
        }

        // The command can no longer be refused.
        let mut waits = Waits::new();
        let (outcome, direct) =
            self.assign_tick(&mut state, &work, &uses, &mut buffers, after, &mut waits);
        record_hazards(&outcome, &uses, &mut buffers, &waits);
        self.publish_ticks(&mut state, outcome.tick(), charge);
        // Unlock the buffers. The stream stays locked, so commands reach the driver in tick order.
        buffers.clear();

        if let Some(held) = self.submit_or_hold(outcome.tick(), work, direct, &mut waits, &resolved)
        {
            state.held.push_back(held);
            // If earlier commands are held, whoever resumes them goes on to this one.
            if state.held.len() == 1 {
                drop(state);
                self.resume_held();
            }
        }
        Ok(outcome.into())
    }

    /// Issues a copy that the device does.
    pub(crate) fn copy(self: &Arc<Self>, src: Span<'_>, dst: Span<'_>) -> Result<Future> {
        let args = [Arg::Array(src, Access::Read), Arg::Array(dst, Access::Overwrite)];
        self.issue(Work::Device(Op::Copy), &args, &[])
    }
}

/// A device's side stream, as the side-stream collector sees it. To make the stream follow a
/// block's uses, it issues a marker that waits for them.
pub(crate) struct CollectorStream<D: Driver>(pub(crate) Arc<Sequencer<D>>);

impl<D: Driver> SideStream for CollectorStream<D> {
    fn follow(&self, uses: &Frontier) -> Option<Point> {
        points_of(&self.0.issue(Work::Marker, &[], uses).ok()?).pop()
    }
}
