//! Devices and their memory spaces. A device is also its own description.

use std::ptr;
use std::sync::{Arc, Weak};

use ebbtide::{MemoryKind, Result};
use ebbtide_pjrt_sys::{self as sys, Api, Handle};
use ebbtide_runtime_core::error;

use crate::abi::{Args, Opaque, borrow, lend};

pub(crate) struct Device {
    pub(crate) inner: ebbtide::Device,
    /// The default comes first.
    memories: Vec<Memory>,
    pub(crate) memory_handles: Vec<Handle<sys::Memory>>,
    /// What JAX shows as `str(device)`.
    short_name: String,
    /// What JAX shows as `repr(device)`.
    long_name: String,
}

pub(crate) struct Memory {
    pub(crate) inner: ebbtide::Memory,
    /// The device that owns this.
    device: Weak<Device>,
    device_handle: Handle<sys::Device>,
    name: String,
}

impl Opaque for sys::Device {
    type Object = Device;
}

impl Opaque for sys::DeviceDescription {
    type Object = Device;
}

impl Opaque for sys::Memory {
    type Object = Memory;
}

impl Device {
    pub(crate) fn new(inner: ebbtide::Device) -> Arc<Self> {
        Arc::new_cyclic(|device| {
            let wrap = |inner: ebbtide::Memory| Memory {
                device: device.clone(),
                device_handle: lend(device.as_ptr()),
                name: format!("ebbtide:{}:{}", inner.device().id(), inner.kind()),
                inner,
            };
            let memories: Vec<_> = inner.addressable_memories().into_iter().map(wrap).collect();
            let id = inner.id();
            Self {
                memory_handles: memories.iter().map(|memory| lend(memory)).collect(),
                memories,
                short_name: format!("ebbtide:{id}"),
                long_name: format!("EbbtideDevice(id={id}, {})", inner.client().raw_platform()),
                inner,
            }
        })
    }

    pub(crate) fn default_memory(&self) -> &Memory {
        &self.memories[0]
    }

    /// The memory of a kind that the device is known to have, because it holds an array there.
    pub(crate) fn memory(&self, kind: MemoryKind) -> &Memory {
        let found = self.memories.iter().find(|memory| memory.inner.kind() == kind);
        found.unwrap_or(self.default_memory())
    }

    /// A handle that keeps the device alive.
    pub(crate) fn share(&self) -> Result<Arc<Self>> {
        self.default_memory().device()
    }
}

impl Memory {
    pub(crate) fn device(&self) -> Result<Arc<Device>> {
        self.device.upgrade().ok_or_else(|| error!(Closed, "the client has been destroyed"))
    }

    fn kind_id(&self) -> i32 {
        MemoryKind::ALL.iter().take_while(|kind| **kind != self.inner.kind()).count() as i32
    }

    fn id(&self) -> i32 {
        (self.inner.device().id() * MemoryKind::ALL.len()) as i32 + self.kind_id()
    }
}

fn memory_stats(args: Args<sys::Device_MemoryStats>) -> Result<()> {
    // SAFETY: the handle is an input, and is alive.
    let stats = unsafe { borrow(input!(args.device)) }?.inner.memory_stats()?;
    let signed = |bytes: u64| i64::try_from(bytes).unwrap_or(i64::MAX);
    output!(args.bytes_in_use = signed(stats.bytes_in_use));
    macro_rules! report {
        ($($field:ident, $is_set:ident = $ours:ident;)*) => {$(
            output!(args.$field = signed(stats.$ours));
            output!(args.$is_set = true);
        )*};
    }
    report! {
        peak_bytes_in_use, peak_bytes_in_use_is_set = peak_bytes_in_use;
        num_allocs, num_allocs_is_set = num_allocs;
        largest_alloc_size, largest_alloc_size_is_set = largest_alloc_size;
        bytes_limit, bytes_limit_is_set = bytes_limit;
        bytes_reserved, bytes_reserved_is_set = bytes_reserved;
        peak_bytes_reserved, peak_bytes_reserved_is_set = peak_bytes_reserved;
        bytes_reservable_limit, bytes_reservable_limit_is_set = bytes_limit;
        largest_free_block_bytes, largest_free_block_bytes_is_set = largest_free_block_bytes;
        pool_bytes, pool_bytes_is_set = bytes_reserved;
        peak_pool_bytes, peak_pool_bytes_is_set = peak_bytes_reserved;
    }
    Ok(())
}

pub(crate) fn register(api: &mut Api) {
    functions! { api: Device_MemoryStats => memory_stats, }
    getters! { api:
        Device_GetDescription(device) { device_description: lend(device) }
        Device_IsAddressable(device) { is_addressable: true }
        Device_LocalHardwareId(device) { local_hardware_id: device.inner.id() as i32 }
        Device_DefaultMemory(device) { memory: lend(device.default_memory()) }
        Device_AddressableMemories(device) {
            memories: device.memory_handles.as_ptr(),
            num_memories: device.memory_handles.len(),
        }

        DeviceDescription_Id(device_description) { id: device_description.inner.id() as i32 }
        DeviceDescription_ProcessIndex(device_description) { process_index: 0 }
        DeviceDescription_Attributes(device_description) {
            attributes: ptr::null(),
            num_attributes: 0,
        }
        DeviceDescription_Kind(device_description) {
            device_kind: device_description.inner.device_kind().as_ptr(),
            device_kind_size: device_description.inner.device_kind().len(),
        }
        DeviceDescription_DebugString(device_description) {
            debug_string: device_description.short_name.as_ptr(),
            debug_string_size: device_description.short_name.len(),
        }
        DeviceDescription_ToString(device_description) {
            to_string: device_description.long_name.as_ptr(),
            to_string_size: device_description.long_name.len(),
        }

        Memory_Id(memory) { id: memory.id() }
        Memory_Kind_Id(memory) { kind_id: memory.kind_id() }
        Memory_Kind(memory) {
            kind: memory.inner.kind().name().as_ptr(),
            kind_size: memory.inner.kind().name().len(),
        }
        Memory_DebugString(memory) {
            debug_string: memory.name.as_ptr(),
            debug_string_size: memory.name.len(),
        }
        Memory_ToString(memory) {
            to_string: memory.name.as_ptr(),
            to_string_size: memory.name.len(),
        }
        Memory_AddressableByDevices(memory) {
            devices: &raw const memory.device_handle,
            num_devices: 1,
        }
    }
}
