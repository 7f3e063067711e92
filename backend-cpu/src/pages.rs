//! Growable slabs on Linux, as anonymous memory mappings.
//!
//! A slab is reserved with no access. Committing a page makes it readable and writable, and
//! releasing it gives its memory back to the system. A released page keeps its access, because
//! taking that away would split the mapping at every hole, and a process may have only about 65,000
//! mappings in all.

use std::{io, ptr};

use ebbtide_runtime_core::driver::{Pager, Region};
use ebbtide_runtime_core::{Bytes, HostSlab, MemoryId, Result, ensure, error};

/// The unit in which the pool commits and releases memory, unless the system's pages are larger.
const PAGE: usize = 64 << 10;
/// How far into its mapping a slab starts. As for a plain [`HostSlab`], this keeps large copies to
/// and from the program's own buffers off a slow path of AMD processors.
///
/// As a result, the pool's pages do not begin and end where the system's do.
const START_OFFSET: usize = 2048;

/// The CPU driver's [`Pager`].
pub(crate) struct MmapPager;

fn system_page() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    (unsafe { libc::sysconf(libc::_SC_PAGESIZE) }) as usize
}

/// Returns the address of the first byte of `pages`, and that of the byte after their last.
fn bounds(pages: Region<HostSlab>) -> (usize, usize) {
    let start = pages.start().addr();
    (start, start + pages.len as usize)
}

/// Whether the process's address space is limited, by `ulimit -v` or by 32-bit pointers. Reserving
/// spare addresses would then take them from the rest of the program.
fn addresses_are_scarce() -> bool {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call writes one `rlimit`, and `limit` is one.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &raw mut limit) };
    limit.rlim_cur != libc::RLIM_INFINITY || usize::BITS < 64
}

impl Pager<HostSlab> for MmapPager {
    fn page_size(&self, _memory: MemoryId) -> Option<u64> {
        Some(PAGE.max(system_page()) as u64)
    }

    fn reserve(&self, _memory: MemoryId, bytes: u64) -> Result<HostSlab> {
        ensure!(!addresses_are_scarce(), Unsupported, "the process has a limit on its addresses");
        let len = (bytes as usize).saturating_add(START_OFFSET);
        // Released pages stay writable. Without `MAP_NORESERVE`, Linux would go on counting them as
        // memory that it has promised, and could refuse a fork because of them.
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the system chooses the address, so the new mapping replaces no existing one.
        let base = unsafe { libc::mmap(ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0) };
        if base == libc::MAP_FAILED {
            let cause = io::Error::last_os_error();
            return Err(error!(OutOfMemory, "could not reserve {}: {cause}", Bytes(bytes)));
        }
        Ok(HostSlab::borrow(base.cast::<u8>().wrapping_add(START_OFFSET)))
    }

    unsafe fn commit(&self, pages: Region<HostSlab>) -> Result<()> {
        let (start, end) = bounds(pages);
        let start = start - start % system_page();
        let first = pages.start().with_addr(start).cast();
        // SAFETY: the caller promises that the region lies within a reserved slab, so the system's
        // pages around it are within that slab's mapping. The call takes no access away.
        if unsafe { libc::mprotect(first, end - start, libc::PROT_READ | libc::PROT_WRITE) } != 0 {
            let cause = io::Error::last_os_error();
            let bytes = Bytes(pages.len);
            return Err(error!(OutOfMemory, "the system has no {bytes} to give: {cause}"));
        }
        Ok(())
    }

    unsafe fn release(&self, pages: Region<HostSlab>) {
        // The system's page at each end is shared with a neighbouring region, which may be in use,
        // so those two are left alone.
        let (start, end) = bounds(pages);
        let start = start.next_multiple_of(system_page());
        let end = end - end % system_page();
        let first = pages.start().with_addr(start).cast();
        // SAFETY: these bytes lie within the region, which the caller promises is out of use. The
        // call fails only for memory that the program has locked, which then stays as it is.
        unsafe { libc::madvise(first, end.saturating_sub(start), libc::MADV_DONTNEED) };
    }

    unsafe fn unreserve(&self, slab: HostSlab, bytes: u64) {
        // SAFETY: the caller promises that `reserve` gave this slab for `bytes`, so this is the
        // whole mapping, and that the slab is never used again.
        unsafe {
            libc::munmap(
                slab.address().wrapping_sub(START_OFFSET).cast(),
                bytes as usize + START_OFFSET,
            )
        };
    }
}
