//! The types of arrays' elements: as values ([`DType`]), as Rust types ([`Element`]), and one
//! element of any type ([`Scalar`]).

use std::fmt;

macro_rules! dtypes {
    ($($variant:ident $name:literal $size:literal,)*) => {
        /// The type of an array's elements.
        ///
        /// `bfloat16`, the 8-bit floats and the 4-bit integers are those that the package
        /// `ml_dtypes` adds to NumPy. As there, a 4-bit integer takes a whole byte: its value is in
        /// the low four bits, and the high four are ignored.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("NumPy's `", $name, "`.")] $variant,)*
        }

        impl DType {
            /// Every dtype.
            pub const ALL: &[DType] = &[$(Self::$variant),*];

            /// The bytes in one element.
            #[inline]
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => $size,)* }
            }

            /// NumPy's name for the dtype.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

// A dtype's position here is its number in stored files, so new ones go at the end.
dtypes! {
    Bool "bool" 1,
    I8 "int8" 1,
    I16 "int16" 2,
    I32 "int32" 4,
    I64 "int64" 8,
    U8 "uint8" 1,
    U16 "uint16" 2,
    U32 "uint32" 4,
    U64 "uint64" 8,
    F16 "float16" 2,
    Bf16 "bfloat16" 2,
    F32 "float32" 4,
    F64 "float64" 8,
    C64 "complex64" 8,
    C128 "complex128" 16,
    F8E3M4 "float8_e3m4" 1,
    F8E4M3 "float8_e4m3" 1,
    F8E4M3B11Fnuz "float8_e4m3b11fnuz" 1,
    F8E4M3Fn "float8_e4m3fn" 1,
    F8E4M3Fnuz "float8_e4m3fnuz" 1,
    F8E5M2 "float8_e5m2" 1,
    F8E5M2Fnuz "float8_e5m2fnuz" 1,
    F8E5M3Fnu "float8_e5m3fnu" 1,
    F8E8M0Fnu "float8_e8m0fnu" 1,
    I4 "int4" 1,
    U4 "uint4" 1,
}

impl DType {
    /// The alignment of an element in bytes. It is the element's size, or for a complex number the
    /// size of its real part.
    pub const fn alignment(self) -> usize {
        if matches!(self, Self::C64 | Self::C128) { self.size() / 2 } else { self.size() }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A Rust type that arrays can hold.
///
/// The cargo feature `half` implements it for `half::f16` and `half::bf16`. You can implement it
/// for a type of your own crate. Rust allows no implementation for a third crate's type, so wrap
/// such a type in a `#[repr(transparent)]` struct, or move its values as bytes.
///
/// # Safety
/// The type must have the size of [`DTYPE`](Self::DTYPE), no padding, and no greater alignment than
/// [`DType::alignment`] gives. Every bit pattern must be a valid value, except that for `Bool` only
/// 0 and 1 need be.
pub unsafe trait Element: Copy + Send + Sync + 'static {
    /// The dtype that this Rust type stands for.
    const DTYPE: DType;
}

/// An element of which every bit pattern is valid: all but `bool`.
///
/// # Safety
/// Every bit pattern of the type's size must be a valid value, since a kernel may write any.
pub unsafe trait Plain: Element {}

// SAFETY: a `bool` is one byte, 0 or 1.
unsafe impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

macro_rules! plain {
    ($($type:ty => $dtype:ident),*) => {$(
        // SAFETY: the type is a primitive number, or a transparent wrapper of one. So it has its
        // dtype's size and alignment, and no padding or invalid values.
        unsafe impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
        // SAFETY: every bit pattern of a primitive number is valid.
        unsafe impl Plain for $type {}
    )*};
}

plain!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64);
plain!(f32 => F32, f64 => F64);
#[cfg(feature = "half")]
plain!(half::f16 => F16, half::bf16 => Bf16);

/// One element of any dtype: a kernel's scalar argument, or the value of a fill.
#[derive(Clone, Copy, Debug)]
pub struct Scalar {
    bits: [u64; 2],
    dtype: DType,
}

impl Scalar {
    /// A scalar that holds `value`.
    #[inline]
    pub fn new<T: Element>(value: T) -> Self {
        let mut scalar = Self::zero(T::DTYPE);
        // SAFETY: `bits` has room and alignment for any `Element`, which has at most 16 bytes and
        // at most the alignment of `u64`. An element has no padding, so `bits` stays initialised.
        unsafe { scalar.bits.as_mut_ptr().cast::<T>().write(value) };
        // Another crate's `Bool` element may use any byte for true, and `bytes` promises 0 or 1.
        if matches!(T::DTYPE, DType::Bool) && scalar.bits[0] != 0 {
            scalar.bits[0] = u64::from_ne_bytes([1, 0, 0, 0, 0, 0, 0, 0]);
        }
        scalar
    }

    /// The element of `dtype` that lies in memory as `bytes`, or `None` if their number is not the
    /// dtype's size.
    pub fn from_bytes(dtype: DType, bytes: &[u8]) -> Option<Self> {
        let mut padded = [0; 16];
        padded[..dtype.size()].copy_from_slice(Some(bytes).filter(|it| it.len() == dtype.size())?);
        if dtype == DType::Bool {
            return Some(Self::new(padded[0] != 0));
        }
        let halves = padded.as_chunks().0;
        Some(Self { bits: [0, 1].map(|half| u64::from_ne_bytes(halves[half])), dtype })
    }

    /// Zero, or false.
    #[inline]
    pub const fn zero(dtype: DType) -> Self {
        Self { bits: [0; 2], dtype }
    }

    /// The value's type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The value as it lies in memory, aligned for its type. A bool is 0 or 1.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `bits` has 16 initialised bytes, and no dtype is larger.
        unsafe { std::slice::from_raw_parts(self.bits.as_ptr().cast(), self.dtype.size()) }
    }
}
