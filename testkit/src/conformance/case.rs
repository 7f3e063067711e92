//! What a scenario runs on, and the checks that follow it.

use std::sync::Mutex;

use ebbtide::{Client, ClientBuilder, CollectorKind, Kernel, Result, Source, Stream};

use super::{Cpu, Stall};
use crate::{Gate, TIMEOUT, eventually};

/// A [`Target`](super::Target), in a form that can be a trait object.
pub trait AnyTarget: Sync + 'static {
    fn is_on_engine(&self) -> bool;
    fn builder(&self) -> ClientBuilder;
    fn add(&self) -> Source;
    fn increase(&self) -> Source;
    fn occupy(&self, stream: &Stream) -> Result<Box<dyn Send>>;
    fn verify(&self);
}

impl<T: super::Target> AnyTarget for T {
    fn is_on_engine(&self) -> bool {
        T::ON_ENGINE
    }

    fn builder(&self) -> ClientBuilder {
        super::Target::builder(self)
    }

    fn add(&self) -> Source {
        super::Target::add(self)
    }

    fn increase(&self) -> Source {
        super::Target::increase(self)
    }

    fn occupy(&self, stream: &Stream) -> Result<Box<dyn Send>> {
        super::Target::occupy(self, stream)
    }

    fn verify(&self) {
        super::Target::verify(self);
    }
}

/// One run of a scenario: a target and a collector. It makes the scenario's clients, and remembers
/// them for the checks at the end.
///
/// Most scenarios take it with the target's type erased, so that they are compiled once for all
/// targets.
pub struct Case<T: ?Sized = dyn AnyTarget> {
    pub collector: CollectorKind,
    clients: Mutex<Vec<CheckedClient>>,
    pub target: T,
}

/// A client that a scenario has made, and that [`Case::finish`] checks and closes.
struct CheckedClient {
    client: Client,
    /// Whether all its memory must come back before it is closed.
    must_drain: bool,
}

/// What most scenarios start from: a new client, two streams on its first device, and the target's
/// two kernels.
pub struct Rig {
    pub client: Client,
    pub a: Stream,
    pub b: Stream,
    pub add: Kernel,
    pub increase: Kernel,
}

impl<T: AnyTarget + ?Sized> Case<T> {
    /// A builder for a client with this case's collector. The checks at the end do not cover a
    /// client that is built from it directly, so the scenario can drop every handle to that client.
    pub fn builder(&self) -> ClientBuilder {
        let builder = self.target.builder();
        if self.target.is_on_engine() { builder.collector(self.collector) } else { builder }
    }

    /// Makes a client with the default settings.
    pub fn rig(&self) -> Result<Rig> {
        self.rig_with(|builder| builder)
    }

    /// Makes a client with the settings that `options` adds to the builder.
    pub fn rig_with(&self, options: impl FnOnce(ClientBuilder) -> ClientBuilder) -> Result<Rig> {
        let client = options(self.builder()).build()?;
        self.clients
            .lock()
            .unwrap()
            .push(CheckedClient { client: client.clone(), must_drain: true });
        let add = self.target.add();
        let increase = self.target.increase();
        let owner =
            if self.target.is_on_engine() { client.clone() } else { Cpu.builder().build()? };
        let add = owner.kernel(add)?;
        let increase = owner.kernel(increase)?;
        Ok(Rig { a: client.stream()?, b: client.stream()?, add, increase, client })
    }

    /// Lets the most recent client keep memory until it is closed. A scenario that loses a device
    /// needs this, because a lost device may still be using its memory.
    pub fn expect_quarantine(&self) {
        self.clients.lock().unwrap().last_mut().expect("there is a client").must_drain = false;
    }

    /// Keeps the work that is queued on `stream` from now on unfinished, until the returned value
    /// is dropped.
    pub fn stall(&self, stream: &Stream, how: Stall) -> Result<Box<dyn Send>> {
        if how == Stall::Device {
            return self.target.occupy(stream);
        }
        let gate = Gate::default();
        stream.call(gate.pass())?;
        Ok(Box::new(gate))
    }
}

impl<T: AnyTarget> Case<T> {
    pub(super) fn new(target: T, collector: CollectorKind) -> Self {
        Self { collector, clients: Mutex::default(), target }
    }

    /// The checks that follow every scenario.
    pub(super) fn finish(self) -> Result<()> {
        for CheckedClient { client, must_drain } in self.clients.into_inner().unwrap() {
            let memories =
                client.local_devices().into_iter().flat_map(|it| it.addressable_memories());
            let memories: Vec<_> = memories.filter(|_| self.target.is_on_engine()).collect();
            let all = |is_zero: fn(ebbtide::MemoryStats) -> bool| {
                memories.iter().all(|memory| is_zero(memory.stats().unwrap()))
            };
            if must_drain {
                eventually("all memory is back", || {
                    all(|it| it.bytes_in_use + it.bytes_pending == 0)
                });
            }
            client.close(TIMEOUT)?;
            assert!(all(|stats| stats.bytes_reserved == 0), "a closed client holds slabs");
            assert_eq!(client.live_arrays()?.len(), 0);
        }
        self.target.verify();
        Ok(())
    }
}
