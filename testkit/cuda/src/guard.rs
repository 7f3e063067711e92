//! Catching the host at pinned memory that a copy has yet to finish with.
//!
//! The whole pages of the range fault until the copy has ended. The bytes at either end are compared
//! when it starts, and if it is to write them they are spoilt until then.

use std::ops::Range;

use libc::{PROT_NONE, PROT_READ, PROT_WRITE};

use crate::memory::Allocation;
use crate::world::{World, require};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Use {
    Read,
    Write,
    /// A kernel has an address in the allocation, and may do anything.
    Unknown,
}

/// An access by unfinished work.
pub(crate) struct Touch {
    pub(crate) base: u64,
    pub(crate) pinned: bool,
    pub(crate) how: Use,
    backing_base: usize,
    range: Range<usize>,
    /// What its ends held when it was queued, unless earlier work may change them.
    ends: Option<Vec<u8>>,
}

impl Touch {
    pub(crate) fn new(base: u64, allocation: &Allocation, range: Range<usize>, how: Use) -> Self {
        Self {
            base,
            pinned: allocation.pinned,
            how,
            backing_base: allocation.backing,
            range,
            ends: None,
        }
    }

    /// Where streams find its first byte.
    pub(crate) fn backing(&self) -> usize {
        self.backing_base + self.range.start
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let meet = self.range.start.max(other.range.start) < self.range.end.min(other.range.end);
        self.base == other.base && (meet || other.how == Use::Unknown)
    }

    /// Whether it is known to use any of these bytes of its allocation. Of a kernel's argument only
    /// the first byte is known.
    pub(crate) fn reaches(&self, range: &Range<usize>) -> bool {
        self.range.start < range.end && range.start < self.range.end.max(self.range.start + 1)
    }

    fn is_guarded(&self) -> bool {
        self.pinned && self.how != Use::Unknown
    }

    fn pages(&self) -> Range<usize> {
        // SAFETY: it has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let start = self.range.start.next_multiple_of(page).min(self.range.end);
        start..(self.range.end / page * page).max(start)
    }

    fn protect(&self, protection: i32) {
        let pages = self.pages();
        // SAFETY: they are pages of the mapping that only callers use.
        let changed = pages.is_empty()
            || unsafe {
                libc::mprotect((self.base as usize + pages.start) as _, pages.len(), protection)
            } == 0;
        require!(changed, "mprotect failed");
    }

    fn end_bytes(&self) -> impl Iterator<Item = *mut u8> {
        let pages = self.pages();
        let base = self.backing_base;
        let offsets = (self.range.start..pages.start).chain(pages.end..self.range.end);
        offsets.map(move |offset| (base + offset) as *mut u8)
    }

    fn read_ends(&self) -> Vec<u8> {
        // SAFETY: the allocation is alive while the touch is.
        self.end_bytes().map(|byte| unsafe { byte.read_volatile() }).collect()
    }

    pub(crate) fn check_untouched(&self) {
        let same = self.ends.as_ref().is_none_or(|ends| *ends == self.read_ends());
        require!(same, "the host wrote pinned memory while it was in flight");
    }
}

impl World {
    /// Starts to guard `touch`, which is about to be queued.
    pub(crate) fn guard(&self, touch: &mut Touch) {
        if touch.is_guarded() && !self.touches().any(|other| touch.overlaps(other)) {
            if touch.how == Use::Write {
                // SAFETY: the allocation is alive, and the copy will overwrite these bytes.
                touch.end_bytes().for_each(|byte| unsafe { byte.write_volatile(0xdb) });
            }
            touch.ends = Some(touch.read_ends());
        }
        self.protect_around(touch, true);
    }

    /// Sets the pages of `touch`, which is about to be queued or has ended, for what is `pending`.
    pub(crate) fn protect_around(&self, touch: &Touch, pending: bool) {
        if !touch.is_guarded() || touch.pages().is_empty() {
            return;
        }
        touch.protect(PROT_READ | PROT_WRITE);
        for (how, protection) in [(Use::Read, PROT_READ), (Use::Write, PROT_NONE)] {
            let all = self.touches().chain(pending.then_some(touch));
            all.filter(|it| it.how == how && it.base == touch.base)
                .for_each(|it| it.protect(protection));
        }
    }
}
