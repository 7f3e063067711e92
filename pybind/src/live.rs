//! A client's arrays or executables, as the very objects that the program holds.

use pyo3::prelude::*;
use pyo3::type_object::PyTypeCheck;
use pyo3::types::{PyDict, PyWeakrefReference};
use pyo3::{PyTraverseError, PyVisit};

use crate::interpreter::this_thread;

const SHARDS: u64 = 7;

/// Dicts whose keys are weak references, each with the `pop` that takes a dead one out. A thread adds to
/// one of them, so that threads seldom share a lock. Unlike a set, a dict is walked in the order that the
/// objects were made in, which is kind to the caches.
pub(crate) struct LiveObjects(Vec<Shard>);

/// One of the dicts that the objects are spread over.
struct Shard {
    /// Its keys are weak references to the objects. Its values mean nothing.
    dict: Py<PyDict>,
    /// The dict's `pop`. It is the callback of each weak reference, and so takes a dead one out.
    discard: Py<PyAny>,
}

impl LiveObjects {
    pub(crate) fn new(py: Python<'_>) -> PyResult<Self> {
        let shard = |_| {
            let dict = PyDict::new(py);
            Ok(Shard { discard: dict.getattr("pop")?.unbind(), dict: dict.unbind() })
        };
        (0..SHARDS).map(shard).collect::<PyResult<_>>().map(Self)
    }

    #[inline]
    pub(crate) fn add(&self, object: &Bound<'_, PyAny>) -> PyResult<()> {
        let Shard { dict, discard } = &self.0[(this_thread() % SHARDS) as usize];
        dict.bind(object.py()).set_item(PyWeakrefReference::new_with(object, discard)?, true)
    }

    pub(crate) fn select<'py, T: PyTypeCheck>(
        &self,
        py: Python<'py>,
        wanted: impl Fn(&Bound<'py, T>) -> bool,
    ) -> PyResult<Vec<Bound<'py, T>>> {
        let mut selected = Vec::new();
        for Shard { dict, .. } in &self.0 {
            // One step, so that other threads may go on changing the dict.
            let references = dict.bind(py).keys();
            for reference in references {
                selected
                    .extend(reference.cast::<PyWeakrefReference>()?.upgrade_as()?.filter(&wanted));
            }
        }
        Ok(selected)
    }

    pub(crate) fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0.iter().try_for_each(|it| visit.call(&it.dict).and_then(|()| visit.call(&it.discard)))
    }
}
