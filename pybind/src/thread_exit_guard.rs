//! The thread exit guard, which keeps the interpreter's exit from unwinding through Rust frames.
//!
//! Before 3.14, Python ends a daemon thread that wakes during its shutdown by calling
//! `pthread_exit`. In glibc that call unwinds the thread's stack, and a Rust frame on the stack
//! then aborts the process. Python code can run under any function of this crate, even under a
//! deallocation. So each thread that may run Python code under ours gets a glibc cleanup handler,
//! which parks the thread for good instead, as Python 3.14 does itself.
//!
//! The handler changes the state of threads that belong to the program, so it lives in this module
//! alone, `docs/python.md` describes it, and `EBBTIDE_THREAD_EXIT_GUARD=off` switches it off.

use std::sync::OnceLock;

use pyo3::prelude::*;

use crate::interpreter::global;

const SWITCH: &str = "EBBTIDE_THREAD_EXIT_GUARD";

/// What [`SWITCH`] said when the package was imported.
static IS_ON: OnceLock<bool> = OnceLock::new();

/// Reads the switch. The import calls this first, before anything can ask for a guard.
pub(crate) fn read_switch(py: Python<'_>) -> PyResult<()> {
    match ebbtide::is_switched_on(SWITCH) {
        Ok(is_on) => {
            let _first = IS_ON.set(is_on);
            Ok(())
        }
        // `or_raise` would settle whether this thread gets a guard, which is not known yet.
        Err(error) => {
            let class = global!(py, "ebbtide._errors".InvalidArgumentError)?;
            Err(PyErr::from_value(class.call1((error.to_string(),))?))
        }
    }
}

/// Gives the calling thread the cleanup handler, unless it has it or the guard is switched off.
/// Call this before anything that may run Python code. Only a thread's first call does any work.
///
/// With any other C library than glibc it does nothing, since a thread's end unwinds nothing there.
#[inline]
pub(crate) fn guard_this_thread() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    glibc::guard_this_thread();
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod glibc {
    use std::ffi::{c_int, c_void};
    use std::{ptr, thread};

    /// Room for glibc's `struct _pthread_cleanup_buffer`, one entry in a thread's list of handlers.
    type CleanupBuffer = [usize; 4];

    unsafe extern "C" {
        fn _pthread_cleanup_push(
            buffer: *mut CleanupBuffer,
            handler: extern "C" fn(*mut c_void),
            data: *mut c_void,
        );
        fn _pthread_cleanup_pop(buffer: *mut CleanupBuffer, run: c_int);
    }

    /// The cleanup handler. It never returns once the interpreter is exiting, and before that it
    /// lets the thread end as usual.
    extern "C" fn park_if_exiting(_: *mut c_void) {
        while crate::interpreter::is_exiting() {
            thread::park();
        }
    }

    /// Keeps the cleanup handler registered for one thread, until that thread ends.
    ///
    /// glibc runs a handler when the unwinding passes the address of its buffer. This buffer is on
    /// the heap and not on the stack, so the handler runs before any frame has been unwound.
    struct ThreadExitGuard(*mut CleanupBuffer);

    impl ThreadExitGuard {
        fn install() -> Self {
            let buffer = Box::into_raw(Box::default());
            // SAFETY: the buffer has the size of glibc's struct, and `drop` frees it only after
            // taking it off the thread's list.
            unsafe { _pthread_cleanup_push(buffer, park_if_exiting, ptr::null_mut()) };
            Self(buffer)
        }
    }

    impl Drop for ThreadExitGuard {
        fn drop(&mut self) {
            // SAFETY: handlers must be popped in reverse order. The guard is a thread-local, so the
            // thread is ending, and any handler that was pushed after this one has gone. The buffer
            // came from `Box::into_raw`, and glibc has no pointer to it after the pop.
            unsafe {
                _pthread_cleanup_pop(self.0, 0);
                drop(Box::from_raw(self.0));
            }
        }
    }

    #[inline]
    pub(super) fn guard_this_thread() {
        thread_local! {
            static GUARD: Option<ThreadExitGuard> =
                (super::IS_ON.get() == Some(&true)).then(ThreadExitGuard::install);
        }
        let _ = GUARD.try_with(|_| ());
    }
}
