//! Showing Python's cycle collector an object that has been lent to the runtime.
//!
//! The runtime keeps some Python objects alive: the NumPy array whose memory an array aliases, the
//! function behind a kernel, and the callbacks of an executable. Such an object may refer back to
//! its *wrapper*, the `Array`, `Kernel` or `LoadedExecutable`. The collector can free that cycle
//! only if the wrapper reports the reference as its own, in `__traverse__`.
//!
//! Note [Sole owner]: the reference really belongs to the runtime. So a wrapper may report it only
//! while the wrapper is all that keeps it: there must be no unfinished work, no export and no call
//! in progress. Otherwise the collector would finalize an object that is still in use. One
//! collection traverses an object more than once, and is safe only if the answer cannot turn from
//! yes to no between those traversals. It cannot, because each new use starts by taking a
//! [`UseGuard`] while attached, and no other thread is attached during a traversal.

use std::sync::{Arc, Weak};

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::garbage::DeferredRef;

/// While this exists, the lent object is not reported to the cycle collector. It is `None` if there
/// is no such object.
pub(crate) type UseGuard = Option<Arc<DeferredRef>>;

/// Stands for a lent object in the eyes of the cycle collector. All the wrappers of one buffer,
/// kernel or executable share one, so the reference is reported only once.
#[pyclass(frozen, module = "ebbtide._native")]
pub(crate) struct LentObject {
    /// The runtime holds one strong reference. Each further one is a [`UseGuard`].
    object: Weak<DeferredRef>,
    /// Says whether the runtime's array, kernel or executable is alive and has no unfinished work.
    /// The closure holds a handle to it.
    is_idle: Box<dyn Fn() -> bool + Send + Sync>,
}

impl LentObject {
    pub(crate) fn new(
        py: Python<'_>,
        object: &Arc<DeferredRef>,
        is_idle: impl Fn() -> bool + Send + Sync + 'static,
    ) -> PyResult<Py<Self>> {
        Py::new(py, Self { object: Arc::downgrade(object), is_idle: Box::new(is_idle) })
    }

    /// Marks the lent object, if there is one, as in use until the result is dropped. The caller
    /// must be attached.
    #[inline]
    pub(crate) fn begin_use(lent: &Option<Py<Self>>) -> UseGuard {
        lent.as_ref()?.get().object.upgrade()
    }
}

#[pymethods]
impl LentObject {
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        // The count must be checked before `is_idle`. A call issues its work before it drops its
        // guard, so if no guard is left, `is_idle` sees that work.
        if self.object.strong_count() == 1 && (self.is_idle)() {
            return visit.call(self.object.upgrade().as_deref().map(DeferredRef::get));
        }
        Ok(())
    }
}
