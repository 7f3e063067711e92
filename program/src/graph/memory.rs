//! Giving each value of a checked graph its place in memory.
//!
//! An execution has a buffer for each input, a fresh buffer for each output that needs one, one
//! block of scratch memory, and the buffer of constants that all executions share. Values are
//! placed in three rounds:
//!
//! 1. Each parameter lies in its input, each held array where it is, and the constants that are
//!    used lie one after another.
//! 2. Each result gets a whole buffer. That is a donated input if possible, and else a fresh one.
//! 3. The other temporaries are packed by [`Placement`], so that two share memory only if they are
//!    never live together. They go into the scratch memory, or borrow an output before its result
//!    is first used, or a donated input after its parameter is last used.
//!
//! A lifetime is a range of nodes. The cases of a branch are planned as if they ran one after
//! another, and a value that outlives an iteration is live throughout its loop.

use std::collections::BTreeSet;

use ebbtide_gc::{Lifetime, Placement, ReleasePlan, Temporary};
use ebbtide_runtime_core::error;
use ebbtide_runtime_core::executable::{MemoryNeeds, Output};

use super::body::{Body, Node, Storage, View};
use crate::{GcSettings, PlannedBuffer, Result};

/// The alignment of every storage in its buffer. No backend needs more, so a plan suits them all.
const ALIGNMENT: u64 = 256;
/// Temporaries borrow only inputs and outputs of at least this size. Such a buffer has a new
/// address in most executions, and each step that uses it then costs more to replay, which a small
/// saving of memory is not worth.
const WORTH_BORROWING: u64 = 64 << 10;

/// Where a storage lies, and the nodes during which it has that memory to itself.
#[derive(Clone, Copy)]
pub(super) struct Location {
    pub(super) buffer: PlannedBuffer,
    pub(super) offset: u64,
    pub(super) lifetime: Lifetime,
}

/// The result of planning a graph's memory.
pub(super) struct MemoryLayout {
    /// The location of each storage. A constant or temporary that is never used has none.
    pub(super) locations: Vec<Option<Location>>,
    /// Where the buffer of each result comes from.
    pub(super) outputs: Vec<Output>,
    pub(super) needs: MemoryNeeds,
}

impl MemoryLayout {
    /// Plans a body that has been checked, and whose results have been
    /// [separated](separate_results).
    pub(super) fn plan(body: &Body, settings: &GcSettings) -> Result<Self> {
        let mut planner = Planner {
            body,
            uses: find_uses(body),
            last_node: body.nodes.len().saturating_sub(1),
            reusable: BTreeSet::new(),
            layout: Self {
                locations: vec![None; body.storages.len()],
                outputs: Vec::new(),
                needs: MemoryNeeds::default(),
            },
        };
        planner.place_parameters_and_constants()?;
        planner.place_results()?;
        planner.place_temporaries(settings)?;
        Ok(planner.layout)
    }
}

/// Makes each result a whole temporary or donated parameter that no other result shares, because
/// the caller gets each output as a buffer of its own. Any other result is copied to a new
/// temporary, by a node that is added at the end.
pub(super) fn separate_results(body: &mut Body) {
    let mut taken = BTreeSet::new();
    for result in &mut body.results {
        let storage = &body.storages[result.storage];
        let can_be_given_away =
            matches!(storage, Storage::Temporary(_) | Storage::Parameter { donated: true, .. });
        let is_whole = result.bytes() == storage.bytes() && result.motion.is_none();
        if !(can_be_given_away && is_whole && taken.insert(result.storage)) {
            let dst = View::whole(body.storages.len(), result.value_type.clone());
            body.storages.push(Storage::Temporary(dst.value_type.clone()));
            body.nodes.push(Node::Copy { src: std::mem::replace(result, dst.clone()), dst });
        }
    }
}

/// The first and the last node that read or write a storage.
#[derive(Clone, Copy)]
struct Uses {
    first: usize,
    last: usize,
}

/// The nodes of a loop, and the number of storages that were declared before it.
#[derive(Clone, Copy)]
struct Loop {
    nodes: Uses,
    outer_values: usize,
}

