//! x

mod download;
pub(crate) mod export;
pub(crate) mod on_host;
mod staging;
mod upload;
