#![doc = include_str!("../README.md")]
#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

mod accounts;
mod api;
mod buffer;
mod device_sync;
mod hazards;
mod host_read;
mod issue;
mod moves;
mod options;
mod reclaim;
mod release;
mod runtime;
mod sequencer;
mod shutdown;
mod startup;
mod support;
mod transfer;

pub use api::Engine;
#[doc(hidden)]
pub use api::Reclamation;
pub use options::Options;
