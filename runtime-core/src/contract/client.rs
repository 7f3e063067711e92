//! The client level: what the facade needs from a runtime.
//!
//! `ebbtide-engine` implements it over any [driver](crate::driver). A runtime that orders work and
//! allocates memory by itself implements it directly. It deals in bytes, and is told a buffer's
//! type only when it makes one. Views and the validation of arguments belong to the facade.

use std::any::Any;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::Instant;

use crate::contract::compiler::Compiler;
use crate::contract::executable::Graphs;
use crate::contract::kernel::{Access, Grid, Signature, Source};
use crate::contract::module::Modules;
use crate::contract::observer::MemoryObserver;
use crate::contract::{
    BoxError, Error, HostArray, MemoryId, MemoryKind, MemoryStats, PlatformInfo, RawMemory, Result,
    Scalar, ValueType,
};
use crate::error;
use crate::time::Future;

/// A host callback.
pub type Callback = Box<dyn FnOnce() -> Result<(), BoxError> + Send>;

/// What gives the bytes of a write on the host, once.
pub type Producer = Arc<dyn Fn() -> Result<HostArray> + Send + Sync>;

/// The error for any use of a deleted buffer other than a wait.
pub fn deleted() -> Error {
    error!(InvalidArgument, "the array has been deleted or donated")
}

/// The error for a wait on a deleted buffer. Programs written for jaxlib match its text.
pub fn deleted_wait() -> Error {
    error!(InvalidArgument, "BlockHostUntilReady() called on deleted or donated buffer")
}

/// A connection to one platform. Its streams, buffers and kernels keep it working after it is
/// dropped; the last of them starts a shutdown that blocks nobody.
///
/// # Safety
/// Work is ordered by the data it uses: a read follows the last write, and a write follows all
/// earlier uses. Memory is neither reused nor returned to its owner while work may touch it, and a
/// new buffer's bytes are initialised.
pub unsafe trait Client: Send + Sync + 'static {
    /// The platform and its devices.
    fn info(&self) -> &PlatformInfo;

    /// The stream that `device` always has.
    fn default_stream(&self, device: usize) -> Result<Arc<dyn Stream>>;

    /// Another stream on `device`.
    fn new_stream(&self, device: usize) -> Result<Arc<dyn Stream>>;

    /// A stream over the native stream `handle` of `device`, which other code owns and uses too.
    ///
    /// # Safety
    /// The handle is valid until the stream has been dropped and its work has completed.
    unsafe fn adopt_stream(&self, _device: usize, _handle: u64) -> Result<Arc<dyn Stream>> {
        Err(error!(Unsupported, "{} has no native streams", self.info().name))
    }

    /// Compiles or loads a kernel, for all devices.
    ///
    /// # Safety
    /// Loading may run code from `source`.
    unsafe fn load_kernel(&self, source: Source) -> Result<Arc<dyn Kernel>>;

    /// The compiler for all its devices, if [`load_kernel`](Self::load_kernel) takes binaries.
    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        None
    }

    /// Refuses a [`Compiler`]'s target whose binaries `device` cannot run, and says why.
    fn check_target(&self, _device: usize, _target: &str) -> Result<()> {
        Err(error!(Unsupported, "{} loads no compiled kernels", self.info().name))
    }

    /// The ability to run graphs of kernels.
    fn graphs(&self) -> Option<&dyn Graphs> {
        None
    }

    /// The ability to compile StableHLO.
    fn modules(&self) -> Option<&dyn Modules> {
        None
    }

    /// The native object that goes by `name` for `device`, or none if there is no such thing.
    fn native_handle(&self, _device: usize, _name: &str) -> Result<Option<u64>> {
        Ok(None)
    }

    /// The space that other code's allocation at `address` is in, if the backend can tell.
    fn locate(&self, _address: usize) -> Result<Option<MemoryId>> {
        Ok(None)
    }

    /// Names who is told of the memory that it takes for itself, and who explains a lack of memory.
    #[doc(hidden)]
    fn set_memory_observer(&self, _observer: Arc<dyn MemoryObserver>) {}

    /// A snapshot of a memory space.
    fn memory_stats(&self, memory: MemoryId) -> Result<MemoryStats>;

    /// Waits for all work issued so far, then reports one failure that nobody has seen.
    fn synchronize(&self, deadline: Option<Instant>) -> Result<()>;

    /// Refuses new work, and returns the future of the shutdown.
    fn close(&self) -> Future;
}

