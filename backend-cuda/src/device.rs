//! A GPU's primary context, and making it current for the length of a call.
//!
//! Most of CUDA's functions act on the context that is *current* on the calling thread. The
//! *primary* context is the one that all libraries in a process share for a GPU, which lets them
//! use each other's memory and streams. The engine calls this backend on the user's own threads, so
//! each call makes the context current and afterwards restores whatever the thread had.

use std::marker::PhantomData;
use std::ptr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cudarc::driver::sys::{CUctx_st, CUresult, CUstream_st, CUstreamCaptureMode};
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::sync::{AtomicU64, Ordering};
use ebbtide_runtime_core::{Error, ErrorKind, Result, ensure, sync};

use crate::adapter::Adapter;
use crate::api::{self, Raw, call};

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD_STREAM: u64 = 2;

/// A GPU whose primary context is retained. Streams, modules and graphs keep their device alive.
pub(crate) struct Device {
    /// The GPU's number in CUDA's order.
    pub(crate) id: usize,
    pub(crate) adapter: Adapter,
    pub(crate) context: Raw<CUctx_st>,
    /// The first error that lost the device.
    loss: OnceLock<Error>,
    /// How many serial numbers [`next_serial`](Self::next_serial) has given out.
    slabs_made: AtomicU64,
    /// How many times pages of growable slabs have been released.
    unmappings: AtomicU64,
}

/// Keeps a device's context current on this thread, and restores the thread's state when dropped.
pub(crate) struct Entered {
    /// False if the context was current already.
    pushed: bool,
    /// The thread's earlier capture mode, if [`Device::enter`] has changed it.
    capture_mode: Option<CUstreamCaptureMode>,
    /// Makes the process's exit wait until this thread has left the driver.
    _call: NativeCall,
    /// Keeps the guard from being sent to another thread.
    _this_thread: PhantomData<*const ()>,
}

impl Device {
    /// Retains the GPU's primary context. CUDA creates it if no other code has retained it.
    pub(crate) fn open(id: usize, adapter: &Adapter) -> Result<Arc<Self>> {
        let _call = NativeCall::begin()?;
        // SAFETY: the call only writes one handle, and `drop` releases the context.
        let context =
            Raw::make(|out| unsafe { call!(cuDevicePrimaryCtxRetain(out, adapter.raw)) })?;
        // The driver may have registered exit handlers just now, and our calls must end before
        // those run.
        NativeCall::precede_exit_handlers();
        Ok(Arc::new(Self {
            id,
            adapter: adapter.clone(),
            context,
            loss: OnceLock::new(),
            slabs_made: AtomicU64::new(0),
            unmappings: AtomicU64::new(0),
        }))
    }

    /// A serial number that no earlier slab of this device has had.
    pub(crate) fn next_serial(&self) -> u64 {
        self.slabs_made.fetch_add(1, Ordering::SeqCst)
    }

    /// Must be called before any page of a growable slab is released, so that graphs notice it.
    pub(crate) fn note_unmapping(&self) {
        self.unmappings.fetch_add(1, Ordering::SeqCst);
    }

    /// A count that rises whenever pages are released. While it stays the same, each committed
    /// address of a growable slab keeps the allocation that is behind it.
    pub(crate) fn unmappings(&self) -> u64 {
        self.unmappings.load(Ordering::SeqCst)
    }

    /// Makes the context current, for calls that only queue work on a stream. It is cheaper than
    /// [`enter`](Self::enter), which all other calls need.
    #[inline]
    pub(crate) fn enter_to_queue(&self) -> Result<Entered> {
        let _call = NativeCall::begin()?;
        let mut current = ptr::null_mut();
        // SAFETY: the call only writes `current`.
        unsafe { call!(cuCtxGetCurrent(&raw mut current)) }?;
        let pushed = current != self.context.0;
        if pushed {
            // SAFETY: the context is retained for as long as this device lives.
            unsafe { call!(cuCtxPushCurrent_v2(self.context.0)) }?;
        }
        Ok(Entered { pushed, capture_mode: None, _call, _this_thread: PhantomData })
    }

