//! Replaying a sequence: its long runs as secondary command buffers, and the rest step by step.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{fmt, mem};

use ash::vk;
use ebbtide_runtime_core::driver::{Arg, Region, SharedKernel};
use ebbtide_runtime_core::replay::{self, Sequence};
use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{ErrorKind, Result};
use smallvec::SmallVec;

use super::batch::Batch;
use super::prepare::{Prepared, is_bound_as_copy};
use super::record::{Range, Recorder};
use super::runs::Runs;
use crate::{VulkanDriver, VulkanSlab, failed};

type Step = replay::Step<SharedKernel<VulkanDriver>>;

/// The command buffers that the [`VulkanDriver`] keeps with a sequence.
pub struct VulkanRecording(Mutex<Runs<Arc<Recorded>>>);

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

/// A run's steps, with the barriers between them. Any number of batches of one queue family may hold
/// it at once, since all that it writes is in its bindings.
pub(super) struct Recorded {
    batch: Batch,
    /// Ranges that cover what it touches, and whether each is written.
    accesses: Vec<(Range, bool)>,
}

/// For each binding that `steps` touch, one range that covers their accesses.
fn cover(steps: &[Step], bindings: &[Arg<VulkanSlab>]) -> Vec<(Range, bool)> {
    let mut spans = BTreeMap::new();
    for (at, access) in steps.iter().flat_map(Step::accesses) {
        let (start, end, writes) = spans.entry(at.slab).or_insert((at.offset, 0, false));
        (*start, *end) = (at.offset.min(*start), (at.offset + at.len).max(*end));
        *writes |= access.writes();
    }
    let bind = |(slab, (offset, end, writes))| {
        (Region { slab, offset, len: end - offset }.bind(bindings), writes)
    };
    spans.into_iter().map(bind).collect()
}

impl Recorder<'_> {
    pub(super) fn replay(
        &mut self,
        sequence: &Sequence<VulkanDriver>,
        bindings: &[Arg<VulkanSlab>],
    ) -> Result<()> {
        let (steps, recorded) = (sequence.steps(), self.recordings(sequence, bindings)?);
        let mut recorded = recorded.into_iter().peekable();
        let (mut prepared, mut next) = (SmallVec::<[_; 4]>::new(), 0);
        while let Some(step) = steps.get(next) {
            let (end, part) = match recorded.next_if(|(run, _)| run.start == next) {
                Some((run, recorded)) => (run.end, Prepared::Recorded(recorded)),
                None => (next + 1, step.bind(bindings, |command| self.prepare(command, true))?),
            };
            prepared.push(part);
            next = end;
        }
        prepared.iter().for_each(|part| self.record(part));
        Ok(())
    }

    /// The steps that have a recording for these bindings, in order.
    fn recordings(
        &mut self,
        sequence: &Sequence<VulkanDriver>,
        bindings: &[Arg<VulkanSlab>],
    ) -> Result<Vec<(std::ops::Range<usize>, Arc<Recorded>)>> {
        let (device, steps) = (self.device, sequence.steps());
        let place = |binding: usize| {
            let (at, _) = bindings[binding].array().expect("a binding is an array");
            [at.slab.serial, at.offset, at.len]
        };
        // Stand-ins are the queue's own, and large ones must not outlast their launch.
        let is_shareable = |step: &Step| {
            let is_copied = |(at, how): (Region<usize>, _)| {
                is_bound_as_copy(&device.adapter.limits, at.bind(bindings), how)
            };
            !matches!(step, Step::Launch { .. }) || !step.accesses().any(is_copied)
        };
        let touched = (steps.iter())
            .map(|step| is_shareable(step).then(|| step.accesses().map(|(at, _)| at.slab)));

        let (mut runs, mut found) = (sequence.recording.0.lock(), Vec::new());
        for run in runs.update(sequence.uses().iter().map(|it| it.0), place, touched) {
            let range = run.steps.clone();
            let steps = &steps[range.clone()];
            let recorded = match run.slot(self.queue.family, place) {
                Some(Some(recorded)) => {
                    device.probe.count_reused(steps.len());
                    recorded
                }
                // The bindings may be aligned otherwise than when the runs were cut.
                Some(slot) if steps.iter().all(is_shareable) => {
                    match self.record_run(steps, bindings) {
                        Ok(recorded) => slot.insert(Arc::new(recorded)),
                        // The steps can still run one by one, and so lose no donated input.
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

    fn record_run(&mut self, steps: &[Step], bindings: &[Arg<VulkanSlab>]) -> Result<Recorded> {
        let Self { device, device_id, queue, .. } = *self;
        device.probe.allow_recording().map_err(failed("a call under test"))?;
        let mut batch = Batch::new(device, queue.family, vk::CommandBufferLevel::SECONDARY)?;
        batch.begin(vk::CommandBufferUsageFlags::SIMULTANEOUS_USE)?;
        // What comes before it differs from one replay to the next, so `execute` sees to that.
        let hazards = mem::take(&mut self.history.hazards);
        batch.constants = mem::take(&mut self.history.lasting);
        let mut inner =
            Recorder { device, device_id, queue, batch: &mut batch, history: self.history };
        let outcome = steps.iter().try_for_each(|it| it.bind(bindings, |it| inner.command(it)));
        (self.history.hazards, self.history.lasting) = (hazards, mem::take(&mut batch.constants));
        outcome?;
        // SAFETY: the buffer is open, and ours alone.
        unsafe { device.raw.end_command_buffer(batch.commands) }
            .map_err(failed("vkEndCommandBuffer"))?;
        device.probe.count_recording();
        Ok(Recorded { batch, accesses: cover(steps, bindings) })
    }

    /// To the commands before and after it, a recording is one command with all its accesses.
    pub(super) fn execute(&mut self, recorded: &Arc<Recorded>) {
        self.order(recorded.accesses.iter().copied());
        self.batch.keep(recorded);
        // It leaves nothing bound.
        self.batch.bound = Default::default();
        // SAFETY: the batch is open and keeps the buffer, which is for this family and for
        // simultaneous use. It was found by the regions of this command, which are valid.
        unsafe {
            self.device.raw.cmd_execute_commands(self.batch.commands, &[recorded.batch.commands])
        }
    }
}