/// The loops of a checked body, in the order of their first nodes.
fn find_loops(body: &Body) -> Vec<Loop> {
    let mut loops = Vec::new();
    // For each loop or branch that has not ended yet, its position in `loops` if it is a loop.
    let mut open = Vec::new();
    for (index, node) in body.nodes.iter().enumerate() {
        match *node {
            Node::Repeat { outer_values, .. } | Node::While { outer_values, .. } => {
                open.push(Some(loops.len()));
                loops.push(Loop { nodes: Uses { first: index, last: index }, outer_values });
            }
            Node::Branch { .. } => open.push(None),
            Node::End => {
                if let Some(position) = open.pop().flatten() {
                    loops[position].nodes.last = index;
                }
            }
            _ => {}
        }
    }
    loops
}

/// Widens the uses of each storage to the whole of every loop that uses it, unless the storage
/// belongs to one iteration: it is a temporary that is declared and used only within the loop.
fn widen_over_loops(body: &Body, uses: &mut [Option<Uses>]) {
    let results: BTreeSet<_> = body.results.iter().map(|result| result.storage).collect();
    for Loop { nodes, outer_values } in find_loops(body) {
        for view in body.nodes[nodes.first..nodes.last].iter().flat_map(Node::views) {
            let Some(Uses { first, last }) = &mut uses[view.storage] else { continue };
            let is_local = matches!(body.storages[view.storage], Storage::Temporary(_))
                && view.storage >= outer_values
                && nodes.first < *first
                && *last < nodes.last
                && !results.contains(&view.storage);
            if !is_local {
                *first = nodes.first.min(*first);
                *last = nodes.last.max(*last);
            }
        }
    }
}

fn find_uses(body: &Body) -> Vec<Option<Uses>> {
    let mut uses = vec![None; body.storages.len()];
    for (index, node) in body.nodes.iter().enumerate() {
        for view in node.views() {
            uses[view.storage].get_or_insert(Uses { first: index, last: index }).last = index;
        }
    }
    widen_over_loops(body, &mut uses);
    uses
}

/// A donated parameter, whose buffer is free after its last use. The order of the fields lets a
/// sorted set find one of a given size that is free by a given node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct DonatedInput {
    bytes: u64,
    last_use: usize,
    storage: usize,
}

struct Planner<'a> {
    body: &'a Body,
    /// For each storage, the nodes that use it, if any do.
    uses: Vec<Option<Uses>>,
    last_node: usize,
    /// The donated inputs that have not become outputs.
    reusable: BTreeSet<DonatedInput>,
    layout: MemoryLayout,
}

