//! Arrays on the host, as an executable's callbacks get and return them.

use std::{fmt, slice};

use crate::contract::{Bytes, DType, Element, Result, ValueType};
use crate::{ensure, error};

/// A dense, row-major array that owns its elements, in host memory.
#[derive(Clone, PartialEq, Eq)]
pub struct HostArray {
    value_type: ValueType,
    /// No element needs more alignment than these have.
    words: Vec<u64>,
}

impl HostArray {
    /// A copy of `data`.
    pub fn new<T: Element>(data: &[T], shape: impl AsRef<[usize]>) -> Result<Self> {
        // SAFETY: elements have no padding.
        let bytes = unsafe { slice::from_raw_parts(data.as_ptr().cast(), size_of_val(data)) };
        Self::from_bytes(ValueType::of::<T>(shape)?, bytes)
    }

    /// A copy of the elements that lie in memory as `bytes`.
    pub fn from_bytes(value_type: ValueType, bytes: &[u8]) -> Result<Self> {
        let (wanted, given) = (value_type.size_in_bytes(), bytes.len());
        ensure!(
            wanted == given,
            InvalidArgument,
            "{value_type} needs {wanted} bytes, but the data has {given}"
        );
        Self::filled(value_type, |room| {
            room.copy_from_slice(bytes);
            Ok(())
        })
    }

    /// An array whose bytes `fill` writes. They start as zeros.
    pub fn filled(
        value_type: ValueType,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let (len, mut words) = (value_type.size_in_bytes(), Vec::new());
        words.try_reserve_exact(len.div_ceil(8)).map_err(|_| {
            error!(OutOfMemory, "the host has no {} for {value_type}", Bytes(len as u64))
        })?;
        words.resize(len.div_ceil(8), 0u64);
        let mut array = Self { value_type, words };
        array.refill(fill).map(|()| array)
    }

    /// Has `fill` change its bytes, which are aligned for the dtype.
    #[doc(hidden)]
    pub fn refill(&mut self, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        // If `fill` panics, it leaves a token and no invalid bool.
        let Self { value_type, mut words } = std::mem::replace(self, Self::token());
        let len = value_type.size_in_bytes();
        // SAFETY: the words have at least `len` bytes, and any bytes are words.
        let bytes = unsafe { slice::from_raw_parts_mut(words.as_mut_ptr().cast::<u8>(), len) };
        let filled = fill(bytes);
        if value_type.dtype() == DType::Bool {
            // A kernel may leave any byte in a bool array, and Rust allows only 0 and 1.
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        *self = Self { value_type, words };
        filled
    }

    /// What a callback returns for a token.
    pub fn token() -> Self {
        Self { value_type: ValueType::token(), words: Vec::new() }
    }

    /// Its dtype and shape.
    pub fn value_type(&self) -> &ValueType {
        &self.value_type
    }

    /// Its elements as they lie in memory, aligned for their dtype.
    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: the words have at least that many bytes.
        unsafe {
            slice::from_raw_parts(self.words.as_ptr().cast(), self.value_type.size_in_bytes())
        }
    }

    /// Its elements, which must be of `T`'s dtype.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        let (ours, given) = (&self.value_type, T::DTYPE);
        ensure!(ours.dtype() == given, InvalidArgument, "the array is {ours}, not of {given}");
        // SAFETY: the words hold that many elements, aligned, and `filled` has made bools valid.
        Ok(unsafe { slice::from_raw_parts(self.words.as_ptr().cast(), ours.size()) })
    }
}

impl fmt::Debug for HostArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostArray({})", self.value_type)
    }
}
