//! Turning a planned graph into the [`Schedule`] that a backend loads.
//!
//! A schedule has no values. It has *stages*, which work on regions of numbered buffers, its
//! *bindings*. A launch, a copy or a fill becomes one stage for the device. A callback becomes
//! several stages for the host, which pass arrays through numbered *slots*: each operand is
//! downloaded into a slot, the function is called, and each result is uploaded from a slot. A loop
//! or a branch becomes one stage with others inside it.
//!
//! Callbacks are given only now, so this is where they are checked against the nodes that use them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::mem;
use std::sync::Arc;

use ebbtide_runtime_core::client::Kernel;
use ebbtide_runtime_core::executable::{HostStep, Input, Schedule, Selector, Stage, Stages};
use ebbtide_runtime_core::{Bytes, CallbackRole, ensure, error};

use super::body::{Node, Storage, View};
use super::check::MAX_ARITY;
use super::steps::Bindings;
use crate::{DType, HostCallback, PlannedGraph, Result, ValueType};

/// Makes the schedule of `graph`. `kernels` has the loaded form of each of the graph's kernels.
pub(super) fn build(
    graph: &PlannedGraph,
    kernels: &[Arc<dyn Kernel>],
    callbacks: &[HostCallback],
) -> Result<Schedule> {
    let PlannedGraph { body, layout, .. } = graph;
    let input = |storage: &Storage| match storage {
        Storage::Parameter { donated: true, .. } => Some(Input::Donated),
        Storage::Parameter { donated: false, .. } => Some(Input::Read),
        _ => None,
    };
    let held = |storage: &Storage| match storage {
        Storage::Held { writable: true, .. } => Some(Input::Updated),
        Storage::Held { writable: false, .. } => Some(Input::Read),
        _ => None,
    };
    let parameters = body.storages.iter().filter_map(input);
    let inputs = parameters.chain(body.storages.iter().filter_map(held)).collect();
    let mut scheduler = Scheduler {
        kernels,
        bindings: Bindings::new(graph)?,
        callbacks,
        output_callbacks: HashMap::new(),
        send_recvs: Vec::new(),
        channels: HashMap::new(),
        slots: 0,
        node_stages: Vec::new(),
        block: Block::default(),
        open: Vec::new(),
    };
    for (index, callback) in callbacks.iter().enumerate() {
        let registered = scheduler.register(callback);
        registered.map_err(|error| error.within(format_args!("callback {index}")))?;
    }

    let label = |index: usize| body.nodes[index].label(index, &graph.kernels);
    for (index, node) in body.nodes.iter().enumerate() {
        scheduler.node(index, node).map_err(|error| error.within(label(index)))?;
        // The stage of a loop or a branch is made at its end, but is named after its first node.
        let named = if matches!(node, Node::End) { scheduler.end() } else { index };
        let stages = scheduler.node_stages.drain(..).map(|stage| (label(named), stage));
        scheduler.block.stages.extend(stages);
    }
    if let Some(node) = scheduler.send_recvs.iter().filter_map(SendRecv::unanswered_send).min() {
        let node = label(node);
        return Err(error!(
            InvalidArgument,
            "{node}: its callback has operands that nothing sends"
        ));
    }
    Ok(Schedule {
        inputs,
        widened: find_widened(graph, &scheduler.bindings),
        outputs: layout.outputs.clone(),
        scratch_bytes: layout.needs.temp_bytes,
        constants: pack_constants(graph)?,
        stages: scheduler.block.stages,
        slots: scheduler.slots,
    })
}

/// The inputs that need more alignment than their own dtypes promise, each with the widest dtype
/// that its memory is used as.
fn find_widened(graph: &PlannedGraph, bindings: &Bindings<'_>) -> Vec<(usize, DType)> {
    let PlannedGraph { body, .. } = graph;
    let mut widest = BTreeMap::new();
    for view in body.nodes.iter().flat_map(Node::views).chain(&body.results) {
        let storage = &body.storages[view.storage];
        let own = storage.value_type().dtype();
        let dtype = view.value_type.dtype();
        if matches!(storage, Storage::Parameter { .. } | Storage::Held { .. })
            && (dtype.size() > own.size() || dtype.alignment() > own.alignment())
        {
            let known = widest.entry(bindings.region(view).slab).or_insert(dtype);
            if dtype.size() > known.size() {
                *known = dtype;
            }
        }
    }
    widest.into_iter().collect()
}

