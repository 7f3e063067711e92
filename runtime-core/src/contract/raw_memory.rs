//! Host memory that is lent to the runtime together with its owner.

use std::fmt;
use std::ptr::NonNull;

use crate::contract::{Element, Plain};

/// A range of host memory, and the owner that keeps it valid. Dropping it drops the owner, which
/// is user code.
pub struct RawMemory {
    address: *mut u8,
    len: usize,
    writable: bool,
    _owner: Pinned<dyn Send>,
}

// SAFETY: the owner is `Send` and is not touched until it is dropped. The memory is reached only
// through a raw pointer, whose users answer for the order of their accesses.
unsafe impl Send for RawMemory {}
// SAFETY: as above; a shared reference gives no access to the owner.
unsafe impl Sync for RawMemory {}

/// A box that may be moved while its contents are borrowed, which a `Box` may not.
struct Pinned<T: ?Sized>(NonNull<T>);

impl<T: Send + 'static> Pinned<T> {
    fn new(value: T) -> (*mut T, Pinned<dyn Send>) {
        let value = NonNull::from(Box::leak(Box::new(value)));
        (value.as_ptr(), Pinned(value))
    }
}

impl<T: ?Sized> Drop for Pinned<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a leaked box, and is freed once, here.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl RawMemory {
    /// Lends `owner`'s elements for reading.
    pub fn read_only<T: Element, O: AsRef<[T]> + Send + 'static>(owner: O) -> Self {
        let (owner, _owner) = Pinned::new(owner);
        // SAFETY: the owner is alive, and stays borrowed like this until it is dropped.
        let data = unsafe { &*owner }.as_ref();
        let address = data.as_ptr().cast_mut().cast();
        Self { address, len: size_of_val(data), writable: false, _owner }
    }

    /// Lends `owner`'s elements for reading and writing.
    pub fn writable<T: Plain, O: AsMut<[T]> + Send + 'static>(owner: O) -> Self {
        let (owner, _owner) = Pinned::new(owner);
        // SAFETY: the owner is alive, and stays borrowed like this until it is dropped.
        let data = unsafe { &mut *owner }.as_mut();
        let len = size_of_val(data);
        Self { address: data.as_mut_ptr().cast(), len, writable: true, _owner }
    }

    /// Lends any memory.
    ///
    /// # Safety
    /// The `len` bytes at `address` stay valid, for writes too if `writable`, until `owner` is
    /// dropped, and nothing else accesses them in a way that races with the runtime.
    pub unsafe fn from_raw(
        address: *mut u8,
        len: usize,
        writable: bool,
        owner: impl Send + 'static,
    ) -> Self {
        Self { address, len, writable, _owner: Pinned::new(owner).1 }
    }

    /// The first byte.
    pub fn address(&self) -> *mut u8 {
        self.address
    }

    /// The number of bytes.
    pub fn size_in_bytes(&self) -> usize {
        self.len
    }

    /// Whether the runtime may write to it.
    pub fn is_writable(&self) -> bool {
        self.writable
    }
}

impl fmt::Debug for RawMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RawMemory({} bytes at {:p})", self.len, self.address)
    }
}
