//! Clients. A client is a running instance of a plugin, which owns its devices and their memories.

use crate::*;

declare! {
    /// A running instance of a plugin.
    opaque Client {}

    /// Starts a client with options that the plugin defines. The `kv_` callbacks are optional, and
    /// give the clients of several processes a shared key-value store.
    arguments Client_Create {
        create_options: *const NamedValue,
        num_options: usize,
        kv_get_callback: Option<KeyValueGetCallback>,
        kv_get_user_arg: Handle,
        kv_put_callback: Option<KeyValuePutCallback>,
        kv_put_user_arg: Handle,
        /// Output.
        client: Handle<Client>,
        kv_try_get_callback: Option<KeyValueTryGetCallback>,
        kv_try_get_user_arg: Handle,
    }

    /// Stops a client and frees it. A null handle is allowed.
    arguments Client_Destroy {
        client: Handle<Client>,
    }

    /// Gives the name of the client's platform, such as `cpu`. The client owns the text.
    arguments Client_PlatformName {
        client: Handle<Client>,
        /// Output.
        platform_name: *const u8,
        /// Output.
        platform_name_size: usize,
    }

    /// Gives this process's number among the processes of a job, which is 0 if it is alone.
    arguments Client_ProcessIndex {
        client: Handle<Client>,
        /// Output.
        process_index: i32,
    }

    /// Gives the platform's version, as free text that the client owns.
    arguments Client_PlatformVersion {
        client: Handle<Client>,
        /// Output.
        platform_version: *const u8,
        /// Output.
        platform_version_size: usize,
    }

    /// Gives the topology of the client's devices. The client owns it, so the host must not destroy
    /// it.
    arguments Client_TopologyDescription {
        client: Handle<Client>,
        /// Output.
        topology: Handle<TopologyDescription>,
    }

    /// Lists the devices of the whole job, including those of other processes.
    arguments Client_Devices {
        client: Handle<Client>,
        /// Output.
        devices: *const Handle<Device>,
        /// Output.
        num_devices: usize,
    }

    /// Lists the devices that this process can give work to.
    arguments Client_AddressableDevices {
        client: Handle<Client>,
        /// Output.
        addressable_devices: *const Handle<Device>,
        /// Output.
        num_addressable_devices: usize,
    }

    /// Finds the device whose [`DeviceDescription_Id`] is `id`.
    arguments Client_LookupDevice {
        client: Handle<Client>,
        id: i32,
        /// Output.
        device: Handle<Device>,
    }

    /// Finds the addressable device with this [`Device_LocalHardwareId`].
    arguments Client_LookupAddressableDevice {
        client: Handle<Client>,
        local_hardware_id: i32,
        /// Output.
        addressable_device: Handle<Device>,
    }

    /// Lists the memories that this process can copy to and from.
    arguments Client_AddressableMemories {
        client: Handle<Client>,
        /// Output.
        addressable_memories: *const Handle<Memory>,
        /// Output.
        num_addressable_memories: usize,
    }

    /// Chooses a device for each replica and partition, and writes their ids to the host's array
    /// `default_assignment`, which needs room for `num_replicas * num_partitions` of them.
    arguments Client_DefaultDeviceAssignment {
        client: Handle<Client>,
        num_replicas: i32,
        num_partitions: i32,
        default_assignment_size: usize,
        default_assignment: *mut i32,
    }

    /// Registers a range of host memory, so that devices can reach it directly.
    arguments Client_DmaMap {
        client: Handle<Client>,
        data: *mut u8,
        size: usize,
    }

    /// Undoes the [`Client_DmaMap`] of the range that starts at `data`.
    arguments Client_DmaUnmap {
        client: Handle<Client>,
        data: *mut u8,
    }
}
