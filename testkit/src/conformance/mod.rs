//! The conformance suite: one set of scenarios for every backend and collector.
//!
//! A backend implements [`Target`], and [`conformance!`](crate::conformance!) makes tests of the
//! scenarios for it. The [crate] documentation explains how, and how to add a scenario.
//!
//! After each scenario, the suite checks that all memory comes back without any further call, that
//! each client closes, and that [`Target::verify`] passes.
//!
//! | File | Its scenarios are about |
//! |---|---|
//! | `arrays` | values, shapes, views and bad arguments |
//! | `views` | views as another dtype, and unique handles |
//! | `order` | the order of work on different streams |
//! | `ranges` | the order and the failures of work on views of one array |
//! | `memory` | when memory is reused, and running out of it |
//! | `room` | waiting for memory, or for room in a stream, without blocking |
//! | `moves` | defragmenting and spilling |
//! | `callbacks` | host callbacks and destructors |
//! | `executables` | running graphs, and donating their inputs |
//! | `graph_callbacks` | host callbacks inside graphs |
//! | `graph_control` | held arrays, scalars, loops and branches in graphs |
//! | `segments` | executions that need more memory than the limit |
//! | `collectives` | exchanges between processes |
//! | `lifecycle` | closing a client, and exiting the process |
//! | `library_calls` | kernels that call native libraries |
//! | `timing` | time on the device |
//! | `limits` | the limits that a device states |
//! | `optional` | abilities that only some backends have |
#![allow(missing_docs, reason = "a scenario's name says what it checks")]

#[doc(hidden)]
pub mod arrays;
#[doc(hidden)]
pub mod callbacks;
mod case;
#[doc(hidden)]
pub mod collectives;
#[doc(hidden)]
pub mod executables;
#[doc(hidden)]
pub mod graph_callbacks;
#[doc(hidden)]
pub mod graph_control;
#[doc(hidden)]
pub mod library_calls;
#[doc(hidden)]
pub mod lifecycle;
#[doc(hidden)]
pub mod limits;
#[doc(hidden)]
pub mod memory;
#[doc(hidden)]
pub mod moves;
#[doc(hidden)]
pub mod optional;
#[doc(hidden)]
pub mod order;
#[doc(hidden)]
pub mod ranges;
#[doc(hidden)]
pub mod room;
#[doc(hidden)]
pub mod segments;
mod suite;
mod targets;
#[doc(hidden)]
pub mod timing;
#[doc(hidden)]
pub mod views;

use std::panic::resume_unwind;
use std::sync::mpsc;
use std::thread;

#[doc(hidden)]
pub use ebbtide::CollectorKind;
use ebbtide::{Array, ClientBuilder, Result, Source, Stream};

#[doc(hidden)]
pub use self::case::{Case, Rig};
pub use self::library_calls::CallsLibraries;
pub use self::limits::{Limited, Trial};
pub use self::targets::Cpu;
#[doc(hidden)]
pub use self::targets::Simulated;
use crate::TIMEOUT;

/// A backend under test. Each test makes a new value with [`Default`].
pub trait Target: Default + Sync + 'static {
    /// Whether the backend is a driver under Ebbtide's engine. Set it to false for one that has no
    /// collector, statistics or kernels, such as a PJRT plugin. The suite then loads
    /// [`add`](Self::add) and [`increase`](Self::increase) on a CPU client, and never launches
    /// them.
    const ON_ENGINE: bool = true;

    /// A builder for a fresh client of the backend.
    fn builder(&self) -> ClientBuilder;

    /// A kernel `(a, b, out)` over `u32` arrays: `out[i] = a[i] + b[i]`.
    fn add(&self) -> Source;

    /// A kernel `(x, k)` over a `u32` array and scalar: `x[i] += k`.
    fn increase(&self) -> Source;

    /// Queues work on `stream` that keeps the device busy until the returned value is dropped. See
    /// also [`release_soon`](crate::release_soon).
    fn occupy(&self, stream: &Stream) -> Result<Box<dyn Send>>;

    /// Panics if the backend's own checks have found a fault. The suite calls this at the end of
    /// each scenario, after it has closed the clients.
    fn verify(&self) {}
}

/// A [`Target`] whose first device can be lost on purpose.
pub trait Losable: Target {
    /// Makes the first device fail for good, as if it had been unplugged.
    fn lose(&self);
}

/// The two ways to keep a stream's later work unfinished. They take different paths through the
/// runtime, so many scenarios try both.
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(hidden)]
pub enum Stall {
    /// A host callback blocks, so later work is held on the host and does not reach the driver.
    Callback,
    /// The device is busy with [`Target::occupy`], so later work reaches the driver and queues
    /// there.
    Device,
}

impl Stall {
    pub const BOTH: [Self; 2] = [Self::Callback, Self::Device];
}

/// Runs a scenario and the checks that follow it, and panics if they fail or hang. `name` is the
/// full path of the calling test, beginning with its crate.
#[doc(hidden)]
pub fn run<T: Target>(
    name: &'static str,
    collector: CollectorKind,
    scenario: fn(&Case<T>) -> Result<()>,
) {
    // Nothing is sent on this channel. It disconnects when the scenario's thread ends or panics.
    let (alive, ended) = mpsc::channel::<()>();
    // The scenario's thread gets the test's name, because `in_child` reads it to learn which test
    // to run again.
    let (_, name) = name.split_once("::").expect("a test's path starts with its crate");
    let runner = thread::Builder::new().name(name.to_owned()).spawn(move || {
        let _alive = alive;
        let case = Case::new(T::default(), collector);
        scenario(&case).and_then(|()| case.finish())
    });
    let hung = ended.recv_timeout(24 * TIMEOUT) == Err(mpsc::RecvTimeoutError::Timeout);
    assert!(!hung, "the scenario hangs");
    runner.unwrap().join().unwrap_or_else(|panic| resume_unwind(panic)).unwrap();
}

/// Returns `len` consecutive numbers, starting at `first`.
#[doc(hidden)]
pub fn ramp(first: u32, len: usize) -> Vec<u32> {
    (first..).take(len).collect()
}

/// Reads an array's values, and fails if they do not arrive within [`TIMEOUT`].
#[doc(hidden)]
pub fn values(array: &Array) -> Result<Vec<u32>> {
    let read = array.read()?;
    read.future().wait_timeout(TIMEOUT)?;
    read.wait()
}
