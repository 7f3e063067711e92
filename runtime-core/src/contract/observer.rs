//! How a client tells the facade of the memory that it takes for itself, so that profiles show it.
//!
//! The facade sees every array that the user makes, and knows where in the program that was. It
//! cannot see what a runtime allocates internally, such as an execution's temporaries. So it gives
//! the client a [`MemoryObserver`], through
//! [`Client::set_memory_observer`](crate::client::Client::set_memory_observer), and the client
//! reports those buffers. A client that reports nothing still works.

use std::sync::{Arc, Weak};

use crate::contract::client::Buffer;
use crate::contract::{Error, MemoryId};

/// What memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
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
#[non_exhaustive]
pub struct InternalMemory {
    /// What the memory is for.
    pub purpose: Purpose,
    /// The memory space that it was allocated in.
    pub memory: MemoryId,
    /// Its size in bytes.
    pub bytes: u64,
    /// The buffer, which the observer may ask whether it has been spilled to the host.
    pub buffer: Weak<dyn Buffer>,
}

impl InternalMemory {
    /// Describes `buffer`, which has `bytes` in `memory`.
    pub fn new(purpose: Purpose, memory: MemoryId, bytes: u64, buffer: Weak<dyn Buffer>) -> Self {
        Self { purpose, memory, bytes, buffer }
    }
}

/// Keeps memory counted in the profile until it is dropped. Drop it under no lock.
pub type Charge = Arc<dyn Send + Sync>;

/// The place in the user's program that some work is done for. Drop it under no lock.
pub trait CallSite: Send {
    /// Runs `body`, and attributes the memory that is charged meanwhile on this thread to this
    /// place.
    fn enter(&self, body: &mut dyn FnMut());
}

/// Keeps the memory profile of one client. The facade implements it. Call it under no lock.
pub trait MemoryObserver: Send + Sync {
    /// Attributes `memory` to the place in the user's program that this thread was called from.
    /// Keep the result for as long as the buffer.
    fn charge(&self, memory: InternalMemory) -> Option<Charge>;

    /// Captures the place in the user's program that this thread was called from, for work that
    /// another thread will do on its behalf.
    fn call_site(&self) -> Option<Box<dyn CallSite>>;

    /// Adds to an out-of-memory error a list of who holds the memory, unless the error has one
    /// already. `space` is the memory space that ran out, with the bytes of its live buffers, if
    /// those are known.
    fn explain(&self, error: Error, space: Option<(MemoryId, u64)>) -> Error;
}
