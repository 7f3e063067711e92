//! The lists behind `live_arrays` and `live_executables`.
//!
//! The facade has such lists too, but of its own handles. Python's must return the very objects
//! that the program holds, so this module keeps a weak reference to each.

use pyo3::prelude::*;
use pyo3::type_object::PyTypeCheck;
use pyo3::types::{PyDict, PyWeakrefReference};
use pyo3::{PyTraverseError, PyVisit};

use crate::interpreter::this_thread;

const SHARDS: u64 = 7;

/// A collection of weak references, from which each removes itself when its object dies.
///
/// It is spread over several dicts, and a thread always adds to the same one, so that threads
/// without a GIL seldom share a dict's lock. They are dicts and not sets because a dict is walked
/// in the order in which the objects were made, which suits the processor's caches.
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

    /// The objects that are still alive and that `wanted` accepts.
    pub(crate) fn select<'py, T: PyTypeCheck>(
        &self,
        py: Python<'py>,
        wanted: impl Fn(&Bound<'py, T>) -> bool,
    ) -> PyResult<Vec<Bound<'py, T>>> {
        let mut selected = Vec::new();
        for Shard { dict, .. } in &self.0 {
            // `keys` copies the references in one step, so other threads may go on changing the
            // dict while this loop runs.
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
