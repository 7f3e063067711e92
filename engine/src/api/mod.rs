//! The top layer: the client level's traits, implemented over the rest of the engine. Every call
//! into the engine enters here.

mod buffer;
mod client;
mod executable;
mod kernel;
mod library;
mod reclamation;
mod stream;

pub use self::client::Engine;
pub use self::reclamation::Reclamation;
