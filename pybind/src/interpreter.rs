//! The interpreter's rules: who attaches, how waits detach, and what happens at exit and fork.
//!
//! Note [Interpreter exit]: a thread that attaches while the interpreter ends may abort the process. So the
//! runtime's threads attach only through a door, which an `atexit` handler closes. One that is
//! still inside after a short grace is a daemon thread like any other, which `shield` sees to.

use std::cell::Cell;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{process, thread};

use ebbtide_refmgr::Door;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::OrRaise;
use crate::thread_exit_guard::guard_this_thread;

/// How long the exit waits for callbacks and destructors that have started.
const EXIT_GRACE: Duration = Duration::from_millis(500);

static DOOR: Door = Door::new();
/// The process that imported the package, and its main thread.
static FIRST_MAIN_THREAD: OnceLock<(u32, u64)> = OnceLock::new();

thread_local! {
    /// Whether this is the main thread, once that has been asked. A fork makes it so.
    static IS_MAIN: Cell<Option<bool>> = const { Cell::new(None) };
}

#[inline]
pub(crate) fn is_main_thread() -> bool {
    IS_MAIN.get().unwrap_or_else(|| {
        let is_main = FIRST_MAIN_THREAD.get() == Some(&(process::id(), this_thread()));
        IS_MAIN.set(Some(is_main));
        is_main
    })
}

#[inline]
#[allow(clippy::useless_conversion, reason = "it is narrower on Windows")]
pub(crate) fn this_thread() -> u64 {
    // SAFETY: it has no preconditions.
    unsafe { ffi::PyThread_get_thread_ident() }.into()
}

pub(crate) fn note_main_thread(py: Python<'_>) -> PyResult<()> {
    let threading = py.import("threading")?;
    let main = threading.call_method0("main_thread")?;
    // Under gevent, `ident` is a greenlet's.
    let is_main = main.is(threading.call_method0("current_thread")?);
    let ident = if is_main { this_thread() } else { main.getattr("ident")?.extract()? };
    let _first = FIRST_MAIN_THREAD.set((process::id(), ident));
    Ok(())
}

/// Whether the exit has begun.
pub(crate) fn is_exiting() -> bool {
    DOOR.enter().is_none()
}

/// Runs `body`, which may attach, unless the interpreter is ending. See Note [Interpreter exit].
pub(crate) fn unless_exiting<R>(body: impl FnOnce() -> R) -> Option<R> {
    let _inside = DOOR.enter()?;
    guard_this_thread();
    Some(body())
}

/// Runs `body` attached, unless the interpreter is ending.
pub(crate) fn attach<R>(body: impl FnOnce(Python<'_>) -> R) -> Option<R> {
    let queueing = ebbtide::Queueing::begin();
    let attached = |py: Python<'_>| {
        drop(queueing);
        body(py)
    };
    unless_exiting(|| Python::try_attach(attached))?
}

/// The value of `cell`. Unlike with `get_or_init`, `make` may lead back here, or be cut off by a fork.
#[inline]
pub(crate) fn cached<'a, 'py>(
    py: Python<'py>,
    cell: &'a PyOnceLock<Py<PyAny>>,
    make: impl FnOnce() -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<&'a Bound<'py, PyAny>> {
    if cell.get(py).is_none() {
        let _lost_a_race = cell.set(py, make()?.unbind());
    }
    Ok(cell.get(py).expect("it has been set").bind(py))
}

/// An attribute of a module, which is looked up once.
macro_rules! global {
    ($py:expr, $module:literal . $name:ident) => {{
        static CELL: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        $crate::interpreter::cached($py, &CELL, || $py.import($module)?.getattr(stringify!($name)))
    }};
}
pub(crate) use global;

/// Calls a function of one of the package's own modules, or of NumPy.
macro_rules! call_python {
    ($py:expr, $module:literal . $name:ident ($($arg:expr),+)) => {{
        $crate::thread_exit_guard::guard_this_thread();
        $crate::interpreter::global!($py, $module.$name).and_then(|it| it.call1(($($arg,)+)))
    }};
}
pub(crate) use call_python;

/// Runs a call that may block, detached. On the main thread its waits run signal handlers, and end
/// with the exception of one.
#[inline]
pub(crate) fn blocking<R: Send>(
    py: Python<'_>,
    body: impl FnOnce() -> ebbtide::Result<R> + Send,
) -> PyResult<R> {
    if !is_main_thread() {
        guard_this_thread();
        return py.detach(body).or_raise(py);
    }
    let (result, signalled) = py.detach(|| {
        let signalled = Cell::new(None);
        // The main thread is the one that ends the interpreter, so it needs no door.
        let interrupted = || {
            let raised =
                signalled.take().or_else(|| Python::try_attach(|py| py.check_signals().err())?);
            let stop = raised.is_some();
            signalled.set(raised);
            stop
        };
        (ebbtide::interruptible(interrupted, body), signalled.into_inner())
    });
    signalled.map_or_else(|| result.or_raise(py), Err)
}

/// Stops the runtime's threads from attaching.
#[pyfunction]
pub(crate) fn before_exit(py: Python<'_>) {
    DOOR.close();
    py.detach(|| {
        let deadline = Instant::now() + EXIT_GRACE;
        while !DOOR.is_empty() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    });
    crate::garbage::collect_garbage(py);
}

/// Forgets the threads that a forked child does not have.
#[pyfunction]
pub(crate) fn after_fork() {
    DOOR.forget_occupants();
    IS_MAIN.set(Some(true));
    crate::garbage::forget_drainer();
}
