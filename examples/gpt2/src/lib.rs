//! Greedy text generation with GPT-2. The README beside this package's manifest says how to run it.
//!
//! [`Files`] finds or downloads a model's files. [`Checkpoint`] reads them, and loads the weights
//! on a device as a [`Model`], which generates tokens. To see how Ebbtide is used, start at
//! `model.rs` and `kernels.rs`.

mod checkpoint;
mod config;
mod files;
mod hub;
mod kernels;
mod model;
mod weights;

pub use checkpoint::Checkpoint;
pub use files::Files;
pub use model::{Choice, Generation, Model};