/// A range of a buffer's bytes.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    /// The buffer.
    pub buffer: &'a dyn Buffer,
    /// The first byte.
    pub offset: u64,
    /// The number of bytes.
    pub len: u64,
}

/// An argument of a launch.
#[derive(Clone, Copy)]
pub enum Arg<'a> {
    /// An array, and what the kernel does with it.
    Array(Span<'a>, Access),
    /// A scalar.
    Scalar(Scalar),
}

/// Host data for a new buffer, and the contract for it. Refuse an unknown one as unsupported.
#[derive(Debug)]
#[non_exhaustive]
pub enum HostData<'a> {
    /// It is read only during the call.
    Borrowed(&'a [u8]),
    /// It is lent until the transfer completes.
    Lent(RawMemory),
    /// It becomes the buffer, with no copy, or the call fails.
    Shared(RawMemory),
    /// Like `Shared`, but other code has allocated it in the memory space itself, and has ordered
    /// its writes before the stream's later work. The address need not be the host's.
    Native(RawMemory),
}

/// A sequence of work on one device.
///
/// The unsafe methods share a contract: every span lies within a buffer of this client, and a
/// written span is writable and overlaps no other, unless the kernel allows it.
pub trait Stream: Any + Send + Sync {
    /// A buffer with stale contents.
    fn allocate(&self, memory: MemoryKind, value_type: &ValueType) -> Result<Arc<dyn Buffer>>;

    /// A buffer that holds `data`, which has the type's size.
    fn put(
        &self,
        memory: MemoryKind,
        value_type: &ValueType,
        data: HostData<'_>,
    ) -> Result<Arc<dyn Buffer>>;

