//! Writes prepared commands into a batch's command buffer, with the barriers that they need.
//!
//! Nothing here can fail. `prepare` and `replay` add the methods of [`Recorder`] that can.

use std::sync::Arc;

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};

use super::batch::{Batch, Bound};
use super::command::{Prepared, PreparedLaunch, RecordedRun};
use super::descriptors::DescriptorCache;
use super::hazards::{Hazards, RegionAccess};
use super::scratch::{ArgumentScratch, Constants};
use crate::device::{Device, HardwareQueue};
use crate::memory::SlabRegion;

/// What a queue remembers from one batch to the next.
#[derive(Default)]
pub(super) struct History {
    pub(super) hazards: Hazards,
    pub(super) descriptors: DescriptorCache,
    pub(super) argument_scratch: ArgumentScratch,
    /// Where recorded runs put their constants. They outlast any batch, so this is never rewound.
    pub(super) run_constants: Constants,
}

/// Everything that it takes to add one of the engine's commands to a batch.
///
/// A recorder is made only for a batch that is open for recording, and for a command whose regions
/// stay valid until it has run. The `unsafe` blocks of its methods rely on both.
pub(super) struct Recorder<'a> {
    pub(super) device: &'a Arc<Device>,
    pub(super) device_id: usize,
    /// The hardware queue that the batch will run on.
    pub(super) queue: &'a HardwareQueue,
    pub(super) batch: &'a mut Batch,
    pub(super) history: &'a mut History,
}

/// The pipeline stages that this driver's commands use on a hardware queue, and their kinds of
/// access. A barrier may name only stages that its queue has.
pub(super) struct BarrierScope {
    pub(super) stages: Stage,
    pub(super) reads: Access,
    pub(super) writes: Access,
}

impl BarrierScope {
    #[inline]
    pub(super) fn of(queue: &HardwareQueue) -> Self {
        match queue.computes {
            true => Self {
                stages: Stage::COMPUTE_SHADER | Stage::TRANSFER,
                reads: Access::SHADER_READ | Access::UNIFORM_READ | Access::TRANSFER_READ,
                writes: Access::SHADER_WRITE | Access::TRANSFER_WRITE,
            },
            false => Self {
                stages: Stage::TRANSFER,
                reads: Access::TRANSFER_READ,
                writes: Access::TRANSFER_WRITE,
            },
        }
    }
}

