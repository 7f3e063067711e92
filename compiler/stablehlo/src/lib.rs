#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

mod bytecode;
mod decode;
mod error;
mod ir;
mod limits;
mod print;
mod verify;

pub use error::{Error, ErrorKind, Result};
pub use ir::*;

/// The newest StableHLO whose ops and rules this crate knows.
pub const NEWEST_VERSION: Version = Version(1, 27, 4);

/// Whether the bytes start as MLIR bytecode does. StableHLO's text does not.
pub fn is_bytecode(bytes: &[u8]) -> bool {
    bytes.starts_with(bytecode::MAGIC)
}

/// Reads and [verifies](Module::verify) a module, for a compiler that will trust it.
pub fn read(bytes: &[u8]) -> Result<Module> {
    let module = decode(bytes)?;
    module.verify()?;
    Ok(module)
}

/// Reads a module without verifying it, so that it can be printed whatever is wrong with it.
/// What the IR cannot express becomes [`Op::Unknown`] or [`Type::Unknown`].
pub fn decode(bytes: &[u8]) -> Result<Module> {
    decode::module(bytecode::parse(bytes)?)
}

/// Checks a module that is bound for another compiler. It fails only if the module is damaged,
/// invalid or recursive, nests too deeply, or has a tensor whose size overflows.
///
/// Ops, types and dialects that this crate does not know are let through, and the rest of the
/// module is still checked. If the module is newer than [`NEWEST_VERSION`], the rules for the types
/// of each op are not applied, since they may have been relaxed.
pub fn check(bytes: &[u8]) -> Result<()> {
    match decode(bytes).and_then(|module| verify::module(&module, verify::Mode::Lenient)) {
        Err(error) if !error.is_inconclusive() => Err(error),
        _ => Ok(()),
    }
}

impl Module {
    /// Checks all that the IR's documentation promises: each op has the shapes, types and dimension
    /// numbers that the specification asks for, each value is defined before it is used, no
    /// function is recursive, nothing is unknown, and the module is within the limits.
    pub fn verify(&self) -> Result<()> {
        verify::module(self, verify::Mode::Strict)
    }
}
