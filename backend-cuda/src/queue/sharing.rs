//! What changes for a queue once other code has its stream.
//!
//! Note [Shared streams]: other code may *capture* the stream. CUDA then records the stream's work
//! in a graph, and does not run it. A command of ours would never complete, and the graph would
//! keep addresses that the engine gives to other arrays. So a command is refused during a capture.
//! An event that was recorded during one could not be queried, so each command gets its event at
//! once, and none is left for the queue's thread to record. That also lets the owner of an adopted
//! stream destroy it as soon as the command has run.

use cudarc::driver::sys::CUstream_st;
use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use ebbtide_runtime_core::sync::Ordering;
use ebbtide_runtime_core::{Result, Tick, ensure};

use super::{CudaQueue, NativeStream};
use crate::api::{self, Raw, check};

/// Fails as `Unavailable` if `stream` cannot run work because of a capture.
///
/// # Safety
/// The stream must be live, and a context must be current.
pub(super) unsafe fn check_not_captured(stream: Raw<CUstream_st>) -> Result<()> {
    let mut status = CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller promises a live stream, and the call only writes `status`.
    let result = unsafe { api::cuStreamIsCapturing(stream.0, &raw mut status) };
    // The legacy default stream gives an error while any stream that it follows is captured.
    ensure!(
        status == CU_STREAM_CAPTURE_STATUS_NONE && !api::is_about_capture(result),
        Unavailable,
        "the CUDA stream {:#x} is being captured as a graph, which cannot hold Ebbtide's work; \
         end the capture first, or use another stream",
        stream.number()
    );
    check("cuStreamIsCapturing", result)
}

impl NativeStream {
    /// Fails if other code is capturing this stream. The caller is issuing or submitting a command.
    #[inline]
    pub(super) fn check_not_captured(&self) -> Result<()> {
        if !self.shared.load(Ordering::SeqCst) {
            return Ok(());
        }
        let _entered = self.device.enter_to_queue()?;
        // SAFETY: the context is current, and even an adopted stream lives while it gets commands.
        unsafe { check_not_captured(self.stream) }
    }

    /// Ends a capture that a library call has left open, and returns whether there was one. Nobody
    /// else would end it, and the stream could never run work again.
    ///
    /// # Safety
    /// The context must be current, and the caller must be the thread that made the call.
    pub(super) unsafe fn discard_capture(&self) -> bool {
        let mut status = CU_STREAM_CAPTURE_STATUS_NONE;
        let mut graph = std::ptr::null_mut();
        // SAFETY: the stream lives while it gets commands, and the calls write only to the two
        // locals. The graph is destroyed once, and only if the capture has given one.
        unsafe {
            let _ = api::cuStreamIsCapturing(self.stream.0, &raw mut status);
            if status == CU_STREAM_CAPTURE_STATUS_NONE {
                return false;
            }
            // A capture that has been invalidated ends with an error, and gives no graph.
            let _ = api::cuStreamEndCapture(self.stream.0, &raw mut graph);
            if !graph.is_null() {
                let _ = api::cuGraphDestroy(graph);
            }
        }
        true
    }
}

impl CudaQueue {
    /// Records the event of `tick` now, if other code has the stream. See Note [Shared streams].
    #[inline]
    pub(super) fn flush_if_shared(&self, tick: Tick) {
        if self.0.hardware().shared.load(Ordering::SeqCst) {
            self.0.flush(tick);
        }
    }
}
