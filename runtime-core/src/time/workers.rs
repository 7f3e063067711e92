//! The threads that run user code.
//!
//! Note [A free worker]: while tasks are queued, some worker is on its way to the queue. Whoever
//! would break that, by queueing a task or by taking one, first wakes or starts another worker.
//! So a task that blocks delays no other.
//!
//! Note [Few threads]: beside several running workers, a new one first watches the queue, and joins
//! in only once that has stalled. So the number of threads follows the number of blocked tasks, and
//! not the size of a burst.
//!
//! Note [Refused threads]: the system may refuse a thread for a while. Then every worker may be
//! blocked on a task that is still queued, so two others try again: a keeper, which
//! [`Workers::reserve`] starts for nothing else, and any thread that begins to wait meanwhile.

use std::collections::VecDeque;
use std::mem::{self, ManuallyDrop};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, ops};

use crate::contract::observer::MemoryObserver;
use crate::contract::{Result, catch_panic};
use crate::error;
use crate::support::process::{self, Generation, Queueing};
use crate::time::scope;
use crate::time::sync::{self, Condvar, Mutex, MutexGuard, Rank};

/// How many workers may sleep, waiting for tasks. The others exit.
const KEPT: usize = 4;
/// How many workers start without delay. See Note [Few threads].
const EAGER: usize = 8;
/// The queue has stalled if no task is taken for this long.
const STALL: Duration = Duration::from_micros(500);
/// The same while a thread is [`Queueing`], since one more would only join that queue.
const LONG_STALL: Duration = Duration::from_millis(50);
/// How soon a refused thread is tried again.
const RETRY: Duration = Duration::from_millis(10);

type Task = Box<dyn FnOnce() + Send>;

/// Threads, started on demand, for callbacks and destructors. They exit with the last clone.
#[derive(Clone)]
pub struct Workers(Arc<Handle>);

/// What clones share. The threads hold only the inside, so they do not keep each other alive.
struct Handle(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    summons: Condvar,
    /// Wakes the keeper.
    refusal: Condvar,
    generation: Generation,
    /// It is kept here because every future of a client can reach that client's workers.
    memory_observer: OnceLock<Arc<dyn MemoryObserver>>,
}

// An observer is only ever lent out immutably, so a panic cannot leave it half changed.
impl std::panic::RefUnwindSafe for Shared {}

#[derive(Default)]
struct State {
    tasks: VecDeque<Task>,
    sleeping: usize,
    running: usize,
    /// How many tasks have been taken.
    taken: u64,
    /// A worker has been woken or started, and has not yet looked at the queue.
    summoned: bool,
    /// That worker is to be one of the sleepers.
    wake_one: bool,
    retired: bool,
}

impl State {
    /// Whether tasks are queued, and no worker is on its way to them.
    fn is_deserted(&self) -> bool {
        !self.tasks.is_empty() && !self.summoned
    }
}

impl Workers {
    /// A set with no threads yet.
    pub fn new() -> Self {
        Self(Arc::new(Handle(Arc::new(Shared {
            state: Mutex::new(Rank::Workers, State::default()),
            summons: Condvar::default(),
            refusal: Condvar::default(),
            generation: Generation::current(),
            memory_observer: OnceLock::new(),
        }))))
    }

    /// Starts a worker and the keeper now, so that tasks still run if the system later refuses more.
    #[doc(hidden)]
    pub fn reserve(&self) -> Result<()> {
        let shared = &self.0.0;
        let kept = shared.clone();
        sync::spawn("ebbtide-keeper", move || kept.keep())
            .and_then(|_| shared.summon(shared.state.lock()))
            .map_err(|cause| error!(Unavailable, "could not start a thread for callbacks: {cause}"))
    }

    /// Runs `task` soon, on a thread that holds no lock. This never waits for other work, so it
    /// may be called anywhere. In a forked child, and once the process exits, the task is leaked.
    pub fn spawn(&self, task: impl FnOnce() + Send + 'static) {
        let shared = &self.0.0;
        if !shared.generation.is_current() {
            return mem::forget(task);
        }
        let task = Box::new(task);
        let mut state = shared.state.lock();
        state.tasks.push_back(task);
        // See Note [Refused threads].
        let _ = shared.summon(state);
    }

