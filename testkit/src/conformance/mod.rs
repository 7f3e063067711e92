//! One suite of scenarios for every backend and collector. See [`conformance!`](crate::conformance!).
//!
//! After each scenario, the suite checks that all memory comes back
//! unaided, that the client closes, and whatever the [`Target`] checks itself.
#![allow(missing_docs, reason = "a scenario's name says what it checks")]

#[doc(hidden)]
pub mod arrays;
#[doc(hidden)]
pub mod callbacks;
#[doc(hidden)]
pub mod collectives;
#[doc(hidden)]
pub mod executables;
#[doc(hidden)]
pub mod graph_callbacks;
#[doc(hidden)]
pub mod lifecycle;
#[doc(hidden)]
pub mod memory;
#[doc(hidden)]
pub mod moves;
#[doc(hidden)]
pub mod optional;
#[doc(hidden)]
pub mod order;
mod suite;
mod targets;

use std::panic::resume_unwind;
use std::sync::{Mutex, mpsc};
use std::thread;

#[doc(hidden)]
pub use ebbtide::CollectorKind;
use ebbtide::{Array, Client, ClientBuilder, Kernel, Result, Source, Stream};

pub use self::targets::Cpu;
#[doc(hidden)]
pub use self::targets::Simulated;
use crate::{Gate, PATIENCE, eventually};

/// A backend under test.
pub trait Target: Default + Sync + 'static {
    /// False for a runtime that has no collector, statistics or kernels. Its kernels are then
    /// loaded on another client, and never launched.
    const ON_ENGINE: bool = true;

    /// A builder for a fresh client of the backend.
    fn builder(&self) -> ClientBuilder;

    /// A kernel `(a, b, out)` over `u32` arrays: `out[i] = a[i] + b[i]`.
    fn add(&self) -> Source;

    /// A kernel `(x, k)` over a `u32` array and scalar: `x[i] += k`.
    fn increase(&self) -> Source;

    /// Keeps the device busy with work of `stream` until the result is dropped.
    fn occupy(&self, stream: &Stream) -> Result<Box<dyn Send>>;

    /// Panics if the backend's own checks have found anything. Every client has been closed.
    fn verify(&self) {}
}

/// A [`Target`] whose first device can be lost on purpose.
pub trait Losable: Target {
    /// Loses the device.
    fn lose(&self);
}

/// The ways to keep a stream's later work unfinished.
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(hidden)]
pub enum Stall {
    /// A host callback blocks, so the work is held on the host.
    Callback,
    /// The device has the work, and is busy.
    Device,
}

impl Stall {
    pub const BOTH: [Self; 2] = [Self::Callback, Self::Device];
}

/// What a scenario runs on.
#[doc(hidden)]
pub struct Case<T> {
    pub target: T,
    pub collector: CollectorKind,
    /// Each client, and whether all its memory must come back before it is closed.
    clients: Mutex<Vec<(Client, bool)>>,
}

/// A client with two streams and the target's kernels.
#[doc(hidden)]
pub struct Rig {
    pub client: Client,
    pub a: Stream,
    pub b: Stream,
    pub add: Kernel,
    pub increase: Kernel,
}

impl<T: Target> Case<T> {
    pub fn builder(&self) -> ClientBuilder {
        let builder = self.target.builder();
        if T::ON_ENGINE { builder.collector(self.collector) } else { builder }
    }

    pub fn rig(&self) -> Result<Rig> {
        self.rig_with(|builder| builder)
    }

    pub fn rig_with(&self, options: impl FnOnce(ClientBuilder) -> ClientBuilder) -> Result<Rig> {
        let client = options(self.builder()).build()?;
        self.clients.lock().unwrap().push((client.clone(), true));
        let add = self.target.add();
        let increase = self.target.increase();
        let owner = if T::ON_ENGINE { client.clone() } else { Cpu.builder().build()? };
        let add = owner.kernel(add)?;
        let increase = owner.kernel(increase)?;
        Ok(Rig { a: client.stream()?, b: client.stream()?, add, increase, client })
    }

    /// Lets the latest client keep memory until it is closed.
    pub fn expect_quarantine(&self) {
        self.clients.lock().unwrap().last_mut().expect("there is a client").1 = false;
    }

    /// Keeps `stream`'s later work unfinished until the result is dropped.
    pub fn stall(&self, stream: &Stream, how: Stall) -> Result<Box<dyn Send>> {
        if how == Stall::Device {
            return self.target.occupy(stream);
        }
        let gate = Gate::default();
        stream.call(gate.pass())?;
        Ok(Box::new(gate))
    }

    fn finish(self) -> Result<()> {
        for (client, drains) in self.clients.into_inner().unwrap() {
            let memories =
                client.local_devices().into_iter().flat_map(|it| it.addressable_memories());
            let memories: Vec<_> = memories.filter(|_| T::ON_ENGINE).collect();
            let all = |is_zero: fn(ebbtide::MemoryStats) -> bool| {
                memories.iter().all(|memory| is_zero(memory.stats().unwrap()))
            };
            if drains {
                eventually("all memory is back", || {
                    all(|it| it.bytes_in_use + it.bytes_pending == 0)
                });
            }
            client.close(PATIENCE)?;
            assert!(all(|stats| stats.bytes_reserved == 0), "a closed client holds slabs");
            assert_eq!(client.live_arrays()?.len(), 0);
        }
        self.target.verify();
        Ok(())
    }
}

/// Runs a scenario, and fails it if it hangs.
#[doc(hidden)]
pub fn run<T: Target>(
    name: &'static str,
    collector: CollectorKind,
    scenario: fn(&Case<T>) -> Result<()>,
) {
    let (alive, ended) = mpsc::channel::<()>();
    // `in_child` finds the test by its thread's name.
    let (_, name) = name.split_once("::").expect("a test's path starts with its crate");
    let runner = thread::Builder::new().name(name.to_owned()).spawn(move || {
        let _alive = alive;
        let case = Case { target: T::default(), collector, clients: Mutex::default() };
        scenario(&case).and_then(|()| case.finish())
    });
    let hung = ended.recv_timeout(24 * PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout);
    assert!(!hung, "the scenario hangs");
    runner.unwrap().join().unwrap_or_else(|panic| resume_unwind(panic)).unwrap();
}

/// `len` numbers from `first` on.
#[doc(hidden)]
pub fn ramp(first: u32, len: usize) -> Vec<u32> {
    (first..).take(len).collect()
}

/// An array's values, which must arrive within [`PATIENCE`].
#[doc(hidden)]
pub fn values(array: &Array) -> Result<Vec<u32>> {
    let read = array.read()?;
    read.future().wait_timeout(PATIENCE)?;
    read.wait()
}
