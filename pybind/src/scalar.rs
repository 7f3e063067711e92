//! Converting Python and NumPy numbers to the facade's scalars, for a kernel's argument or the
//! value of a fill.

use std::cmp::Ordering;

use ebbtide::{Complex, DType, I4, Scalar, U4};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyFloat, PyInt};

use crate::error::{invalid, none_if_unfit};
use crate::host::{HostArray, numpy_scalar};

/// Whether `value` is one of Python's own numbers, which have no dtype. A subclass does not count,
/// since NumPy's `float64` is one.
pub(crate) fn is_builtin(value: &Bound<'_, PyAny>) -> bool {
    value.is_exact_instance_of::<PyFloat>()
        || value.is_exact_instance_of::<PyInt>()
        || value.is_exact_instance_of::<PyBool>()
        || value.is_exact_instance_of::<PyComplex>()
}

fn complex(value: &Bound<'_, PyAny>) -> PyResult<Complex<f64>> {
    match value.cast::<PyComplex>() {
        Ok(value) => Ok(Complex { re: value.real(), im: value.imag() }),
        Err(_) => Ok(Complex { re: value.extract()?, im: 0.0 }),
    }
}

/// Narrows `wide` to an `f32`, as a first step towards a float of 16 or 8 bits.
///
/// Rounding to nearest twice can differ from rounding once. So an inexact result is the neighbour
/// whose last bit is odd, which can never look like a tie to the second rounding.
fn round_to_odd(wide: f64) -> f32 {
    let nearest = wide as f32;
    match wide.partial_cmp(&nearest.into()) {
        Some(Ordering::Less) if nearest.to_bits() & 1 == 0 => nearest.next_down(),
        Some(Ordering::Greater) if nearest.to_bits() & 1 == 0 => nearest.next_up(),
        _ => nearest,
    }
}

/// Converts one of Python's own numbers to `dtype`. Returns `None` if the number is out of the
/// dtype's range, or of a higher kind, as a float is for an integer dtype.
fn convert(value: &Bound<'_, PyAny>, dtype: DType) -> Option<Scalar> {
    // A finite number that would become infinite is out of range.
    let narrow = |wide: f64| Some(wide as f32).filter(|it| it.is_finite() == wide.is_finite());
    let single = || narrow(value.extract().ok()?);
    // A float of 16 or 8 bits may also lack infinity, a sign or zero, and would give NaN for them.
    macro_rules! short_float {
        ($type:ident) => {{
            let wide: f64 = value.extract().ok()?;
            let short = ebbtide::$type::from_f32(round_to_odd(wide));
            let back = short.to_f32();
            let fits = back.is_finite() == wide.is_finite() && back.is_nan() == wide.is_nan();
            fits.then(|| Scalar::new(short))?
        }};
    }
    Some(match dtype {
        DType::Bool => Scalar::new(value.extract::<bool>().ok()?),
        DType::I8 => Scalar::new(value.extract::<i8>().ok()?),
        DType::I16 => Scalar::new(value.extract::<i16>().ok()?),
        DType::I32 => Scalar::new(value.extract::<i32>().ok()?),
        DType::I64 => Scalar::new(value.extract::<i64>().ok()?),
        DType::U8 => Scalar::new(value.extract::<u8>().ok()?),
        DType::U16 => Scalar::new(value.extract::<u16>().ok()?),
        DType::U32 => Scalar::new(value.extract::<u32>().ok()?),
        DType::U64 => Scalar::new(value.extract::<u64>().ok()?),
        DType::I4 => Scalar::new(I4::new(value.extract().ok()?)?),
        DType::U4 => Scalar::new(U4::new(value.extract().ok()?)?),
        DType::F8E3M4 => short_float!(F8E3M4),
        DType::F8E4M3 => short_float!(F8E4M3),
        DType::F8E4M3B11Fnuz => short_float!(F8E4M3B11Fnuz),
        DType::F8E4M3Fn => short_float!(F8E4M3Fn),
        DType::F8E4M3Fnuz => short_float!(F8E4M3Fnuz),
        DType::F8E5M2 => short_float!(F8E5M2),
        DType::F8E5M2Fnuz => short_float!(F8E5M2Fnuz),
        DType::F8E5M3Fnu => short_float!(F8E5M3Fnu),
        DType::F8E8M0Fnu => short_float!(F8E8M0Fnu),
        DType::F16 => short_float!(F16),
        DType::Bf16 => short_float!(Bf16),
        DType::F32 => Scalar::new(single()?),
        DType::F64 => Scalar::new(value.extract::<f64>().ok()?),
        DType::C64 => {
            let Complex { re, im } = complex(value).ok()?;
            Scalar::new(Complex { re: narrow(re)?, im: narrow(im)? })
        }
        DType::C128 => Scalar::new(complex(value).ok()?),
        _ => return None,
    })
}

/// Converts a number to a scalar. A NumPy scalar, or a NumPy array with no axis, keeps its dtype.
/// One of Python's own numbers takes the dtype `wanted`. `what` names the argument at the start of
/// an error.
#[inline]
pub(crate) fn extract(
    value: &Bound<'_, PyAny>,
    wanted: Option<DType>,
    what: impl Fn() -> String,
) -> PyResult<Scalar> {
    if is_builtin(value) {
        let refusal = |reason| invalid(value.py(), format!("{}: {reason}", what()));
        let Some(dtype) = wanted else {
            return Err(refusal(format!(
                "the kernel names no dtype for {value}; pass an array or a NumPy scalar"
            )));
        };
        return convert(value, dtype)
            .ok_or_else(|| refusal(format!("{value} does not fit {dtype}")));
    }
    if let Some(scalar) = numpy_scalar(value) {
        return Ok(scalar);
    }
    let host = value
        .hasattr("dtype")?
        .then(|| none_if_unfit(value.py(), HostArray::new(value, None, true)));
    let host = host.transpose()?.flatten().filter(|host| host.shape.is_empty());
    host.and_then(|host| Scalar::from_bytes(host.dtype, host.bytes())).ok_or_else(|| {
        let given = value.get_type();
        PyTypeError::new_err(format!("{}: expected a number on the host, not {given}", what()))
    })
}

/// Converts the value of a fill of an array of `dtype`.
pub(crate) fn of_fill(value: &Bound<'_, PyAny>, dtype: DType) -> PyResult<Scalar> {
    extract(value, Some(dtype), || "the value of a fill".to_owned())
}
