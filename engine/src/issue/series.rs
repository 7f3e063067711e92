//! Issuing several commands as one use of their buffers, which is how a graph is executed.
//!
//! Note [A series]: an execution is cut into several commands around its host callbacks, yet no
//! other use of its buffers may come between them. So the commands take consecutive ticks in one
//! step. The first has all the waits, each passes its failure on to the next, and the buffers'
//! hazards name the last. Donated buffers change hands in the same step, so any other use of one
//! either comes before the series or is refused.

use std::sync::Arc;

use ebbtide_runtime_core::client::Arg;
use ebbtide_runtime_core::driver::{self, Driver};
use ebbtide_runtime_core::{Future, Result, Scalar};

use super::order::record_hazards;
use super::uses::{Locked, Resolved, Uses, gather_uses, position, resolve};
use crate::buffer::Buffer;
use crate::sequencer::{HeldCommand, HeldStep, Op, Sequencer, Waits, Work};

/// Fails if any of `donors`, which are among `uses`, cannot be donated.
fn check_donors<D: Driver>(
    donors: &[&Buffer<D>],
    uses: &Uses<'_, D>,
    buffers: &Locked<'_, D>,
) -> Result<()> {
    donors
        .iter()
        .try_for_each(|&donor| buffers[position(uses, donor.lock_order())].check_donation())
}

impl<D: Driver> Sequencer<D> {
    /// Issues a barrier, even if the stream has run too far ahead. This is for `synchronize`, which
    /// then waits for the barrier with its own deadline.
    pub(crate) fn fence(self: &Arc<Self>) -> Result<Future> {
        self.issue_series([Work::Device(Op::Barrier)], &[], &[], false).map(|(future, _)| future)
    }

    /// Waits until the stream has room for a series with these arguments, and fails if the series
    /// would be refused now. It issues nothing. `resident` is given if the series will be
    /// [in place](Self::issue_series_in_place).
    pub(crate) fn check_series(
        &self,
        args: &[Arg<'_>],
        donors: &[&Buffer<D>],
        resident: Option<&[&Buffer<D>]>,
    ) -> Result<()> {
        let mut uses = Uses::new();
        let mut move_guard = None;
        let mut buffers = Locked::new();
        gather_uses(args, &mut uses)?;
        let (state, _) = self.admit(true, &uses, resident, &mut buffers, &mut move_guard)?;
        self.prepare(&state, &Op::Barrier, &uses, &[])?;
        let checked = check_donors(donors, &uses, &buffers);
        buffers.clear();
        checked
    }

    /// Issues `works`, of which there is at least one, with `args` as the arguments of each. If
    /// `bounded`, it first waits for room in the stream's run-ahead.
    ///
    /// The `donors` are buffers among `args`. Each is deleted, and a new buffer over its memory is
    /// returned in the same order, beside the future of the last command. An error means that
    /// nothing was issued or donated. See Note [A series].
    pub(crate) fn issue_series<'a>(
        self: &Arc<Self>,
        works: impl IntoIterator<Item = Work<'a, D>>,
        args: &[Arg<'_>],
        donors: &[&Buffer<D>],
        bounded: bool,
    ) -> Result<(Future, Vec<Buffer<D>>)> {
        self.issue_any_series(works, args, donors, None, bounded)
    }

    /// Like [`issue_series`](Self::issue_series), for jobs that can use spilled buffers on the host.
    /// It restores only those that are `resident`, which are at least one of `args`, sorted by lock
    /// order. After `args`, each job gets a bool for each array there: whether that is spilled.
    ///
    /// Note [Spilled writes]: only such a series writes a spilled buffer, and it is issued under the
    /// move lock. So a thread that has found, under that lock, that a buffer is not spilled or is
    /// not being written, can rely on that until it releases the lock.
    #[cold]
    pub(crate) fn issue_series_in_place<'a>(
        self: &Arc<Self>,
        works: impl IntoIterator<Item = Work<'a, D>>,
        args: &[Arg<'_>],
        donors: &[&Buffer<D>],
        resident: &[&Buffer<D>],
        bounded: bool,
    ) -> Result<(Future, Vec<Buffer<D>>)> {
        self.issue_any_series(works, args, donors, Some(resident), bounded)
    }

    #[inline(always)]
    fn issue_any_series<'a>(
        self: &Arc<Self>,
        works: impl IntoIterator<Item = Work<'a, D>>,
        args: &[Arg<'_>],
        donors: &[&Buffer<D>],
        resident: Option<&[&Buffer<D>]>,
        bounded: bool,
    ) -> Result<(Future, Vec<Buffer<D>>)> {
        let mut works = works.into_iter();
        let first = works.next().expect("there is one");
        let rest: Vec<_> = works.collect();
        let mut uses = Uses::new();
        let mut move_guard = None;
        let mut buffers = Locked::new();
        gather_uses(args, &mut uses)?;
        let (mut state, charge) =
            self.admit(bounded, &uses, resident, &mut buffers, &mut move_guard)?;
        check_donors(donors, &uses, &buffers)?;
        self.prepare(&state, &Op::Barrier, &uses, &[])?;
        let mut resolved = Resolved::<D>::new();
        resolve(args, &uses, &buffers, &mut resolved);
        if resident.is_some() {
            for arg in args {
                let Arg::Array(span, _) = arg else { continue };
                let buffer = &mut buffers[position(&uses, Buffer::<D>::of(span)?.lock_order())];
                // The series has queued for the move lock, which is all that a request asks for.
                buffer.move_requested = false;
                resolved.push(driver::Arg::Scalar(Scalar::new(buffer.is_spilled())));
            }
        }

        // The series can no longer be refused.
        let mut foreign = Vec::new();
        for &donor in donors {
            // If the donor was ever exported, the series must also follow its consumers' work. See
            // Note [Released exports] in `support/sharing.rs`.
            let sharing = std::mem::take(&mut buffers[position(&uses, donor.lock_order())].sharing);
            if let Some(ends) = sharing.end(|| Some(donor.after_foreign_work())) {
                foreign.extend_from_slice(&ends);
            }
        }
        let mut waits = Waits::new();
        let (mut outcome, direct) =
            self.assign_tick(&mut state, &first, &uses, &mut buffers, &foreign, &mut waits);
        let start = outcome.tick();
        for tick in (start + 1..).take(rest.len()) {
            let previous = std::mem::replace(&mut outcome, state.failures.ledger.open(tick));
            match previous.failure() {
                Some(failure) => _ = self.mark_failed_locked(&mut state.failures, tick, failure),
                None => state.failures.link(tick, &previous),
            }
        }
        record_hazards(&outcome, &uses, &mut buffers, &waits);
        self.publish_ticks(&mut state, outcome.tick(), charge);
        let recipients = donors
            .iter()
            .map(|&donor| donor.donate(&mut buffers[position(&uses, donor.lock_order())]));
        let recipients = recipients.collect();
        buffers.clear();

        let was_clear = state.held.is_empty();
        state.held.extend(self.submit_or_hold(start, first, direct, &mut waits, &resolved));
        // The later commands are always held, and share one copy of the arguments.
        let mut shared = None::<Arc<[_]>>;
        for (tick, work) in (start + 1..).zip(rest) {
            let step =
                HeldStep::new(work, || shared.get_or_insert_with(|| resolved[..].into()).clone());
            state.held.push_back(HeldCommand { tick, waits: Vec::new(), step });
        }
        if was_clear && !state.held.is_empty() {
            drop(state);
            self.resume_held();
        }
        Ok((outcome.into(), recipients))
    }
}
