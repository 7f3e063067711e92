//! Loading a schedule: cutting it into parts around its work on the host and its loops and
//! branches, and checking the device's steps against each device.

use std::sync::Arc;

use ebbtide_runtime_core::client::Kernel as AnyKernel;
use ebbtide_runtime_core::driver::{Driver, SharedKernel};
use ebbtide_runtime_core::executable::{
    Formula, Input, Operands, Operator, Output, Schedule, Stage, Stages, Term, Varying,
};
use ebbtide_runtime_core::observer::Purpose;
use ebbtide_runtime_core::replay::{Sequence, SharedSequence, Step};
use ebbtide_runtime_core::{
    DType, ErrorKind, MemoryId, MemoryKind, Offloaded, Reach, Result, Workers, ensure,
};

use super::drive::{Action, DrivenRun, Unrolled};
use super::host::HostRun;
use super::library::LibraryStep;
use super::segments::LargestStep;
use crate::accounts::Charged;
use crate::api::kernel::Kernel;
use crate::buffer::Buffer;
use crate::runtime::Handle;

/// A short counted loop is unrolled into a sequence of up to this many steps, so that one command
/// does many iterations.
const UNROLLED_STEPS: usize = 128;
/// The most steps that unrolling may add to one graph.
const UNROLLING_BUDGET: usize = 1 << 14;

/// A schedule that is ready to execute on some devices.
pub(crate) struct LoadedGraph<D: Driver> {
    pub(super) inputs: Vec<Input>,
    /// The inputs that must be aligned for another dtype than their own.
    pub(super) widened: Vec<(usize, DType)>,
    pub(super) outputs: Vec<Output>,
    pub(super) scratch_bytes: u64,
    /// How many host arrays an execution passes between its steps on the host.
    pub(super) slots: usize,
    /// The parts in the order in which they run. Each becomes one command.
    pub(super) parts: Vec<Part>,
    /// It is present if buffers may spill, so that an execution may have to run in segments.
    pub(super) largest_step: Option<LargestStep>,
    /// One for each device, in the order in which the devices were given.
    pub(super) replicas: Vec<Replica<D>>,
    pub(super) runtime: Handle<D>,
}

/// Consecutive stages that become one command.
pub(super) enum Part {
    /// Steps for the device, as an index into each replica's `sequences`.
    Replay(usize),
    /// Steps for the host, which all replicas share.
    Host(HostRun),
    /// A library call, which all replicas share.
    Library(Arc<LibraryStep>),
    /// The stages from the graph's first loop or branch to its last.
    Driven(DrivenRun),
}

/// What one device has of a loaded graph.
pub(super) struct Replica<D: Driver> {
    pub(super) sequences: Arc<[SharedSequence<D>]>,
    /// The space that its executions allocate in.
    pub(super) memory: MemoryId,
    /// They are in that space, or in its spill space if they would never fit.
    pub(super) constants: Charged<D>,
}

/// Steps, each with the name of its node for use in errors.
type Named<T> = Vec<(String, T)>;

/// Replaces the client level's kernel in a step by the driver's.
fn with_own_kernel<D: Driver>(step: Step<Arc<dyn AnyKernel>>) -> Result<Step<SharedKernel<D>>> {
    Ok(match step {
        Step::Fill { dst, value } => Step::Fill { dst, value },
        Step::Copy { src, dst } => Step::Copy { src, dst },
        Step::Launch { kernel, grid, args } => {
            Step::Launch { kernel: Kernel::<D>::of(&*kernel)?.loaded.clone(), grid, args }
        }
        Step::Varying(varying) => {
            let Varying { step, changes } = *varying;
            Step::Varying(Box::new(Varying { step: with_own_kernel::<D>(step)?, changes }))
        }
        _ => {
            return Err(ebbtide_runtime_core::error!(Unsupported, "the graph has an unknown step"));
        }
    })
}

