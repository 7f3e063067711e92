//! A GPU's primary context, and making it current for the length of a call.
//!
//! Most of CUDA's functions act on the context that is *current* on the calling thread. The
//! *primary* context is the one that all libraries in a process share for a GPU, which lets them
//! use each other's memory and streams. The engine calls this backend on the user's own threads, so
//! each call makes the context current and afterwards restores whatever the thread had.

use std::marker::PhantomData;
use std::ptr;
use std::sync::OnceLock;
use std::time::Duration;

use cudarc::driver::sys::{
    CUctx_st, CUevent_flags, CUevent_st, CUresult, CUstream_st, CUstreamCaptureMode,
};
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::sync::{AtomicU64, Ordering};
use ebbtide_runtime_core::{Error, ErrorKind, Result, ensure, sync};

use crate::adapter::Adapter;
use crate::api::{self, Raw, RecordContext, call};
use crate::fill::FillKernel;

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD_STREAM: u64 = 2;
/// The pause before a call is tried again, after it has met a graph capture of other code.
const CAPTURE_PAUSE: Duration = Duration::from_millis(10);
/// The first pause between the polls of a context's event. Each later one is twice as long.
const SHORTEST_POLL_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_POLL_PAUSE: Duration = Duration::from_micros(500);

/// A GPU whose primary context is retained. Streams, modules and graphs keep their device alive.
pub(crate) struct Device {
    /// The GPU's number in CUDA's order.
    pub(crate) id: usize,
    pub(crate) adapter: Adapter,
    pub(crate) context: Raw<CUctx_st>,
    /// It is none if the driver could not load it, as where its compiler for PTX is missing.
    pub(crate) fill_kernel: Option<FillKernel>,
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
    pub(crate) fn open(id: usize, adapter: &Adapter) -> Result<Self> {
        let _call = NativeCall::begin()?;
        // SAFETY: the call only writes one handle, and `drop` releases the context.
        let context =
            Raw::make(|out| unsafe { call!(cuDevicePrimaryCtxRetain(out, adapter.raw)) })?;
        // The driver may have registered exit handlers just now, and our calls must end before
        // those run.
        NativeCall::precede_exit_handlers();
        Ok(Self {
            id,
            adapter: adapter.clone(),
            context,
            fill_kernel: None,
            loss: OnceLock::new(),
            slabs_made: AtomicU64::new(0),
            unmappings: AtomicU64::new(0),
        })
    }

    /// Loads the kernel for wide fills, if the driver can. Loading may wait for the work on the
    /// GPU, so it cannot be left until a fill is submitted.
    pub(crate) fn with_fill_kernel(mut self) -> Self {
        // SAFETY: the context is current during the call.
        self.fill_kernel = self.enter().and_then(|_entered| unsafe { FillKernel::load() }).ok();
        self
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
        // SAFETY: the context is current during the call.
        self.call_outside_captures("cuCtxSynchronize", || unsafe { api::cuCtxSynchronize() })
    }

    /// Like [`synchronize`](Self::synchronize), but polls an event. So the thread neither spins in
    /// the driver, nor is there when the process exits.
    pub(crate) fn synchronize_by_event(&self, record: RecordContext) -> Result<()> {
        let event = self.create_event()?;
        // SAFETY: the context is retained, and the event is live and belongs to it.
        let record = || unsafe { record(self.context.0, event.0) };
        let wait = || {
            self.call_outside_captures("cuCtxRecordEvent", record)?;
            let mut pause = SHORTEST_POLL_PAUSE;
            // SAFETY: the context is current during the call, and the event is live.
            while !self.enter().and_then(|_entered| unsafe { is_complete(event) })? {
                sync::sleep(pause);
                pause = LONGEST_POLL_PAUSE.min(2 * pause);
            }
            Ok(())
        };
        let waited = wait();
        let _entered = self.enter()?;
        // SAFETY: nothing uses the event any more.
        let _ = unsafe { call!(cuEventDestroy_v2(event.0)) };
        waited
    }

    /// Makes `call` in this context, and again for as long as it meets another's graph capture.
    fn call_outside_captures(&self, name: &str, call: impl Fn() -> CUresult) -> Result<()> {
        loop {
            let result = self.enter().map(|_entered| call())?;
            if !api::is_about_capture(result) {
                return api::check(name, result);
            }
            sync::sleep(CAPTURE_PAUSE);
        }
    }

    /// Makes an event that keeps no time. The caller must destroy it.
    pub(crate) fn create_event(&self) -> Result<Raw<CUevent_st>> {
        let _entered = self.enter()?;
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the context is current, and the call only writes one handle.
        Raw::make(|out| unsafe { call!(cuEventCreate(out, flags)) })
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

/// Whether the work before `event` has completed.
///
/// # Safety
/// The event must be live, and the thread must have [entered](Device::enter) its device.
pub(crate) unsafe fn is_complete(event: Raw<CUevent_st>) -> Result<bool> {
    // SAFETY: the caller promises a live event.
    match unsafe { api::cuEventQuery(event.0) } {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        result => api::check("cuEventQuery", result).map(|()| true),
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if let Some(kernel) = self.fill_kernel.take()
            && let Ok(_entered) = self.enter()
        {
            // SAFETY: the context is current. A queue keeps its device until its work has ended.
            unsafe { kernel.unload() };
        }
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
