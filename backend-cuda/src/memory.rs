//! Slabs of the three kinds of memory.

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
    /// In the address space that the host and all devices share.
    pub(crate) address: u64,
    pub(crate) origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Origin {
    /// With the device's id, and a number that tells it from earlier slabs at the same address.
    Device {
        device: u32,
        serial: u64,
    },
    Pinned {
        device: u32,
    },
    Pageable(HostSlab),
    /// Other code's, which we do not free, with such a number.
    Foreign {
        serial: u64,
    },
}

impl From<HostSlab> for CudaSlab {
    fn from(slab: HostSlab) -> Self {
        Self { address: slab.address().expose_provenance() as u64, origin: Origin::Pageable(slab) }
    }
}

#[inline]
pub(crate) fn address(region: &Region<CudaSlab>) -> u64 {
    region.slab.address + region.offset
}

pub(crate) fn host_address(region: &Region<CudaSlab>) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address(region) as usize)
}

/// The shortest bytes that repeat to make `value`.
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
        // SAFETY: it writes one address.
        unsafe { call!(cuMemAlloc_v2(&raw mut address, bytes as usize)) }?;
        let origin = Origin::Device { device: self.id as u32, serial: self.next_serial() };
        Ok(CudaSlab { address, origin })
    }

    pub(crate) fn allocate_pinned(&self, bytes: u64) -> Result<CudaSlab> {
        let _entered = self.enter()?;
        let mut address = ptr::null_mut();
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: it writes one address.
        unsafe { call!(cuMemHostAlloc(&raw mut address, bytes as usize, flags)) }?;
        let address = address.expose_provenance() as u64;
        Ok(CudaSlab { address, origin: Origin::Pinned { device: self.id as u32 } })
    }

    /// It fails only at exit and after a sticky error, when the memory goes with the context.
    ///
    /// # Safety
    /// This device allocated the slab, and nothing uses it.
    pub(crate) unsafe fn free(&self, CudaSlab { address, origin }: CudaSlab) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller's promise.
        unsafe {
            match origin {
                Origin::Pinned { .. } => {
                    call!(cuMemFreeHost(ptr::with_exposed_provenance_mut(address as usize)))
                }
                _ => call!(cuMemFree_v2(address)),
            }
        }
    }

    /// Where an allocation of any context is. Pinned memory counts as this device's.
    pub(crate) fn locate(&self, address: u64) -> Result<Option<MemoryId>> {
        let _entered = self.enter()?;
        let get = |attribute: CUpointer_attribute| {
            let mut value = 0u32;
            // SAFETY: both attributes that it is asked for have 32 bits.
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

    /// Other code's memory of this device.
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
