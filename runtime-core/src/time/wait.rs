//! Blocking on points, with deadlines and interrupts.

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

crate::local!(HOOK: Cell<Option<*const Hook<'static>>> = Cell::new(None));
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

/// Asks this thread's interrupt hook, and returns how soon to ask again, if there is one.
pub fn check_interrupt() -> Result<Option<Duration>> {
    // The hook is out of its slot while it runs, since it may wait too.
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

/// Blocks until one of `points` has completed or its device is lost; at once if there are none.
///
/// In a callback or destructor, points that depend on the caller do not count, and the wait fails
/// with `WouldDeadlock` if all do.
pub fn wait_any(points: &[Point], deadline: Option<Instant>) -> Result<()> {
    wait_any_or(points, None, deadline)
}

/// Like [`wait_any`], but it also ends at `chance`, which may never come and so cannot save a wait
/// from being a deadlock.
pub fn wait_any_or(
    points: &[Point],
    chance: Option<&Point>,
    deadline: Option<Instant>,
) -> Result<()> {
    let settled = || points.iter().chain(chance).any(Point::is_settled);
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
    let result = sleep(targets.iter().chain(chance), deadline, &parker);
    let _ = PARKER.try_with(|kept| kept.set(Some(parker)));
    result
}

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
