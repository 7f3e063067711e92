//! The atomics, locks and threads that this crate uses. They are `std`'s, or under `--cfg
//! ebbtide_loom` those of the model checker loom.
#![allow(clippy::disallowed_types, clippy::disallowed_methods)]

#[cfg(ebbtide_loom)]
use loom as base;
#[cfg(not(ebbtide_loom))]
use std as base;

pub(crate) use base::thread::{Thread, current, park};
pub(crate) use base::thread_local;
pub(crate) use std::sync::atomic::Ordering;

pub(crate) type AtomicBool = base::sync::atomic::AtomicBool;
pub(crate) type AtomicIsize = base::sync::atomic::AtomicIsize;
pub(crate) type AtomicUsize = base::sync::atomic::AtomicUsize;
pub(crate) type AtomicPtr<T> = base::sync::atomic::AtomicPtr<T>;
pub(crate) type Mutex<T> = base::sync::Mutex<T>;

/// Starts a named thread. Its stack is as large as a main thread's usually is, since it runs the
/// user's destructors. Loom measures a stack in words.
pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let stack = if cfg!(ebbtide_loom) { 1 << 15 } else { 8 << 20 };
    base::thread::Builder::new().name(name.to_owned()).stack_size(stack).spawn(body).map(drop)
}

#[inline]
pub(crate) fn full_fence() {
    base::sync::atomic::fence(Ordering::SeqCst);
}

#[cfg(ebbtide_loom)]
pub(crate) use loom::cell::UnsafeCell;

/// `std`'s cell behind loom's interface.
#[cfg(not(ebbtide_loom))]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(ebbtide_loom))]
impl<T> UnsafeCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    #[inline]
    pub(crate) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        access(self.0.get())
    }
}

/// Declares a function that is `const`, except under loom, whose constructors are not.
macro_rules! const_fn {
    ($(#[$meta:meta])* $vis:vis fn $($rest:tt)*) => {
        #[cfg(not(ebbtide_loom))]
        $(#[$meta])* $vis const fn $($rest)*
        #[cfg(ebbtide_loom)]
        $(#[$meta])* $vis fn $($rest)*
    };
}
pub(crate) use const_fn;
