//! StableHLO modules at the client level.

/// The ability of a [`Client`](crate::client::Client) to compile and load modules.
pub trait Modules: Send + Sync {}