/// The contents of the constants' buffer: each constant that is used, at its planned offset.
fn pack_constants(graph: &PlannedGraph) -> Result<Vec<u8>> {
    let size = graph.layout.needs.constant_bytes;
    let mut all = Vec::new();
    all.try_reserve_exact(size as usize)
        .map_err(|_| error!(OutOfMemory, "the host has no {} for the constants", Bytes(size)))?;
    for (storage, location) in graph.body.storages.iter().zip(&graph.layout.locations) {
        if let Storage::Constant(array) = storage
            && let Some(location) = location
        {
            // The offsets rise in the order of the storages, so this only ever adds padding.
            all.resize(location.offset as usize, 0);
            all.extend_from_slice(array.as_bytes());
        }
    }
    Ok(all)
}

/// A callback that `output` nodes find by its id.
#[derive(Clone)]
struct OutputCallback {
    /// The user's callback, behind a wrapper that fills its operands up with `None`.
    padded: HostCallback,
    /// How many operands the user's callback takes.
    operands: usize,
}

impl OutputCallback {
    /// The missing operands are added at each call, and not in the schedule. Otherwise every node
    /// would take memory for all of the callback's operands, however few it has itself.
    fn new(callback: &HostCallback, operands: usize) -> Self {
        let callback = callback.clone();
        let padded = HostCallback::new(move |mut call| {
            call.operands.resize(operands, None);
            callback.invoke_unchecked(call)
        });
        Self { padded, operands }
    }
}

/// A callback that `send` and `recv` nodes find by its channels. It is called as soon as all its
/// operands have been sent. If it has none, it is called at its first `recv`. A node that uses one
/// of its channels again starts another call, and the fields are those of the latest.
struct SendRecv<'a> {
    callback: &'a HostCallback,
    /// The channel and the type of each operand.
    sends: &'a [(u16, ValueType)],
    /// The channel and the type of each result.
    recvs: &'a [(u16, ValueType)],
    /// The operands have consecutive slots from this one on, and the results have those after them.
    first_slot: usize,
    /// The channels that nodes have used.
    used: HashSet<u16>,
    /// How many of the operands the nodes so far have sent.
    sent: usize,
    /// The latest node that has sent one.
    latest_send: Option<usize>,
    /// Whether the call has been scheduled.
    called: bool,
    /// The [id](Block::id) of the block that its nodes are in, once it has one.
    block: Option<usize>,
}

impl SendRecv<'_> {
    /// The latest node that has sent an operand, if the callback has not been called since.
    fn unanswered_send(&self) -> Option<usize> {
        self.latest_send.filter(|_| !self.called)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Send,
    Recv,
}

/// One operand or result of a [`SendRecv`] callback.
#[derive(Clone, Copy)]
struct Channel<'a> {
    /// An index into [`Scheduler::send_recvs`].
    callback: usize,
    direction: Direction,
    value_type: &'a ValueType,
    /// How far its slot is from the callback's first.
    offset: usize,
}

/// Nodes that run together: the graph's own, a loop's body, or a case of a branch.
#[derive(Default)]
struct Block {
    /// The number of the block's first node.
    id: usize,
    stages: Stages,
}

/// A loop or a branch that has not ended yet.
struct Open {
    /// The number of its first node.
    node: usize,
    /// Its stage, which lacks the block that is being scheduled.
    stage: Stage,
    /// The block that it lies in.
    outer: Block,
}

struct Scheduler<'a> {
    kernels: &'a [Arc<dyn Kernel>],
    bindings: Bindings<'a>,
    /// All the callbacks. A `call` node finds its own by position.
    callbacks: &'a [HostCallback],
    output_callbacks: HashMap<u64, OutputCallback>,
    send_recvs: Vec<SendRecv<'a>>,
    channels: HashMap<u16, Channel<'a>>,
    /// How many slots have been handed out.
    slots: usize,
    /// The stages of the node that is being scheduled.
    node_stages: Vec<Stage>,
    /// The block that the node lies in.
    block: Block,
    /// The loops and branches around that block, outermost first.
    open: Vec<Open>,
}