impl Recorder<'_> {
    /// Records a command that was prepared for this batch.
    #[inline]
    pub(super) fn record(&mut self, prepared: &Prepared) {
        match prepared {
            Prepared::Nothing => {}
            Prepared::Copy { src, dst } => self.copy(*src, *dst),
            Prepared::Repeat { pattern, dst } => self.repeat(*pattern, *dst),
            Prepared::Fill { words, word, edges } => {
                edges.iter().for_each(|&(src, dst)| self.copy(src, dst));
                self.fill(*words, *word);
            }
            Prepared::Launch(launch) => self.launch(launch),
            Prepared::Run(run) => self.execute(run),
        }
    }

    /// Notes the accesses of the Vulkan command that comes next, and places a barrier before it if
    /// they conflict with earlier ones.
    #[inline]
    fn order(&mut self, accesses: impl Iterator<Item = RegionAccess> + Clone) {
        self.batch.writes_mapped |=
            accesses.clone().any(|it| it.writes && !it.region.slab.mapped.is_null());
        if self.history.hazards.add(accesses) && self.device.probe.place_barrier() {
            let BarrierScope { stages, reads, writes } = BarrierScope::of(self.queue);
            let barrier = [vk::MemoryBarrier::default()
                .src_access_mask(writes)
                .dst_access_mask(reads | writes)];
            // SAFETY: the batch is open, and its hardware queue has these stages.
            unsafe {
                self.device.raw.cmd_pipeline_barrier(
                    self.batch.commands,
                    stages,
                    stages,
                    Default::default(),
                    &barrier,
                    &[],
                    &[],
                )
            }
        }
    }

    /// Records a copy. The regions must have the same length, not be empty, and not overlap.
    fn copy(&mut self, src: SlabRegion, dst: SlabRegion) {
        self.order([RegionAccess::read(src), RegionAccess::write(dst)].into_iter());
        let region =
            [vk::BufferCopy { src_offset: src.offset, dst_offset: dst.offset, size: dst.len }];
        // SAFETY: the batch is open, both regions are valid, and a copy needs no alignment.
        unsafe {
            self.device.raw.cmd_copy_buffer(
                self.batch.commands,
                src.slab.buffer,
                dst.slab.buffer,
                &region,
            )
        }
    }

    /// Fills `dst` by copying `pattern` to its start, and then doubling the filled part until it
    /// covers the whole.
    fn repeat(&mut self, pattern: SlabRegion, dst: SlabRegion) {
        self.copy(pattern, dst.part(0, pattern.len));
        let mut done = pattern.len;
        while done < dst.len {
            let len = done.min(dst.len - done);
            self.copy(dst.part(0, len), dst.part(done, len));
            done += len;
        }
    }

    /// Records a fill of `words`, which may be empty, and otherwise must be whole, aligned words.
    fn fill(&mut self, words: SlabRegion, word: u32) {
        let SlabRegion { slab, offset, len } = words;
        if len > 0 {
            self.order([RegionAccess::write(words)].into_iter());
            // SAFETY: the batch is open, and `prepare_fill` cut the region to whole, aligned words.
            unsafe {
                self.device.raw.cmd_fill_buffer(self.batch.commands, slab.buffer, offset, len, word)
            }
        }
    }

    /// Records a dispatch, with the copying of arguments before and after it.
    #[inline]
    pub(super) fn launch(&mut self, launch: &PreparedLaunch) {
        let &PreparedLaunch { pipeline, layout, set, groups: [x, y, z], ref copies, .. } = launch;
        copies.iter().for_each(|it| self.copy(it.original, it.copy));
        self.order(launch.accesses.iter().copied());
        let raw = &self.device.raw;
        let commands = self.batch.commands;
        let compute = vk::PipelineBindPoint::COMPUTE;
        let before = std::mem::replace(&mut self.batch.bound, Bound { pipeline, set });
        // SAFETY: the batch is open. It keeps the pipeline and the set alive, and the set has the
        // pipeline's layout. `check_launch` found the grid to be within the device's limit.
        unsafe {
            if before.pipeline != pipeline {
                raw.cmd_bind_pipeline(commands, compute, pipeline);
            }
            if before.set != set && set != vk::DescriptorSet::null() {
                raw.cmd_bind_descriptor_sets(commands, compute, layout, 0, &[set], &[]);
            }
            if !launch.push_constants.is_empty() {
                let stage = vk::ShaderStageFlags::COMPUTE;
                raw.cmd_push_constants(commands, layout, stage, 0, &launch.push_constants);
            }
            raw.cmd_dispatch(commands, x, y, z);
        }
        copies.iter().filter(|it| it.written).for_each(|it| self.copy(it.copy, it.original));
    }

    /// Executes a recorded run. To the commands before and after it, the run is one command that
    /// makes all the accesses of its steps.
    fn execute(&mut self, run: &Arc<RecordedRun>) {
        self.order(run.accesses.iter().copied());
        self.batch.keep(run);
        // After a secondary command buffer, Vulkan leaves undefined what the primary one has bound.
        self.batch.bound = Bound::default();
        // SAFETY: the batch is open, and keeps the secondary buffer alive. That buffer was recorded
        // for this queue family and for simultaneous use. It was looked up by the regions of the
        // present replay, so the memory that it touches is valid.
        unsafe { self.device.raw.cmd_execute_commands(self.batch.commands, &[run.batch.commands]) }
    }
}
