//! Memory spaces, such as a device's own memory or the host's pinned memory.

use crate::*;

declare! {
    /// A memory space of a client. It owns the texts and lists that its functions return.
    opaque Memory {}

    /// Gives the memory's id, which no other memory of its type has.
    arguments Memory_Id {
        memory: Handle<Memory>,
        /// Output.
        id: i32,
    }

    /// Gives the platform's name for this kind of memory, such as `pinned_host`.
    arguments Memory_Kind {
        memory: Handle<Memory>,
        /// Output.
        kind: *const u8,
        /// Output.
        kind_size: usize,
    }

    /// Gives the platform's number for this kind of memory.
    arguments Memory_Kind_Id {
        memory: Handle<Memory>,
        /// Output.
        kind_id: i32,
    }

    /// Gives a detailed text that identifies the memory in logs.
    arguments Memory_DebugString {
        memory: Handle<Memory>,
        /// Output.
        debug_string: *const u8,
        /// Output.
        debug_string_size: usize,
    }

    /// Gives a short text that names the memory to users.
    arguments Memory_ToString {
        memory: Handle<Memory>,
        /// Output.
        to_string: *const u8,
        /// Output.
        to_string_size: usize,
    }

    /// Lists the devices that can use the memory.
    arguments Memory_AddressableByDevices {
        memory: Handle<Memory>,
        /// Output.
        devices: *const Handle<Device>,
        /// Output.
        num_devices: usize,
    }
}
