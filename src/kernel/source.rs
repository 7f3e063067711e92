//! The sources that kernels are loaded from.
//!
//! This file is where a kernel's safety is decided. A [`Source`] can be made safely only from code
//! that cannot leave its arguments; anything else takes an `unsafe` call. The rest of the crate
//! relies on that, and loads and launches any `Source` without asking again.

use std::fmt;

#[cfg(feature = "cpu")]
use ebbtide_backend_cpu::HostKernel;
use ebbtide_runtime_core::contract::library::{LibraryCall, LibraryFunction};
use ebbtide_runtime_core::ensure;
use ebbtide_runtime_core::kernel::{self, Code, Signature};

use crate::{Access, BoxError, Element, Param, Result, Scalar, with_execution_stream_id};

/// A kernel's code, for [`Client::kernel`](crate::Client::kernel).
///
/// Native code can do anything, so its constructors are `unsafe`. Calling one vouches for the
/// kernel once: loading it, and every launch of it, is then safe to write.
#[derive(Debug)]
#[must_use]
pub struct Source {
    pub(super) source: kernel::Source,
    /// The accesses that the user has declared, each with the index of its argument.
    pub(super) access: Vec<(usize, Access)>,
    /// Whether an argument that the kernel writes may overlap another.
    pub(super) may_overlap: bool,
    /// Whether the user has vouched for unchecked code with any constants.
    pub(super) takes_constants: bool,
}

impl Source {
    /// A kernel in any form that some backend knows, such as one that a driver from another crate
    /// defines.
    ///
    /// # Safety
    /// Loading the code is sound, and so is every launch that the program makes of it.
    pub unsafe fn from_code(code: impl Into<Code>) -> Self {
        // SAFETY: the caller vouches for the code, and there are no flags.
        unsafe { Self::printed(kernel::Source::new(code.into())) }
    }

    /// Code together with its options, as a compiler prints it.
    ///
    /// # Safety
    /// The caller vouches for the flags, and for the code in every launch of it.
    pub(crate) unsafe fn printed(source: kernel::Source) -> Self {
        Self { source, access: Vec::new(), may_overlap: false, takes_constants: false }
    }

    /// A Rust closure for the CPU. See [`KernelFn`](crate::KernelFn) for its parameters.
    ///
    /// A slice cannot outlive the call:
    /// ```compile_fail
    /// ebbtide::Source::closure("leak", |_: std::ops::Range<usize>, x: &'static [u8]| drop(x));
    /// ```
    #[cfg(feature = "cpu")]
    pub fn closure<Params>(name: &str, closure: impl crate::KernelFn<Params>) -> Self {
        // SAFETY: the closure is safe Rust. It gets only slices of its arguments, whose types and
        // overlap every launch checks.
        unsafe { Self::from_code(HostKernel::closure(name, closure)) }
    }

    /// WGSL for Vulkan, up to 1 MiB. Every access is checked against the bounds of its array.
    ///
    /// The arguments follow the order of the bindings: an array for each storage buffer, and a
    /// scalar for each component of a uniform. The scalars for immediate data (push constants) come
    /// last. A uniform with arrays or matrices and over 128 components takes one array.
    pub fn wgsl(code: &str) -> Self {
        // SAFETY: the backend validates the shader, compiles it with bounds checks, and binds
        // exactly the range of each argument.
        unsafe { Self::from_code(Code::Wgsl(code.to_owned())) }
    }

    /// A GLSL compute shader for Vulkan, with the same checks and arguments as
    /// [`wgsl`](Self::wgsl). It may use only the part of the language that naga knows; for the
    /// rest there is [`unchecked_glsl`](Self::unchecked_glsl).
    pub fn glsl(code: &str) -> Self {
        // SAFETY: the backend validates the shader, compiles it with bounds checks, and binds
        // exactly the range of each argument.
        unsafe { Self::from_code(Code::Glsl(code.to_owned())) }
    }