impl<'a> Scheduler<'a> {
    /// Records the id or the channels by which nodes will find `callback`.
    fn register(&mut self, callback: &'a HostCallback) -> Result<()> {
        match callback.role() {
            &CallbackRole::Output { id, operands } => {
                ensure!(operands <= MAX_ARITY, LimitExceeded, "it has over {MAX_ARITY} operands");
                let earlier =
                    self.output_callbacks.insert(id, OutputCallback::new(callback, operands));
                ensure!(earlier.is_none(), InvalidArgument, "an earlier one has the id {id} too");
            }
            CallbackRole::SendRecv { sends, recvs } => {
                let first_slot = self.slots;
                self.slots += sends.len() + recvs.len();
                self.register_channels(sends, Direction::Send, 0)?;
                self.register_channels(recvs, Direction::Recv, sends.len())?;
                self.send_recvs.push(SendRecv {
                    callback,
                    sends,
                    recvs,
                    first_slot,
                    used: HashSet::new(),
                    sent: 0,
                    latest_send: None,
                    called: false,
                    block: None,
                });
            }
            _ => {}
        }
        Ok(())
    }

    /// Records `channels`, which belong to the callback that is about to be added to `send_recvs`.
    fn register_channels(
        &mut self,
        channels: &'a [(u16, ValueType)],
        direction: Direction,
        first_offset: usize,
    ) -> Result<()> {
        let callback = self.send_recvs.len();
        for (offset, (number, value_type)) in (first_offset..).zip(channels) {
            let channel = Channel { callback, direction, value_type, offset };
            let earlier = self.channels.insert(*number, channel);
            ensure!(earlier.is_none(), InvalidArgument, "channel {number} is taken already");
        }
        Ok(())
    }

    fn new_slot(&mut self) -> usize {
        self.slots += 1;
        self.slots - 1
    }

    /// Schedules a copy of `src` into `slot`, and returns the slot. A token has no data, so for one
    /// this does nothing and returns `None`.
    fn download(&mut self, src: &View, slot: usize) -> Option<usize> {
        if src.value_type.is_token() {
            return None;
        }
        let step = HostStep::Download(self.bindings.region(src), src.value_type.clone(), slot);
        self.node_stages.push(Stage::Host(step));
        Some(slot)
    }

    fn upload(&mut self, slot: usize, dst: &View) {
        self.node_stages.push(Stage::Host(HostStep::Upload(slot, self.bindings.region(dst))));
    }

