//! The rules for using the interpreter: which threads may attach, how a wait detaches, and what
//! happens at exit and after a fork.
//!
//! A thread is *attached* while it may touch Python objects, which on a build with a GIL means that
//! it holds the GIL. A call from Python starts attached, and must detach for anything that may
//! block, which [`blocking`] does. A thread of the runtime starts detached, and uses [`attach`].
//!
//! Note [Interpreter exit]: a thread that attaches while the interpreter is shutting down may abort
//! the process. So the runtime's threads attach only after entering `GATE`, which counts the
//! threads inside. An `atexit` handler, [`before_exit`], closes the gate and waits a short time for
//! those threads to leave. One that is still inside after that is treated by Python like any daemon
//! thread, and `thread_exit_guard` keeps its end from aborting the process.

use std::cell::Cell;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{process, thread};

use ebbtide_refmgr::ShutdownGate;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::OrRaise;
use crate::thread_exit_guard::guard_this_thread;

/// How long the exit waits for callbacks and destructors that have already started.
const EXIT_GRACE: Duration = Duration::from_millis(500);

/// Admits threads to the interpreter until the exit begins. See Note [Interpreter exit].
static GATE: ShutdownGate = ShutdownGate::new();
/// The id of the process that imported the package, and the id of its main thread.
static FIRST_MAIN_THREAD: OnceLock<(u32, u64)> = OnceLock::new();

thread_local! {
    /// The cached answer of `is_main_thread`. In a forked child, the thread that forked becomes the
    /// main one, and `after_fork` records that here.
    static IS_MAIN: Cell<Option<bool>> = const { Cell::new(None) };
}

/// Whether the caller is Python's main thread, the only one that runs signal handlers.
#[inline]
pub(crate) fn is_main_thread() -> bool {
    IS_MAIN.get().unwrap_or_else(|| {
        let is_main = FIRST_MAIN_THREAD.get() == Some(&(process::id(), this_thread()));
        IS_MAIN.set(Some(is_main));
        is_main
    })
}

/// The calling thread's id, as `threading.get_ident` gives it.
#[inline]
#[allow(clippy::useless_conversion, reason = "it is narrower on Windows")]
pub(crate) fn this_thread() -> u64 {
    // SAFETY: the function has no preconditions. It does not even need an attached thread.
    unsafe { ffi::PyThread_get_thread_ident() }.into()
}

/// Records which thread is the main one. It runs at import, which may be on any thread.
pub(crate) fn note_main_thread(py: Python<'_>) -> PyResult<()> {
    let threading = py.import("threading")?;
    let main = threading.call_method0("main_thread")?;
    // Under gevent, `ident` is the id of a greenlet and not of a thread, so it is used only if the
    // caller is not the main thread itself.
    let is_main = main.is(threading.call_method0("current_thread")?);
    let ident = if is_main { this_thread() } else { main.getattr("ident")?.extract()? };
    let _first = FIRST_MAIN_THREAD.set((process::id(), ident));
    Ok(())
}

/// Whether the interpreter's exit has begun.
pub(crate) fn is_exiting() -> bool {
    GATE.enter().is_none()
}

/// Runs `body`, which may attach, and makes the exit wait briefly for it. Returns `None`, and does
/// not run `body`, if the exit has begun. See Note [Interpreter exit].
pub(crate) fn unless_exiting<R>(body: impl FnOnce() -> R) -> Option<R> {
    let _inside = GATE.enter()?;
    guard_this_thread();
    Some(body())
}

/// Runs `body` attached, from any thread. Returns `None`, and does not run `body`, if the exit has
/// begun.
pub(crate) fn attach<R>(body: impl FnOnce(Python<'_>) -> R) -> Option<R> {
    // Tell the runtime that this thread is only waiting for the GIL. It would otherwise take its
    // workers for blocked, and start more threads that would all wait for the GIL too.
    let queueing = ebbtide::Queueing::begin();
    let attached = |py: Python<'_>| {
        drop(queueing);
        body(py)
    };
    unless_exiting(|| {
        let _gil = Gil::take()?;
        Python::try_attach(attached)
    })?
}

/// Holds the GIL, whether or not the thread had it before.
///
/// PyO3 takes a thread for attached until PyO3 itself detaches it. But Python code under one of our
/// calls may reach jaxlib, which releases the GIL and then calls the plugin in this module.
struct Gil(ffi::PyGILState_STATE);

impl Gil {
    /// Returns `None` if the interpreter has gone. The caller must be within [`unless_exiting`], or
    /// be the main thread.
    fn take() -> Option<Self> {
        // SAFETY: any thread may ask whether there is an interpreter, and may attach to one whose
        // exit has not begun.
        unsafe { (ffi::Py_IsInitialized() != 0).then(|| Self(ffi::PyGILState_Ensure())) }
    }
}

impl Drop for Gil {
    fn drop(&mut self) {
        // SAFETY: this is only ever a local variable, so it undoes the thread's last `PyGILState_Ensure`.
        unsafe { ffi::PyGILState_Release(self.0) };
    }
}

/// The value of `cell`, which `make` supplies the first time.
///
/// `get_or_init` would hold a lock while `make` runs. That could hang, because `make` runs Python
/// code that may come back here, and because a fork may cut it off. So several threads may each
/// call `make`, and the first result wins.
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

/// `global!(py, "module".name)` is that attribute of that module. Each use of the macro looks it up
/// only once.
macro_rules! global {
    ($py:expr, $module:literal . $name:ident) => {{
        static CELL: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        $crate::interpreter::cached($py, &CELL, || $py.import($module)?.getattr(stringify!($name)))
    }};
}
pub(crate) use global;

/// `call_python!(py, "module".function(args))` calls a Python function, such as one of the
/// package's own or of NumPy. Python code is about to run under Rust frames, so it guards the
/// thread first.
macro_rules! call_python {
    ($py:expr, $module:literal . $name:ident ($($arg:expr),+)) => {{
        $crate::thread_exit_guard::guard_this_thread();
        $crate::interpreter::global!($py, $module.$name).and_then(|it| it.call1(($($arg,)+)))
    }};
}
pub(crate) use call_python;

/// Runs a call of the facade that may block, detached, and turns its error into an exception.
///
/// On the main thread, each wait inside `body` attaches every few milliseconds to run Python's
/// signal handlers. If a handler raises, as that of Ctrl-C does, the wait ends and this returns the
/// handler's exception.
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
        // This attaches without entering `GATE`. The main thread is the one that shuts the
        // interpreter down, so that cannot happen during this call.
        let interrupted = || {
            let raised = signalled.take().or_else(|| {
                let _gil = Gil::take()?;
                Python::try_attach(|py| py.check_signals().err())?
            });
            let stop = raised.is_some();
            signalled.set(raised);
            stop
        };
        (ebbtide::interruptible(interrupted, body), signalled.into_inner())
    });
    signalled.map_or_else(|| result.or_raise(py), Err)
}

/// The package's `atexit` handler. It stops the runtime's threads from attaching, waits a short
/// time for those that are attached, and releases the objects that are queued.
#[pyfunction]
pub(crate) fn before_exit(py: Python<'_>) {
    GATE.close();
    py.detach(|| {
        let deadline = Instant::now() + EXIT_GRACE;
        while !GATE.is_empty() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    });
    crate::garbage::collect_garbage(py);
}

/// Runs in a forked child, and forgets the parent's threads, which the child does not have.
#[pyfunction]
pub(crate) fn after_fork() {
    GATE.forget_occupants();
    IS_MAIN.set(Some(true));
    crate::garbage::forget_drainer();
}
