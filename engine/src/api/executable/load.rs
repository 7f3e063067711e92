//! Loading a schedule: cutting it into parts around its work on the host, and checking the device's
//! parts against each device.

use std::sync::Arc;

use ebbtide_runtime_core::client::Kernel as AnyKernel;
use ebbtide_runtime_core::driver::{Driver, SharedKernel};
use ebbtide_runtime_core::executable::{Input, Output, Schedule, Stage};
use ebbtide_runtime_core::observer::Purpose;
use ebbtide_runtime_core::replay::{Sequence, SharedSequence, Step};
use ebbtide_runtime_core::{MemoryId, Offloaded, Reach, Result, ensure};

use super::host::HostRun;
use crate::accounts::Charged;
use crate::api::kernel::Kernel;
use crate::buffer::Buffer;
use crate::runtime::Handle;

/// A schedule that is ready to execute on some devices.
pub(crate) struct LoadedGraph<D: Driver> {
    pub(super) inputs: Vec<Input>,
    pub(super) outputs: Vec<Output>,
    pub(super) scratch_bytes: u64,
    /// How many host arrays an execution passes between its steps on the host.
    pub(super) slots: usize,
    /// The parts in the order in which they run. Each becomes one command.
    pub(super) parts: Vec<Part>,
    /// One for each device, in the order in which the devices were given.
    pub(super) replicas: Vec<Replica<D>>,
    pub(super) runtime: Handle<D>,
}

/// A run of consecutive steps that are all for the device, or all for the host.
pub(super) enum Part {
    /// Steps for the device, as an index into each replica's `sequences`.
    Replay(usize),
    /// Steps for the host, which all replicas share.
    Host(HostRun),
}

/// What one device has of a loaded graph.
pub(super) struct Replica<D: Driver> {
    pub(super) sequences: Vec<SharedSequence<D>>,
    pub(super) constants: Charged<D>,
}

/// Steps, each with the name of its node for use in errors.
type Named<T> = Vec<(String, T)>;

/// Replaces the client level's kernel in a step by the driver's.
fn with_own_kernel<D: Driver>(step: Step<Arc<dyn AnyKernel>>) -> Result<Step<SharedKernel<D>>> {
    Ok(match step {
        Step::Fill { dst, value } => Step::Fill { dst, value },
        Step::Copy { src, dst } => Step::Copy { src, dst },
        Step::Launch { kernel, grid, args } => {
            Step::Launch { kernel: Kernel::<D>::of(&*kernel)?.loaded.clone(), grid, args }
        }
        _ => {
            return Err(ebbtide_runtime_core::error!(Unsupported, "the graph has an unknown step"));
        }
    })
}

impl<D: Driver> Replica<D> {
    /// Checks the launches in `runs` against `device`, and uploads the constants to it.
    fn new(
        runtime: &Handle<D>,
        device: usize,
        runs: &[Named<Step<SharedKernel<D>>>],
        constants: &[u8],
    ) -> Result<Self> {
        let driver = &runtime.driver;
        let space = runtime.device(device)?.spaces[0].info;
        let name = &runtime.info.name;
        ensure!(space.reach == Reach::Full, Unsupported, "{name}:{device} cannot run graphs");
        for (node, step) in runs.iter().flatten() {
            if let Step::Launch { kernel, grid, args } = step {
                (runtime.retry_after_trim(|| driver.prepare(device, kernel)))
                    .and_then(|()| driver.check_launch(device, kernel, *grid, args))
                    .map_err(|error| error.within(node))?;
            }
        }
        let sequence = |run: &Named<Step<_>>| {
            let sequence = Sequence::new(run.iter().map(|(_, step)| step.clone()).collect());
            Arc::new(Offloaded::new(sequence, &runtime.workers))
        };
        let memory = MemoryId { device, kind: space.kind };
        let (constants, _) = Buffer::from_bytes(runtime, memory, constants, Purpose::Constants)?;
        let constants = Charged::new(constants, Purpose::Constants);
        Ok(Self { sequences: runs.iter().map(sequence).collect(), constants })
    }
}

impl<D: Driver> LoadedGraph<D> {
    pub(crate) fn new(runtime: &Handle<D>, schedule: Schedule, devices: &[usize]) -> Result<Self> {
        let Schedule { inputs, outputs, scratch_bytes, constants, stages, slots } = schedule;
        let mut parts = Vec::new();
        let mut runs = Vec::new();
        let mut stages = stages.into_iter().peekable();
        while stages.peek().is_some() {
            let mut on_device = Vec::new();
            let mut on_host = Vec::new();
            while let Some((name, Stage::Device(step))) =
                stages.next_if(|it| matches!(it.1, Stage::Device(_)))
            {
                on_device.push((name, with_own_kernel::<D>(step)?));
            }
            while let Some((name, Stage::Host(step))) =
                stages.next_if(|it| matches!(it.1, Stage::Host(_)))
            {
                on_host.push((name, step));
            }
            if !on_device.is_empty() {
                parts.push(Part::Replay(runs.len()));
                runs.push(on_device);
            }
            if !on_host.is_empty() {
                parts.push(Part::Host(Arc::new(Offloaded::new(on_host, &runtime.workers))));
            }
        }
        let replica = |&device: &usize| Replica::new(runtime, device, &runs, &constants);
        let replicas = devices.iter().map(replica).collect::<Result<_>>()?;
        let runtime = runtime.clone();
        Ok(Self { inputs, outputs, scratch_bytes, slots, parts, replicas, runtime })
    }
}
