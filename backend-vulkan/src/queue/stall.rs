//! For tests: keeps a batch from starting on the device until the host says so.
//!
//! The batch waits for a timeline semaphore that the host signals. That is the only way which
//! Vulkan guarantees. A kernel that polls memory need never see what the host writes after the
//! submit, and the host may not set an event that a submitted command waits for.

use std::fmt;
use std::sync::Arc;

use ash::vk;
use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::process::NativeCall;

use super::batch::Batch;
use crate::device::Device;
use crate::error::failed;

/// The value of a stall's semaphore once the stall has ended.
const ENDED: u64 = 1;

/// A timeline semaphore, which is destroyed when this is dropped.
struct Semaphore {
    raw: vk::Semaphore,
    device: Arc<Device>,
}

impl Drop for Semaphore {
    fn drop(&mut self) {
        let Ok(_call) = NativeCall::begin() else { return };
        // SAFETY: the batch that waits for the semaphore keeps it until that batch has finished.
        unsafe { self.device.raw.destroy_semaphore(self.raw, None) }
    }
}

/// Signals the semaphore when it is dropped.
struct Release(Arc<Semaphore>);

impl Drop for Release {
    fn drop(&mut self) {
        let Ok(_call) = NativeCall::begin() else { return };
        let Semaphore { raw, device } = &*self.0;
        let info = vk::SemaphoreSignalInfo::default().semaphore(*raw).value(ENDED);
        // SAFETY: the semaphore is alive, and nothing else signals it.
        let signal = || unsafe { device.raw.signal_semaphore(&info) };
        if let Err(result) = device.signal_lock.signal(signal) {
            device.lose(failed("vkSignalSemaphore")(result));
        }
    }
}

impl fmt::Debug for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Release({:?})", self.0.raw)
    }
}

/// Makes the primary batch `batch` wait for the end of the probe's stall that has this marker. If
/// that has ended, the wait is over at once. The caller must hold a [`NativeCall`].
#[cold]
pub(super) fn wait_for_stall(device: &Arc<Device>, batch: &mut Batch, marker: u64) -> Result<()> {
    let semaphore =
        Arc::new(Semaphore { raw: device.timeline_semaphore()?, device: device.clone() });
    batch.waits.push((semaphore.raw, ENDED));
    batch.keep(&semaphore);
    device.probe.keep_during_stall(marker, Box::new(Release(semaphore)));
    Ok(())
}
