//! Blocking on points, with deadlines and interrupts.
//!
//! A blocking wait on a future or a point ends up in [`wait_any_or`]. It checks for a deadlock,
//! spins briefly, and then sleeps until a timeline wakes it.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::contract::Result;
use crate::ensure;
use crate::support::process;
use crate::time::scope::Waiting;
use crate::time::sync::{self, Condvar, Mutex, Rank};
use crate::time::{Notify, Point, Until, Watch};

/// How often a wait asks the interrupt hook.
const INTERRUPT_PERIOD: Duration = Duration::from_millis(5);

type Hook<'a> = dyn Fn() -> bool + 'a;

// The hook of the innermost `interruptible` on this thread.
crate::local!(HOOK: Cell<Option<*const Hook<'static>>> = Cell::new(None));
// Kept between waits, so that each does not allocate a new one.
crate::local!(PARKER: Cell<Option<Arc<Parker>>> = Cell::new(None));

/// Puts the previous hook back when dropped.
struct HookScope(Option<*const Hook<'static>>);

impl HookScope {
    fn replace(hook: Option<*const Hook<'static>>) -> Self {
        Self(HOOK.try_with(|slot| slot.replace(hook)).ok().flatten())
    }
}

impl Drop for HookScope {
    fn drop(&mut self) {
        let _ = HOOK.try_with(|slot| slot.set(self.0));
    }
}

/// Runs `body`, during which every wait of this thread asks `interrupted` every 5 ms and fails
/// with [`Interrupted`](crate::ErrorKind::Interrupted) once it says yes. That includes waits for
/// memory, for room in a stream and for a compiler.
pub fn interruptible<R>(interrupted: impl Fn() -> bool, body: impl FnOnce() -> R) -> R {
    let hook: *const Hook<'_> = &interrupted;
    // SAFETY: only the lifetime changes, and the scope removes the hook before it is dropped.
    let hook = unsafe { std::mem::transmute::<*const Hook<'_>, *const Hook<'static>>(hook) };
    let _scope = HookScope::replace(Some(hook));
    body()
}

/// Calls this thread's interrupt hook, and fails with `Interrupted` if that says to give up.
/// Otherwise it returns how soon to call again, or `None` if the thread has no hook. Code that
/// blocks by other means than [`wait_any`] calls this in its loop.
pub fn check_interrupt() -> Result<Option<Duration>> {
    // The hook is taken out of its slot while it runs, so that a wait inside it does not call it
    // again.
    let scope = HookScope::replace(None);
    let Some(hook) = scope.0 else { return Ok(None) };
    // SAFETY: `interruptible` is further up this stack and keeps the hook alive.
    ensure!(!unsafe { (*hook)() }, Interrupted, "the wait was interrupted; the work goes on");
    Ok(Some(INTERRUPT_PERIOD))
}

/// The moment `timeout` from now, or none if the clock cannot count that far.
pub fn deadline_after(timeout: Duration) -> Option<Instant> {
    Instant::now().checked_add(timeout)
}

/// What a waiting thread sleeps on. It may be woken late by an earlier wait's watch, so the thread
/// checks its points after each wake-up.
struct Parker {
    woken: Mutex<bool>,
    signal: Condvar,
}

impl Parker {
    fn park(&self, timeout: Option<Duration>) {
        let mut woken = self.woken.lock();
        if !*woken {
            woken = self.signal.wait(woken, timeout);
        }
        *woken = false;
    }
}

impl Notify for Parker {
    fn notify(self: Arc<Self>) {
        *self.woken.lock() = true;
        self.signal.notify_one();
    }
}

/// Withdraws a wait's registrations, however it ends.
struct Watches<'a>(SmallVec<[(&'a Point, Watch); 2]>);

impl Drop for Watches<'_> {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|(point, watch)| point.timeline().unwatch(watch));
    }
}

/// Blocks until one of `points` has completed or its device is lost. It returns at once if there
/// are no points.
///
/// It fails with `Timeout` at `deadline`, with `Interrupted` if the thread's [hook](interruptible)
/// says so, with `Forked` in a forked child, and with `Cancelled` if the process is exiting. Call
/// it under no lock.
///
/// In a callback or destructor, points that depend on the caller do not count, and the wait fails
/// with `WouldDeadlock` if all do.
pub fn wait_any(points: &[Point], deadline: Option<Instant>) -> Result<()> {
    wait_any_or(points, None, deadline)
}

/// Like [`wait_any`], but it also returns when the point `extra` settles. That point may never do
/// so, as with "the next time that memory is freed". So if all of `points` depend on the caller,
/// the wait is still a deadlock.
pub fn wait_any_or(
    points: &[Point],
    extra: Option<&Point>,
    deadline: Option<Instant>,
) -> Result<()> {
    let settled = || points.iter().chain(extra).any(Point::is_settled);
    if points.is_empty() || settled() {
        return Ok(());
    }
    sync::assert_unlocked();
    ensure!(!process::is_exiting(), Cancelled, "the process is exiting, and its work is given up");
    for point in points {
        point.timeline().workers().generation().check()?;
        point.timeline().hasten(point.tick());
    }
    let _span = tracing::trace_span!(target: "ebbtide", "wait").entered();
    let waiting = Waiting::begin(points)?;
    if deadline.is_none_or(|deadline| Instant::now() < deadline) && sync::spin_until(settled) {
        return Ok(());
    }

    let parker = PARKER.try_with(Cell::take).ok().flatten().unwrap_or_else(|| {
        Arc::new(Parker { woken: Mutex::new(Rank::Leaf, false), signal: Condvar::default() })
    });
    let targets = waiting.as_ref().map_or(points, |waiting| &waiting.targets);
    let result = sleep(targets.iter().chain(extra), deadline, &parker);
    let _ = PARKER.try_with(|kept| kept.set(Some(parker)));
    result
}

/// Sleeps until one of `points` settles, waking as needed for the deadline and the interrupt hook.
fn sleep<'a>(
    points: impl Iterator<Item = &'a Point> + Clone,
    deadline: Option<Instant>,
    parker: &Arc<Parker>,
) -> Result<()> {
    let mut watches = Watches(SmallVec::new());
    for point in points.clone() {
        match point.watch(Until::Settled, parker.clone()) {
            Some(watch) => watches.0.push((point, watch)),
            None => return Ok(()),
        }
    }
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let period = check_interrupt()?;
        // A point may be waiting for a task that has no thread. See Note [Refused threads].
        let retry = points.clone().filter_map(|point| point.timeline().workers().retry()).min();
        if left != Some(Duration::ZERO) {
            parker.park(left.into_iter().chain(period).chain(retry).min());
        }
        if points.clone().any(Point::is_settled) {
            return Ok(());
        }
        ensure!(left != Some(Duration::ZERO), Timeout, "the wait timed out; the work goes on");
    }
}
