//! Decides which tensors are stored in memory. Every other formula is computed where it is read.
//!
//! The first pass goes from the results backwards. It counts how often each formula would be
//! computed if it were not stored, and stores it if that is more than its cost is worth. It also
//! finds the nodes that nothing needs. The second pass goes forwards, and stores more where a kernel
//! would be too large.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::flow::{Binding, Cost, Dataflow, Kind, NodeId, Region, Slot, Tensor, Trace, count_of};

/// The most formulas, and the most instructions, that are fused into one kernel.
const MAX_MEMBERS: usize = 256;
const MAX_SIZE: usize = 2048;
/// The most places in which a free formula, or a cheap scalar, is written out.
const MAX_FREE_SITES: usize = 16;
/// How many times over a cheap formula may be computed.
const MAX_CHEAP_REPEATS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Nothing needs the node.
    Dead,
    /// It is a formula, and is computed in each kernel that reads it.
    Inlined,
    /// It is a step of its own, or is data.
    Stored,
}

/// A place where a formula would be written out.
#[derive(Clone, Copy)]
struct Site {
    /// The node whose kernel it would be in.
    root: NodeId,
    /// A hash of the reads that lead from the root's index to the formula's. It is 0 if those
    /// indices are the same. The kernel has one copy of the formula for each path.
    path: u64,
    /// How many elements would be computed there.
    evaluations: f64,
}

/// What one kernel consists of.
#[derive(Default)]
struct Contents {
    /// The formulas that are inlined into it.
    members: BTreeSet<NodeId>,
    /// The stored tensors that it reads.
    inputs: BTreeSet<Slot>,
    /// The sum of the members' sizes.
    size: usize,
}

/// What one element of a kernel takes.
#[derive(Clone, Copy)]
pub(crate) struct Effort {
    /// The instructions that are written.
    pub(crate) size: usize,
    /// The iterations of its loops, and at least 1.
    pub(crate) steps: f64,
    /// The instructions that are run, roughly.
    pub(crate) total: f64,
}

pub(crate) struct Fusion<'a> {
    flow: &'a Dataflow,
    roles: Vec<Role>,
}

pub(crate) fn plan<'a>(flow: &'a Dataflow, results: &[Tensor]) -> Fusion<'a> {
    let roles = vec![Role::Dead; flow.nodes.len()];
    let mut fusion = Fusion { flow, roles };
    fusion.assign_roles(results);
    (0..flow.nodes.len()).for_each(|node| fusion.limit_kernel(node));
    fusion
}

fn trace_of(kind: &Kind) -> Option<&Trace> {
    match kind {
        Kind::Formula(_, trace) | Kind::Update { trace, .. } => Some(trace),
        _ => None,
    }
}

/// The tensors that a node needs whole, in memory.
pub(crate) fn stored_operands(kind: &Kind) -> Vec<Tensor> {
    match kind {
        Kind::Update { targets, .. } => targets.clone(),
        Kind::Loop(it) => it.inits.clone(),
        Kind::Branch { selector, .. } => vec![*selector],
        Kind::Host { operands, .. } => operands.iter().flatten().copied().collect(),
        _ => Vec::new(),
    }
}

pub(crate) fn regions(kind: &Kind) -> &[Region] {
    match kind {
        Kind::Loop(it) => std::slice::from_ref(&it.body),
        Kind::Branch { cases, .. } => cases,
        _ => &[],
    }
}

