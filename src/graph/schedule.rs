//! Turning a planned graph into what the client level loads, with its callbacks bound.

use std::collections::HashMap;
use std::sync::Arc;

use ebbtide_runtime_core::driver::{Arg, Region};
use ebbtide_runtime_core::executable::{HostStep, Input, Output, Schedule, Stage};
use ebbtide_runtime_core::replay::Step;
use ebbtide_runtime_core::{ensure, error};

use super::PlannedBuffer as Buffer;
use super::body::{Body, Node, Operand, Storage, View};
use super::check::MAX_ARITY;
use super::memory::Memory;
use crate::kernel::Portable;
use crate::launch::{Given, check_argument};
use crate::{Bytes, CallbackRole, HostCallback, Kernel, Result, ValueType};

/// A send/recv callback, and how far the graph has got with it.
struct Exchange<'a> {
    callback: &'a HostCallback,
    sends: &'a [(u16, ValueType)],
    recvs: &'a [(u16, ValueType)],
    /// Its operands have the slots from this on, and its results the next.
    first_slot: usize,
    sent: usize,
    /// The node of its latest send, until it has been called.
    waiting: Option<usize>,
    called: bool,
}

struct Scheduler<'a> {
    memory: &'a Memory,
    kernels: &'a [Kernel],
    /// The binding of each output that is fresh, and then the scratch memory's.
    bindings: Vec<usize>,
    callbacks: &'a [HostCallback],
    by_id: HashMap<u64, (HostCallback, usize)>,
    /// The exchange, and the position among its operands and then its results.
    by_channel: HashMap<u16, (usize, usize)>,
    exchanges: Vec<Exchange<'a>>,
    slots: usize,
    /// Of the current node.
    stages: Vec<Stage>,
}

pub(super) fn schedule(
    (body, memory): (&Body, &Memory),
    (portable, kernels): (&[Portable], &[Kernel]),
    callbacks: &[HostCallback],
) -> Result<Schedule> {
    let input = |storage: &Storage| match storage {
        Storage::Parameter { donated, .. } => {
            Some(if *donated { Input::Donated } else { Input::Read })
        }
        _ => None,
    };
    let inputs: Vec<_> = body.storages.iter().filter_map(input).collect();
    let mut bindings = vec![inputs.len()];
    for (index, output) in memory.outputs.iter().enumerate() {
        bindings.push(bindings[index] + usize::from(matches!(output, Output::Fresh(_))));
    }
    let (by_id, by_channel, exchanges, slots, stages) = Default::default();
    let mut scheduler = Scheduler {
        memory,
        kernels,
        bindings,
        callbacks,
        by_id,
        by_channel,
        exchanges,
        slots,
        stages,
    };
    for (index, callback) in callbacks.iter().enumerate() {
        scheduler
            .enrol(callback)
            .map_err(|error| error.within(format_args!("callback {index}")))?;
    }
    let (label, mut stages) = (|index: usize| body.nodes[index].label(index, portable), Vec::new());
    for (index, node) in body.nodes.iter().enumerate() {
        scheduler.node(index, node).map_err(|error| error.within(label(index)))?;
        stages.extend(scheduler.stages.drain(..).map(|stage| (label(index), stage)));
    }
    if let Some(node) = scheduler.exchanges.iter().filter_map(|it| it.waiting).min() {
        return Err(error!(
            InvalidArgument,
            "{}: its callback has operands that nothing sends",
            label(node)
        ));
    }
    let (outputs, scratch_bytes, slots) =
        (memory.outputs.clone(), memory.needs.temp_bytes, scheduler.slots);
    Ok(Schedule {
        inputs,
        outputs,
        scratch_bytes,
        constants: constants(body, memory)?,
        stages,
        slots,
    })
}

