//! A client's arrays or executables, as the very objects that the program holds.

use pyo3::prelude::*;
use pyo3::type_object::PyTypeCheck;
use pyo3::types::{PyList, PySet, PyWeakrefReference};
use pyo3::{PyTraverseError, PyVisit};

use crate::interpreter::this_thread;

const SHARDS: u64 = 7;

/// Sets of weak references, each with the `discard` that takes a dead one out. A thread adds to one
/// of them, so that threads seldom share a set's lock.
pub(crate) struct Live(Vec<(Py<PySet>, Py<PyAny>)>);

impl Live {
    pub(crate) fn new(py: Python<'_>) -> PyResult<Self> {
        let shard = |_| {
            let set = PySet::empty(py)?;
            Ok((set.clone().unbind(), set.getattr("discard")?.unbind()))
        };
        (0..SHARDS).map(shard).collect::<PyResult<_>>().map(Self)
    }

    #[inline]
    pub(crate) fn add(&self, object: &Bound<'_, PyAny>) -> PyResult<()> {
        let (set, discard) = &self.0[(this_thread() % SHARDS) as usize];
        set.bind(object.py()).add(PyWeakrefReference::new_with(object, discard)?)
    }

    pub(crate) fn select<'py, T: PyTypeCheck>(
        &self,
        py: Python<'py>,
        wanted: impl Fn(&Bound<'py, T>) -> bool,
    ) -> PyResult<Vec<Bound<'py, T>>> {
        let mut selected = Vec::new();
        for (set, _) in &self.0 {
            // One step, so that other threads may go on changing the set.
            let references = py.get_type::<PyList>().call1((set,))?.cast_into::<PyList>()?;
            for reference in references {
                selected
                    .extend(reference.cast::<PyWeakrefReference>()?.upgrade_as()?.filter(&wanted));
            }
        }
        Ok(selected)
    }

    pub(crate) fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0
            .iter()
            .try_for_each(|(set, discard)| visit.call(set).and_then(|()| visit.call(discard)))
    }
}
