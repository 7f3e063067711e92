//! Python's objects in native hands. Any thread may drop one, and an attached one releases it.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use ebbtide_refmgr::{Drainer, RefManager, Release};
use pyo3::prelude::*;

use crate::interpreter::{attach, global};
use crate::thread_exit_guard::guard_this_thread;

enum Attached {}

impl Release<Py<PyAny>> for Attached {
    type Context<'a> = Python<'a>;

    fn release(object: Py<PyAny>, py: &Python<'_>) {
        object.drop_ref(*py);
    }
}

static GARBAGE: RefManager<Py<PyAny>, Attached> = RefManager::new();
static DRAINER: Drainer = Drainer::new();

/// A reference that needs no interpreter to drop.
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

    /// Releases it now, which spares the drainer a turn.
    pub(crate) fn release(self, py: Python<'_>) {
        // SAFETY: `self` is not dropped, so the reference is taken once.
        Attached::release(unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }, &py);
    }
}

impl Drop for DeferredRef {
    fn drop(&mut self) {
        // SAFETY: the reference is taken once, here.
        GARBAGE.add(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

/// Makes sure that this process has the thread that releases garbage while the program sleeps.
pub(crate) fn start_drainer() -> std::io::Result<()> {
    let _first = GARBAGE.set_wake_hook(|| DRAINER.wake());
    DRAINER.start("ebbtide-release", || attach(|py| GARBAGE.collect(py)).is_some())
}

pub(crate) fn forget_drainer() {
    DRAINER.forget();
}

/// Runs Python's cycle collector, for an allocation that is about to fail.
pub(crate) fn collect_cycles(py: Python<'_>) -> PyResult<()> {
    let runs = || {
        global!(py, "gc".get_stats)?.call0()?.get_item(2)?.get_item("collections")?.extract::<u64>()
    };
    collect_garbage(py);
    // While another collection is running its finalizers, a request for one does nothing.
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
/// A thread does this by itself within milliseconds. `Client.collect_garbage` also waits until the
/// runtime has finished with everything that was dropped.
#[pyfunction]
pub(crate) fn collect_garbage(py: Python<'_>) -> usize {
    guard_this_thread();
    crate::stack::collect(py);
    GARBAGE.collect(py)
}
