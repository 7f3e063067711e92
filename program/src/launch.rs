//! The rules for the arguments of a kernel's launch.
//!
//! A graph's launch nodes are checked with these functions when the graph is planned, and a launch
//! on a stream when it is issued. So both accept the same arguments, and refuse the others in the
//! same words. A launch on a stream is a hot path, which is why the functions are inlined.

use std::fmt;

use ebbtide_runtime_core::contract::by_value;
use ebbtide_runtime_core::kernel::MAX_PARAMS;
use ebbtide_runtime_core::{ensure, error};

use crate::{Access, DType, Error, Grid, Param, Result, Scalar, Signature, ValueType};

/// Refuses a kernel that has more parameters, or larger ones, than any launch may pass.
pub fn check_signature(signature: &Signature) -> Result<()> {
    let Signature { name, params, .. } = signature;
    ensure!(params.len() <= MAX_PARAMS, LimitExceeded, "`{name}` has over {MAX_PARAMS} parameters");
    let bytes = params.iter().fold(0, |sum: usize, param| sum.saturating_add(param.size()));
    let most = by_value::MAX_BYTES;
    ensure!(
        bytes <= most,
        LimitExceeded,
        "the parameters of `{name}` have {bytes} bytes; the limit is {most}, so pass a large \
         struct in an array"
    );
    Ok(())
}

/// Checks that a launch with `given` arguments has one for each of its kernel's parameters.
#[inline]
pub fn check_count(signature: &Signature, given: usize) -> Result<()> {
    let Signature { name, params, .. } = signature;
    let wanted = params.len();
    ensure!(wanted == given, InvalidArgument, "`{name}` takes {wanted} arguments, not {given}");
    Ok(())
}

/// Checks that `param` takes the scalar `value`.
#[inline]
pub fn check_scalar(param: &Param, value: Scalar) -> Result<()> {
    match *param {
        Param::Scalar(dtype) if dtype == value.dtype() => Ok(()),
        Param::Opaque(size) if size == value.dtype().size() => Ok(()),
        _ => Err(scalar_mismatch(param, value.dtype())),
    }
}

/// Checks that `param` takes a struct of `size` bytes by value.
pub fn check_struct(param: &Param, size: usize) -> Result<()> {
    match *param {
        Param::Opaque(wanted) if wanted == size && size > 0 => Ok(()),
        _ => Err(mismatch(param, &format_args!("a struct of {size} bytes"))),
    }
}

/// Checks that `param` takes an array of the type `array` in a launch of the size `grid`, and
/// returns what the kernel does with the array.
#[inline]
pub fn check_array(param: &Param, array: &ValueType, grid: Grid) -> Result<Access> {
    match *param {
        Param::Array { dtype, access, split, .. }
            if dtype.is_none_or(|dtype| accepts(dtype, array.dtype())) =>
        {
            if split && let Grid::Items(items @ 1..) = grid {
                let size = array.size() as u64;
                // The first comparison spares the usual case a division.
                ensure!(
                    size == items || size.is_multiple_of(items),
                    InvalidArgument,
                    "{array} cannot be shared evenly among the launch's {items} items"
                );
            }
            Ok(access)
        }
        // Nothing is known of what the kernel does with this address, so assume the most.
        Param::Opaque(Param::ADDRESS_SIZE) => Ok(Access::ReadWrite),
        _ => Err(mismatch(param, array)),
    }
}

/// Checks an array argument that shares memory with the earlier argument number `other`: the kernel
/// may write neither of them. A kernel that allows overlap is exempt, so skip the call for it.
#[inline]
pub fn check_overlap(access: Access, other: usize, other_access: Access) -> Result<()> {
    ensure!(
        !access.writes() && !other_access.writes(),
        InvalidArgument,
        "it overlaps argument {other}, and one is written"
    );
    Ok(())
}

/// A kernel sees a bool as a byte, so a parameter for bytes takes an array of bools too.
#[inline]
fn accepts(wanted: DType, given: DType) -> bool {
    wanted == given || (wanted == DType::U8 && given == DType::Bool)
}

#[cold]
fn scalar_mismatch(param: &Param, given: DType) -> Error {
    mismatch(param, &format_args!("a scalar of {given}"))
}

#[cold]
fn mismatch(param: &Param, given: &dyn fmt::Display) -> Error {
    let wanted = match param {
        Param::Scalar(dtype) => format!("a scalar of {dtype}"),
        Param::Array { dtype: Some(dtype), .. } => format!("an array of {dtype}"),
        Param::Opaque(Param::ADDRESS_SIZE) => {
            "an array, or a scalar or struct of 8 bytes".to_owned()
        }
        Param::Opaque(size) => format!("a scalar or struct of {size} bytes"),
        _ => "an array".to_owned(),
    };
    error!(InvalidArgument, "expected {wanted}, got {given}")
}