/// Checks that `device` can run `step`.
fn check_step<D: Driver>(
    runtime: &Handle<D>,
    device: usize,
    step: &Step<SharedKernel<D>>,
) -> Result<()> {
    let driver = &runtime.driver;
    let check = |kernel: &SharedKernel<D>, grid, args: &[_]| {
        runtime.retry_after_trim(|| driver.prepare(device, kernel))?;
        driver.check_launch(device, kernel, grid, args)
    };
    match step {
        Step::Launch { kernel, grid, args } => check(kernel, *grid, args),
        Step::Varying(varying) => {
            ensure!(
                driver.replays_varying_steps(),
                Unsupported,
                "the driver cannot replay a step that depends on a symbol; update it"
            );
            let Step::Launch { kernel, .. } = &varying.step else { return Ok(()) };
            let check = |Operands { grid, args }| check(kernel, grid, &args);
            varying.extremes().into_iter().try_for_each(check)
        }
        _ => Ok(()),
    }
}

impl<D: Driver> Replica<D> {
    /// Checks the launches in `runs` against `device`, and uploads the constants to it.
    fn new(
        runtime: &Handle<D>,
        device: usize,
        runs: &[Named<Step<SharedKernel<D>>>],
        constants: &[u8],
    ) -> Result<Self> {
        let space = runtime.device(device)?.spaces[0].info;
        let name = &runtime.info.name;
        ensure!(space.reach == Reach::Full, Unsupported, "{name}:{device} cannot run graphs");
        for (node, step) in runs.iter().flatten() {
            check_step(runtime, device, step).map_err(|error| error.within(node))?;
        }
        let sequence = |run: &Named<Step<_>>| {
            let sequence = Sequence::new(run.iter().map(|(_, step)| step.clone()).collect());
            Arc::new(Offloaded::new(sequence, &runtime.workers))
        };
        let memory = MemoryId { device, kind: space.kind };
        let upload = |memory| Buffer::from_bytes(runtime, memory, constants, Purpose::Constants);
        let (constants, _) = upload(memory).or_else(|error| {
            let may_spill = runtime.known_space(memory).spills;
            match may_spill && error.kind() == ErrorKind::OutOfMemory {
                true => upload(MemoryId { device, kind: MemoryKind::PinnedHost }),
                false => Err(error),
            }
        })?;
        let constants = Charged::new(constants, Purpose::Constants);
        Ok(Self { sequences: runs.iter().map(sequence).collect(), memory, constants })
    }
}

/// `step` as it is `later` iterations on, in the loop whose index has the binding `index`.
fn in_later_iteration<K: Clone>(step: &Step<K>, index: usize, later: usize) -> Step<K> {
    let mut step = step.clone();
    if let Step::Varying(varying) = &mut step {
        for Formula(terms) in varying.changes.iter_mut().map(|change| &mut change.formula) {
            for term in std::mem::take(terms) {
                terms.push(term);
                if term == Term::Variable(index) {
                    terms.extend([Term::Constant(later as i64), Term::Apply(Operator::Add)]);
                }
            }
        }
    }
    step
}

/// Turns stages into actions, and collects the device's steps into the runs that those replay.
struct Cutter<'a, D: Driver> {
    workers: &'a Workers,
    runs: Vec<Named<Step<SharedKernel<D>>>>,
    /// How many more steps unrolling may add.
    budget: usize,
    /// The largest of the device's steps so far, if that is wanted.
    largest_step: Option<LargestStep>,
}