fn constants(body: &Body, memory: &Memory) -> Result<Vec<u8>> {
    let (size, mut all) = (memory.needs.constant_bytes, Vec::new());
    all.try_reserve_exact(size as usize)
        .map_err(|_| error!(OutOfMemory, "the host has no {} for the constants", Bytes(size)))?;
    for (storage, home) in body.storages.iter().zip(&memory.homes) {
        if let (Storage::Constant(array), Some(home)) = (storage, home) {
            all.resize(home.offset as usize, 0);
            all.extend_from_slice(array.as_bytes());
        }
    }
    Ok(all)
}

/// Adds the operands that are missing at the end.
fn padded(callback: &HostCallback, operands: usize) -> HostCallback {
    let callback = callback.clone();
    HostCallback::new(move |mut call| {
        call.operands.resize(operands, None);
        callback.invoke_unchecked(call)
    })
}

impl<'a> Scheduler<'a> {
    fn enrol(&mut self, callback: &'a HostCallback) -> Result<()> {
        match callback.role() {
            &CallbackRole::Output { id, operands } => {
                ensure!(operands <= MAX_ARITY, LimitExceeded, "it has over {MAX_ARITY} operands");
                let is_new =
                    self.by_id.insert(id, (padded(callback, operands), operands)).is_none();
                ensure!(is_new, InvalidArgument, "an earlier one has the id {id} too");
            }
            CallbackRole::SendRecv { sends, recvs } => {
                for (position, (channel, _)) in sends.iter().chain(recvs).enumerate() {
                    let is_new = self
                        .by_channel
                        .insert(*channel, (self.exchanges.len(), position))
                        .is_none();
                    ensure!(is_new, InvalidArgument, "channel {channel} is taken already");
                }
                let first_slot = self.new_slots(sends.len() + recvs.len());
                self.exchanges.push(Exchange {
                    callback,
                    sends,
                    recvs,
                    first_slot,
                    sent: 0,
                    waiting: None,
                    called: false,
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn new_slots(&mut self, count: usize) -> usize {
        self.slots += count;
        self.slots - count
    }

    fn region(&self, view: &View) -> Region<usize> {
        let home = self.memory.homes[view.storage].expect("a value that a node names has memory");
        let scratch = self.bindings[self.bindings.len() - 1];
        let slab = match home.buffer {
            Buffer::Input(index) => index,
            Buffer::Output(index) => self.bindings[index],
            Buffer::Scratch => scratch,
            Buffer::Constants => scratch + 1,
        };
        Region { slab, offset: home.offset + view.offset, len: view.bytes() }
    }

    /// Returns the slot, unless the value is a token.
    fn download(&mut self, src: &View, slot: usize) -> Option<usize> {
        (!src.value_type.is_token()).then(|| {
            self.stages.push(Stage::Host(HostStep::Download(
                self.region(src),
                src.value_type.clone(),
                slot,
            )));
            slot
        })
    }

    fn upload(&mut self, slot: usize, dst: &View) {
        self.stages.push(Stage::Host(HostStep::Upload(slot, self.region(dst))));
    }

    /// Calls `callback` on `operands`, and overwrites `results`.
    fn call<'v>(
        &mut self,
        callback: &HostCallback,
        operands: impl Iterator<Item = Option<&'v View>>,
        results: &[View],
    ) {
        let mut fetch = |view: Option<&View>| {
            let slot = self.new_slots(view.is_some().into());
            self.download(view?, slot)
        };
        let operands = operands.map(&mut fetch).collect();
        let slots: Vec<_> = (self.new_slots(results.len())..).take(results.len()).collect();
        let (callback, types) = (callback.clone(), results.iter().map(|it| it.value_type.clone()));
        self.stages.push(Stage::Host(HostStep::Call {
            callback,
            operands,
            results: types.collect(),
            slots: slots.clone(),
        }));
        slots.into_iter().zip(results).for_each(|(slot, dst)| self.upload(slot, dst));
    }

    /// The exchange that has `channel` in this direction and for `view`'s type, and the channel's slot.
    fn end_of(&self, channel: u16, sending: bool, view: &View) -> Result<(usize, usize)> {
        let found = self
            .by_channel
            .get(&channel)
            .filter(|(it, position)| (*position < self.exchanges[*it].sends.len()) == sending);
        let &(index, position) = found.ok_or_else(|| {
            let end = if sending { "an operand" } else { "a result" };
            error!(InvalidArgument, "no callback has {end} on that channel; give one at load time")
        })?;
        let Exchange { sends, recvs, first_slot, .. } = &self.exchanges[index];
        let (_, declared) = if sending { &sends[position] } else { &recvs[position - sends.len()] };
        ensure!(
            *declared == view.value_type,
            InvalidArgument,
            "it has {view}, and its callback {declared}"
        );
        Ok((index, first_slot + position))
    }

    fn call_if_sent(&mut self, exchange: usize) {
        let Exchange { callback, sends, recvs, first_slot, sent, waiting, called } =
            &mut self.exchanges[exchange];
        if *called || *sent < sends.len() {
            return;
        }
        (*waiting, *called) = (None, true);
        let operands =
            (*first_slot..).zip(*sends).map(|(slot, (_, it))| (!it.is_token()).then_some(slot));
        self.stages.push(Stage::Host(HostStep::Call {
            callback: callback.clone(),
            operands: operands.collect(),
            results: recvs.iter().map(|(_, it)| it.clone()).collect(),
            slots: (*first_slot + sends.len()..).take(recvs.len()).collect(),
        }));
    }

    fn node(&mut self, index: usize, node: &Node) -> Result<()> {
        match node {
            Node::Launch { grid, .. } if grid.is_empty() => {}
            Node::Copy { dst, .. } | Node::Fill { dst, .. } if dst.bytes() == 0 => {}
            &Node::Launch { kernel, grid, ref args } => {
                let kernel = &self.kernels[kernel];
                let args = kernel.params().iter().zip(args).map(|(param, arg)| match arg {
                    Operand::Scalar(value) => Ok(Arg::Scalar(*value)),
                    Operand::Array(view) => {
                        check_argument(param, Given::Array(&view.value_type), grid)
                            .map(|access| Arg::Array(self.region(view), access))
                    }
                });
                let (args, kernel) =
                    (args.collect::<Result<_>>()?, Arc::clone(kernel.0.backend.get()?));
                self.stages.push(Stage::Device(Step::Launch { kernel, grid, args }));
            }
            Node::Copy { src, dst } => {
                self.stages.push(Stage::Device(Step::Copy {
                    src: self.region(src),
                    dst: self.region(dst),
                }));
            }
            Node::Fill { dst, value } => {
                self.stages
                    .push(Stage::Device(Step::Fill { dst: self.region(dst), value: *value }));
            }
            Node::Send { channel, src } => {
                let (exchange, slot) = self.end_of(*channel, true, src)?;
                self.download(src, slot);
                self.exchanges[exchange].sent += 1;
                self.exchanges[exchange].waiting = Some(index);
                self.call_if_sent(exchange);
            }
            Node::Recv { channel, dst } => {
                let (exchange, slot) = self.end_of(*channel, false, dst)?;
                self.call_if_sent(exchange);
                let called = self.exchanges[exchange].called;
                ensure!(
                    called,
                    InvalidArgument,
                    "not all of its callback's operands have been sent"
                );
                self.upload(slot, dst);
            }
            Node::Call { callback, operands, results } => {
                let found =
                    self.callbacks.get(*callback).filter(|it| *it.role() == CallbackRole::Indexed);
                let found = found.ok_or_else(|| {
                    error!(
                        InvalidArgument,
                        "no plain callback has that position; give one at load time"
                    )
                })?;
                self.call(found, operands.iter().map(Some), results);
            }
            Node::Output { id, operands } => {
                let (callback, count) = self.by_id.get(id).cloned().ok_or_else(|| {
                    error!(InvalidArgument, "no output callback has that id; give one at load time")
                })?;
                let given = operands.len();
                ensure!(
                    given <= count,
                    InvalidArgument,
                    "it has {given} operands, and its callback {count}"
                );
                self.call(&callback, operands.iter().map(Option::as_ref), &[]);
            }
        }
        Ok(())
    }
}
