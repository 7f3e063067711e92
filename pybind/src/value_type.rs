//! `ebbtide.ValueType`: the type of an input or output of an executable, or of a callback's operand
//! or result.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::dtype;
use crate::error::OrRaise;

/// A shape and a dtype, or the type of a token, which has no data and only orders work.
#[pyclass(frozen, eq, hash, module = "ebbtide")]
#[derive(PartialEq, Hash)]
pub(crate) struct ValueType(pub(crate) ebbtide::ValueType);

impl ValueType {
    /// The type of a `ValueType`, of a graph's `Value`, or of anything else with a `shape` and a
    /// `dtype`.
    pub(crate) fn of(value: &Bound<'_, PyAny>) -> PyResult<ebbtide::ValueType> {
        if let Ok(ours) = value.cast::<Self>() {
            return Ok(ours.get().0.clone());
        } else if let Ok(ours) = value.cast::<crate::graph::Value>() {
            return Ok(ours.get().0.value_type().clone());
        }
        match (value.getattr_opt("shape")?, value.getattr_opt("dtype")?) {
            (Some(shape), Some(dtype)) => Self::new(&shape, &dtype).map(|it| it.0),
            _ => Err(PyTypeError::new_err(format!(
                "expected an ebbtide.ValueType, or an object with a shape and a dtype, not {}",
                value.get_type()
            ))),
        }
    }

    pub(crate) fn tuple<'py>(
        py: Python<'py>,
        types: &[ebbtide::ValueType],
    ) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, types.iter().cloned().map(Self))
    }
}

#[pymethods]
impl ValueType {
    #[new]
    pub(crate) fn new(shape: &Bound<'_, PyAny>, dtype: &Bound<'_, PyAny>) -> PyResult<Self> {
        ebbtide::ValueType::new(dtype::extract(dtype)?, dtype::shape(shape, None)?)
            .map(Self)
            .or_raise(shape.py())
    }

    /// The type of a token. Where a token has to be passed as an array, that is an empty array of
    /// bools.
    #[staticmethod]
    fn token() -> Self {
        Self(ebbtide::ValueType::token())
    }

    /// Whether this is the type of a token.
    #[getter]
    fn is_token(&self) -> bool {
        self.0.is_token()
    }

    /// The dimensions, outermost first.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// The NumPy dtype of the elements.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        dtype::to_numpy(py, self.0.dtype()).cloned()
    }

    fn __repr__(&self) -> String {
        format!("ValueType({})", self.0)
    }
}
