//! Giving a command its place in the order of work.
//!
//! Note [One step]: a command takes its tick, reads its buffers' hazards and updates them while it
//! holds its stream's lock and the locks of all those buffers. So any two commands that share a
//! buffer agree on which came first, and commands wait only on earlier ones.

use std::ptr;
use std::sync::Arc;

use ebbtide_runtime_core::client::{Arg, Span};
use ebbtide_runtime_core::driver::{self, Driver};
use ebbtide_runtime_core::kernel::Access;
use ebbtide_runtime_core::sync::MutexGuard;
use ebbtide_runtime_core::{
    Failure, Frontier, Future, Outcome, Point, Reach, Result, Tick, ensure, scope,
};
use smallvec::SmallVec;

use super::held::{Held, Step};
use super::{Duty, Op, OpRef, Sequencer, State, Wait, Work};
use crate::buffer::{self, Buffer};
use crate::moves::Turn;

/// Launches with more arguments than this allocate.
const INLINE_ARGS: usize = 16;

/// However far a stream may run ahead, it forgets finished commands this often.
const TIDY_EVERY: Tick = 1024;

/// What a command does with one buffer, over all its arguments.
pub(super) struct Use<'a, D: Driver> {
    buffer: &'a Buffer<D>,
    writes: bool,
    /// Some argument may depend on the old contents.
    reads: bool,
    /// Some argument replaces all of them.
    replaces: bool,
}

pub(super) type Uses<'a, D> = SmallVec<[Use<'a, D>; INLINE_ARGS]>;
pub(super) type Locked<'a, D> = SmallVec<[MutexGuard<'a, buffer::State<D>>; INLINE_ARGS]>;
pub(super) type Resolved<D> = SmallVec<[driver::Arg<<D as Driver>::Slab>; INLINE_ARGS]>;
pub(super) type Waits<D> = SmallVec<[Wait<D>; 4]>;

/// Where among `uses` the buffer with this [order](Buffer::lock_order) is, or belongs.
#[inline]
pub(super) fn position<D: Driver>(uses: &Uses<'_, D>, order: usize) -> usize {
    let is_before = |it: &Use<'_, D>| it.buffer.lock_order() < order;
    match uses.spilled() {
        true => uses.partition_point(is_before),
        false => uses.iter().take_while(|it| is_before(it)).count(),
    }
}

/// Fills `uses` with the buffers of `args`, each once, in the order that they are locked in.
#[inline(always)]
pub(super) fn gather_uses<'a, D: Driver>(args: &[Arg<'a>], uses: &mut Uses<'a, D>) -> Result<()> {
    for arg in args {
        let Arg::Array(span, access) = arg else { continue };
        let buffer = Buffer::<D>::of(span)?;
        let index = position(uses, buffer.lock_order());
        if !uses.get(index).is_some_and(|it| ptr::eq(it.buffer, buffer)) {
            uses.insert(index, Use { buffer, writes: false, reads: false, replaces: false });
        }
        let it = &mut uses[index];
        it.writes |= access.writes();
        it.reads |= *access != Access::Overwrite;
        it.replaces |= *access == Access::Overwrite && span.len == buffer.len;
    }
    Ok(())
}

