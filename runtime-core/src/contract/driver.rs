//! The driver level: what `ebbtide-engine` needs from a device.
//!
//! A driver has no policy. It allocates slabs, loads kernels and runs commands in order; hazards,
//! pooling and validation all happen above it.

use std::sync::Arc;

use crate::contract::compiler::Compiler;
use crate::contract::kernel::{Access, Grid, Signature, Source};
use crate::contract::replay::SharedSequence;
use crate::contract::{Error, MemoryId, PlatformInfo, Result, Scalar};
use crate::error;
use crate::time::{Offloaded, Tick};

/// A range of a slab.
#[derive(Clone, Copy, Debug)]
pub struct Region<S> {
    /// The slab.
    pub slab: S,
    /// The first byte.
    pub offset: u64,
    /// The number of bytes.
    pub len: u64,
}

impl<S: Copy> Region<S> {
    /// The `len` bytes from `offset` on within this region.
    #[inline]
    pub fn part(&self, offset: u64, len: u64) -> Self {
        debug_assert!(offset + len <= self.len);
        Self { slab: self.slab, offset: self.offset + offset, len }
    }
}

/// An argument of a launch.
#[derive(Clone, Copy, Debug)]
pub enum Arg<S> {
    /// An array, aligned for its dtype and perhaps empty, and what the kernel does with it.
    Array(Region<S>, Access),
    /// A scalar.
    Scalar(Scalar),
}

impl<S: Copy> Arg<S> {
    /// Its region and access, if it is an array.
    #[inline]
    pub fn array(&self) -> Option<(Region<S>, Access)> {
        match *self {
            Self::Array(region, access) => Some((region, access)),
            Self::Scalar(_) => None,
        }
    }
}

/// A kernel that a queue may keep for as long as it needs, and drop anywhere.
pub type SharedKernel<D> = Arc<Offloaded<<D as Driver>::Kernel>>;

/// One step of a queue. Later releases may add kinds; refuse an unknown one with
/// [`unsupported`](Self::unsupported).
#[non_exhaustive]
pub enum Command<'a, D: Driver> {
    /// Repeats `value` over a region that is not empty.
    Fill {
        /// Its offset and length are multiples of the value's size.
        dst: Region<D::Slab>,
        /// What to write.
        value: Scalar,
    },
    /// Copies between two regions of one length, which are not empty and do not overlap.
    Copy {
        /// What to read.
        src: Region<D::Slab>,
        /// What to write.
        dst: Region<D::Slab>,
    },
    /// Runs a kernel.
    Launch {
        /// The kernel.
        kernel: &'a SharedKernel<D>,
        /// Not empty.
        grid: Grid,
        /// They match the kernel's signature.
        args: &'a [Arg<D::Slab>],
    },
    /// Runs the steps of a sequence as one command. It may stop at a step that fails.
    Replay {
        /// The sequence, which is for this queue's device.
        sequence: &'a SharedSequence<D>,
        /// Arrays, perhaps empty, in spaces of full reach. One that is written overlaps no other.
        bindings: &'a [Arg<D::Slab>],
    },
    /// Does nothing but wait.
    Barrier,
}

impl<D: Driver> Command<'_, D> {
    /// The error for a kind of command that a driver does not know.
    #[cold]
    pub fn unsupported(&self) -> Error {
        crate::error!(Unsupported, "the driver does not know this kind of command; update it")
    }
}

impl<D: Driver> Clone for Command<'_, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D: Driver> Copy for Command<'_, D> {}

impl<D: Driver> Command<'_, D> {
    /// The memory that it touches, and how.
    pub fn accesses(&self) -> impl Iterator<Item = (Region<D::Slab>, Access)> {
        let (fixed, args): (_, &[_]) = match *self {
            Self::Fill { dst, .. } => ([None, Some((dst, Access::Overwrite))], &[]),
            Self::Copy { src, dst } => {
                ([Some((src, Access::Read)), Some((dst, Access::Overwrite))], &[])
            }
            Self::Launch { args, .. } | Self::Replay { bindings: args, .. } => ([None, None], args),
            Self::Barrier => ([None, None], &[]),
        };
        fixed.into_iter().flatten().chain(args.iter().filter_map(Arg::array))
    }
}

