//! Devices, and their descriptions. A description can also stand for a device that is absent, as it
//! does in a topology.

use crate::*;

declare! {
    /// A device of a client, which lives as long as that client.
    opaque Device {}

    /// The facts about a device that are known without using it. It owns the texts and lists that
    /// its functions return.
    opaque DeviceDescription {}

    /// Gives the device's id, which no other device of its type has in the whole job.
    arguments DeviceDescription_Id {
        device_description: Handle<DeviceDescription>,
        /// Output.
        id: i32,
    }

    /// Gives the number of the process that can give work to the device.
    arguments DeviceDescription_ProcessIndex {
        device_description: Handle<DeviceDescription>,
        /// Output.
        process_index: i32,
    }

    /// Lists the device's properties, which the plugin defines.
    arguments DeviceDescription_Attributes {
        device_description: Handle<DeviceDescription>,
        /// Output.
        num_attributes: usize,
        /// Output.
        attributes: *const NamedValue,
    }

    /// Gives the vendor's name for the device's model.
    arguments DeviceDescription_Kind {
        device_description: Handle<DeviceDescription>,
        /// Output.
        device_kind: *const u8,
        /// Output.
        device_kind_size: usize,
    }

    /// Gives a detailed text that identifies the device in logs.
    arguments DeviceDescription_DebugString {
        device_description: Handle<DeviceDescription>,
        /// Output.
        debug_string: *const u8,
        /// Output.
        debug_string_size: usize,
    }

    /// Gives a short text that names the device to users.
    arguments DeviceDescription_ToString {
        device_description: Handle<DeviceDescription>,
        /// Output.
        to_string: *const u8,
        /// Output.
        to_string_size: usize,
    }

    /// Gives a device's description.
    arguments Device_GetDescription {
        device: Handle<Device>,
        /// Output.
        device_description: Handle<DeviceDescription>,
    }

    /// Tells whether this process can give work to the device.
    arguments Device_IsAddressable {
        device: Handle<Device>,
        /// Output.
        is_addressable: bool,
    }

    /// Gives the device's number on its machine, such as a CUDA ordinal, or -1 if it has none. The
    /// numbers may have gaps.
    arguments Device_LocalHardwareId {
        device: Handle<Device>,
        /// Output.
        local_hardware_id: i32,
    }

    /// Lists the memories that the device can use. The device owns the list.
    arguments Device_AddressableMemories {
        device: Handle<Device>,
        /// Output.
        memories: *const Handle<Memory>,
        /// Output.
        num_memories: usize,
    }

    /// Gives the memory where the device keeps arrays unless it is told otherwise.
    arguments Device_DefaultMemory {
        device: Handle<Device>,
        /// Output.
        memory: Handle<Memory>,
    }

    /// Gives the statistics of the device's allocator. Apart from `bytes_in_use`, a figure counts
    /// only if its `_is_set` flag is true. A plugin need not implement this.
    arguments Device_MemoryStats {
        device: Handle<Device>,
        /// Output.
        bytes_in_use: i64,
        /// Output.
        peak_bytes_in_use: i64,
        /// Output.
        peak_bytes_in_use_is_set: bool,
        /// Output.
        num_allocs: i64,
        /// Output.
        num_allocs_is_set: bool,
        /// Output.
        largest_alloc_size: i64,
        /// Output.
        largest_alloc_size_is_set: bool,
        /// Output.
        bytes_limit: i64,
        /// Output.
        bytes_limit_is_set: bool,
        /// Output.
        bytes_reserved: i64,
        /// Output.
        bytes_reserved_is_set: bool,
        /// Output.
        peak_bytes_reserved: i64,
        /// Output.
        peak_bytes_reserved_is_set: bool,
        /// Output.
        bytes_reservable_limit: i64,
        /// Output.
        bytes_reservable_limit_is_set: bool,
        /// Output.
        largest_free_block_bytes: i64,
        /// Output.
        largest_free_block_bytes_is_set: bool,
        /// Output.
        pool_bytes: i64,
        /// Output.
        pool_bytes_is_set: bool,
        /// Output.
        peak_pool_bytes: i64,
        /// Output.
        peak_pool_bytes_is_set: bool,
    }
}
