//! Giving each of a checked graph's values its memory.

use std::collections::BTreeSet;

use ebbtide_gc::{Lifetime, Placement, ReleasePlan, Temporary};
use ebbtide_runtime_core::error;
use ebbtide_runtime_core::executable::{MemoryNeeds, Output};

use super::PlannedBuffer as Buffer;
use super::body::{Body, Node, Storage, View};
use crate::{GcSettings, Result};

/// No backend needs more, so a plan serves any.
const ALIGNMENT: u64 = 256;
/// Temporaries borrow only inputs and outputs of at least this size. Those have a new address in most
/// executions, which makes every step that uses them dearer to replay.
const WORTH_BORROWING: u64 = 64 << 10;

/// Where a storage lies, and the nodes during which it is kept.
#[derive(Clone, Copy)]
pub(super) struct Home {
    pub(super) buffer: Buffer,
    pub(super) offset: u64,
    pub(super) life: Lifetime,
}

pub(super) struct Memory {
    /// By storage. One that nothing needs has none.
    pub(super) homes: Vec<Option<Home>>,
    pub(super) outputs: Vec<Output>,
    pub(super) needs: MemoryNeeds,
}

impl Body {
    /// Adds a copy for each result that cannot be an output where it lies, so that each is a whole
    /// temporary or donated parameter of its own.
    pub(super) fn separate_results(&mut self) {
        let mut taken = BTreeSet::new();
        for result in &mut self.results {
            let storage = &self.storages[result.storage];
            let is_ours =
                matches!(storage, Storage::Temporary(_) | Storage::Parameter { donated: true, .. });
            if !(is_ours && result.bytes() == storage.bytes() && taken.insert(result.storage)) {
                let dst = View { storage: self.storages.len(), offset: 0, ..result.clone() };
                self.storages.push(Storage::Temporary(dst.value_type.clone()));
                self.nodes.push(Node::Copy { src: std::mem::replace(result, dst.clone()), dst });
            }
        }
    }

    /// From the first node that names each storage to the last.
    fn uses(&self) -> Vec<Option<(usize, usize)>> {
        let mut uses = vec![None; self.storages.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            node.views()
                .for_each(|view| uses[view.storage].get_or_insert((index, index)).1 = index);
        }
        uses
    }
}

fn add(sum: &mut u64, bytes: u64) -> Result<()> {
    *sum = (sum.checked_add(bytes).filter(|&sum| sum <= i64::MAX as u64))
        .ok_or_else(|| error!(LimitExceeded, "its values have more than {} bytes", i64::MAX))?;
    Ok(())
}

impl Memory {
    /// The body's results have been separated.
    pub(super) fn plan(body: &Body, settings: &GcSettings) -> Result<Self> {
        let (uses, end) = (body.uses(), body.nodes.len().saturating_sub(1));
        let mut this = Self {
            homes: vec![None; uses.len()],
            outputs: Vec::new(),
            needs: MemoryNeeds::default(),
        };
        let mut spent = this.place_given(body, &uses, end)?;
        this.place_outputs(body, &uses, end, &mut spent)?;

        // What is left of those, and the fresh outputs, may have temporaries in them at other times.
        let fresh = body.results.iter().filter_map(|result| this.homes[result.storage]);
        let fresh = fresh.filter(|home| matches!(home.buffer, Buffer::Output(_)));
        let hosts = spent.iter().filter_map(|&(_, _, storage)| this.homes[storage]).chain(fresh);
        let hosts: Vec<_> = hosts.filter(|home| home.life.bytes >= WORTH_BORROWING).collect();

        let homeless = (0..uses.len()).filter(|&storage| this.homes[storage].is_none());
        let temporaries: Vec<_> =
            homeless.filter_map(|storage| Some((storage, uses[storage]?))).collect();
        let describe = |&(storage, (_, last_use)): &(usize, _)| {
            Temporary::new(body.storages[storage].bytes(), last_use)
        };
        let described: Vec<_> = temporaries.iter().map(describe).collect();
        let release = ReleasePlan::new(body.nodes.len(), &described, settings)?;
        let lives = temporaries.iter().zip(&described).zip(release.free_after());
        let lives: Vec<_> = lives
            .map(|((&(_, (first, _)), it), &last)| Lifetime { bytes: it.bytes, first, last })
            .collect();
        let placement =
            Placement::new(&lives, &hosts.iter().map(|it| it.life).collect::<Vec<_>>(), ALIGNMENT)?;
        for ((&(storage, _), life), place) in temporaries.iter().zip(lives).zip(placement.places())
        {
            let buffer = place.host.map_or(Buffer::Scratch, |host| hosts[host].buffer);
            this.homes[storage] = Some(Home { buffer, offset: place.offset, life });
        }
        this.needs.temp_bytes = placement.scratch_bytes();
        Ok(this)
    }

    /// Places parameters and constants. Returns the donated ones, by size, last use and storage.
    fn place_given(
        &mut self,
        body: &Body,
        uses: &[Option<(usize, usize)>],
        end: usize,
    ) -> Result<BTreeSet<(u64, usize, usize)>> {
        let (mut inputs, mut donated) = (0, BTreeSet::new());
        for (index, storage) in body.storages.iter().enumerate() {
            let mut life = Lifetime { bytes: storage.bytes(), first: 0, last: end };
            let (buffer, offset) = match storage {
                Storage::Parameter { donated: is_donated, .. } => {
                    if *is_donated {
                        life.last = uses[index].map_or(0, |(_, last)| last);
                        donated.insert((life.bytes, life.last, index));
                    }
                    add(&mut self.needs.argument_bytes, life.bytes)?;
                    inputs += 1;
                    (Buffer::Input(inputs - 1), 0)
                }
                Storage::Constant(_) if uses[index].is_some() => {
                    let offset = self.needs.constant_bytes.next_multiple_of(ALIGNMENT);
                    self.needs.constant_bytes = offset + life.bytes;
                    (Buffer::Constants, offset)
                }
                _ => continue,
            };
            self.homes[index] = Some(Home { buffer, offset, life });
        }
        Ok(donated)
    }

    /// An output is a donated input itself, or takes the memory of one of its size that is `spent` by
    /// then, or is fresh.
    fn place_outputs(
        &mut self,
        body: &Body,
        uses: &[Option<(usize, usize)>],
        end: usize,
        spent: &mut BTreeSet<(u64, usize, usize)>,
    ) -> Result<()> {
        for result in &body.results {
            if let Some(Home { life, .. }) = &mut self.homes[result.storage] {
                spent.remove(&(life.bytes, life.last, result.storage));
                life.last = end;
            }
        }
        for (index, result) in body.results.iter().enumerate() {
            let (bytes, first) = (result.bytes(), uses[result.storage].map_or(end, |it| it.0));
            if self.homes[result.storage].is_none() {
                let donor = spent.range((bytes, 0, 0)..(bytes, first, 0)).next_back().copied();
                let donor = donor.and_then(|donor| self.homes[spent.take(&donor)?.2]);
                let buffer = donor.map_or(Buffer::Output(index), |donor| donor.buffer);
                let life = Lifetime { bytes, first, last: end };
                self.homes[result.storage] = Some(Home { buffer, offset: 0, life });
            }
            add(&mut self.needs.output_bytes, bytes)?;
            self.outputs.push(match self.homes[result.storage].map(|home| home.buffer) {
                Some(Buffer::Input(input)) => {
                    self.needs.alias_bytes += bytes;
                    Output::Donated(input)
                }
                _ => Output::Fresh(bytes),
            });
        }
        Ok(())
    }
}
