//! The client level: what the *facade*, the `ebbtide` crate that users call, needs from a runtime.
//!
//! `ebbtide-engine` implements this level over any [driver](crate::driver), and for most devices a
//! driver is far less work. Implement it directly only for a runtime that orders work and allocates
//! memory by itself, as `ebbtide-backend-pjrt` does for a PJRT plugin.
//!
//! A [`Client`] makes [`Stream`]s and loads [`Kernel`]s. A stream makes [`Buffer`]s and queues work
//! on them, and each piece of work returns a [`Future`].
//!
//! # Design choices
//!
//! - **The traits are object-safe.** The facade chooses a backend at run time, and holds it as `dyn
//!   Client`. An implementation gets its own buffer, stream or kernel back from a trait object by
//!   downcasting through [`Any`].
//! - **This level deals in bytes.** It is told a buffer's type only when it makes the buffer.
//!   Shapes, views and the validation of arguments belong to the facade, which passes a [`Span`] of
//!   bytes.
//! - **Devices and memory spaces are data,** in a [`PlatformInfo`], since they have no behaviour of
//!   their own here. A device is named by its index there.
//! - **Data orders the work.** The caller never passes events. A read follows the last writes of
//!   its bytes, and a write follows all their earlier uses, whichever streams they are on. A
//!   runtime may treat every use as one of the whole buffer, for order and for failures alike.
//! - **Abilities are asked for by name.** [`Client::compiler`], [`Client::graphs`] and
//!   [`Client::modules`] return `None` by default, and the other optional methods have defaults
//!   that decline or do nothing.
//!
//! # What the facade guarantees
//!
//! - Every span lies within a buffer of this client. A span that is written is writable, and
//!   overlaps no other span of the call unless the kernel allows that.
//! - A launch's kernel belongs to this client, and its arguments match the kernel's [`Signature`].
//! - A forked child neither calls nor drops anything that it has inherited.
//!
//! Any method may be called from any thread, at the same time as any other, and also from inside a
//! callback or destructor that the runtime is running. The facade does not check whether a buffer
//! has been deleted, since that may change at any moment; the runtime answers with [`deleted`].
//!
//! # What an implementation owes
//!
//! - **Anything may be dropped at any time.** No `Drop` blocks or panics. Work that has been issued
//!   keeps what it uses alive.
//! - **Progress needs no further call.** Futures finish and memory returns while the program
//!   sleeps.
//! - **User code runs on [`Workers`](crate::Workers).** That includes callbacks, and the
//!   destructors of [`RawMemory`] owners. It never runs under a lock or inside a callback of a
//!   native library.
//! - **Failure follows the data.** Work that fails marks what it would have written, and whatever
//!   reads that fails with the same cause. Unrelated work goes on, and `synchronize` reports each
//!   failure that nobody has seen once. [`Unobserved`](crate::Unobserved) keeps that list.
//! - **A wait that can never end is an error.** Make futures from a [`Promise`](crate::Promise) or
//!   a [`Ledger`](crate::Ledger), and declare what each waits for. Timeouts, interrupts and
//!   `WouldDeadlock` then need no further code.

use std::any::Any;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use crate::contract::compiler::Compiler;
use crate::contract::executable::Graphs;
use crate::contract::kernel::{Access, Grid, Signature, Source};
use crate::contract::module::Modules;
use crate::contract::observer::MemoryObserver;
use crate::contract::timing::{TimedWork, Timestamps};
use crate::contract::{
    BoxError, DType, Error, HostArray, MemoryId, MemoryKind, MemoryStats, PlatformInfo, RawMemory,
    Result, Scalar, ValueType,
};
use crate::error;
use crate::time::Future;

/// A function that a stream runs on the host, between its earlier and its later work.
pub type Callback = Box<dyn FnOnce() -> Result<(), BoxError> + Send>;

/// The function that gives the bytes for [`Stream::write_later`]. It is called at most once.
pub type Producer = Arc<dyn Fn() -> Result<HostArray> + Send + Sync>;

/// The error for any use of a deleted buffer other than a wait.
pub fn deleted() -> Error {
    error!(InvalidArgument, "the array has been deleted or donated")
}

/// The error for a wait on a deleted buffer. Programs written for jaxlib match its text.
pub fn deleted_wait() -> Error {
    error!(InvalidArgument, "BlockHostUntilReady() called on deleted or donated buffer")
}