impl Fusion<'_> {
    pub(crate) fn role(&self, node: NodeId) -> Role {
        self.roles[node]
    }

    /// The stored tensors that the kernel of `node` reads.
    pub(crate) fn inputs(&self, node: NodeId) -> BTreeSet<Slot> {
        self.contents(node).inputs
    }

    /// The formula with a template in the kernel of `node`. There is at most one, and the kernel
    /// reads it only at each element's own position.
    pub(crate) fn anchor(&self, node: NodeId) -> Option<NodeId> {
        let mut members = self.contents(node).members.into_iter().chain([node]);
        members.find(|&it| self.flow.nodes[it].template.is_some())
    }

    pub(crate) fn effort(&self, node: NodeId) -> Effort {
        let Contents { members, inputs, size } = self.contents(node);
        let traces =
            || members.iter().chain([&node]).filter_map(|&it| trace_of(&self.flow.nodes[it].kind));
        let steps = traces().map(|trace| trace.steps).sum::<f64>().max(1.0);
        // Most of what the traces count is arithmetic on indices, which seldom stays in a loop.
        let arithmetic = traces().filter(|it| matches!(it.cost, Cost::Cheap | Cost::Costly));
        let each_step = arithmetic.map(|trace| trace.size).sum::<usize>() + inputs.len() + 1;
        Effort { size, steps, total: each_step as f64 * steps }
    }

    /// The inputs of `node` that each item reads only at its own position. The item can overwrite
    /// that element.
    pub(crate) fn inputs_read_in_place(&self, node: NodeId) -> BTreeSet<Slot> {
        let mut inputs = self.inputs(node);
        let mut seen = BTreeSet::new();
        let mut pending = vec![(node, true)];
        while let Some((member, is_in_place)) = pending.pop() {
            for read in trace_of(&self.flow.nodes[member].kind).map_or(&[][..], |it| &it.reads) {
                let next = (read.slot.node, is_in_place && read.elsewhere.is_none());
                if self.roles[read.slot.node] == Role::Inlined {
                    pending.extend(seen.insert(next).then_some(next));
                } else if !next.1 {
                    inputs.remove(&read.slot);
                }
            }
        }
        inputs
    }

    fn assign_roles(&mut self, results: &[Tensor]) {
        let flow = self.flow;
        let mut sites = vec![Vec::<Site>::new(); flow.nodes.len()];
        let ends_template = self.find_ends_of_templates();
        let mut anchored = BTreeSet::new();
        results.iter().for_each(|it| self.roles[it.slot.node] = Role::Stored);
        for (id, node) in flow.nodes.iter().enumerate().rev() {
            let mut own_sites = std::mem::take(&mut sites[id]);
            own_sites.sort_by_key(|site| (site.root, site.path));
            own_sites.dedup_by_key(|site| (site.root, site.path));
            let has_effects = matches!(node.kind, Kind::Host { .. })
                || regions(&node.kind).iter().any(|it| flow.blocks[it.block].has_effects);
            if self.roles[id] == Role::Dead && !has_effects && own_sites.is_empty() {
                continue;
            }
            // The kernel of a template has to store something, and then this may as well be it.
            let is_free_to_store = ends_template[id] && own_sites.len() > 1;
            if self.roles[id] == Role::Dead
                && !is_free_to_store
                && self.is_worth_inlining(id, &own_sites)
                && (node.template.is_none() || anchored.insert(own_sites[0].root))
            {
                self.roles[id] = Role::Inlined;
            } else {
                self.roles[id] = Role::Stored;
                own_sites = vec![Site { root: id, path: 0, evaluations: self.items(id) }];
            }

            let region_results = regions(&node.kind).iter().flat_map(|it| it.results.clone());
            for tensor in stored_operands(&node.kind).into_iter().chain(region_results) {
                self.roles[tensor.slot.node] = Role::Stored;
            }
            for read in trace_of(&node.kind).map_or(&[][..], |trace| &trace.reads) {
                let hasher = BuildHasherDefault::<DefaultHasher>::default();
                sites[read.slot.node].extend(own_sites.iter().map(|site| Site {
                    root: site.root,
                    path:
                        read.elsewhere.map_or(site.path, |it| hasher.hash_one((site.path, id, it))),
                    evaluations: site.evaluations * read.times,
                }));
            }
        }
    }

    /// For each node, whether it has a template, or is the only reader of such a node and can be
    /// computed at the end of its kernel.
    fn find_ends_of_templates(&self) -> Vec<bool> {
        let nodes = &self.flow.nodes;
        let reads = |id: NodeId| trace_of(&nodes[id].kind).map_or(&[][..], |trace| &trace.reads);
        let mut readers = vec![0; nodes.len()];
        (0..nodes.len()).flat_map(reads).for_each(|read| readers[read.slot.node] += 1);
        let mut ends = Vec::<bool>::new();
        for (id, node) in nodes.iter().enumerate() {
            let mut own_reads = reads(id).iter().filter(|it| it.elsewhere.is_none());
            let follows = own_reads.any(|it| ends[it.slot.node] && readers[it.slot.node] == 1);
            ends.push(
                node.template.is_some() || (follows && matches!(node.kind, Kind::Formula(..))),
            );
        }
        ends
    }

    /// How often the closure of `node` runs if the node is stored.
    fn items(&self, node: NodeId) -> f64 {
        let node = &self.flow.nodes[node];
        let count = match &node.kind {
            Kind::Update { items, .. } => count_of(items),
            _ => node.results.first().map_or(0, |&it| self.flow.count(it)),
        };
        count as f64
    }

    fn is_worth_inlining(&self, id: NodeId, sites: &[Site]) -> bool {
        let nodes = &self.flow.nodes;
        let Kind::Formula(_, trace) = &nodes[id].kind else { return false };
        let repeats = sites.iter().map(|site| site.evaluations).sum::<f64>() / self.items(id);
        // A kernel in a loop would compute it in every iteration.
        let is_local = sites.iter().all(|site| nodes[site.root].block == nodes[id].block);
        match (trace.cost, sites) {
            (Cost::Free, _) => trace.reads.is_empty() || sites.len() <= MAX_FREE_SITES,
            _ if !is_local => false,
            (Cost::Cheap, _) if self.items(id) == 1.0 => sites.len() <= MAX_FREE_SITES,
            (Cost::Cheap, _) => {
                sites.len() <= MAX_CHEAP_REPEATS && repeats <= MAX_CHEAP_REPEATS as f64
            }
            (Cost::Costly, [_]) => repeats <= 1.0,
            // Anywhere but at the end of a plain kernel, fewer threads would share its loops.
            (Cost::Looping, [Site { root, path: 0, .. }]) => {
                matches!(&nodes[*root].kind, Kind::Formula(_, it) if it.cost != Cost::Looping)
            }
            _ => false,
        }
    }

    /// What the kernel of `node` would have, with the roles as they are now.
    fn contents(&self, node: NodeId) -> Contents {
        let mut contents = Contents::default();
        let mut pending = vec![node];
        while let Some(member) = pending.pop() {
            let Some(trace) = trace_of(&self.flow.nodes[member].kind) else { continue };
            contents.size += trace.size;
            for read in &trace.reads {
                if self.roles[read.slot.node] != Role::Inlined {
                    contents.inputs.insert(read.slot);
                } else if contents.members.insert(read.slot.node) {
                    pending.push(read.slot.node);
                }
            }
        }
        contents
    }

    fn bindings(&self, tensors: impl Iterator<Item = Tensor>) -> usize {
        let flow = self.flow;
        let most = flow.device.max_bindings + 1;
        tensors
            .map(|it| Binding::ranges(&flow.device, it.dtype, flow.count(it)).take(most).count())
            .sum()
    }

    /// Stores operands of `id` until its kernel is within the limits.
    fn limit_kernel(&mut self, id: NodeId) {
        let flow = self.flow;
        let node = &flow.nodes[id];
        let Some(trace) = trace_of(&node.kind).filter(|_| self.roles[id] != Role::Dead) else {
            return;
        };
        let operands = trace.reads.iter().map(|read| read.slot.node);
        let mut inlined: BTreeSet<_> =
            operands.filter(|&it| self.roles[it] == Role::Inlined).collect();

        // An update can be made in place only if its kernel does not also read the old contents.
        let targets = stored_operands(&node.kind);
        for &operand in inlined.iter().filter(|_| !targets.is_empty()) {
            let inputs = self.inputs(operand);
            if targets.iter().any(|target| inputs.contains(&target.slot)) {
                self.roles[operand] = Role::Stored;
            }
        }

        // A quarter of the bindings is kept for members that a later kernel has stored.
        let max_bindings = flow.device.max_bindings - flow.device.max_bindings / 4;
        loop {
            let Contents { members, inputs, size } = self.contents(id);
            let inputs = inputs.into_iter().map(|slot| flow.tensor(slot));
            let bindings = self.bindings(inputs.chain(node.results.iter().copied()));
            if members.len() <= MAX_MEMBERS && size <= MAX_SIZE && bindings <= max_bindings {
                return;
            }
            let weight = |&operand: &NodeId| {
                let contents = self.contents(operand);
                if bindings > max_bindings { contents.inputs.len() } else { contents.size }
            };
            let Some(heaviest) = inlined.iter().copied().max_by_key(weight) else { return };
            inlined.remove(&heaviest);
            self.roles[heaviest] = Role::Stored;
        }
    }
}
