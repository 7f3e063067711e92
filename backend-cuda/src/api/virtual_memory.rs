//! Bindings for CUDA's virtual memory calls, on which `pages` builds growable slabs.
//!
//! The structs are declared here because cudarc's names for their fields depend on the version of
//! CUDA that it is built for.

use std::ffi::{c_uint, c_void};
use std::ptr;

use cudarc::driver::sys::{CUdevice, CUresult};

/// `CU_MEM_ALLOCATION_TYPE_PINNED`, which here means that the memory does not migrate.
const PINNED: c_uint = 1;
/// `CU_MEM_LOCATION_TYPE_DEVICE`.
const ON_DEVICE: c_uint = 1;
/// `CU_MEM_ACCESS_FLAGS_PROT_READWRITE`.
const READ_WRITE: c_uint = 3;
/// `CU_MEM_ALLOC_GRANULARITY_RECOMMENDED`.
const RECOMMENDED: c_uint = 1;

// cudarc's names for the fields of these three depend on the version of CUDA that it is built for.

/// `CUmemLocation`.
#[repr(C)]
struct Location {
    kind: c_uint,
    device: CUdevice,
}

/// `CUmemAllocationProp`: what kind of memory an allocation is, and where.
#[repr(C)]
pub(crate) struct Properties {
    kind: c_uint,
    shareable_as: c_uint,
    location: Location,
    windows_metadata: *mut c_void,
    flags: [u8; 8],
}

/// `CUmemAccessDesc`: what one device may do with mapped pages.
#[repr(C)]
pub(crate) struct Access {
    location: Location,
    flags: c_uint,
}

impl Access {
    /// Lets `device` read and write.
    pub(crate) fn read_write(device: CUdevice) -> Self {
        Self { location: Location { kind: ON_DEVICE, device }, flags: READ_WRITE }
    }
}

impl Properties {
    /// Ordinary memory on `device`, which is not shared with other processes.
    pub(crate) fn on(device: CUdevice) -> Self {
        Self {
            kind: PINNED,
            shareable_as: 0,
            location: Location { kind: ON_DEVICE, device },
            windows_metadata: ptr::null_mut(),
            flags: [0; 8],
        }
    }
}

/// The driver's functions for virtual memory. With a driver that lacks any, all slabs are plain.
#[derive(Clone, Copy)]
pub(crate) struct VirtualMemory {
    pub(crate) granularity: unsafe extern "C" fn(*mut usize, &Properties, c_uint) -> CUresult,
    pub(crate) reserve: unsafe extern "C" fn(*mut u64, usize, usize, u64, u64) -> CUresult,
    pub(crate) unreserve: unsafe extern "C" fn(u64, usize) -> CUresult,
    pub(crate) create: unsafe extern "C" fn(*mut u64, usize, &Properties, u64) -> CUresult,
    pub(crate) release: unsafe extern "C" fn(u64) -> CUresult,
    pub(crate) map: unsafe extern "C" fn(u64, usize, usize, u64, u64) -> CUresult,
    pub(crate) unmap: unsafe extern "C" fn(u64, usize) -> CUresult,
    pub(crate) set_access: unsafe extern "C" fn(u64, usize, *const Access, usize) -> CUresult,
}

impl VirtualMemory {
    /// The page size of `device`, which claims to support these calls. There is none if the driver
    /// refuses to tell it, or if it is not a power of two.
    pub(crate) fn page_size(&self, device: CUdevice) -> Option<u64> {
        let mut page = 0;
        // SAFETY: the call only writes `page`, and needs no context.
        let result =
            unsafe { (self.granularity)(&raw mut page, &Properties::on(device), RECOMMENDED) };
        let succeeded = result as u32 == CUresult::CUDA_SUCCESS as u32;
        (succeeded && page.is_power_of_two()).then_some(page as u64)
    }
}
