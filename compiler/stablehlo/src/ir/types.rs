//! The types of values.

use std::sync::Arc;

/// The type of a value. It is cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Type {
    /// An array with a fixed shape.
    Tensor(TensorType),
    /// A value with no data, which orders side effects.
    Token,
    /// Several values as one. Tuples may nest.
    Tuple(Arc<[Type]>),
    /// A type that the IR cannot express, such as a dynamic shape or a quantized tensor, with a
    /// description of it. `read` refuses a module that has one.
    Unknown(Arc<str>),
}

impl Type {
    /// The tensor type, if this is one.
    pub fn as_tensor(&self) -> Option<&TensorType> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }
}

/// An array's element type and shape. A scalar has no dimensions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TensorType {
    /// The type of each element.
    pub element: Element,
    /// The size of each dimension, outermost first. A size may be zero. The product of those that
    /// are not is small enough that the array's bytes can be counted in an `i64`.
    pub dims: Arc<[usize]>,
}

impl TensorType {
    /// The type with this element and these dimensions.
    pub fn new(element: Element, dims: &[usize]) -> Self {
        Self { element, dims: dims.into() }
    }

    /// The number of dimensions.
    pub fn rank(&self) -> usize {
        self.dims.len()
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.dims.iter().product()
    }
}

/// The family of an [`Element`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum ElementKind {
    Bool,
    Signed,
    Unsigned,
    Float,
    Complex,
}

macro_rules! elements {
    ($($variant:ident $name:literal $kind:ident $bits:literal,)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Element {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl Element {
            /// Its name in StableHLO's text.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The type with this name in StableHLO's text.
            pub fn from_name(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)* _ => None }
            }

            /// Its family.
            pub fn kind(self) -> ElementKind {
                match self { $(Self::$variant => ElementKind::$kind,)* }
            }

            /// Its width. That of a complex number counts both parts.
            pub fn bits(self) -> usize {
                match self { $(Self::$variant => $bits,)* }
            }
        }
    };
}

elements! {
    Bool "i1" Bool 1,
    I2 "i2" Signed 2,
    I4 "i4" Signed 4,
    I8 "i8" Signed 8,
    I16 "i16" Signed 16,
    I32 "i32" Signed 32,
    I64 "i64" Signed 64,
    U2 "ui2" Unsigned 2,
    U4 "ui4" Unsigned 4,
    U8 "ui8" Unsigned 8,
    U16 "ui16" Unsigned 16,
    U32 "ui32" Unsigned 32,
    U64 "ui64" Unsigned 64,
    F4E2M1Fn "f4E2M1FN" Float 4,
    F6E2M3Fn "f6E2M3FN" Float 6,
    F6E3M2Fn "f6E3M2FN" Float 6,
    F8E3M4 "f8E3M4" Float 8,
    F8E4M3 "f8E4M3" Float 8,
    F8E4M3Fn "f8E4M3FN" Float 8,
    F8E4M3Fnuz "f8E4M3FNUZ" Float 8,
    F8E4M3B11Fnuz "f8E4M3B11FNUZ" Float 8,
    F8E5M2 "f8E5M2" Float 8,
    F8E5M2Fnuz "f8E5M2FNUZ" Float 8,
    F8E8M0Fnu "f8E8M0FNU" Float 8,
    Bf16 "bf16" Float 16,
    F16 "f16" Float 16,
    F32 "f32" Float 32,
    F64 "f64" Float 64,
    C64 "complex<f32>" Complex 64,
    C128 "complex<f64>" Complex 128,
}

impl Element {
    /// The bytes that one element takes in a [`Literal`](crate::Literal).
    pub fn bytes(self) -> usize {
        self.bits().div_ceil(8)
    }

    /// Whether it is a signed or an unsigned integer.
    pub fn is_integer(self) -> bool {
        matches!(self.kind(), ElementKind::Signed | ElementKind::Unsigned)
    }

    /// The type of a complex number's parts. Any other type is returned as it is.
    pub fn real(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            other => other,
        }
    }

    /// The complex type whose parts have this type, if there is one.
    pub fn complex(self) -> Option<Self> {
        match self {
            Self::F32 => Some(Self::C64),
            Self::F64 => Some(Self::C128),
            _ => None,
        }
    }
}
