//! Commands that are held on the host, and how they are resumed.
//!
//! Note [A device never waits on the host]: a command reaches the driver only when the callbacks
//! and jobs before it on its stream have ended, its gates have completed, and its other waits have
//! been submitted. Until then it is held, and so is every later command of the stream. Only the
//! first held command is ever examined, by whichever thread has just removed an obstacle, so no
//! thread is set aside for this.
//!
//! Callbacks and jobs are always held, since they never go to the driver: a worker runs them when
//! they reach the front. So are commands whose inputs have failed, which are retired without
//! running. A library call is held too, though its worker may give it to the driver.

use std::mem;
use std::sync::Arc;

use ebbtide_runtime_core::contract::library::LibraryMode;
use ebbtide_runtime_core::driver::{Driver, Queue};
use ebbtide_runtime_core::{
    Error, ErrorKind, Failure, Notify, Point, Promise, Result, Tick, Until, notify_all, scope,
};

use super::command::{HeldStep, Op};
use super::state::{HeldCommand, Resuming, Sequencer, SequencerState, Wait};
use super::table::StreamTable;

/// What `resume_held` has to do once it has released the stream's lock, because it takes other
/// locks or calls other streams.
enum AfterUnlock<D: Driver> {
    Nothing,
    /// Ask to be resumed when this peer has submitted this tick.
    AwaitSubmission(Arc<Sequencer<D>>, Tick),
    /// Ask to be resumed when `point` has completed or is lost. If `urgent`, real work is waiting,
    /// so the driver is told to start the point's batch.
    AwaitCompletion {
        point: Point,
        urgent: bool,
    },
    /// Fail this tick, and spread the failure.
    Fail(Tick, Error),
    /// Report that this stream's device is lost.
    Lose(Error),
}

impl<D: Driver> Sequencer<D> {
    /// Starts as many held commands as can start, and arranges to be called again when the next
    /// one's obstacle has gone. The caller holds no lock.
    pub(crate) fn resume_held(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if state.resuming != Resuming::Idle {
            state.resuming = Resuming::LookAgain;
            return;
        }
        loop {
            state.resuming = Resuming::Running;
            let mut wake = false;
            let next = self.advance_held(&mut state, &mut wake);
            let lost = self.timeline.lost().is_some();
            let ready = |(tick, _): &mut (Tick, _)| lost || self.has_submitted(*tick);
            let submission_watchers: Vec<_> =
                state.submission_watchers.extract_if(.., ready).collect();
            drop(state);

            if wake {
                self.timeline.wake();
            }
            notify_all(submission_watchers.into_iter().map(|(_, watcher)| watcher));
            let again = self.perform(next);

            state = self.state.lock();
            if !again && state.resuming == Resuming::Running {
                state.resuming = Resuming::Idle;
                return;
            }
        }
    }

