//! `ebbtide.Symbol`: a scalar of a graph that is known only during an execution. This module also
//! converts launch sizes that have symbols, and the scalars of a call.

use ebbtide::{GraphGrid, Grid, Scalar, ScalarParameter};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::error::invalid;
use crate::graph::Value;
use crate::{Any, launch, scalar};

/// A scalar of one `Graph` that is known only during an execution: one that the call gives, a
/// loop's index, or integer arithmetic on those with `+`, `-`, `*`, `//` and `%`.
#[pyclass(frozen, module = "ebbtide")]
pub(crate) struct Symbol(pub(crate) ebbtide::Symbol);

/// Converts a `Symbol` or an integer.
pub(crate) fn extract(value: Any<'_, '_>) -> PyResult<ebbtide::Symbol> {
    match value.cast::<Symbol>() {
        Ok(symbol) => Ok(symbol.get().0.clone()),
        Err(_) if value.is_instance_of::<Value>() => Err(PyTypeError::new_err(
            "expected an integer or a Symbol, not a Value; only `repeat_while` and `branch` can \
             follow a value on the device",
        )),
        Err(_) => Ok(value.extract::<i64>()?.into()),
    }
}

fn no_value() -> PyErr {
    PyTypeError::new_err("a Symbol has no value until its graph is executed")
}

#[pymethods]
impl Symbol {
    fn __add__(&self, other: Any<'_, '_>) -> PyResult<Self> {
        Ok(Self(&self.0 + extract(other)?))
    }

    fn __radd__(&self, other: Any<'_, '_>) -> PyResult<Self> {
        self.__add__(other)
    }

    fn __sub__(&self, other: Any<'_, '_>) -> PyResult<Self> {
        Ok(Self(&self.0 - extract(other)?))
    }

    fn __rsub__(&self, other: Any<'_, '_>) -> PyResult<Self> {
        Ok(Self(extract(other)? - &self.0))
    }

    fn __mul__(&self, other: Any<'_, '_>) -> PyResult<Self> {
        Ok(Self(&self.0 * extract(other)?))
    }

    fn __rmul__(&self, other: Any<'_, '_>) -> PyResult<Self> {
        self.__mul__(other)
    }

    fn __floordiv__(&self, other: Any<'_, '_>) -> PyResult<Self> {
        Ok(Self(&self.0 / extract(other)?))
    }

    fn __rfloordiv__(&self, other: Any<'_, '_>) -> PyResult<Self> {
        Ok(Self(extract(other)? / &self.0))
    }

    fn __mod__(&self, other: Any<'_, '_>) -> PyResult<Self> {
        Ok(Self(&self.0 % extract(other)?))
    }

    fn __rmod__(&self, other: Any<'_, '_>) -> PyResult<Self> {
        Ok(Self(extract(other)? % &self.0))
    }

    /// The lesser of this integer and `other`.
    fn min(&self, other: Any<'_, '_>) -> PyResult<Self> {
        Ok(Self(self.0.min(extract(other)?)))
    }

    /// The greater of this integer and `other`.
    fn max(&self, other: Any<'_, '_>) -> PyResult<Self> {
        Ok(Self(self.0.max(extract(other)?)))
    }

    /// The quotient, rounded up.
    fn div_ceil(&self, divisor: Any<'_, '_>) -> PyResult<Self> {
        Ok(Self(self.0.div_ceil(extract(divisor)?)))
    }

    /// Without this, `if symbol:` would always take its first arm.
    fn __bool__(&self) -> PyResult<bool> {
        Err(no_value())
    }

    /// Without this, `symbol == 0` would always be false.
    fn __eq__(&self, _other: Any<'_, '_>) -> PyResult<bool> {
        Err(no_value())
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

/// The size of a launch in a graph.
pub(crate) enum LaunchSize {
    Fixed(Grid),
    Varying(GraphGrid),
}

/// The counts of `grid`, if any of them is a symbol. The missing axes are 1.
fn varying_axes(grid: Any<'_, '_>) -> PyResult<Option<[ebbtide::Symbol; 3]>> {
    let counts = match grid.is_instance_of::<PyTuple>() || grid.is_instance_of::<PyList>() {
        true => grid.try_iter()?.take(4).collect::<PyResult<Vec<_>>>()?,
        false => vec![grid.clone()],
    };
    if !counts.iter().any(|count| count.is_instance_of::<Symbol>()) {
        return Ok(None);
    } else if counts.len() > 3 {
        return Err(invalid(grid.py(), format!("grid is one to three counts, not {grid:?}")));
    }
    let axis = |axis: usize| counts.get(axis).map_or_else(|| Ok(1.into()), extract);
    Ok(Some([axis(0)?, axis(1)?, axis(2)?]))
}

/// The size that a launch's keywords describe, of which `size` and `grid` may have symbols.
pub(crate) fn launch_size(
    py: Python<'_>,
    size: Option<Any<'_, '_>>,
    grid: Option<Any<'_, '_>>,
    block: Option<Any<'_, '_>>,
    shared_bytes: u32,
) -> PyResult<LaunchSize> {
    let items = size.and_then(|size| size.cast::<Symbol>().ok());
    let axes = grid.map(varying_axes).transpose()?.flatten();
    // The keywords are checked as those of any launch, with 1 in the place of symbols.
    let one = 1i64.into_pyobject(py)?.into_any();
    let size = if items.is_some() { Some(1) } else { size.map(|it| it.extract()).transpose()? };
    let grid = if axes.is_some() { Some(&one) } else { grid };
    let fixed = launch::grid(py, size, grid, block, shared_bytes)?;
    Ok(LaunchSize::Varying(match (fixed, items, axes) {
        (_, Some(items), _) => GraphGrid::Items(items.get().0.clone()),
        (Grid::Blocks { block, .. }, _, Some(grid)) => {
            GraphGrid::Blocks { grid, block, shared_bytes }
        }
        (_, _, Some(groups)) => GraphGrid::Groups(groups),
        _ => return Ok(LaunchSize::Fixed(fixed)),
    }))
}

/// Converts the scalars of a call of `executable`. The facade checks their number and bounds.
pub(crate) fn call_scalars(
    executable: &ebbtide::Executable,
    values: &[Bound<'_, PyAny>],
) -> PyResult<Vec<Scalar>> {
    let convert = |(index, value)| {
        let dtype = match executable.scalar_parameters().get(index) {
            Some(&ScalarParameter::Typed(dtype)) => dtype,
            Some(_) => ebbtide::DType::I64,
            None => return Ok(Scalar::new(false)),
        };
        scalar::extract(value, Some(dtype), || format!("scalar {index} of `{}`", executable.name()))
    };
    values.iter().enumerate().map(convert).collect()
}
