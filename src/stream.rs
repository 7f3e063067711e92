//! [`Stream`], and its commands that need no kernel: allocating, filling, copying and host
//! callbacks.
//!
//! Each command is checked here and then passed to the backend's stream, whose methods are unsafe
//! because they check nothing. The stream's other commands follow the same pattern, in the modules
//! for puts, launches, executables and collectives. All but executions go through
//! [`Stream::issue`].

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, ptr};

use ebbtide_runtime_core::client::{self, Span};
use ebbtide_runtime_core::process::Uninherited;
use ebbtide_runtime_core::{Scalar, deadline_after, ensure};

use crate::array::Layout;
use crate::profile::span;
use crate::{
    Array, BoxError, Client, DType, Device, Element, Future, Memory, MemoryKind, Result,
    with_execution_stream_id,
};

/// A sequence of work on one device. Clones are the same stream.
///
/// Order between streams is inferred: a read of an array waits for its last write, and a write also
/// waits for its earlier reads. A call returns once its work is queued. It blocks only when the
/// stream is too far ahead of the device, or memory is short. Dropping a stream cancels nothing.
#[derive(Clone)]
pub struct Stream {
    backend: Arc<Uninherited<Arc<dyn client::Stream>>>,
    /// Where this handle makes new arrays. It also leads to the device and the client.
    memory: Memory,
}

/// Whether two spans have a byte in common.
#[inline]
pub(crate) fn overlap(a: &Span<'_>, b: &Span<'_>) -> bool {
    ptr::addr_eq(a.buffer, b.buffer)
        && a.offset.max(b.offset) < (a.offset + a.len).min(b.offset + b.len)
}

impl Stream {
    pub(crate) fn new(device: &Device, backend: Arc<dyn client::Stream>) -> Self {
        Self { backend: Arc::new(Uninherited::new(backend)), memory: device.default_memory() }
    }

    /// The backend's stream. This fails in a forked child.
    #[inline]
    pub(crate) fn backend(&self) -> Result<&dyn client::Stream> {
        Ok(&**self.backend.get()?)
    }

    /// The client that the stream belongs to.
    #[inline]
    pub fn client(&self) -> &Client {
        self.device().client()
    }

    /// The device that runs the stream's work.
    #[inline]
    pub fn device(&self) -> &Device {
        self.memory.device()
    }

    /// The memory space in which this handle makes new arrays.
    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The same stream, through a handle that makes new arrays in another of the device's spaces.
    pub fn with_memory(&self, kind: MemoryKind) -> Result<Self> {
        Ok(Self { backend: self.backend.clone(), memory: self.device().memory(kind)? })
    }

