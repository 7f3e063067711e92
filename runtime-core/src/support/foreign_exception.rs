//! Carrying the exception of a callback in another language, such as Python, inside an [`Error`].

use std::any::Any;
use std::fmt;

use crate::contract::Error;
use crate::time::sync::{Mutex, Rank};

/// The error of a callback that is written in another language.
///
/// A language binding wants to raise the original exception again when the failure is reported. But
/// an [`Error`] must not own that exception: its traceback may lead back to the client, and the
/// language's cycle collector could not see such a cycle through the error. So the binding keeps
/// the exception itself, and returns this from the callback.
pub struct ForeignException {
    description: String,
    handle: Box<dyn Any + Send + Sync>,
    keeper: Mutex<Option<Box<dyn Send>>>,
}

impl ForeignException {
    /// An error that displays as `description`.
    ///
    /// `handle` lets the binding find the exception again. `keeper` stands for the binding's duty
    /// to keep the exception for a later `synchronize`. It is dropped with this value, or as soon
    /// as it is known that no `synchronize` will report the failure. That may be under a lock, so
    /// its destructor must not block or run user code.
    pub fn new(
        description: String,
        handle: impl Any + Send + Sync,
        keeper: impl Send + 'static,
    ) -> Self {
        let keeper = Mutex::new(Rank::Leaf, Some(Box::new(keeper) as _));
        Self { description, handle: Box::new(handle), keeper }
    }

    /// The foreign exception that caused `error`, if one did.
    pub fn behind(error: &Error) -> Option<&Self> {
        std::error::Error::source(error)?.downcast_ref()
    }

    /// The handle that was given to [`new`](Self::new), if it is a `T`.
    pub fn handle<T: Any>(&self) -> Option<&T> {
        self.handle.downcast_ref()
    }

    /// Lets the binding free the exception, because no `synchronize` will report it.
    pub(super) fn drop_keeper(&self) {
        drop(self.keeper.lock().take());
    }
}

impl fmt::Display for ForeignException {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

impl fmt::Debug for ForeignException {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for ForeignException {}
