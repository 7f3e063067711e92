//! A GPU's primary context, and making it current for the length of a call.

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

pub(crate) struct Device {
    pub(crate) id: usize,
    pub(crate) adapter: Adapter,
    pub(crate) context: Raw<CUctx_st>,
    loss: OnceLock<Error>,
    slabs_made: AtomicU64,
    unmappings: AtomicU64,
}

/// While it lives, the device's context is current on this thread. Then the thread is as it was.
pub(crate) struct Entered {
    pushed: bool,
    capture_mode: Option<CUstreamCaptureMode>,
    _call: NativeCall,
    _this_thread: PhantomData<*const ()>,
}

impl Device {
    pub(crate) fn open(id: usize, adapter: &Adapter) -> Result<Arc<Self>> {
        let _call = NativeCall::begin()?;
        // SAFETY: it writes one handle, which `drop` releases.
        let context =
            Raw::make(|out| unsafe { call!(cuDevicePrimaryCtxRetain(out, adapter.raw)) })?;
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

    /// A number that no earlier slab has had.
    pub(crate) fn next_serial(&self) -> u64 {
        self.slabs_made.fetch_add(1, Ordering::SeqCst)
    }

    /// Precedes the release of any page of a growable slab.
    pub(crate) fn note_unmapping(&self) {
        self.unmappings.fetch_add(1, Ordering::SeqCst);
    }

    /// While this number stays the same, each address of a growable slab keeps its allocation.
    pub(crate) fn unmappings(&self) -> u64 {
        self.unmappings.load(Ordering::SeqCst)
    }

    /// For calls that only queue work on a stream.
    #[inline]
    pub(crate) fn enter_to_queue(&self) -> Result<Entered> {
        let _call = NativeCall::begin()?;
        let mut current = ptr::null_mut();
        // SAFETY: it writes one handle.
        unsafe { call!(cuCtxGetCurrent(&raw mut current)) }?;
        let pushed = current != self.context.0;
        if pushed {
            // SAFETY: we have retained the context.
            unsafe { call!(cuCtxPushCurrent_v2(self.context.0)) }?;
        }
        Ok(Entered { pushed, capture_mode: None, _call, _this_thread: PhantomData })
    }

    /// For any call. In a thread's usual mode, one that allocates or queries would fail while other
    /// code captures a graph anywhere in the process, and would spoil that capture.
    pub(crate) fn enter(&self) -> Result<Entered> {
        let mut entered = self.enter_to_queue()?;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps one value.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&raw mut mode)) }?;
        entered.capture_mode = Some(mode);
        Ok(entered)
    }

    #[inline]
    pub(crate) fn check_alive(&self) -> Result<()> {
        self.loss.get().cloned().map_or(Ok(()), Err)
    }

    /// Gives the device up, for all its queues, and returns the first cause of that.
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
            // These say that other code is capturing a graph, which passes.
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
        // SAFETY: it writes one integer, and both contexts are retained.
        unsafe {
            call!(cuDeviceCanAccessPeer(&raw mut possible, self.adapter.raw, peer.adapter.raw))?;
            let enabled =
                [CUresult::CUDA_SUCCESS, CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED];
            Ok(possible != 0 && enabled.contains(&api::cuCtxEnablePeerAccess(peer.context.0, 0)))
        }
    }

    /// Other code's stream, if it is one of this context that every thread can use.
    ///
    /// # Safety
    /// The handle is valid.
    pub(crate) unsafe fn foreign_stream(&self, handle: u64) -> Result<Raw<CUstream_st>> {
        ensure!(
            handle != PER_THREAD_STREAM,
            InvalidArgument,
            "the per-thread default stream differs on the runtime's threads; use another"
        );
        let _entered = self.enter()?;
        let stream = Raw::from_number(handle);
        // SAFETY: the caller's promise.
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
            // SAFETY: `open` retained it, and whatever we made in it holds this device.
            let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.adapter.raw)) };
        }
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: each undoes what this thread did on entering.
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
