//! The locks, atomics and threads that Ebbtide's crates use for all shared state.
//!
//! They are normally thin wrappers over `std`'s. Under `--cfg ebbtide_loom` they become those of
//! the model checker loom, so that the real code can be run under every interleaving of its
//! threads. A backend is free to use other locks. With these, debug builds also check the order in
//! which it takes them; see [`Rank`].
//!
//! `Arc` and `Weak` are always `std`'s. Loom has no `Weak`, and Ebbtide does not rely on their
//! counts to order accesses to other data.
#![allow(clippy::disallowed_types, clippy::disallowed_methods)]

mod mutex;
#[cfg(feature = "parking-lot")]
pub mod parking;

use std::sync::Arc;
use std::time::{Duration, Instant};

#[cfg(ebbtide_loom)]
use loom as base;
#[cfg(not(ebbtide_loom))]
use std as base;

// Hidden because it is only there for the expansion of `local!` in other crates.
#[doc(hidden)]
pub use base::thread_local as base_thread_local;
pub use mutex::{Condvar, Mutex, MutexGuard, Rank, assert_unlocked};
pub use std::sync::atomic::Ordering;

/// An atomic flag.
pub type AtomicBool = base::sync::atomic::AtomicBool;
/// An atomic counter.
pub type AtomicU64 = base::sync::atomic::AtomicU64;
/// A thread that [`spawn`] started.
pub type JoinHandle = base::thread::JoinHandle<()>;

/// Declares a thread-local with a constant initial value, as in `local!(DEPTH: Cell<u32> =
/// Cell::new(0))`. Unlike one of `std`'s, it has a separate value for each thread of a loom model.
#[macro_export]
#[cfg(not(ebbtide_loom))]
macro_rules! local {
    ($name:ident: $type:ty = $value:expr) => {
        $crate::sync::base_thread_local!(static $name: $type = const { $value });
    };
}

/// Declares a thread-local of loom's, whose macro does not accept a `const` block.
#[macro_export]
#[cfg(ebbtide_loom)]
macro_rules! local {
    ($name:ident: $type:ty = $value:expr) => {
        $crate::sync::base_thread_local!(static $name: $type = $value);
    };
}

/// Starts a named thread. Its stack is as large as a main thread's usually is, since it may run the
/// user's code, an interpreter or a compiler.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle> {
    #[cfg(ebbtide_loom)]
    if let Some(left @ 1..) = REFUSALS.get() {
        REFUSALS.set(Some(left - 1));
        return Err(std::io::ErrorKind::WouldBlock.into());
    }
    // Loom measures a stack in words and not in bytes, and its default is too small for the engine.
    let stack = if cfg!(ebbtide_loom) { 1 << 15 } else { 8 << 20 };
    base::thread::Builder::new().name(name.to_owned()).stack_size(stack).spawn(body)
}

// How many more calls of `spawn` are to fail, or `None` in a model that refuses no thread. All the
// threads of a model run on one real thread, so they share this.
#[cfg(ebbtide_loom)]
std::thread_local!(static REFUSALS: std::cell::Cell<Option<u32>> = Default::default());

/// Makes the model's next `count` calls of [`spawn`] fail.
#[cfg(ebbtide_loom)]
pub fn refuse_threads(count: u32) {
    REFUSALS.set(Some(count));
}

/// Whether [`spawn`] can fail. It is false only in a model that refuses no thread, which then need
/// not explore the schedules of retrying.
pub(crate) fn may_refuse_threads() -> bool {
    cfg_select! {
        ebbtide_loom => REFUSALS.get().is_some(),
        _ => true,
    }
}

/// Checks `body` under every schedule with up to `preemptions` forced switches between threads. It
/// ignores loom's environment variables that cap the time or the number of schedules, because on
/// reaching such a cap loom would stop early and pass.
#[cfg(ebbtide_loom)]
pub fn model(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.max_duration = None;
    builder.max_permutations = None;
    builder.checkpoint_file = None;
    // Exceeding this cap panics, so it cannot make a model pass.
    builder.max_branches = 20_000;
    builder.preemption_bound = Some(preemptions);
    // The first thread's own stack is too small for unoptimised code, and cannot be set.
    builder.check(move || {
        REFUSALS.set(None);
        stacker::grow(256 << 10, &body);
    });
}

