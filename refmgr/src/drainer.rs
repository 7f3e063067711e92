//! A thread that collects while the program sleeps.

use std::panic::{self, AssertUnwindSafe};
use std::{io, ptr};

use crate::manager::drop_payload;
use crate::sync::{self, AtomicBool, AtomicPtr, Ordering, Thread, const_fn, full_fence};

/// A background thread that collects whenever a manager's wake hook wakes it, so that items are
/// released even while the program is idle. Waking it takes no lock, so a fork cannot catch one
/// held.
#[derive(Debug, Default)]
pub struct Drainer {
    started: AtomicBool,
    /// Set by `wake`, and cleared by the thread before it collects again.
    woken: AtomicBool,
    /// The handle by which the thread is unparked, or null while there is no thread. It is leaked,
    /// since `wake` may be using it at any time.
    thread: AtomicPtr<Thread>,
}

impl Drainer {
    const_fn! {
        /// A drainer with no thread yet. It can be a `static`.
        pub fn new() -> Self {
            let started = AtomicBool::new(false);
            let woken = AtomicBool::new(false);
            Self { started, woken, thread: AtomicPtr::new(ptr::null_mut()) }
        }
    }

    /// Starts the thread, unless it is running. The thread calls `collect` at once, and again after
    /// each [`wake`](Self::wake), and exits when `collect` returns false. If `collect` panics, the
    /// panic hook reports that and the thread goes on.
    pub fn start(
        &'static self,
        name: &str,
        mut collect: impl FnMut() -> bool + Send + 'static,
    ) -> io::Result<()> {
        if self.started.swap(true, Ordering::SeqCst) {
            return Ok(());
        }
        let serve = move || {
            self.thread.store(Box::into_raw(Box::new(sync::current())), Ordering::SeqCst);
            // This pairs with the fence in `wake`: either `wake` sees the handle and unparks this
            // thread, or this thread sees that `woken` is set.
            full_fence();
            while panic::catch_unwind(AssertUnwindSafe(&mut collect)).map_err(drop_payload)
                != Ok(false)
            {
                while !self.woken.swap(false, Ordering::SeqCst) {
                    sync::park();
                }
            }
            self.forget();
        };
        sync::spawn(name, serve).inspect_err(|_| self.started.store(false, Ordering::SeqCst))
    }

    /// Makes the thread collect again. Call it from the manager's wake hook.
    pub fn wake(&self) {
        self.woken.swap(true, Ordering::SeqCst);
        full_fence();
        // SAFETY: the pointer is null, or comes from a box that is never freed.
        if let Some(thread) = unsafe { self.thread.load(Ordering::SeqCst).as_ref() } {
            thread.unpark();
        }
    }

    /// Forgets the thread, so that [`start`](Self::start) starts another. Call it in a forked
    /// child, which does not have the parent's thread.
    pub fn forget(&self) {
        self.thread.store(ptr::null_mut(), Ordering::SeqCst);
        self.started.store(false, Ordering::SeqCst);
    }
}
