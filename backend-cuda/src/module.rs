//! Code that is loaded into one GPU's context, and what the driver can tell about it.
//!
//! CUDA calls a loaded image a *module*, and a kernel in it a *function*.

use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUfunction_attribute::*;
use cudarc::driver::sys::{CUfunc_st, CUjit_option, CUmod_st, CUresult};
use ebbtide_runtime_core::kernel::MAX_PARAMS;
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::{Error, Result, ensure, error};

use crate::api::{Raw, Reflection, call, check};
use crate::device::Device;

/// The most bytes of the driver's log that an error quotes.
const MAX_LOG: usize = 16 << 10;

/// A loaded image, which is unloaded when this is dropped.
pub(crate) struct Module {
    raw: Raw<CUmod_st>,
    device: Arc<Device>,
}

/// A kernel that is ready to launch on one device.
pub(crate) struct Function {
    pub(crate) raw: Raw<CUfunc_st>,
    /// The most threads that a block of this kernel can have.
    pub(crate) max_threads: u32,
    /// The most dynamic shared memory that a block can have, beside the kernel's static part.
    pub(crate) max_shared_bytes: u32,
    module: Module,
}

impl Module {
    /// Loads `image` on `device`. The driver compiles PTX at this point, and an error has its log.
    ///
    /// # Safety
    /// `image` must be a whole cubin, or PTX that ends in a zero byte.
    pub(crate) unsafe fn load(device: &Arc<Device>, image: &[u8]) -> Result<Self> {
        let _entered = device.enter()?;
        let mut log = vec![0u8; MAX_LOG + 1];
        let mut options = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values = [log.as_mut_ptr().cast::<c_void>(), ptr::without_provenance_mut(MAX_LOG)];
        // SAFETY: the caller promises an image whose end the driver can find, and `log` has the
        // room that the options claim.
        let raw = Raw::make(|out| unsafe {
            call!(cuModuleLoadDataEx(
                out,
                image.as_ptr().cast(),
                2,
                options.as_mut_ptr(),
                values.as_mut_ptr()
            ))
        });
        // The driver may only now have loaded its compiler for PTX, and so registered more exit
        // handlers.
        NativeCall::note_use();
        let raw = raw.map_err(|cause| {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            let name = &device.adapter.name;
            let capability = device.adapter.capability;
            let message =
                format!("{name} (sm_{capability}) cannot load the kernel: {cause}\n{log}");
            Error::new(cause.kind(), message.trim_end())
        })?;
        Ok(Self { raw, device: device.clone() })
    }

    /// The symbols of the module's kernels.
    pub(crate) fn entries(&self, reflection: &Reflection) -> Result<Vec<String>> {
        let _entered = self.device.enter()?;
        let mut count = 0;
        // SAFETY: each call writes only what it is pointed to, and `all` has room for `count`
        // functions. A name lives as long as its module, and is copied at once.
        unsafe {
            check("cuModuleGetFunctionCount", (reflection.count)(&raw mut count, self.raw.0))?;
            let mut all = vec![ptr::null_mut(); count as usize];
            if count > 0 {
                let listed = (reflection.functions)(all.as_mut_ptr(), count, self.raw.0);
                check("cuModuleEnumerateFunctions", listed)?;
            }
            let name = |function| {
                let mut name = ptr::null();
                check("cuFuncGetName", (reflection.name)(&raw mut name, function))?;
                Ok(CStr::from_ptr(name).to_string_lossy().into_owned())
            };
            all.into_iter().map(name).collect()
        }
    }

    /// Finds the kernel `symbol` and makes it ready to launch. The result keeps the module loaded.
    pub(crate) fn function(self, symbol: &str) -> Result<Function> {
        let missing = |cause: &dyn std::fmt::Display| {
            error!(Compile, "there is no kernel {symbol:?}: {cause}")
        };
        let _entered = self.device.enter()?;
        let name = CString::new(symbol).map_err(|it| missing(&it))?;
        // SAFETY: the module is loaded, and the call only writes one handle.
        let raw =
            Raw::make(|out| unsafe { call!(cuModuleGetFunction(out, self.raw.0, name.as_ptr())) });
        let raw = raw.map_err(|cause| match cause.kind() {
            ebbtide_runtime_core::ErrorKind::Compile => missing(&cause),
            _ => cause,
        })?;
        let get = |attribute| {
            let mut value = 0;
            // SAFETY: the function is loaded, and the call only writes `value`.
            unsafe { call!(cuFuncGetAttribute(&raw mut value, attribute, raw.0)) }
                .map(|()| value as u32)
        };
        let max_threads = get(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
        let fixed = get(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
        let max_shared_bytes = self.device.adapter.max_shared_bytes.saturating_sub(fixed);
        // A kernel gets more than 48 KiB of shared memory only if it asks, so ask for all there is.
        // SAFETY: the function is loaded, and the call takes no pointer.
        unsafe {
            call!(cuFuncSetAttribute(
                raw.0,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                max_shared_bytes as i32
            ))
        }?;
        Ok(Function { raw, max_threads, max_shared_bytes, module: self })
    }
}

impl Function {
    /// The size of each parameter, in bytes.
    pub(crate) fn param_sizes(&self, reflection: &Reflection) -> Result<Vec<usize>> {
        let _entered = self.module.device.enter()?;
        let mut sizes = Vec::new();
        loop {
            let mut offset = 0;
            let mut size = 0;
            // SAFETY: the function is loaded, and the call only writes `offset` and `size`.
            match unsafe {
                (reflection.param)(self.raw.0, sizes.len(), &raw mut offset, &raw mut size)
            } {
                // Asking past the last parameter is the only way to learn how many there are.
                CUresult::CUDA_ERROR_INVALID_VALUE => return Ok(sizes),
                result => check("cuFuncGetParamInfo", result)?,
            }
            ensure!(
                sizes.len() < MAX_PARAMS,
                LimitExceeded,
                "the kernel has over {MAX_PARAMS} parameters"
            );
            sizes.push(size);
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if let Ok(_entered) = self.device.enter() {
            // SAFETY: no work uses the module, since a queue keeps a kernel until its launches end.
            let _ = unsafe { call!(cuModuleUnload(self.raw.0)) };
        }
    }
}