    /// Checks that `array` belongs to this client, on any of its devices, and returns its bytes.
    #[inline(always)]
    fn source<'a>(&self, array: &'a Array) -> Result<Span<'a>> {
        ensure!(array.client() == self.client(), InvalidArgument, "the array is of another client");
        array.span()
    }

    /// Checks that `array` is on this stream's device, and returns its bytes.
    #[inline(always)]
    pub(crate) fn local<'a>(&self, array: &'a Array) -> Result<Span<'a>> {
        let span = self.source(array)?;
        let theirs = array.device();
        let ours = self.device();
        ensure!(
            theirs.id() == ours.id(),
            InvalidArgument,
            "the array is on {theirs} and the stream on {ours}; first copy it there, with \
             `copy_to`, or `copy` in Python"
        );
        Ok(span)
    }

    /// Checks that `array` is on this stream's device and may be written, and returns its bytes.
    #[inline(always)]
    pub(crate) fn destination<'a>(&self, array: &'a Array) -> Result<Span<'a>> {
        ensure!(array.is_writable(), InvalidArgument, "the array aliases read-only host memory");
        self.local(array)
    }

    /// Issues a command to the backend by calling `command`, and does what every command needs
    /// around that. An out-of-memory error gets its [call sites](Memory::blame). If the client is
    /// being recorded, the command appears on this stream's timeline with this `name` and `bytes`.
    #[inline]
    pub(crate) fn issue(
        &self,
        name: &str,
        bytes: Option<u64>,
        command: impl FnOnce() -> Result<Future>,
    ) -> Result<Future> {
        self.issue_with(name, bytes, command, |future| Ok(future.clone()))
    }

    /// Like [`issue`](Self::issue), for a command whose result is not a future. `end` gets the
    /// command's future from that result, and is called only during a recording.
    #[inline]
    pub(crate) fn issue_with<R>(
        &self,
        name: &str,
        bytes: Option<u64>,
        command: impl FnOnce() -> Result<R>,
        end: impl FnOnce(&R) -> Result<Future>,
    ) -> Result<R> {
        let issue = self.client().begin_issue();
        let result = command().map_err(|error| self.memory().blame(error))?;
        if let Some(issue) = issue
            && let Ok(future) = end(&result)
        {
            issue.follow(self, name, bytes, &future);
        }
        Ok(result)
    }

    /// A new array whose elements are stale: whatever the memory last held.
    #[track_caller]
    pub fn empty<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<Array> {
        self.empty_of(T::DTYPE, shape)
    }

    /// Like [`empty`](Self::empty), for a dtype known only at run time.
    #[track_caller]
    pub fn empty_of(&self, dtype: DType, shape: impl AsRef<[usize]>) -> Result<Array> {
        let layout = Layout::new(dtype, shape.as_ref())?;
        let buffer = self.backend()?.allocate(self.memory.kind(), &layout.value_type);
        Array::new(&self.memory, buffer.map_err(|error| self.memory.blame(error))?, layout)
    }

    /// A new array of zeros.
    #[track_caller]
    pub fn zeros<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<Array> {
        self.zeros_of(T::DTYPE, shape)
    }

    /// Like [`zeros`](Self::zeros), for a dtype known only at run time.
    #[track_caller]
    pub fn zeros_of(&self, dtype: DType, shape: impl AsRef<[usize]>) -> Result<Array> {
        let array = self.empty_of(dtype, shape)?;
        self.fill_scalar(&array, Scalar::zero(dtype))?;
        Ok(array)
    }

    /// Sets every element of `dst` to `value`.
    pub fn fill<T: Element>(&self, dst: &Array, value: T) -> Result<Future> {
        self.fill_scalar(dst, Scalar::new(value))
    }

    /// Like [`fill`](Self::fill), for a dtype known only at run time.
    pub fn fill_scalar(&self, dst: &Array, value: Scalar) -> Result<Future> {
        let layout = dst.layout();
        let given = value.dtype();
        ensure!(dst.dtype() == given, InvalidArgument, "the array is {layout}, not of {given}");
        let to = self.destination(dst)?;
        // SAFETY: `destination` has checked that the span is a writable array of this device. The
        // array has the value's dtype, so its offset and length are multiples of the value's size.
        self.issue("fill", Some(to.len), || unsafe { self.backend()?.fill(to, value) })
    }

    /// Copies `src`, which may be on any device of the client, over `dst`, which must be on this
    /// stream's device. The two must have the same dtype and shape, and must not overlap.
    pub fn copy(&self, src: &Array, dst: &Array) -> Result<Future> {
        let from = self.source(src)?;
        let to = self.destination(dst)?;
        ensure!(
            src.dtype() == dst.dtype() && src.shape() == dst.shape(),
            InvalidArgument,
            "cannot copy {} to {}",
            src.layout(),
            dst.layout()
        );
        ensure!(!overlap(&from, &to), InvalidArgument, "a copy's source overlaps its destination");
        let _span = span!("transfer", kind = "copy", bytes = to.len);
        // SAFETY: both spans are arrays of this client, and `to` is writable and on this device.
        // They were checked above to have the same type, and so the same length, and not to
        // overlap.
        let copy = || unsafe { self.backend()?.copy(from, to) };
        self.issue("copy", Some(to.len), || dst.traceback().charge(copy))
    }

    /// A new array with a copy of `src`, which may be on any device of the client.
    #[track_caller]
    pub fn copy_of(&self, src: &Array) -> Result<Array> {
        self.source(src)?;
        let dst = self.empty_of(src.dtype(), src.shape())?;
        self.copy(src, &dst)?;
        Ok(dst)
    }

    /// Runs `callback` on one of the runtime's threads, after this stream's earlier work and before
    /// its later work.
    ///
    /// The callback may block, which delays only the work that depends on it, and it may use the
    /// runtime. If it waits for work that cannot start until the callback has returned, that wait
    /// fails with [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock). A panic in it fails the
    /// future.
    pub fn call(&self, callback: impl FnOnce() + Send + 'static) -> Result<Future> {
        self.try_call(|| {
            callback();
            Ok(())
        })
    }

    /// Like [`call`](Self::call), for a callback that can fail. Its error fails the future, and
    /// becomes the `source` of the future's error.
    ///
    /// The client keeps that error, so one that owns an array or another handle of the client makes
    /// a cycle of references, and can leak it.
    pub fn try_call(
        &self,
        callback: impl FnOnce() -> Result<(), BoxError> + Send + 'static,
    ) -> Result<Future> {
        // Threads are reused, so reset the id, which an earlier callback on this thread may have
        // set.
        let callback = Box::new(|| with_execution_stream_id(0, callback));
        self.issue("callback", None, || self.backend()?.call(callback))
    }

    /// Makes this stream's later work wait until `future` is ready, which may belong to any client.
    /// Work on arrays is ordered automatically, and never needs this.
    pub fn wait_for(&self, future: &Future) -> Result<Future> {
        self.issue("wait for", None, || self.backend()?.wait_for(future))
    }

    /// The `CUstream` behind this stream, which is valid while the stream lives. The call waits
    /// until the device has been given all the work issued so far, so that whatever other code
    /// queues there next follows that work.
    pub fn native_handle(&self) -> Result<u64> {
        self.backend()?.native_handle()
    }

    /// A future that is ready when everything on this stream so far has ended, including what other
    /// code has queued on its [native stream](Self::native_handle).
    pub fn mark(&self) -> Result<Future> {
        self.wait_for(&Future::ready())
    }

    /// Waits for the work issued on this stream so far. If some of that work has failed and nobody
    /// has seen the failure yet, it is returned. Each failure is returned only once.
    pub fn synchronize(&self) -> Result<()> {
        self.backend()?.synchronize(None).map_err(|error| self.memory.blame(error))
    }

    /// Like [`synchronize`](Self::synchronize), with a timeout.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        self.backend()?
            .synchronize(deadline_after(timeout))
            .map_err(|error| self.memory.blame(error))
    }
}

impl Stream {
    /// An address that tells this stream from all others. It is that of the backend's stream, which
    /// separately made handles share. A forked child cannot reach the backend, so there only clones
    /// of one handle have the same identity.
    pub(crate) fn identity(&self) -> *const () {
        self.backend().map_or(Arc::as_ptr(&self.backend).cast(), |it| ptr::from_ref(it).cast())
    }
}

/// Handles to the same stream are equal, even if they make their arrays in different memory spaces.
impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Stream {}

impl Hash for Stream {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({})", self.device())
    }
}
