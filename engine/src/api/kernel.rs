//! The client level's `Kernel` trait.

use std::any::Any;
use std::sync::Arc;

use ebbtide_runtime_core::driver::{Driver, SharedKernel};
use ebbtide_runtime_core::kernel::Signature;
use ebbtide_runtime_core::{Result, client, error};

/// A kernel that the driver has loaded.
pub(crate) struct Kernel<D: Driver> {
    /// Shared with the executables and the unfinished commands that use the kernel.
    pub(crate) loaded: SharedKernel<D>,
    pub(crate) signature: Signature,
}

impl<D: Driver> Kernel<D> {
    /// Downcasts `kernel` to the engine's type. Fails if it belongs to another backend.
    #[inline]
    pub(crate) fn of(kernel: &dyn client::Kernel) -> Result<&Self> {
        (kernel as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| error!(InvalidArgument, "the kernel belongs to another backend"))
    }
}

impl<D: Driver> client::Kernel for Kernel<D> {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.loaded) == 1
    }
}
