//! A small typed IR for StableHLO programs. Start reading at [`Module`] and [`Op`].

#![forbid(unsafe_code)]

mod error;
mod ir;

pub use error::{Error, ErrorKind, Result};
pub use ir::*;
