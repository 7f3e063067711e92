//! Showing the cycle collector an object that has been lent to the runtime.
//!
//! Note [Sole owner]: the reference is the runtime's, so a wrapper may report it only while nothing
//! else keeps it: no unfinished work, no export, and no call in progress. A collection traverses
//! more than once, and is safe only if the answer cannot turn from yes to no meanwhile. It cannot,
//! because each new use starts by taking a [`UseGuard`] while attached.

use std::sync::{Arc, Weak};

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::garbage::DeferredRef;

/// Keeps the lent object, if there is one, from being reported.
pub(crate) type UseGuard = Option<Arc<DeferredRef>>;

/// Shared by the wrappers of one buffer or kernel.
#[pyclass(frozen, module = "ebbtide._native")]
pub(crate) struct LentObject {
    object: Weak<DeferredRef>,
    /// Holds the runtime's object, and says whether that is alive and has no unfinished work.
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

    #[inline]
    pub(crate) fn begin_use(lent: &Option<Py<Self>>) -> UseGuard {
        lent.as_ref()?.get().object.upgrade()
    }
}

#[pymethods]
impl LentObject {
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        // In this order: a call issues its work before it gives up its use.
        if self.object.strong_count() == 1 && (self.is_idle)() {
            return visit.call(self.object.upgrade().as_deref().map(DeferredRef::get));
        }
        Ok(())
    }
}
