//! Getting data into and out of buffers, and sharing their memory with other code.
//!
//! | File | Job |
//! |---|---|
//! | `staging` | Carries bytes to and from memory that the host cannot see |
//! | `download` | Copies a buffer's bytes to the host |
//! | `upload` | Makes a buffer from host bytes, or from a buffer on an unreachable device |
//! | `on_host` | Has a worker do the fills and copies that a device cannot, in stream order |
//! | `export` | Gives a buffer's address to code outside the runtime |

mod download;
pub(crate) mod export;
pub(crate) mod on_host;
mod staging;
mod upload;
