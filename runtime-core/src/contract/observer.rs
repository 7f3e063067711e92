//! How a client tells the facade of the memory that it takes for itself, so that profiles show it.

use std::sync::{Arc, Weak};

use crate::contract::client::Buffer;
use crate::contract::{Error, MemoryId};

/// What memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Purpose {
    /// An array's elements.
    Array,
    /// An executable's constants.
    Constants,
    /// The temporaries of one execution.
    Scratch,
    /// A part of a transfer, on its way between the host and a device.
    Staging,
}

/// Memory that a client has allocated for its own work.
pub struct InternalMemory {
    /// What it is for.
    pub purpose: Purpose,
    /// Its space.
    pub memory: MemoryId,
    /// Its size.
    pub bytes: u64,
    /// Its buffer, which may be spilled.
    pub buffer: Weak<dyn Buffer>,
}

/// Keeps memory counted until it is dropped, which must be under no lock.
pub type Charge = Arc<dyn Send + Sync>;

/// The place in the user's program that some work is done for. Drop it under no lock.
pub trait CallSite: Send {
    /// Runs `body`, whose memory is charged to this place.
    fn enter(&self, body: &mut dyn FnMut());
}

/// Keeps the accounts of one client. Call it under no lock.
pub trait MemoryObserver: Send + Sync {
    /// Charges memory to the call that this thread is in.
    fn charge(&self, memory: InternalMemory) -> Option<Charge>;

    /// The call that this thread is in, for work that another thread will do.
    fn call_site(&self) -> Option<Box<dyn CallSite>>;

    /// Adds to an out-of-memory error who holds the memory, unless it says that already. `space` is the
    /// one that ran out, with its live bytes, if those are known.
    fn explain(&self, error: Error, space: Option<(MemoryId, u64)>) -> Error;
}
