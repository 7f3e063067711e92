//! Making arrays from the host's data.
//!
//! The calls differ in their *contract*, which says how long the runtime may use the host's memory:
//!
//! - *Borrowed* memory is read before the call returns.
//! - *Lent* memory comes with an owner, which the runtime keeps until the transfer has completed.
//! - *Shared* memory is not copied. It becomes the array's buffer, which is called *aliasing* it.
//!
//! Every call picks a contract and ends in [`Stream::put_at`].

use std::sync::Arc;

use ebbtide_runtime_core::client::HostData as Contract;
use ebbtide_runtime_core::ensure;

use crate::array::Layout;
use crate::profile::span;
use crate::{
    Array, DType, Element, Future, MemoryKind, Plain, RawMemory, Result, Stream, Traceback,
};

/// Elements on the host, for [`Stream::put`].
///
/// A reference (`&[T]`, `&Vec<T>`, `&[T; N]`) or a Rust array is read before the call returns. An
/// owner (`Vec<T>`, `Box<[T]>`, `Arc<[T]>`) is kept by the runtime until the transfer has
/// completed, so the call need not wait for the data to be read.
pub trait HostData<T>: private::Sealed<T> {}

impl<T, D: private::Sealed<T>> HostData<T> for D {}

mod private {
    pub trait Sealed<T> {
        /// Passes the data to `take`, under the contract that suits its type. It is not simply
        /// returned, because a Rust array that is passed by value lives only during this call.
        fn hand_over<R>(self, take: impl FnOnce(super::Contract<'_>) -> R) -> R;
    }
}

macro_rules! host_data {
    (borrowed: $([$($generic:tt)*] $borrowed:ty),*; lent: $($lent:ty),*) => {
        $(impl<T: Element, $($generic)*> private::Sealed<T> for $borrowed {
            fn hand_over<R>(self, take: impl FnOnce(Contract<'_>) -> R) -> R {
                take(Contract::Borrowed(as_bytes(&self[..])))
            }
        })*
        $(impl<T: Element> private::Sealed<T> for $lent {
            fn hand_over<R>(self, take: impl FnOnce(Contract<'_>) -> R) -> R {
                take(Contract::Lent(RawMemory::read_only(self)))
            }
        })*
    };
}

host_data! {
    borrowed: [] &[T], [] &Vec<T>, [const N: usize] &[T; N], [const N: usize] [T; N];
    lent: Vec<T>, Box<[T]>, Arc<[T]>
}

fn as_bytes<T: Element>(values: &[T]) -> &[u8] {
    // SAFETY: the result covers exactly the memory of `values`, for the same lifetime. `Element`
    // promises that the type has no padding, so every byte is initialised.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

/// Kernels use aliased memory where it is, so it has to be aligned for its dtype.
fn check_aligned(memory: &RawMemory, dtype: DType) -> Result<()> {
    let address = memory.address();
    let alignment = dtype.alignment();
    ensure!(
        address.addr().is_multiple_of(alignment),
        InvalidArgument,
        "memory at {address:p} is not aligned to the {alignment} bytes of {dtype}; copy it instead"
    );
    Ok(())
}

impl Stream {
    #[track_caller]
    fn put_contract(&self, data: Contract<'_>, dtype: DType, shape: &[usize]) -> Result<Array> {
        self.put_at(Traceback::capture(self.client()), data, dtype, shape)
    }

    /// Checks `data` against the type, issues the transfer, and makes the array, as made at `site`.
    fn put_at(
        &self,
        site: Traceback,
        data: Contract<'_>,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Array> {
        let mut layout = Layout::new(dtype, shape)?;
        let (given, aliased) = match &data {
            Contract::Borrowed(bytes) => (bytes.len(), false),
            Contract::Lent(host) => (host.size_in_bytes(), false),
            Contract::Shared(host) | Contract::Native(host) => {
                check_aligned(host, dtype)?;
                layout.writable = host.is_writable();
                layout.misalignment = (host.address().addr() % Layout::MAX_ALIGNMENT) as u8;
                (host.size_in_bytes(), true)
            }
            _ => unreachable!("this file makes no other contract"),
        };
        let wanted = layout.bytes();
        let size = dtype.size();
        ensure!(
            given == wanted,
            InvalidArgument,
            "{layout} needs {} elements ({wanted} bytes), but the data has {} ({given} bytes)",
            wanted / size,
            given / size
        );
        let kind = if aliased { "alias" } else { "put" };
        let bytes = given as u64;
        let _span = span!("transfer", kind, bytes);
        let put = || self.backend()?.put(self.memory().kind(), &layout.value_type, data);
        let buffer =
            self.issue_with(kind, Some(bytes), || site.charge(put), |buffer| buffer.ready())?;
        Array::made_at(site, self.memory(), buffer, layout, aliased)
    }

    /// A new array with a copy of `data`, which is in row-major order. Nothing that you do to the
    /// source after the call can affect the array; [`HostData`] says why.
    #[track_caller]
    pub fn put<T: Element>(
        &self,
        data: impl HostData<T>,
        shape: impl AsRef<[usize]>,
    ) -> Result<Array> {
        let site = Traceback::capture(self.client());
        data.hand_over(|data| self.put_at(site, data, T::DTYPE, shape.as_ref()))
    }

    /// Like [`put`](Self::put), from the bytes of elements of any dtype.
    #[track_caller]
    pub fn put_bytes(
        &self,
        bytes: &[u8],
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Result<Array> {
        self.put_contract(Contract::Borrowed(bytes), dtype, shape.as_ref())
    }

    /// Like [`put`](Self::put), from any owner of elements. The owner is dropped when the transfer
    /// has completed, possibly on one of the runtime's threads.
    #[track_caller]
    pub fn put_lent<T: Element>(
        &self,
        owner: impl AsRef<[T]> + Send + 'static,
        shape: impl AsRef<[usize]>,
    ) -> Result<Array> {
        self.put_contract(Contract::Lent(RawMemory::read_only(owner)), T::DTYPE, shape.as_ref())
    }

    /// Like [`put_lent`](Self::put_lent), for any host memory and dtype.
    #[track_caller]
    pub fn put_raw(
        &self,
        memory: RawMemory,
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Result<Array> {
        self.put_contract(Contract::Lent(memory), dtype, shape.as_ref())
    }

    /// A read-only array that uses `owner`'s memory in place, at whatever address that is.
    ///
    /// This never copies. If the backend cannot use the memory in place, the call fails with
    /// [`Unsupported`](crate::ErrorKind::Unsupported). The owner is dropped on one of the runtime's
    /// threads, once the array has gone and all work that uses it has completed.
    #[track_caller]
    pub fn alias<T: Element>(
        &self,
        owner: impl AsRef<[T]> + Send + 'static,
        shape: impl AsRef<[usize]>,
    ) -> Result<Array> {
        self.put_contract(Contract::Shared(RawMemory::read_only(owner)), T::DTYPE, shape.as_ref())
    }

    /// Like [`alias`](Self::alias), but the array can be written.
    #[track_caller]
    pub fn alias_mut<T: Plain>(
        &self,
        owner: impl AsMut<[T]> + Send + 'static,
        shape: impl AsRef<[usize]>,
    ) -> Result<Array> {
        self.put_contract(Contract::Shared(RawMemory::writable(owner)), T::DTYPE, shape.as_ref())
    }

    /// Like [`alias`](Self::alias), for any host memory and dtype. The memory must be aligned for
    /// the dtype, and the array is writable if the memory is.
    #[track_caller]
    pub fn alias_raw(
        &self,
        memory: RawMemory,
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Result<Array> {
        self.put_contract(Contract::Shared(memory), dtype, shape.as_ref())
    }

    /// Like [`alias_raw`](Self::alias_raw), for memory that other code has allocated in this
    /// handle's memory space, such as a CUDA device pointer. That code's writes must have
    /// completed, or be ordered before the later work of this stream's [native
    /// stream](Self::native_handle).
    ///
    /// # Safety
    /// The address of `memory` must be a valid address in this handle's memory space.
    #[track_caller]
    pub unsafe fn alias_native(
        &self,
        memory: RawMemory,
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Result<Array> {
        self.put_contract(Contract::Native(memory), dtype, shape.as_ref())
    }

    /// Overwrites `dst` with `data`, after the stream's earlier work. The data is taken as
    /// [`put`](Self::put) takes it.
    #[track_caller]
    pub fn write<T: Element>(&self, dst: &Array, data: impl HostData<T>) -> Result<Future> {
        dst.check_dtype::<T>()?;
        self.destination(dst)?;
        // The data goes to a temporary array first, in pinned memory if the device has that.
        let staging = self.with_memory(MemoryKind::PinnedHost).unwrap_or_else(|_| self.clone());
        self.copy(&staging.put(data, dst.shape())?, dst)
    }
}
