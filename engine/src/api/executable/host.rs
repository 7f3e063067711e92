//! An execution's work on the host: its callbacks, and the transfers of their operands and results.

use std::mem;
use std::sync::Arc;

use ebbtide_runtime_core::driver::{Arg, Driver};
use ebbtide_runtime_core::executable::HostStep;
use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{Call, HostArray, MemoryId, Offloaded, Result};

use crate::runtime::Handle;
use crate::sequencer::Work;
use crate::transfer::on_host;

/// Consecutive steps for the host, each with the name of its node. They run as one job.
pub(super) type HostRun = Arc<Offloaded<Vec<(String, HostStep)>>>;

/// What the jobs of one execution on one device share. They run one after the other.
pub(super) struct Execution {
    /// The index of the device among those that the graph was loaded for.
    replica: usize,
    /// The memory space of each binding that is an array.
    pub(super) spaces: Vec<MemoryId>,
    /// The host arrays that one step leaves for a later one. A job takes them out while it runs, so
    /// that no callback runs under the lock.
    slots: Mutex<Vec<Option<HostArray>>>,
}

impl Execution {
    pub(super) fn new(replica: usize, slots: usize, spaces: Vec<MemoryId>) -> Arc<Self> {
        Arc::new(Self { replica, spaces, slots: Mutex::new(Rank::Leaf, vec![None; slots]) })
    }

    /// The work of the command that does the steps of `run`.
    pub(super) fn job<'a, D: Driver>(
        self: &Arc<Self>,
        runtime: &Handle<D>,
        run: &HostRun,
    ) -> Work<'a, D> {
        let this = self.clone();
        let run = run.clone();
        // SAFETY: this is a job whose arguments are `bindings`, and it issues no other work.
        on_host::job(runtime, move |runtime, bindings| unsafe { this.run(runtime, &run, bindings) })
    }

    /// Does the steps of `run`.
    ///
    /// # Safety
    /// The caller must be a job of this execution whose arguments are `bindings`, with no work of
    /// its own in flight.
    pub(super) unsafe fn run<D: Driver>(
        &self,
        runtime: &Handle<D>,
        run: &HostRun,
        bindings: &[Arg<D::Slab>],
    ) -> Result<()> {
        let mut slots = mem::take(&mut *self.slots.lock());
        for (name, step) in run.iter() {
            // SAFETY: no other work conflicts with a job's arguments, and the schedule's steps keep
            // within the bindings and their accesses.
            unsafe { self.perform(runtime, name, step, bindings, &mut slots) }?;
        }
        *self.slots.lock() = slots;
        Ok(())
    }

    /// Does one step.
    ///
    /// # Safety
    /// The step's regions must lie within `bindings`, and no other work may access them in a way
    /// that conflicts with the step.
    unsafe fn perform<D: Driver>(
        &self,
        runtime: &Handle<D>,
        name: &str,
        step: &HostStep,
        bindings: &[Arg<D::Slab>],
        slots: &mut [Option<HostArray>],
    ) -> Result<()> {
        match step {
            HostStep::Download(src, value_type, slot) => {
                // SAFETY: the caller guarantees that nothing writes the region. It holds a value of
                // this type, so `room` is as long as it.
                let read = |room: &mut [u8]| unsafe {
                    on_host::read(
                        runtime,
                        self.spaces[src.slab],
                        src.bind(bindings),
                        room.as_mut_ptr(),
                    )
                };
                slots[*slot] = Some(HostArray::filled(value_type.clone(), read)?);
            }
            HostStep::Call { callback, operands, results, slots: destinations } => {
                let mut call = Call::default();
                call.replica = self.replica;
                call.operands = operands.iter().map(|slot| slots[(*slot)?].take()).collect();
                let results =
                    runtime.workers.run_callback(name, || callback.invoke(call, results))?;
                destinations.iter().zip(results).for_each(|(&slot, it)| slots[slot] = Some(it));
            }
            HostStep::Upload(slot, dst) => {
                let array = slots[*slot].take().expect("an earlier step has filled the slot");
                assert_eq!(array.as_bytes().len() as u64, dst.len, "its type has been checked");
                // SAFETY: the caller guarantees that nothing else uses the region, and the lengths
                // have just been compared.
                unsafe {
                    on_host::write(
                        runtime,
                        array.as_bytes(),
                        self.spaces[dst.slab],
                        dst.bind(bindings),
                    )
                }?;
            }
        }
        Ok(())
    }
}
