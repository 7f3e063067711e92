//! [`Reclamation`]: what the facade needs of an engine's memory management, beyond the client
//! level's traits.

use std::sync::Arc;
use std::time::Instant;

use ebbtide_gc::{CollectorKind, Settings, SlabMap};
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::{MemoryId, Offloaded, Result, client};

use super::client::Engine;

/// Control over how an [`Engine`] gets memory back, without the driver's type.
pub trait Reclamation: Send + Sync {
    /// The settings in force.
    fn settings(&self) -> Settings;

    /// Changes the settings, and flushes the garbage gathered so far.
    fn configure(&self, settings: Settings) -> Result<()>;

    /// The collector that a memory space has at present.
    fn collector(&self, memory: MemoryId) -> Result<CollectorKind>;

    /// The stream that `device`'s side-stream collector uses.
    fn side_stream(&self, device: usize) -> Result<Arc<dyn client::Stream>>;

    /// Flushes all garbage, and waits until it and all lent host memory have been released.
    fn collect(&self, deadline: Option<Instant>) -> Result<()>;

    /// Returns idle slabs and pages to the driver, and says how many bytes that was.
    fn trim(&self) -> Result<u64>;

    /// The slabs of a memory space, and their blocks.
    fn slabs(&self, memory: MemoryId) -> Result<Vec<SlabMap>>;

    /// Moves buffers closer together, trims, and says how many bytes have moved.
    fn defragment(&self) -> Result<u64>;

    /// Sets the hook that an allocation calls just before it would fail for lack of memory. The
    /// hook runs on the allocating thread, under no lock.
    fn set_out_of_memory_hook(&self, hook: Arc<dyn Fn() + Send + Sync>);
}

impl<D: Driver> Reclamation for Engine<D> {
    fn settings(&self) -> Settings {
        **self.0.settings.load()
    }

    fn configure(&self, settings: Settings) -> Result<()> {
        settings.validate()?;
        self.0.settings.update(|_| settings);
        // Reconfiguring a collector flushes it, which takes locks and wakes waiters. So this cannot
        // run under a lock that would keep two callers apart. Instead, each caller repeats until
        // the settings that it has applied are still the current ones.
        loop {
            let applied = self.settings();
            for device in &self.0.devices {
                for space in &device.spaces {
                    let policy = device.policy(space.info.kind, &applied)?;
                    space.collector.reconfigure(policy, applied.threshold);
                }
            }
            if self.settings() == applied {
                return Ok(());
            }
        }
    }

    fn collector(&self, memory: MemoryId) -> Result<CollectorKind> {
        Ok(self.0.space(memory)?.collector.kind())
    }

    fn side_stream(&self, device: usize) -> Result<Arc<dyn client::Stream>> {
        Ok(self.stream(self.0.device(device)?.side.clone(), false))
    }

    fn collect(&self, deadline: Option<Instant>) -> Result<()> {
        // The destructor of lent memory's owner may drop arrays. So wait for the owners before
        // waiting for the spaces' collectors.
        self.0.spaces().for_each(|space| space.collector.flush());
        self.0.owners.wait(deadline)?;
        for space in self.0.spaces() {
            space.collector.wait(deadline)?;
            space.pool.pending().iter().try_for_each(|point| point.wait(deadline))?;
        }
        Ok(())
    }

    fn trim(&self) -> Result<u64> {
        self.0.spaces().for_each(|space| space.movable.prune());
        self.0.trim()
    }

    fn slabs(&self, memory: MemoryId) -> Result<Vec<SlabMap>> {
        Ok(self.0.space(memory)?.pool.slabs())
    }

    fn defragment(&self) -> Result<u64> {
        self.0.defragment()
    }

    fn set_out_of_memory_hook(&self, hook: Arc<dyn Fn() + Send + Sync>) {
        self.0.out_of_memory_hook.update(|_| Some(Offloaded::new(hook.clone(), &self.0.workers)));
    }
}