impl Planner<'_> {
    fn place_parameters_and_constants(&mut self) -> Result<()> {
        let MemoryLayout { locations, needs, .. } = &mut self.layout;
        let mut inputs = 0;
        let mut held = 0;
        for (index, storage) in self.body.storages.iter().enumerate() {
            let bytes = storage.bytes();
            let mut lifetime = Lifetime { bytes, first: 0, last: self.last_node };
            locations[index] = match storage {
                Storage::Parameter { donated, .. } => {
                    if *donated {
                        let last_use = self.uses[index].map_or(0, |uses| uses.last);
                        lifetime.last = last_use;
                        self.reusable.insert(DonatedInput { bytes, last_use, storage: index });
                    }
                    add_bytes(&mut needs.argument_bytes, bytes)?;
                    let buffer = PlannedBuffer::Input(inputs);
                    inputs += 1;
                    Some(Location { buffer, offset: 0, lifetime })
                }
                Storage::Held { .. } => {
                    add_bytes(&mut needs.argument_bytes, bytes)?;
                    let buffer = PlannedBuffer::Held(held);
                    held += 1;
                    Some(Location { buffer, offset: 0, lifetime })
                }
                Storage::Constant(_) if self.uses[index].is_some() => {
                    let offset = needs.constant_bytes.next_multiple_of(ALIGNMENT);
                    needs.constant_bytes = offset + bytes;
                    Some(Location { buffer: PlannedBuffer::Constants, offset, lifetime })
                }
                _ => None,
            };
        }
        Ok(())
    }

    /// A result that is a donated parameter stays in its input. One that is a temporary takes over
    /// a donated input of exactly its size, if that is free before the result's first use, and
    /// otherwise gets a fresh buffer.
    fn place_results(&mut self) -> Result<()> {
        let MemoryLayout { locations, outputs, needs } = &mut self.layout;
        // The results that have a location already are the donated parameters. They are needed to
        // the end, so they are withdrawn before any other result looks for an input to take.
        for &View { storage, .. } in &self.body.results {
            if let Some(Location { lifetime, .. }) = &mut locations[storage] {
                let Lifetime { bytes, last: last_use, .. } = *lifetime;
                self.reusable.remove(&DonatedInput { bytes, last_use, storage });
                lifetime.last = self.last_node;
            }
        }
        for (index, result) in self.body.results.iter().enumerate() {
            let bytes = result.bytes();
            if locations[result.storage].is_none() {
                let first = self.uses[result.storage].map_or(self.last_node, |uses| uses.first);
                let input = take_input(&mut self.reusable, bytes, first);
                let buffer = match input.and_then(|storage| locations[storage]) {
                    Some(input) => input.buffer,
                    None => PlannedBuffer::Output(index),
                };
                let lifetime = Lifetime { bytes, first, last: self.last_node };
                locations[result.storage] = Some(Location { buffer, offset: 0, lifetime });
            }
            add_bytes(&mut needs.output_bytes, bytes)?;
            outputs.push(match locations[result.storage].map(|location| location.buffer) {
                Some(PlannedBuffer::Input(input)) => {
                    needs.alias_bytes += bytes;
                    Output::Donated(input)
                }
                _ => Output::Fresh(bytes),
            });
        }
        Ok(())
    }

    /// The values whose buffers temporaries may borrow, outside those values' own lifetimes. They
    /// are the donated inputs that did not become outputs, and the fresh outputs.
    fn lenders(&self) -> Vec<Location> {
        let locations = &self.layout.locations;
        let inputs = self.reusable.iter().filter_map(|input| locations[input.storage]);
        let results = self.body.results.iter().filter_map(|result| locations[result.storage]);
        let fresh = results.filter(|location| matches!(location.buffer, PlannedBuffer::Output(_)));
        inputs.chain(fresh).filter(|location| location.lifetime.bytes >= WORTH_BORROWING).collect()
    }

    /// Places every storage that is used and has no location yet.
    fn place_temporaries(&mut self, settings: &GcSettings) -> Result<()> {
        let mut storages = Vec::new();
        let mut lifetimes = Vec::new();
        for (index, storage) in self.body.storages.iter().enumerate() {
            if self.layout.locations[index].is_none()
                && let Some(Uses { first, last }) = self.uses[index]
            {
                storages.push(index);
                lifetimes.push(Lifetime { bytes: storage.bytes(), first, last });
            }
        }

        // The settings may keep some temporaries past their last use, until the graph ends.
        let temporaries: Vec<_> =
            lifetimes.iter().map(|it| Temporary::new(it.bytes, it.last)).collect();
        let release = ReleasePlan::new(self.body.nodes.len(), &temporaries, settings)?;
        for (lifetime, &last) in lifetimes.iter_mut().zip(release.free_after()) {
            lifetime.last = last;
        }

        let lenders = self.lenders();
        let lenders_lifetimes: Vec<_> = lenders.iter().map(|lender| lender.lifetime).collect();
        let placement = Placement::new(&lifetimes, &lenders_lifetimes, ALIGNMENT)?;
        for (index, place) in placement.places().iter().enumerate() {
            let buffer = place.host.map_or(PlannedBuffer::Scratch, |lender| lenders[lender].buffer);
            let location = Location { buffer, offset: place.offset, lifetime: lifetimes[index] };
            self.layout.locations[storages[index]] = Some(location);
        }
        self.layout.needs.temp_bytes = placement.scratch_bytes();
        Ok(())
    }
}

/// Removes from `reusable` an input of exactly `bytes` whose last use comes before the node
/// `needed_from`, and returns its storage. Of several it takes the one that is free last, which
/// leaves the others for results that are needed sooner.
fn take_input(
    reusable: &mut BTreeSet<DonatedInput>,
    bytes: u64,
    needed_from: usize,
) -> Option<usize> {
    let bound = |last_use| DonatedInput { bytes, last_use, storage: 0 };
    let input = *reusable.range(bound(0)..bound(needed_from)).next_back()?;
    reusable.remove(&input);
    Some(input.storage)
}

/// Adds to a total of bytes, which has to stay below 2⁶³.
fn add_bytes(total: &mut u64, bytes: u64) -> Result<()> {
    *total = (total.checked_add(bytes).filter(|&sum| sum <= i64::MAX as u64))
        .ok_or_else(|| error!(LimitExceeded, "its values have more than {} bytes", i64::MAX))?;
    Ok(())
}
