//! Executables that are loaded on devices, and running them.

use crate::*;

declare! {
    /// A compiled program that is ready to run on particular devices.
    opaque LoadedExecutable {}

    /// Deletes an executable as [`LoadedExecutable_Delete`] does, and frees its handle. A null
    /// handle is allowed.
    arguments LoadedExecutable_Destroy {
        executable: Handle<LoadedExecutable>,
    }

    /// Unloads an executable once its executions have ended. The handle is then good only for
    /// [`LoadedExecutable_IsDeleted`] and [`LoadedExecutable_Destroy`].
    arguments LoadedExecutable_Delete {
        executable: Handle<LoadedExecutable>,
    }

    /// Tells whether the executable has been deleted.
    arguments LoadedExecutable_IsDeleted {
        executable: Handle<LoadedExecutable>,
        /// Output.
        is_deleted: bool,
    }

    /// Gives the program as a new [`Executable`], which the host must destroy.
    arguments LoadedExecutable_GetExecutable {
        loaded_executable: Handle<LoadedExecutable>,
        /// Output.
        executable: Handle<Executable>,
    }

    /// Lists the devices of this process that the executable runs on.
    arguments LoadedExecutable_AddressableDevices {
        executable: Handle<LoadedExecutable>,
        /// Output.
        addressable_devices: *const Handle<Device>,
        /// Output.
        num_addressable_devices: usize,
    }

    /// The owner of the bytes that [`LoadedExecutable_GetDeviceAssignment`] returns.
    opaque DeviceAssignmentSerialized {}

    /// Gives the device of each replica and partition, as a serialized `DeviceAssignmentProto`. The
    /// bytes are valid until the host passes their owner to the deleter, which it must do once.
    arguments LoadedExecutable_GetDeviceAssignment {
        executable: Handle<LoadedExecutable>,
        /// Output.
        serialized_bytes: *const u8,
        /// Output.
        serialized_bytes_size: usize,
        /// Output.
        serialized_device_assignment: Handle<DeviceAssignmentSerialized>,
        /// Output.
        serialized_device_assignment_deleter: Option<Deleter<DeviceAssignmentSerialized>>,
    }

    /// The deprecated predecessor of [`Executable_Fingerprint`].
    arguments LoadedExecutable_Fingerprint {
        executable: Handle<LoadedExecutable>,
        /// Output.
        executable_fingerprint: *const u8,
        /// Output.
        executable_fingerprint_size: usize,
    }

    /// Extra data for an execution, such as the user data of [`ffi_extension`]. The host keeps it
    /// alive until that execution has ended.
    opaque ExecuteContext {}

    /// Makes an empty context.
    arguments ExecuteContext_Create {
        /// Output.
        context: Handle<ExecuteContext>,
    }

    /// Frees a context. A null handle is allowed.
    arguments ExecuteContext_Destroy {
        context: Handle<ExecuteContext>,
    }

    /// The options of one execution. `send_callbacks` and `recv_callbacks` have a list for each
    /// device, of `num_send_ops` and `num_recv_ops` entries. The lists are needed only during the
    /// call, but the callbacks until the execution ends. A `launch_id` other than 0 lets the plugin
    /// match this execution across processes. The arguments at `non_donatable_input_indices` are
    /// not donated, whatever the program allows. `call_location` is null or a C string that names
    /// the user's call site. `task_ids` and `incarnation_ids` have `num_tasks` entries each, as in
    /// [`ProcessInfo`].
    extensible ExecuteOptions {
        send_callbacks: *mut *mut SendCallbackInfo,
        recv_callbacks: *mut *mut RecvCallbackInfo,
        num_send_ops: usize,
        num_recv_ops: usize,
        launch_id: i32,
        non_donatable_input_indices: *const i64,
        num_non_donatable_input_indices: usize,
        context: Handle<ExecuteContext>,
        call_location: *const u8,
        num_tasks: usize,
        task_ids: *mut i32,
        incarnation_ids: *mut i64,
    }

    /// Starts an execution. `argument_lists` and `output_lists` have one list for each of the
    /// `num_devices`, and `device_complete_events` is null or has room for one event each. The host
    /// allocates all these lists, and must destroy the buffers and events that a successful call
    /// puts in them. If `execute_device` is not null, only that device's part is started.
    arguments LoadedExecutable_Execute {
        executable: Handle<LoadedExecutable>,
        options: *mut ExecuteOptions,
        argument_lists: *const *const Handle<Buffer>,
        num_devices: usize,
        num_args: usize,
        /// Input and output.
        output_lists: *const *mut Handle<Buffer>,
        /// Input and output.
        device_complete_events: *mut Handle<Event>,
        execute_device: Handle<Device>,
    }
}
