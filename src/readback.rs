//! Reading an array's values on the host, either blocking or through a [`Readback`].
//!
//! A read belongs to no stream. It waits only for the last writes to the array's elements, and
//! later writes to them wait for it.

use std::mem::{self, MaybeUninit};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::{fmt, slice};

use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{ensure, error};

use crate::profile::span;
use crate::{Array, Bytes, DType, Element, Future, RawMemory, Result};

/// Like `Vec::with_capacity`, but returns an error instead of aborting if the host is out of
/// memory.
pub(crate) fn try_with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| {
        let bytes = Bytes((len * size_of::<T>()) as u64);
        error!(OutOfMemory, "the host has no {bytes} to read an array into")
    })?;
    Ok(values)
}

/// Turns every nonzero byte of a bool array into 1, and does nothing for other types. A kernel may
/// leave any byte in such an array, but a Rust `bool` must be 0 or 1.
///
/// # Safety
/// `first` must point to `len` initialised elements, which nothing else accesses during the call.
unsafe fn make_valid<T: Element>(first: *mut T, len: usize) {
    if T::DTYPE == DType::Bool {
        // SAFETY: the caller promises exclusive access to `len` initialised elements, and an
        // element of this dtype is one byte.
        let bytes = unsafe { slice::from_raw_parts_mut(first.cast::<u8>(), len) };
        bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
    }
}

impl Array {
    pub(crate) fn check_dtype<T: Element>(&self) -> Result<()> {
        let layout = self.layout();
        let given = T::DTYPE;
        ensure!(self.dtype() == given, InvalidArgument, "the array is {layout}, not of {given}");
        Ok(())
    }

    /// Issues a read by calling `read`, as [`Stream::issue`](crate::Stream::issue) does for a
    /// stream's commands. Staging memory for the read is charged to the array's call site.
    fn issue_read(&self, read: impl FnOnce() -> Result<Future>) -> Result<Future> {
        let bytes = self.size_in_bytes() as u64;
        let _span = span!("transfer", kind = "read", bytes);
        let issue = self.client().begin_issue();
        let future = self.traceback().charge(read).map_err(|error| self.memory().blame(error))?;
        if let Some(issue) = issue {
            issue.follow_read(self.device(), bytes, &future);
        }
        Ok(future)
    }

    /// Copies the array's bytes to `dst`, and blocks until they are there.
    ///
    /// # Safety
    /// `dst` must be valid for writes of the array's size in bytes, and nothing else may access
    /// that memory during the call.
    unsafe fn read_to(&self, dst: *mut u8) -> Result<()> {
        let span = self.span()?;
        // SAFETY: the caller promises exclusive access to `span.len` bytes at `dst`, which need not
        // be initialised. The range is within the buffer, as that of every view is.
        let read = || unsafe {
            let dst = slice::from_raw_parts_mut(dst.cast::<MaybeUninit<u8>>(), span.len as usize);
            span.buffer.read(span.offset, dst)
        };
        self.issue_read(|| read().map(|()| Future::ready())).map(drop)
    }

    /// Copies the array's bytes into a new vector. `T` is either the array's element type or `u8`.
    fn read_as<T: Element>(&self) -> Result<Vec<T>> {
        let len = self.size_in_bytes() / size_of::<T>();
        let mut values = try_with_capacity::<T>(len)?;
        // SAFETY: the new vector has capacity for all the bytes, and nothing else refers to it. A
        // read that succeeds initialises `len` elements, which `make_valid` then makes valid.
        unsafe {
            self.read_to(values.as_mut_ptr().cast())?;
            make_valid(values.as_mut_ptr(), len);
            values.set_len(len);
        }
        Ok(values)
    }

