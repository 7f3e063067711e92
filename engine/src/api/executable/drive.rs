//! Running a graph's loops and branches.
//!
//! Note [Driven parts]: a stream's ticks are given out when an execution is issued, and by then
//! nobody knows how many commands a loop will take. So the stages from a graph's first loop or
//! branch to its last are one job, with one tick. Like any job it starts when its stream's earlier
//! work has ended, and has sole use of its bindings. It borrows another stream and issues the
//! device's work there, running ahead of the device except where it has to read a selector or call
//! back. That stream waits for nothing else, so the device never waits on the host. The job ends
//! only after all that it has issued, even if something fails.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ebbtide_runtime_core::driver::{Arg, Driver, Region};
use ebbtide_runtime_core::executable::{Formula, HostStep, Operands, Selector, integer_of};
use ebbtide_runtime_core::kernel::{Access, Grid};
use ebbtide_runtime_core::replay::{SharedSequence, Step};
use ebbtide_runtime_core::{
    Future, MemoryId, MemoryKind, Offloaded, Result, Scalar, Timeline, client, ensure, sync,
};

use super::host::{Execution, HostRun};
use super::library::LibraryStep;
use super::placement::{Outlook, Placement};
use super::segments::Window;
use crate::api::library::{Launch, Waiting};
use crate::buffer::Buffer;
use crate::runtime::Handle;
use crate::sequencer::{Op, QueueKind, Sequencer, Work};
use crate::transfer::on_host;

/// The most commands that a job keeps in flight.
const MAX_IN_FLIGHT: usize = 64;

/// Something that a job does. A number of a sequence is an index into each replica's `sequences`.
pub(super) enum Action {
    /// Replays the sequence with this number.
    Replay(usize),
    Host(HostRun),
    Library(Arc<LibraryStep>),
    Repeat {
        count: Formula,
        body: Vec<Action>,
        unrolled: Option<Unrolled>,
    },
    /// Does actions that a loaded graph keeps.
    Nested(DrivenRun),
    /// A loop that depends on data, with the name of its node.
    While(String, Selector, Vec<Action>),
    /// A branch, with the name of its node.
    Branch(Selector, Vec<Vec<Action>>),
}

/// A sequence that does several iterations of a counted loop, from the current index on.
#[derive(Clone, Copy)]
pub(super) struct Unrolled {
    pub(super) sequence: usize,
    pub(super) iterations: i64,
}

/// The actions of one job.
pub(super) type DrivenRun = Arc<Offloaded<Vec<Action>>>;

/// The work of the command that does `actions` on `stream`. See Note [Driven parts].
pub(super) fn job<'a, D: Driver>(
    runtime: &Handle<D>,
    stream: &Sequencer<D>,
    execution: &Arc<Execution>,
    sequences: &Arc<[SharedSequence<D>]>,
    actions: &DrivenRun,
) -> Work<'a, D> {
    let device = stream.device;
    let timeline = stream.timeline.clone();
    let execution = execution.clone();
    let sequences = sequences.clone();
    let actions = actions.clone();
    on_host::job(runtime, move |runtime, bindings| {
        let job = Job {
            runtime,
            device,
            timeline: &timeline,
            execution: &execution,
            sequences: &sequences,
        };
        job.run(&actions, bindings, None)
    })
}

/// What a job for an execution in segments needs to know before it starts.
pub(super) struct SegmentedStart {
    /// The index of the device among those that the graph was loaded for.
    pub(super) replica: usize,
    pub(super) slots: usize,
    /// The space that each binding belongs to, for those that are arrays.
    pub(super) spaces: Vec<MemoryId>,
    /// The space of the window.
    pub(super) memory: MemoryId,
    /// Whether the scratch memory was allocated on the host.
    pub(super) scratch_on_host: bool,
    /// Whether the constants were.
    pub(super) constants_on_host: bool,
}

