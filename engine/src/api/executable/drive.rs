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

use ebbtide_runtime_core::driver::{Arg, Driver};
use ebbtide_runtime_core::executable::{Formula, Selector, integer_of};
use ebbtide_runtime_core::kernel::Access;
use ebbtide_runtime_core::replay::SharedSequence;
use ebbtide_runtime_core::{Future, Offloaded, Result, Scalar, client, ensure};

use super::host::{Execution, HostRun};
use super::library::LibraryStep;
use crate::api::library::Waiting;
use crate::buffer::Buffer;
use crate::runtime::Handle;
use crate::sequencer::{Op, QueueKind, Sequencer, Work};
use crate::transfer::on_host;

/// The most replays that a job keeps in flight.
const WINDOW: usize = 64;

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
    /// A loop that depends on data, with the name of its node.
    While(String, Selector, Vec<Action>),
    /// A branch, with the name of its node.
    Branch(String, Selector, Vec<Vec<Action>>),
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
        let mut walker = Walker {
            runtime,
            execution: &execution,
            sequences: &sequences,
            bindings,
            args: bindings.iter().enumerate().map(arg).collect(),
            stream: runtime.stream_table.acquire(device, QueueKind::General)?,
            in_flight: VecDeque::with_capacity(WINDOW),
        };
        // A job runs when all before it has completed, so its tick is the next.
        let own = timeline.point(timeline.completed() + 1);
        let timing = runtime.stream_table.timing();
        timing.attribute(&walker.stream.timeline, Some(own));
        let issued = walker.run(&actions);
        let ended = walker.wait_until_left(0);
        timing.attribute(&walker.stream.timeline, None);
        runtime.stream_table.release(walker.stream);
        issued.and(ended)
    })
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
    /// The replays that have not been waited for, oldest first.
    in_flight: VecDeque<Future>,
}

impl<D: Driver> Walker<'_, D> {
    fn run(&mut self, actions: &[Action]) -> Result<()> {
        for action in actions {
            match action {
                Action::Replay(sequence) => self.replay(*sequence)?,
                Action::Library(call) => self.call_library(call)?,
                Action::Host(steps) => {
                    self.wait_until_left(0)?;
                    // SAFETY: these are the job's arguments, and the job has no work in flight.
                    unsafe { self.execution.run(self.runtime, steps, self.bindings) }?;
                }
                Action::Repeat { count, body, unrolled } => self.repeat(count, body, *unrolled)?,
                Action::While(name, flag, body) => {
                    while self.select(name, flag)? != 0 {
                        self.run(body)?;
                    }
                }
                Action::Branch(name, selector, cases) => {
                    let case = usize::try_from(self.select(name, selector)?).unwrap_or(usize::MAX);
                    self.run(&cases[case.min(cases.len() - 1)])?;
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
                    self.replay(sequence)?;
                    index += iterations;
                }
                None => {
                    self.run(body)?;
                    index += 1;
                }
            }
            self.args.pop();
        }
        Ok(())
    }

    /// Waits until there is room for one more command in flight.
    fn make_room(&mut self) -> Result<()> {
        if self.in_flight.len() == WINDOW { self.wait_until_left(WINDOW / 2) } else { Ok(()) }
    }

    fn call_library(&mut self, call: &Arc<LibraryStep>) -> Result<()> {
        self.make_room()?;
        let barrier = call.library.needs_barrier(&self.stream).then_some(Work::Device(Op::Barrier));
        let works = barrier.into_iter().chain([call.work(self.runtime, Waiting::Refused)]);
        self.in_flight.push_back(self.stream.issue_series(works, &self.args, &[], false)?.0);
        Ok(())
    }

    fn replay(&mut self, sequence: usize) -> Result<()> {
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

    /// Reads the selector of the node `name`, once the work before it has ended. Nothing bounds how
    /// long a graph that depends on data runs, so this fails if the client is closing.
    fn select(&mut self, name: &str, selector: &Selector) -> Result<i128> {
        self.wait_until_left(0)?;
        let is_open = self.runtime.closing.lock().is_none();
        ensure!(is_open, Closed, "{name} was abandoned, because the client has been closed");
        let Selector { region, dtype } = *selector;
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
