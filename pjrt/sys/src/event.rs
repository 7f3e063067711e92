//! Events, through which a host learns that asynchronous work has ended, and whether it failed.

use crate::*;

declare! {
    /// The end of some asynchronous work. Whoever receives an event must destroy it.
    opaque Event {}

    /// Frees an event. A null handle is allowed.
    arguments Event_Destroy {
        event: Handle<Event>,
    }

    /// Tells whether the work has ended, successfully or not.
    arguments Event_IsReady {
        event: Handle<Event>,
        /// Output.
        is_ready: bool,
    }

    /// Returns the failure of work that has already ended, as a new error each time.
    arguments Event_Error {
        event: Handle<Event>,
    }

    /// Blocks until the work has ended, and returns its failure if it had one.
    arguments Event_Await {
        event: Handle<Event>,
    }

    /// Receives the result of an event. `error` is null on success, and otherwise the callback must
    /// destroy it.
    callback Event_OnReadyCallback {
        fn(error: Handle<Error>, user_arg: Handle)
    }

    /// Asks the plugin to call `callback` with `user_arg` when the work has ended.
    arguments Event_OnReady {
        event: Handle<Event>,
        callback: Option<Event_OnReadyCallback>,
        user_arg: Handle,
    }
}