/// Like [`job`], for all of an execution in segments. Its command must be issued in place, and its
/// arguments are the bindings and then the window. See Note [In segments] in `segments.rs`.
pub(super) fn segmented_job<'a, D: Driver>(
    runtime: &Handle<D>,
    stream: &Sequencer<D>,
    start: SegmentedStart,
    sequences: &Arc<[SharedSequence<D>]>,
    actions: Vec<Action>,
) -> Work<'a, D> {
    let device = stream.device;
    let timeline = stream.timeline.clone();
    let sequences = sequences.clone();
    on_host::job(runtime, move |runtime, args| {
        let SegmentedStart { replica, slots, mut spaces, memory, .. } = start;
        let arrays = spaces.len();
        let (args, spilled) = args.split_at(args.len() - arrays - 1);
        let (window, bindings) = args.split_last().expect("there is a window");
        let (window, _) = window.array().expect("it is an array");
        let is_true = |flag: &Arg<_>| matches!(flag, Arg::Scalar(it) if it.bytes() == [1]);
        let mut on_host: Vec<_> = spilled[..arrays].iter().map(is_true).collect();
        // The last two arrays among the bindings are the scratch memory and the constants.
        on_host[arrays - 2] |= start.scratch_on_host;
        on_host[arrays - 1] |= start.constants_on_host;
        for (space, _) in spaces.iter_mut().zip(&on_host).filter(|(_, on_host)| **on_host) {
            space.kind = MemoryKind::PinnedHost;
        }
        let execution = Execution::new(replica, slots, spaces);
        let job = Job {
            runtime,
            device,
            timeline: &timeline,
            execution: &execution,
            sequences: &sequences,
        };
        job.run(&actions, bindings, Some((&Buffer::unordered(runtime, memory, window), &on_host)))
    })
}

/// A job that has started.
struct Job<'a, D: Driver> {
    runtime: &'a Handle<D>,
    device: usize,
    /// The timeline of the stream that the job is a command of.
    timeline: &'a Arc<Timeline>,
    execution: &'a Execution,
    sequences: &'a [SharedSequence<D>],
}

impl<D: Driver> Job<'_, D> {
    /// Does `actions` on `bindings`. For an execution in segments, `window` has the window, and for
    /// each binding that is an array whether it is on the host.
    fn run(
        self,
        actions: &[Action],
        bindings: &[Arg<D::Slab>],
        window: Option<(&Buffer<D>, &[bool])>,
    ) -> Result<()> {
        let Self { runtime, device, timeline, execution, sequences } = self;
        let regions = bindings.iter().filter_map(Arg::array).zip(&execution.spaces);
        let buffers: Vec<_> = regions
            .map(|((region, _), &space)| Buffer::unordered(runtime, space, region))
            .collect();
        // A replay may read what an earlier one has written, and must not run if that one failed.
        let arg = |(index, binding): (usize, &Arg<_>)| match *binding {
            Arg::Array(_, Access::Read) => client::Arg::Array(buffers[index].whole(), Access::Read),
            Arg::Array(..) => client::Arg::Array(buffers[index].whole(), Access::ReadWrite),
            Arg::Scalar(value) => client::Arg::Scalar(value),
        };
        let table = &runtime.stream_table;
        let stream = table.acquire(device, QueueKind::General)?;
        let window = window.map(|(buffer, on_host)| {
            let stream = table.acquire(device, QueueKind::General)?;
            let placement = Placement::new(buffer.len);
            Result::<_>::Ok(Window { buffer, bindings: &buffers, on_host, placement, stream })
        });
        let window = window.transpose().inspect_err(|_| table.release(stream.clone()))?;
        let args = bindings.iter().enumerate().map(arg).collect();
        let in_flight = VecDeque::with_capacity(MAX_IN_FLIGHT);
        let mut walker =
            Walker { runtime, execution, sequences, bindings, args, stream, window, in_flight };
        // A job runs when all before it has completed, so its tick is the next.
        let own = timeline.point(timeline.completed() + 1);
        table.timing().attribute(&walker.stream.timeline, Some(own));
        let issued = walker.run(actions, true).and_then(|()| match &mut walker.window {
            Some(window) => window.finish(&mut walker.in_flight),
            None => Ok(()),
        });
        let ended = walker.wait_until_left(0);
        table.timing().attribute(&walker.stream.timeline, None);
        let mut returned = give_back(runtime, walker.stream);
        if let Some(window) = walker.window {
            returned = returned.and(give_back(runtime, window.stream));
        }
        // A loss comes before any other error, since only a loss keeps the job's memory from reuse.
        returned.and(issued).and(ended)
    }
}

/// Returns a borrowed stream to the table, once its work has ended. Fails if the device was lost
/// before that.
fn give_back<D: Driver>(runtime: &Handle<D>, stream: Arc<Sequencer<D>>) -> Result<()> {
    let last = stream.latest();
    // The job has waited already, but a wait is cancelled once the process is exiting.
    while !last.is_settled() {
        if last.wait(None).is_err() {
            sync::sleep(Duration::from_millis(1));
        }
    }
    // The job reports the stream's failures, and their errors may keep arrays alive.
    while stream.take_unobserved(last.tick(), false).is_some() {}
    runtime.stream_table.release(stream);
    last.timeline().loss(last.tick()).map_or(Ok(()), Err)
}