    /// Repeats `value` over `dst`, which is on this device.
    ///
    /// # Safety
    /// See the trait. The span's offset and length are multiples of the value's size.
    unsafe fn fill(&self, dst: Span<'_>, value: Scalar) -> Result<Future>;

    /// Copies `src`, from any device, to `dst`, which is on this one.
    ///
    /// # Safety
    /// See the trait. The spans have one length.
    unsafe fn copy(&self, src: Span<'_>, dst: Span<'_>) -> Result<Future>;

    /// Runs a kernel on buffers of this device.
    ///
    /// # Safety
    /// See the trait. The kernel is this client's, the grid is not empty, the arguments match the
    /// signature and are aligned for their dtype, and the kernel is sound for them and does no more
    /// than their accesses say.
    unsafe fn launch(&self, kernel: &dyn Kernel, grid: Grid, args: &[Arg<'_>]) -> Result<Future>;

    /// Runs `callback` on the host after the earlier work, and before the later.
    fn call(&self, callback: Callback) -> Result<Future>;

    /// Overwrites `dst`, which is on this device, with what `producer` gives on a worker once `after`
    /// is ready. Its error is the write's, unless `dst` has failed already. Collectives need this.
    ///
    /// # Safety
    /// See the trait. The producer gives as many bytes as the span has.
    unsafe fn write_later(
        &self,
        _dst: Span<'_>,
        _after: &Future,
        _producer: Producer,
    ) -> Result<Future> {
        Err(error!(Unsupported, "this backend has no collectives"))
    }

    /// Makes later work wait until `future` is ready.
    fn wait_for(&self, future: &Future) -> Result<Future>;

    /// The native stream behind it, once that has been given all the work issued so far.
    fn native_handle(&self) -> Result<u64> {
        Err(error!(Unsupported, "this backend has no native streams"))
    }

    /// Waits for the work issued so far, then reports one failure in it that nobody has seen.
    fn synchronize(&self, deadline: Option<Instant>) -> Result<()>;
}

/// A handle to device memory. Dropping the last one deletes it.
pub trait Buffer: Any + Send + Sync {
    /// The future of the last write.
    fn ready(&self) -> Result<Future>;

    /// Fills `dst` with the bytes from `offset` on, as of the last write, and blocks until then.
    ///
    /// # Safety
    /// The range lies within the buffer.
    unsafe fn read(&self, offset: u64, dst: &mut [MaybeUninit<u8>]) -> Result<()>;

    /// Like [`read`](Self::read), without blocking. Once the future is ready, `dst` is no longer
    /// touched.
    ///
    /// # Safety
    /// The range lies within the buffer, and `dst` is writable.
    unsafe fn read_async(&self, offset: u64, dst: RawMemory) -> Result<Future>;

    /// Gives the memory up, without blocking. Work already issued still sees it.
    fn delete(&self);

    /// Whether it has been deleted.
    fn is_deleted(&self) -> bool;

    /// Whether it has been moved to the host, and so takes nothing from its memory space.
    #[doc(hidden)]
    fn is_spilled(&self) -> bool {
        false
    }

    /// Whether it is known to be alive, with no unfinished work that uses it.
    #[doc(hidden)]
    fn is_idle(&self) -> bool {
        false
    }

    /// A number that changes with every write issued, unless other code may write it too.
    #[doc(hidden)]
    fn version(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Keeps the memory in place for as long as the buffer lives. The caller holds an export.
    #[doc(hidden)]
    fn pin_for_life(&self) {}

    /// Like [`export`](Self::export), waits until other code may write the memory without disturbing
    /// a read that has been issued. The caller exports it next.
    ///
    /// # Safety
    /// `consumer` is a valid stream.
    #[doc(hidden)]
    unsafe fn follow_reads(&self, _consumer: Option<u64>) -> Result<()> {
        Ok(())
    }

    /// Waits until other code may use the memory, and keeps it in place for that code.
    /// Where the device may still be writing it, the native stream `consumer` is made to wait.
    ///
    /// # Safety
    /// `consumer` is a valid stream.
    unsafe fn export(self: Arc<Self>, consumer: Option<u64>) -> Result<Export>;
}

/// The result of [following](Buffer::follow_reads) one read. A read that is behind the calling callback
/// comes after that callback's writes, and one on a lost device fails whatever it sees.
#[doc(hidden)]
pub fn unless_it_comes_later(followed: Result<()>) -> Result<()> {
    use crate::ErrorKind::{DeviceLost, WouldDeadlock};
    match followed {
        Err(error) if matches!(error.kind(), WouldDeadlock | DeviceLost) => Ok(()),
        other => other,
    }
}

/// Memory that is shared with code outside the runtime.
#[non_exhaustive]
pub struct Export {
    /// The address of the buffer's first byte, in the device's address space.
    pub address: usize,
    /// The native buffer object, if there is one, and where in it this buffer starts.
    pub native: Option<(u64, u64)>,
    /// Keeps the memory valid, even past a deletion, until it is dropped.
    pub pin: Box<dyn Send + Sync>,
}

impl Export {
    /// One with no native buffer object.
    pub fn new(address: usize, pin: Box<dyn Send + Sync>) -> Self {
        Self { address, native: None, pin }
    }
}

/// A loaded kernel.
pub trait Kernel: Any + Send + Sync {
    /// What it takes.
    fn signature(&self) -> &Signature;

    /// Whether the runtime is known to keep it for no launch.
    #[doc(hidden)]
    fn is_idle(&self) -> bool {
        false
    }
}
