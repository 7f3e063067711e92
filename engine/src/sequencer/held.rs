//! Commands that are held on the host, and how they get going again.
//!
//! Note [A device never waits on the host]: a command reaches the driver only when the callbacks
//! before it have ended, its gates have completed and its other waits have been submitted. Until
//! then it and all after it stay here. Only the first is ever looked at, by whichever thread
//! removed its last obstacle, so no thread is set aside for this.

use std::mem;
use std::sync::Arc;

use ebbtide_runtime_core::client::Callback;
use ebbtide_runtime_core::driver::{Arg, Driver};
use ebbtide_runtime_core::{
    Error, ErrorKind, Notify, Offloaded, Point, Promise, Result, Tick, Until, notify_all, scope,
};

use super::work::OwnedOp;
use super::{Job, Sequencer, State, Wait, Work};

pub(super) struct Held<D: Driver> {
    pub(super) tick: Tick,
    pub(super) waits: Vec<Wait<D>>,
    pub(super) step: Step<D>,
}

pub(super) enum Step<D: Driver> {
    Submit(OwnedOp<D>, Arc<[Arg<D::Slab>]>),
    Call(Offloaded<Callback>),
    Run(Offloaded<Job<D>>, Arc<[Arg<D::Slab>]>),
    /// The callback or job is running.
    Busy,
    /// It has failed, but nobody knows yet.
    Fail(Error),
    /// Nothing is left to do but to complete the tick, after all that it follows.
    Retire,
}

impl<D: Driver> Step<D> {
    pub(super) fn new(work: Work<'_, D>, args: impl FnOnce() -> Arc<[Arg<D::Slab>]>) -> Self {
        match work {
            Work::Device(op) => Self::Submit(op.map(|&it| it.clone(), |&it| it.clone()), args()),
            Work::Host(callback) => Self::Call(callback),
            Work::Job(job) => Self::Run(job, args()),
            Work::Marker => Self::Retire,
        }
    }
}

/// What the pump does after unlocking.
enum Next<D: Driver> {
    Rest,
    AwaitSubmission(Arc<Sequencer<D>>, Tick),
    /// Waits for a point, which the driver should get on with if the flag is set.
    AwaitCompletion(Point, bool),
    Fail(Tick, Error),
    Lose(Error),
}

impl<D: Driver> Notify for Sequencer<D> {
    fn notify(self: Arc<Self>) {
        self.pump();
    }
}

impl<D: Driver> Sequencer<D> {
    /// Gets as many held commands going as can be. Call it under no lock.
    pub(crate) fn pump(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if let Some(again) = &mut state.pumping {
            *again = true;
            return;
        }
        loop {
            state.pumping = Some(false);
            let mut wake = false;
            let next = self.advance(&mut state, &mut wake);
            let lost = self.timeline.lost().is_some();
            let ready = |(tick, _): &mut (Tick, _)| lost || self.has_submitted(*tick);
            let dependants: Vec<_> = state.dependants.extract_if(.., ready).collect();
            drop(state);

            if wake {
                self.timeline.wake();
            }
            notify_all(dependants.into_iter().map(|(_, dependant)| dependant));
            let again = self.perform(next);

            state = self.state.lock();
            if !again && state.pumping == Some(false) {
                state.pumping = None;
                return;
            }
        }
    }

    /// The part of the pump that runs under the lock.
    fn advance(self: &Arc<Self>, state: &mut State<D>, wake: &mut bool) -> Next<D> {
        if self.timeline.lost().is_some() {
            state.held.clear();
            self.timeline.unhold(Tick::MAX);
        }
        while let Some(Held { tick, waits, step }) = state.held.front_mut() {
            let tick = *tick;
            match mem::replace(step, Step::Retire) {
                Step::Fail(error) if error.kind() == ErrorKind::DeviceLost => {
                    *step = Step::Busy;
                    return Next::Lose(error);
                }
                Step::Fail(error) => return Next::Fail(tick, error),
                Step::Submit(..) | Step::Run(..) if state.failures.has_failed(tick) => {}
                other => *step = other,
            }
            if let Some(obstacle) = self.obstacle(tick, waits, step) {
                return obstacle;
            }
            match mem::replace(step, Step::Busy) {
                // Its gates have only just completed, and may have failed.
                Step::Submit(..) | Step::Run(..) if state.failures.has_failed(tick) => {
                    *step = Step::Retire;
                    continue;
                }
                Step::Submit(op, args) => {
                    if let Err(error) = self.submit(tick, waits, op.map(|it| it, |it| it), &args) {
                        *step = Step::Fail(error);
                        continue;
                    }
                }
                Step::Call(callback) => {
                    self.run(tick, move |point| point.run_callback(callback.into_inner()));
                    return Next::Rest;
                }
                Step::Run(job, args) => {
                    self.run(tick, move |point| {
                        scope::as_task(Some(point), || job.into_inner()(&args))
                    });
                    return Next::Rest;
                }
                Step::Retire => {
                    *wake |= self.timeline.advance(tick);
                    // Not if the device has been lost meanwhile, which froze the timeline.
                    self.set_submitted(self.timeline.completed());
                }
                Step::Busy | Step::Fail(_) => return Next::Rest,
            }
            state.held.pop_front();
            self.timeline.unhold(tick);
        }
        Next::Rest
    }

