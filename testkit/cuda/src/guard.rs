//! Catches the host when it uses pinned memory that a queued copy has yet to finish with.
//!
//! The pages that lie wholly within the copy's range are protected until the copy has ended, so a
//! conflicting access faults. The *ends* of the range, the bytes before and after those pages,
//! share their pages with other data and cannot be protected. So they are saved when the copy is
//! queued and compared when it starts, which catches a write. If the copy is to write them, they
//! are first filled with garbage, so that an early read gives a wrong result.

use std::ops::Range;

use libc::{PROT_NONE, PROT_READ, PROT_WRITE};

use crate::memory::Allocation;
use crate::state::{State, require};

/// What an operation does with memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum UseKind {
    Read,
    Write,
    /// A kernel has an address in the allocation, and may do anything.
    Unknown,
}

/// One use of memory by an operation that has not finished.
pub(crate) struct MemoryUse {
    /// The address of the allocation, as callers know it.
    pub(crate) base: u64,
    pub(crate) pinned: bool,
    pub(crate) how: UseKind,
    /// The address of the mapping of the allocation that streams use.
    backing_base: usize,
    /// The bytes that are used, as offsets in the allocation.
    range: Range<usize>,
    /// What the ends of the range held when the operation was queued. It is none if they are not
    /// guarded, or if earlier work may change them.
    ends: Option<Vec<u8>>,
}

impl MemoryUse {
    pub(crate) fn new(
        base: u64,
        allocation: &Allocation,
        range: Range<usize>,
        how: UseKind,
    ) -> Self {
        Self {
            base,
            pinned: allocation.pinned,
            how,
            backing_base: allocation.backing,
            range,
            ends: None,
        }
    }

    /// The address at which streams find the first byte of the range.
    pub(crate) fn backing(&self) -> usize {
        self.backing_base + self.range.start
    }

    /// Whether the two uses may share a byte. If `other` is a kernel's, any byte of its allocation
    /// counts.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let meet = self.range.start.max(other.range.start) < self.range.end.min(other.range.end);
        self.base == other.base && (meet || other.how == UseKind::Unknown)
    }

    /// Whether this use is known to include any of these offsets in its allocation. Of a kernel's
    /// argument, only the first byte is known to be used.
    pub(crate) fn reaches(&self, range: &Range<usize>) -> bool {
        self.range.start < range.end && range.start < self.range.end.max(self.range.start + 1)
    }

    fn is_guarded(&self) -> bool {
        self.pinned && self.how != UseKind::Unknown
    }

    /// The offsets of the pages that lie wholly within the range.
    fn pages(&self) -> Range<usize> {
        // SAFETY: `sysconf` has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let start = self.range.start.next_multiple_of(page).min(self.range.end);
        start..(self.range.end / page * page).max(start)
    }

    fn protect(&self, protection: i32) {
        let pages = self.pages();
        // SAFETY: the pages belong to the callers' mapping, which the stand-in itself never reads.
        let changed = pages.is_empty()
            || unsafe {
                libc::mprotect((self.base as usize + pages.start) as _, pages.len(), protection)
            } == 0;
        require!(changed, "mprotect failed");
    }

    /// The bytes of the range outside its whole pages, in the streams' mapping.
    fn end_bytes(&self) -> impl Iterator<Item = *mut u8> {
        let pages = self.pages();
        let base = self.backing_base;
        let offsets = (self.range.start..pages.start).chain(pages.end..self.range.end);
        offsets.map(move |offset| (base + offset) as *mut u8)
    }

    fn read_ends(&self) -> Vec<u8> {
        // SAFETY: an allocation cannot be freed while an unfinished operation uses it.
        self.end_bytes().map(|byte| unsafe { byte.read_volatile() }).collect()
    }

    /// Aborts if the ends of the range have changed since the operation was queued.
    pub(crate) fn check_untouched(&self) {
        let same = self.ends.as_ref().is_none_or(|ends| *ends == self.read_ends());
        require!(same, "the host wrote pinned memory while it was in flight");
    }
}

impl State {
    /// Starts to guard the memory of `used`, whose operation is about to be queued.
    pub(crate) fn guard(&self, used: &mut MemoryUse) {
        if used.is_guarded() && !self.uses().any(|other| used.overlaps(other)) {
            if used.how == UseKind::Write {
                // SAFETY: the allocation is alive, and the copy will overwrite these bytes.
                used.end_bytes().for_each(|byte| unsafe { byte.write_volatile(0xdb) });
            }
            used.ends = Some(used.read_ends());
        }
        self.protect_around(used, true);
    }

    /// Gives the pages of `used` the protection that the unfinished operations need. With
    /// `pending`, `used` is about to be queued and counts among them; otherwise it has just ended.
    pub(crate) fn protect_around(&self, used: &MemoryUse, pending: bool) {
        if !used.is_guarded() || used.pages().is_empty() {
            return;
        }
        used.protect(PROT_READ | PROT_WRITE);
        for (how, protection) in [(UseKind::Read, PROT_READ), (UseKind::Write, PROT_NONE)] {
            let all = self.uses().chain(pending.then_some(used));
            all.filter(|it| it.how == how && it.base == used.base)
                .for_each(|it| it.protect(protection));
        }
    }
}
