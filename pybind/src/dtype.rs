//! Converting dtypes between NumPy's and the facade's, and reading a shape from an argument.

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

/// The most dimensions that a shape may have, as in NumPy and in the runtime. Each way in checks it
/// before it reserves room for the dimensions.
pub(crate) const MAX_RANK: usize = 64;

pub(crate) type Shape = SmallVec<[usize; 4]>;

/// NumPy's dtype object for each `DType`. An entry is filled when it is first needed.
static NUMPY_DTYPES: [PyOnceLock<Py<PyAny>>; DType::ALL.len()] = [const { PyOnceLock::new() }; _];

/// The dtype with this name, such as "float32".
pub(crate) fn named(name: &str) -> Option<DType> {
    DType::ALL.iter().copied().find(|dtype| dtype.name() == name)
}

/// Reads a dtype from anything that NumPy takes for one.
pub(crate) fn extract(value: &Bound<'_, PyAny>) -> PyResult<DType> {
    // NumPy has a single object for each of its native dtypes, so comparing identities finds most
    // arguments without calling into Python.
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
    // Fill the entry, so that the next call can take the fast path. A dtype that NumPy lacks needs
    // `ml_dtypes`, which may not be installed.
    if kind(dtype) != 'V' {
        to_numpy(value.py(), dtype)?;
    }
    Ok(dtype)
}

/// Like [`extract`], for the dtype of a view. It refuses a foreign byte order.
pub(crate) fn for_view(value: &Bound<'_, PyAny>) -> PyResult<DType> {
    extract(&call_python!(value.py(), "ebbtide._host".view_dtype_name(value))?)
}

/// NumPy's dtype object for `dtype`.
pub(crate) fn to_numpy(py: Python<'_>, dtype: DType) -> PyResult<&Bound<'_, PyAny>> {
    cached(py, &NUMPY_DTYPES[dtype as usize], || {
        call_python!(py, "ebbtide._host".numpy_dtype(dtype.name()))
    })
}

/// NumPy's letter for the kind of `dtype`, such as 'f'. The dtypes that come from `ml_dtypes` have
/// 'V', for raw bytes.
pub(crate) fn kind(dtype: DType) -> char {
    match dtype {
        DType::Bool => 'b',
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => 'i',
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => 'u',
        DType::F16 | DType::F32 | DType::F64 => 'f',
        DType::C64 | DType::C128 => 'c',
        _ => 'V',
    }
}

/// Reads a shape from an integer or a sequence of integers.
///
/// If `size` gives the number of elements, one dimension may be -1, and is worked out from the
/// others.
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
    // What a -1 stands for, if there is exactly one and `size` is known.
    let rest = size
        .filter(|_| given.by_ref().count() + 1 == dims.len())
        .and_then(|it| it.checked_div(known?));
    if let (Some(size), Some(known), Some(rest)) = (size, known, rest)
        && known * rest != size
    {
        return Err(invalid(value.py(), format!("cannot reshape {size} elements to {dims:?}")));
    }
    let dim = |&dim: &i64| if dim == -1 { rest } else { dim.try_into().ok() };
    let shape: Option<_> = dims.iter().map(dim).collect();
    shape.ok_or_else(|| invalid(value.py(), format!("the shape {dims:?} has a negative dimension")))
}
