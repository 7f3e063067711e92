//! The sources that kernels are loaded from.

#[cfg(feature = "cpu")]
use ebbtide_backend_cpu::HostKernel;
use ebbtide_runtime_core::ensure;
use ebbtide_runtime_core::kernel::{self, Code};

use crate::{Access, Param, Result};

/// A kernel's code, for [`Client::kernel`](crate::Client::kernel).
///
/// Native code can do anything, so its constructors are `unsafe`. Calling one vouches for the kernel
/// once: loading it, and every launch of it, is then safe to write.
#[derive(Debug)]
#[must_use]
pub struct Source {
    pub(super) source: kernel::Source,
    pub(super) access: Vec<(usize, Access)>,
    pub(super) may_overlap: bool,
}

impl Source {
    /// A kernel in any form that some backend knows, such as a driver's from another crate.
    ///
    /// # Safety
    /// Loading the code is sound, and so is every launch that the program makes of it.
    pub unsafe fn from_code(code: impl Into<Code>) -> Self {
        Self { source: kernel::Source::new(code.into()), access: Vec::new(), may_overlap: false }
    }

    /// A Rust closure for the CPU. See [`KernelFn`](crate::KernelFn) for its parameters.
    ///
    /// A slice cannot outlive the call:
    /// ```compile_fail
    /// ebbtide::Source::closure("leak", |_: std::ops::Range<usize>, x: &'static [u8]| drop(x));
    /// ```
    #[cfg(feature = "cpu")]
    pub fn closure<Params>(name: &str, closure: impl crate::KernelFn<Params>) -> Self {
        // SAFETY: it is safe Rust, and gets only the slices that launches check.
        unsafe { Self::from_code(HostKernel::closure(name, closure)) }
    }

    /// WGSL for Vulkan, up to 1 MiB. Every access is checked against the bounds of its array.
    ///
    /// The arguments are the bindings in order: an array for each storage buffer, and a scalar for
    /// each component of a uniform. Those of immediate data come last.
    pub fn wgsl(code: &str) -> Self {
        // SAFETY: the backend validates it, turns bounds checks on and binds exact ranges.
        unsafe { Self::from_code(Code::Wgsl(code.to_owned())) }
    }

    /// A GLSL compute shader for Vulkan, with the same checks and arguments as [`wgsl`](Self::wgsl).
    pub fn glsl(code: &str) -> Self {
        // SAFETY: as for WGSL.
        unsafe { Self::from_code(Code::Glsl(code.to_owned())) }
    }

    /// A SPIR-V module for Vulkan, with the arguments that [`wgsl`](Self::wgsl) describes. It reaches
    /// the driver unchanged, so its bindings must be in set 0.
    ///
    /// # Safety
    /// It is valid for the device, and in every launch stays within its arguments and writes only
    /// those that it declares writable.
    pub unsafe fn spirv(module: &[u8]) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::from_code(Code::SpirV(module.to_owned())) }
    }

    /// C source for the CPU, up to 16 MiB, built by `$CC` or `cc` with `-O3 -march=native`.
    ///
    /// The entry is `void name(size_t begin, size_t end, ...)`, and handles the items from `begin`
    /// up to `end`. Its other parameters are scalars, and pointers to whole arrays, which it may
    /// write unless they point to `const`. A `void *` takes any dtype.
    ///
    /// # Safety
    /// In every launch that the program makes, the kernel stays within its arguments, writes only
    /// those it may, and is free of races between disjoint ranges of items.
    pub unsafe fn c(code: &str) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::from_code(Code::C(code.to_owned())) }
    }

    /// A compiled function for the CPU, with the parameters that `params` describe.
    ///
    /// # Safety
    /// As for [`c`](Self::c), and the function stays callable until the client has shut down.
    #[cfg(feature = "cpu")]
    pub unsafe fn c_function(name: &str, function: crate::CFunction, params: &[Param]) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::from_code(HostKernel::c_function(name, function, params.to_vec())) }
    }

    /// CUDA C++ of up to 16 MiB, compiled by NVRTC. The entry is a `__global__` function whose
    /// parameters are scalars, and pointers to whole arrays, which it may write unless they point
    /// to `const`. A first parameter of type `ebbtide::items` is not an argument: it holds the
    /// launch's size, and `for (size_t i : items)` visits this thread's share.
    ///
    /// # Safety
    /// In every launch that the program makes, the kernel stays within its arguments and writes
    /// only those it may. A launch by size runs whole blocks, so some threads may have no item.
    pub unsafe fn cuda(code: &str) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::from_code(Code::Cuda(code.to_owned())) }
    }

    /// PTX for CUDA. Only the sizes of its parameters are known, unless [`params`](Self::params)
    /// says more.
    ///
    /// # Safety
    /// As for [`cuda`](Self::cuda), and every launch passes an array where it expects an address.
    pub unsafe fn ptx(code: &str) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::from_code(Code::Ptx(code.to_owned())) }
    }

    /// A CUDA binary, with the arguments that [`ptx`](Self::ptx) describes.
    ///
    /// # Safety
    /// As for `ptx`, and it is what a compiler made.
    pub unsafe fn cubin(image: &[u8]) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::from_code(Code::Cubin(image.to_owned())) }
    }

    /// Describes the parameters of PTX or a cubin. Their count and sizes are checked where the
    /// driver can tell them; before CUDA 12.4 it cannot, and this is required.
    ///
    /// # Safety
    /// The kernel takes these, and does no more to an array than its access says.
    pub unsafe fn params(mut self, params: &[Param]) -> Self {
        self.source.params = Some(params.to_vec());
        self
    }

    /// Names the function to call, where the code has several.
    pub fn entry(mut self, name: &str) -> Self {
        self.source.entry = Some(name.to_owned());
        self
    }

    /// On the CPU, gives `wrapper` each call of the kernel to make, on whichever thread that is. A
    /// panic in it fails the launch. It is dropped on a runtime thread once the kernel has been and
    /// its launches have ended, so it can own a library that the code is in.
    #[doc(hidden)]
    pub fn around(mut self, wrapper: impl Fn(&mut dyn FnMut()) + Send + Sync + 'static) -> Self {
        self.source.around = Some(kernel::Around(Box::new(wrapper)));
        self
    }

    /// Adds one argument for the compiler.
    ///
    /// # Safety
    /// The kernel is as sound with it as without.
    pub unsafe fn flag(mut self, flag: &str) -> Self {
        self.source.flags.push(flag.to_owned());
        self
    }

    /// Declares what the kernel does with its array argument `index`, counted from 0, in place of
    /// what its source says.
    ///
    /// # Safety
    /// It does no more than that.
    pub unsafe fn access(mut self, index: usize, access: Access) -> Self {
        self.access.push((index, access));
        self
    }

    /// Lets written arguments overlap others, as for an update in place.
    ///
    /// # Safety
    /// The kernel is sound with such arguments, which a Rust closure never is.
    pub unsafe fn allow_overlap(mut self) -> Self {
        self.may_overlap = true;
        self
    }

    /// A copy, unless it holds a function of this process.
    pub(crate) fn try_clone(&self) -> Option<Self> {
        Some(Self { source: self.source.try_clone()?, access: self.access.clone(), ..*self })
    }

    pub(super) fn check(&self) -> Result<()> {
        let kernel::Source { code, params, .. } = &self.source;
        ensure!(
            params.is_none() || matches!(code, Code::Ptx(_) | Code::Cubin(_)),
            InvalidArgument,
            "{code} describes its own parameters; give them only for PTX or a cubin"
        );
        Ok(())
    }
}
