//! Slabs of ordinary host memory, for a driver whose device is the CPU or that has a host space.

use std::alloc::{self, Layout};
use std::ptr;

use crate::contract::driver::Region;
use crate::contract::{Bytes, Result, Scalar};
use crate::error;

/// The size of a page. A slab starts in the middle of one, because the system's large allocations
/// start near the beginning of one, and on AMD processors a copy to a slightly later place in a
/// page takes three times as long.
const PAGE: usize = 4096;

/// Describes the allocation that a slab is in, so that it can be freed. It lies just before the
/// slab's first byte.
#[repr(C)]
struct Header {
    base: *mut u8,
    layout: Layout,
}

/// A handle to a slab of host memory, which can serve as a
/// [`Driver::Slab`](crate::driver::Driver::Slab). It frees nothing when it is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostSlab {
    address: *mut u8,
    /// Whether `allocate` made the slab, so that it has a [`Header`].
    owned: bool,
}

// SAFETY: a slab is only an address, and whoever follows that is responsible for ordering the
// accesses.
unsafe impl Send for HostSlab {}
// SAFETY: a shared reference gives nothing more than a copy of the address does.
unsafe impl Sync for HostSlab {}

impl HostSlab {
    /// The least alignment of an allocated slab, which is that of a cache line and of the widest
    /// vector.
    pub const ALIGNMENT: usize = 64;

    /// The memory that this process can hope for: the machine's, or its control group's if less.
    pub fn capacity() -> u64 {
        let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
        let read = |path| std::fs::read_to_string(path).ok()?.trim().parse().ok();
        limits
            .into_iter()
            .filter_map(read)
            .chain(physical_memory())
            .min()
            .unwrap_or(isize::MAX as u64)
    }

    /// Allocates a slab of zeros. It fails with `OutOfMemory` if the system refuses.
    pub fn allocate(bytes: u64) -> Result<Self> {
        let refused = || error!(OutOfMemory, "the system has no {} to give", Bytes(bytes));
        // Only for a small alignment does the allocator hand out fresh zero pages without writing
        // to them. So ask for more than is needed, and align by hand.
        let size = usize::try_from(bytes).ok().and_then(|size| size.checked_add(PAGE + PAGE / 2));
        let layout = size.and_then(|size| Layout::from_size_align(size, 8).ok());
        let layout = layout.ok_or_else(refused)?;
        // SAFETY: the layout is not empty.
        let base = unsafe { alloc::alloc_zeroed(layout) };
        if base.is_null() {
            return Err(refused());
        }
        let address = base.map_addr(|base| base.next_multiple_of(PAGE) + PAGE / 2);
        // SAFETY: at least half a page of the allocation lies before `address`, which is aligned
        // for a header.
        unsafe { address.cast::<Header>().sub(1).write(Header { base, layout }) };
        Ok(Self { address, owned: true })
    }

    /// Wraps memory that someone else owns. Freeing the slab leaves that memory alone.
    pub fn borrow(address: *mut u8) -> Self {
        Self { address, owned: false }
    }

    /// Gives the memory back.
    ///
    /// # Safety
    /// Neither this handle nor any copy of it is used again.
    pub unsafe fn free(self) {
        if self.owned {
            // SAFETY: `allocate` wrote the header, which describes the allocation, and the caller
            // frees a slab only once.
            unsafe {
                let Header { base, layout } = self.address.cast::<Header>().sub(1).read();
                alloc::dealloc(base, layout);
            }
        }
    }

    /// The address of the slab's first byte.
    #[inline]
    pub fn address(self) -> *mut u8 {
        self.address
    }
}

impl Region<HostSlab> {
    /// The address of the region's first byte.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.slab.address.wrapping_add(self.offset as usize)
    }

    /// Repeats `value` over the region, on the calling thread.
    ///
    /// # Safety
    /// The region is valid for writes, nothing else uses it during the call, and its length is a
    /// multiple of the value's size.
    pub unsafe fn fill(&self, value: Scalar) {
        let dst = self.start();
        let len = self.len as usize;
        let value = value.bytes();
        if value.iter().all(|&byte| byte == value[0]) {
            // SAFETY: the caller promises that these `len` bytes are valid and not in use.
            return unsafe { dst.write_bytes(value[0], len) };
        }
        // Every dtype's size divides 256, so the pattern holds whole elements.
        let pattern: [u8; 256] = std::array::from_fn(|index| value[index % value.len()]);
        let whole = len - len % pattern.len();
        // SAFETY: the caller promises that `len` bytes at `dst` are valid and not in use, and every
        // write ends within them.
        unsafe {
            (0..whole)
                .step_by(pattern.len())
                .for_each(|at| dst.add(at).cast::<[u8; 256]>().write(pattern));
            ptr::copy_nonoverlapping(pattern.as_ptr(), dst.add(whole), len - whole);
        }
    }
}

#[cfg(unix)]
fn physical_memory() -> Option<u64> {
    // SAFETY: `sysconf` has no preconditions.
    let query = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok();
    query(libc::_SC_PHYS_PAGES)?.checked_mul(query(libc::_SC_PAGESIZE)?)
}

#[cfg(windows)]
fn physical_memory() -> Option<u64> {
    use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};

    let mut status =
        MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: `status` is valid for writes, and states its own size.
    let succeeded = unsafe { GlobalMemoryStatusEx(&raw mut status) } != 0;
    succeeded.then_some(status.ullTotalPhys)
}

#[cfg(not(any(unix, windows)))]
fn physical_memory() -> Option<u64> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_capacity_is_that_of_a_real_machine() {
        let capacity = HostSlab::capacity();
        assert!((64 << 20..1 << 50).contains(&capacity), "{capacity}");
    }
}
