//! Turns a fused dataflow into steps that work on buffers.
//!
//! Tensors never change, and buffers do. An update or a loop takes over the buffer of its operand if
//! nothing else needs that, and otherwise works on a copy. The graph's own planner later lets
//! buffers share memory.

use std::collections::{BTreeSet, HashMap};

use crate::flow::{BlockId, Dataflow, HostCall, Kind, Loop, NodeId, Region, Slot, TOP, Tensor};
use crate::fuse::Fusion;
use crate::import::Interface;
use crate::order::Order;

/// An index into [`Program::buffers`].
pub(crate) type BufferId = usize;
/// A tensor, and the buffer that it is in.
pub(crate) type Placed = (Tensor, BufferId);

pub(crate) struct Buffer {
    /// The first tensor that it holds. Later ones have the same dtype and number of elements.
    pub(crate) tensor: Tensor,
    pub(crate) kind: BufferKind,
    /// How many steps use it, counting the program's results as one each.
    pub(crate) users: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BufferKind {
    Constant,
    Parameter,
    Donated,
    Temporary,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Task {
    /// Computes a node's formula, and writes all of each output.
    Formula,
    /// Runs a node's update on the outputs.
    Update,
    /// Writes the only output's tensor, which is a splat or the only input.
    Copy,
}

/// A step that a kernel can do.
pub(crate) struct Work {
    pub(crate) task: Task,
    pub(crate) node: NodeId,
    /// An input may be in the buffer of an output, if each element is read only for its own.
    pub(crate) inputs: Vec<Placed>,
    pub(crate) outputs: Vec<Placed>,
    /// The indices of counted loops that it reads.
    pub(crate) counters: Vec<Tensor>,
}

impl Work {
    pub(crate) fn buffers(&self) -> impl Iterator<Item = BufferId> {
        self.inputs.iter().chain(&self.outputs).map(|it| it.1)
    }

    pub(crate) fn writes(&self, buffer: BufferId) -> bool {
        self.outputs.iter().any(|it| it.1 == buffer)
    }

    /// Whether it writes all of `buffer`, and needs none of what was there.
    pub(crate) fn overwrites(&self, buffer: BufferId) -> bool {
        let reads = self.task == Task::Update || self.inputs.iter().any(|it| it.1 == buffer);
        self.writes(buffer) && !reads
    }
}

/// What ends a loop.
#[derive(Clone, Copy)]
pub(crate) enum Until {
    /// The node of its index, and the number of its iterations.
    Count(NodeId, usize),
    /// The bool in this buffer is false.
    Cleared(BufferId),
}

/// An operand or a result that is `None` is a token.
pub(crate) enum Step {
    Work(Work),
    Loop { node: NodeId, until: Until, body: Body },
    Branch { selector: BufferId, cases: Vec<Body> },
    Host { call: HostCall, operands: Vec<Option<Placed>>, results: Vec<Placed> },
}

#[derive(Default)]
pub(crate) struct Body {
    /// The buffers that are new each time that it runs.
    pub(crate) temporaries: Vec<BufferId>,
    pub(crate) steps: Vec<Step>,
}

pub(crate) struct Program {
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) parameters: Vec<Option<Placed>>,
    pub(crate) body: Body,
    pub(crate) results: Vec<Option<Placed>>,
}

/// A buffer that a block's result has to end up in.
struct Destination {
    buffer: BufferId,
    /// The carried value that is in the buffer when the block starts.
    occupant: Option<Slot>,
}

struct Planner<'a> {
    flow: &'a Dataflow,
    fusion: &'a Fusion<'a>,
    order: &'a Order,
    buffers: Vec<Buffer>,
    /// The body that steps are being added to.
    body: Body,
    /// The buffer of each tensor, until another tensor takes it over.
    places: HashMap<Slot, BufferId>,
    destinations: HashMap<Slot, Destination>,
}

pub(crate) fn plan(flow: &Dataflow, fusion: &Fusion<'_>, interface: &Interface) -> Program {
    let mut planner = Planner {
        flow,
        fusion,
        order: &Order::new(flow, fusion, interface),
        buffers: Vec::new(),
        body: Body::default(),
        places: HashMap::new(),
        destinations: HashMap::new(),
    };
    let parameters = interface.parameters.iter().map(|port| {
        let kind = if port.is_donated { BufferKind::Donated } else { BufferKind::Parameter };
        let buffer = (!port.is_token).then(|| planner.register(port.tensor, kind))?;
        planner.places.insert(port.tensor.slot, buffer);
        Some((port.tensor, buffer))
    });
    let parameters = parameters.collect();
    planner.block(TOP);
    let results = interface.results.iter().map(|port| (!port.is_token).then_some(port.tensor));
    let results = results.map(|tensor| Some(planner.returned(tensor?))).collect();
    Program { buffers: planner.buffers, parameters, body: planner.body, results }
}

