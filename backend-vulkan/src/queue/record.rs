//! Turning the engine's commands into Vulkan's.
//!
//! A `Recorder` exists only while the batch is open and its command's regions are valid, which is
//! what the `unsafe` blocks here rely on.

use std::sync::Arc;

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};
use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::driver::{Command, Region};

use super::batch::Batch;
use super::descriptors::Descriptors;
use super::hazards::Hazards;
use super::prepare::{Launch, Prepared};
use super::scratch::{Constants, StandIns};
use crate::device::{Device, HardwareQueue};
use crate::{VulkanDriver, VulkanSlab};

pub(super) type Range = Region<VulkanSlab>;

/// What a queue remembers from one batch to the next.
#[derive(Default)]
pub(crate) struct History {
    pub(super) hazards: Hazards,
    pub(super) descriptors: Descriptors,
    pub(super) stand_ins: StandIns,
    /// For the constants of recordings, which outlast any batch.
    pub(super) lasting: Constants,
}

pub(super) struct Recorder<'a> {
    pub(super) device: &'a Arc<Device>,
    pub(super) device_id: usize,
    pub(super) queue: &'a HardwareQueue,
    pub(super) batch: &'a mut Batch,
    pub(super) history: &'a mut History,
}

/// The stages of a hardware queue, what they read, and what they write.
pub(super) fn scope(computes: bool) -> (Stage, Access, Access) {
    match computes {
        true => (
            Stage::COMPUTE_SHADER | Stage::TRANSFER,
            Access::SHADER_READ | Access::TRANSFER_READ,
            Access::SHADER_WRITE | Access::TRANSFER_WRITE,
        ),
        false => (Stage::TRANSFER, Access::TRANSFER_READ, Access::TRANSFER_WRITE),
    }
}

impl Recorder<'_> {
    /// Records all of a command, or after an error none of it.
    #[inline]
    pub(super) fn command(&mut self, command: Command<'_, VulkanDriver>) -> Result<()> {
        match command {
            Command::Replay { sequence, bindings } => self.replay(sequence, bindings),
            _ => self.prepare(command, false).map(|prepared| self.record(&prepared)),
        }
    }

    #[inline]
    pub(super) fn record(&mut self, prepared: &Prepared) {
        match prepared {
            Prepared::Nothing => {}
            Prepared::Copy { src, dst } => self.copy(*src, *dst),
            Prepared::Repeat { seed, dst } => self.repeat(*seed, *dst),
            Prepared::Fill { words, word, edges } => {
                edges.iter().for_each(|&(src, dst)| self.copy(src, dst));
                self.fill(*words, *word);
            }
            Prepared::Launch(launch) => self.launch(launch),
            Prepared::Recorded(recorded) => self.execute(recorded),
        }
    }

    /// Places a barrier if these accesses, each with whether it writes, need one.
    #[inline]
    pub(super) fn order(&mut self, accesses: impl Iterator<Item = (Range, bool)> + Clone) {
        self.batch.writes_mapped |=
            accesses.clone().any(|(at, writes)| writes && !at.slab.mapped.is_null());
        if self.history.hazards.admit(accesses) && self.device.probe.place_barrier() {
            let (stages, reads, writes) = scope(self.queue.computes);
            let barrier = [vk::MemoryBarrier::default()
                .src_access_mask(writes)
                .dst_access_mask(reads | writes)];
            let (raw, commands) = (&self.device.raw, self.batch.commands);
            // SAFETY: the batch is open, and its queue has these stages.
            unsafe {
                raw.cmd_pipeline_barrier(
                    commands,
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

    /// The regions have one length, not zero, and do not overlap.
    fn copy(&mut self, src: Range, dst: Range) {
        self.order([(src, false), (dst, true)].into_iter());
        let region =
            [vk::BufferCopy { src_offset: src.offset, dst_offset: dst.offset, size: dst.len }];
        // SAFETY: the batch is open, and a copy needs no alignment.
        unsafe {
            self.device.raw.cmd_copy_buffer(
                self.batch.commands,
                src.slab.buffer,
                dst.slab.buffer,
                &region,
            )
        }
    }

    fn repeat(&mut self, seed: Range, dst: Range) {
        self.copy(seed, dst.part(0, seed.len));
        let mut done = seed.len;
        while done < dst.len {
            let len = done.min(dst.len - done);
            self.copy(dst.part(0, len), dst.part(done, len));
            done += len;
        }
    }

    fn fill(&mut self, words @ Range { slab, offset, len }: Range, word: u32) {
        if len > 0 {
            self.order([(words, true)].into_iter());
            let (raw, commands) = (&self.device.raw, self.batch.commands);
            // SAFETY: the batch is open, and the range is whole words.
            unsafe { raw.cmd_fill_buffer(commands, slab.buffer, offset, len, word) }
        }
    }

    #[inline]
    fn launch(&mut self, launch: &Launch) {
        let &Launch { pipeline, layout, set, groups: [x, y, z], ref copies, .. } = launch;
        copies.iter().for_each(|&(real, stand_in, _)| self.copy(real, stand_in));
        self.order(launch.accesses.iter().copied());
        let (raw, commands, compute) =
            (&self.device.raw, self.batch.commands, vk::PipelineBindPoint::COMPUTE);
        let before = std::mem::replace(&mut self.batch.bound, (pipeline, set));
        // SAFETY: the batch is open and keeps the pipeline and the set, which is the pipeline's own.
        // The grid is within the device's limit.
        unsafe {
            if before.0 != pipeline {
                raw.cmd_bind_pipeline(commands, compute, pipeline);
            }
            if before.1 != set && !launch.accesses.is_empty() {
                raw.cmd_bind_descriptor_sets(commands, compute, layout, 0, &[set], &[]);
            }
            if !launch.push_constants.is_empty() {
                let stage = vk::ShaderStageFlags::COMPUTE;
                raw.cmd_push_constants(commands, layout, stage, 0, &launch.push_constants);
            }
            raw.cmd_dispatch(commands, x, y, z);
        }
        copies.iter().filter(|it| it.2).for_each(|&(real, stand_in, _)| self.copy(stand_in, real));
    }
}