    /// Tries again to start a thread that was refused, if there is one. Returns how soon to do so
    /// once more. See Note [Refused threads].
    pub(crate) fn retry(&self) -> Option<Duration> {
        if !sync::may_refuse_threads() {
            return None;
        }
        let shared = &self.0.0;
        let state = shared.state.lock();
        (state.is_deserted() && shared.summon(state).is_err()).then_some(RETRY)
    }

    /// Lets idle threads exit now, not with the last clone. Later tasks still run.
    #[doc(hidden)]
    pub fn retire(&self) {
        self.0.0.retire();
    }

    /// The process that the threads belong to.
    #[inline]
    #[doc(hidden)]
    pub fn generation(&self) -> Generation {
        self.0.0.generation
    }

    /// Names who keeps the accounts of the client that these threads work for. The first call counts.
    #[doc(hidden)]
    pub fn set_memory_observer(&self, observer: Arc<dyn MemoryObserver>) {
        let _first = self.0.0.memory_observer.set(observer);
    }

    /// Who keeps those accounts, if anyone does.
    #[inline]
    #[doc(hidden)]
    pub fn memory_observer(&self) -> Option<&dyn MemoryObserver> {
        self.0.0.memory_observer.get().map(|observer| &**observer)
    }
}

impl Shared {
    /// See Note [A free worker].
    fn summon(self: &Arc<Self>, mut state: MutexGuard<'_, State>) -> std::io::Result<()> {
        if mem::replace(&mut state.summoned, true) {
            return Ok(());
        }
        if state.sleeping > 0 {
            state.wake_one = true;
            drop(state);
            self.summons.notify_one();
            return Ok(());
        }
        // Under the lock, so that no worker can go to sleep on the strength of a failed start.
        let shared = self.clone();
        sync::spawn("ebbtide-worker", move || shared.work()).map(drop).inspect_err(|_| {
            state.summoned = false;
            self.refusal.notify_one();
        })
    }

    /// See Note [Refused threads].
    fn keep(self: Arc<Self>) {
        let mut state = self.state.lock();
        loop {
            if state.is_deserted() {
                if self.summon(state).is_err() {
                    sync::sleep(RETRY);
                }
                state = self.state.lock();
            } else if state.retired {
                return;
            } else {
                state = self.refusal.wait(state, None);
            }
        }
    }

    /// Takes the lock once a new worker is needed, or the queue is empty. See Note [Few threads].
    fn hold_back(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        let mut stalled = Duration::ZERO;
        let patience = || if Queueing::is_anyone() { LONG_STALL } else { STALL };
        while state.running >= EAGER && !state.tasks.is_empty() && stalled < patience() {
            let taken = state.taken;
            drop(state);
            sync::sleep(STALL);
            state = self.state.lock();
            stalled = if state.taken == taken { stalled + STALL } else { Duration::ZERO };
        }
        state
    }

    fn work(self: Arc<Self>) {
        let mut state = self.hold_back();
        state.summoned = false;
        loop {
            if let Some(task) = state.tasks.pop_front() {
                state.taken += 1;
                state.running += 1;
                if state.tasks.is_empty() {
                    drop(state);
                } else {
                    let _ = self.summon(state);
                }
                if process::is_exiting() {
                    mem::forget(task);
                } else {
                    // The panic hook has reported it, and nobody waits for a bare task.
                    let _ = scope::as_task(None, || catch_panic(task));
                }
                state = self.state.lock();
                state.running -= 1;
            } else if state.retired || state.sleeping >= KEPT {
                return;
            } else {
                state.sleeping += 1;
                while !state.wake_one && !state.retired {
                    state = self.summons.wait(state, None);
                }
                state.sleeping -= 1;
                if mem::take(&mut state.wake_one) {
                    state.summoned = false;
                }
            }
        }
    }

    fn retire(&self) {
        if self.generation.is_current() {
            self.state.lock().retired = true;
            self.summons.notify_all();
            self.refusal.notify_one();
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.retire();
    }
}

impl Default for Workers {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Workers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Workers")
    }
}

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

    /// Takes the value back.
    pub fn into_inner(self) -> T {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped or used again, and each field is moved out once.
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
        // SAFETY: the value is taken once, here.
        let value = unsafe { ManuallyDrop::take(&mut self.value) };
        if mem::needs_drop::<T>() {
            self.workers.spawn(move || drop(value));
        }
    }
}