impl Planner<'_> {
    fn register(&mut self, tensor: Tensor, kind: BufferKind) -> BufferId {
        self.buffers.push(Buffer { tensor, kind, users: 0 });
        self.buffers.len() - 1
    }

    /// A new buffer that suits `tensor`, with any contents.
    fn allocate(&mut self, tensor: Tensor) -> BufferId {
        let buffer = self.register(tensor, BufferKind::Temporary);
        self.body.temporaries.push(buffer);
        buffer
    }

    fn add_work(&mut self, work: Work) {
        let buffers: BTreeSet<_> = work.buffers().collect();
        buffers.into_iter().for_each(|buffer| self.buffers[buffer].users += 1);
        self.body.steps.push(Step::Work(work));
    }

    /// A buffer to read `tensor` from.
    fn readable(&mut self, tensor: Tensor) -> BufferId {
        self.places.get(&tensor.slot).copied().unwrap_or_else(|| self.copy_of(tensor))
    }

    /// Likewise, for a user that is no [`Work`].
    fn used(&mut self, tensor: Tensor) -> Placed {
        let buffer = self.readable(tensor);
        self.buffers[buffer].users += 1;
        (tensor, buffer)
    }

    /// Likewise, for a result of the program, which cannot stay in an argument that is only lent.
    fn returned(&mut self, tensor: Tensor) -> Placed {
        let place = self.places.get(&tensor.slot);
        if place.is_some_and(|&it| self.buffers[it].kind == BufferKind::Parameter) {
            let copy = self.copy_of(tensor);
            self.places.insert(tensor.slot, copy);
        }
        self.used(tensor)
    }

    fn copy_of(&mut self, tensor: Tensor) -> BufferId {
        let buffer = self.allocate(tensor);
        self.write(tensor, buffer);
        buffer
    }

    /// Puts the elements of `tensor` into `buffer`, unless they are there.
    fn write(&mut self, tensor: Tensor, buffer: BufferId) {
        let is_splat = self.flow.splat_bits(tensor).is_some();
        let source = self.places.get(&tensor.slot).copied().filter(|&it| it != buffer);
        if self.flow.count(tensor) > 0 && (is_splat || source.is_some()) {
            self.add_work(Work {
                task: Task::Copy,
                node: tensor.slot.node,
                inputs: source.map(|source| (tensor, source)).into_iter().collect(),
                outputs: vec![(tensor, buffer)],
                counters: Vec::new(),
            });
        }
    }

    /// The buffer of `slot`, if the node `user` may overwrite it.
    fn spare(&self, slot: Slot, user: NodeId) -> Option<BufferId> {
        let nodes = &self.flow.nodes;
        let buffer = *self.places.get(&slot)?;
        // A tensor from outside the block may be needed again in the next iteration.
        let is_local = nodes[slot.node].block == nodes[user].block;
        let is_ours =
            matches!(self.buffers[buffer].kind, BufferKind::Donated | BufferKind::Temporary);
        (is_local && is_ours && self.order.is_last_use(slot, user)).then_some(buffer)
    }

    /// A buffer that holds `tensor`, and that the node `user` may overwrite.
    fn writable(&mut self, tensor: Tensor, user: NodeId) -> BufferId {
        let Some(buffer) = self.spare(tensor.slot, user) else { return self.copy_of(tensor) };
        self.places.remove(&tensor.slot);
        buffer
    }

    /// Where a formula's result is written. That is its destination if it can be, which saves a
    /// copy, or else the buffer of a donated input, which saves memory.
    fn output_for(&mut self, tensor: Tensor) -> BufferId {
        let node = tensor.slot.node;
        let destination = self.destinations.remove(&tensor.slot);
        if let Some(Destination { buffer, occupant }) = destination
            && occupant.is_none_or(|it| {
                self.order.is_unused_from(it, node) && self.places.remove(&it).is_some()
            })
        {
            return buffer;
        }
        let is_wanted = |buffer: BufferId| match &destination {
            Some(destination) => destination.buffer == buffer,
            None => self.buffers[buffer].kind == BufferKind::Donated,
        };
        let replaced = self.fusion.inputs_read_in_place(node).into_iter().find(|&slot| {
            self.flow.tensor(slot).dtype == tensor.dtype
                && self.spare(slot, node).is_some_and(is_wanted)
        });
        replaced.and_then(|slot| self.places.remove(&slot)).unwrap_or_else(|| self.allocate(tensor))
    }

    fn block(&mut self, block: BlockId) {
        self.order.blocks[block].iter().for_each(|&id| self.node(id));
    }

    fn node(&mut self, id: NodeId) {
        let node = &self.flow.nodes[id];
        let mut results = node.results.clone();
        let buffers = match &node.kind {
            Kind::Input | Kind::Counter(_) | Kind::Argument | Kind::Blank | Kind::Splat(_) => {
                return;
            }
            Kind::Constant(_) => vec![self.register(results[0], BufferKind::Constant)],
            Kind::Formula(..) => {
                results.retain(|it| self.order.is_used(it.slot));
                self.compute(id, Task::Formula, &results, |it, index| it.output_for(results[index]))
            }
            Kind::Update { targets, .. } => {
                self.compute(id, Task::Update, &results, |it, index| {
                    it.writable(targets[index], id)
                })
            }
            Kind::Loop(it) => self.repeat(id, it),
            Kind::Branch { selector, cases } => {
                let (_, selector) = self.used(*selector);
                let buffers: Vec<_> = results.iter().map(|&it| self.allocate(it)).collect();
                let cases = cases.iter().map(|case| self.region(case, &buffers, &[])).collect();
                self.body.steps.push(Step::Branch { selector, cases });
                buffers
            }
            Kind::Host { call, operands } => {
                let operands = operands.iter().map(|&it| Some(self.used(it?))).collect();
                let buffers: Vec<_> = results.iter().map(|&it| self.allocate(it)).collect();
                buffers.iter().for_each(|&buffer| self.buffers[buffer].users += 1);
                let results = results.iter().copied().zip(buffers.clone()).collect();
                self.body.steps.push(Step::Host { call: *call, operands, results });
                buffers
            }
        };
        self.places.extend(results.iter().map(|it| it.slot).zip(buffers));
    }

    /// Adds the work of a formula or an update. `output` finds the buffer for each of `results`.
    fn compute(
        &mut self,
        node: NodeId,
        task: Task,
        results: &[Tensor],
        output: impl Fn(&mut Self, usize) -> BufferId,
    ) -> Vec<BufferId> {
        let flow = self.flow;
        let inputs = self.fusion.inputs(node).into_iter().map(|slot| flow.tensor(slot));
        let (counters, inputs): (Vec<_>, Vec<_>) =
            inputs.partition(|it| matches!(flow.nodes[it.slot.node].kind, Kind::Counter(_)));
        let inputs = inputs.into_iter().map(|it| (it, self.readable(it))).collect();
        let buffers: Vec<_> = (0..results.len()).map(|index| output(self, index)).collect();
        if !results.is_empty() {
            let outputs = results.iter().copied().zip(buffers.clone()).collect();
            self.add_work(Work { task, node, inputs, outputs, counters });
        }
        buffers
    }

    fn repeat(&mut self, node: NodeId, it: &Loop) -> Vec<BufferId> {
        let buffers: Vec<_> = it.inits.iter().map(|&init| self.writable(init, node)).collect();
        self.places.extend(it.carried.iter().map(|it| it.slot).zip(buffers.clone()));
        // The loop itself keeps these from one iteration to the next.
        buffers.iter().for_each(|&buffer| self.buffers[buffer].users += 1);
        let until = match it.counter.map(|node| (node, &self.flow.nodes[node].kind)) {
            Some((counter, &Kind::Counter(count))) => Until::Count(counter, count),
            _ => Until::Cleared(buffers[0]),
        };
        let body = self.region(&it.body, &buffers, &it.carried);
        self.body.steps.push(Step::Loop { node, until, body });
        buffers
    }

    /// The steps of `region`, which leave its results in `buffers`. If it is a loop's body, those
    /// start with the values `carried` in them.
    fn region(&mut self, region: &Region, buffers: &[BufferId], carried: &[Tensor]) -> Body {
        let outer = std::mem::take(&mut self.body);
        for (position, (result, &buffer)) in region.results.iter().zip(buffers).enumerate() {
            if self.flow.nodes[result.slot.node].block == region.block {
                let occupant = carried.get(position).map(|it| it.slot);
                self.destinations.insert(result.slot, Destination { buffer, occupant });
            }
        }
        self.block(region.block);

        // A result that lies in another's destination is moved aside before that is overwritten.
        let positions: HashMap<_, _> = buffers.iter().copied().zip(0usize..).collect();
        for (position, &result) in region.results.iter().enumerate() {
            let lies_in = self.places.get(&result.slot).and_then(|it| positions.get(it));
            if lies_in.is_some_and(|&it| it != position && region.results[it].slot != result.slot) {
                let aside = self.copy_of(result);
                self.places.insert(result.slot, aside);
            }
        }
        region
            .results
            .iter()
            .zip(buffers)
            .for_each(|(&result, &buffer)| self.write(result, buffer));
        std::mem::replace(&mut self.body, outer)
    }
}
