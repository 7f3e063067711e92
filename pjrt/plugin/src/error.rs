//! PJRT's errors, and the code for each of the facade's kinds of error.

use std::error::Error as _;
use std::fmt;

use ebbtide::{Error, ErrorKind, Result};
use ebbtide_pjrt_sys::{self as sys, Api, Error_Code, Handle};

use crate::abi::{Opaque, borrow, enter, give, take, text};

/// What a `PJRT_Error` holds.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) code: Error_Code,
    pub(crate) message: String,
}

impl Opaque for sys::Error {
    type Object = Failure;
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

fn code_of(error: &Error) -> Error_Code {
    // A callback of the host's has chosen its own code.
    if let Some(failure) = error.source().and_then(|it| it.downcast_ref::<Failure>()) {
        return failure.code;
    }
    match error.kind() {
        ErrorKind::InvalidArgument | ErrorKind::InvalidSetting | ErrorKind::Compile => {
            Error_Code::INVALID_ARGUMENT
        }
        ErrorKind::LimitExceeded => Error_Code::OUT_OF_RANGE,
        ErrorKind::Unsupported => Error_Code::UNIMPLEMENTED,
        ErrorKind::Unavailable | ErrorKind::DeviceLost => Error_Code::UNAVAILABLE,
        ErrorKind::OutOfMemory => Error_Code::RESOURCE_EXHAUSTED,
        ErrorKind::Timeout => Error_Code::DEADLINE_EXCEEDED,
        ErrorKind::Interrupted | ErrorKind::Cancelled => Error_Code::CANCELLED,
        ErrorKind::WouldDeadlock | ErrorKind::Closed | ErrorKind::Forked => {
            Error_Code::FAILED_PRECONDITION
        }
        _ => Error_Code::INTERNAL,
    }
}

/// Null for a success, and otherwise an error for the host to destroy.
#[inline]
pub(crate) fn to_handle(result: Result<()>) -> Handle<sys::Error> {
    match result {
        Ok(()) => Handle::NULL,
        Err(error) => give(Failure { code: code_of(&error), message: error.to_string() }),
    }
}

/// The [`sys::CallbackError`], with which a callback of the host's makes its error.
///
/// # Safety
/// `message` must be null, or point to `len` bytes.
pub(crate) unsafe extern "C" fn make_for_host(
    code: Error_Code,
    message: *const u8,
    len: usize,
) -> Handle<sys::Error> {
    // SAFETY: the caller vouches for the message.
    let message = unsafe { text(message, len) }.unwrap_or_default();
    // A host would take an error with the code `OK` for a success.
    let code = if code == Error_Code::OK { Error_Code::UNKNOWN } else { code };
    give(Failure { code, message })
}

unsafe extern "C" fn destroy(args: *mut sys::Error_Destroy) {
    // SAFETY: the host gives the error up. See Note [The host's promise]. This function has no way
    // to report a failure of its own, so that is dropped.
    unsafe {
        take(enter(args, |args| {
            take(input!(args.error));
            Ok(())
        }));
    }
}

unsafe extern "C" fn message(args: *mut sys::Error_Message) {
    // SAFETY: the error is alive. See Note [The host's promise]. This function has no way to report
    // a failure of its own, so that is dropped.
    unsafe {
        take(enter(args, |args| {
            let message = borrow(input!(args.error)).map_or("", |it| &it.message);
            output!(args.message = message.as_ptr());
            output!(args.message_size = message.len());
            Ok(())
        }));
    }
}

pub(crate) fn register(api: &mut Api) {
    api.Error_Destroy = Some(destroy);
    api.Error_Message = Some(message);
    getters! { api: Error_GetCode(error) { code: error.code } }
}
