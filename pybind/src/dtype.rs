//! Dtypes and shapes.

use ebbtide::DType;
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyInt, PyList, PyString, PyTuple};
use smallvec::SmallVec;

use crate::error::invalid;
use crate::interpreter::{cached, call_python};
use crate::sizes;
use crate::thread_exit_guard::guard_this_thread;

pub(crate) const MAX_RANK: usize = 64;

pub(crate) type Shape = SmallVec<[usize; 4]>;

/// NumPy's dtypes, as far as they have been asked for.
static NUMPY_DTYPES: [PyOnceLock<Py<PyAny>>; DType::ALL.len()] = [const { PyOnceLock::new() }; _];

pub(crate) fn named(name: &str) -> Option<DType> {
    DType::ALL.iter().copied().find(|dtype| dtype.name() == name)
}

/// Anything that NumPy takes for a dtype.
pub(crate) fn extract(value: &Bound<'_, PyAny>) -> PyResult<DType> {
    // NumPy has one object for each of its native dtypes, so this finds most at once.
    let seen = |dtype: &DType| {
        NUMPY_DTYPES[*dtype as usize].get(value.py()).is_some_and(|it| it.is(value))
    };
    if let Some(dtype) = DType::ALL.iter().copied().find(seen) {
        return Ok(dtype);
    }
    let name = call_python!(value.py(), "ebbtide._host".dtype_name(value))?;
    let name = name.cast::<PyString>()?.to_str()?;
    let dtype =
        named(name).ok_or_else(|| PyTypeError::new_err(format!("there is no dtype {name}")))?;
    if dtype != DType::Bf16 {
        to_numpy(value.py(), dtype)?;
    }
    Ok(dtype)
}

pub(crate) fn to_numpy(py: Python<'_>, dtype: DType) -> PyResult<&Bound<'_, PyAny>> {
    cached(py, &NUMPY_DTYPES[dtype as usize], || {
        call_python!(py, "ebbtide._host".numpy_dtype(dtype.name()))
    })
}

/// NumPy's letter for the dtype's kind. It has none for bfloat16, and calls that raw bytes.
pub(crate) fn kind(dtype: DType) -> char {
    match dtype {
        DType::Bool => 'b',
        DType::Bf16 => 'V',
        _ => dtype.name().chars().next().unwrap_or('V'),
    }
}

/// An integer or a sequence of them. One may be -1 if `size` says how many elements there are.
pub(crate) fn shape(value: &Bound<'_, PyAny>, size: Option<usize>) -> PyResult<Shape> {
    if let Some(dim) = value.cast_exact::<PyInt>().ok().and_then(|it| it.extract().ok()) {
        return Ok(Shape::from_slice(&[dim]));
    }
    guard_this_thread();
    let is_sequence = value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>();
    let dims: Vec<i64> =
        match is_sequence || !value.is_instance_of::<PyInt>() && value.len().is_ok() {
            true => sizes::items(value, MAX_RANK, "a shape"),
            false => value.extract().map(|dim| vec![dim]),
        }
        .map_err(|cause| match cause.is_instance_of::<PyTypeError>(value.py()) {
            true => PyTypeError::new_err(format!(
                "a shape is an integer or a sequence of them, not {value:?}"
            )),
            false if !cause.is_instance_of::<PyOverflowError>(value.py()) => cause,
            false => invalid(value.py(), format!("the shape {value:?} overflows")),
        })?;
    let mut given = dims.iter().filter(|&&dim| dim != -1);
    let known =
        given.clone().try_fold(1usize, |product, &dim| product.checked_mul(dim.try_into().ok()?));
    let rest = size
        .filter(|_| given.by_ref().count() + 1 == dims.len())
        .and_then(|it| it.checked_div(known?));
    let dim = |&dim: &i64| if dim == -1 { rest } else { dim.try_into().ok() };
    let shape: Option<_> = dims.iter().map(dim).collect();
    shape.ok_or_else(|| invalid(value.py(), format!("the shape {dims:?} has a negative dimension")))
}
