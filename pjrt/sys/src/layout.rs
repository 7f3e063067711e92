//! This crate's declarations as data, so that tests can compare them with the C headers.

/// One declared type.
#[derive(Debug)]
pub struct Item {
    /// Its name in Rust.
    pub name: &'static str,
    /// Its size in bytes.
    pub size: usize,
    /// What sort of type it is, with its parts.
    pub kind: Kind,
}

/// The sorts of declared type.
#[derive(Debug)]
pub enum Kind {
    /// A type that is only pointed to.
    Opaque,
    /// An enum, with the name and number of each value.
    Enumeration(&'static [(&'static str, u32)]),
    /// A function's arguments, whose name in C ends in `_Args`.
    Arguments(&'static [Field]),
    /// Any other struct.
    Struct(&'static [Field]),
    /// A union, which in C is an unnamed member of a struct.
    Union(&'static [Field]),
    /// A pointer to a function.
    Callback {
        /// The types of its parameters, as Rust source.
        parameters: &'static [&'static str],
        /// The type of its result, as Rust source. It is empty if there is no result.
        result: &'static str,
    },
}

/// A field of a struct or a union.
#[derive(Debug)]
pub struct Field {
    /// Its name in Rust.
    pub name: &'static str,
    /// Its offset in bytes.
    pub offset: usize,
    /// Its size in bytes.
    pub size: usize,
    /// Its type, as Rust source.
    pub rust_type: &'static str,
}

/// All that is declared of `pjrt_c_api.h`, module by module.
pub const PJRT: &[&[Item]] = &[
    crate::buffer::ITEMS,
    crate::buffer_creation::ITEMS,
    crate::client::ITEMS,
    crate::compile::ITEMS,
    crate::device::ITEMS,
    crate::distributed::ITEMS,
    crate::error::ITEMS,
    crate::event::ITEMS,
    crate::executable::ITEMS,
    crate::execution::ITEMS,
    crate::extension::ITEMS,
    crate::memory::ITEMS,
    crate::plugin::ITEMS,
    crate::send_recv::ITEMS,
    crate::shape::ITEMS,
    crate::table::ITEMS,
    crate::topology::ITEMS,
    crate::transfer_manager::ITEMS,
];
/// All that is declared of `pjrt_c_api_ffi_extension.h`.
pub const FFI_EXTENSION: &[Item] = crate::ffi_extension::ITEMS;
/// All that is declared of `xla/ffi/api/c_api.h`.
pub const XLA_FFI: &[Item] = crate::xla_ffi::ITEMS;
