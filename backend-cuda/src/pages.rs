//! Growable slabs of device memory, through CUDA's virtual memory calls.
//!
//! A growable slab is a reserved range of addresses. The engine commits memory to its pages, and
//! releases it again, as arrays come and go. The driver can unmap only the whole of what one call
//! has mapped, so each page is an allocation of its own, and any of them can be released alone.

use std::ffi::c_int;

use cudarc::driver::sys::CUdevice;
use ebbtide_runtime_core::driver::{Pager, Region};
use ebbtide_runtime_core::{MemoryId, MemoryKind, Result, error};

use crate::api::virtual_memory::{Access, Properties, VirtualMemory};
use crate::api::{call, check};
use crate::device::Device;
use crate::machine::Machine;
use crate::memory::{CudaSlab, Origin, address};

/// A device that has growable slabs.
struct PagedDevice<'a> {
    device: &'a Device,
    calls: &'a VirtualMemory,
    /// The bytes of a page.
    page: usize,
}

impl PagedDevice<'_> {
    /// Puts a new allocation behind the page at `address`.
    ///
    /// # Safety
    /// The context must be current, and the page must be reserved and not yet mapped.
    unsafe fn map(&self, address: u64) -> Result<()> {
        let properties = Properties::on(self.device.adapter.raw);
        let mut handle = 0;
        // SAFETY: the caller promises a current context and a free, reserved page. A mapping keeps
        // its allocation alive, so the handle can be released at once.
        unsafe {
            check("cuMemCreate", (self.calls.create)(&raw mut handle, self.page, &properties, 0))?;
            let mapped = check("cuMemMap", (self.calls.map)(address, self.page, 0, handle, 0));
            (self.calls.release)(handle);
            mapped
        }
    }

    /// Releases the `bytes` of pages from the address `first` on. Failures are ignored: they come
    /// only at exit or after a sticky error, and then the memory goes with the process.
    ///
    /// # Safety
    /// The context must be current, the pages must be mapped, and no work may use them.
    unsafe fn unmap(&self, first: u64, bytes: u64) {
        self.device.note_unmapping();
        for address in (first..first + bytes).step_by(self.page) {
            // SAFETY: the caller promises that the page is mapped and out of use, and each page was
            // mapped by a call of its own.
            unsafe { (self.calls.unmap)(address, self.page) };
        }
    }
}

impl Machine {
    /// The GPU numbered `id`, or an error if it cannot have growable slabs.
    fn paged(&self, id: usize) -> Result<PagedDevice<'_>> {
        let support = self.api.virtual_memory.as_ref().zip(self.gpus[id].adapter.page_size);
        let (calls, page) = support.ok_or_else(|| error!(Unsupported, "cuda:{id} has no pages"))?;
        Ok(PagedDevice { device: self.device(id)?, calls, page: page as usize })
    }

    /// The GPU that the growable `slab` was reserved on.
    fn owner_of(&self, slab: CudaSlab) -> Result<PagedDevice<'_>> {
        match slab.origin {
            Origin::Device { device, .. } => self.paged(device as usize),
            _ => Err(error!(InvalidArgument, "only slabs of device memory are growable")),
        }
    }

    /// The access to grant on pages of `owner`: for itself, and for every device that can reach it.
    /// Enabling peer access does nothing for mapped pages, so each mapping must list its users.
    fn readers_of(&self, owner: CUdevice) -> Result<Vec<Access>> {
        let mut readers = Vec::new();
        for device in self.gpus.iter().map(|gpu| gpu.adapter.raw) {
            let mut reaches = c_int::from(device == owner);
            if device != owner {
                // SAFETY: the call only writes `reaches`.
                unsafe { call!(cuDeviceCanAccessPeer(&raw mut reaches, device, owner)) }?;
            }
            if reaches != 0 {
                readers.push(Access::read_write(device));
            }
        }
        Ok(readers)
    }
}

impl Pager<CudaSlab> for Machine {
    fn page_size(&self, memory: MemoryId) -> Option<u64> {
        self.gpus[memory.device].adapter.page_size.filter(|_| memory.kind == MemoryKind::Device)
    }

    fn reserve(&self, memory: MemoryId, bytes: u64) -> Result<CudaSlab> {
        let PagedDevice { device, calls, page } = self.paged(memory.device)?;
        let _entered = device.enter()?;
        let mut address = 0;
        // SAFETY: the call only writes `address`.
        let result = unsafe { (calls.reserve)(&raw mut address, bytes as usize, page, 0, 0) };
        check("cuMemAddressReserve", result)?;
        let origin = Origin::Device { device: device.id as u32, serial: device.next_serial() };
        Ok(CudaSlab { address, origin })
    }

    unsafe fn commit(&self, pages: Region<CudaSlab>) -> Result<()> {
        let paged = self.owner_of(pages.slab)?;
        let _entered = paged.device.enter()?;
        let readers = self.readers_of(paged.device.adapter.raw)?;
        let first = address(&pages);
        let mut mapped = 0;
        let mut map_all = || {
            while mapped < pages.len {
                // SAFETY: the context is current, and the caller promises that the page is free.
                unsafe { paged.map(first + mapped) }?;
                mapped += paged.page as u64;
            }
            let len = pages.len as usize;
            // SAFETY: all these pages are mapped, and the driver only reads the list.
            let set =
                unsafe { (paged.calls.set_access)(first, len, readers.as_ptr(), readers.len()) };
            check("cuMemSetAccess", set)
        };
        // A failure must leave none of the pages committed.
        // SAFETY: the context is current. This call mapped those pages, so nothing has used them.
        map_all().inspect_err(|_| unsafe { paged.unmap(first, mapped) })
    }

    unsafe fn release(&self, pages: Region<CudaSlab>) {
        if let Ok(paged) = self.owner_of(pages.slab)
            && let Ok(_entered) = paged.device.enter()
        {
            // SAFETY: the context is current, and the caller promises that the pages are committed
            // and out of use.
            unsafe { paged.unmap(address(&pages), pages.len) };
        }
    }

    unsafe fn unreserve(&self, slab: CudaSlab, bytes: u64) {
        if let Ok(paged) = self.owner_of(slab)
            && let Ok(_entered) = paged.device.enter()
        {
            // SAFETY: the caller promises that this is a whole reservation with nothing mapped.
            unsafe { (paged.calls.unreserve)(slab.address, bytes as usize) };
        }
    }
}
