//! The one error type that all of Ebbtide's crates return, and helpers for writing its messages.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::{fmt, mem};

use crate::time::{Offloaded, Workers, sync};

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error that the user's code returns, for example from a callback.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong, for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A wrong shape, dtype or argument count, a deleted array, an object of another client.
    InvalidArgument,
    /// A setting or environment variable makes no sense.
    InvalidSetting,
    /// A size overflows, or passes a stated limit.
    LimitExceeded,
    /// The backend does not support the operation at all.
    Unsupported,
    /// A backend, compiler or thread cannot be had on this machine.
    Unavailable,
    /// The memory is not there, even after everything was reclaimed.
    OutOfMemory,
    /// A wait ran out of time. The work goes on.
    Timeout,
    /// The interrupt hook ended a wait. The work goes on.
    Interrupted,
    /// The wait could never end, because it is for work that depends on the callback, destructor or
    /// kernel that is waiting.
    WouldDeadlock,
    /// A kernel's source was rejected.
    Compile,
    /// A kernel panicked.
    KernelFailed,
    /// A host callback panicked or returned an error.
    CallbackFailed,
    /// Another process of the job has failed, has left, or has made a different call.
    Cluster,
    /// The work was given up before it ran.
    Cancelled,
    /// The device stopped answering.
    DeviceLost,
    /// The driver reported some other failure.
    Driver,
    /// The client has been closed.
    Closed,
    /// The handle was inherited through `fork`.
    Forked,
}

/// An error: a [kind](ErrorKind), a message for people, and perhaps a cause. Clones are cheap.
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
pub struct Error(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    kind: ErrorKind,
    message: String,
    /// The error that a callback returned. Its destructor is user code, and the runtime drops
    /// errors under locks, so it is dropped on a worker.
    cause: Option<Offloaded<BoxError>>,
}

// The cause is only ever lent out immutably, so a panic cannot leave it half changed.
impl panic::UnwindSafe for Error {}
impl panic::RefUnwindSafe for Error {}

impl Error {
    /// An error whose message says what happened, with the numbers, and what to do.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Inner { kind, message: message.into(), cause: None }))
    }

    /// The expansion of `error!`. It keeps the formatting out of the callers, which can then be
    /// inlined.
    #[cold]
    #[inline(never)]
    #[doc(hidden)]
    pub fn formatted(kind: ErrorKind, message: fmt::Arguments<'_>) -> Self {
        Self::new(kind, fmt::format(message))
    }

    /// The failure of a host callback that returned `cause`.
    pub(crate) fn from_callback(name: &str, cause: BoxError, workers: &Workers) -> Self {
        let message = format!("{name} failed: {cause}");
        let cause = Some(Offloaded::new(cause, workers));
        Self(Arc::new(Inner { kind: ErrorKind::CallbackFailed, message, cause }))
    }

    /// A new error of the same kind, whose message is `context`, a colon, and this error's message.
    /// It does not keep the cause.
    #[cold]
    pub fn within(&self, context: impl fmt::Display) -> Self {
        Self::new(self.kind(), format!("{context}: {self}"))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }
}

impl fmt::Display for Inner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Inner {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause.as_ref().map(|cause| cause.as_ref() as _)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

/// Builds an [`Error`] from the name of a kind and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($format:tt)+) => {
        {
            // The arguments must not outlive this statement, since they are not `Send`.
            let error = $crate::Error::formatted($crate::ErrorKind::$kind, format_args!($($format)+));
            error
        }
    };
}

/// Returns an [`error!`](crate::error!) unless a condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::error!($($error)+)),
        }
    };
}

/// Runs user code, and turns a panic into its message. The caller must hold no lock of the runtime,
/// which debug builds check.
#[inline]
pub fn catch_panic<R>(code: impl FnOnce() -> R) -> Result<R, String> {
    sync::assert_unlocked();
    panic::catch_unwind(AssertUnwindSafe(code)).map_err(panic_message)
}

#[cold]
fn panic_message(payload: Box<dyn Any + Send>) -> String {
    let text = payload.downcast_ref::<&str>().copied();
    let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
    let message = text.unwrap_or("(no message)").to_owned();
    // The payload's own destructor may panic too. The second payload is leaked, to end the chain.
    if let Err(another) = panic::catch_unwind(AssertUnwindSafe(|| drop(payload))) {
        mem::forget(another);
    }
    message
}

/// Displays a size for people: `512 B`, `1.50 MiB`.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.max(1).ilog2() / 10 {
            0 => write!(f, "{} B", self.0),
            power => {
                let unit = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize - 1];
                write!(f, "{:.2} {unit}", self.0 as f64 / (1u64 << (10 * power)) as f64)
            }
        }
    }
}