/// Fills `resolved` with `args` as the driver takes them.
#[inline(always)]
pub(super) fn resolve<D: Driver>(
    args: &[Arg<'_>],
    uses: &Uses<'_, D>,
    buffers: &Locked<'_, D>,
    resolved: &mut Resolved<D>,
) {
    for arg in args {
        resolved.push(match *arg {
            Arg::Scalar(value) => driver::Arg::Scalar(value),
            Arg::Array(span @ Span { buffer, offset, len }, access) => {
                let order = match cfg!(ebbtide_loom) {
                    true => Buffer::<D>::of(&span).map_or(0, Buffer::lock_order),
                    false => ptr::from_ref(buffer).addr(),
                };
                let region = buffers[position(uses, order)].region;
                driver::Arg::Array(region.part(offset, len), access)
            }
        });
    }
}

impl<D: Driver> Sequencer<D> {
    pub(crate) fn copy(self: &Arc<Self>, src: Span<'_>, dst: Span<'_>) -> Result<Future> {
        let args = [Arg::Array(src, Access::Read), Arg::Array(dst, Access::Overwrite)];
        self.issue(Work::Device(Op::Copy), &args, &[])
    }

    /// Issues a command that follows the earlier uses of its arguments, and `after`. An error means
    /// that nothing has changed. See Note [One step].
    pub(crate) fn issue(
        self: &Arc<Self>,
        work: Work<'_, D>,
        args: &[Arg<'_>],
        after: &[Point],
    ) -> Result<Future> {
        let mut uses = Uses::new();
        gather_uses(args, &mut uses)?;
        let (mut turn, mut buffers) = (None, Locked::new());
        let bounded = !matches!(work, Work::Marker);
        let (mut state, charge) = self.admit(bounded, &uses, &mut buffers, &mut turn)?;
        let mut resolved = Resolved::<D>::new();
        resolve(args, &uses, &buffers, &mut resolved);
        if let Work::Device(op) = &work {
            self.prepare(op, &uses, &resolved)?;
        }

        // Nothing fails from here on.
        let mut waits = Waits::new();
        let (outcome, direct) =
            self.open(&mut state, &work, (&uses, &mut buffers), after, &mut waits);
        record(&outcome, &uses, &mut buffers, &waits);
        self.announce(&mut state, outcome.tick(), charge);
        buffers.clear();

        if let Some(held) = self.start(outcome.tick(), (work, direct), &mut waits, &resolved) {
            state.held.push_back(held);
            if state.held.len() == 1 {
                drop(state);
                self.pump();
            }
        }
        Ok(outcome.into())
    }

    /// Gives `work` the next tick, and finds its waits and the failures of its inputs. Also says
    /// whether the driver can have it at once.
    #[inline(always)]
    pub(super) fn open(
        &self,
        state: &mut State<D>,
        work: &Work<'_, D>,
        (uses, buffers): (&Uses<'_, D>, &mut Locked<'_, D>),
        after: &[Point],
        waits: &mut Waits<D>,
    ) -> (Outcome, bool) {
        let tick = state.issued + 1;
        let outcome = state.failures.ledger.open(tick);
        self.gather_waits(state, uses, buffers, after, waits);
        let failure = self.link_inputs(state, tick, uses, buffers);
        let doomed = failure.map(|cause| self.doom_locked(&mut state.failures, tick, cause));
        let direct = matches!(work, Work::Device(_))
            && doomed.is_none()
            && state.held.is_empty()
            && waits.iter().all(Wait::driver_can_take);
        if !direct && !waits.is_empty() {
            self.timeline.hold(tick, waits.iter().map(|wait| wait.point.clone()));
        }
        (outcome, direct)
    }

    /// Counts the ticks up to `tick` as issued.
    #[inline]
    pub(super) fn announce(&self, state: &mut State<D>, tick: Tick, charge: u64) {
        state.window.charge(tick, charge);
        state.issued = tick;
        self.timeline.set_issued(tick);
    }

    /// Submits work that is direct, and returns what has to be held otherwise.
    #[inline]
    pub(super) fn start(
        &self,
        tick: Tick,
        (work, direct): (Work<'_, D>, bool),
        waits: &mut Waits<D>,
        args: &[driver::Arg<D::Slab>],
    ) -> Option<Held<D>> {
        let step = match work {
            Work::Device(op) if direct => Step::Fail(self.submit(tick, waits, op, args).err()?),
            work => Step::new(work, || args.into()),
        };
        Some(Held { tick, waits: waits.drain(..).collect(), step })
    }

    /// Takes the locks once the buffers are on the device and the stream has room, if it is `bounded`.
    /// Returns the command's charge in bytes. It holds no lock while it waits. A `turn` that it has
    /// to take must outlast the locks.
    #[inline(always)]
    pub(super) fn admit<'a>(
        &self,
        bounded: bool,
        uses: &Uses<'a, D>,
        buffers: &mut Locked<'a, D>,
        turn: &mut Option<Turn>,
    ) -> Result<(MutexGuard<'_, State<D>>, u64)> {
        let limits = (self.common.run_ahead_commands, self.common.run_ahead_bytes);
        loop {
            let mut state = self.state.lock();
            self.check_usable()?;
            let (mut charge, mut away) = (0, false);
            for it in uses {
                let buffer = it.buffer.lock_live()?;
                charge += if buffer.hazards.involve(&self.timeline) { 0 } else { it.buffer.len };
                away |= buffer.is_spilled() | buffer.wanted;
                buffers.push(buffer);
            }
            let next = state.issued + 1;
            let mut blocker = state.window.blocker(next, charge, limits);
            if blocker.is_some() || next.is_multiple_of(TIDY_EVERY) {
                let completed = self.timeline.completed();
                state.window.advance(completed);
                state.failures.forget_links(completed);
                blocker = state.window.blocker(next, charge, limits);
            }
            match blocker {
                Some(tick) if bounded && turn.is_none() && !scope::in_runtime_code() => {
                    buffers.clear();
                    drop(state);
                    self.timeline.point(tick).wait(None)?;
                }
                _ if away => {
                    buffers.clear();
                    drop(state);
                    // See Note [The turn]: with it, this is not reached again.
                    let needed: Vec<_> = uses.iter().map(|it| it.buffer).collect();
                    *turn = Some(needed[0].runtime.bring_back(&needed)?);
                }
                _ => {
                    if self.common.spill && self.duty != Duty::Transfers && !uses.is_empty() {
                        let now = uses[0].buffer.runtime.tick();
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
        let driver = &self.common.driver;
        if let Op::Launch(kernel, grid) = op {
            for Use { buffer, .. } in uses {
                ensure!(
                    buffer.reach != Reach::None,
                    InvalidArgument,
                    "a kernel of this device cannot reach {} memory; use `copy_to` first",
                    buffer.memory.kind
                );
            }
            driver.check_launch(self.device, kernel, *grid, args)?;
        }
        if self.queue.get().is_none() {
            let (device, progress) = (self.device, self.reporter.clone());
            let queue = match self.duty {
                Duty::General => driver.queue(device, progress),
                Duty::Transfers => driver.transfer_queue(device, progress),
                // SAFETY: whoever adopts this stream vouches for the handle until its work ends.
                Duty::Adopted(handle) => unsafe { driver.adopted_queue(device, handle, progress) },
            }?;
            self.queue.get_or_init(|| queue);
        }
        Ok(())
    }

    /// Finds the unfinished points of other timelines that the stream is not yet ordered after.
    #[inline]
    fn gather_waits(
        &self,
        state: &mut State<D>,
        uses: &Uses<'_, D>,
        buffers: &Locked<'_, D>,
        after: &[Point],
        waits: &mut Waits<D>,
    ) {
        let is_own = |(it, buffer): (&Use<'_, D>, &MutexGuard<'_, buffer::State<D>>)| {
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
            let wait = self.wait_for(point.clone());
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
        state: &mut State<D>,
        tick: Tick,
        uses: &Uses<'_, D>,
        buffers: &mut Locked<'_, D>,
    ) -> Option<Failure> {
        for (_, buffer) in uses.iter().zip(buffers).filter(|(it, _)| it.reads || !it.replaces) {
            let Some(producer) = &buffer.hazards.producer else { continue };
            // Completion first: a failure is recorded before its tick completes.
            let finished = match Arc::ptr_eq(producer.timeline(), &self.timeline) {
                true => producer.tick() <= state.window.completed,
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
pub(super) fn record<D: Driver>(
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

impl<D: Driver> Wait<D> {
    #[inline]
    fn driver_can_take(&self) -> bool {
        self.peer.as_ref().is_some_and(|peer| peer.has_submitted(self.point.tick()))
    }
}
