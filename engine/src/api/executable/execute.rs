//! Executing a loaded graph: allocating its outputs and scratch memory, and issuing its parts as
//! one series of commands. A *shard* is one device's share of an execution: its stream and its
//! arguments.

use std::any::Any;
use std::sync::Arc;

use ebbtide_runtime_core::client::{self, Arg, Span};
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::executable::{Executable, Input, Output, Outputs, ReplayStats, Shard};
use ebbtide_runtime_core::kernel::Access;
use ebbtide_runtime_core::observer::Purpose;
use ebbtide_runtime_core::{
    DType, Error, ErrorKind, Future, MemoryId, MemoryKind, Promise, Reach, Result, ensure, error,
};
use smallvec::SmallVec;

use super::drive::{self, Action};
use super::host::Execution;
use super::load::{LoadedGraph, Part, Replica};
use super::segments::{Demand, LargestStep, Needs, Shares};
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
    /// It is `None` if the graph has no temporaries.
    scratch: Option<Charged<D>>,
    /// It is present if the execution runs in segments.
    segmented: Option<Segmented<D>>,
    /// Makes profiles count the fresh outputs meanwhile. They become arrays only after the scratch
    /// memory has been dropped, and a peak must show both.
    _charged_outputs: Vec<Charged<D>>,
}

/// What an execution in segments has besides. See Note [In segments] in `segments.rs`.
struct Segmented<D: Driver> {
    window: Charged<D>,
    shares: Shares,
}

impl<D: Driver> Segmented<D> {
    /// Appends the window to `bindings`, and returns those of their buffers that must be on the
    /// device, sorted by lock order.
    fn add_window<'a>(
        &'a self,
        bindings: &mut SmallVec<[Arg<'a>; 16]>,
        scratch: &'a Option<Charged<D>>,
    ) -> Result<Vec<&'a Buffer<D>>> {
        let mut resident = vec![&**self.window];
        resident.extend(scratch.iter().filter(|_| self.shares.keeps_scratch).map(|it| &***it));
        for binding in bindings.iter().filter(|_| self.shares.keeps_written) {
            if let Arg::Array(span, access) = binding
                && access.writes()
            {
                resident.push(Buffer::of(span)?);
            }
        }
        resident.retain(|buffer| buffer.memory == self.window.memory);
        resident.sort_by_key(|buffer| buffer.lock_order());
        resident.dedup_by_key(|buffer| buffer.lock_order());
        bindings.push(Arg::Array(self.window.whole(), Access::Overwrite));
        Ok(resident)
    }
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
        bindings.extend(self.fresh.iter().map(|it| Arg::Array(it.whole(), Access::Overwrite)));
        let constants = Arg::Array(self.replica.constants.whole(), Access::Read);
        // No step uses a byte of scratch memory that there is none of, so anything can stand for it.
        let scratch = self.scratch.as_ref().map(|it| Arg::Array(it.whole(), Access::Overwrite));
        bindings.extend([scratch.unwrap_or(constants), constants]);
        for &scalar in self.shard.scalars {
            bindings.push(Arg::Scalar(scalar));
        }
        bindings
    }
}