/// The state of a job that is going through its actions.
struct Walker<'a, D: Driver> {
    runtime: &'a Handle<D>,
    execution: &'a Execution,
    sequences: &'a [SharedSequence<D>],
    /// The job's own arguments.
    bindings: &'a [Arg<D::Slab>],
    /// The same as the arguments of a replay, and then the index of each counted loop that is
    /// running.
    args: Vec<client::Arg<'a>>,
    stream: Arc<Sequencer<D>>,
    /// It is present if the execution runs in segments.
    window: Option<Window<'a, D>>,
    /// The commands that have not been waited for, oldest first.
    in_flight: VecDeque<Future>,
}

impl<D: Driver> Walker<'_, D> {
    /// Does `actions`. If `are_last`, the job ends with them.
    fn run(&mut self, actions: &[Action], are_last: bool) -> Result<()> {
        for (position, action) in actions.iter().enumerate() {
            let is_last = are_last && position + 1 == actions.len();
            match action {
                Action::Replay(sequence) => self.replay(*sequence, is_last)?,
                Action::Library(call) => self.call_library(call)?,
                Action::Nested(actions) => self.run(actions, is_last)?,
                Action::Host(steps) => {
                    for (_, step) in steps.iter() {
                        if let HostStep::Download(region, ..) | HostStep::Upload(_, region) = step {
                            self.release(*region)?;
                        }
                    }
                    self.wait_until_left(0)?;
                    // SAFETY: these are the job's arguments, and the job has no work in flight.
                    unsafe { self.execution.run(self.runtime, steps, self.bindings) }?;
                }
                Action::Repeat { count, body, unrolled } => self.repeat(count, body, *unrolled)?,
                Action::While(name, flag, body) => {
                    while self.select(flag)? != 0 {
                        // Nothing bounds how long such a loop runs, so a close cannot wait for it.
                        let is_open = self.runtime.closing.lock().is_none();
                        ensure!(
                            is_open,
                            Closed,
                            "{name} was abandoned, because the client has been closed"
                        );
                        self.run(body, false)?;
                    }
                }
                Action::Branch(selector, cases) => {
                    let case = usize::try_from(self.select(selector)?).unwrap_or(usize::MAX);
                    self.run(&cases[case.min(cases.len() - 1)], is_last)?;
                }
            }
        }
        Ok(())
    }

    fn repeat(
        &mut self,
        count: &Formula,
        body: &[Action],
        unrolled: Option<Unrolled>,
    ) -> Result<()> {
        let count = count.evaluate(|binding| match self.args[binding] {
            client::Arg::Scalar(value) => value,
            _ => unreachable!("a variable is bound to a scalar"),
        });
        let mut index = 0;
        while index < count {
            self.args.push(client::Arg::Scalar(Scalar::new(index)));
            match unrolled.filter(|it| it.iterations <= count - index) {
                Some(Unrolled { sequence, iterations }) => {
                    self.replay(sequence, false)?;
                    index += iterations;
                }
                None => {
                    self.run(body, false)?;
                    index += 1;
                }
            }
            self.args.pop();
        }
        Ok(())
    }

    /// Waits until there is room for one more command in flight.
    fn make_room(&mut self) -> Result<()> {
        if self.in_flight.len() >= MAX_IN_FLIGHT {
            self.wait_until_left(MAX_IN_FLIGHT / 2)
        } else {
            Ok(())
        }
    }

    /// The scalars among `args`, each at its own index.
    fn scalars(&self) -> Vec<Arg<usize>> {
        let scalar = |arg: &client::Arg<'_>| match *arg {
            client::Arg::Scalar(value) => Arg::Scalar(value),
            _ => Arg::Scalar(Scalar::new(false)),
        };
        self.args.iter().map(scalar).collect()
    }

    /// Lets the host use `region`, once the work in flight has ended.
    fn release(&mut self, region: Region<usize>) -> Result<()> {
        self.window.as_mut().map_or(Ok(()), |it| it.release(region, &mut self.in_flight))
    }

    /// Issues one step of an execution in segments. `issue` issues the step itself, on the stream
    /// and with the arguments that it is given.
    fn segment(
        &mut self,
        step: (&Outlook, usize),
        operands: &Operands,
        issue: impl FnOnce(&Arc<Sequencer<D>>, &[client::Arg<'_>]) -> Result<Future>,
    ) -> Result<()> {
        self.make_room()?;
        let window = self.window.as_mut().expect("the execution runs in segments");
        let args = window.admit(step, &operands.args, &mut self.in_flight)?;
        self.in_flight.push_back(issue(&self.stream, &args)?);
        Ok(())
    }

    fn call_library_as_segment(&mut self, call: &LibraryStep) -> Result<()> {
        let runtime = self.runtime;
        let operands = call.operands.resolve(&self.scalars());
        let Grid::Items(size) = operands.grid else { unreachable!("it was refused at load") };
        let Some(window) = self.window.as_mut().filter(|_| size > 0) else { return Ok(()) };
        let outlook = window.begin([&operands].into_iter(), false);
        self.segment((&outlook, 0), &operands, |stream, args| {
            let barrier = call.library.needs_barrier(stream).then_some(Work::Device(Op::Barrier));
            let launch = move |args: &[Arg<D::Slab>]| Launch { size, args: args.to_vec() };
            let work = call.library.work(runtime, Waiting::Refused, launch);
            Ok(stream.issue_series(barrier.into_iter().chain([work]), args, &[], false)?.0)
        })
    }

    fn replay_in_segments(&mut self, sequence: usize, is_last: bool) -> Result<()> {
        let sequences = self.sequences;
        let scalars = self.scalars();
        let steps = sequences[sequence].steps().iter().map(|step| match step {
            Step::Varying(varying) => (&varying.step, varying.resolve(&scalars)),
            _ => (step, Operands::of(step)),
        });
        let steps: Vec<_> = steps.filter(|(_, operands)| !operands.grid.is_empty()).collect();
        let window = self.window.as_mut().expect("the execution runs in segments");
        let outlook = window.begin(steps.iter().map(|(_, operands)| operands), is_last);
        for (number, (step, operands)) in steps.iter().enumerate() {
            let op = match step {
                Step::Launch { kernel, .. } => Op::Launch(kernel, operands.grid),
                Step::Copy { .. } => Op::Copy,
                Step::Fill { .. } => Op::Fill,
                _ => unreachable!("it was refused at load"),
            };
            let issue = |stream: &Arc<Sequencer<D>>, args: &[client::Arg<'_>]| {
                stream.issue(Work::Device(op), args, &[])
            };
            self.segment((&outlook, number), operands, issue)?;
        }
        Ok(())
    }

    fn call_library(&mut self, call: &Arc<LibraryStep>) -> Result<()> {
        if self.window.is_some() {
            return self.call_library_as_segment(call);
        }
        self.make_room()?;
        let barrier = call.library.needs_barrier(&self.stream).then_some(Work::Device(Op::Barrier));
        let works = barrier.into_iter().chain([call.work(self.runtime, Waiting::Refused)]);
        self.in_flight.push_back(self.stream.issue_series(works, &self.args, &[], false)?.0);
        Ok(())
    }

    fn replay(&mut self, sequence: usize, is_last: bool) -> Result<()> {
        if self.window.is_some() {
            return self.replay_in_segments(sequence, is_last);
        }
        self.make_room()?;
        let work = Work::Device(Op::Replay(&self.sequences[sequence]));
        self.in_flight.push_back(self.stream.issue(work, &self.args, &[])?);
        Ok(())
    }

    /// Waits for all but the latest `left` replays, and returns the first failure among them.
    fn wait_until_left(&mut self, left: usize) -> Result<()> {
        let ending = self.in_flight.len().saturating_sub(left);
        // Waiting for the last one first costs one wake-up, and not one for each.
        if let Some(last) = ending.checked_sub(1) {
            let _ = self.in_flight[last].wait();
        }
        self.in_flight.drain(..ending).map(|replay| replay.wait()).fold(Ok(()), Result::and)
    }

    /// Reads the selector of a loop or a branch, once the work before it has ended.
    fn select(&mut self, selector: &Selector) -> Result<i128> {
        let Selector { region, dtype } = *selector;
        self.release(region)?;
        self.wait_until_left(0)?;
        let mut bytes = [0; 8];
        let bytes = &mut bytes[..region.len as usize];
        let space = self.execution.spaces[region.slab];
        // SAFETY: the region lies in one of the job's arguments, and the job has no work in flight.
        // `bytes` is as long as the region.
        unsafe {
            on_host::read(self.runtime, space, region.bind(self.bindings), bytes.as_mut_ptr())
        }?;
        let integer = Scalar::from_bytes(dtype, bytes).and_then(integer_of);
        // What is not an integer is a bool.
        Ok(integer.unwrap_or_else(|| (bytes[0] != 0).into()))
    }
}
