//! Keeping threads out of a foreign runtime, such as an interpreter, that is shutting down.

use crate::sync::{AtomicUsize, Ordering, const_fn};

/// The state's low bit, which is set once the gate is closed.
const CLOSED: usize = 1;
/// What each thread inside the gate adds to the state.
const ONE_THREAD: usize = 2;

/// A gate that threads pass before they enter a foreign runtime, such as an interpreter. To end
/// that runtime safely, [`close`](Self::close) the gate and wait until it
/// [`is_empty`](Self::is_empty). It takes no lock, so a fork cannot catch one held.
#[derive(Debug, Default)]
pub struct ShutdownGate(AtomicUsize);

/// Counts a thread as inside a [`ShutdownGate`], until it is dropped.
#[derive(Debug)]
#[must_use]
pub struct GateGuard<'a>(&'a ShutdownGate);

impl ShutdownGate {
    const_fn! {
        /// An open gate. It can be a `static`.
        pub fn new() -> Self {
            Self(AtomicUsize::new(0))
        }
    }

    fn change(&self, change: impl FnMut(usize) -> Option<usize>) -> bool {
        self.0.fetch_update(Ordering::SeqCst, Ordering::SeqCst, change).is_ok()
    }

    /// Counts this thread as inside, or returns `None` if the gate has been closed.
    pub fn enter(&self) -> Option<GateGuard<'_>> {
        self.change(|state| (state & CLOSED == 0).then_some(state + ONE_THREAD))
            .then(|| GateGuard(self))
    }

    /// Makes every later [`enter`](Self::enter) fail. A gate cannot be opened again.
    pub fn close(&self) {
        self.0.fetch_or(CLOSED, Ordering::SeqCst);
    }

    /// Whether no thread is inside.
    pub fn is_empty(&self) -> bool {
        self.0.load(Ordering::SeqCst) < ONE_THREAD
    }

    /// Resets the count of threads inside. Call it in a forked child, which does not have the
    /// parent's other threads.
    pub fn forget_occupants(&self) {
        self.0.fetch_and(CLOSED, Ordering::SeqCst);
    }
}

impl Drop for GateGuard<'_> {
    fn drop(&mut self) {
        // The count may be zero already: the thread that forked may have been inside when
        // `forget_occupants` reset it.
        self.0.change(|state| state.checked_sub(ONE_THREAD));
    }
}
