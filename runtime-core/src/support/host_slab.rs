//! For drivers: slabs of ordinary host memory.

use std::alloc::{self, Layout};
use std::ptr;

use crate::contract::driver::Region;
use crate::contract::{Bytes, Result, Scalar};
use crate::error;

/// A slab starts in the middle of a page. The system's large allocations start near the beginning of
/// one, and on AMD processors a copy to a slightly later place in a page takes three times as long.
const PAGE: usize = 4096;

/// Lies just before an allocated slab's first byte.
#[repr(C)]
struct Header {
    base: *mut u8,
    layout: Layout,
}

/// A slab of host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostSlab {
    address: *mut u8,
    owned: bool,
}

// SAFETY: it is only an address; whoever follows it answers for the order of accesses.
unsafe impl Send for HostSlab {}
// SAFETY: as above.
unsafe impl Sync for HostSlab {}

impl HostSlab {
    /// A cache line, and the widest vector.
    pub const ALIGNMENT: usize = 64;

    /// The memory that this process can hope for: the machine's, or its control group's if less.
    pub fn capacity() -> u64 {
        let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
        let read = |path| std::fs::read_to_string(path).ok()?.trim().parse().ok();
        limits.into_iter().filter_map(read).chain(physical()).min().unwrap_or(isize::MAX as u64)
    }

    /// A slab of zeros.
    pub fn allocate(bytes: u64) -> Result<Self> {
        let refused = || error!(OutOfMemory, "the system has no {} to give", Bytes(bytes));
        // With a small alignment the system hands out untouched zero pages, so align by hand.
        let size = usize::try_from(bytes).ok().and_then(|size| size.checked_add(PAGE + PAGE / 2));
        let layout = size.and_then(|size| Layout::from_size_align(size, 8).ok());
        let layout = layout.ok_or_else(refused)?;
        // SAFETY: the layout is not empty.
        let base = unsafe { alloc::alloc_zeroed(layout) };
        if base.is_null() {
            return Err(refused());
        }
        let address = base.map_addr(|base| base.next_multiple_of(PAGE) + PAGE / 2);
        // SAFETY: at least half a page of the allocation lies before `address`.
        unsafe { address.cast::<Header>().sub(1).write(Header { base, layout }) };
        Ok(Self { address, owned: true })
    }

    /// Someone else's memory, which freeing leaves alone.
    pub fn borrow(address: *mut u8) -> Self {
        Self { address, owned: false }
    }

    /// Gives the memory back.
    ///
    /// # Safety
    /// The slab is never used again.
    pub unsafe fn free(self) {
        if self.owned {
            // SAFETY: `allocate` wrote the header, which describes the allocation.
            unsafe {
                let Header { base, layout } = self.address.cast::<Header>().sub(1).read();
                alloc::dealloc(base, layout);
            }
        }
    }

    /// Its first byte.
    #[inline]
    pub fn address(self) -> *mut u8 {
        self.address
    }
}

impl Region<HostSlab> {
    /// Its first byte.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.slab.address.wrapping_add(self.offset as usize)
    }

    /// Repeats `value` over it.
    ///
    /// # Safety
    /// The caller has the region to itself, and its length is a multiple of the value's.
    pub unsafe fn fill(&self, value: Scalar) {
        let (dst, len, value) = (self.start(), self.len as usize, value.bytes());
        if value.iter().all(|&byte| byte == value[0]) {
            // SAFETY: the caller's promise.
            return unsafe { dst.write_bytes(value[0], len) };
        }
        // Every dtype's size divides this length.
        let pattern: [u8; 256] = std::array::from_fn(|index| value[index % value.len()]);
        let whole = len - len % pattern.len();
        // SAFETY: the caller's promise; every write ends at or before `len`.
        unsafe {
            (0..whole)
                .step_by(pattern.len())
                .for_each(|at| dst.add(at).cast::<[u8; 256]>().write(pattern));
            ptr::copy_nonoverlapping(pattern.as_ptr(), dst.add(whole), len - whole);
        }
    }
}

#[cfg(unix)]
fn physical() -> Option<u64> {
    // SAFETY: `sysconf` has no preconditions.
    let query = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok();
    query(libc::_SC_PHYS_PAGES)?.checked_mul(query(libc::_SC_PAGESIZE)?)
}

#[cfg(not(unix))]
fn physical() -> Option<u64> {
    None
}
