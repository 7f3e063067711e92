//! Library calls: kernels whose body is a function of the host that hands its work to a native
//! library, such as cuBLAS or OpenBLAS.
//!
//! A [`LibraryFunction`] is loaded and launched like any other kernel, so its arguments are
//! checked, ordered and kept alive in the same way. No driver loads it. The engine calls it on a
//! worker, at the moment that the driver's [`LibraryMode`] names, and gives it a [`LibraryCall`].

use std::fmt;

use crate::contract::kernel::{Code, Signature};
use crate::contract::{BoxError, Element, Result, Scalar};
use crate::error;

/// How a driver lets library calls work on its memory. It needs an
/// [`Exporter`](crate::driver::Exporter) for either mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LibraryMode {
    /// The function does the work itself, on memory that the host can address. It is called once
    /// all the work before it has completed.
    OnHost,
    /// The function only queues work, within
    /// [`Queue::submit_library_call`](crate::driver::Queue::submit_library_call). It is called as
    /// soon as all the work before it has been submitted.
    OnStream,
}

/// An argument of a [`LibraryCall`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum LibraryArg {
    /// An array on a backend that names memory by its address, as the CPU and CUDA do.
    Memory {
        /// The address of the array's first byte, in the device's address space.
        address: usize,
        /// The size of the array.
        bytes: u64,
    },
    /// An array on a backend that names memory as a range of a buffer, as Vulkan does.
    Buffer {
        /// The native buffer, such as a `VkBuffer`.
        handle: u64,
        /// The position of the array's first byte in that buffer.
        offset: u64,
        /// The size of the array.
        bytes: u64,
    },
    /// A scalar.
    Scalar(Scalar),
}

/// What the function of a library call is given for one launch.
#[non_exhaustive]
pub struct LibraryCall {
    /// The id of the device that the launch is on.
    pub device: usize,
    /// Where the function queues its work: a `CUstream` on CUDA, and a `VkCommandBuffer` on Vulkan.
    /// It is valid only until the function returns. On the CPU it is 0, and the function does the
    /// work itself.
    pub stream: u64,
    /// The size that the launch was given, which is at least 1.
    pub size: u64,
    /// The arguments, which match the kernel's parameters.
    pub args: Vec<LibraryArg>,
    kept: Vec<Box<dyn Send>>,
}

impl LibraryCall {
    /// Describes a launch. A runtime calls this, and so can a test of a library's function.
    pub fn new(device: usize, stream: u64, size: u64, args: Vec<LibraryArg>) -> Self {
        Self { device, stream, size, args, kept: Vec::new() }
    }

    /// The address of the array that is argument `index`. It fails for any other argument, and on
    /// Vulkan, where an array is a [`LibraryArg::Buffer`].
    pub fn pointer<T>(&self, index: usize) -> Result<*mut T> {
        match self.args.get(index) {
            Some(&LibraryArg::Memory { address, .. }) => {
                Ok(std::ptr::with_exposed_provenance_mut(address))
            }
            _ => Err(self.mismatch(index, "an array with an address")),
        }
    }

    /// The value of argument `index`. It fails unless that is a scalar of `T`'s dtype.
    pub fn scalar<T: Element>(&self, index: usize) -> Result<T> {
        match self.args.get(index) {
            Some(LibraryArg::Scalar(value)) if value.dtype() == T::DTYPE => {
                // SAFETY: the scalar has `T`'s dtype, so it holds an aligned value of that size. It
                // holds a bool only as 0 or 1.
                Ok(unsafe { value.bytes().as_ptr().cast::<T>().read() })
            }
            _ => Err(self.mismatch(index, &format!("a scalar of {}", T::DTYPE))),
        }
    }

    /// Keeps `value` until the work that the function has queued has ended, and then drops it on a
    /// thread of the runtime. Use it for what only this launch needs, such as a descriptor pool.
    pub fn keep(&mut self, value: impl Send + 'static) {
        self.kept.push(Box::new(value));
    }

    #[cold]
    fn mismatch(&self, index: usize, wanted: &str) -> crate::Error {
        let found = match self.args.get(index) {
            Some(LibraryArg::Memory { .. }) => "it is an array".to_owned(),
            Some(LibraryArg::Buffer { .. }) => "it is a range of a native buffer".to_owned(),
            Some(LibraryArg::Scalar(value)) => format!("it is a scalar of {}", value.dtype()),
            None => format!("there are only {}", self.args.len()),
        };
        error!(InvalidArgument, "argument {index} is not {wanted}: {found}")
    }
}

impl fmt::Debug for LibraryCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, stream, size, args, .. } = self;
        write!(f, "LibraryCall(of size {size} on device {device}, stream {stream:#x}, {args:?})")
    }
}

type Body = dyn Fn(&mut LibraryCall) -> Result<(), BoxError> + Send + Sync;

/// The code of a library call. It converts to a [`Code::Native`], which a runtime downcasts.
pub struct LibraryFunction {
    signature: Signature,
    body: Box<Body>,
}

impl LibraryFunction {
    /// A library call that takes the arguments of `signature`, and runs `body` for each launch.
    pub fn new(
        signature: Signature,
        body: impl Fn(&mut LibraryCall) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self { signature, body: Box::new(body) }
    }

    /// The kernel's name and parameters.
    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    /// Calls the function, which is user code.
    ///
    /// # Safety
    /// The stream and the arguments of `call` are real, and match the signature. The arrays stay
    /// valid, and free of conflicting accesses, until the function's work has ended.
    pub unsafe fn run(&self, call: &mut LibraryCall) -> Result<(), BoxError> {
        (self.body)(call)
    }
}

impl From<LibraryFunction> for Code {
    fn from(function: LibraryFunction) -> Self {
        Self::Native("a library call", Box::new(function))
    }
}

impl fmt::Debug for LibraryFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LibraryFunction").field(&self.signature).finish()
    }
}
