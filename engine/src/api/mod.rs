//! x

mod buffer;
mod client;
mod executable;
mod kernel;
mod reclamation;
mod stream;

pub use self::client::Engine;
pub use self::reclamation::Reclamation;
