//! A GPU's name, memory and limits.
//!
//! CUDA tells these without a context, which is slow to make and takes memory on the GPU. So a
//! client can list every GPU and pay only for those that it uses.

use std::ffi::{CStr, c_char};

use cudarc::driver::sys::CUdevice;
use cudarc::driver::sys::CUdevice_attribute::*;
use ebbtide_runtime_core::contract::Feature;
use ebbtide_runtime_core::{DeviceInfo, HostSlab, MemoryInfo, MemoryKind, Reach, Result, ensure};

use crate::api::{Api, call};

/// The fixed facts about one GPU.
#[derive(Clone)]
pub(crate) struct Adapter {
    pub(crate) raw: CUdevice,
    pub(crate) name: String,
    /// The compute capability: 90 for `sm_90`.
    pub(crate) capability: u32,
    /// The most blocks of a grid, along each axis.
    pub(crate) max_grid: [u32; 3],
    /// The most threads of a block, along each axis.
    pub(crate) max_block: [u32; 3],
    /// The most shared memory of a block, static and dynamic together, for a kernel that opts in.
    pub(crate) max_shared_bytes: u32,
    /// The bytes of a page, or none if this GPU or its driver lacks the calls for virtual memory.
    pub(crate) page_size: Option<u64>,
    /// The most threads of a block, for a kernel that uses few registers.
    max_threads: u32,
    warp_size: u32,
    /// The bytes of device memory.
    memory: u64,
}

impl Adapter {
    /// Every GPU, in CUDA's order.
    pub(crate) fn all(api: &Api) -> Result<Vec<Self>> {
        let mut count = 0;
        // SAFETY: the call only writes the integer that it is pointed to.
        unsafe { call!(cuDeviceGetCount(&raw mut count)) }?;
        ensure!(
            count > 0,
            Unavailable,
            "CUDA sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        );
        (0..count).map(|ordinal| Self::new(api, ordinal)).collect()
    }

    fn new(api: &Api, ordinal: i32) -> Result<Self> {
        let mut raw = 0;
        let mut name = [0u8; 256];
        let mut memory = 0;
        // SAFETY: each call writes only the local that it is pointed to. The name gets at most 255
        // of its 256 bytes, so the last stays zero.
        unsafe {
            call!(cuDeviceGet(&raw mut raw, ordinal))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast::<c_char>(), 255, raw))?;
            call!(cuDeviceTotalMem_v2(&raw mut memory, raw))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let get = |attribute| {
            let mut value = 0;
            // SAFETY: the call only writes the integer that it is pointed to.
            unsafe { call!(cuDeviceGetAttribute(&raw mut value, attribute, raw)) }
                .map(|()| value as u32)
        };
        ensure!(
            get(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING)? != 0,
            Unavailable,
            "{name} lacks unified addressing; hide it with CUDA_VISIBLE_DEVICES"
        );
        let has_pages = get(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)? != 0;
        Ok(Self {
            raw,
            name: name.into_owned(),
            capability: 10 * get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            max_grid: [
                get(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)?,
                get(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y)?,
                get(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z)?,
            ],
            max_block: [
                get(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X)?,
                get(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y)?,
                get(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z)?,
            ],
            max_shared_bytes: get(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            page_size: api.virtual_memory.filter(|_| has_pages).and_then(|it| it.page_size(raw)),
            max_threads: get(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
            warp_size: get(CU_DEVICE_ATTRIBUTE_WARP_SIZE)?,
            memory: memory as u64,
        })
    }

    /// Describes the GPU and its three memory spaces to the engine. A space's `reach` says which
    /// fills and copies a stream can queue without blocking; the engine runs the others on a
    /// worker.
    pub(crate) fn describe(&self) -> DeviceInfo {
        let mut device = MemoryInfo::new(MemoryKind::Device, self.memory);
        device.host_visible = false;
        // A copy between two host addresses blocks its caller until the stream gets to it, so only
        // transfers between pinned memory and the device are queued.
        let mut pinned = MemoryInfo::new(MemoryKind::PinnedHost, HostSlab::capacity());
        pinned.reach = Reach::Transfers;
        // Any copy to or from pageable memory may block in the same way, so none is queued.
        let mut unpinned = MemoryInfo::new(MemoryKind::UnpinnedHost, pinned.capacity);
        unpinned.reach = Reach::None;
        unpinned.alignment = HostSlab::ALIGNMENT as u64;
        let mut info = DeviceInfo::new(&self.name, vec![device, pinned, unpinned]);
        let limits = &mut info.limits;
        limits.bind_by_address();
        limits.max_workgroup_size = Some(self.max_block);
        limits.max_workgroup_threads = Some(self.max_threads);
        limits.max_workgroup_count = Some(self.max_grid);
        limits.max_shared_bytes = Some(self.max_shared_bytes);
        limits.subgroup_size = Some(self.warp_size);
        // Arithmetic on halves came with `sm_53`. Every GPU that CUDA 12 supports has the others.
        limits.features.extend((self.capability >= 53).then_some(Feature::F16));
        limits.features.extend([
            Feature::F64,
            Feature::I64,
            Feature::I64Atomics,
            Feature::Subgroups,
            Feature::SubgroupArithmetic,
        ]);
        info
    }
}