/// A connection to one platform. Its streams, buffers and kernels keep the runtime working after
/// the client is dropped. Dropping the last of them starts a shutdown, without waiting for it.
///
/// # Safety
/// The implementation must guarantee the following.
///
/// - A read of a byte follows its last write, and a write follows all its earlier uses.
/// - Memory is neither reused nor returned to its owner while work may touch it.
/// - A new buffer's bytes are initialised, though they may be left over from another buffer.
pub unsafe trait Client: Send + Sync + 'static {
    /// The platform and its devices.
    fn info(&self) -> &PlatformInfo;

    /// The stream that `device` always has.
    fn default_stream(&self, device: usize) -> Result<Arc<dyn Stream>>;

    /// Makes another stream on `device`, whose work may run at the same time as that of other
    /// streams.
    fn new_stream(&self, device: usize) -> Result<Arc<dyn Stream>>;

    /// Makes a stream over the native stream `handle` of `device`, such as a `CUstream`, which
    /// other code owns and also submits work to.
    ///
    /// # Safety
    /// `handle` stays valid until the stream has been dropped and its work has completed.
    unsafe fn adopt_stream(&self, _device: usize, _handle: u64) -> Result<Arc<dyn Stream>> {
        Err(error!(Unsupported, "{} has no native streams", self.info().name))
    }

    /// Compiles or loads a kernel, for all devices.
    ///
    /// # Safety
    /// Loading may run native code from `source`, so the caller must trust that code.
    unsafe fn load_kernel(&self, source: Source) -> Result<Arc<dyn Kernel>>;

    /// The compiler for all its devices, if [`load_kernel`](Self::load_kernel) takes binaries.
    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        None
    }

    /// Checks that `device` can run binaries that were compiled for the [`Compiler::target`]
    /// `target`. The error says why not.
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

    /// The handle of the native object called `name`, such as `CUcontext`, that belongs to
    /// `device`. It is `None` for a name that the backend does not know.
    fn native_handle(&self, _device: usize, _name: &str) -> Result<Option<u64>> {
        Ok(None)
    }

    /// The space that other code's allocation at `address` is in, if the backend can tell.
    fn locate(&self, _address: usize) -> Result<Option<MemoryId>> {
        Ok(None)
    }

    /// Gives the client the observer that keeps its memory profile. The facade calls it once, just
    /// after making the client. Pass it on to
    /// [`Workers::set_memory_observer`](crate::Workers::set_memory_observer), so that out-of-memory
    /// errors in futures say who holds the memory.
    fn set_memory_observer(&self, _observer: Arc<dyn MemoryObserver>) {}

    /// Has the devices time the kernels, fills and copies that are issued from now on, if they can.
    /// The facade calls it when a recording starts.
    fn start_timing(&self) {}

    /// Stops the timing, if it is on. Returns the latest of the timed work that has ended, in the
    /// order in which each stream ran it.
    fn finish_timing(&self) -> Vec<TimedWork> {
        Vec::new()
    }

    /// The current statistics of a memory space.
    fn memory_stats(&self, memory: MemoryId) -> Result<MemoryStats>;

    /// Waits for all work issued so far, then reports one failure that the user has not been shown
    /// yet. Fails with `Timeout` at `deadline`.
    fn synchronize(&self, deadline: Option<Instant>) -> Result<()>;

    /// Starts the shutdown, so that new work is refused. The future is ready when the shutdown has
    /// ended.
    fn close(&self) -> Future;
}

/// A range of a buffer's bytes.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    /// The buffer.
    pub buffer: &'a dyn Buffer,
    /// The position of the span's first byte in the buffer.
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

/// Host data for a new buffer, and the terms on which the runtime may use it. Later releases may
/// add kinds, so refuse an unknown one with `Unsupported`.
#[derive(Debug)]
#[non_exhaustive]
pub enum HostData<'a> {
    /// The data may be read only during the call.
    Borrowed(&'a [u8]),
    /// The data is copied, perhaps after the call returns. Its owner is dropped when the copy
    /// completes.
    Lent(RawMemory),
    /// The memory itself becomes the buffer. If that cannot be done without a copy, the call fails.
    Shared(RawMemory),
    /// Like `Shared`, but other code has allocated the memory in the memory space itself, so the
    /// address may be a device's. That code has ordered its writes before the stream's later work.
    Native(RawMemory),
}

/// A sequence of work on one device.
///
/// The callers of its unsafe methods all owe the *rule for spans*: every span lies within a buffer
/// of this client, and a span that is written is writable and overlaps no other, unless the kernel
/// allows that.
pub trait Stream: Any + Send + Sync {
    /// Makes a buffer whose bytes are initialised but arbitrary.
    fn allocate(&self, memory: MemoryKind, value_type: &ValueType) -> Result<Arc<dyn Buffer>>;