    /// Returns the elements in row-major order. It waits for the array's last write, and for no
    /// other work.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.check_dtype::<T>()?;
        self.read_as()
    }

    /// Like [`to_vec`](Self::to_vec), for any dtype: the elements' bytes as they lie in memory.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.read_as()
    }

    /// Like [`to_vec`](Self::to_vec), into a slice of the same length. After an error the slice may
    /// be partly overwritten.
    pub fn read_into<T: Element>(&self, dst: &mut [T]) -> Result<()> {
        /// Repairs the bools in the caller's slice when dropped. It is a guard so that this also
        /// happens if the read fails partway, or an interrupt hook panics.
        struct MakeValid<T: Element> {
            first: *mut T,
            len: usize,
        }
        impl<T: Element> Drop for MakeValid<T> {
            fn drop(&mut self) {
                // SAFETY: the fields describe the slice that was passed to `read_into`, which is
                // initialised and still borrowed exclusively.
                unsafe { make_valid(self.first, self.len) }
            }
        }
        self.check_dtype::<T>()?;
        let layout = self.layout();
        let len = dst.len();
        ensure!(len == self.size(), InvalidArgument, "cannot read {layout} into {len} elements");
        let dst = MakeValid { first: dst.as_mut_ptr(), len };
        // SAFETY: the slice is borrowed exclusively, and has the array's dtype and length.
        unsafe { self.read_to(dst.first.cast()) }
    }

    fn check_size(&self, bytes: usize) -> Result<()> {
        let layout = self.layout();
        ensure!(
            bytes == layout.bytes(),
            InvalidArgument,
            "cannot read {layout} into {bytes} bytes"
        );
        Ok(())
    }

    /// Like [`to_bytes`](Self::to_bytes), into a slice of the same length.
    pub fn read_bytes_into(&self, dst: &mut [u8]) -> Result<()> {
        self.check_size(dst.len())?;
        // SAFETY: the slice is borrowed exclusively, and was checked to have the array's size.
        unsafe { self.read_to(dst.as_mut_ptr()) }
    }

    /// Like [`read`](Self::read), for any dtype, into writable memory of the same size.
    pub fn read_raw(&self, dst: RawMemory) -> Result<Future> {
        self.check_size(dst.size_in_bytes())?;
        ensure!(dst.is_writable(), InvalidArgument, "cannot read an array into read-only memory");
        let span = self.span()?;
        // SAFETY: `dst` was checked to be writable and to have the array's size. The range is
        // within the buffer, as that of every view is.
        self.issue_read(|| unsafe { span.buffer.read_async(span.offset, dst) })
    }

    /// Starts to read the elements, without blocking. The result has the values as of this call:
    /// writes that are issued later do not change it.
    #[doc(alias = "copy_to_host_async")]
    pub fn read<T: Element>(&self) -> Result<Readback<T>> {
        self.check_dtype::<T>()?;
        self.read_later()
    }

    /// Like [`read`](Self::read), where `T` is either the array's element type or `u8`.
    pub(crate) fn read_later<T: Element>(&self) -> Result<Readback<T>> {
        let span = self.span()?;
        let len = self.size_in_bytes() / size_of::<T>();
        let mut values = try_with_capacity::<T>(len)?;
        let address = values.as_mut_ptr().cast();
        // The backend shares the vector, so that its memory outlives a `Readback` that is dropped
        // early.
        let values = Arc::new(Mutex::new(Rank::Leaf, values));
        // SAFETY: the vector has capacity for the span, and the clone of `values` keeps it
        // allocated for as long as the backend has `dst`. Nothing else touches it until the read
        // has succeeded. The range is within the buffer, as that of every view is.
        let future = self.issue_read(|| unsafe {
            let dst = RawMemory::from_raw(address, span.len as usize, true, values.clone());
            span.buffer.read_async(span.offset, dst)
        })?;
        Ok(Readback { future, values, len })
    }
}

/// An array's elements on their way to the host. Call [`wait`](Self::wait), or `.await` it.
#[must_use = "the values are lost unless they are waited for"]
pub struct Readback<T> {
    future: Future,
    /// The read fills this vector's spare capacity. Its length stays 0 until it is taken.
    values: Arc<Mutex<Vec<T>>>,
    /// How many elements are being read. It becomes 0 once the values have been taken.
    len: usize,
}

impl<T: Element> Readback<T> {
    /// The future of the read. Use it to wait with a timeout, to join it with others, or to attach
    /// a callback.
    pub fn future(&self) -> &Future {
        &self.future
    }

    /// Blocks until the elements have arrived.
    pub fn wait(mut self) -> Result<Vec<T>> {
        self.future.wait().map(|()| self.take())
    }

    /// Takes the values out. Call this only after the future has succeeded.
    fn take(&mut self) -> Vec<T> {
        let mut values = mem::take(&mut *self.values.lock());
        let len = mem::take(&mut self.len);
        // SAFETY: the future has succeeded, so the read has initialised `len` elements and no
        // longer touches them. On a second call the vector is empty and `len` is 0.
        unsafe {
            make_valid(values.as_mut_ptr(), len);
            values.set_len(len);
        }
        values
    }
}

impl<T: Element> std::future::Future for Readback<T> {
    type Output = Result<Vec<T>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.future).poll(context).map_ok(|()| self.take())
    }
}

impl<T> fmt::Debug for Readback<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Readback").field(&self.future).finish()
    }
}
