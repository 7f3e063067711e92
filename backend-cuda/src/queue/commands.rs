//! Fills, copies and launches, as calls of the driver that queue them on a stream.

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

/// Queues a fill of `dst` with `value`. After an error, a part of it may be queued.
///
/// # Safety
/// The stream's context must be current. The region must consist of whole, aligned values, and must
/// stay valid and free of conflicting accesses until the fill has ended.
pub(super) unsafe fn fill(
    device: &Device,
    stream: CUstream,
    dst: Region<CudaSlab>,
    value: Scalar,
) -> Result<()> {
    let at = address(&dst);
    let len = dst.len as usize;
    let unit = fill_unit(&value);
    if let Some(kernel) = device.fill_kernel.as_ref().filter(|_| unit.len() > 4) {
        // SAFETY: the caller promises a current context and a valid region, and the kernel writes
        // only that region.
        return kernel.with_launch(at, dst.len, unit, |it| unsafe { queue_launch(stream, it) });
    }
    // SAFETY: the caller promises a current context and a valid region of whole, aligned values,
    // and a value consists of whole units.
    unsafe {
        match *unit {
            [byte] => call!(cuMemsetD8Async(at, byte, len, stream)),
            [a, b] => call!(cuMemsetD16Async(at, u16::from_ne_bytes([a, b]), len / 2, stream)),
            [a, b, c, d] => {
                call!(cuMemsetD32Async(at, u32::from_ne_bytes([a, b, c, d]), len / 4, stream))
            }
            // The driver has no wider unit. So the region is treated as a matrix with one unit in
            // each row, and each 4-byte column is filled by a call of its own.
            _ => unit.as_chunks().0.iter().enumerate().try_for_each(|(column, &word)| {
                let first = at + 4 * column as u64;
                let word = u32::from_ne_bytes(word);
                call!(cuMemsetD2D32Async(first, unit.len(), word, 1, len / unit.len(), stream))
            }),
        }
    }
}

/// Queues a copy from `src` to `dst`.
///
/// # Safety
/// The stream's context must be current. The regions must have the same length, and must stay valid
/// and free of conflicting accesses until the copy has ended.
pub(super) unsafe fn copy(
    stream: CUstream,
    src: Region<CudaSlab>,
    dst: Region<CudaSlab>,
) -> Result<()> {
    // SAFETY: the caller promises a current context and valid regions. The driver can tell from
    // each address which memory it is in.
    unsafe { call!(cuMemcpyAsync(address(&dst), address(&src), dst.len as usize, stream)) }
}

/// Queues a launch of `kernel`.
///
/// # Safety
/// The stream's context must be current. The arguments must match the signature, and the kernel
/// must be sound for them. Their regions must stay valid and free of conflicting accesses until the
/// launch has ended.
#[inline]
pub(super) unsafe fn launch(
    device: &Arc<Device>,
    stream: CUstream,
    kernel: &CudaKernel,
    grid: Grid,
    args: &[Arg<CudaSlab>],
) -> Result<()> {
    // SAFETY: the caller promises a current context, and arguments for which the kernel is sound.
    kernel.with_launch(device, grid, args, |launch| unsafe { queue_launch(stream, launch) })
}

/// Queues a launch that has been laid out.
///
/// # Safety
/// The stream's context must be current, and the kernel must be sound for the launch's arguments.
#[inline]
unsafe fn queue_launch(stream: CUstream, launch: &KernelNode) -> Result<()> {
    let KernelNode { function, grid: [x, y, z], block: [u, v, w], shared_bytes, params, .. } =
        *launch;
    let extra = ptr::null_mut();
    // SAFETY: the caller answers for the context and the arguments. The driver only reads the
    // values behind `params`, and only during the call.
    unsafe {
        call!(cuLaunchKernel(function, x, y, z, u, v, w, shared_bytes, stream, params, extra))
    }
}
