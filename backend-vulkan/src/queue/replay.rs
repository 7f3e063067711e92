//! Replays a sequence: the steps of a graph that lie between two host callbacks.
//!
//! Here a *binding* is one of the regions that come with each replay, and that the steps refer to
//! by index. Long runs of steps are recorded once into secondary command buffers, as Note [Runs] in
//! `runs.rs` explains. The other steps are recorded one by one on every replay.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, mem};

use ash::vk;
use ebbtide_runtime_core::driver::{Arg, Command, Driver, Region};
use ebbtide_runtime_core::replay::{self, Sequence};
use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{ErrorKind, Offloaded, Result};
use smallvec::SmallVec;

use super::batch::Batch;
use super::command::{Prepared, RecordedRun};
use super::hazards::RegionAccess;
use super::prepare::Recurrence;
use super::record::Recorder;
use super::runs::Runs;
use crate::error::failed;
use crate::kernel::{VulkanKernel, array_of};
use crate::memory::VulkanSlab;

type Step = replay::Step<Arc<Offloaded<VulkanKernel>>>;

/// The command buffers that the [`VulkanDriver`](crate::VulkanDriver) keeps with a sequence, to
/// replay it cheaply.
pub struct VulkanRecording(Mutex<Runs<Arc<RecordedRun>>>);

impl Default for VulkanRecording {
    fn default() -> Self {
        Self(Mutex::new(Rank::Driver, Runs::default()))
    }
}

impl fmt::Debug for VulkanRecording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("VulkanRecording")
    }
}

/// Returns one access for each binding that `steps` touch. It reaches from the first byte that any
/// step touches there to the last, and writes if any step does.
fn covering_accesses(steps: &[Step], bindings: &[Arg<VulkanSlab>]) -> Vec<RegionAccess> {
    let mut spans = BTreeMap::new();
    for (at, access) in steps.iter().flat_map(Step::accesses) {
        let (start, end, writes) = spans.entry(at.slab).or_insert((at.offset, 0, false));
        *start = at.offset.min(*start);
        *end = (at.offset + at.len).max(*end);
        *writes |= access.writes();
    }
    let bind = |(slab, (offset, end, writes))| RegionAccess {
        region: Region { slab, offset, len: end - offset }.bind(bindings),
        writes,
    };
    spans.into_iter().map(bind).collect()
}

impl Recorder<'_> {
    /// Records all the steps of `sequence` on `bindings`, or after an error none of them.
    pub(super) fn replay<D>(
        &mut self,
        sequence: &Sequence<D>,
        bindings: &[Arg<VulkanSlab>],
    ) -> Result<()>
    where
        D: Driver<Slab = VulkanSlab, Kernel = VulkanKernel, Recording = VulkanRecording>,
    {
        let steps = sequence.steps();
        let mut runs = self.recorded_runs(sequence, bindings)?.into_iter().peekable();
        // Preparing can fail, so everything is prepared before anything is recorded.
        let mut prepared = SmallVec::<[_; 4]>::new();
        let mut next = 0;
        while let Some(step) = steps.get(next) {
            // A step outside the recorded runs mostly touches a binding that changes between
            // replays.
            let prepare = |command: Command<'_, D>| self.prepare(command, Recurrence::Unlikely);
            let (end, part) = match runs.next_if(|(range, _)| range.start == next) {
                Some((range, run)) => (range.end, Prepared::Run(run)),
                None => (next + 1, step.bind(bindings, prepare)?),
            };
            prepared.push(part);
            next = end;
        }
        prepared.iter().for_each(|part| self.record(part));
        Ok(())
    }

    /// Returns the recorded runs that suit these bindings, in order, each with the indices of its
    /// steps. A run that meets its regions for the second time is recorded now.
    fn recorded_runs<D>(
        &mut self,
        sequence: &Sequence<D>,
        bindings: &[Arg<VulkanSlab>],
    ) -> Result<Vec<(Range<usize>, Arc<RecordedRun>)>>
    where
        D: Driver<Slab = VulkanSlab, Kernel = VulkanKernel, Recording = VulkanRecording>,
    {
        let device = self.device;
        let steps = sequence.steps();
        let place = |binding: usize| {
            let (at, _) = bindings[binding].array().expect("a binding is an array");
            [at.slab.serial, at.offset, at.len]
        };
        // A launch with a copied argument cannot be part of a run. The copy lies in this queue's
        // scratch memory, which other queues must not use, and which if large must not be kept
        // after the launch. Nor can a step that depends on the replay's scalars.
        let is_recordable = |step: &Step| {
            let Step::Launch { kernel, args, .. } = step else { return !step.varies() };
            !kernel.arrays.iter().any(|&(argument, passing)| {
                let (at, how) = array_of(args, argument);
                passing.uses_scratch(&device.adapter.limits, at.bind(bindings), how)
            })
        };
        let touched = (steps.iter())
            .map(|step| is_recordable(step).then(|| step.accesses().map(|(at, _)| at.slab)));

        let mut runs = sequence.recording.0.lock();
        let mut found = Vec::new();
        for run in runs.update(sequence.uses().iter().map(|it| it.0), place, touched) {
            let range = run.steps.clone();
            let steps = &steps[range.clone()];
            let recorded = match run.slot(self.queue.family, place) {
                Some(Some(recorded)) => {
                    device.probe.count_reused(steps.len());
                    recorded
                }
                // The steps are checked again, because a binding that was aligned when the runs
                // were cut may not be aligned now.
                Some(slot) if steps.iter().all(is_recordable) => {
                    match self.record_run::<D>(steps, bindings) {
                        Ok(recorded) => slot.insert(Arc::new(recorded)),
                        // The steps can still run one by one. Failing the execution instead would
                        // lose the inputs that were donated to it.
                        Err(error) if error.kind() == ErrorKind::OutOfMemory => continue,
                        Err(error) => return Err(error),
                    }
                }
                _ => continue,
            };
            found.push((range, recorded.clone()));
        }
        Ok(found)
    }

    /// Records `steps` on `bindings` into a new secondary command buffer.
    fn record_run<D>(&mut self, steps: &[Step], bindings: &[Arg<VulkanSlab>]) -> Result<RecordedRun>
    where
        D: Driver<Slab = VulkanSlab, Kernel = VulkanKernel>,
    {
        let Self { device, device_id, queue, .. } = *self;
        device.probe.allow_recording().map_err(failed("a call under test"))?;
        let mut batch = Batch::new(device, queue.family, vk::CommandBufferLevel::SECONDARY)?;
        batch.begin(vk::CommandBufferUsageFlags::SIMULTANEOUS_USE)?;
        // The run starts with no hazards. The commands before it differ from one replay to the
        // next, so `execute` places the barrier that they need.
        let hazards = mem::take(&mut self.history.hazards);
        // All runs take their constants from one shared slab, and not from a slab each.
        batch.constants = mem::take(&mut self.history.run_constants);
        let mut inner =
            Recorder { device, device_id, queue, batch: &mut batch, history: self.history };
        let outcome = steps.iter().try_for_each(|step| {
            step.bind(bindings, |command| inner.prepare_and_record::<D>(command))
        });
        self.history.hazards = hazards;
        self.history.run_constants = mem::take(&mut batch.constants);
        outcome?;
        // SAFETY: the command buffer was begun above, and no other thread has it yet.
        unsafe { device.raw.end_command_buffer(batch.commands) }
            .map_err(failed("vkEndCommandBuffer"))?;
        device.probe.count_recording();
        Ok(RecordedRun { batch, accesses: covering_accesses(steps, bindings) })
    }
}
