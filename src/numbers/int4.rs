//! The 4-bit integers. Each takes a byte, of which only the low four bits count.

use std::fmt;

/// Defines a 4-bit integer, whose name is also that of its [`DType`](crate::DType). `$wide` is the
/// 8-bit integer with the same signedness.
macro_rules! int4 {
    ($(#[$doc:meta])* $name:ident, $wide:ty) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The same value in four bits, or `None` if it does not fit.
            pub const fn new(value: $wide) -> Option<Self> {
                let narrow = Self(value as u8 & 0xf);
                if narrow.get() == value { Some(narrow) } else { None }
            }

            /// The same value in eight bits.
            pub const fn get(self) -> $wide {
                ((self.0 << 4) as $wide) >> 4
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.get() == other.get()
            }
        }

        impl Eq for $name {}

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.get().fmt(f)
            }
        }

        plain!($name, $name);
    };
}

int4! {
    /// An integer from -8 to 7, in the low four bits of a byte.
    I4, i8
}

int4! {
    /// An integer from 0 to 15, in the low four bits of a byte.
    U4, u8
}
