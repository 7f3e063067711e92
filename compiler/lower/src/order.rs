//! Puts the stored nodes of each block in the order in which they run, and finds each tensor's last
//! use, after which it may be overwritten.
//!
//! The order is the program's own, except that work which gives back as much memory as it takes is
//! done as soon as it can be. JAX puts the updates of all weights after the whole of a gradient. Here
//! each follows its own layer's part, while that layer's arrays are still on the device.

use std::collections::{BTreeSet, HashMap};

use crate::flow::{BlockId, Dataflow, Kind, NodeId, Region, Slot, TOP, Tensor};
use crate::fuse::{Fusion, Role, regions, stored_operands};
use crate::import::Interface;

/// A result counts for nothing if it is this many times smaller than all that it is made from.
const NEGLIGIBLE: usize = 1024;
/// The user that stands for the results of a block, and comes after all its nodes.
const END_OF_BLOCK: NodeId = NodeId::MAX;

pub(crate) struct Order {
    /// The stored nodes of each block.
    pub(crate) blocks: Vec<Vec<NodeId>>,
    /// The position of each of those in its block.
    times: HashMap<NodeId, usize>,
    /// For each tensor, the last node of its own block that uses it, and in how many ways that does.
    last_uses: HashMap<Slot, (NodeId, usize)>,
}

impl Order {
    pub(crate) fn new(flow: &Dataflow, fusion: &Fusion<'_>, interface: &Interface) -> Self {
        let uses = find_uses(flow, fusion, interface);
        let mut sorter = Sorter::new(flow, interface, &uses);
        let sort = |nodes: &[NodeId]| {
            sorter.sort(nodes.iter().copied().filter(|&it| fusion.role(it) == Role::Stored))
        };
        let blocks: Vec<_> = flow.blocks.iter().map(|it| &it.nodes[..]).map(sort).collect();
        let times = blocks.iter().flat_map(|nodes| nodes.iter().copied().zip(0..)).collect();
        let mut order = Self { blocks, times, last_uses: HashMap::new() };
        for (slot, node) in uses {
            let (last, ways) = order.last_uses.get(&slot).copied().unwrap_or((node, 0));
            if order.time(node) >= order.time(last) {
                order.last_uses.insert(slot, (node, if node == last { ways + 1 } else { 1 }));
            }
        }
        order
    }

    fn time(&self, node: NodeId) -> usize {
        self.times.get(&node).copied().unwrap_or(usize::MAX)
    }

    pub(crate) fn is_used(&self, slot: Slot) -> bool {
        self.last_uses.contains_key(&slot)
    }

    /// Whether `node` is the last to use `slot`, and uses it in only one way.
    pub(crate) fn is_last_use(&self, slot: Slot, node: NodeId) -> bool {
        self.last_uses.get(&slot) == Some(&(node, 1))
    }

    /// Whether all the uses of `slot` come before `node`, which is in the same block.
    pub(crate) fn is_unused_from(&self, slot: Slot, node: NodeId) -> bool {
        self.last_uses.get(&slot).is_none_or(|&(last, _)| self.time(last) < self.time(node))
    }
}

/// Each use of a stored tensor. The user is the node of the tensor's own block that needs it, itself
/// or in a block that it runs.
fn find_uses(flow: &Dataflow, fusion: &Fusion<'_>, interface: &Interface) -> Vec<(Slot, NodeId)> {
    let mut uses = Vec::new();
    let mut note = |slot: Slot, mut block: BlockId, mut node: NodeId| {
        while block != flow.nodes[slot.node].block {
            node = flow.blocks[block].owner.expect("a tensor is used only within its block");
            block = flow.nodes[node].block;
        }
        uses.push((slot, node));
    };
    interface.outputs().iter().for_each(|it| note(it.slot, TOP, END_OF_BLOCK));
    for (id, node) in flow.nodes.iter().enumerate().filter(|it| fusion.role(it.0) == Role::Stored) {
        let whole = stored_operands(&node.kind).into_iter().map(|it| it.slot);
        whole.chain(fusion.inputs(id)).for_each(|slot| note(slot, node.block, id));
        for Region { block, results } in regions(&node.kind) {
            results.iter().for_each(|it| note(it.slot, *block, END_OF_BLOCK));
        }
    }
    uses
}

