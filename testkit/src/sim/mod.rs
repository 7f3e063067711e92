//! A simulated platform: its controls and its clock.

mod action;
mod driver;
mod world;

use std::sync::Arc;

use ebbtide::{Client, ClientBuilder};
use ebbtide_backend_cpu::{CpuDriver, CpuOptions};
use ebbtide_runtime_core::error;
use ebbtide_runtime_core::sync::{Condvar, Mutex, Rank};
use ebbtide_runtime_core::{MemoryKind, Reach};

pub use self::driver::SimDriver;
use self::world::World;

/// What kind of machine a [`Sim`] is.
#[derive(Clone, Debug)]
#[must_use]
pub struct SimOptions {
    device_count: usize,
    capacity: u64,
    discrete: bool,
    page_size: Option<u64>,
    manual: bool,
    seed: u64,
}

impl Default for SimOptions {
    fn default() -> Self {
        Self {
            device_count: 2,
            capacity: 1 << 30,
            discrete: false,
            page_size: None,
            manual: false,
            seed: 0,
        }
    }
}

impl SimOptions {
    /// Two devices with unified memory of 1 GiB, whose commands run as they come.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many devices it has.
    pub fn device_count(self, device_count: usize) -> Self {
        Self { device_count, ..self }
    }

    /// The size that it claims for each memory space.
    pub fn capacity(self, capacity: u64) -> Self {
        Self { capacity, ..self }
    }

    /// Like a graphics card: the host cannot see device memory or lend its own, and devices reach
    /// neither each other nor unpinned memory, and cannot fill or copy within pinned memory.
    pub fn discrete(self, discrete: bool) -> Self {
        Self { discrete, ..self }
    }

    /// Gives it growable slabs with pages of this many bytes, a power of two, where the CPU backend
    /// has growable slabs. By default it has only plain ones.
    pub fn page_size(self, bytes: u64) -> Self {
        Self { page_size: Some(bytes), ..self }
    }

    /// Commands run only in [`Sim::step`]. Otherwise a thread runs them as they come.
    pub fn manual(self, manual: bool) -> Self {
        Self { manual, ..self }
    }

    /// Picks among the commands that could run next.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    fn reach(&self, kind: MemoryKind) -> Reach {
        match kind {
            MemoryKind::PinnedHost if self.discrete => Reach::Transfers,
            MemoryKind::UnpinnedHost if self.discrete => Reach::None,
            _ => Reach::Full,
        }
    }
}

/// A failure for [`Sim::inject`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// A slab or a run of pages is refused as out of memory.
    Allocate,
    /// A queue cannot be made.
    Queue,
    /// A submission is refused.
    Submit,
    /// A submission reports that the device is lost.
    LostAtSubmit,
    /// A command fails when it runs.
    Execute,
    /// Like `Submit`, for the next command of a transfer queue: a move, or a staged copy.
    TransferSubmit,
    /// The next command that a transfer queue is given fails when it runs.
    TransferExecute,
}

/// The controls of a simulated platform. Clones control the same one.
#[derive(Clone)]
pub struct Sim(Arc<Shared>);

struct Shared {
    options: SimOptions,
    /// Owns the real memory, and loads the kernels.
    host: CpuDriver,
    world: Mutex<World>,
    changed: Condvar,
}

impl Sim {
    /// A platform with nothing on it.
    pub fn new(options: SimOptions) -> Self {
        let mut one_thread = CpuOptions::default();
        one_thread.threads = Some(1);
        let host = CpuDriver::new(one_thread).expect("the options are valid");
        let world = Mutex::new(Rank::Queue, World::new(options.seed));
        Self(Arc::new(Shared { options, host, world, changed: Condvar::default() }))
    }

    /// A driver for it.
    pub fn driver(&self) -> SimDriver {
        SimDriver::new(self.clone())
    }

    /// A builder for a client of it.
    pub fn builder(&self) -> ClientBuilder {
        Client::builder().driver(self.driver())
    }

    fn change<R>(&self, change: impl FnOnce(&mut World) -> R) -> R {
        let result = change(&mut self.0.world.lock());
        self.0.changed.notify_all();
        result
    }

    /// Runs one command on this thread, and says whether there was any that could run.
    pub fn step(&self) -> bool {
        let Some(started) = self.0.world.lock().start_next() else { return false };
        let queue = started.queue;
        let tick = started.tick;
        let progress = started.progress.clone();
        if !progress.is_doomed(tick)
            && let Err(error) = started.execute()
        {
            progress.fail(tick, error);
        }
        let finished = self.change(|world| world.finish(queue));
        progress.complete(tick);
        drop(finished);
        self.change(|world| world.reported());
        true
    }

    /// Steps until nothing can run.
    pub fn run(&self) {
        while self.step() {}
    }

    /// Stops the clock for one queue: launches of kernels with this name do not start until the
    /// returned value is dropped.
    pub fn block_kernel(&self, name: &str) -> impl Send + use<> {
        let sim = self.clone();
        let name = name.to_owned();
        self.change(|world| world.blocked.push(name.clone()));
        crate::on_drop(move || sim.change(|world| world.blocked.retain(|other| *other != name)))
    }

    /// Makes the next operation of this kind fail.
    pub fn inject(&self, fault: Fault) {
        self.0.world.lock().faults.push(fault);
    }

    /// Takes back the injected faults that have not struck, and says how many there were.
    pub fn withdraw_faults(&self) -> usize {
        std::mem::take(&mut self.0.world.lock().faults).len()
    }

    /// Refuses slabs once this many bytes are allocated in all, as if another program had the rest.
    pub fn set_memory_cap(&self, bytes: u64) {
        self.0.world.lock().cap = bytes;
    }

    /// Loses a device. Its unfinished commands count as running until their queue is stopped.
    pub fn lose_device(&self, device: usize) {
        if let Some(progress) = self.change(|world| world.lose(device)) {
            progress.lose(error!(DeviceLost, "the simulated device {device} fell off the bus"));
        }
    }

    /// The bytes of all slabs and pages that it has given out and not got back.
    pub fn allocated_bytes(&self) -> u64 {
        self.0.world.lock().allocated_bytes()
    }

    /// How many commands it has been given.
    pub fn submissions(&self) -> usize {
        self.0.world.lock().submissions
    }

    /// How many waits on other queues came with those commands.
    pub fn waits(&self) -> usize {
        self.0.world.lock().waits
    }

    /// How many device-wide synchronisations it has been asked for.
    pub fn device_synchronizations(&self) -> usize {
        self.0.world.lock().synchronizations
    }

    /// Takes the breaches of the driver contract that it has seen.
    pub fn take_violations(&self) -> Vec<String> {
        std::mem::take(&mut self.0.world.lock().violations)
    }

    /// Panics if it has seen a breach of the driver contract, or still has memory allocated.
    #[track_caller]
    pub fn assert_clean(&self) {
        assert_eq!(self.take_violations(), [""; 0]);
        assert_eq!(self.allocated_bytes(), 0, "slabs were leaked");
    }
}
