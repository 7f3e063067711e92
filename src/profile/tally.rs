//! The buffers that are alive during a recording, and those that were at its peak.
//!
//! Note [The peak]: nothing is copied at a new peak. Buffers are numbered as they come, so the
//! peak's are the live ones up to some number, and those up to it that have gone since.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::time::Duration;

use ebbtide_runtime_core::MemoryId;

use super::Holding;
use crate::array::View;

#[derive(Default)]
pub(super) struct Tally {
    /// By address, so that being told twice of a view does no harm.
    views: HashSet<usize>,
    buffers: HashMap<usize, Entry>,
    pub(super) levels: HashMap<MemoryId, Level>,
    bytes: u64,
    numbered: u64,
    pub(super) peak: Peak,
}

struct Entry {
    views: usize,
    number: u64,
    /// None once the buffer has been deleted.
    holding: Option<Holding>,
}

/// The bytes that arrays hold in one space.
#[derive(Clone, Copy, Default)]
pub(super) struct Level {
    pub(super) now: u64,
    /// The most since the last sample.
    pub(super) most: u64,
}

#[derive(Default)]
pub(super) struct Peak {
    pub(super) bytes: u64,
    pub(super) at: Duration,
    number: u64,
    gone: Vec<Holding>,
}

impl Tally {
    /// Counts a view. It returns the peak that this ended, whose stacks must be dropped unlocked.
    pub(super) fn add(&mut self, view: &View, at: Duration) -> Option<Peak> {
        if !self.views.insert(view.id()) {
            return None;
        }
        if let Some(entry) = self.buffers.get_mut(&view.buffer_id()) {
            entry.views += 1;
            return None;
        }
        let holding = view.holding().clone();
        let level = self.levels.entry(holding.memory).or_default();
        level.now += holding.bytes;
        level.most = level.most.max(level.now);
        (self.bytes, self.numbered) = (self.bytes + holding.bytes, self.numbered + 1);
        let (bytes, number) = (self.bytes, self.numbered);
        self.buffers.insert(view.buffer_id(), Entry { views: 1, number, holding: Some(holding) });
        (bytes > self.peak.bytes)
            .then(|| mem::replace(&mut self.peak, Peak { bytes, at, number, gone: Vec::new() }))
    }

    /// Stops counting a view's buffer. The view still has its stack, so none is destroyed here.
    pub(super) fn release(&mut self, view: &View) {
        let Some(entry) = self.buffers.get_mut(&view.buffer_id()) else { return };
        let Some(holding) = entry.holding.take() else { return };
        self.bytes -= holding.bytes;
        self.levels.entry(holding.memory).or_default().now -= holding.bytes;
        if entry.number <= self.peak.number {
            self.peak.gone.push(holding);
        }
    }

    /// Forgets a view, and its buffer if it was the last.
    pub(super) fn remove(&mut self, view: &View) {
        let known = self.views.remove(&view.id());
        let Some(entry) = self.buffers.get_mut(&view.buffer_id()).filter(|_| known) else { return };
        entry.views -= 1;
        if entry.views == 0 {
            self.release(view);
            self.buffers.remove(&view.buffer_id());
        }
    }

    pub(super) fn live(&self) -> impl Iterator<Item = &Holding> {
        self.buffers.values().filter_map(|entry| entry.holding.as_ref())
    }

    /// See Note [The peak].
    pub(super) fn at_peak(&self) -> impl Iterator<Item = &Holding> {
        let early = self.buffers.values().filter(|entry| entry.number <= self.peak.number);
        early.filter_map(|entry| entry.holding.as_ref()).chain(&self.peak.gone)
    }
}
