//! The manager, to which any thread adds items, and from which a thread that may release them
//! collects.
//!
//! A thread that adds is a *producer*, and one that collects is a *collector*. Each producer has a
//! queue of its own, so producers share no lock and do not contend. A collector takes a lock to
//! move the items out of all the queues, and releases the items after it has unlocked.

use std::any::Any;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::sync::PoisonError;
use std::{fmt, mem};

use crate::queue_table::QueueTable;
use crate::signal::{Signal, Urgency};
use crate::sync::{Mutex, Ordering, const_fn, thread_local};

/// How items are released, and what a thread must hold to do so.
pub trait Release<T> {
    /// The proof that `collect` demands, such as PyO3's `Python<'a>`.
    type Context<'a>;

    /// Destroys one item.
    fn release(item: T, context: &Self::Context<'_>);

    /// The context for a last collect when the manager is dropped. Without one, items leak.
    fn context_on_drop<'a>() -> Option<Self::Context<'a>> {
        None
    }
}

/// Items are simply dropped, by any thread. The context is `()`.
#[derive(Debug)]
pub enum Anywhere {}

impl<T> Release<T> for Anywhere {
    type Context<'a> = ();

    #[inline]
    fn release(item: T, (): &()) {
        drop(item);
    }

    fn context_on_drop<'a>() -> Option<Self::Context<'a>> {
        Some(())
    }
}

/// A queue of items that wait to be released. See the [crate] documentation.
pub struct RefManager<T, R: Release<T> = Anywhere> {
    queues: QueueTable<T>,
    signal: Signal,
    collectors: Mutex<Collectors<T>>,
    release: PhantomData<fn() -> R>,
}

/// What the collectors share. Each queue allows one consumer at a time, which is the thread that
/// holds the lock around this. Producers never take that lock.
struct Collectors<T> {
    running: Vec<Running>,
    /// An empty buffer, kept so that collecting does not allocate.
    spare: Vec<T>,
    /// How many items the collects that have ended have released.
    released: u64,
}

/// A thread that is inside `collect`.
struct Running {
    thread: usize,
    /// A destructor that this thread ran has called `collect` too, so the outer call owes another
    /// round.
    again: bool,
}

/// The largest capacity that the spare buffer keeps between collects.
const SPARE_ITEMS: usize = 1 << 16;

/// A number that identifies this thread. No two threads get the same one, even across a fork, and
/// it can be read while the thread exits.
fn this_thread() -> usize {
    // This is `std`'s atomic and not the shim's, because it orders nothing. It only has to give
    // each caller a different number.
    #[allow(clippy::disallowed_types)]
    static THREADS: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
    thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Ordering::SeqCst));
    NUMBER.with(|number| *number)
}

impl<T, R: Release<T>> RefManager<T, R> {
    const_fn! {
        /// An empty manager. It can be a `static`.
        pub fn new() -> Self {
            Self {
                queues: QueueTable::new(),
                signal: Signal::new(),
                collectors: Mutex::new(Collectors { running: Vec::new(), spare: Vec::new(), released: 0 }),
                release: PhantomData,
            }
        }
    }

    /// Queues an item that should be released soon.
    #[inline]
    pub fn add(&self, item: T) {
        self.queues.push(item);
        self.signal.added(Urgency::Urgent);
    }

    /// Queues an item whose release can wait. It wakes nobody.
    #[inline]
    pub fn add_lazy(&self, item: T) {
        self.queues.push(item);
        self.signal.added(Urgency::Lazy);
    }

    /// Queues items that should be released soon. Together they weigh as much as one.
    pub fn add_all(&self, items: impl IntoIterator<Item = T>) {
        self.add_batch(items, Urgency::Urgent);
    }

    /// Queues items whose release can wait. Together they weigh as much as one.
    pub fn add_all_lazy(&self, items: impl IntoIterator<Item = T>) {
        self.add_batch(items, Urgency::Lazy);
    }

