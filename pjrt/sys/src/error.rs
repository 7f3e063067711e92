//! Errors. A function returns a null handle if it succeeds, and otherwise an error that its caller
//! must destroy.

use crate::*;

declare! {
    /// A failure, with a code and a message.
    opaque Error {}

    /// The category of an error. The numbers are those of Abseil's and gRPC's status codes.
    enumeration Error_Code {
        OK = 0,
        CANCELLED = 1,
        UNKNOWN = 2,
        INVALID_ARGUMENT = 3,
        DEADLINE_EXCEEDED = 4,
        NOT_FOUND = 5,
        ALREADY_EXISTS = 6,
        PERMISSION_DENIED = 7,
        RESOURCE_EXHAUSTED = 8,
        FAILED_PRECONDITION = 9,
        ABORTED = 10,
        OUT_OF_RANGE = 11,
        UNIMPLEMENTED = 12,
        INTERNAL = 13,
        UNAVAILABLE = 14,
        DATA_LOSS = 15,
        UNAUTHENTICATED = 16,
    }

    /// Frees an error. A null handle is allowed.
    arguments Error_Destroy {
        error: Handle<Error>,
    }

    /// Gives an error's message, which is valid until the error is destroyed.
    arguments Error_Message {
        error: Handle<Error>,
        /// Output.
        message: *const u8,
        /// Output.
        message_size: usize,
    }

    /// Gives an error's category.
    arguments Error_GetCode {
        error: Handle<Error>,
        /// Output.
        code: Error_Code,
    }

    /// Makes an error from a copy of `message`. Only a plugin can allocate errors, so it lends this
    /// function to those callbacks of the host that may fail.
    callback CallbackError {
        fn(code: Error_Code, message: *const u8, message_size: usize) -> Handle<Error>
    }
}
