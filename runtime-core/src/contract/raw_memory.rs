//! Host memory that is lent to the runtime together with its owner.

use std::fmt;
use std::ptr::NonNull;

use crate::contract::{Element, Plain};

/// A range of host memory, and the owner that keeps it valid. Dropping it runs the owner's
/// destructor, which is user code, so a runtime drops it on a worker and under no lock.
pub struct RawMemory {
    address: *mut u8,
    len: usize,
    writable: bool,
    _owner: AliasableBox<dyn Send>,
}

// SAFETY: the owner is `Send` and is not touched until it is dropped. The memory is reached only
// through a raw pointer, and whoever follows that is responsible for ordering the accesses.
unsafe impl Send for RawMemory {}
// SAFETY: a shared reference gives only the raw pointer, and no access to the owner.
unsafe impl Sync for RawMemory {}

/// A box that may be moved while pointers to its contents are in use. Moving a real `Box` asserts
/// that it is the only way to them, which would invalidate those pointers.
struct AliasableBox<T: ?Sized>(NonNull<T>);

impl<T: Send + 'static> AliasableBox<T> {
    /// Boxes `value`, and returns a pointer to it beside the box, which has forgotten its type.
    fn new(value: T) -> (*mut T, AliasableBox<dyn Send>) {
        let value = NonNull::from(Box::leak(Box::new(value)));
        (value.as_ptr(), AliasableBox(value))
    }
}

impl<T: ?Sized> Drop for AliasableBox<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a leaked box, and is freed once, here.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl RawMemory {
    /// Lends `owner`'s elements for reading.
    pub fn read_only<T: Element, O: AsRef<[T]> + Send + 'static>(owner: O) -> Self {
        let (owner, _owner) = AliasableBox::new(owner);
        // SAFETY: the owner was just boxed, and nothing else touches it until the box is dropped.
        let data = unsafe { &*owner }.as_ref();
        let address = data.as_ptr().cast_mut().cast();
        Self { address, len: size_of_val(data), writable: false, _owner }
    }

    /// Lends `owner`'s elements for reading and writing.
    pub fn writable<T: Plain, O: AsMut<[T]> + Send + 'static>(owner: O) -> Self {
        let (owner, _owner) = AliasableBox::new(owner);
        // SAFETY: the owner was just boxed, and nothing else touches it until the box is dropped.
        let data = unsafe { &mut *owner }.as_mut();
        let len = size_of_val(data);
        Self { address: data.as_mut_ptr().cast(), len, writable: true, _owner }
    }

    /// Lends any memory.
    ///
    /// # Safety
    /// Until `owner` is dropped, the `len` bytes at `address` stay valid for reads, and for writes
    /// too if `writable`. Nothing else accesses them in a way that races with the runtime.
    pub unsafe fn from_raw(
        address: *mut u8,
        len: usize,
        writable: bool,
        owner: impl Send + 'static,
    ) -> Self {
        Self { address, len, writable, _owner: AliasableBox::new(owner).1 }
    }

    /// The address of the first byte.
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
