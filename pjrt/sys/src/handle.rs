//! Pointers to objects that only one side of the API can look into, and the functions that free
//! them.

use std::ffi::c_void;
use std::{fmt, ptr};

/// A pointer to an object such as a [`Buffer`](crate::Buffer), or by default C's `void*`.
///
/// It owns nothing, and may be null. Unlike a raw pointer, it can be shared between threads.
#[repr(transparent)]
pub struct Handle<T = c_void>(pub *mut T);

/// Frees an object.
pub type Deleter<T> = unsafe extern "C" fn(object: Handle<T>);
/// Frees memory. `user_arg` is the value that was handed over together with this function.
pub type DataDeleter = unsafe extern "C" fn(data: *mut u8, user_arg: Handle);

// SAFETY: a handle is only an address. Every use of what it points to is unsafe in itself.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: a shared handle gives nothing but copies of that address.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// The handle of no object.
    pub const NULL: Self = Self(ptr::null_mut());

    /// Tells whether this is the handle of no object.
    #[inline]
    pub const fn is_null(self) -> bool {
        self.0.is_null()
    }
}

// Deriving these traits would require them of `T` too.
impl<T> Clone for Handle<T> {
    #[inline]
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> PartialEq for Handle<T> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Eq for Handle<T> {}

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handle").field(&self.0).finish()
    }
}
