//! The collector, which holds garbage until it is safe to release.
//!
//! Garbage first goes into a batch (`batch`), unless the threshold is zero. From there `release`
//! frees it at once or defers it, as the [`Policy`] says.

mod batch;
mod release;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbtide_runtime_core::sync::{AtomicU64, Condvar, Mutex, Ordering, Rank, Swap};
use ebbtide_runtime_core::{Frontier, Offloaded, Result, Workers, wait_any};

use self::batch::Batch;
use self::release::{Key, Outstanding};
use crate::{CollectorKind, Garbage, Policy, Threshold};

/// Releases garbage once no device work can use it. Dropping it flushes, and waits for nothing.
pub struct Collector(Arc<Shared>);

struct Shared {
    policy: Swap<Policy>,
    /// The threshold, as [`batch::encode`] gives it.
    threshold: AtomicU64,
    options: Options,
    state: Mutex<State>,
    /// A flush notifies this, to end the idle timer's sleep.
    flushed: Condvar,
    /// How often garbage was added from within a destructor that some collector ran. A wait starts
    /// again when this has changed.
    added_by_destructors: AtomicU64,
}

type Hook = Box<dyn Fn() + Send + Sync>;

struct Options {
    workers: Workers,
    idle_after: Duration,
    inline_destructors: bool,
    before_release: Option<Offloaded<Hook>>,
}

#[derive(Default)]
struct State {
    batch: Batch,
    /// See Note [Outstanding].
    outstanding: BTreeMap<Key, Outstanding>,
    keys_made: u64,
}

/// The options of a [`Collector`].
#[must_use]
pub struct CollectorBuilder {
    policy: Policy,
    threshold: Threshold,
    hook: Option<Hook>,
    options: Options,
}

impl CollectorBuilder {
    /// How much garbage to gather before releasing any. The default is none.
    pub fn threshold(mut self, threshold: Threshold) -> Self {
        self.threshold = threshold;
        self
    }

    /// The threads for destructors and the idle timer. The default is a set of its own.
    pub fn workers(mut self, workers: &Workers) -> Self {
        self.options.workers = workers.clone();
        self
    }

    /// How long after the last addition a batch under the threshold is released anyway: between
    /// this and twice this. The default is 10 ms.
    pub fn idle_after(mut self, idle: Duration) -> Self {
        self.options.idle_after = idle;
        self
    }

    /// Whether an owner that no work uses may be dropped by the thread that hands it over, which is
    /// the default. Otherwise a worker drops it. Either way, an owner that is handed over from
    /// within a destructor or callback goes to a worker, so destructors never nest.
    #[doc(hidden)]
    pub fn inline_destructors(mut self, inline: bool) -> Self {
        self.options.inline_destructors = inline;
        self
    }

    /// A function to call, under no lock, before each batch is released.
    pub fn before_release(mut self, hook: impl Fn() + Send + Sync + 'static) -> Self {
        self.hook = Some(Box::new(hook));
        self
    }

    /// Makes the collector.
    pub fn build(mut self) -> Collector {
        let workers = &self.options.workers;
        self.options.before_release = self.hook.map(|hook| Offloaded::new(hook, workers));
        Collector(Arc::new(Shared {
            policy: Swap::new(self.policy),
            threshold: AtomicU64::new(batch::encode(self.threshold)),
            options: self.options,
            state: Mutex::new(Rank::Collector, State::default()),
            flushed: Condvar::default(),
            added_by_destructors: AtomicU64::new(0),
        }))
    }
}

impl Collector {
    /// Starts to build a collector.
    pub fn builder(policy: Policy) -> CollectorBuilder {
        let options = Options {
            workers: Workers::new(),
            idle_after: Duration::from_millis(10),
            inline_destructors: true,
            before_release: None,
        };
        CollectorBuilder { policy, threshold: Threshold::Bytes(0), hook: None, options }
    }

    /// Hands garbage over. This never waits for a device.
    #[inline]
    pub fn add(&self, garbage: Garbage) {
        if self.0.threshold.load(Ordering::SeqCst) == 0 {
            self.0.before_release();
            self.0.release_one(&self.0.policy.load(), garbage);
        } else {
            self.0.gather(garbage);
        }
        self.0.note_if_from_destructor();
    }

    /// Has `closure` called once `uses` have completed, at the moment when the policy would drop an
    /// owner with those uses. It is never batched.
    pub fn defer(&self, uses: Frontier, closure: impl FnOnce() + Send + 'static) {
        self.0.release_one(&self.0.policy.load(), Garbage::closure(closure, uses));
        self.0.note_if_from_destructor();
    }

    /// Releases the batch now, whatever its size. This never waits for a device.
    pub fn flush(&self) {
        self.0.flush();
    }

    /// Flushes, then blocks until everything handed over has been released, along with what its
    /// destructors hand over in turn.
    ///
    /// It fails with `WouldDeadlock` in a destructor that it would have to wait for, and with
    /// `DeviceLost` if a lost device holds some of the garbage.
    pub fn wait(&self, deadline: Option<Instant>) -> Result<()> {
        loop {
            let added_by_destructors = self.0.added_by_destructors.load(Ordering::SeqCst);
            self.flush();
            // Garbage that other threads hand over after this point is not waited for.
            let horizon = self.0.state.lock().keys_made;
            while let Some(oldest) = self.0.oldest(horizon) {
                for point in oldest.after.iter().chain([&oldest.done]) {
                    wait_any(std::slice::from_ref(point), deadline)?;
                    if point.is_quarantined() {
                        return point.wait(deadline);
                    }
                }
            }
            if self.0.added_by_destructors.load(Ordering::SeqCst) == added_by_destructors {
                return Ok(());
            }
        }
    }

    /// Returns every block to its pool at once, tagged with its uses, whatever the policy. This is
    /// safe because the pool honours those uses. It lets an allocation that is short of memory wait
    /// for exactly the work that holds the memory.
    #[doc(hidden)]
    pub fn expedite(&self) -> Result<()> {
        self.flush();
        self.0.expedite()
    }

    /// Changes the policy and the threshold, and flushes.
    pub fn reconfigure(&self, policy: Policy, threshold: Threshold) {
        self.0.policy.update(|_| policy.clone());
        self.0.threshold.store(batch::encode(threshold), Ordering::SeqCst);
        self.flush();
    }

    /// Which collector this is at present.
    pub fn kind(&self) -> CollectorKind {
        self.0.policy.load().kind()
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        if self.0.options.workers.generation().is_current() {
            self.flush();
            // The policy may hold a stream of the user's. It is dropped now, because the last
            // deferred release could otherwise drop it on a thread that must not run user code.
            self.0.policy.update(|_| Policy::Immediate);
        }
    }
}

impl fmt::Debug for Collector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Collector({})", self.kind())
    }
}
