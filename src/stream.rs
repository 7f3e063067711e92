//! Streams, and the commands that need no kernel.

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
/// Order between streams is inferred: a read waits for the array's last write, and a write for its
/// reads too. Calls return once the work is queued, and block only when the stream is full or
/// memory is short. Dropping a stream cancels nothing.
#[derive(Clone)]
pub struct Stream {
    backend: Arc<Uninherited<Arc<dyn client::Stream>>>,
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

    #[inline]
    pub(crate) fn backend(&self) -> Result<&dyn client::Stream> {
        Ok(&**self.backend.get()?)
    }

    /// Its client.
    #[inline]
    pub fn client(&self) -> &Client {
        self.device().client()
    }

    /// Its device.
    #[inline]
    pub fn device(&self) -> &Device {
        self.memory.device()
    }

    /// Where this handle makes new arrays.
    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The same stream, through a handle that makes new arrays in another of the device's spaces.
    pub fn with_memory(&self, kind: MemoryKind) -> Result<Self> {
        Ok(Self { backend: self.backend.clone(), memory: self.device().memory(kind)? })
    }

    /// The bytes of an array of this client.
    #[inline]
    fn source<'a>(&self, array: &'a Array) -> Result<Span<'a>> {
        ensure!(array.client() == self.client(), InvalidArgument, "the array is of another client");
        array.span()
    }

    /// The bytes of an array of this device.
    #[inline]
    pub(crate) fn local<'a>(&self, array: &'a Array) -> Result<Span<'a>> {
        let span = self.source(array)?;
        let theirs = array.device();
        let ours = self.device();
        ensure!(
            theirs.id() == ours.id(),
            InvalidArgument,
            "the array is on {theirs} and the stream on {ours}; use `copy_to` first"
        );
        Ok(span)
    }

    /// The bytes of an array that this stream may write.
    #[inline]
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
        // SAFETY: the span is a writable array of this device, made of whole elements.
        self.issue("fill", Some(to.len), || unsafe { self.backend()?.fill(to, value) })
    }

    /// Copies `src`, from any device of the client, over `dst`, which is on this stream's. They
    /// have one dtype and shape, and do not overlap.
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
        // SAFETY: the checks above.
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

    /// Runs `callback` on a runtime thread, after this stream's earlier work and before its later.
    ///
    /// It may block, which delays only what depends on it, and may use the runtime. A wait in it for
    /// work that is behind it fails with [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock). A panic
    /// fails the future.
    pub fn call(&self, callback: impl FnOnce() + Send + 'static) -> Result<Future> {
        self.try_call(|| {
            callback();
            Ok(())
        })
    }

    /// Like [`call`](Self::call). An error fails the future, and is its error's `source`.
    pub fn try_call(
        &self,
        callback: impl FnOnce() -> Result<(), BoxError> + Send + 'static,
    ) -> Result<Future> {
        // Threads are reused, and no callback should inherit another's id.
        let callback = Box::new(|| with_execution_stream_id(0, callback));
        self.issue("callback", None, || self.backend()?.call(callback))
    }

    /// Makes this stream's later work wait until `future`, of any client, is ready. Work on arrays
    /// never needs this.
    pub fn wait_for(&self, future: &Future) -> Result<Future> {
        self.issue("wait for", None, || self.backend()?.wait_for(future))
    }

    /// The `CUstream` behind it, valid while it lives. This waits until the device has been given
    /// all the work issued so far, so whatever other code queues there next follows that work.
    pub fn native_handle(&self) -> Result<u64> {
        self.backend()?.native_handle()
    }

    /// The future of all that is on this stream so far, even what other code has queued on its
    /// native stream.
    pub fn mark(&self) -> Result<Future> {
        self.wait_for(&Future::ready())
    }

    /// Waits for the work issued on this stream so far. Then it returns a failure in that work
    /// which nobody has seen yet, if there is one; each is returned once.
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
    /// In a forked child, where the backend is out of reach, only clones are the same.
    pub(crate) fn identity(&self) -> *const () {
        self.backend().map_or(Arc::as_ptr(&self.backend).cast(), |it| ptr::from_ref(it).cast())
    }
}

/// Handles are equal if they are of one stream, wherever they make their arrays.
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