/// Pauses a loop that polls. In a model, which has no clock, it yields to the other threads.
pub fn sleep(pause: Duration) {
    if cfg!(ebbtide_loom) { base::thread::yield_now() } else { std::thread::sleep(pause) }
}

/// Goes between a `SeqCst` write and a `SeqCst` read whose order matters. Hardware needs nothing
/// more there, but loom weakens both accesses to `AcqRel` and honours only a fence.
#[inline]
pub(crate) fn order_seq_cst() {
    #[cfg(ebbtide_loom)]
    loom::sync::atomic::fence(Ordering::SeqCst);
}

/// Raises `atomic` to at least `to`, with `SeqCst` ordering. Use it instead of `fetch_max`.
///
/// ThreadSanitizer does not understand `fetch_max`, and would report races on all the data that it
/// orders, even in users' programs. So this is a loop of compare-and-swap. Models do use
/// `fetch_max`, since one step has fewer schedules.
#[inline]
pub fn raise(atomic: &AtomicU64, to: u64) {
    #[cfg(not(ebbtide_loom))]
    atomic.update(Ordering::SeqCst, Ordering::SeqCst, |now| now.max(to));
    #[cfg(ebbtide_loom)]
    atomic.fetch_max(to, Ordering::SeqCst);
}

/// Lowers `atomic` to at most `to`. It replaces `fetch_min`, for the reason that [`raise`] gives.
#[inline]
pub(crate) fn lower(atomic: &AtomicU64, to: u64) {
    #[cfg(not(ebbtide_loom))]
    atomic.update(Ordering::SeqCst, Ordering::SeqCst, |now| now.min(to));
    #[cfg(ebbtide_loom)]
    atomic.fetch_min(to, Ordering::SeqCst);
}

/// The longest that a thread spins before it sleeps.
const SPIN: Duration = Duration::from_micros(50);

/// Polls `ready` for up to 50 µs, which is less than sleeping and waking costs, and returns its
/// last answer. It yields between short bursts, since the awaited thread may need this core.
#[inline]
pub fn spin_until(mut ready: impl FnMut() -> bool) -> bool {
    if cfg!(ebbtide_loom) {
        return ready();
    }
    let mut start = None;
    loop {
        for _ in 0..64 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() >= SPIN {
            return false;
        }
        std::thread::yield_now();
    }
}

/// A value that hot paths read without a lock and that is replaced as a whole.
#[derive(Debug)]
pub struct Swap<T>(
    #[cfg(not(ebbtide_loom))] arc_swap::ArcSwap<T>,
    #[cfg(ebbtide_loom)] loom::sync::Mutex<Arc<T>>,
);

#[cfg(not(ebbtide_loom))]
impl<T> Swap<T> {
    /// Holds `value`.
    pub fn new(value: T) -> Self {
        Self(arc_swap::ArcSwap::from_pointee(value))
    }

    /// The current value, for brief use.
    #[inline]
    pub fn load(&self) -> impl std::ops::Deref<Target = Arc<T>> + use<T> {
        self.0.load()
    }

    /// Replaces the value with what `change` makes of it. If updates race, `change` may run more
    /// than once.
    pub fn update(&self, change: impl Fn(&T) -> T) {
        self.0.rcu(|old| change(old));
    }
}

#[cfg(ebbtide_loom)]
#[allow(missing_docs)]
impl<T> Swap<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(Arc::new(value)))
    }

    pub fn load(&self) -> impl std::ops::Deref<Target = Arc<T>> + use<T> {
        Box::new(self.0.lock().unwrap().clone())
    }

    pub fn update(&self, change: impl Fn(&T) -> T) {
        let mut slot = self.0.lock().unwrap();
        let new = Arc::new(change(&slot));
        let old = std::mem::replace(&mut *slot, new);
        drop((slot, old));
    }
}

/// Keeps a value off the cache lines of its neighbours, so that threads which write them do not
/// slow each other down.
#[derive(Debug, Default)]
#[repr(align(64))]
pub struct Padded<T>(pub T);

impl<T> std::ops::Deref for Padded<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}
