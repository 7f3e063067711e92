//! What a host provides when one job has several processes: a key-value store through which their
//! clients find each other, and news of each process's state.
//!
//! A plugin may call the store's callbacks from any thread. If several plugins share a store, the
//! host has to keep their keys apart.

use crate::*;

declare! {
    /// Frees the value that a [`KeyValueGetCallback`] returned.
    callback KeyValueGetCallback_ValueDeleter {
        fn(value: *mut u8)
    }

    /// What a [`KeyValueGetCallback`] is given and returns. The plugin copies the value, and then
    /// calls its deleter.
    extensible KeyValueGetCallback_Args {
        key: *const u8,
        key_size: usize,
        timeout_in_ms: i32,
        callback_error: *const CallbackError,
        user_arg: Handle,
        /// Output.
        value: *mut u8,
        /// Output.
        value_size: usize,
        /// Output.
        value_deleter_callback: Option<KeyValueGetCallback_ValueDeleter>,
    }

    /// Reads a key, and waits up to a timeout for some process to set it.
    callback KeyValueGetCallback {
        fn(args: *mut KeyValueGetCallback_Args) -> Handle<Error>
    }

    /// Frees the value that a [`KeyValueTryGetCallback`] returned.
    callback KeyValueTryGetCallback_ValueDeleter {
        fn(value: *mut u8)
    }

    /// What a [`KeyValueTryGetCallback`] is given and returns. The plugin copies the value, and
    /// then calls its deleter.
    extensible KeyValueTryGetCallback_Args {
        key: *const u8,
        key_size: usize,
        callback_error: *const CallbackError,
        user_arg: Handle,
        /// Output.
        value: *mut u8,
        /// Output.
        value_size: usize,
        /// Output.
        value_deleter_callback: Option<KeyValueTryGetCallback_ValueDeleter>,
    }

    /// Reads a key without waiting, and fails with [`Error_Code::NOT_FOUND`] if it is not set.
    callback KeyValueTryGetCallback {
        fn(args: *mut KeyValueTryGetCallback_Args) -> Handle<Error>
    }

    /// What a [`KeyValuePutCallback`] is given. The value is valid only during the call.
    extensible KeyValuePutCallback_Args {
        key: *const u8,
        key_size: usize,
        value: *const u8,
        value_size: usize,
        callback_error: *const CallbackError,
        user_arg: Handle,
    }

    /// Sets a key.
    callback KeyValuePutCallback {
        fn(args: *mut KeyValuePutCallback_Args) -> Handle<Error>
    }

    /// Whether a process is connected to its job.
    enumeration ProcessState {
        kUnspecified = 0,
        kUninitialized = 1,
        kDisconnected = 2,
        kConnected = 3,
        kError = 4,
    }

    /// The state of one process. `incarnation_id` tells a restarted process from its predecessor.
    versioned ProcessInfo {
        task_id: i32,
        incarnation_id: u64,
        state: ProcessState,
        error_code: i32,
        error_message: *const u8,
        error_message_size: usize,
    }

    /// Tells a client the present state of every process in its job.
    arguments Client_UpdateGlobalProcessInfo {
        client: Handle<Client>,
        process_infos: *mut ProcessInfo,
        num_process_infos: usize,
    }
}
