//! Uploads in pieces. The host first makes a set of buffers, which it can pass on at once, and
//! sends their data later.

use crate::*;

declare! {
    /// A set of buffers that wait for their data. Functions name one of them by its `buffer_index`.
    opaque AsyncHostToDeviceTransferManager {}

    /// Allocates a buffer in `memory` for each shape, and returns their manager. The layouts are
    /// optional.
    arguments Client_CreateBuffersForAsyncHostToDevice {
        client: Handle<Client>,
        shape_specs: *mut ShapeSpec,
        num_shape_specs: usize,
        device_layouts: *mut *mut Buffer_MemoryLayout,
        num_device_layouts: usize,
        memory: Handle<Memory>,
        /// Output.
        transfer_manager: Handle<AsyncHostToDeviceTransferManager>,
    }

    /// Frees a manager. A null handle is allowed.
    arguments AsyncHostToDeviceTransferManager_Destroy {
        transfer_manager: Handle<AsyncHostToDeviceTransferManager>,
    }

    /// Starts to copy `transfer_size` bytes of `data` into a buffer at `offset`. `is_last_transfer`
    /// says that the buffer is complete after this piece.
    arguments AsyncHostToDeviceTransferManager_TransferData {
        transfer_manager: Handle<AsyncHostToDeviceTransferManager>,
        buffer_index: i32,
        data: *const u8,
        offset: i64,
        transfer_size: i64,
        is_last_transfer: bool,
        /// Output.
        done_with_h2d_transfer: Handle<Event>,
    }

    /// Hands one of the buffers to the host.
    arguments AsyncHostToDeviceTransferManager_RetrieveBuffer {
        transfer_manager: Handle<AsyncHostToDeviceTransferManager>,
        buffer_index: i32,
        /// Output.
        buffer_out: Handle<Buffer>,
    }

    /// Gives the device that holds the buffers.
    arguments AsyncHostToDeviceTransferManager_Device {
        transfer_manager: Handle<AsyncHostToDeviceTransferManager>,
        /// Output.
        device_out: Handle<Device>,
    }

    /// Gives the number of buffers.
    arguments AsyncHostToDeviceTransferManager_BufferCount {
        transfer_manager: Handle<AsyncHostToDeviceTransferManager>,
        /// Output.
        buffer_count: usize,
    }

    /// Gives the size of one buffer, in bytes.
    arguments AsyncHostToDeviceTransferManager_BufferSize {
        transfer_manager: Handle<AsyncHostToDeviceTransferManager>,
        buffer_index: i32,
        /// Output.
        buffer_size: usize,
    }

    /// Makes a buffer fail, in place of sending its data.
    arguments AsyncHostToDeviceTransferManager_SetBufferError {
        transfer_manager: Handle<AsyncHostToDeviceTransferManager>,
        buffer_index: i32,
        error_code: Error_Code,
        error_message: *const u8,
        error_message_size: usize,
    }

    /// Attaches named values to the transfers.
    arguments AsyncHostToDeviceTransferManager_AddMetadata {
        transfer_manager: Handle<AsyncHostToDeviceTransferManager>,
        transfer_metadata: *const NamedValue,
        num_metadata: usize,
    }
}