/// A platform's devices. It is dropped after its queues have stopped and its slabs are freed.
///
/// # Safety
/// Commands do what they say, to their regions only, in order and after their waits. A queue never
/// reports a tick while its work may still touch memory. A new slab's bytes are initialised,
/// and so are those of a page that has just been committed.
pub unsafe trait Driver: Sized + Send + Sync + 'static {
    /// Names an allocation, until it is freed.
    type Slab: Copy + PartialEq + Send + Sync + 'static;
    /// A loaded kernel.
    type Kernel: Send + Sync + 'static;
    /// A queue.
    type Queue: Queue<Self>;
    /// What it keeps with a [`Sequence`](crate::replay::Sequence), to replay it cheaply.
    type Recording: Default + Send + Sync + 'static;

    /// The platform and its devices.
    fn info(&self) -> PlatformInfo;

    /// Allocates `bytes`, more than zero. Fails with `OutOfMemory` where freeing might help.
    fn allocate(&self, memory: MemoryId, bytes: u64) -> Result<Self::Slab>;

    /// Frees a slab.
    ///
    /// # Safety
    /// It came from this driver's `allocate` or `import`, and no work uses it or ever will.
    unsafe fn free(&self, slab: Self::Slab);

    /// Copies from a host-visible region to the host, now.
    ///
    /// # Safety
    /// No unfinished work writes the region, and `dst` has room for it.
    unsafe fn read(&self, src: Region<Self::Slab>, dst: *mut u8) -> Result<()>;

    /// Copies from the host to a host-visible region, now.
    ///
    /// # Safety
    /// Nothing else uses the region, and `src` has as many bytes.
    unsafe fn write(&self, src: *const u8, dst: Region<Self::Slab>) -> Result<()>;

    /// Compiles or loads a kernel, for all devices. Fails with `Unsupported` for a foreign language.
    ///
    /// # Safety
    /// Loading may run code from `source`.
    unsafe fn load(&self, source: Source) -> Result<(Self::Kernel, Signature)>;

    /// The compiler for all its devices, if [`load`](Self::load) takes binaries.
    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        None
    }

    /// Refuses a [`Compiler`]'s target whose binaries `device` cannot run, and says why.
    fn check_target(&self, _device: usize, target: &str) -> Result<()> {
        Err(error!(Unsupported, "this backend loads no compiled kernels, for {target} or at all"))
    }

    /// Makes `kernel` ready on `device`. It precedes every launch under no lock, so the first call
    /// may be slow.
    fn prepare(&self, _device: usize, _kernel: &Self::Kernel) -> Result<()> {
        Ok(())
    }

    /// Refuses a launch that passes a limit of the device, before it takes a tick. `S` is a slab,
    /// or for a step of a sequence the index of a binding.
    fn check_launch<S: Copy + PartialEq>(
        &self,
        device: usize,
        kernel: &Self::Kernel,
        grid: Grid,
        args: &[Arg<S>],
    ) -> Result<()>;

    /// Makes a queue on `device` that reports to `progress`.
    fn queue(&self, device: usize, progress: Arc<dyn Progress>) -> Result<Self::Queue>;

    /// Makes a queue that will only be given copies, for a device with an engine just for those.
    fn transfer_queue(&self, device: usize, progress: Arc<dyn Progress>) -> Result<Self::Queue> {
        self.queue(device, progress)
    }

    /// Makes a queue over the native stream `handle`, which other code owns and uses too.
    ///
    /// # Safety
    /// The handle is valid now, and whenever the queue has a tick that it has not reported.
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
    /// The handle is valid.
    unsafe fn check_native_stream(&self, _device: usize, _handle: u64) -> Result<()> {
        Err(no_native_streams())
    }

    /// The native object that goes by `name` for `device`, or none if there is no such thing.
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

