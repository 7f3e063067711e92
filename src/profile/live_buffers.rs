//! A recording's running count of the live buffers, from which it gets their exact peak.
//!
//! Note [The peak]: a growing program reaches a new peak with every allocation, so copying the set
//! of live buffers at each peak would take quadratic time. Instead, each buffer gets a serial
//! number when it starts to be counted, and a peak remembers only the latest number. The buffers of
//! the peak are then those that are still alive and have a number up to that one, together with
//! those up to that number which have gone since. The latter are moved to `Peak::gone` as they go.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::time::Duration;

use ebbtide_runtime_core::MemoryId;

use super::{BufferCharge, BufferInfo};
use crate::array::View;

/// The buffers that are alive during a recording, and those that were alive at its peak.
///
/// The methods run under the recorder's lock. They must not destroy a stack there, because a
/// stack's destructor is a language binding's code.
#[derive(Default)]
pub(super) struct LiveBuffers {
    /// The ids of the views and charges that have been added. By Note [No missed array], one may be
    /// reported twice, or be removed without having been added. This set makes both harmless.
    holders: HashSet<usize>,
    /// By the buffer's id.
    buffers: HashMap<usize, Entry>,
    /// Every space that has had a buffer during the recording.
    pub(super) spaces: HashMap<MemoryId, SpaceBytes>,
    /// The bytes that are counted now, in all spaces together.
    bytes: u64,
    /// The serial number that was given out last.
    last_serial: u64,
    pub(super) peak: Peak,
}

/// One buffer that has at least one view or charge.
#[derive(Default)]
struct Entry {
    views: usize,
    charges: usize,
    /// Whether the buffer has been deleted, after which its views no longer keep its memory.
    deleted: bool,
    /// See Note [The peak].
    serial: u64,
    /// What profiles know of the buffer. This is set exactly while its bytes are counted.
    counted: Option<BufferInfo>,
}

impl Entry {
    fn is_alive(&self) -> bool {
        self.charges > 0 || (self.views > 0 && !self.deleted)
    }
}

/// The bytes that buffers hold in one memory space.
#[derive(Clone, Copy, Default)]
pub(super) struct SpaceBytes {
    now: u64,
    /// The highest value of `now` since the last sample.
    most: u64,
}

impl SpaceBytes {
    /// Returns the most bytes since the previous call, so that no spike between samples is missed.
    pub(super) fn take_most(&mut self) -> u64 {
        mem::replace(&mut self.most, self.now)
    }
}

/// The moment at which the most bytes were counted so far.
#[derive(Default)]
pub(super) struct Peak {
    bytes: u64,
    pub(super) at: Duration,
    /// The last serial number that had been given out at that moment.
    last_serial: u64,
    /// The buffers that were alive at that moment, and no longer are.
    gone: Vec<BufferInfo>,
}

impl LiveBuffers {
    /// Adds a view. If that makes a new peak, this returns the previous one, which the caller must
    /// drop after releasing the lock, since it may hold the last reference to a stack.
    pub(super) fn add_view(&mut self, view: &View, at: Duration) -> Option<Peak> {
        let is_new = self.holders.insert(view.id());
        self.buffers.entry(view.buffer_id()).or_default().views += usize::from(is_new);
        self.start_counting(view.buffer_id(), view.info(), at)
    }

    /// Like [`add_view`](Self::add_view), for a charge.
    pub(super) fn add_charge(&mut self, charge: &BufferCharge, at: Duration) -> Option<Peak> {
        let is_new = self.holders.insert(charge.id());
        self.buffers.entry(charge.buffer_id()).or_default().charges += usize::from(is_new);
        self.start_counting(charge.buffer_id(), &charge.info, at)
    }

    /// Counts the bytes of `buffer`, if it is alive and they are not counted already.
    fn start_counting(&mut self, buffer: usize, info: &BufferInfo, at: Duration) -> Option<Peak> {
        let entry = self.buffers.get_mut(&buffer).filter(|it| it.is_alive())?;
        if entry.counted.is_some() {
            return None;
        }
        self.last_serial += 1;
        self.bytes += info.bytes;
        entry.serial = self.last_serial;
        entry.counted = Some(info.clone());
        let space = self.spaces.entry(info.memory).or_default();
        space.now += info.bytes;
        space.most = space.most.max(space.now);
        let peak = Peak { bytes: self.bytes, at, last_serial: self.last_serial, gone: Vec::new() };
        (peak.bytes > self.peak.bytes).then(|| mem::replace(&mut self.peak, peak))
    }

    /// Notes that a view's buffer has been deleted.
    pub(super) fn note_deletion(&mut self, view: &View) {
        self.change(view.buffer_id(), |entry| entry.deleted = true);
    }

    pub(super) fn remove_view(&mut self, view: &View) {
        if self.holders.remove(&view.id()) {
            self.change(view.buffer_id(), |entry| entry.views -= 1);
        }
    }

    pub(super) fn remove_charge(&mut self, charge: &BufferCharge) {
        if self.holders.remove(&charge.id()) {
            self.change(charge.buffer_id(), |entry| entry.charges -= 1);
        }
    }

    /// Applies `change` to a buffer's entry, and stops counting the buffer if it is no longer
    /// alive.
    ///
    /// This may drop a `BufferInfo` under the lock. That destroys no stack, because the caller's
    /// view or charge still refers to the same one.
    fn change(&mut self, buffer: usize, change: impl FnOnce(&mut Entry)) {
        let Some(entry) = self.buffers.get_mut(&buffer) else { return };
        change(entry);
        if !entry.is_alive()
            && let Some(info) = entry.counted.take()
        {
            self.bytes -= info.bytes;
            self.spaces.entry(info.memory).or_default().now -= info.bytes;
            if entry.serial <= self.peak.last_serial {
                self.peak.gone.push(info);
            }
        }
        if entry.views + entry.charges == 0 {
            self.buffers.remove(&buffer);
        }
    }

    /// The buffers that are alive now.
    pub(super) fn now(&self) -> impl Iterator<Item = &BufferInfo> {
        self.buffers.values().filter_map(|entry| entry.counted.as_ref())
    }

    /// The buffers that were alive at the peak. See Note [The peak].
    pub(super) fn at_peak(&self) -> impl Iterator<Item = &BufferInfo> {
        let early = self.buffers.values().filter(|entry| entry.serial <= self.peak.last_serial);
        early.filter_map(|entry| entry.counted.as_ref()).chain(&self.peak.gone)
    }
}
