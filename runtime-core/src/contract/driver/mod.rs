//! The driver level: what `ebbtide-engine` needs from a device.
//!
//! Implement [`Driver`] and [`Queue`], and give the driver to
//! `ebbtide::Client::builder().driver(..)`. The engine builds arrays, streams, futures, memory
//! pools and graphs on top of it. `ebbtide-testkit` has a conformance suite to run against the
//! result.
//!
//! # Terms
//!
//! | Term | Meaning |
//! |---|---|
//! | Memory space | One kind of memory of one device, named by a [`MemoryId`] |
//! | Slab | One allocation of the driver's. The engine cuts many arrays out of one slab |
//! | [`Region`] | A range of bytes in a slab |
//! | [`Queue`] | Runs [`Command`]s in order on one device. Each of the engine's streams has one |
//! | [`Tick`] | A command's number on its queue. Reporting a tick also reports all earlier ones |
//!
//! # Design choices
//!
//! - **A driver has no policy.** It allocates slabs, loads kernels and runs commands. It does not
//!   pool memory, track which command uses which array, or retry. The engine does all that once for
//!   every backend.
//! - **The traits are unsafe and check little.** A driver may assume every guarantee below, and
//!   checks only what the engine cannot know, such as the limits of its device.
//! - **Dispatch is static.** The engine is generic over [`Driver`], so a launch reaches
//!   [`Queue::submit`] with no virtual call, and borrows its arguments.
//! - **A device never waits on the host.** A queue is only told to wait for work that another queue
//!   has already been given. So a driver needs no host-side events, and may map all its queues to
//!   one hardware queue without a deadlock.
//! - **The driver reports completion; nobody asks for it.** Each queue has a thread that calls
//!   [`Progress`]. So futures finish and memory returns while the program sleeps.
//! - **Optional abilities have defaults that decline.** Without a [`Compiler`] there is no compile
//!   cache. Without an [`Importer`] or [`Exporter`], memory is copied in and out and never shared.
//!   Without a [`Pager`], slabs have a fixed size.
//!
//! # What the engine guarantees
//!
//! - Every region lies within a live slab, and stays valid until its command's tick is reported.
//! - Commands that conflict, because one writes what the other uses, are ordered by their queue or
//!   by the waits that come with them. Within one queue the driver must keep that order, with
//!   barriers if its hardware needs them.
//! - Fills, copies and grids are not empty. A launch's arguments match the kernel's [`Signature`],
//!   and the launch has passed [`Driver::prepare`] and [`Driver::check_launch`].
//! - A queue gets only the fills and copies that the [`Reach`](crate::Reach) of their spaces
//!   allows. [`Driver::read`] and [`Driver::write`] get only host-visible regions; for other memory
//!   the engine copies through the device's pinned space.
//! - Calls of [`Queue::submit`] on one queue never overlap. Any other method may be called from
//!   several threads at once.
//! - A slab is freed only when no work uses it. After the loss of a device, that means after
//!   [`Queue::stop`].
//!
//! The engine holds locks of its own while it calls some methods, such as [`Queue::submit`] and
//! [`Driver::check_launch`]. So a driver never calls back into the runtime from one of its methods,
//! and only reports to [`Progress`] from its own threads.
//!
//! # The life of a command
//!
//! 1. The engine calls [`Queue::submit`] with the command, its tick, and the ticks of other queues
//!    that must finish first. The queue starts it, or adds it to a batch that will start by itself.
//! 2. If another queue or a thread is about to wait for the command, the engine calls
//!    [`Queue::flush`].
//! 3. The command runs. A queue that runs commands on the host can first ask
//!    [`Progress::is_doomed`], and skip a command whose inputs have failed. If the command fails,
//!    the queue calls [`Progress::fail`].
//! 4. The queue calls [`Progress::complete`], even for a command that failed or was skipped. From
//!    then on the engine may reuse the command's memory.
//!
//! If the device stops answering, the queue calls [`Progress::lose`] instead. All unfinished work
//! then fails, but its memory is left alone until [`Queue::stop`] has returned.
//!
//! # Help
//!
//! [`support`](crate::support) has the tools that Ebbtide's own drivers use. A GPU driver will want
//! [`Batcher`](crate::support::batching::Batcher), which provides a queue's thread and decides when
//! to submit, and [`NativeCall`](crate::support::process::NativeCall) around each call into the
//! vendor's library.

