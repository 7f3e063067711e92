//! A simulated platform, on which a test decides when commands run and which of them fail.
//!
//! - This file has [`Sim`], the controls that a test uses. Its *clock* is whatever calls
//!   [`Sim::step`]: the test itself, or a thread that the driver starts.
//! - `driver` implements the driver traits, through which the engine uses the platform.
//! - `world` has the state that those two share, and checks that the engine keeps its side of the
//!   driver contract.
//! - `action` carries out commands, on real memory from the CPU backend.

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
    /// The defaults: two devices with 1 GiB of unified memory, whose commands run as they arrive.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number of devices.
    pub fn device_count(self, device_count: usize) -> Self {
        Self { device_count, ..self }
    }

    /// Sets the size, in bytes, that the driver reports for each memory space. To make the driver
    /// refuse allocations, use [`Sim::set_memory_cap`].
    pub fn capacity(self, capacity: u64) -> Self {
        Self { capacity, ..self }
    }

    /// Makes each device behave like a discrete graphics card:
    ///
    /// - The host cannot see device memory, and cannot lend its own memory to a device.
    /// - A device can reach neither another device's memory nor unpinned host memory.
    /// - A device can copy to and from pinned host memory, but cannot fill it or copy within it.
    pub fn discrete(self, discrete: bool) -> Self {
        Self { discrete, ..self }
    }

    /// Gives the platform growable slabs, with pages of this many bytes (a power of two). This has
    /// no effect on systems where the CPU backend has no growable slabs. By default, every slab has
    /// a fixed size.
    pub fn page_size(self, bytes: u64) -> Self {
        Self { page_size: Some(bytes), ..self }
    }

    /// If true, commands run only when the test calls [`Sim::step`] or [`Sim::run`]. Otherwise a
    /// thread runs them as they arrive.
    pub fn manual(self, manual: bool) -> Self {
        Self { manual, ..self }
    }

    /// Seeds the random choice of the next command, when several queues have one that could run.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// What a device's queues can do with memory of this kind.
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
    /// A submission to a transfer queue is refused. The engine uses such queues to move arrays, and
    /// for copies that are staged through pinned memory.
    TransferSubmit,
    /// The next command that a transfer queue is given fails when it runs.
    TransferExecute,
}

/// The controls of a simulated platform. Clones control the same one.
#[derive(Clone)]
pub struct Sim(Arc<Shared>);

struct Shared {
    options: SimOptions,
    /// The CPU driver, which owns the real memory and loads the kernels.
    host: CpuDriver,
    world: Mutex<World>,
    /// Notified when a command may have become ready or been reported, or a queue has stopped.
    changed: Condvar,
}

impl Sim {
    /// Makes a platform that has no memory allocated and no queues.
    pub fn new(options: SimOptions) -> Self {
        let mut one_thread = CpuOptions::default();
        one_thread.threads = Some(1);
        let host = CpuDriver::new(one_thread).expect("the options are valid");
        let world = Mutex::new(Rank::Queue, World::new(options.seed));
        Self(Arc::new(Shared { options, host, world, changed: Condvar::default() }))
    }

    /// Makes a driver for this platform.
    pub fn driver(&self) -> SimDriver {
        SimDriver::new(self.clone())
    }

    /// Makes a builder for a client of this platform.
    pub fn builder(&self) -> ClientBuilder {
        Client::builder().driver(self.driver())
    }

    /// Changes the state under its lock, and then wakes every thread that waits for a change.
    fn change<R>(&self, change: impl FnOnce(&mut World) -> R) -> R {
        let result = change(&mut self.0.world.lock());
        self.0.changed.notify_all();
        result
    }

    /// Runs one command on this thread. Returns false if no command was ready to run.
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
        // The command leaves the simulator's state before the engine hears of its completion, since
        // the engine may then free its memory at once. It is dropped outside the lock, because it
        // may hold the last reference to a kernel.
        let finished = self.change(|world| world.finish(queue));
        progress.complete(tick);
        drop(finished);
        self.change(|world| world.reported());
        true
    }

    /// Calls [`step`](Self::step) until no command is ready to run.
    pub fn run(&self) {
        while self.step() {}
    }

    /// Keeps launches of kernels with this name from starting until the returned value is dropped.
    /// Later commands of the same queue wait too, while other queues go on.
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

    /// Cancels the injected faults that have not happened yet, and returns how many there were.
    pub fn withdraw_faults(&self) -> usize {
        std::mem::take(&mut self.0.world.lock().faults).len()
    }

    /// Refuses any slab or pages that would bring the total allocated above `bytes`, as if another
    /// program had the rest of the memory.
    pub fn set_memory_cap(&self, bytes: u64) {
        self.0.world.lock().cap = bytes;
    }

    /// Loses a device. Its unfinished commands never complete, and count as still using their
    /// memory until their queue is stopped.
    pub fn lose_device(&self, device: usize) {
        if let Some(progress) = self.change(|world| world.lose(device)) {
            progress.lose(error!(DeviceLost, "the simulated device {device} fell off the bus"));
        }
    }

    /// The bytes of all the slabs and pages that the driver has given out and not got back.
    pub fn allocated_bytes(&self) -> u64 {
        self.0.world.lock().allocated_bytes()
    }

    /// How many commands the driver has accepted.
    pub fn submissions(&self) -> usize {
        self.0.world.lock().submissions
    }

    /// How many waits on other queues came with the commands that the driver has accepted.
    pub fn waits(&self) -> usize {
        self.0.world.lock().waits
    }

    /// How many times pages of a growable slab have been committed.
    #[doc(hidden)]
    pub fn commits(&self) -> usize {
        self.0.world.lock().commits
    }

    /// How many device-wide synchronisations the driver has been asked for.
    pub fn device_synchronizations(&self) -> usize {
        self.0.world.lock().synchronizations
    }

    /// Returns a description of each violation of the driver contract since the last call.
    pub fn take_violations(&self) -> Vec<String> {
        std::mem::take(&mut self.0.world.lock().violations)
    }

    /// Panics if the driver contract has been violated, or if any memory is still allocated.
    #[track_caller]
    pub fn assert_clean(&self) {
        assert_eq!(self.take_violations(), [""; 0]);
        assert_eq!(self.allocated_bytes(), 0, "slabs were leaked");
    }
}