    /// Makes a buffer that holds `data`, which has the size of `value_type`.
    fn put(
        &self,
        memory: MemoryKind,
        value_type: &ValueType,
        data: HostData<'_>,
    ) -> Result<Arc<dyn Buffer>>;

    /// Repeats `value` over `dst`, which is on this device.
    ///
    /// # Safety
    /// The [rule for spans](Stream) holds, and the span's offset and length are multiples of the
    /// value's size.
    unsafe fn fill(&self, dst: Span<'_>, value: Scalar) -> Result<Future>;

    /// Copies `src`, which may be on any device, to `dst`, which is on this stream's device.
    ///
    /// # Safety
    /// The [rule for spans](Stream) holds, and the two spans have the same length.
    unsafe fn copy(&self, src: Span<'_>, dst: Span<'_>) -> Result<Future>;

    /// Runs a kernel on buffers of this device.
    ///
    /// # Safety
    /// - The [rule for spans](Stream) holds.
    /// - The kernel is this client's, and the grid is not empty.
    /// - The arguments match the kernel's signature, and are aligned for their dtype.
    /// - The kernel is sound for these arguments, and does no more to each than its [`Access`]
    ///   says.
    unsafe fn launch(&self, kernel: &dyn Kernel, grid: Grid, args: &[Arg<'_>]) -> Result<Future>;

    /// Runs `callback` on a worker, after the stream's earlier work and before its later work.
    fn call(&self, callback: Callback) -> Result<Future>;

    /// Overwrites `dst`, which is on this device, with bytes that do not exist yet. Once `after` is
    /// ready, a worker calls `producer` to get them. If that fails, so does the write, unless `dst`
    /// has failed already. Collectives between processes deliver their results this way.
    ///
    /// # Safety
    /// The [rule for spans](Stream) holds, and the producer gives exactly as many bytes as `dst`
    /// has.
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

    /// Has the device read its clock once the stream's earlier work has ended. `timestamps` has that
    /// one reading when the future is ready.
    fn timestamp(&self, _timestamps: &Arc<Timestamps>) -> Result<Future> {
        Err(error!(Unsupported, "this backend cannot read its device's clock"))
    }

    /// Says, without blocking, what keeps the stream from taking `commands` more commands at once,
    /// which together are its first uses of `bytes` of buffers. The list is empty if nothing does.
    /// Otherwise the caller asks again when any one of the futures is ready, or gives up if that
    /// one fails. If the stream can never take so many commands, the error is `InvalidArgument`.
    fn obstacles_to_commands(&self, _commands: u64, _bytes: u64) -> Result<Vec<Future>> {
        Err(error!(Unsupported, "this backend cannot say when a stream has room"))
    }

    /// Like [`obstacles_to_commands`](Self::obstacles_to_commands), for making a buffer of `bytes`
    /// in `memory`. The default suits a runtime whose allocations never wait.
    fn obstacles_to_allocation(&self, _memory: MemoryKind, _bytes: u64) -> Result<Vec<Future>> {
        Ok(Vec::new())
    }

    /// Returns the handle of the native stream behind this one, after all the work issued so far
    /// has been submitted to it.
    fn native_handle(&self) -> Result<u64> {
        Err(error!(Unsupported, "this backend has no native streams"))
    }

    /// Waits for the stream's work issued so far, then reports one failure of that work that the
    /// user has not been shown yet. Fails with `Timeout` at `deadline`.
    fn synchronize(&self, deadline: Option<Instant>) -> Result<()>;
}

/// A handle to device memory. Dropping the last one deletes it.
pub trait Buffer: Any + Send + Sync {
    /// The future of the last writes of all its bytes.
    fn ready(&self) -> Result<Future>;

    /// Like [`ready`](Self::ready), for `bytes` alone. The default answers for the whole buffer.
    fn ready_within(&self, _bytes: Range<u64>) -> Result<Future> {
        self.ready()
    }

    /// Waits for the last writes of the bytes from `offset` on, and then fills `dst` with them.
    ///
    /// # Safety
    /// The `dst.len()` bytes from `offset` on lie within the buffer.
    unsafe fn read(&self, offset: u64, dst: &mut [MaybeUninit<u8>]) -> Result<()>;

    /// Like [`read`](Self::read), without blocking. Once the future is ready, `dst` is no longer
    /// touched.
    ///
    /// # Safety
    /// `dst` is writable, and as many bytes as it has, from `offset` on, lie within the buffer.
    unsafe fn read_async(&self, offset: u64, dst: RawMemory) -> Result<Future>;

    /// Checks that the buffer's bytes may be used as elements of `dtype`, whatever type it was made
    /// with. A runtime refuses if it does not keep every byte of this buffer as it was written.
    fn check_view(&self, _dtype: DType) -> Result<()> {
        Ok(())
    }

    /// Gives the memory up, without blocking. Work already issued still sees it.
    fn delete(&self);

    /// Whether it has been deleted.
    fn is_deleted(&self) -> bool;

    /// Whether the buffer has been *spilled*: moved to host memory to make room, so that it takes
    /// nothing from its own memory space for now.
    fn is_spilled(&self) -> bool {
        false
    }

    /// Whether the buffer is known to be alive and used by no unfinished work or export. A language
    /// binding asks before it lets its cycle collector see an object that the buffer borrows. False
    /// is always a safe answer.
    fn is_idle(&self) -> bool {
        false
    }

    /// A number that changes with every write that is issued, so that a copy on the host can be
    /// checked for staleness. It is `None` if writes cannot be counted, as when other code shares
    /// the memory.
    fn version(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Keeps the memory at its address for as long as the buffer lives. The caller holds an
    /// [`Export`] during the call. A runtime that never moves buffers need do nothing.
    fn pin_for_life(&self) {}

    /// Waits until other code may write the memory without disturbing a read that has been issued.
    /// As with [`export`](Self::export), the native stream `consumer` may be made to wait instead
    /// of this thread. The facade calls it just before it exports a writable buffer.
    ///
    /// # Safety
    /// `consumer`, if given, is a valid native stream.
    unsafe fn follow_reads(&self, _consumer: Option<u64>) -> Result<()> {
        Ok(())
    }

    /// Like [`follow_reads`](Self::follow_reads), for other code that will write only `bytes`. The
    /// default follows every read of the buffer.
    ///
    /// # Safety
    /// `consumer`, if given, is a valid native stream.
    unsafe fn follow_reads_within(&self, _bytes: Range<u64>, consumer: Option<u64>) -> Result<()> {
        // SAFETY: the caller guarantees that `consumer` is a valid native stream.
        unsafe { self.follow_reads(consumer) }
    }

    /// Waits for the last write, and keeps the memory in place so that other code can use it. If
    /// the device may still be writing, the native stream `consumer` is made to wait instead of
    /// this thread.
    ///
    /// # Safety
    /// `consumer`, if given, is a valid native stream.
    unsafe fn export(self: Arc<Self>, consumer: Option<u64>) -> Result<Export>;

    /// Like [`export`](Self::export), for other code that will use only `bytes`. The result still
    /// has the address of the buffer's first byte. The default follows every write of the buffer.
    ///
    /// # Safety
    /// `consumer`, if given, is a valid native stream.
    unsafe fn export_within(
        self: Arc<Self>,
        _bytes: Range<u64>,
        consumer: Option<u64>,
    ) -> Result<Export> {
        // SAFETY: the caller guarantees that `consumer` is a valid native stream.
        unsafe { self.export(consumer) }
    }
}

/// For implementations of [`Buffer::follow_reads`]: takes the result of waiting for one read, and
/// turns two errors into success.
///
/// `WouldDeadlock` means that the read is queued behind the calling callback, so it is meant to see
/// that callback's writes. `DeviceLost` means that the read fails whatever it sees.
// It is hidden because it only spares Ebbtide's two clients a copy of this rule.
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
    /// The handle of the native buffer object, if there is one, and the offset of this buffer in
    /// it.
    pub native: Option<(u64, u64)>,
    /// Keeps the memory valid, even past a deletion, until it is dropped.
    pub pin: Box<dyn Send + Sync>,
    /// It is none if the backend gains nothing from knowing where the other code's work ends.
    pub end_at: Option<EndExportAt>,
}

/// Tells the backend that the other code's work on an [`Export`] ends before a future, which is of
/// a stream of the buffer's device. The export's pin is dropped afterwards.
pub type EndExportAt = Box<dyn Fn(&Future) -> Result<()> + Send + Sync>;

impl Export {
    /// An export that has no native buffer object.
    pub fn new(address: usize, pin: Box<dyn Send + Sync>) -> Self {
        Self { address, native: None, pin, end_at: None }
    }
}

/// A loaded kernel.
pub trait Kernel: Any + Send + Sync {
    /// The kernel's name and parameters.
    fn signature(&self) -> &Signature;

    /// Whether it is known that no launch still keeps the kernel alive. It serves the same purpose
    /// as [`Buffer::is_idle`], and false is always a safe answer.
    fn is_idle(&self) -> bool {
        false
    }
}
