//! Greedy text generation with GPT-2. See the README beside this package's manifest.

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
