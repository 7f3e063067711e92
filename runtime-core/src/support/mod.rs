//! Tools for writing a backend. They are the ones that Ebbtide's own backends use, and none of them
//! is needed to keep the [contract](crate::contract).
//!
//! | Need | Use |
//! |---|---|
//! | Gather a GPU queue's commands into batches, and report their completion | [`batching`] |
//! | Slabs of ordinary host memory | [`HostSlab`] |
//! | Stay safe across `fork` and `exit`, and load native libraries | [`process`] |
//! | Remember the failures that `synchronize` must report | [`Unobserved`] |
//! | Carry the exception of a callback in another language | [`ForeignException`] |
//! | Compile on all the cores | [`parallel`] |
//! | Tell which processors compiled code can run on | [`processor_features`] |
//! | Store a compiled kernel or module | [`wire`] |

pub mod batching;
pub mod parallel;
pub mod process;
pub mod wire;

mod foreign_exception;
mod host_slab;
mod processor;
mod unobserved;

pub use foreign_exception::ForeignException;
pub use host_slab::HostSlab;
pub use processor::processor_features;
pub use unobserved::Unobserved;
