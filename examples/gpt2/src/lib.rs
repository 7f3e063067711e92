//! Greedy text generation with GPT-2. The README beside this package's manifest says how to run it.
//!
//! [`Files`] finds or downloads a model's files. [`Checkpoint`] reads them, and loads the weights
//! on a device as a [`Model`]. That generates tokens for one prompt, or makes a [`Server`] for many
//! at once. To see how Ebbtide is used, start at `graph.rs`, `server.rs` and `kernels.rs`.

mod cache;
mod checkpoint;
mod config;
mod files;
mod graph;
mod hub;
mod kernels;
mod model;
mod product;
mod server;
mod step;
mod weights;

pub use cache::{PAGE_TOKENS, pages_for};
pub use checkpoint::Checkpoint;
pub use files::Files;
pub use model::{Choice, Generation, Model};
pub use server::{Event, RequestId, Server};
