//! Slabs, the large allocations that the engine divides among arrays.
//!
//! A slab is device memory, pinned (page-locked) host memory, or ordinary pageable host memory.
//! CUDA gives all three a single address space, so commands need only a slab's address. Slabs that
//! grow by the page are in `pages`.

use std::ptr;

use cudarc::driver::sys::CUpointer_attribute::{self, *};
use cudarc::driver::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUmemorytype};
use ebbtide_runtime_core::driver::Region;
use ebbtide_runtime_core::{HostSlab, MemoryId, MemoryKind, Result, Scalar, ensure};

use crate::api::call;
use crate::device::Device;

/// An allocation of a [`CudaDriver`](crate::CudaDriver).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CudaSlab {
    /// The first byte, in the address space that the host and all devices share.
    pub(crate) address: u64,
    pub(crate) origin: Origin,
}

/// Who allocated a slab, which decides how it is freed.
///
/// A `serial` makes a slab unequal to an earlier one at the same address, so that a graph notices
/// the change and updates its nodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Origin {
    /// Memory of the GPU numbered `device`.
    Device { device: u32, serial: u64 },
    /// Pinned host memory, allocated in the context of `device`.
    Pinned { device: u32 },
    /// Ordinary host memory, which CUDA knows nothing of.
    Pageable(HostSlab),
    /// Device or pinned memory that other code has allocated, and will free.
    Foreign { serial: u64 },
}

impl From<HostSlab> for CudaSlab {
    fn from(slab: HostSlab) -> Self {
        Self { address: slab.address().expose_provenance() as u64, origin: Origin::Pageable(slab) }
    }
}

/// The address of the region's first byte.
#[inline]
pub(crate) fn address(region: &Region<CudaSlab>) -> u64 {
    region.slab.address + region.offset
}

/// The same address as a pointer, for a region that the host can see.
pub(crate) fn host_address(region: &Region<CudaSlab>) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address(region) as usize)
}

/// The shortest run of bytes that repeats to make `value`. CUDA fills with units of at most 4
/// bytes, so this lets one call fill with a wide value such as a 64-bit zero.
pub(crate) fn fill_unit(value: &Scalar) -> &[u8] {
    let mut unit = value.bytes();
    while let (front @ [_, ..], back) = unit.split_at(unit.len() / 2)
        && front == back
    {
        unit = front;
    }
    unit
}

impl Device {
    pub(crate) fn allocate(&self, bytes: u64) -> Result<CudaSlab> {
        let _entered = self.enter()?;
        let mut address = 0;
        // SAFETY: the context is current, and the call only writes `address`.
        unsafe { call!(cuMemAlloc_v2(&raw mut address, bytes as usize)) }?;
        let origin = Origin::Device { device: self.id as u32, serial: self.next_serial() };
        Ok(CudaSlab { address, origin })
    }

    pub(crate) fn allocate_pinned(&self, bytes: u64) -> Result<CudaSlab> {
        let _entered = self.enter()?;
        let mut address = ptr::null_mut();
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the context is current, and the call only writes `address`.
        unsafe { call!(cuMemHostAlloc(&raw mut address, bytes as usize, flags)) }?;
        let address = address.expose_provenance() as u64;
        Ok(CudaSlab { address, origin: Origin::Pinned { device: self.id as u32 } })
    }

    /// Frees a slab of device or pinned memory. This fails only at exit or after a sticky error,
    /// and then the memory goes with the context.
    ///
    /// # Safety
    /// This device must have allocated the slab, and no work may use it now or later.
    pub(crate) unsafe fn free(&self, CudaSlab { address, origin }: CudaSlab) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller promises that the slab is this device's and out of use.
        unsafe {
            match origin {
                Origin::Pinned { .. } => {
                    call!(cuMemFreeHost(ptr::with_exposed_provenance_mut(address as usize)))
                }
                _ => call!(cuMemFree_v2(address)),
            }
        }
    }

    /// The memory space that `address` lies in, whichever context allocated it, or none if CUDA
    /// does not know the address. Pinned memory is reported as this device's.
    pub(crate) fn locate(&self, address: u64) -> Result<Option<MemoryId>> {
        let _entered = self.enter()?;
        let get = |attribute: CUpointer_attribute| {
            let mut value = 0u32;
            // SAFETY: the call only writes `value`, and both attributes that are asked for below
            // have 32 bits.
            let found = unsafe {
                call!(cuPointerGetAttribute((&raw mut value).cast(), attribute, address))
            };
            found.ok().map(|()| value)
        };
        Ok(get(CU_POINTER_ATTRIBUTE_MEMORY_TYPE).and_then(|kind| {
            if kind == CUmemorytype::CU_MEMORYTYPE_HOST as u32 {
                return Some(MemoryId { device: self.id, kind: MemoryKind::PinnedHost });
            }
            let device = get(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)? as usize;
            Some(MemoryId { device, kind: MemoryKind::Device })
        }))
    }

    /// Wraps memory that other code has allocated, after checking that its first and last bytes lie
    /// in this device's space `kind`.
    pub(crate) fn import(&self, address: u64, bytes: u64, kind: MemoryKind) -> Result<CudaSlab> {
        let is_in_space = |address| {
            self.locate(address).is_ok_and(|it| it == Some(MemoryId { device: self.id, kind }))
        };
        ensure!(
            bytes == 0
                || (is_in_space(address)
                    && address.checked_add(bytes - 1).is_some_and(is_in_space)),
            InvalidArgument,
            "the {bytes} bytes at {address:#x} are not {kind} memory of cuda:{}",
            self.id
        );
        Ok(CudaSlab { address, origin: Origin::Foreign { serial: self.next_serial() } })
    }
}
