//! Tests of the calls with which the backend fills with values of 8 and 16 bytes.

use ebbtide::Result;

use crate::fills::check_wide_fills;
use crate::target::{on_cuda, set, setting};

/// How many kernels `check_wide_fills` launches outside graphs, and how many fills it has strided.
fn calls_for_wide_fills() -> Result<[u64; 2]> {
    let counts = || [c"launches", c"strided_fills"].map(|count| set(count, 0));
    counts();
    on_cuda(check_wide_fills)?;
    Ok(counts())
}

#[test]
fn a_wide_fill_is_one_kernel_that_needs_no_nvrtc() -> Result<()> {
    // The NVRTC at hand is too new for this driver, so it cannot be what compiles the kernel.
    let _version = setting(c"version", 12_000);
    assert_eq!(calls_for_wide_fills()?, [4, 0]);
    Ok(())
}

#[test]
fn a_driver_that_cannot_compile_ptx_fills_by_columns() -> Result<()> {
    let _refused = setting(c"refuse_ptx", 1);
    let [launches, strided] = calls_for_wide_fills()?;
    assert!(launches == 0 && strided > 0, "{launches} {strided}");
    Ok(())
}
