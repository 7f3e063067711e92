//! Commands as calls of the driver. The stream's context is current, and each caller promises that
//! the regions stay valid and free of conflicts until the command has ended.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use ebbtide_runtime_core::driver::{Arg, Region};
use ebbtide_runtime_core::kernel::Grid;
use ebbtide_runtime_core::{Result, Scalar};

use crate::api::{KernelNode, call};
use crate::device::Device;
use crate::kernel::CudaKernel;
use crate::memory::{CudaSlab, address, fill_unit};

/// # Safety
/// See the module.
pub(super) unsafe fn fill(
    device: &Device,
    stream: CUstream,
    dst: Region<CudaSlab>,
    value: Scalar,
) -> Result<()> {
    let at = address(&dst);
    let len = dst.len as usize;
    let unit = fill_unit(&value);
    // SAFETY: the caller's promise, and the region is made of whole, aligned units.
    unsafe {
        match *unit {
            [byte] => call!(cuMemsetD8Async(at, byte, len, stream)),
            [a, b] => call!(cuMemsetD16Async(at, u16::from_ne_bytes([a, b]), len / 2, stream)),
            [a, b, c, d] => {
                call!(cuMemsetD32Async(at, u32::from_ne_bytes([a, b, c, d]), len / 4, stream))
            }
            // The driver has no wider unit, so each word is set as a column of a narrow matrix.
            _ => unit.as_chunks().0.iter().enumerate().try_for_each(|(column, &word)| {
                let first = at + 4 * column as u64;
                let word = u32::from_ne_bytes(word);
                let set =
                    call!(cuMemsetD2D32Async(first, unit.len(), word, 1, len / unit.len(), stream));
                // An error promises that nothing was queued, unless it is a loss.
                set.map_err(|cause| if column == 0 { cause } else { device.lose(cause) })
            }),
        }
    }
}

/// # Safety
/// See the module.
pub(super) unsafe fn copy(
    stream: CUstream,
    src: Region<CudaSlab>,
    dst: Region<CudaSlab>,
) -> Result<()> {
    // SAFETY: the caller's promise. With unified addresses, the driver knows where each side is.
    unsafe { call!(cuMemcpyAsync(address(&dst), address(&src), dst.len as usize, stream)) }
}

/// # Safety
/// See the module. The arguments match the signature, and the kernel is sound for them.
#[inline]
pub(super) unsafe fn launch(
    device: &Arc<Device>,
    stream: CUstream,
    kernel: &CudaKernel,
    grid: Grid,
    args: &[Arg<CudaSlab>],
) -> Result<()> {
    kernel.with_launch(device, grid, args, |launch| {
        let KernelNode {
            function, grid: [x, y, z], block: [u, v, w], shared_bytes, params, ..
        } = *launch;
        let extra = ptr::null_mut();
        // SAFETY: the caller's promise. The driver only reads the values, and only during the call.
        unsafe {
            call!(cuLaunchKernel(function, x, y, z, u, v, w, shared_bytes, stream, params, extra))
        }
    })
}
