//! Compiling kernels, apart from loading them.

use crate::contract::Result;
use crate::contract::kernel::{Signature, Source};

/// Turns a kernel's source into a [`Code::Binary`](crate::kernel::Code::Binary) for one target.
///
/// Binaries are stored in serialized executables, so a backend must go on loading those that its
/// earlier releases made.
pub trait Compiler: Send + Sync {
    /// What its binaries run on, such as `sm_90`, in at most 256 bytes.
    fn target(&self) -> &str;

    /// Bytes that change whenever the binary for `source` might, while the source and the target
    /// stay the same: the compiler's version, say, and the files that the source includes. There are
    /// none if that cannot be known, and then the binary must not be cached.
    ///
    /// # Safety
    /// As for [`compile`](Self::compile).
    unsafe fn dependencies(&self, source: &Source) -> Result<Option<Vec<u8>>>;

    /// Compiles `source`, without running any of it. Fails with `Unsupported` for a foreign language.
    ///
    /// # Safety
    /// A compiler's flags may make it run any code.
    unsafe fn compile(&self, source: &Source) -> Result<(Vec<u8>, Signature)>;
}