mod command;
mod memory;

use std::sync::Arc;

pub use self::command::{Arg, Command, Region, SharedKernel};
pub use self::memory::{Exporter, Importer, Pager};
use crate::contract::compiler::Compiler;
use crate::contract::executable::ReplayStats;
use crate::contract::kernel::{Grid, Signature, Source};
use crate::contract::library::LibraryMode;
use crate::contract::timing::Timestamps;
use crate::contract::{Error, MemoryId, PlatformInfo, Result};
use crate::error;
use crate::time::Tick;

/// The devices of one platform, as the [module's documentation](self) describes. The engine drops
/// it after all its queues have stopped and all its slabs are freed.
///
/// # Safety
/// The implementation must guarantee the following.
///
/// - Each command does what its documentation says, and touches only its own regions.
/// - A queue runs its commands in order, each after the ticks that it was told to wait for.
/// - A queue never reports a tick as complete while that work may still touch memory.
/// - The bytes of a new slab, and of a page that has just been committed, are initialised. They
///   need not be zero.
pub unsafe trait Driver: Sized + Send + Sync + 'static {
    /// A cheap handle to an allocation, such as its address. It is valid until the slab is freed.
    type Slab: Copy + PartialEq + Send + Sync + 'static;
    /// A loaded kernel.
    type Kernel: Send + Sync + 'static;
    /// The driver's implementation of [`Queue`].
    type Queue: Queue<Self>;
    /// What the driver keeps with a [`Sequence`](crate::replay::Sequence) to replay it cheaply,
    /// such as a CUDA graph. Use `()` if a queue simply runs the steps one by one.
    type Recording: Default + Send + Sync + 'static;

    /// Describes the platform, its devices and their memory spaces.
    fn info(&self) -> PlatformInfo;

    /// Allocates a slab of `bytes`, which is more than zero. Fail with `OutOfMemory` if freeing
    /// other memory might help: the engine then reclaims what it can and tries again.
    fn allocate(&self, memory: MemoryId, bytes: u64) -> Result<Self::Slab>;

    /// Frees a slab.
    ///
    /// # Safety
    /// The slab came from this driver's [`allocate`](Self::allocate) or from its [`Importer`], and
    /// no work uses it now or later.
    unsafe fn free(&self, slab: Self::Slab);

    /// Copies a host-visible region to `dst`, on the calling thread.
    ///
    /// # Safety
    /// No unfinished work writes `src`, and `dst` is valid for writing `src.len` bytes.
    unsafe fn read(&self, src: Region<Self::Slab>, dst: *mut u8) -> Result<()>;

    /// Copies from `src` into a host-visible region, on the calling thread.
    ///
    /// # Safety
    /// Nothing else uses `dst`, and `src` is valid for reading `dst.len` bytes.
    unsafe fn write(&self, src: *const u8, dst: Region<Self::Slab>) -> Result<()>;

    /// Compiles or loads a kernel for all the devices, and says what parameters it takes. Fails
    /// with `Unsupported` for a form of [`Code`](crate::kernel::Code) that this driver does not
    /// take.
    ///
    /// # Safety
    /// Loading may run native code from `source`, so the caller must trust that code.
    unsafe fn load(&self, source: Source) -> Result<(Self::Kernel, Signature)>;

    /// The compiler for all its devices, if [`load`](Self::load) takes binaries.
    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        None
    }

    /// Checks that `device` can run binaries that were compiled for the [`Compiler::target`]
    /// `target`. The error says why not.
    fn check_target(&self, _device: usize, target: &str) -> Result<()> {
        Err(error!(Unsupported, "this backend loads no compiled kernels, for {target} or at all"))
    }

    /// Makes `kernel` ready to launch on `device`, for example by building a pipeline. The engine
    /// calls it under no lock before every launch, and once for each launch of a sequence. So the
    /// first call may be slow, but later ones must be cheap.
    fn prepare(&self, _device: usize, _kernel: &Self::Kernel) -> Result<()> {
        Ok(())
    }

    /// Refuses a launch that exceeds a limit of the device. It is called before the launch takes a
    /// tick, so the user gets the error at once. `S` is [`Slab`](Self::Slab), or for a step of a
    /// [sequence](crate::replay) the index of a binding.
    fn check_launch<S: Copy + PartialEq>(
        &self,
        device: usize,
        kernel: &Self::Kernel,
        grid: Grid,
        args: &[Arg<S>],
    ) -> Result<()>;

    /// The name under which recordings show the launches of `kernel` in a graph.
    fn kernel_name<'a>(&self, _kernel: &'a Self::Kernel) -> &'a str {
        "kernel"
    }

    /// Whether the queues of `device`, other than its [transfer queue](Self::transfer_queue), have
    /// [`Queue::submit_timed`].
    fn has_clock(&self, _device: usize) -> bool {
        false
    }

    /// How [library calls](crate::contract::library) work on this driver's memory, if they can.
    fn library_mode(&self) -> Option<LibraryMode> {
        None
    }

    /// Whether each replay binds the steps that [vary](crate::replay::Step::varies) anew. If not,
    /// graphs that have such steps are refused. By default it is true only of a driver that keeps
    /// no [`Recording`](Self::Recording), and so binds every step anew.
    fn replays_varying_steps(&self) -> bool {
        size_of::<Self::Recording>() == 0
    }

    /// How the replays of the sequence that has `recording` have run so far.
    fn replay_stats(&self, _recording: &Self::Recording) -> ReplayStats {
        ReplayStats::default()
    }

    /// Makes a queue on `device` that reports to `progress`.
    fn queue(&self, device: usize, progress: Arc<dyn Progress>) -> Result<Self::Queue>;

    /// Makes a queue that will only be given copies. Override it if the device has separate
    /// hardware for copying. The engine makes one for each direction.
    fn transfer_queue(&self, device: usize, progress: Arc<dyn Progress>) -> Result<Self::Queue> {
        self.queue(device, progress)
    }

    /// Makes a queue over the native stream `handle`, such as a `CUstream`, which other code owns
    /// and also submits work to.
    ///
    /// # Safety
    /// `handle` is a valid stream now, and whenever the queue has a tick that it has not reported.
    unsafe fn adopted_queue(
        &self,
        _device: usize,
        _handle: u64,
        _progress: Arc<dyn Progress>,
    ) -> Result<Self::Queue> {
        Err(no_native_streams())
    }

    /// Refuses a native stream that [`adopted_queue`](Self::adopted_queue) could not use.
    ///
    /// # Safety
    /// `handle` is a valid native stream.
    unsafe fn check_native_stream(&self, _device: usize, _handle: u64) -> Result<()> {
        Err(no_native_streams())
    }

    /// The handle of the native object called `name`, such as `CUcontext`, that belongs to
    /// `device`. It is `None` for a name that the driver does not know.
    fn native_handle(&self, _device: usize, _name: &str) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Whether queues of `device` can copy from `memory` of another device. Where they cannot, the
    /// data goes through the host.
    fn reaches_peer(&self, _device: usize, _memory: MemoryId) -> bool {
        false
    }

    /// The ability to use the user's host memory in place.
    fn importer(&self) -> Option<&dyn Importer<Self::Slab>> {
        None
    }

    /// The ability to share memory with other code.
    fn exporter(&self) -> Option<&dyn Exporter<Self::Slab>> {
        None
    }

    /// The ability to make slabs that grow and shrink by the page. The answer never changes.
    fn pager(&self) -> Option<&dyn Pager<Self::Slab>> {
        None
    }
}