    /// A GLSL compute shader for Vulkan, up to 16 MiB, built by the machine's `glslc` or
    /// `glslangValidator`, or by the program in `$EBBTIDE_GLSLC`. It is then loaded as
    /// [`spirv`](Self::spirv) is. A [`flag`](Self::flag) can define a macro or add a folder of
    /// includes.
    ///
    /// # Safety
    /// As for `spirv`: nothing checks the bounds of its accesses.
    pub unsafe fn unchecked_glsl(code: &str) -> Self {
        // SAFETY: the caller vouches for the code in every launch of it.
        unsafe { Self::from_code(Code::UncheckedGlsl(code.to_owned())) }
    }

    /// A SPIR-V module for Vulkan, up to 16 MiB, with the arguments that [`wgsl`](Self::wgsl)
    /// describes. A pointer in a uniform or in the push constants takes an array.
    ///
    /// # Safety
    /// The module is valid for the device. In every launch it stays within its arguments, and
    /// writes only those that it declares writable.
    pub unsafe fn spirv(module: &[u8]) -> Self {
        // SAFETY: the caller vouches that the module is valid, and for every launch of it.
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
        // SAFETY: the caller vouches for the code in every launch of it.
        unsafe { Self::from_code(Code::C(code.to_owned())) }
    }

    /// A compiled function for the CPU, with the parameters that `params` describe.
    ///
    /// # Safety
    /// As for [`c`](Self::c), and the function stays callable until the client has shut down.
    #[cfg(feature = "cpu")]
    pub unsafe fn c_function(name: &str, function: crate::CFunction, params: &[Param]) -> Self {
        // SAFETY: the caller vouches for the function in every launch, and keeps it callable.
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
        // SAFETY: the caller vouches for the code in every launch of it.
        unsafe { Self::from_code(Code::Cuda(code.to_owned())) }
    }

    /// PTX for CUDA. Only the sizes of its parameters are known, unless [`params`](Self::params)
    /// says more.
    ///
    /// # Safety
    /// As for [`cuda`](Self::cuda), and every launch passes an array wherever the kernel expects
    /// an address.
    pub unsafe fn ptx(code: &str) -> Self {
        // SAFETY: the caller vouches for the code, and for the arguments of every launch of it.
        unsafe { Self::from_code(Code::Ptx(code.to_owned())) }
    }

    /// A CUDA binary, with the arguments that [`ptx`](Self::ptx) describes.
    ///
    /// # Safety
    /// As for `ptx`, and the image is what a compiler made.
    pub unsafe fn cubin(image: &[u8]) -> Self {
        // SAFETY: the caller vouches for the binary, and for the arguments of every launch of it.
        unsafe { Self::from_code(Code::Cubin(image.to_owned())) }
    }

    /// A kernel that calls `function` once for each launch, so that it can use a native library
    /// such as cuBLAS or OpenBLAS. A launch takes a size and the arguments that `params` describe,
    /// on a stream or in a graph. It orders its arrays and keeps them alive like any other.
    ///
    /// | Backend | The function | Its [`stream`](LibraryCall::stream) |
    /// |---|---|---|
    /// | CPU | Does the work, once its inputs are ready | 0 |
    /// | CUDA | Queues the work, with the device's context current | A `CUstream` |
    /// | Vulkan | Records the work | A secondary `VkCommandBuffer` |
    ///
    /// It runs on one of the runtime's threads, and on several at once if several streams launch
    /// it. Its error or panic fails the launch, and all that reads what the launch would have
    /// written. It is dropped on such a thread too, once its kernel has been dropped and all its
    /// work has ended.
    ///
    /// # Safety
    /// For every launch that the program makes, on whichever backend the source is loaded:
    /// - The work stays within the arrays, and does no more to each than its parameter says.
    /// - The work has ended when the function returns, or is ordered before the end of what the
    ///   function has put on the stream. That holds even if the function fails.
    /// - The function leaves the stream and the current context as it found them, apart from that
    ///   work. On Vulkan it records only valid commands of the compute and transfer stages.
    pub unsafe fn library_call(
        name: &str,
        params: &[Param],
        function: impl Fn(&mut LibraryCall) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        // Threads are reused, so reset the id, which an earlier callback may have set.
        let body = move |call: &mut LibraryCall| with_execution_stream_id(0, || function(call));
        let function = LibraryFunction::new(Signature::new(name, params.to_vec()), body);
        // SAFETY: loading runs none of the function, and the caller vouches for every launch.
        unsafe { Self::from_code(function) }
    }

