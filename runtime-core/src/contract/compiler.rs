//! Compiling kernels as a step separate from loading them, so that the result can be stored.
//!
//! A backend that offers a [`Compiler`] gets the compile cache and serialized executables from the
//! layers above it.

use crate::contract::Result;
use crate::contract::kernel::{Signature, Source};

/// Turns a kernel's source into a [`Code::Binary`](crate::kernel::Code::Binary) for one target.
///
/// Binaries are stored in serialized executables, so a backend must go on loading those that its
/// earlier releases made.
pub trait Compiler: Send + Sync {
    /// The name of the hardware that its binaries run on, such as `sm_90`, in at most 256 bytes.
    fn target(&self) -> &str;

    /// Describes everything besides the source and the target that the binary for `source` depends
    /// on, such as the compiler's version and the files that the source includes. The bytes are
    /// part of the compile cache's key, so they must change whenever the binary might.
    ///
    /// Returns `None` if that cannot be known, and then the binary must not be cached.
    ///
    /// # Safety
    /// This may run the compiler, so as for [`compile`](Self::compile) the caller must trust the
    /// source's flags.
    unsafe fn dependencies(&self, source: &Source) -> Result<Option<Vec<u8>>>;

    /// Compiles `source` to a binary, without running any of it. Fails with `Unsupported` for a
    /// form of code that this compiler does not take.
    ///
    /// # Safety
    /// The flags in `source` can make a compiler run any code, so the caller must trust them.
    unsafe fn compile(&self, source: &Source) -> Result<(Vec<u8>, Signature)>;
}
