//! Values whose destructors are user code, in places where user code must not run.

use std::mem::{self, ManuallyDrop};
use std::ops;

use crate::time::Workers;

/// A value whose destructor runs on a worker, so that it may be dropped under any lock and on any
/// thread.
#[derive(Debug)]
pub struct Offloaded<T: Send + 'static> {
    value: ManuallyDrop<T>,
    workers: Workers,
}

impl<T: Send> Offloaded<T> {
    /// Wraps `value`.
    pub fn new(value: T, workers: &Workers) -> Self {
        Self { value: ManuallyDrop::new(value), workers: workers.clone() }
    }

    /// Takes the value back, so that the caller decides where it is dropped.
    pub fn into_inner(self) -> T {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped or used again, so `workers` is dropped once and `value`
        // is moved out once.
        unsafe {
            std::ptr::drop_in_place(&raw mut this.workers);
            ManuallyDrop::take(&mut this.value)
        }
    }
}

impl<T: Send> ops::Deref for Offloaded<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: Send> Drop for Offloaded<T> {
    fn drop(&mut self) {
        // SAFETY: this is the destructor, so the field is never used again.
        let value = unsafe { ManuallyDrop::take(&mut self.value) };
        if mem::needs_drop::<T>() {
            self.workers.spawn(move || drop(value));
        }
    }
}
