//! The threads that run user code: callbacks, destructors and the wakers of async tasks.
//!
//! Such code may block for any time, even on a task that is queued after it. So a pool of fixed
//! size could deadlock, and threads are started on demand instead.
//!
//! Note [A free worker]: whenever tasks are queued, some worker is on its way to the queue. A
//! thread that queues a task, or that takes one and leaves others behind, makes sure of that by
//! waking or starting another worker. So a task that blocks delays no other.
//!
//! Note [Few threads]: by that rule alone, a burst of short tasks could start a thread for each. So
//! if several workers are running already, a new one *holds back*: it watches the queue, and joins
//! in only when no task has been taken for a while. The number of threads then follows the number
//! of blocked tasks, and not the size of a burst.
//!
//! Note [Refused threads]: the system may refuse to start a thread for a while. Every existing
//! worker may then be blocked on a task that is still queued, so someone else has to try again. The
//! *keeper* does, a thread that [`Workers::reserve`] starts for that purpose alone. So does any
//! thread that begins a wait in the meantime.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, mem};

use crate::contract::observer::MemoryObserver;
use crate::contract::{Result, catch_panic};
use crate::error;
use crate::support::process::{self, Generation, Queueing};
use crate::time::scope;
use crate::time::sync::{self, Condvar, Mutex, MutexGuard, Rank};

/// How many workers may sleep, waiting for tasks. The others exit.
const MAX_SLEEPING: usize = 4;
/// A new worker holds back if this many are running tasks. See Note [Few threads].
const STARTED_AT_ONCE: usize = 8;
/// The queue has stalled if no task is taken for this long.
const STALL: Duration = Duration::from_micros(500);
/// Replaces [`STALL`] while any thread is [`Queueing`] for an interpreter's lock, since a new
/// worker would only wait for that lock too.
const LONG_STALL: Duration = Duration::from_millis(50);
/// How soon a refused thread is tried again.
const RETRY: Duration = Duration::from_millis(10);

type Task = Box<dyn FnOnce() + Send>;

/// A set of threads, started on demand, that run callbacks and destructors. Each client has its
/// own. Clones share the threads, which exit once the last clone is dropped and no task is left.
#[derive(Clone)]
pub struct Workers(Arc<Handle>);

/// What the clones of a [`Workers`] share. The threads hold only the [`Shared`] inside it, so that
/// they do not prevent its drop, which tells them to exit.
struct Handle(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    /// Idle workers sleep on this.
    wake_sleeper: Condvar,
    /// The keeper sleeps on this until a thread is refused. See Note [Refused threads].
    wake_keeper: Condvar,
    generation: Generation,
    /// The client's observer. It is here because every future of a client can reach that client's
    /// workers, and needs the observer to explain an out-of-memory error.
    memory_observer: OnceLock<Arc<dyn MemoryObserver>>,
}

// An observer is only ever lent out immutably, so a panic cannot leave it half changed.
impl std::panic::RefUnwindSafe for Shared {}

#[derive(Default)]
struct State {
    tasks: VecDeque<Task>,
    /// How many workers are waiting on `wake_sleeper`.
    sleeping: usize,
    /// How many workers are running a task.
    running: usize,
    /// How many tasks have ever been taken from the queue, by which a stall is noticed.
    taken: u64,
    /// A worker has been woken or started, and has not yet looked at the queue.
    worker_coming: bool,
    /// The worker that is coming is one of the sleepers. The first of them to see this clears it.
    wake_one: bool,
    /// Idle workers exit instead of sleeping.
    retired: bool,
}

impl State {
    /// Whether tasks are queued, and no worker is on its way to them.
    fn needs_worker(&self) -> bool {
        !self.tasks.is_empty() && !self.worker_coming
    }
}

impl Workers {
    /// A set with no threads yet.
    pub fn new() -> Self {
        Self(Arc::new(Handle(Arc::new(Shared {
            state: Mutex::new(Rank::Workers, State::default()),
            wake_sleeper: Condvar::default(),
            wake_keeper: Condvar::default(),
            generation: Generation::current(),
            memory_observer: OnceLock::new(),
        }))))
    }

    /// Starts a first worker now, and a thread that retries whenever the system refuses another. So
    /// tasks still run if the process later reaches its limit on threads. Call it once, when a
    /// client is made.
    ///
    /// It fails with `Unavailable` if those threads cannot be started, and with `InvalidSetting` if
    /// `EBBTIDE_EXIT_WAIT` is neither true nor false; see [`NativeCall`](process::NativeCall).
    pub fn reserve(&self) -> Result<()> {
        process::read_exit_wait_switch()?;
        let shared = &self.0.0;
        let keeper = shared.clone();
        sync::spawn("ebbtide-keeper", move || keeper.retry_refused_threads())
            .and_then(|_| shared.wake_or_start_worker(shared.state.lock()))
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
        // If no thread can be started, the task stays queued. See Note [Refused threads].
        let _ = shared.wake_or_start_worker(state);
    }