/// Runs commands in order, without ever waiting on the host.
pub trait Queue<D: Driver>: Send + Sync + 'static {
    /// Queues `command` to run after the earlier ones and after `waits`.
    ///
    /// It may keep the command in a batch, but must then start it without any further call. It
    /// must not wait for the device or call [`Progress`]. After an error nothing has been queued.
    ///
    /// # Safety
    /// Calls on one queue do not overlap, and their ticks rise, perhaps with gaps. Each wait names
    /// a tick that was submitted to another queue of this device, and flushed. The regions stay
    /// valid, and free of conflicting accesses, until the tick is reported.
    unsafe fn submit(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        command: Command<'_, D>,
    ) -> Result<()>;

    /// Starts whatever is batched up to `tick`. Any thread may call it at any time, even after
    /// [`stop`](Self::stop). It must not wait for the device or call [`Progress`].
    fn flush(&self, _tick: Tick) {}

    /// The native stream that it is.
    fn native_handle(&self) -> Result<u64> {
        Err(no_native_streams())
    }

    /// Makes the later work of the native stream `handle` wait for `tick`.
    ///
    /// # Safety
    /// The handle is valid, and the tick has been submitted and flushed.
    unsafe fn precede(&self, _tick: Tick, _handle: u64) -> Result<()> {
        Err(no_native_streams())
    }

    /// Blocks until the queue can no longer touch memory or call [`Progress`]. It is called once,
    /// when all the work of every queue has completed or been lost; for an adopted queue, perhaps
    /// as soon as its own has.
    fn stop(&self);
}

/// Where a queue reports. Call it from a thread of the driver's own, not inside a native callback,
/// and under no lock: it may submit more work.
pub trait Progress: Send + Sync {
    /// Everything up to `tick` has finished.
    fn complete(&self, tick: Tick);

    /// The command at `tick` failed. Say so before completing it or starting anything after it.
    fn fail(&self, tick: Tick, error: Error);

    /// Whether the inputs of the command at `tick` have failed, so that it had better be skipped.
    /// Ask once its waits are over.
    fn is_doomed(&self, tick: Tick) -> bool;

    /// The queue's device is lost, and may or may not have stopped.
    fn lose(&self, error: Error);
}

/// Lets commands use memory that the driver did not allocate.
pub trait Importer<S> {
    /// Wraps host memory as a slab of `memory`, which [`Driver::free`] unwraps. Fails
    /// with `Unsupported` where that cannot be done.
    ///
    /// # Safety
    /// The `bytes` at `address`, perhaps zero, stay valid until the slab is freed.
    unsafe fn import(&self, memory: MemoryId, address: *mut u8, bytes: u64) -> Result<S>;

    /// Like [`import`](Self::import), for what other code has allocated in `memory` itself, by the
    /// address that [`Exporter::address`] would give.
    ///
    /// # Safety
    /// As for `import`.
    unsafe fn import_native(&self, memory: MemoryId, address: *mut u8, bytes: u64) -> Result<S> {
        // SAFETY: the caller's promise.
        unsafe { self.import(memory, address, bytes) }
    }

    /// The space that other code's allocation at `address` is in, if the driver can tell.
    fn locate(&self, _address: usize) -> Result<Option<MemoryId>> {
        Ok(None)
    }
}

/// Lets other code use the driver's memory.
pub trait Exporter<S> {
    /// The address of a live slab: the host's if its space is host-visible, else the device's.
    fn address(&self, slab: S) -> Result<usize>;

    /// The native object that the slab is, where it is more than an address.
    fn native_buffer(&self, _slab: S) -> Option<u64> {
        None
    }

    /// Blocks until work that other code has queued on `device` has finished.
    fn synchronize(&self, device: usize) -> Result<()>;
}

/// Makes growable slabs: ranges of addresses that have memory behind only their committed pages.
///
/// A command's region may span any committed pages. Every offset and length that these methods are
/// given is a multiple of the page size.
pub trait Pager<S> {
    /// The bytes of a page of `memory`, a power of two, or none if that space has only plain slabs.
    fn page_size(&self, memory: MemoryId) -> Option<u64>;

    /// Reserves `bytes` of addresses in a space that has a page size. After an error the engine makes
    /// do with [`Driver::allocate`].
    fn reserve(&self, memory: MemoryId, bytes: u64) -> Result<S>;

    /// Puts memory behind pages. Fails with `OutOfMemory` where freeing might help. After an error
    /// none of the pages is committed.
    ///
    /// # Safety
    /// The pages lie within a slab that `reserve` gave, and none of them is committed.
    unsafe fn commit(&self, pages: Region<S>) -> Result<()>;

    /// Takes the memory away from pages, whichever calls committed them.
    ///
    /// # Safety
    /// The pages are committed, and no work uses them or will until they are committed again.
    unsafe fn release(&self, pages: Region<S>);

    /// Gives up a slab's addresses.
    ///
    /// # Safety
    /// `reserve` gave the slab for `bytes`, none of its pages is committed, and it is never used again.
    unsafe fn unreserve(&self, slab: S, bytes: u64);
}
