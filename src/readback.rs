//! Reading an array's values on the host.

use std::mem::{self, MaybeUninit};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::{fmt, slice};

use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{ensure, error};

use crate::profile::span;
use crate::{Array, Bytes, DType, Element, Future, RawMemory, Result};

pub(crate) fn room_for<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| {
        let bytes = Bytes((len * size_of::<T>()) as u64);
        error!(OutOfMemory, "the host has no {bytes} to read an array into")
    })?;
    Ok(values)
}

/// A kernel may leave any byte in a bool array, and Rust allows only 0 and 1.
///
/// # Safety
/// `first` points to `len` initialised elements that nothing else accesses.
unsafe fn make_valid<T: Element>(first: *mut T, len: usize) {
    if T::DTYPE == DType::Bool {
        // SAFETY: the caller's promise; these elements are bytes.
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

    /// # Safety
    /// `dst` has room for the array, and nothing else accesses it.
    unsafe fn read_to(&self, dst: *mut u8) -> Result<()> {
        let span = self.span()?;
        // SAFETY: the caller's promise, and a view lies within its buffer.
        let read = || unsafe {
            let dst = slice::from_raw_parts_mut(dst.cast::<MaybeUninit<u8>>(), span.len as usize);
            span.buffer.read(span.offset, dst)
        };
        self.issue_read(|| read().map(|()| Future::ready())).map(drop)
    }

    /// Copies the elements into a new vector, as a `T` that takes the same bytes in all.
    fn read_as<T: Element>(&self) -> Result<Vec<T>> {
        let len = self.size_in_bytes() / size_of::<T>();
        let mut values = room_for::<T>(len)?;
        // SAFETY: the vector has room, and a read that succeeds initialises all of it.
        unsafe {
            self.read_to(values.as_mut_ptr().cast())?;
            make_valid(values.as_mut_ptr(), len);
            values.set_len(len);
        }
        Ok(values)
    }

    /// Waits for the last write, and for nothing else, and returns the elements in row-major order.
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
        /// Runs even if the read fails or an interrupt hook panics.
        struct MakeValid<T: Element>(*mut T, usize);
        impl<T: Element> Drop for MakeValid<T> {
            fn drop(&mut self) {
                // SAFETY: this is the caller's slice, which is still borrowed.
                unsafe { make_valid(self.0, self.1) }
            }
        }
        self.check_dtype::<T>()?;
        let layout = self.layout();
        let len = dst.len();
        ensure!(len == self.size(), InvalidArgument, "cannot read {layout} into {len} elements");
        let dst = MakeValid(dst.as_mut_ptr(), len);
        // SAFETY: the slice is ours, and as long as the array.
        unsafe { self.read_to(dst.0.cast()) }
    }

    fn check_room(&self, bytes: usize) -> Result<()> {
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
        self.check_room(dst.len())?;
        // SAFETY: the slice is ours, and as long as the array.
        unsafe { self.read_to(dst.as_mut_ptr()) }
    }

    /// Like [`read`](Self::read), for any dtype, into writable memory of the same size.
    pub fn read_raw(&self, dst: RawMemory) -> Result<Future> {
        self.check_room(dst.size_in_bytes())?;
        ensure!(dst.is_writable(), InvalidArgument, "cannot read an array into read-only memory");
        let span = self.span()?;
        // SAFETY: the checks above, and a view lies within its buffer.
        self.issue_read(|| unsafe { span.buffer.read_async(span.offset, dst) })
    }

    /// Starts to read the elements, as of now, without blocking. Later writes do not change them.
    #[doc(alias = "copy_to_host_async")]
    pub fn read<T: Element>(&self) -> Result<Readback<T>> {
        self.check_dtype::<T>()?;
        self.read_later()
    }

    /// Like [`read`](Self::read), as a `T` that takes the same bytes in all.
    pub(crate) fn read_later<T: Element>(&self) -> Result<Readback<T>> {
        let span = self.span()?;
        let len = self.size_in_bytes() / size_of::<T>();
        let mut values = room_for::<T>(len)?;
        let address = values.as_mut_ptr().cast();
        let values = Arc::new(Mutex::new(Rank::Leaf, values));
        // SAFETY: the vector has room, lives as long as this owner, and is taken only once the
        // read has succeeded. A view lies within its buffer.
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
    values: Arc<Mutex<Vec<T>>>,
    /// Zero once the values have been taken.
    len: usize,
}

impl<T: Element> Readback<T> {
    /// The read's completion, to wait for with a timeout, to join, or to give a callback.
    pub fn future(&self) -> &Future {
        &self.future
    }

    /// Blocks until the elements have arrived.
    pub fn wait(mut self) -> Result<Vec<T>> {
        self.future.wait().map(|()| self.take())
    }

    /// Only after the future has succeeded.
    fn take(&mut self) -> Vec<T> {
        let mut values = mem::take(&mut *self.values.lock());
        let len = mem::take(&mut self.len);
        // SAFETY: the read has initialised `len` elements, and touches them no more.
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