    /// The part of `resume_held` that runs under the lock. It works through the held commands until
    /// one cannot go on. It sets `wake` if it has completed a tick whose waiters must be woken.
    fn advance_held(
        self: &Arc<Self>,
        state: &mut SequencerState<D>,
        wake: &mut bool,
    ) -> AfterUnlock<D> {
        if self.timeline.lost().is_some() {
            state.held.clear();
            self.timeline.unhold(Tick::MAX);
        }
        while let Some(HeldCommand { tick, waits, step }) = state.held.front_mut() {
            let tick = *tick;
            // First deal with failures. A command that has failed, or whose input has, is left with
            // the step `Retire`. Any other gets its step back.
            match mem::replace(step, HeldStep::Retire) {
                HeldStep::Fail(error) if error.kind() == ErrorKind::DeviceLost => {
                    *step = HeldStep::Busy;
                    return AfterUnlock::Lose(error);
                }
                HeldStep::Fail(error) => {
                    // The part still uses the command's memory, so the host cannot retire the tick.
                    if self.queue().is_some_and(Queue::has_queued_part) {
                        *step = HeldStep::FollowPart;
                    }
                    return AfterUnlock::Fail(tick, error);
                }
                skipped if skipped.reads_inputs() && state.failures.has_failed(tick) => {}
                other => *step = other,
            }
            if let Some(obstacle) = self.obstacle(tick, waits, step) {
                return obstacle;
            }
            match mem::replace(step, HeldStep::Busy) {
                // Only now are the gates known to have completed, and so to have passed on any
                // failure of theirs.
                skipped if skipped.reads_inputs() && state.failures.has_failed(tick) => {
                    *step = HeldStep::Retire;
                    continue;
                }
                HeldStep::Submit(op, args) => {
                    let op = op.map(|it| it, |it| it, |it| it);
                    if let Err(error) = self.submit(tick, waits, op, &args) {
                        *step = HeldStep::Fail(error);
                        continue;
                    }
                }
                HeldStep::FollowPart => {
                    if let Err(error) = self.submit(tick, waits, Op::Barrier, &[]) {
                        return AfterUnlock::Lose(error);
                    }
                }
                HeldStep::Call(callback) => {
                    self.run_on_worker(tick, HeldStep::Retire, move |point| {
                        point.run_callback(callback.into_inner())
                    });
                    return AfterUnlock::Nothing;
                }
                HeldStep::Run(job, args) => {
                    self.run_on_worker(tick, HeldStep::Retire, move |point| {
                        scope::as_task(Some(point), || job.into_inner()(&args))
                    });
                    return AfterUnlock::Nothing;
                }
                HeldStep::CallLibrary(mode, job, args) => {
                    let on_stream = mode == LibraryMode::OnStream;
                    let next = if on_stream { HeldStep::Submitted } else { HeldStep::Retire };
                    self.run_on_worker(tick, next, move |point| {
                        scope::as_task(Some(point), || job.into_inner()(point, &args))
                    });
                    return AfterUnlock::Nothing;
                }
                HeldStep::Submitted => self.set_submitted(tick),
                HeldStep::Retire => {
                    *wake |= self.timeline.advance(tick);
                    // This is `tick`, unless the device has been lost meanwhile, which freezes the
                    // timeline.
                    self.set_submitted(self.timeline.completed());
                }
                HeldStep::Busy | HeldStep::Fail(_) => return AfterUnlock::Nothing,
            }
            state.held.pop_front();
            self.timeline.unhold(tick);
        }
        AfterUnlock::Nothing
    }

    /// What keeps the first held command from taking its step, if anything does.
    ///
    /// A step for the device needs its peers' ticks only to be submitted. A step on the host needs
    /// all its waits, and the stream's earlier ticks, to have completed.
    fn obstacle(
        &self,
        tick: Tick,
        waits: &mut Vec<Wait<D>>,
        step: &mut HeldStep<D>,
    ) -> Option<AfterUnlock<D>> {
        let on_device = step.is_for_device();
        let urgent = !matches!(step, HeldStep::Retire);
        for (index, Wait { point, peer }) in waits.iter().enumerate() {
            if let Some(loss) = point.timeline().loss(point.tick()) {
                // A peer is on this device, so this stream is lost with it. The loss of a gate
                // fails only this command.
                if peer.is_some() {
                    return Some(AfterUnlock::Lose(loss));
                }
                waits.swap_remove(index);
                *step = HeldStep::Retire;
                return Some(AfterUnlock::Fail(tick, loss));
            }
            match peer {
                _ if point.is_complete() => {}
                Some(peer) if on_device && peer.has_submitted(point.tick()) => {}
                Some(peer) if on_device => {
                    return Some(AfterUnlock::AwaitSubmission(peer.clone(), point.tick()));
                }
                _ => return Some(AfterUnlock::AwaitCompletion { point: point.clone(), urgent }),
            }
        }
        (!on_device && self.timeline.completed() < tick - 1)
            .then(|| AfterUnlock::AwaitCompletion { point: self.timeline.point(tick - 1), urgent })
    }

    /// Does what `advance_held` has asked for, under no lock. Returns whether the first held
    /// command must be examined again at once.
    fn perform(self: &Arc<Self>, next: AfterUnlock<D>) -> bool {
        match next {
            AfterUnlock::Nothing => false,
            AfterUnlock::AwaitSubmission(peer, tick) => !peer.watch_submission(tick, self.clone()),
            AfterUnlock::AwaitCompletion { point, urgent } => {
                if urgent {
                    point.timeline().hasten(point.tick());
                }
                point.watch(Until::Settled, self.clone()).is_none()
            }
            AfterUnlock::Fail(tick, error) => {
                self.fail(tick, error);
                true
            }
            // The thread that records the loss resumes every stream of the device, including this
            // one.
            AfterUnlock::Lose(error) => {
                self.lose_device(&error);
                false
            }
        }
    }

