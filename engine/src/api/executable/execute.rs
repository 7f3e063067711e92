//! Executing a loaded graph: allocating its outputs and scratch memory, and issuing its parts as
//! one series of commands. A *shard* is one device's share of an execution: its stream and its
//! arguments.

use std::any::Any;
use std::sync::Arc;

use ebbtide_runtime_core::client::{self, Arg, Span};
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::executable::{Executable, Input, Output, Outputs, Shard};
use ebbtide_runtime_core::kernel::Access;
use ebbtide_runtime_core::observer::Purpose;
use ebbtide_runtime_core::{DType, Error, MemoryId, Promise, Reach, Result, ensure, error};
use smallvec::SmallVec;

use super::drive;
use super::host::Execution;
use super::load::{LoadedGraph, Part, Replica};
use crate::accounts::Charged;
use crate::api::library::Waiting;
use crate::api::stream::Stream;
use crate::buffer::{Backing, Buffer};
use crate::sequencer::{Op, Work};

/// One shard with its memory allocated, before anything is issued.
struct Prepared<'a, D: Driver> {
    shard: &'a Shard<'a>,
    stream: &'a Stream<D>,
    replica: &'a Replica<D>,
    /// The arguments that are donated, in the order of the inputs.
    donors: Vec<&'a Buffer<D>>,
    /// The outputs that get new memory, not a donated input's.
    fresh: SmallVec<[Arc<Buffer<D>>; 4]>,
    scratch: Charged<D>,
    /// Makes profiles count the fresh outputs meanwhile. They become arrays only after the scratch
    /// memory has been dropped, and a peak must show both.
    _charged_outputs: Vec<Charged<D>>,
}

impl<D: Driver> Prepared<'_, D> {
    /// The arguments of the execution's commands, in the order in which the schedule numbers them:
    /// the inputs, the fresh outputs, the scratch memory, the constants and the scalars.
    fn bindings(&self, inputs: &[Input]) -> SmallVec<[Arg<'_>; 16]> {
        let mut bindings = SmallVec::new();
        bindings.extend(self.shard.args.iter().zip(inputs).map(|(&span, input)| match input {
            Input::Read => Arg::Array(span, Access::Read),
            Input::Donated | Input::Updated => Arg::Array(span, Access::ReadWrite),
        }));
        let new = self.fresh.iter().chain([&*self.scratch]);
        bindings.extend(new.map(|buffer| Arg::Array(buffer.whole(), Access::Overwrite)));
        bindings.push(Arg::Array(self.replica.constants.whole(), Access::Read));
        for &scalar in self.shard.scalars {
            bindings.push(Arg::Scalar(scalar));
        }
        bindings
    }
}

