//! The ways to make a buffer: from host data, with no data, over existing device memory, or as a
//! placeholder. The host must destroy each buffer and event that these functions return.

use crate::*;

declare! {
    /// Says how long the host lends its data to [`Client_BufferFromHostBuffer`]: for the call,
    /// until the copy has ended, or for the buffer's whole life, so that no copy is needed. The
    /// host must not change the data meanwhile, and only `kMutableZeroCopy` lets the plugin change
    /// it.
    enumeration HostBufferSemantics {
        kImmutableOnlyDuringCall = 0,
        kImmutableUntilTransferCompletes = 1,
        kImmutableZeroCopy = 2,
        kMutableZeroCopy = 3,
    }

    /// Starts to copy host data into a new buffer in `memory`, or on `device` if `memory` is null.
    /// Without strides the data is row-major, and so is the buffer without a `device_layout`. The
    /// event `done_with_host_buffer` says when the plugin no longer needs `data`.
    arguments Client_BufferFromHostBuffer {
        client: Handle<Client>,
        data: *const u8,
        r#type: Buffer_Type,
        dims: *const i64,
        num_dims: usize,
        byte_strides: *const i64,
        num_byte_strides: usize,
        host_buffer_semantics: HostBufferSemantics,
        device: Handle<Device>,
        memory: Handle<Memory>,
        device_layout: *mut Buffer_MemoryLayout,
        /// Output.
        done_with_host_buffer: Handle<Event>,
        /// Output.
        buffer: Handle<Buffer>,
    }

    /// Allocates a buffer with unspecified contents in `memory`, or on `device` if `memory` is
    /// null.
    arguments Client_CreateUninitializedBuffer {
        client: Handle<Client>,
        shape_dims: *const i64,
        shape_num_dims: usize,
        shape_element_type: Buffer_Type,
        shape_layout: *mut Buffer_MemoryLayout,
        device: Handle<Device>,
        memory: Handle<Memory>,
        /// Output.
        buffer: Handle<Buffer>,
    }

    /// Makes a buffer over device memory that other code owns. The plugin calls
    /// `on_delete_callback`, if there is one, when it has finished with that memory. If `stream` is
    /// a native stream, the buffer becomes ready after that stream's work so far. `device` counts
    /// only if `memory` is null. A plugin need not implement this.
    arguments Client_CreateViewOfDeviceBuffer {
        client: Handle<Client>,
        device_buffer_ptr: *mut u8,
        dims: *const i64,
        num_dims: usize,
        element_type: Buffer_Type,
        layout: *mut Buffer_MemoryLayout,
        device: Handle<Device>,
        on_delete_callback: Option<DataDeleter>,
        on_delete_callback_arg: Handle,
        stream: isize,
        /// Output.
        buffer: Handle<Buffer>,
        memory: Handle<Memory>,
    }

    /// The right to supply the contents of one placeholder. Despite its name it is an object of the
    /// plugin's, and not a function.
    opaque FulfillAliasBufferCallback {}

    /// Makes a placeholder: a buffer whose contents [`Client_FulfillAliasBuffer`] supplies later.
    arguments Client_CreateAliasBuffer {
        client: Handle<Client>,
        memory: Handle<Memory>,
        shape_dims: *const i64,
        shape_num_dims: usize,
        shape_element_type: Buffer_Type,
        shape_layout: *mut Buffer_MemoryLayout,
        /// Output.
        alias_buffer: Handle<Buffer>,
        /// Output.
        fulfill_alias_buffer_cb: Handle<FulfillAliasBufferCallback>,
    }

    /// Gives a placeholder the contents of `buffer`, or makes it fail if `status_code` is not `OK`.
    arguments Client_FulfillAliasBuffer {
        client: Handle<Client>,
        buffer: Handle<Buffer>,
        status_code: Error_Code,
        error_message: *const u8,
        error_message_size: usize,
        fulfill_alias_buffer_cb: Handle<FulfillAliasBufferCallback>,
    }
}
