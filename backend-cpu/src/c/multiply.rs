//! The built-in product of matrices, which a C kernel calls by the name `ebbtide_multiply`.
//!
//! A library holds only a pointer of that name, which is set when it is loaded. So it can be cached
//! and serialized like any other. Stored libraries rely on the function's parameters, which
//! `prelude.h` declares, so those must never change.

use ebbtide_runtime_core::{Result, error};
use libloading::Library;

/// Sets the pointer of `library`, if it has one.
///
/// # Safety
/// The library was built with `prelude.h`, and none of its code is running.
pub(super) unsafe fn provide(library: &Library) -> Result<()> {
    // SAFETY: a symbol is an address, and this one is used only below.
    let Ok(pointer) = (unsafe { library.get::<*mut *const ()>("ebbtide_multiply") }) else {
        return Ok(());
    };
    let function: Option<*const ()> = cfg_select! {
        feature = "multiply" => Some(multiply as *const ()),
        _ => None,
    };
    let function = function.ok_or_else(|| {
        error!(Unsupported, "the kernel multiplies matrices; turn on the cargo feature `stablehlo`")
    })?;
    // SAFETY: `prelude.h` defines the symbol as a pointer to such a function, and nothing reads it.
    unsafe { pointer.write(function) };
    Ok(())
}

/// Writes `lhs × rhs` to `result`, or adds it, on this thread. The elements are floats of
/// `element_bytes`, and each matrix comes with the distances between its rows and its columns.
///
/// # Safety
/// The matrices are valid for their sizes, and nothing else uses `result`.
#[cfg(feature = "multiply")]
unsafe extern "C" fn multiply(
    element_bytes: usize,
    rows: usize,
    columns: usize,
    depth: usize,
    adds: bool,
    result: *mut (),
    result_row_stride: isize,
    result_column_stride: isize,
    lhs: *const (),
    lhs_row_stride: isize,
    lhs_column_stride: isize,
    rhs: *const (),
    rhs_row_stride: isize,
    rhs_column_stride: isize,
) {
    macro_rules! in_type {
        ($float:ty) => {
            // SAFETY: the caller vouches for the matrices, whose elements have this type.
            unsafe {
                gemm::gemm::<$float>(
                    rows,
                    columns,
                    depth,
                    result.cast(),
                    result_column_stride,
                    result_row_stride,
                    adds,
                    lhs.cast(),
                    lhs_column_stride,
                    lhs_row_stride,
                    rhs.cast(),
                    rhs_column_stride,
                    rhs_row_stride,
                    1.0,
                    1.0,
                    false,
                    false,
                    false,
                    gemm::Parallelism::None,
                )
            }
        };
    }
    if element_bytes == 4 { in_type!(f32) } else { in_type!(f64) }
}
