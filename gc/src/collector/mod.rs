//! The collector: batches garbage, then releases it by a policy.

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
    /// See [`batch::encode`].
    threshold: AtomicU64,
    options: Options,
    state: Mutex<State>,
    /// Ends the idle timer's sleep.
    flushed: Condvar,
    /// How often a destructor that a collector ran has added garbage here.
    cascades: AtomicU64,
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

    /// Whether an owner that nothing uses may be dropped by the thread that hands it over, as it
    /// is by default. Destructors never nest either way.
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
            cascades: AtomicU64::new(0),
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
        self.0.note_cascade();
    }

    /// Hands a closure over, past the batch, to be called when the policy would drop an owner.
    pub fn defer(&self, uses: Frontier, closure: impl FnOnce() + Send + 'static) {
        self.0.release_one(&self.0.policy.load(), Garbage::closure(closure, uses));
        self.0.note_cascade();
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
            let cascades = self.0.cascades.load(Ordering::SeqCst);
            self.flush();
            let horizon = self.0.state.lock().keys_made;
            while let Some(oldest) = self.0.oldest(horizon) {
                for point in oldest.after.iter().chain([&oldest.done]) {
                    wait_any(std::slice::from_ref(point), deadline)?;
                    if point.is_quarantined() {
                        return point.wait(deadline);
                    }
                }
            }
            if self.0.cascades.load(Ordering::SeqCst) == cascades {
                return Ok(());
            }
        }
    }

    /// Returns every block to its pool at once, tagged with its uses, whatever the policy. That is
    /// as safe, and lets an allocation wait for exactly the work that holds the memory.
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
            // Its stream may be the user's, and must not be dropped by the last release.
            self.0.policy.update(|_| Policy::Immediate);
        }
    }
}

impl fmt::Debug for Collector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Collector({})", self.kind())
    }
}