    /// Describes the parameters of PTX or a cubin. Their count and sizes are checked where the
    /// driver can report them. Before CUDA 12.4 it cannot, and then this call is required.
    ///
    /// # Safety
    /// The kernel takes exactly these parameters, and does no more to an array than its access
    /// says.
    pub unsafe fn params(mut self, params: &[Param]) -> Self {
        self.source.params = Some(params.to_vec());
        self
    }

    /// Names the function to call, where the code has several.
    pub fn entry(mut self, name: &str) -> Self {
        self.source.entry = Some(name.to_owned());
        self
    }

    /// Sets a shader's constant: an `override` of WGSL, or a specialization constant of GLSL or
    /// SPIR-V. `key` is its name or its id. The value is part of the compiled kernel.
    ///
    /// The value is converted to the constant's type. Loading fails if the shader has no such
    /// constant, if the value is out of its range, or if a float is given for an integer. SPIR-V
    /// and unchecked GLSL need [`allow_constants`](Self::allow_constants) too.
    ///
    /// ```
    /// let code = "override width: u32;
    ///             @id(7) override scale = 1.0;
    ///             @compute @workgroup_size(width) fn main() { _ = scale; }";
    /// let source = ebbtide::Source::wgsl(code).constant("width", 64).constant(7, 0.5);
    /// ```
    pub fn constant(mut self, key: impl fmt::Display, value: impl Element) -> Self {
        self.source.constants.insert(key.to_string(), Scalar::new(value));
        self
    }

    /// Lets SPIR-V or unchecked GLSL be given [constants](Self::constant). They can change what the
    /// code accesses, so vouching for the code alone does not cover them.
    ///
    /// # Safety
    /// The kernel is valid and sound with the constants that this source is given.
    pub unsafe fn allow_constants(mut self) -> Self {
        self.takes_constants = true;
        self
    }

    /// On the CPU, makes every call of the kernel go through `wrapper`. The wrapper runs on the
    /// thread that would have made the call, and is given a function that makes it. A panic in the
    /// wrapper fails the launch.
    ///
    /// The wrapper is dropped on a runtime thread, once the kernel has been dropped and its
    /// launches have ended. So it can own the library that the kernel's code is in.
    #[doc(hidden)]
    pub fn around(mut self, wrapper: impl Fn(&mut dyn FnMut()) + Send + Sync + 'static) -> Self {
        self.source.around = Some(kernel::Around(Box::new(wrapper)));
        self
    }

    /// Adds one argument for the compiler.
    ///
    /// # Safety
    /// The kernel is as sound with the flag as without it. A flag can also make the compiler run
    /// other code, which the caller vouches for too.
    pub unsafe fn flag(mut self, flag: &str) -> Self {
        self.source.flags.push(flag.to_owned());
        self
    }

    /// Declares what the kernel does with its array argument `index`, counted from 0, in place of
    /// what its source says.
    ///
    /// # Safety
    /// The kernel does no more with that argument than `access` says.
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

    /// A copy of the source, or `None` if it holds a function of this process.
    pub(crate) fn try_clone(&self) -> Option<Self> {
        Some(Self { source: self.source.try_clone()?, access: self.access.clone(), ..*self })
    }

    /// Refuses [`params`](Self::params) for a form of code that describes its own parameters, and
    /// constants for one that has none or has not been vouched for with them.
    pub(super) fn check(&self) -> Result<()> {
        let kernel::Source { code, params, constants, .. } = &self.source;
        let is_checked = matches!(code, Code::Wgsl(_) | Code::Glsl(_));
        let is_unchecked = matches!(code, Code::UncheckedGlsl(_) | Code::SpirV(_));
        ensure!(
            constants.is_empty() || !is_unchecked || self.takes_constants,
            InvalidArgument,
            "constants can change what {code} accesses; vouch for them with `allow_constants`"
        );
        ensure!(
            constants.is_empty() || is_checked || is_unchecked,
            InvalidArgument,
            "{code} has no constants to set; give them only for WGSL, GLSL or SPIR-V"
        );
        ensure!(
            params.is_none() || matches!(code, Code::Ptx(_) | Code::Cubin(_)),
            InvalidArgument,
            "{code} describes its own parameters; give them only for PTX or a cubin"
        );
        Ok(())
    }
}
