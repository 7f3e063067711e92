//! Releasing the Python objects that Rust code holds.
//!
//! Only a thread that is attached to the interpreter may lower a reference count, but the runtime
//! drops things on any thread, and a drop must never wait for the GIL. So dropping a
//! [`DeferredRef`] only puts its object in a lock-free queue. A thread of the package, the
//! *drainer*, then attaches and releases what is queued, and so does `collect_garbage`.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use ebbtide_refmgr::{Drainer, RefManager, Release};
use pyo3::prelude::*;

use crate::interpreter::{attach, global};
use crate::thread_exit_guard::guard_this_thread;

/// Tells the queue that an object can be released only by an attached thread.
enum Attached {}

impl Release<Py<PyAny>> for Attached {
    type Context<'a> = Python<'a>;

    fn release(object: Py<PyAny>, py: &Python<'_>) {
        object.drop_ref(*py);
    }
}

/// The objects that have been dropped and not yet released.
static GARBAGE: RefManager<Py<PyAny>, Attached> = RefManager::new();
static DRAINER: Drainer = Drainer::new();

/// A reference to a Python object that any thread may drop, attached or not. The object is released
/// soon afterwards.
pub(crate) struct DeferredRef(ManuallyDrop<Py<PyAny>>);

impl DeferredRef {
    pub(crate) fn new<T>(object: Bound<'_, T>) -> Self {
        Self(ManuallyDrop::new(object.into_any().unbind()))
    }

    pub(crate) fn shared<T>(object: Bound<'_, T>) -> Arc<Self> {
        Arc::new(Self::new(object))
    }

    pub(crate) fn get(&self) -> &Py<PyAny> {
        &self.0
    }

    /// Releases the object now, on a thread that is attached anyway, so that the drainer need not
    /// wake.
    pub(crate) fn release(self, py: Python<'_>) {
        // SAFETY: wrapping `self` in `ManuallyDrop` keeps its `drop` from running, so the reference
        // is taken only here.
        Attached::release(unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }, &py);
    }
}

impl Drop for DeferredRef {
    fn drop(&mut self) {
        // SAFETY: `drop` runs once, and nothing uses the field afterwards.
        GARBAGE.add(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

/// Starts the drainer, unless this process has one already.
pub(crate) fn start_drainer() -> std::io::Result<()> {
    let _first = GARBAGE.set_wake_hook(|| DRAINER.wake());
    DRAINER.start("ebbtide-release", || attach(|py| GARBAGE.collect(py)).is_some())
}

/// In a forked child, forgets the parent's drainer, so that the child's first client starts
/// another.
pub(crate) fn forget_drainer() {
    DRAINER.forget();
}

/// How many objects have been released so far, by the drainer or by any other thread.
pub(crate) fn released() -> u64 {
    GARBAGE.released()
}

/// Runs Python's cycle collector, for an allocation that is about to fail.
pub(crate) fn collect_cycles(py: Python<'_>) -> PyResult<()> {
    // The number of full collections so far. Generation 2 is the oldest.
    let runs = || {
        global!(py, "gc".get_stats)?.call0()?.get_item(2)?.get_item("collections")?.extract::<u64>()
    };
    collect_garbage(py);
    // While another collection is running its finalizers, `gc.collect()` returns at once and does
    // nothing. So ask again, for about a second at most, until the count has moved.
    for _ in 0..1000 {
        let before = runs()?;
        global!(py, "gc".collect)?.call0()?;
        if runs()? != before {
            break;
        }
        py.detach(|| std::thread::sleep(std::time::Duration::from_millis(1)));
    }
    Ok(())
}

/// Releases the Python objects that the runtime has finished with, and returns how many there were.
///
/// A thread of the package does this by itself within milliseconds. `Client.collect_garbage` does
/// more: it first waits until the runtime has finished with everything that was dropped.
#[pyfunction]
pub(crate) fn collect_garbage(py: Python<'_>) -> usize {
    guard_this_thread();
    crate::stack::collect(py);
    GARBAGE.collect(py)
}