    fn add_batch(&self, items: impl IntoIterator<Item = T>, urgency: Urgency) {
        /// Signals even if the iterator panics half way.
        struct SignalOnDrop<'a> {
            signal: &'a Signal,
            urgency: Urgency,
        }
        impl Drop for SignalOnDrop<'_> {
            fn drop(&mut self) {
                self.signal.added(self.urgency);
            }
        }
        let mut guard = None;
        for item in items {
            self.queues.push(item);
            guard.get_or_insert_with(|| SignalOnDrop { signal: &self.signal, urgency });
        }
    }

    /// Whether the weight added since the last collect has reached the threshold.
    #[inline]
    pub fn should_collect(&self) -> bool {
        self.signal.is_due()
    }

    /// Collects if [`should_collect`](Self::should_collect), and returns the number released.
    #[inline]
    pub fn maybe_collect(&self, context: R::Context<'_>) -> usize {
        if self.should_collect() { self.collect(context) } else { 0 }
    }

    /// Releases every item added before the call that no other collect has taken, and what their
    /// destructors add in turn. Returns how many it released.
    ///
    /// Called by one of those destructors, it returns 0 and leaves the work to the outer call.
    ///
    /// # Panics
    /// Resumes the first panic of a destructor, after all other items have been released.
    pub fn collect(&self, context: R::Context<'_>) -> usize {
        match self.drain(&context) {
            (released, None) => released,
            (_, Some(payload)) => panic::resume_unwind(payload),
        }
    }

    /// Does the work of [`collect`](Self::collect). Returns how many items it released, and the
    /// first panic of a destructor.
    fn drain(&self, context: &R::Context<'_>) -> (usize, Option<Box<dyn Any + Send>>) {
        let _span = tracing::trace_span!("refmgr_collect").entered();
        let thread = this_thread();
        let mut collectors = self.lock();
        if let Some(outer) = collectors.running.iter_mut().find(|run| run.thread == thread) {
            outer.again = true;
            return (0, None);
        }
        collectors.running.push(Running { thread, again: false });
        let mut batch = mem::take(&mut collectors.spare);
        let mut released = 0;
        let mut first_panic = None;
        loop {
            self.signal.reset();
            // SAFETY: this thread holds the collectors' lock, which orders this call after every
            // earlier one.
            unsafe { self.queues.take_all(&mut batch) };
            drop(collectors);

            released += batch.len();
            let mut items = batch.drain(..);
            // After a panic, the iterator goes on from the next item.
            while let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| {
                items.by_ref().for_each(|item| R::release(item, context));
            })) {
                match first_panic {
                    None => first_panic = Some(payload),
                    Some(_) => drop_payload(payload),
                }
            }
            drop(items);

            // There is another round only if the destructors added items or called `collect`. Items
            // from other threads do not count, or busy producers could keep this thread here for
            // ever.
            let cascade = self.queues.has_own_items();
            collectors = self.lock();
            let ours = collectors.running.iter_mut().find(|run| run.thread == thread);
            if !(ours.is_some_and(|run| mem::take(&mut run.again)) | cascade) {
                break;
            }
        }
        collectors.running.retain(|run| run.thread != thread);
        batch.shrink_to(SPARE_ITEMS);
        collectors.spare = batch;
        collectors.released += released as u64;
        (released, first_panic)
    }

    /// How many items have been released so far, on any thread. A collect's items count once it
    /// ends, so their destructors have run.
    pub fn released(&self) -> u64 {
        self.lock().released
    }

    /// Sets the weight from which a collect is due. It is clamped to between 1 and 2²⁸. A collect
    /// that is due already stays due.
    pub fn set_threshold(&self, threshold: u32) {
        let _collectors = self.lock();
        self.signal.set_threshold(threshold);
    }

    /// Installs the function that is called when the first urgent item arrives after a collect, or
    /// at once if one is waiting. Returns false, changing nothing, if there is a hook already.
    ///
    /// The hook runs on the adding thread. It should only wake a thread that collects, and that
    /// thread may find that another was faster.
    #[must_use = "a second hook is not installed"]
    pub fn set_wake_hook(&self, hook: impl Fn() + Send + Sync + 'static) -> bool {
        self.signal.set_hook(Box::new(hook))
    }

    fn lock(&self) -> impl std::ops::DerefMut<Target = Collectors<T>> {
        self.collectors.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Drops a panic's payload. If its destructor panics too, the second payload is leaked.
pub(crate) fn drop_payload(payload: Box<dyn Any + Send>) {
    if let Err(another) = panic::catch_unwind(AssertUnwindSafe(|| drop(payload))) {
        mem::forget(another);
    }
}

impl<T, R: Release<T>> Drop for RefManager<T, R> {
    fn drop(&mut self) {
        if let Some(payload) = R::context_on_drop().and_then(|context| self.drain(&context).1) {
            drop_payload(payload);
        }
    }
}

impl<T, R: Release<T>> Default for RefManager<T, R> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T, R: Release<T>> fmt::Debug for RefManager<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RefManager").field("due", &self.should_collect()).finish_non_exhaustive()
    }
}