    /// Schedules a call of `callback` with copies of `operands`, and the overwriting of `results`
    /// with what it returns.
    fn call<'v>(
        &mut self,
        callback: &HostCallback,
        operands: impl Iterator<Item = Option<&'v View>>,
        results: &[View],
    ) {
        let download = |operand: Option<&View>| {
            let src = operand?;
            let slot = self.new_slot();
            self.download(src, slot)
        };
        let operands = operands.map(download).collect();
        let slots: Vec<_> = results.iter().map(|_| self.new_slot()).collect();
        self.node_stages.push(Stage::Host(HostStep::Call {
            callback: callback.clone(),
            operands,
            results: results.iter().map(|result| result.value_type.clone()).collect(),
            slots: slots.clone(),
        }));
        for (slot, dst) in slots.into_iter().zip(results) {
            self.upload(slot, dst);
        }
    }

    /// Finds the channel with this number, and checks that it goes in `direction` and carries the
    /// type of `view`. All the nodes of one call must lie in one block.
    ///
    /// Returns the position of its callback in `send_recvs`, and its slot.
    fn channel(
        &mut self,
        number: u16,
        direction: Direction,
        view: &View,
    ) -> Result<(usize, usize)> {
        let found = self.channels.get(&number).filter(|channel| channel.direction == direction);
        let channel = *found.ok_or_else(|| {
            let end = if direction == Direction::Send { "an operand" } else { "a result" };
            error!(InvalidArgument, "no callback has {end} on that channel; give one at load time")
        })?;
        let declared = channel.value_type;
        ensure!(
            *declared == view.value_type,
            InvalidArgument,
            "it has {view}, and its callback {declared}"
        );
        let call = &mut self.send_recvs[channel.callback];
        if !call.used.insert(number) {
            ensure!(call.called, InvalidArgument, "its callback has not yet taken the last send");
            *call = SendRecv {
                first_slot: self.slots,
                used: HashSet::from([number]),
                sent: 0,
                latest_send: None,
                called: false,
                block: None,
                ..*call
            };
            self.slots += call.sends.len() + call.recvs.len();
        }
        // Otherwise a slot could be emptied more often than it is filled.
        ensure!(
            *call.block.get_or_insert(self.block.id) == self.block.id,
            InvalidArgument,
            "the other channels of its callback are not in the same loop or case"
        );
        Ok((channel.callback, call.first_slot + channel.offset))
    }

    /// Schedules the call of a send/recv callback, if all its operands have been sent and it has
    /// not been called yet.
    fn call_if_all_sent(&mut self, index: usize) {
        let SendRecv { callback, sends, recvs, first_slot, sent, called, .. } =
            &mut self.send_recvs[index];
        if *called || *sent < sends.len() {
            return;
        }
        *called = true;
        let operands = (*first_slot..)
            .zip(*sends)
            .map(|(slot, (_, value_type))| (!value_type.is_token()).then_some(slot));
        self.node_stages.push(Stage::Host(HostStep::Call {
            callback: callback.clone(),
            operands: operands.collect(),
            results: recvs.iter().map(|(_, value_type)| value_type.clone()).collect(),
            slots: (*first_slot + sends.len()..).take(recvs.len()).collect(),
        }));
    }

    fn selector(&self, view: &View) -> Selector {
        Selector { region: self.bindings.region(view), dtype: view.value_type.dtype() }
    }

    /// Starts the loop or branch whose first node has the number `node`.
    fn begin(&mut self, node: usize, stage: Stage) {
        let outer = mem::replace(&mut self.block, Block { id: node + 1, stages: Vec::new() });
        self.open.push(Open { node, stage, outer });
    }

    /// Ends the innermost loop or branch, and adds its stage to `node_stages`. Returns the number
    /// of its first node.
    fn end(&mut self) -> usize {
        let Open { node, mut stage, outer } = self.open.pop().expect("the nesting is checked");
        let inner = mem::replace(&mut self.block, outer).stages;
        match &mut stage {
            Stage::Repeat { body, .. } | Stage::While(_, body) => *body = inner,
            Stage::Branch(_, cases) => cases.push(inner),
            Stage::Device(_) | Stage::Host(_) => unreachable!("neither has an end"),
        }
        if matches!(stage, Stage::Repeat { .. }) {
            self.bindings.leave_loop();
        }
        self.node_stages.push(stage);
        node
    }

    /// Adds the stages of `node`, which has the number `index`, to `node_stages`.
    fn node(&mut self, index: usize, node: &Node) -> Result<()> {
        match node {
            Node::Launch { .. } | Node::Copy { .. } | Node::Fill { .. } => {
                self.node_stages.extend(self.bindings.step(node, self.kernels)?.map(Stage::Device));
            }
            Node::Repeat { count, index: variable, .. } => {
                let stage = self.bindings.enter_loop(*variable, count)?;
                self.begin(index, stage);
            }
            Node::While { flag, .. } => {
                self.begin(index, Stage::While(self.selector(flag), Vec::new()));
            }
            Node::Branch { selector } => {
                self.begin(index, Stage::Branch(self.selector(selector), Vec::new()));
            }
            Node::NextCase => {
                let next = Block { id: index + 1, stages: Vec::new() };
                if let Some(Open { stage: Stage::Branch(_, cases), .. }) = self.open.last_mut() {
                    cases.push(mem::replace(&mut self.block, next).stages);
                }
            }
            Node::End => {}
            Node::Send { channel, src } => {
                let (callback, slot) = self.channel(*channel, Direction::Send, src)?;
                self.download(src, slot);
                self.send_recvs[callback].sent += 1;
                self.send_recvs[callback].latest_send = Some(index);
                self.call_if_all_sent(callback);
            }
            Node::Recv { channel, dst } => {
                let (callback, slot) = self.channel(*channel, Direction::Recv, dst)?;
                self.call_if_all_sent(callback);
                ensure!(
                    self.send_recvs[callback].called,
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
                let callback = self.output_callbacks.get(id).cloned().ok_or_else(|| {
                    error!(InvalidArgument, "no output callback has that id; give one at load time")
                })?;
                ensure!(
                    operands.len() <= callback.operands,
                    InvalidArgument,
                    "it has {} operands, and its callback {}",
                    operands.len(),
                    callback.operands
                );
                self.call(&callback.padded, operands.iter().map(Option::as_ref), &[]);
            }
        }
        Ok(())
    }
}
