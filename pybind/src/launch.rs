//! Converting the grid, the scalars and the structs of a launch. `Kernel.launch` and
//! `Graph.launch` share these.

use ebbtide::{Grid, Kernel, Param, Scalar};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::{invalid, none_if_unfit};
use crate::host::numpy_scalar;
use crate::interpreter::call_python;
use crate::source::describe;
use crate::{dtype, scalar};

/// No kernel takes a larger struct, so a larger value is refused before it is copied.
const MAX_STRUCT_BYTES: usize = 64 << 10;

/// Reads one to three counts, and fills the missing axes with 1. `name` is the keyword, for the
/// error.
fn axes(name: &str, value: &Bound<'_, PyAny>) -> PyResult<[u32; 3]> {
    let given = none_if_unfit(value.py(), dtype::shape(value, None))?
        .filter(|it| (1..=3).contains(&it.len()));
    let count = |axis| u32::try_from(given.as_ref()?.get(axis).copied().unwrap_or(1)).ok();
    let all = || Some([count(0)?, count(1)?, count(2)?]);
    all().ok_or_else(|| {
        invalid(value.py(), format!("{name} is one to three counts below 2**32, not {value:?}"))
    })
}

/// The grid that a launch's keywords describe.
#[inline]
pub(crate) fn grid(
    py: Python<'_>,
    size: Option<i64>,
    grid: Option<&Bound<'_, PyAny>>,
    block: Option<&Bound<'_, PyAny>>,
    shared_bytes: u32,
) -> PyResult<Grid> {
    match (size, grid, block, shared_bytes) {
        (Some(size), None, None, 0) => (size.try_into().map(Grid::Items))
            .map_err(|_| invalid(py, format!("a launch cannot have {size} items"))),
        (None, Some(grid), None, 0) => axes("grid", grid).map(Grid::Groups),
        (None, Some(grid), Some(block), _) => Ok(Grid::Blocks {
            grid: axes("grid", grid)?,
            block: axes("block", block)?,
            shared_bytes,
        }),
        _ => Err(invalid(py, "a launch takes size, or grid, or grid with block and shared_bytes")),
    }
}

/// The bytes of `value`, if it is one of the things that stand for a struct: bytes, a NumPy
/// structured scalar, or a ctypes structure or union.
pub(crate) fn struct_bytes(value: &Bound<'_, PyAny>) -> PyResult<Option<Vec<u8>>> {
    if scalar::is_builtin(value) || numpy_scalar(value).is_some() {
        return Ok(None);
    }
    let bytes = call_python!(value.py(), "ebbtide._host".struct_bytes(value, MAX_STRUCT_BYTES))?;
    Ok(bytes.cast::<PyBytes>().ok().map(|bytes| bytes.as_bytes().to_vec()))
}

/// Like [`struct_bytes`], but `None` unless parameter `index` of `kernel` can take a struct.
#[inline]
pub(crate) fn struct_for(
    kernel: &Kernel,
    index: usize,
    value: &Bound<'_, PyAny>,
) -> PyResult<Option<Vec<u8>>> {
    match kernel.params().get(index) {
        Some(Param::Opaque(_)) => struct_bytes(value),
        _ => Ok(None),
    }
}

/// Converts argument `index` of `kernel` to a scalar, once the caller has found that it is no
/// array.
///
/// `array` is the name of the class that stands for an array in this launch, "Array" or "Value".
/// The error names it if the parameter needs one.
#[inline]
pub(crate) fn scalar(
    kernel: &Kernel,
    index: usize,
    value: &Bound<'_, PyAny>,
    array: &str,
) -> PyResult<Scalar> {
    let what = || format!("argument {index} of `{}`", kernel.name());
    match kernel.params().get(index) {
        Some(Param::Scalar(dtype)) => scalar::extract(value, Some(*dtype), what),
        Some(param @ Param::Array { .. }) => Err(PyTypeError::new_err(format!(
            "{} is {}, so it needs an ebbtide.{array}, not {}",
            what(),
            describe(param),
            value.get_type()
        ))),
        Some(Param::Opaque(size)) if *size > 16 => Err(PyTypeError::new_err(format!(
            "{} is a struct of {size} bytes, so it needs bytes, a NumPy structured scalar or a \
             ctypes structure, not {}",
            what(),
            value.get_type()
        ))),
        Some(_) => scalar::extract(value, None, what),
        // There are more arguments than parameters. Any scalar will do, since the facade refuses
        // the launch for its number of arguments.
        None => Ok(Scalar::new(false)),
    }
}

/// Converts argument `index` of a kernel whose parameters are not known yet. The value must carry
/// its own dtype.
pub(crate) fn typed_scalar(index: usize, value: &Bound<'_, PyAny>) -> PyResult<Scalar> {
    if scalar::is_builtin(value) {
        let message = format!(
            "argument {index}: a Source's parameters are not known until it is compiled, so \
             {value} needs a dtype; pass a NumPy scalar, such as numpy.float32({value})"
        );
        return Err(invalid(value.py(), message));
    }
    scalar::extract(value, None, || format!("argument {index}"))
}