struct Sorter<'a> {
    flow: &'a Dataflow,
    /// The tensors of its own block that each node uses.
    inputs: Vec<BTreeSet<Slot>>,
    /// The nodes that have yet to use each tensor.
    users: HashMap<Slot, BTreeSet<NodeId>>,
    /// The nodes of the current block that have no place yet.
    pending: BTreeSet<NodeId>,
}

impl<'a> Sorter<'a> {
    fn new(flow: &'a Dataflow, interface: &Interface, uses: &[(Slot, NodeId)]) -> Self {
        let mut inputs = vec![BTreeSet::new(); flow.nodes.len()];
        let mut users = HashMap::<_, BTreeSet<_>>::new();
        // The memory of an argument that is not donated never comes free.
        let lent = interface.parameters.iter().filter(|port| !port.is_donated);
        for (slot, node) in
            lent.map(|it| (it.tensor.slot, END_OF_BLOCK)).chain(uses.iter().copied())
        {
            users.entry(slot).or_default().insert(node);
            if node != END_OF_BLOCK {
                inputs[node].insert(slot);
            }
        }
        Self { flow, inputs, users, pending: BTreeSet::new() }
    }

    fn sort(&mut self, nodes: impl Iterator<Item = NodeId>) -> Vec<NodeId> {
        // What is only data is there from the start.
        let is_data = |&node: &NodeId| {
            use Kind::{Argument, Blank, Constant, Counter, Input, Splat};
            let kind = &self.flow.nodes[node].kind;
            matches!(kind, Input | Counter(_) | Argument | Blank | Splat(_) | Constant(_))
        };
        let (mut order, work): (Vec<_>, Vec<_>) = nodes.partition(is_data);
        self.pending = work.into_iter().collect();
        let mut offered = BTreeSet::new();
        while let Some(&first) = self.pending.first() {
            // The latest comes first, since it has the most to gain.
            let mut candidates = std::iter::from_fn(|| offered.pop_last());
            let next = candidates.find(|&it| self.can_go_early(it)).unwrap_or(first);
            order.push(next);
            offered.extend(self.take(next));
        }
        order
    }

    fn can_go_early(&self, id: NodeId) -> bool {
        let nodes = &self.flow.nodes;
        let is_ready = self.pending.contains(&id)
            && matches!(nodes[id].kind, Kind::Formula(..) | Kind::Update { .. })
            && !self.inputs[id].iter().any(|slot| self.pending.contains(&slot.node));
        if !is_ready {
            return false;
        }
        let is_freed = |input: &Tensor| {
            let kind = &nodes[input.slot.node].kind;
            self.users[&input.slot].len() == 1
                && !matches!(kind, Kind::Constant(_) | Kind::Splat(_) | Kind::Blank)
        };
        let inputs = self.inputs[id].iter().map(|&slot| self.flow.tensor(slot));
        let freed = self.flow.bytes(inputs.clone().filter(is_freed));
        let taken = self.flow.bytes(nodes[id].results.iter().copied());
        taken <= freed.saturating_add(self.flow.bytes(inputs) / NEGLIGIBLE)
    }

    /// Takes `id` out of what is pending, and returns the nodes that may now be able to go early.
    fn take(&mut self, id: NodeId) -> Vec<NodeId> {
        self.pending.remove(&id);
        let mut affected = Vec::new();
        for slot in &self.inputs[id] {
            let users = self.users.get_mut(slot).expect("the node is one of them");
            users.remove(&id);
            affected.extend(users.first().filter(|_| users.len() == 1));
        }
        let readers = self.flow.nodes[id].results.iter().filter_map(|it| self.users.get(&it.slot));
        affected.extend(readers.flatten());
        affected
    }
}
