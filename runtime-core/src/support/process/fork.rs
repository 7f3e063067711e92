//! Telling a forked child from the process that made an object.
//!
//! A child of `fork` has a copy of its parent's memory, but only the thread that forked. Work that
//! other threads were doing never ends there, and the locks that they held are never released. So a
//! handle records the [`Generation`] that made it, and checks that before it takes any lock.

// The parent module says why these are `std`'s atomics.
#![allow(clippy::disallowed_types)]

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use super::exit_hook;
use crate::contract::Result;
use crate::ensure;

/// How many forks lie between the process that installed the handlers and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Whether [`install_handlers`] has run.
static INSTALLED: AtomicBool = AtomicBool::new(false);

/// Installs the fork handler and the exit hook.
///
/// Threads that race here install them twice, which is harmless. A `Once` would prevent that, but a
/// fork could catch it half way and leave the child waiting for ever.
#[cold]
fn install_handlers() {
    // SAFETY: the handler only writes atomics, which is allowed in a newly forked child.
    #[cfg(unix)]
    unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
    }
    exit_hook::register();
    INSTALLED.store(true, Ordering::SeqCst);
}

/// The fork handler.
#[cfg(unix)]
extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::SeqCst);
    exit_hook::forget_native_calls();
    super::queueing::forget_waiters();
}

/// Identifies the process that made an object, to tell it from that process's forks.
#[derive(Clone, Copy, Debug)]
pub struct Generation(u32);

impl Generation {
    /// The generation of the running process. The first call installs the fork and exit handlers.
    #[inline]
    pub fn current() -> Self {
        if !INSTALLED.load(Ordering::SeqCst) {
            install_handlers();
        }
        Self(FORKS.load(Ordering::SeqCst))
    }

    /// Whether this is still the process that the generation was taken in. It is false in a forked
    /// child.
    #[inline]
    pub fn is_current(self) -> bool {
        // Relaxed is enough, and pairs with nothing: the count changes only while a new child has a
        // single thread, and starting a thread orders that before all that the thread does.
        self.0 == FORKS.load(Ordering::Relaxed)
    }

    /// Fails with `Forked` in a forked child.
    #[inline]
    pub fn check(self) -> Result<()> {
        ensure!(
            self.is_current(),
            Forked,
            "this handle was inherited through fork() and works only in the parent process; \
             create a new client in the child"
        );
        Ok(())
    }
}

/// A value that a forked child can neither use nor drop, since the threads behind it are gone and
/// its locks may be held for ever. The child leaks it.
#[derive(Debug)]
pub struct Uninherited<T> {
    value: ManuallyDrop<T>,
    generation: Generation,
}

impl<T> Uninherited<T> {
    /// Ties `value` to this process.
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), generation: Generation::current() }
    }

    /// The value, or a `Forked` error in a forked child.
    #[inline]
    pub fn get(&self) -> Result<&T> {
        self.generation.check().map(|()| &*self.value)
    }
}

impl<T> Drop for Uninherited<T> {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // SAFETY: the value is dropped once, here.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}
