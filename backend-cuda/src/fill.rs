//! The kernel that fills with values of 8 and 16 bytes, whose code is in `fill.ptx`.
//!
//! CUDA's own fills take values of at most 4 bytes. With those, a wider value needs a strided pass
//! over the whole region for each 4 bytes of the value.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::{CUfunc_st, CUmod_st};
use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::process::NativeCall;

use crate::api::{KernelNode, Raw, call};

const PTX: &str = concat!(include_str!("fill.ptx"), "\0");
/// The threads of a block. The kernel needs an even number.
const THREADS: u32 = 256;
/// This many blocks occupy any GPU. Past that, each thread writes several times.
const MAX_BLOCKS: u64 = 2048;

/// The kernel, loaded in one context.
pub(crate) struct FillKernel {
    module: Raw<CUmod_st>,
    function: Raw<CUfunc_st>,
}

impl FillKernel {
    /// Has the driver compile and load the kernel.
    ///
    /// # Safety
    /// A context must be current.
    pub(crate) unsafe fn load() -> Result<Self> {
        // SAFETY: the context is current, the PTX ends in a zero byte, and there are no options.
        let module = Raw::make(|out| unsafe {
            call!(cuModuleLoadDataEx(out, PTX.as_ptr().cast(), 0, ptr::null_mut(), ptr::null_mut()))
        });
        // The driver has just loaded its compiler for PTX, which may register exit handlers.
        NativeCall::note_use();
        let module = module?;
        let name = c"ebbtide_fill".as_ptr();
        // SAFETY: the module is loaded, and the call only writes one handle.
        let found = Raw::make(|out| unsafe { call!(cuModuleGetFunction(out, module.0, name)) });
        // SAFETY: nothing has been launched from the module.
        let function = found.inspect_err(|_| _ = unsafe { call!(cuModuleUnload(module.0)) })?;
        Ok(Self { module, function })
    }

    /// # Safety
    /// The kernel's context must be current, and all its launches must have ended.
    pub(crate) unsafe fn unload(self) {
        // SAFETY: the caller promises the context, and that no work uses the module.
        let _ = unsafe { call!(cuModuleUnload(self.module.0)) };
    }

    /// Lays out a launch that repeats `unit`, of 8 or 16 bytes, over the `len` bytes at `address`,
    /// and calls `take` with it. The launch's pointers are valid only during that call.
    pub(crate) fn with_launch(
        &self,
        mut address: u64,
        len: u64,
        unit: &[u8],
        take: impl FnOnce(&KernelNode) -> Result<()>,
    ) -> Result<()> {
        let mut count = len / 8;
        let mut pattern: [u8; 16] = std::array::from_fn(|index| unit[index % unit.len()]);
        let blocks = count.div_ceil(THREADS.into()).min(MAX_BLOCKS) as u32;
        let mut params: [*mut c_void; 3] =
            [(&raw mut address).cast(), (&raw mut count).cast(), (&raw mut pattern).cast()];
        take(&KernelNode {
            function: self.function.0,
            grid: [blocks, 1, 1],
            block: [THREADS, 1, 1],
            shared_bytes: 0,
            params: params.as_mut_ptr(),
            unused: [0; 3],
        })
    }
}
