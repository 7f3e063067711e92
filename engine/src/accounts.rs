//! Showing the engine's own buffers in memory profiles.
//!
//! The facade counts the user's arrays, and knows which call made each. Staging memory, scratch
//! memory and constants are not arrays, so the engine reports them to the facade's memory observer,
//! which *charges* them to the call that they were made for.

use std::ops::Deref;
use std::sync::Arc;

use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::observer::{CallSite, Charge, InternalMemory, Purpose};

use crate::buffer::Buffer;
use crate::runtime::Runtime;

/// A buffer that no array stands for. Profiles count it until this is dropped, which must happen
/// under no lock.
pub(crate) struct Charged<D: Driver> {
    _charge: Option<Charge>,
    buffer: Arc<Buffer<D>>,
}

impl<D: Driver> Charged<D> {
    #[inline]
    pub(crate) fn new(buffer: Arc<Buffer<D>>, purpose: Purpose) -> Self {
        let observer = buffer.runtime.workers.memory_observer().filter(|_| buffer.len > 0);
        let charge = observer.and_then(|observer| {
            let weak = Arc::downgrade(&buffer);
            let Buffer { memory, len: bytes, .. } = *buffer;
            observer.charge(InternalMemory::new(purpose, memory, bytes, weak))
        });
        Self { _charge: charge, buffer }
    }
}

impl<D: Driver> Deref for Charged<D> {
    type Target = Arc<Buffer<D>>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.buffer
    }
}

/// The user's call that the current thread is in, saved for a worker that will do a part of it.
pub(crate) struct Caller(Option<Box<dyn CallSite>>);

impl Caller {
    pub(crate) fn current<D: Driver>(runtime: &Runtime<D>) -> Self {
        Self(runtime.workers.memory_observer().and_then(|observer| observer.call_site()))
    }

    /// Runs `body`, and charges the buffers that it makes to the saved call.
    pub(crate) fn run<R>(self, body: impl FnOnce() -> R) -> R {
        let Some(site) = self.0 else { return body() };
        let mut body = Some(body);
        let mut result = None;
        site.enter(&mut || result = body.take().map(|body| body()));
        result.expect("a call site runs what it is given")
    }
}