fn no_native_streams() -> Error {
    error!(Unsupported, "this backend has no native streams; only cuda has")
}

/// Runs commands in order on one device, and reports their completion to its [`Progress`].
pub trait Queue<D: Driver>: Send + Sync + 'static {
    /// Queues `command` as `tick`. It must run after this queue's earlier commands, and after each
    /// queue in `waits` has reached the tick beside it.
    ///
    /// The queue may keep the command in a batch, but must then start that batch without any
    /// further call. This method must not wait for the device or call [`Progress`]. If it returns
    /// an error, nothing has been queued, unless [`has_queued_part`](Self::has_queued_part) holds.
    ///
    /// # Safety
    /// - Calls on one queue do not overlap, and their ticks rise, perhaps with gaps.
    /// - Each wait names a tick that was submitted to another queue of this device, and flushed.
    /// - The command's regions stay valid, and free of conflicting accesses, until the tick is
    ///   reported.
    unsafe fn submit(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        command: Command<'_, D>,
    ) -> Result<()>;

    /// Refuses commands while the queue cannot take them, as while other code captures its native
    /// stream. It is called before a command takes a tick, so the user gets the error at once.
    #[inline]
    fn check_ready(&self) -> Result<()> {
        Ok(())
    }

    /// Whether the latest submission failed after it may have queued a part of its command. The
    /// engine then fails the command, and submits a [`Command::Barrier`] with the same tick, so
    /// that the tick completes only after that part. If the barrier fails too, the device is lost.
    fn has_queued_part(&self) -> bool {
        false
    }

    /// Like [`submit`](Self::submit), but also reads the device's clock: once the earlier commands
    /// and the waits are over, and again after each of the command's
    /// [parts](Command::try_for_each_part). The queue gives those readings to `timestamps` before it
    /// reports the tick. It may leave out those of parts that it skips.
    ///
    /// # Safety
    /// The caller owes what the caller of `submit` does, and [`Driver::has_clock`] holds.
    unsafe fn submit_timed(
        &self,
        _tick: Tick,
        _waits: &[(&Self, Tick)],
        _command: Command<'_, D>,
        _timestamps: &Arc<Timestamps>,
    ) -> Result<()> {
        Err(error!(Unsupported, "this backend cannot read its device's clock"))
    }

    /// Calls `enqueue` with a native stream, and queues the work that it puts there as `tick`. That
    /// work uses `args`, and must run after the queue's earlier commands. With `timestamps`, it is
    /// timed as one part. A driver needs this for [`LibraryMode::OnStream`].
    ///
    /// `enqueue` runs user code, so call it under no lock; the engine holds none. It returns false
    /// if it has failed, which the engine then knows already. The tick must still be reported, once
    /// none of that work can touch memory. An error, other than the loss of the device, means that
    /// no work was queued, unless [`has_queued_part`](Self::has_queued_part) says so.
    ///
    /// # Safety
    /// The caller owes what the caller of [`submit`](Self::submit) does, and this call counts as one
    /// of those. It gives `timestamps` only if [`Driver::has_clock`] holds.
    unsafe fn submit_library_call(
        &self,
        _tick: Tick,
        _args: &[Arg<D::Slab>],
        _timestamps: Option<&Arc<Timestamps>>,
        _enqueue: &mut dyn FnMut(u64) -> bool,
    ) -> Result<()> {
        Err(no_native_streams())
    }

    /// Starts the commands up to `tick` that are still in a batch. Any thread may call it at any
    /// time, even after [`stop`](Self::stop). It must not wait for the device or call [`Progress`].
    fn flush(&self, _tick: Tick) {}

    /// The handle of the native stream behind this queue, such as a `CUstream`.
    fn native_handle(&self) -> Result<u64> {
        Err(no_native_streams())
    }

    /// Makes the later work of the native stream `handle` wait for `tick`. Fail with `Unavailable`
    /// if that stream cannot wait now; the engine then waits on the host.
    ///
    /// # Safety
    /// `handle` is a valid native stream, and `tick` has been submitted and flushed.
    unsafe fn precede(&self, _tick: Tick, _handle: u64) -> Result<()> {
        Err(no_native_streams())
    }

    /// Blocks until the queue can no longer touch memory or call [`Progress`].
    ///
    /// It is called once, when the work of every queue has completed or been lost. An
    /// [adopted](Driver::adopted_queue) queue may be stopped earlier, as soon as its own work has.
    fn stop(&self);
}

/// How a queue tells the engine what has become of its commands. The engine implements it.
///
/// Call it from a thread of the driver's own, under no lock, and not inside a callback of the
/// native library. The engine may respond by submitting more work, even to the same queue.
pub trait Progress: Send + Sync {
    /// Reports that every command up to `tick` has finished, and no longer touches memory.
    fn complete(&self, tick: Tick);

    /// Reports that the command at `tick` failed. Call it before completing that tick or starting
    /// any later command, so that the engine can fail the work that depends on it first.
    fn fail(&self, tick: Tick, error: Error);

    /// Whether an input of the command at `tick` has failed. The command has then failed already,
    /// so the queue may skip it, and only has to complete its tick. Ask after the command's waits
    /// are over.
    fn is_doomed(&self, tick: Tick) -> bool;

    /// Reports that the queue's device is lost. The device may or may not still be running.
    fn lose(&self, error: Error);
}
