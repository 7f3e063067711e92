//! A driver's optional abilities with memory: importing it, exporting it, and growing it by pages.

#[cfg(doc)]
use super::Driver;
use super::Region;
use crate::contract::{MemoryId, Result};

/// Lets commands use memory that the driver did not allocate.
pub trait Importer<S> {
    /// Wraps host memory as a slab of the space `memory`, without copying it. [`Driver::free`]
    /// later undoes the wrapping and leaves the memory itself alone. Fails with `Unsupported` if
    /// the device cannot use that memory in place.
    ///
    /// # Safety
    /// The `bytes` at `address`, perhaps zero, stay valid until the slab is freed.
    unsafe fn import(&self, memory: MemoryId, address: *mut u8, bytes: u64) -> Result<S>;

    /// Like [`import`](Self::import), for memory that other code has allocated in the space
    /// `memory` itself. `address` is of the kind that [`Exporter::address`] gives, so it may be a
    /// device's.
    ///
    /// # Safety
    /// The `bytes` at `address`, perhaps zero, stay valid until the slab is freed.
    unsafe fn import_native(&self, memory: MemoryId, address: *mut u8, bytes: u64) -> Result<S> {
        // SAFETY: the caller keeps the memory valid until the slab is freed, as `import` requires.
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

    /// The handle of the native buffer behind the slab, such as a `VkBuffer`, if there is one.
    fn native_buffer(&self, _slab: S) -> Option<u64> {
        None
    }

    /// Blocks until all work that other code has queued on `device` has finished. The engine calls
    /// it before it reuses exported memory, which that code's kernels may still be using.
    fn synchronize(&self, device: usize) -> Result<()>;
}

/// Makes growable slabs: ranges of addresses that have memory behind only their committed pages.
///
/// A command's region may span any committed pages. Every offset and length that these methods are
/// given is a multiple of the page size.
pub trait Pager<S> {
    /// The bytes of a page of `memory`, a power of two, or none if that space has only plain slabs.
    fn page_size(&self, memory: MemoryId) -> Option<u64>;

    /// Reserves `bytes` of addresses, with no memory behind them, in a space that has a page size.
    /// After an error the engine falls back to [`Driver::allocate`].
    fn reserve(&self, memory: MemoryId, bytes: u64) -> Result<S>;

    /// Puts memory behind pages. Fails with `OutOfMemory` where freeing might help. After an error
    /// none of the pages is committed.
    ///
    /// # Safety
    /// The pages lie within a slab that `reserve` gave, and none of them is committed.
    unsafe fn commit(&self, pages: Region<S>) -> Result<()>;

    /// Takes the memory away from pages. They may have been committed by several different calls.
    ///
    /// # Safety
    /// The pages are committed, and no work uses them or will until they are committed again.
    unsafe fn release(&self, pages: Region<S>);

    /// Gives up a slab's addresses.
    ///
    /// # Safety
    /// `reserve` gave the slab for `bytes`, none of its pages is committed, and it is never used
    /// again.
    unsafe fn unreserve(&self, slab: S, bytes: u64);
}
