//! The macro in which the C types are written down. From one declaration it makes both the Rust
//! type and the description in [`layout`](crate::layout), so no type can escape the tests.

/// Declares C types, and lists them in the module's `ITEMS`. Each is written `KIND Name { … }`:
///
/// | Kind | What it declares |
/// |---|---|
/// | `opaque` | A type that is only pointed to |
/// | `enumeration` | A number with named values, so that it can hold a newer header's too |
/// | `plain` | A struct with exactly these fields |
/// | `versioned` | A struct that has `struct_size` before these fields |
/// | `extensible` | A struct that has `struct_size` and `extension_start` before these fields |
/// | `arguments` | An extensible struct that holds the arguments of the function of this name |
/// | `union` | A union |
/// | `callback` | A pointer to a function |
macro_rules! declare {
    ($($(#[$doc:meta])* $kind:ident $name:ident $body:tt)*) => {
        $(define!($(#[$doc])* $kind $name $body);)*

        pub(crate) const ITEMS: &[$crate::layout::Item] = &[$($crate::layout::Item {
            name: stringify!($name),
            size: size_of::<$name>(),
            kind: describe!($kind $name $body),
        }),*];
    };
}

/// Makes the Rust type of one declaration.
macro_rules! define {
    ($(#[$doc:meta])* opaque $name:ident {}) => {
        $(#[$doc])*
        #[repr(C)]
        pub struct $name([u8; 0]);
    };
    ($(#[$doc:meta])* enumeration $name:ident { $($value:ident = $number:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub u32);

        #[allow(missing_docs)]
        impl $name {
            $(pub const $value: Self = Self($number);)*
        }
    };
    ($(#[$doc:meta])* callback $name:ident { fn $parameters:tt $(-> $result:ty)? }) => {
        $(#[$doc])*
        pub type $name = unsafe extern "C" fn $parameters $(-> $result)?;
    };
    ($(#[$doc:meta])* union $name:ident { $($field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        #[allow(missing_docs)]
        pub union $name {
            $(pub $field: $type,)*
        }
    };
    ($(#[$doc:meta])* plain $name:ident $fields:tt) => {
        define!(@struct $(#[$doc])* $name $fields);

        impl $name {
            /// Returns the struct with every field zero.
            #[inline]
            pub const fn new() -> Self {
                // SAFETY: fields are numbers, raw pointers, optional functions and structs of
                // those, for all of which zero is valid.
                unsafe { std::mem::zeroed() }
            }
        }
    };
    ($(#[$doc:meta])* versioned $name:ident { $($fields:tt)* }) => {
        define!(@struct $(#[$doc])* $name {
            /// How many bytes of this struct its maker knows of.
            struct_size: usize,
            $($fields)*
        });

        impl $name {
            /// Returns the struct with `struct_size` set, and every other field zero.
            #[inline]
            pub const fn new() -> Self {
                // SAFETY: fields are numbers, raw pointers, optional functions, and structs and
                // unions of those, for all of which zero is valid.
                let mut zeroed: Self = unsafe { std::mem::zeroed() };
                zeroed.struct_size = size_of::<Self>();
                zeroed
            }
        }

        // SAFETY: the struct is `repr(C)`, and its first field is `struct_size`.
        unsafe impl $crate::Versioned for $name {}
    };
    ($(#[$doc:meta])* extensible $name:ident { $($fields:tt)* }) => {
        define!($(#[$doc])* versioned $name {
            /// The first of a list of extensions, or null.
            extension_start: *mut Extension_Base,
            $($fields)*
        });
    };
    ($(#[$doc:meta])* arguments $name:ident $fields:tt) => {
        define!($(#[$doc])* extensible $name $fields);
    };
    (@struct $(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        #[non_exhaustive]
        #[allow(missing_docs)]
        pub struct $name {
            $($(#[$note])* pub $field: $type,)*
        }

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                Self::new()
            }
        }
    };
}

/// Makes the [`Kind`](crate::layout::Kind) of one declaration.
macro_rules! describe {
    (opaque $name:ident {}) => {
        $crate::layout::Kind::Opaque
    };
    (enumeration $name:ident { $($value:ident = $number:literal,)* }) => {
        $crate::layout::Kind::Enumeration(&[$((stringify!($value), $name::$value.0)),*])
    };
    (callback $name:ident { fn($($parameter:ident: $type:ty),*) $(-> $result:ty)? }) => {
        $crate::layout::Kind::Callback {
            parameters: &[$(stringify!($type)),*],
            result: stringify!($($result)?),
        }
    };
    (union $name:ident $fields:tt) => {
        $crate::layout::Kind::Union(describe!(@fields $name $fields))
    };
    (plain $name:ident $fields:tt) => {
        $crate::layout::Kind::Struct(describe!(@fields $name $fields))
    };
    (versioned $name:ident { $($fields:tt)* }) => {
        describe!(plain $name { struct_size: usize, $($fields)* })
    };
    (extensible $name:ident { $($fields:tt)* }) => {
        describe!(versioned $name { extension_start: *mut Extension_Base, $($fields)* })
    };
    (arguments $name:ident { $($fields:tt)* }) => {
        $crate::layout::Kind::Arguments(describe!(@fields $name {
            struct_size: usize,
            extension_start: *mut Extension_Base,
            $($fields)*
        }))
    };
    (@fields $name:ident { $($(#[$note:meta])* $field:ident: $type:ty,)* }) => {
        &[$($crate::layout::Field {
            name: stringify!($field),
            offset: std::mem::offset_of!($name, $field),
            size: size_of::<$type>(),
            rust_type: stringify!($type),
        }),*]
    };
}
