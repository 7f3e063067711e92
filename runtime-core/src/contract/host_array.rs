//! Arrays on the host, as an executable's callbacks get and return them.

use std::{fmt, slice};

use crate::contract::{Bytes, DType, Element, Result, ValueType};
use crate::{ensure, error};

/// A dense, row-major array that owns its elements, in host memory.
#[derive(Clone, PartialEq, Eq)]
pub struct HostArray {
    value_type: ValueType,
    /// The elements. They are stored as `u64`s because no dtype needs a greater alignment.
    words: Vec<u64>,
}

impl HostArray {
    /// A copy of `data`.
    pub fn new<T: Element>(data: &[T], shape: impl AsRef<[usize]>) -> Result<Self> {
        // SAFETY: an `Element` has no padding, so all the bytes of `data` are initialised.
        let bytes = unsafe { slice::from_raw_parts(data.as_ptr().cast(), size_of_val(data)) };
        Self::from_bytes(ValueType::of::<T>(shape)?, bytes)
    }

    /// A copy of the elements that lie in memory as `bytes`.
    pub fn from_bytes(value_type: ValueType, bytes: &[u8]) -> Result<Self> {
        let wanted = value_type.size_in_bytes();
        let given = bytes.len();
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
        let len = value_type.size_in_bytes();
        let mut words = Vec::new();
        words.try_reserve_exact(len.div_ceil(8)).map_err(|_| {
            error!(OutOfMemory, "the host has no {} for {value_type}", Bytes(len as u64))
        })?;
        words.resize(len.div_ceil(8), 0u64);
        let mut array = Self { value_type, words };
        array.refill(fill).map(|()| array)
    }

    /// Lets `fill` change the array's bytes, which are aligned for the dtype. In a bool array, any
    /// byte other than 0 then becomes 1.
    pub fn refill(&mut self, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        // The array is a token while `fill` runs, so that a panic cannot leave an invalid bool in
        // it.
        let Self { value_type, mut words } = std::mem::replace(self, Self::token());
        let len = value_type.size_in_bytes();
        // SAFETY: `words` has at least `len` bytes, and whatever is written to them is a valid
        // `u64`.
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

    /// The array's dtype and shape.
    pub fn value_type(&self) -> &ValueType {
        &self.value_type
    }

    /// Its elements as they lie in memory, aligned for their dtype.
    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: `words` is allocated with at least `size_in_bytes` bytes, all initialised.
        unsafe {
            slice::from_raw_parts(self.words.as_ptr().cast(), self.value_type.size_in_bytes())
        }
    }

    /// The elements as a slice. It fails unless `T` has the array's dtype.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        let actual = &self.value_type;
        let given = T::DTYPE;
        ensure!(actual.dtype() == given, InvalidArgument, "the array is {actual}, not of {given}");
        // SAFETY: `words` holds that many elements of `T`'s dtype and is aligned for them. Any bits
        // are a valid element except for bools, which `refill` has made 0 or 1.
        Ok(unsafe { slice::from_raw_parts(self.words.as_ptr().cast(), actual.size()) })
    }
}

impl fmt::Debug for HostArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostArray({})", self.value_type)
    }
}