    /// Has a worker run `step`, which is the callback or job of the first held command. If that
    /// succeeds, the command goes on to the step `next`.
    fn run_on_worker(
        self: &Arc<Self>,
        tick: Tick,
        next: HeldStep<D>,
        step: impl FnOnce(&Point) -> Result<()> + Send + 'static,
    ) {
        let this = self.clone();
        self.context.workers.spawn(move || {
            let result = step(&this.timeline.point(tick));
            this.finish_on_worker(tick, result.map_or_else(HeldStep::Fail, |()| next));
        });
    }

    /// Records the step that follows a callback or job, and resumes the commands behind it.
    fn finish_on_worker(self: &Arc<Self>, tick: Tick, next: HeldStep<D>) {
        let mut state = self.state.lock();
        // If the device was lost meanwhile, the held commands have been discarded.
        if let Some(held) = state.held.front_mut().filter(|held| held.tick == tick) {
            held.step = next;
        }
        drop(state);
        self.resume_held();
    }

    /// Asks for `waiter` to be told when `tick` is submitted or the device is lost. If that has
    /// happened already, it returns false and never tells the waiter.
    fn watch_submission(&self, tick: Tick, waiter: Arc<dyn Notify>) -> bool {
        let mut state = self.state.lock();
        let waiting = !self.has_submitted(tick) && self.timeline.lost().is_none();
        if waiting {
            state.submission_watchers.push((tick, waiter));
        }
        waiting
    }

    /// Blocks until `point`, which is on this stream, has been submitted, and then flushes it.
    /// Native code can then be made to wait for it.
    pub(crate) fn wait_until_submitted(&self, point: &Point) -> Result<()> {
        /// A watcher that completes its promise by being dropped, which happens when it has been
        /// told or has been withdrawn.
        struct Submitted(#[expect(dead_code)] Promise);
        impl Notify for Submitted {
            fn notify(self: Arc<Self>) {}
        }
        let promise = Promise::new(&self.context.workers, std::slice::from_ref(point));
        let submitted = promise.point();
        let waiter: Arc<dyn Notify> = Arc::new(Submitted(promise));
        let ours = Arc::downgrade(&waiter);
        if self.watch_submission(point.tick(), waiter.clone()) {
            drop(waiter);
            // If the wait fails, the watcher is withdrawn. It is dropped only after the lock has
            // been released, since that completes the promise.
            submitted.wait(None).inspect_err(|_| {
                let is_ours = |(_, it): &mut (_, Arc<_>)| ours.ptr_eq(&Arc::downgrade(it));
                let withdrawn: Vec<_> =
                    self.state.lock().submission_watchers.extract_if(.., is_ours).collect();
                drop(withdrawn);
            })?;
        }
        self.timeline.hasten(point.tick());
        self.timeline.loss(point.tick()).map_or(Ok(()), Err)
    }

    /// Reports that this stream's device is lost. The caller holds no lock.
    pub(super) fn lose_device(&self, error: &Error) {
        if let Some(stream_table) = self.context.stream_table.upgrade() {
            stream_table.lose(self.device, error);
        }
    }

    /// Keeps the loss of the device for the client's `synchronize` to report.
    fn note_loss(&self, failure: &Failure) {
        self.state.lock().failures.inherited.remember(0, failure);
    }
}

impl<D: Driver> Notify for Sequencer<D> {
    fn notify(self: Arc<Self>) {
        self.resume_held();
    }
}

impl<D: Driver> StreamTable<D> {
    /// Records that `device` is lost, unless that is known already. Every unfinished tick of its
    /// streams fails, and their held commands are discarded. The ticks do not count as complete
    /// until the queues have stopped, so the memory that they use stays in quarantine.
    pub(crate) fn lose(&self, device: usize, error: &Error) {
        let mut streams = self.streams.lock();
        if streams.lost.iter().any(|(lost, _)| *lost == device) {
            return;
        }
        let error = match error.kind() {
            ErrorKind::DeviceLost => error.clone(),
            _ => Error::new(ErrorKind::DeviceLost, format!("device {device} was lost: {error}")),
        };
        streams.lost.push((device, error.clone()));
        let affected: Vec<_> =
            streams.all.iter().filter(|it| it.device == device).cloned().collect();
        drop(streams);
        let failure = Failure::new(error.clone());
        affected.iter().for_each(|stream| stream.note_loss(&failure));
        affected.iter().for_each(|stream| stream.timeline.lose(&error));
        affected.iter().for_each(|stream| stream.resume_held());
    }
}
