//! Transfers between a running program and the host. Each send or receive operation of the program
//! names a channel, and the host supplies a callback for that channel in [`ExecuteOptions`].

use crate::*;

declare! {
    /// A piece of a value in host memory. Whoever receives a chunk frees it by calling
    /// `deleter(data, deleter_arg)`.
    plain Chunk {
        data: *mut u8,
        size: usize,
        deleter: Option<DataDeleter>,
        deleter_arg: Handle,
    }

    /// A type that the header declares, and that no function uses.
    opaque TransferMetadata {}

    /// Receives one chunk of a value that the program sends, and must free that chunk. `done` marks
    /// the value's last chunk. To fail, the callback returns an error from `callback_error`.
    callback SendCallback {
        fn(
            chunk: *mut Chunk,
            callback_error: *const CallbackError,
            total_size_in_bytes: usize,
            done: bool,
            user_arg: Handle
        ) -> Handle<Error>
    }

    /// Learns that the program waits for a value. The host now owns `stream`: it adds the value's
    /// chunks, at once or later, and then destroys the stream.
    callback RecvCallback {
        fn(stream: Handle<CopyToDeviceStream>, user_arg: Handle)
    }

    /// The callback for one channel that the program sends on, and its `user_arg`.
    plain SendCallbackInfo {
        channel_id: i64,
        user_arg: Handle,
        send_callback: Option<SendCallback>,
    }

    /// The callback for one channel that the program receives on, and its `user_arg`.
    plain RecvCallbackInfo {
        channel_id: i64,
        user_arg: Handle,
        recv_callback: Option<RecvCallback>,
    }

    /// The way into a device for one value that its program waits for.
    opaque CopyToDeviceStream {}

    /// Frees a stream. A null handle is allowed.
    arguments CopyToDeviceStream_Destroy {
        stream: Handle<CopyToDeviceStream>,
    }

    /// Starts to copy the value's next chunk, which the plugin frees. The event fails if the chunk
    /// goes past the value's end, or is not a whole number of granules.
    arguments CopyToDeviceStream_AddChunk {
        stream: Handle<CopyToDeviceStream>,
        chunk: *mut Chunk,
        /// Output.
        transfer_complete: Handle<Event>,
    }

    /// Gives the size of the whole value.
    arguments CopyToDeviceStream_TotalBytes {
        stream: Handle<CopyToDeviceStream>,
        /// Output.
        total_bytes: i64,
    }

    /// Gives the number that every chunk's size must be a multiple of.
    arguments CopyToDeviceStream_GranuleSize {
        stream: Handle<CopyToDeviceStream>,
        /// Output.
        granule_size_in_bytes: i64,
    }

    /// Gives the number of bytes that have been added so far.
    arguments CopyToDeviceStream_CurrentBytes {
        stream: Handle<CopyToDeviceStream>,
        /// Output.
        current_bytes: i64,
    }
}
