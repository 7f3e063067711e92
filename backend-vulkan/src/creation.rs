//! The lock under which instances and devices are created and destroyed.
//!
//! Vulkan lets threads make these calls at once, but its implementations do not bear that.
//! `vkCreateDevice` walks the loader's list of all the process's devices, whose entries
//! `vkDestroyDevice` frees under another lock. NVIDIA's driver has races of its own in
//! `vkCreateInstance` and `vkCreateDevice`.
//!
//! The lock may be taken under any of the engine's, since a device is opened on first use. Its
//! holder waits for no other thread of the runtime.

use ebbtide_runtime_core::process::{NativeCall, ProcessLock, ProcessLockGuard};
use ebbtide_runtime_core::{Result, error};

#[cfg(not(ebbtide_loom))]
static LOCK: ProcessLock = ProcessLock::new();
// Loom's atomics cannot be made in a constant.
#[cfg(ebbtide_loom)]
static LOCK: std::sync::LazyLock<ProcessLock> = std::sync::LazyLock::new(ProcessLock::default);

/// The right to create or destroy an instance or a device, until this is dropped.
///
/// Dropping an instance or a device takes the lock, so its holder must drop neither.
pub(crate) struct CreationLock {
    _guard: ProcessLockGuard<'static>,
    _call: NativeCall,
}

impl CreationLock {
    /// Waits for the lock. Fails if the process is exiting, or was forked while the lock was held.
    pub(crate) fn take() -> Result<Self> {
        // Opening a device can take seconds.
        let call = NativeCall::begin_long()?;
        // A holder in the parent was inside the loader, whose own lock then stays held for ever.
        let guard = LOCK.lock_unless_inherited().ok_or_else(|| {
            error!(
                Forked,
                "this process was forked while another thread was starting or stopping Vulkan, \
                 so it cannot use Vulkan; start it with spawn, or use the platform \"cpu\""
            )
        })?;
        Ok(Self { _guard: guard, _call: call })
    }
}