impl<D: Driver> Cutter<'_, D> {
    fn cut(&mut self, stages: Stages) -> Result<Vec<Action>> {
        let mut actions = Vec::new();
        let mut stages = stages.into_iter().peekable();
        while let Some((name, stage)) = stages.next() {
            match stage {
                Stage::Device(step) => {
                    if let Some(largest) = &mut self.largest_step {
                        largest.consider(&name, &step);
                    }
                    if let Some(call) = LibraryStep::of(&step).map_err(|it| it.within(&name))? {
                        actions.push(Action::Library(call));
                        continue;
                    }
                    let step = (name, with_own_kernel::<D>(step)?);
                    match actions.last() {
                        Some(&Action::Replay(run)) => self.runs[run].push(step),
                        _ => {
                            actions.push(Action::Replay(self.runs.len()));
                            self.runs.push(vec![step]);
                        }
                    }
                }
                Stage::Host(step) => {
                    let mut run = vec![(name, step)];
                    while let Some((name, Stage::Host(step))) =
                        stages.next_if(|it| matches!(it.1, Stage::Host(_)))
                    {
                        run.push((name, step));
                    }
                    actions.push(Action::Host(Arc::new(Offloaded::new(run, self.workers))));
                }
                Stage::Repeat { count, most, index, body } => {
                    let body = self.cut(body)?;
                    let unrolled = self.unroll(&body, index, most);
                    if !body.is_empty() {
                        actions.push(Action::Repeat { count, body, unrolled });
                    }
                }
                Stage::While(flag, body) => {
                    actions.push(Action::While(name, flag, self.cut(body)?))
                }
                Stage::Branch(selector, cases) => {
                    let cases = cases.into_iter().map(|case| self.cut(case));
                    actions.push(Action::Branch(selector, cases.collect::<Result<_>>()?));
                }
            }
        }
        Ok(actions)
    }

    /// Adds a run of several iterations of a loop, if its `body` is one short run. The loop's index
    /// has the binding `index`, and the loop has at most `most` iterations.
    fn unroll(&mut self, body: &[Action], index: usize, most: u64) -> Option<Unrolled> {
        let &[Action::Replay(run)] = body else { return None };
        let steps = &self.runs[run];
        let iterations = (UNROLLED_STEPS.min(self.budget) / steps.len()).min(most as usize);
        if iterations < 2 {
            return None;
        }
        let iteration = |later| {
            let shift = move |(name, step): &(String, _)| {
                (name.clone(), in_later_iteration(step, index, later))
            };
            steps.iter().map(shift)
        };
        let unrolled: Vec<_> = (0..iterations).flat_map(iteration).collect();
        self.budget -= unrolled.len();
        self.runs.push(unrolled);
        Some(Unrolled { sequence: self.runs.len() - 1, iterations: iterations as i64 })
    }
}

/// Makes a part of each action, except that those from the first loop or branch to the last are one
/// part together.
fn into_parts(mut actions: Vec<Action>, workers: &Workers) -> Vec<Part> {
    let needs_job = |action: &Action| {
        !matches!(action, Action::Replay(_) | Action::Host(_) | Action::Library(_))
    };
    let after = actions.split_off(actions.iter().rposition(needs_job).map_or(0, |last| last + 1));
    let driven = actions.split_off(actions.iter().position(needs_job).unwrap_or(0));
    let driven = (!driven.is_empty()).then(|| Arc::new(Offloaded::new(driven, workers)));
    let part = |action| match action {
        Action::Replay(sequence) => Part::Replay(sequence),
        Action::Host(run) => Part::Host(run),
        Action::Library(call) => Part::Library(call),
        _ => unreachable!("the loops and branches have been taken out"),
    };
    let before = actions.into_iter().map(part);
    before.chain(driven.map(Part::Driven)).chain(after.into_iter().map(part)).collect()
}

impl<D: Driver> LoadedGraph<D> {
    pub(crate) fn new(runtime: &Handle<D>, schedule: Schedule, devices: &[usize]) -> Result<Self> {
        let Schedule { inputs, widened, outputs, scratch_bytes, constants, stages, slots } =
            schedule;
        let workers = &runtime.workers;
        let largest_step = runtime.spaces().any(|space| space.spills).then(LargestStep::default);
        let mut cutter =
            Cutter::<D> { workers, runs: Vec::new(), budget: UNROLLING_BUDGET, largest_step };
        let parts = into_parts(cutter.cut(stages)?, workers);
        let replica = |&device: &usize| Replica::new(runtime, device, &cutter.runs, &constants);
        let replicas = devices.iter().map(replica).collect::<Result<_>>()?;
        let runtime = runtime.clone();
        let largest_step = cutter.largest_step;
        Ok(Self {
            inputs,
            widened,
            outputs,
            scratch_bytes,
            slots,
            parts,
            largest_step,
            replicas,
            runtime,
        })
    }
}