    /// What keeps the first held command from its step, if anything.
    fn obstacle(
        &self,
        tick: Tick,
        waits: &mut Vec<Wait<D>>,
        step: &mut Step<D>,
    ) -> Option<Next<D>> {
        let (on_device, urgent) = (matches!(step, Step::Submit(..)), !matches!(step, Step::Retire));
        for (index, Wait { point, peer }) in waits.iter().enumerate() {
            if let Some(loss) = point.timeline().loss(point.tick()) {
                if peer.is_some() {
                    return Some(Next::Lose(loss));
                }
                waits.swap_remove(index);
                *step = Step::Retire;
                return Some(Next::Fail(tick, loss));
            }
            match peer {
                _ if point.is_complete() => {}
                Some(peer) if on_device && peer.has_submitted(point.tick()) => {}
                Some(peer) if on_device => {
                    return Some(Next::AwaitSubmission(peer.clone(), point.tick()));
                }
                _ => return Some(Next::AwaitCompletion(point.clone(), urgent)),
            }
        }
        (!on_device && self.timeline.completed() < tick - 1)
            .then(|| Next::AwaitCompletion(self.timeline.point(tick - 1), urgent))
    }

    /// Returns whether the first held command needs another look now.
    fn perform(self: &Arc<Self>, next: Next<D>) -> bool {
        match next {
            Next::Rest => false,
            Next::AwaitSubmission(peer, tick) => !peer.watch_submission(tick, self.clone()),
            Next::AwaitCompletion(point, urgent) => {
                if urgent {
                    point.timeline().hasten(point.tick());
                }
                point.watch(Until::Settled, self.clone()).is_none()
            }
            Next::Fail(tick, error) => {
                self.fail(tick, error);
                true
            }
            // Whoever records the loss pumps every stream of the device.
            Next::Lose(error) => {
                self.lose_device(&error);
                false
            }
        }
    }

    /// Has a worker do the first held command.
    fn run(self: &Arc<Self>, tick: Tick, step: impl FnOnce(&Point) -> Result<()> + Send + 'static) {
        let this = self.clone();
        self.common.workers.spawn(move || this.finish(tick, step(&this.timeline.point(tick))));
    }

    fn finish(self: &Arc<Self>, tick: Tick, result: Result<()>) {
        let mut state = self.state.lock();
        // After a loss of the device, the command has gone.
        if let Some(held) = state.held.front_mut().filter(|held| held.tick == tick) {
            held.step = result.map_or_else(Step::Fail, |()| Step::Retire);
        }
        drop(state);
        self.pump();
    }

    /// Asks for `waiter` to be told when `tick` is submitted or lost. Returns false if it is.
    fn watch_submission(&self, tick: Tick, waiter: Arc<dyn Notify>) -> bool {
        let mut state = self.state.lock();
        let waiting = !self.has_submitted(tick) && self.timeline.lost().is_none();
        if waiting {
            state.dependants.push((tick, waiter));
        }
        waiting
    }

    /// Blocks until the device has been given `point`, which is on this stream.
    pub(crate) fn wait_until_submitted(&self, point: &Point) -> Result<()> {
        /// Its end, by being told or by being withdrawn, completes the promise.
        struct Submitted(#[expect(dead_code)] Promise);
        impl Notify for Submitted {
            fn notify(self: Arc<Self>) {}
        }
        let promise = Promise::new(&self.common.workers, std::slice::from_ref(point));
        let submitted = promise.point();
        let waiter: Arc<dyn Notify> = Arc::new(Submitted(promise));
        let ours = Arc::downgrade(&waiter);
        if self.watch_submission(point.tick(), waiter.clone()) {
            drop(waiter);
            submitted.wait(None).inspect_err(|_| {
                let is_ours = |(_, it): &mut (_, Arc<_>)| ours.ptr_eq(&Arc::downgrade(it));
                let withdrawn: Vec<_> =
                    self.state.lock().dependants.extract_if(.., is_ours).collect();
                drop(withdrawn);
            })?;
        }
        self.timeline.hasten(point.tick());
        self.timeline.loss(point.tick()).map_or(Ok(()), Err)
    }
}