    /// Makes the context current, for any kind of call.
    ///
    /// It also relaxes the thread's capture mode. In the usual mode, a call that allocates or
    /// queries would fail while other code captures a graph anywhere in the process, and would
    /// spoil that capture.
    pub(crate) fn enter(&self) -> Result<Entered> {
        let mut entered = self.enter_to_queue()?;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the call only exchanges `mode` with the thread's own.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&raw mut mode)) }?;
        entered.capture_mode = Some(mode);
        Ok(entered)
    }

    /// Fails with the cause of the loss, if the device has been lost.
    #[inline]
    pub(crate) fn check_alive(&self) -> Result<()> {
        self.loss.get().cloned().map_or(Ok(()), Err)
    }

    /// Marks the device as lost, for all its queues. Returns the first cause of the loss, which is
    /// `cause` unless the device was lost already.
    pub(crate) fn lose(&self, cause: Error) -> Error {
        let cause = match cause.kind() {
            ErrorKind::DeviceLost => cause,
            _ => Error::new(ErrorKind::DeviceLost, format!("cuda:{} was lost: {cause}", self.id)),
        };
        self.loss.get_or_init(|| cause).clone()
    }

    /// Waits for all work in the context, whoever queued it.
    pub(crate) fn synchronize(&self) -> Result<()> {
        loop {
            let entered = self.enter()?;
            // SAFETY: the context is current.
            let result = unsafe { api::cuCtxSynchronize() };
            // These codes say that other code is capturing a graph. A capture ends, so try again.
            if !(900..=908).contains(&(result as u32)) {
                return api::check("cuCtxSynchronize", result);
            }
            drop(entered);
            sync::sleep(Duration::from_millis(10));
        }
    }

    /// Lets this device's copies read `peer`'s memory, and says whether they can.
    pub(crate) fn enable_access(&self, peer: &Self) -> Result<bool> {
        let _entered = self.enter()?;
        let mut possible = 0;
        // SAFETY: the first call only writes `possible`, and both devices retain their contexts.
        unsafe {
            call!(cuDeviceCanAccessPeer(&raw mut possible, self.adapter.raw, peer.adapter.raw))?;
            let enabled =
                [CUresult::CUDA_SUCCESS, CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED];
            Ok(possible != 0 && enabled.contains(&api::cuCtxEnablePeerAccess(peer.context.0, 0)))
        }
    }

    /// Checks that another library's stream belongs to this context and means the same on every
    /// thread, and returns it.
    ///
    /// # Safety
    /// `handle` must be a live CUDA stream, or one of CUDA's names for a default stream.
    pub(crate) unsafe fn foreign_stream(&self, handle: u64) -> Result<Raw<CUstream_st>> {
        ensure!(
            handle != PER_THREAD_STREAM,
            InvalidArgument,
            "the per-thread default stream differs on the runtime's threads; use another"
        );
        let _entered = self.enter()?;
        let stream = Raw::from_number(handle);
        // SAFETY: the caller promises that the stream is live, and the call only writes one handle.
        let context = Raw::make(|out| unsafe { call!(cuStreamGetCtx(stream.0, out)) })?;
        ensure!(
            context.0 == self.context.0,
            InvalidArgument,
            "the stream {handle:#x} is not of the primary context of cuda:{}",
            self.id
        );
        Ok(stream)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if let Ok(_call) = NativeCall::begin() {
            // SAFETY: `open` retained the context. The streams, modules and graphs that we made in
            // it keep this device alive, so none is left.
            let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.adapter.raw)) };
        }
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: each call undoes what was done on entering, on the same thread.
        unsafe {
            if let Some(mode) = &mut self.capture_mode {
                api::cuThreadExchangeStreamCaptureMode(mode);
            }
            if self.pushed {
                api::cuCtxPopCurrent_v2(&mut ptr::null_mut());
            }
        }
    }
}