impl<D: Driver> LoadedGraph<D> {
    /// Checks a shard's arguments, and allocates its memory.
    fn prepare<'a>(&'a self, shard: &'a Shard<'a>) -> Result<Prepared<'a, D>> {
        let stream: &Stream<D> = (shard.stream as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| error!(InvalidArgument, "the stream belongs to another backend"))?;
        let mut donors = Vec::new();
        for (index, (span, input)) in shard.args.iter().zip(&self.inputs).enumerate() {
            let buffer = Buffer::<D>::of(span)?;
            ensure!(
                buffer.reach == Reach::Full,
                InvalidArgument,
                "argument {index} is in {} memory, which this device's executables cannot use; use \
                 `copy_to` first",
                buffer.memory.kind
            );
            if *input == Input::Donated {
                ensure!(
                    span.len == buffer.len,
                    InvalidArgument,
                    "argument {index} is donated, but is only a slice of its buffer; donate a copy"
                );
                donors.push(buffer);
            }
        }
        for &(index, dtype) in &self.widened {
            self.check_alignment(&shard.args[index], dtype)
                .map_err(|error| error.within(format_args!("argument {index}")))?;
        }
        let replica = &self.replicas[shard.index];
        let memory = replica.constants.memory;
        let scratch =
            Charged::new(stream.new_buffer(memory, self.scratch_bytes)?, Purpose::Scratch);
        let mut fresh = SmallVec::<[_; 4]>::new();
        for output in &self.outputs {
            if let Output::Fresh(bytes) = *output {
                fresh.push(stream.new_buffer(memory, bytes)?);
            }
        }
        let beside_scratch = fresh.iter().filter(|_| self.scratch_bytes > 0).cloned();
        let _charged_outputs = beside_scratch.map(|it| Charged::new(it, Purpose::Array)).collect();
        Ok(Prepared { shard, stream, replica, donors, fresh, scratch, _charged_outputs })
    }

    /// Checks that an input can be seen as elements of `dtype`.
    fn check_alignment(&self, span: &Span<'_>, dtype: DType) -> Result<()> {
        let state = Buffer::<D>::of(span)?.lock();
        // The pool's blocks are aligned for every dtype, and other code's memory may not be.
        let imported = matches!(state.backing, Backing::Imported(_)).then_some(state.region.slab);
        let address = imported.map(|slab| match self.runtime.driver.exporter() {
            Some(exporter) => exporter.address(slab),
            None => Err(error!(Unsupported, "its alignment cannot be found; pass a copy")),
        });
        let address = address.transpose()?.unwrap_or(0) as u64;
        let size = dtype.size() as u64;
        ensure!(
            span.offset.is_multiple_of(size) && address.is_multiple_of(size),
            InvalidArgument,
            "the graph views it as {dtype}, and it does not start at a multiple of {size} bytes; \
             pass a copy"
        );
        Ok(())
    }

    /// Issues a shard's commands, and returns its outputs. If `bounded`, it first waits for room in
    /// the stream's run-ahead.
    fn issue(&self, prepared: Prepared<'_, D>, bounded: bool) -> Result<Outputs> {
        let Prepared { shard, stream, replica, donors, .. } = &prepared;
        let bindings = prepared.bindings(&self.inputs);
        let (future, recipients) = self.runtime.retry_after_trim(|| {
            let mut execution = None;
            let start = || Execution::new(shard.index, self.slots, spaces::<D>(&bindings));
            let works = self.parts.iter().map(|part| match part {
                Part::Replay(index) => Work::Device(Op::Replay(&replica.sequences[*index])),
                Part::Host(run) => execution.get_or_insert_with(start).job(&self.runtime, run),
                Part::Library(call) => call.work(&self.runtime, Waiting::Allowed),
                Part::Driven(actions) => {
                    let execution = execution.get_or_insert_with(start);
                    drive::job(
                        &self.runtime,
                        &stream.sequencer,
                        execution,
                        &replica.sequences,
                        actions,
                    )
                }
            });
            // An empty graph still needs one command. And work on the host waits only for the
            // stream's earlier ticks, so on a shared stream a barrier must stand for other code's
            // work.
            let needs_barrier = match self.parts.first() {
                None => true,
                Some(Part::Replay(_)) => false,
                Some(Part::Library(call)) => call.library.needs_barrier(&stream.sequencer),
                Some(_) => stream.sequencer.is_shared(),
            };
            let barrier = needs_barrier.then_some(Work::Device(Op::Barrier));
            stream.sequencer.issue_series(
                barrier.into_iter().chain(works),
                &bindings,
                donors,
                bounded,
            )
        })?;
        drop(bindings);

        // For each input, the buffer that has taken over its memory, if it was donated.
        let mut by_input = Vec::new();
        if !recipients.is_empty() {
            let mut recipients = recipients.into_iter();
            let recipient =
                |input: &Input| recipients.by_ref().take((*input == Input::Donated).into()).next();
            by_input.extend(self.inputs.iter().map(recipient));
        }
        let mut fresh = prepared.fresh.into_iter();
        let buffers = self.outputs.iter().map(|output| {
            let buffer = match *output {
                Output::Fresh(_) => fresh.next(),
                Output::Donated(input) => by_input[input].take().map(Buffer::into_movable),
            };
            let buffer = buffer.expect("each output has memory of its own");
            (buffer.memory.kind, buffer as Arc<dyn client::Buffer>)
        });
        Ok(Outputs::new(buffers.collect(), future))
    }

    /// The outputs of a shard that is refused after another shard has been issued: deleted buffers,
    /// and a future that fails with `error`. Returning the error instead would lose the other
    /// shard's outputs, and with them its donated memory.
    #[cold]
    fn refused(&self, error: Error, scratch: Arc<Buffer<D>>) -> Outputs {
        let promise = Promise::new(&self.runtime.workers, &[]);
        let future = promise.future();
        let kind = scratch.memory.kind;
        promise.finish(Err(error));
        let deleted: Arc<dyn client::Buffer> = scratch;
        deleted.delete();
        Outputs::new(vec![(kind, deleted); self.outputs.len()], future)
    }
}

/// The memory space of each binding that is an array. Those come before the scalars.
fn spaces<D: Driver>(bindings: &[Arg<'_>]) -> Vec<MemoryId> {
    let space = |binding: &Arg<'_>| match binding {
        Arg::Array(span, _) => Buffer::<D>::of(span).ok().map(|buffer| buffer.memory),
        Arg::Scalar(_) => None,
    };
    bindings.iter().map_while(space).collect()
}

impl<D: Driver> Executable for LoadedGraph<D> {
    unsafe fn execute(&self, shards: &[Shard<'_>]) -> Result<Vec<Outputs>> {
        if let [shard] = shards {
            return Ok(vec![self.issue(self.prepare(shard)?, true)?]);
        }
        // Do whatever can be refused or interrupted before any shard has taken its donations.
        let all = shards.iter().map(|shard| self.prepare(shard)).collect::<Result<Vec<_>>>()?;
        for it in &all {
            let bindings = it.bindings(&self.inputs);
            self.runtime
                .retry_after_trim(|| it.stream.sequencer.check_series(&bindings, &it.donors))?;
        }
        let mut made = Vec::new();
        for prepared in all {
            let scratch = Arc::clone(&prepared.scratch);
            made.push(match self.issue(prepared, false) {
                Err(error) if !made.is_empty() => self.refused(error, scratch),
                outputs => outputs?,
            });
        }
        Ok(made)
    }

    fn is_idle(&self) -> bool {
        let mut sequences = self.replicas.iter().flat_map(|replica| &*replica.sequences);
        let is_idle = |part: &Part| match part {
            Part::Replay(_) => true,
            Part::Host(run) => Arc::strong_count(run) == 1,
            Part::Library(call) => Arc::strong_count(call) == 1,
            Part::Driven(actions) => Arc::strong_count(actions) == 1,
        };
        // The parts come first, since a job that is running may still issue any sequence.
        self.parts.iter().all(is_idle) && sequences.all(|it| Arc::strong_count(it) == 1)
    }
}