impl<D: Driver> LoadedGraph<D> {
    /// Checks a shard's arguments, and allocates its memory. It will run in segments if it exceeds
    /// the limit, or if `demand` asks for less than the whole.
    fn prepare<'a>(&'a self, shard: &'a Shard<'a>, demand: Demand) -> Result<Prepared<'a, D>> {
        let stream: &Stream<D> = (shard.stream as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| error!(InvalidArgument, "the stream belongs to another backend"))?;
        let mut donors = Vec::new();
        for (index, (span, input)) in shard.args.iter().zip(&self.inputs).enumerate() {
            let buffer = Buffer::<D>::of(span)?;
            ensure!(
                buffer.reach == Reach::Full,
                InvalidArgument,
                "argument {index} is in {} memory, which this device's executables cannot use; \
                 first copy it, with `copy_to`, or `copy` in Python",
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
        let memory = replica.memory;
        let shares = match &self.largest_step {
            Some(step) => self.shares(shard, replica, step, demand)?,
            None => None,
        };
        let scratch_memory = match shares {
            Some(Shares { keeps_scratch: false, .. }) => {
                MemoryId { kind: MemoryKind::PinnedHost, ..memory }
            }
            _ => memory,
        };
        let scratch =
            (self.scratch_bytes > 0).then(|| stream.new_buffer(scratch_memory, self.scratch_bytes));
        let scratch = scratch.transpose()?.map(|it| Charged::new(it, Purpose::Scratch));
        let mut fresh = SmallVec::<[_; 4]>::new();
        for output in &self.outputs {
            if let Output::Fresh(bytes) = *output {
                fresh.push(match shares {
                    Some(Shares { keeps_written: false, .. }) if bytes > 0 => {
                        Buffer::spilled(&self.runtime, memory, bytes)?.into_movable()
                    }
                    _ => stream.new_buffer(memory, bytes)?,
                });
            }
        }
        let beside_scratch = fresh.iter().filter(|_| self.scratch_bytes > 0).cloned();
        let _charged_outputs = beside_scratch.map(|it| Charged::new(it, Purpose::Array)).collect();
        let mut segmented = None;
        if let Some(shares) = shares {
            let window = stream.new_buffer(memory, shares.window_bytes)?;
            segmented = Some(Segmented { window: Charged::new(window, Purpose::Scratch), shares });
        }
        Ok(Prepared { shard, stream, replica, donors, fresh, scratch, segmented, _charged_outputs })
    }

    /// An execution that is within the limit may still not fit, because of gaps between blocks or
    /// of pinned arrays. So while memory runs out and buffers may spill, this calls `attempt` with
    /// ever smaller demands, which are for [`prepare`](Self::prepare).
    #[inline]
    fn or_in_segments<R>(&self, attempt: impl Fn(Demand) -> Result<R>) -> Result<R> {
        let mut demand = Demand::Whole;
        loop {
            match attempt(demand) {
                Err(error)
                    if self.largest_step.is_some() && error.kind() == ErrorKind::OutOfMemory =>
                {
                    demand = demand.smaller().ok_or(error)?
                }
                result => return result,
            }
        }
    }

    /// Prepares a shard, and fails if issuing it would be refused now.
    fn prepare_and_check<'a>(
        &'a self,
        shard: &'a Shard<'a>,
        demand: Demand,
    ) -> Result<Prepared<'a, D>> {
        let prepared = self.prepare(shard, demand)?;
        let Prepared { stream, donors, scratch, segmented, .. } = &prepared;
        let mut bindings = prepared.bindings(&self.inputs);
        let resident = segmented.as_ref().map(|it| it.add_window(&mut bindings, scratch));
        let resident = resident.transpose()?;
        let check = || stream.sequencer.check_series(&bindings, donors, resident.as_deref());
        self.runtime.retry_after_trim(check)?;
        drop(bindings);
        Ok(prepared)
    }

    /// How a shard shares out its device's memory, if it has to run in segments.
    #[cold]
    fn shares(
        &self,
        shard: &Shard<'_>,
        replica: &Replica<D>,
        step: &LargestStep,
        demand: Demand,
    ) -> Result<Option<Shares>> {
        let space = self.runtime.known_space(replica.memory).info;
        let block = |bytes: u64| bytes.next_multiple_of(space.alignment);
        let mut inputs = SmallVec::<[_; 16]>::new();
        for (span, input) in shard.args.iter().zip(&self.inputs) {
            inputs.push((Buffer::<D>::of(span)?, *input == Input::Read));
        }
        // False sorts first, so the entry that is kept for a buffer is a write if there is one.
        inputs.sort_unstable_by_key(|(buffer, only_read)| (buffer.lock_order(), *only_read));
        inputs.dedup_by_key(|(buffer, _)| buffer.lock_order());
        let mut needs = Needs { scratch: block(self.scratch_bytes), ..Needs::default() };
        let constants = [(&**replica.constants, true)];
        for (buffer, only_read) in inputs.iter().chain(&constants) {
            let state = buffer.lock();
            if buffer.memory == replica.memory && !matches!(state.backing, Backing::Imported(_)) {
                let amount = if *only_read { &mut needs.read } else { &mut needs.written };
                amount.all += block(buffer.len);
                amount.on_device += if state.is_spilled() { 0 } else { block(buffer.len) };
            }
        }
        for output in &self.outputs {
            if let Output::Fresh(bytes) = *output {
                needs.written.all = needs.written.all.saturating_add(block(bytes));
            }
        }
        let total = needs.read.all.saturating_add(needs.written.all).saturating_add(needs.scratch);
        let fits = total <= space.capacity && replica.constants.memory == replica.memory;
        if demand == Demand::Whole && fits {
            return Ok(None);
        }
        // The execution will not restore all its buffers, so it gives way here to an allocation that
        // wants to move one. See Note [Move requests] in `moves/make_room.rs`.
        for (buffer, _) in inputs {
            let state = buffer.lock();
            let earlier = state.move_requested.then(|| state.hazards.unfinished());
            drop(state);
            self.runtime.stalls.wait_unless_stalled(&earlier.unwrap_or_default())?;
        }
        let shares = Shares::new(space.capacity, needs, step)?;
        Ok(Some(match demand {
            Demand::Least => Shares::least(step),
            _ => shares.within_allocation(space.max_allocation, step),
        }))
    }

    /// Issues the one job of a shard that runs in segments.
    #[cold]
    fn issue_segmented(
        &self,
        prepared: &Prepared<'_, D>,
        segmented: &Segmented<D>,
        bounded: bool,
    ) -> Result<(Future, Vec<Buffer<D>>)> {
        let Prepared { shard, stream, replica, donors, scratch, .. } = prepared;
        let mut bindings = prepared.bindings(&self.inputs);
        let resident = segmented.add_window(&mut bindings, scratch)?;
        let action = |part: &Part| match part {
            Part::Replay(sequence) => Action::Replay(*sequence),
            Part::Host(run) => Action::Host(run.clone()),
            Part::Library(call) => Action::Library(call.clone()),
            Part::Driven(actions) => Action::Nested(actions.clone()),
        };
        let start = drive::SegmentedStart {
            replica: shard.index,
            slots: self.slots,
            spaces: spaces::<D>(&bindings[..bindings.len() - 1]),
            memory: replica.memory,
            scratch_on_host: !segmented.shares.keeps_scratch,
            constants_on_host: replica.constants.memory != replica.memory,
        };
        let actions = self.parts.iter().map(action).collect();
        let stream = &stream.sequencer;
        let job = drive::segmented_job(&self.runtime, stream, start, &replica.sequences, actions);
        let barrier = stream.is_shared().then_some(Work::Device(Op::Barrier));
        let works = barrier.into_iter().chain([job]);
        stream.issue_series_in_place(works, &bindings, donors, &resident, bounded)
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
            if let Some(segmented) = &prepared.segmented {
                return self.issue_segmented(&prepared, segmented, bounded);
            }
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
    fn refused(&self, error: Error, replica: &Replica<D>) -> Outputs {
        let promise = Promise::new(&self.runtime.workers, &[]);
        let future = promise.future();
        promise.finish(Err(error));
        let nowhere = replica.constants.lock().region.part(0, 0);
        let deleted: Arc<dyn client::Buffer> =
            Arc::new(Buffer::unordered(&self.runtime, replica.memory, nowhere));
        deleted.delete();
        Outputs::new(vec![(replica.memory.kind, deleted); self.outputs.len()], future)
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
            let attempt = |demand| self.issue(self.prepare(shard, demand)?, true);
            return Ok(vec![self.or_in_segments(attempt)?]);
        }
        // Do whatever can be refused or interrupted before any shard has taken its donations.
        let prepare = |shard| self.or_in_segments(|it| self.prepare_and_check(shard, it));
        let all = shards.iter().map(prepare).collect::<Result<Vec<_>>>()?;
        let mut made = Vec::new();
        for prepared in all {
            let replica = prepared.replica;
            made.push(match self.issue(prepared, false) {
                Err(error) if !made.is_empty() => self.refused(error, replica),
                outputs => outputs?,
            });
        }
        Ok(made)
    }

    fn replay_stats(&self) -> ReplayStats {
        let sequences = self.replicas.iter().flat_map(|replica| &*replica.sequences);
        sequences.map(|it| self.runtime.driver.replay_stats(&it.recording)).sum()
    }

    fn is_idle(&self) -> bool {
        let mut sequences = self.replicas.iter().flat_map(|replica| &*replica.sequences);
        let is_idle = |part: &Part| match part {
            Part::Replay(_) => true,
            Part::Host(run) => Arc::strong_count(run) == 1,
            Part::Library(call) => Arc::strong_count(call) == 1,
            Part::Driven(actions) => Arc::strong_count(actions) == 1,
        };
        let has_no_job = |replica: &Replica<D>| Arc::strong_count(&replica.sequences) == 1;
        // The jobs come first, since one that is running may still issue any sequence.
        self.replicas.iter().all(has_no_job)
            && self.parts.iter().all(is_idle)
            && sequences.all(|it| Arc::strong_count(it) == 1)
    }
}
