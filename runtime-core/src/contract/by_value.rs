//! How a struct reaches a kernel by value.
//!
//! An argument at either level of trait is an array or a [`Scalar`], which has at most 16 bytes. So
//! the facade [`split`]s a struct into consecutive scalars, its *pieces*, and a driver whose kernels
//! have [`Param::Opaque`] parameters joins them again with [`JoinedArgs`]. A struct that has the
//! size of a scalar is one piece, so it arrives as any other scalar does.

use std::ffi::c_void;

use smallvec::SmallVec;

use crate::contract::driver::{Arg, Region};
use crate::contract::kernel::Param;
use crate::contract::{DType, Scalar};

/// The most bytes that a kernel's parameters may have together. A backend may allow fewer.
pub const MAX_BYTES: usize = 64 << 10;

/// The pieces of the struct that lies in memory as `bytes`. Each is the largest scalar that fits in
/// what is left, and its dtype tells nothing but its size.
pub fn split(mut bytes: &[u8]) -> impl Iterator<Item = Scalar> {
    std::iter::from_fn(move || {
        let carriers = [DType::C128, DType::U64, DType::U32, DType::U16, DType::U8];
        let dtype = carriers.into_iter().find(|dtype| dtype.size() <= bytes.len())?;
        Scalar::from_bytes(dtype, bytes.split_off(..dtype.size())?)
    })
}

/// How many arguments a launch has for a parameter of `size` bytes. It is 1 for an array or a
/// scalar.
pub fn piece_count(size: usize) -> usize {
    size / 16 + (size % 16).count_ones() as usize
}

/// One value for each parameter of a kernel, as native code takes it: an array's address, a scalar,
/// or a whole struct. Up to 512 bytes of values need no heap allocation.
pub struct JoinedArgs {
    /// The values. Each starts in a new word, and so is aligned to 16 bytes.
    words: SmallVec<[Word; 32]>,
    /// For each parameter, the index of its first word.
    starts: SmallVec<[usize; 16]>,
}

#[derive(Clone, Copy)]
#[repr(C, align(16))]
struct Word([u8; 16]);

impl JoinedArgs {
    /// Joins the arguments of a launch of a kernel with these `params`. `address` tells where an
    /// array starts.
    ///
    /// # Panics
    /// If the arguments end before each parameter has its bytes. Those of a launch never do.
    pub fn new<S>(params: &[Param], args: &[Arg<S>], address: impl Fn(&Region<S>) -> u64) -> Self {
        let mut joined = Self { words: SmallVec::new(), starts: SmallVec::new() };
        let mut pieces = args.iter().map(|arg| match arg {
            Arg::Array(region, _) => Scalar::new(address(region)),
            Arg::Scalar(value) => *value,
        });
        for param in params {
            let start = joined.words.len();
            joined.starts.push(start);
            joined.words.resize(start + param.size().div_ceil(16), Word([0; 16]));
            let mut filled = 0;
            while filled < param.size() {
                let piece = pieces.next().expect("a launch has all the bytes of its parameters");
                let bytes = piece.bytes();
                // The pieces never grow, so none of them lies across two words.
                let Word(word) = &mut joined.words[start + filled / 16];
                word[filled % 16..][..bytes.len()].copy_from_slice(bytes);
                filled += bytes.len();
            }
        }
        joined
    }

    /// The address of each parameter's value. They are valid for reads until `self` is moved or
    /// dropped.
    pub fn addresses(&self) -> impl Iterator<Item = *mut c_void> {
        self.starts.iter().map(|&start| self.words[start..].as_ptr().cast_mut().cast())
    }
}