    /// If tasks are waiting for a thread that the system refused, tries again to start one. If that
    /// is refused too, returns how soon to try next. See Note [Refused threads].
    pub(crate) fn retry(&self) -> Option<Duration> {
        if !sync::may_refuse_threads() {
            return None;
        }
        let shared = &self.0.0;
        let state = shared.state.lock();
        (state.needs_worker() && shared.wake_or_start_worker(state).is_err()).then_some(RETRY)
    }

    /// Makes idle threads exit now, without waiting for the last clone to be dropped. Call it when
    /// a client closes. Later tasks still run, on threads that exit when they are done.
    pub fn retire(&self) {
        self.0.0.retire();
    }

    /// For models, which cannot have that many threads: counts so many workers as running that a
    /// second real one has to hold back. See Note [Few threads].
    #[cfg(ebbtide_loom)]
    pub fn pretend_to_be_busy(&self) {
        self.0.0.state.lock().running += STARTED_AT_ONCE - 1;
    }

    /// The process that the threads belong to. Check it before taking a lock that a forked child
    /// may have inherited.
    #[inline]
    pub fn generation(&self) -> Generation {
        self.0.0.generation
    }

    /// Sets the memory observer of the client that these threads work for. Only the first call has
    /// an effect.
    pub fn set_memory_observer(&self, observer: Arc<dyn MemoryObserver>) {
        let _first = self.0.0.memory_observer.set(observer);
    }

    /// The observer that [`set_memory_observer`](Self::set_memory_observer) was given, if any.
    #[inline]
    pub fn memory_observer(&self) -> Option<&dyn MemoryObserver> {
        self.0.0.memory_observer.get().map(|observer| &**observer)
    }
}

impl Shared {
    /// Makes sure that a worker is on its way to the queue, and releases the lock. See
    /// Note [A free worker].
    fn wake_or_start_worker(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, State>,
    ) -> std::io::Result<()> {
        if mem::replace(&mut state.worker_coming, true) {
            return Ok(());
        }
        if state.sleeping > 0 {
            state.wake_one = true;
            drop(state);
            self.wake_sleeper.notify_one();
            return Ok(());
        }
        // The thread is started under the lock. Otherwise, if the start failed, another thread
        // could have seen `worker_coming` in the meantime and relied on it.
        let shared = self.clone();
        sync::spawn("ebbtide-worker", move || shared.work()).map(drop).inspect_err(|_| {
            state.worker_coming = false;
            self.wake_keeper.notify_one();
        })
    }

    /// The body of the keeper. See Note [Refused threads].
    fn retry_refused_threads(self: Arc<Self>) {
        let mut state = self.state.lock();
        loop {
            if state.needs_worker() {
                if self.wake_or_start_worker(state).is_err() {
                    sync::sleep(RETRY);
                }
                state = self.state.lock();
            } else if state.retired {
                return;
            } else {
                state = self.wake_keeper.wait(state, None);
            }
        }
    }

    /// Delays a new worker until it is needed or the queue is empty, and returns with the lock
    /// held. See Note [Few threads].
    fn hold_back(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        let mut stalled = Duration::ZERO;
        let stall_limit = || if Queueing::is_anyone() { LONG_STALL } else { STALL };
        while state.running >= STARTED_AT_ONCE && !state.tasks.is_empty() && stalled < stall_limit()
        {
            let taken = state.taken;
            drop(state);
            sync::sleep(STALL);
            state = self.state.lock();
            stalled = if state.taken == taken { stalled + STALL } else { Duration::ZERO };
        }
        state
    }

    /// The body of a worker.
    fn work(self: Arc<Self>) {
        let mut state = self.hold_back();
        state.worker_coming = false;
        loop {
            if let Some(task) = state.tasks.pop_front() {
                state.taken += 1;
                state.running += 1;
                if state.tasks.is_empty() {
                    drop(state);
                } else {
                    let _ = self.wake_or_start_worker(state);
                }
                if process::is_exiting() {
                    mem::forget(task);
                } else {
                    // A panic is ignored: the panic hook has printed it, and the task has no future
                    // to fail.
                    let _ = scope::as_task(None, || catch_panic(task));
                }
                state = self.state.lock();
                state.running -= 1;
            } else if state.retired || state.sleeping >= MAX_SLEEPING {
                return;
            } else {
                state.sleeping += 1;
                while !state.wake_one && !state.retired {
                    state = self.wake_sleeper.wait(state, None);
                }
                state.sleeping -= 1;
                if mem::take(&mut state.wake_one) {
                    state.worker_coming = false;
                }
            }
        }
    }

    fn retire(&self) {
        if self.generation.is_current() {
            self.state.lock().retired = true;
            self.wake_sleeper.notify_all();
            self.wake_keeper.notify_one();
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
