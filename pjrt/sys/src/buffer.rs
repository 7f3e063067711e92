//! Buffers: asking about them, copying them, sharing their memory and freeing them.

use crate::*;

declare! {
    /// An array in one memory. It owns the lists and the layout that its functions return.
    opaque Buffer {}

    /// Deletes a buffer as [`Buffer_Delete`] does, and frees its handle. A null handle is allowed.
    arguments Buffer_Destroy {
        buffer: Handle<Buffer>,
    }

    /// Gives up a buffer's memory, which the plugin frees after the work that uses it. The handle
    /// is then good only for [`Buffer_IsDeleted`] and [`Buffer_Destroy`].
    arguments Buffer_Delete {
        buffer: Handle<Buffer>,
    }

    /// Tells whether the buffer has been deleted.
    arguments Buffer_IsDeleted {
        buffer: Handle<Buffer>,
        /// Output.
        is_deleted: bool,
    }

    /// Gives the type of the buffer's elements.
    arguments Buffer_ElementType {
        buffer: Handle<Buffer>,
        /// Output.
        r#type: Buffer_Type,
    }

    /// Gives the buffer's dimensions, including any padding of dynamic ones.
    arguments Buffer_Dimensions {
        buffer: Handle<Buffer>,
        /// Output.
        dims: *const i64,
        /// Output.
        num_dims: usize,
    }

    /// Gives the buffer's dimensions, with each dynamic one at its actual length.
    arguments Buffer_UnpaddedDimensions {
        buffer: Handle<Buffer>,
        /// Output.
        unpadded_dims: *const i64,
        /// Output.
        num_dims: usize,
    }

    /// Lists the axes whose lengths are known only at run time.
    arguments Buffer_DynamicDimensionIndices {
        buffer: Handle<Buffer>,
        /// Output.
        dynamic_dim_indices: *const usize,
        /// Output.
        num_dynamic_dims: usize,
    }

    /// Gives the buffer's layout. PJRT has deprecated this in favour of its layouts extension.
    arguments Buffer_GetMemoryLayout {
        buffer: Handle<Buffer>,
        /// Output.
        layout: Buffer_MemoryLayout,
    }

    /// Gives the number of bytes that the buffer takes in its memory.
    arguments Buffer_OnDeviceSizeInBytes {
        buffer: Handle<Buffer>,
        /// Output.
        on_device_size_in_bytes: usize,
    }

    /// Tells whether the buffer's device is a CPU.
    arguments Buffer_IsOnCpu {
        buffer: Handle<Buffer>,
        /// Output.
        is_on_cpu: bool,
    }

    /// Gives the device that holds the buffer.
    arguments Buffer_Device {
        buffer: Handle<Buffer>,
        /// Output.
        device: Handle<Device>,
    }

    /// Gives the memory that holds the buffer.
    arguments Buffer_Memory {
        buffer: Handle<Buffer>,
        /// Output.
        memory: Handle<Memory>,
    }

    /// Gives a new event for the end of the work that produces the buffer. For a buffer that is
    /// already deleted or donated, the event fails at once.
    arguments Buffer_ReadyEvent {
        buffer: Handle<Buffer>,
        /// Output.
        event: Handle<Event>,
    }

    /// Starts to copy the whole array to `dst`, in `host_layout` or else in the buffer's own
    /// layout. If `dst` is null, this only sets `dst_size` to the room that is needed.
    arguments Buffer_ToHostBuffer {
        src: Handle<Buffer>,
        host_layout: *mut Buffer_MemoryLayout,
        /// Input and output.
        dst: *mut u8,
        /// Input and output.
        dst_size: usize,
        /// Output.
        event: Handle<Event>,
    }

    /// Starts to copy `transfer_size` bytes from `offset` on to `dst`, exactly as they lie in the
    /// buffer's memory.
    arguments Buffer_CopyRawToHost {
        buffer: Handle<Buffer>,
        dst: *mut u8,
        offset: i64,
        transfer_size: i64,
        /// Output.
        event: Handle<Event>,
    }

    /// Makes a copy on another device of the same client. The buffer's own device is refused.
    arguments Buffer_CopyToDevice {
        buffer: Handle<Buffer>,
        dst_device: Handle<Device>,
        /// Output.
        dst_buffer: Handle<Buffer>,
    }

    /// Makes a copy in another memory of the same client. The buffer's own memory is refused.
    arguments Buffer_CopyToMemory {
        buffer: Handle<Buffer>,
        dst_memory: Handle<Memory>,
        /// Output.
        dst_buffer: Handle<Buffer>,
    }

    /// Gives an address for the buffer, whose meaning depends on the platform.
    arguments Buffer_UnsafePointer {
        buffer: Handle<Buffer>,
        /// Output.
        buffer_pointer: usize,
    }

    /// Says that other code now uses the buffer's memory, so the plugin must not move or free it.
    arguments Buffer_IncreaseExternalReferenceCount {
        buffer: Handle<Buffer>,
    }

    /// Undoes one [`Buffer_IncreaseExternalReferenceCount`], and fails if there was none.
    arguments Buffer_DecreaseExternalReferenceCount {
        buffer: Handle<Buffer>,
    }

    /// Gives the device's pointer to the buffer's data. It stays valid only while the buffer has an
    /// external reference.
    arguments Buffer_OpaqueDeviceMemoryDataPointer {
        buffer: Handle<Buffer>,
        /// Output.
        device_memory_ptr: *mut u8,
    }
}
