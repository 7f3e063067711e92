//! The part of issuing a command that can fail: finding it memory and a descriptor set.
//!
//! Preparing writes nothing into the command buffer. So after an error the batch runs exactly what
//! it would have run without the command, as `Queue::submit` requires.

use std::sync::Arc;

use ash::vk;
use ebbtide_runtime_core::driver::{Arg, Command, Driver};
use ebbtide_runtime_core::kernel::{Access, Grid};
use ebbtide_runtime_core::{Offloaded, Result, Scalar};
use smallvec::{SmallVec, smallvec};

use super::command::{ArgumentCopy, Prepared, PreparedLaunch};
use super::hazards::RegionAccess;
use super::record::Recorder;
use super::scratch::ALIGNMENT;
use super::stall::wait_for_stall;
use crate::kernel::{VulkanKernel, needs_copy};
use crate::memory::{SlabRegion, VulkanSlab};
use crate::shader::{Binding, Block};

/// The most bytes of a fill's pattern that the host writes. The device repeats them from there.
const MAX_PATTERN: u64 = 4096;

/// Whether a later launch is likely to bind the same regions. That decides whether a new descriptor
/// set joins the queue's cache, or is one of the batch's own.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Recurrence {
    Likely,
    Unlikely,
}

/// What one binding of a launch is bound to, while the launch is being prepared.
struct BoundRegion {
    region: SlabRegion,
    writes: bool,
    /// Whether the argument is bound as a copy. `region` is the argument itself until the copy has
    /// been given a place.
    is_copied: bool,
}

/// Whether the argument `at` is bound to scratch memory, and not where it lies. That includes an
/// empty argument, since Vulkan has no empty bindings.
#[inline]
pub(super) fn is_bound_as_copy(
    limits: &vk::PhysicalDeviceLimits,
    at: SlabRegion,
    how: Access,
) -> bool {
    at.len == 0 || needs_copy(limits, at, how)
}

/// Lays out the scalar arguments that belong to a uniform block or to the push constants.
fn pack(block: &Block, args: &[Arg<VulkanSlab>]) -> SmallVec<[u8; 128]> {
    let mut bytes = smallvec![0; block.size as usize];
    for &(argument, offset) in &block.fields {
        let Arg::Scalar(value) = &args[argument] else { unreachable!("checked at launch") };
        bytes[offset as usize..][..value.bytes().len()].copy_from_slice(value.bytes());
    }
    bytes
}

impl Recorder<'_> {
    /// Records all of a command, or after an error none of it. The command must not be a replay.
    #[inline]
    pub(super) fn prepare_and_record<D>(&mut self, command: Command<'_, D>) -> Result<()>
    where
        D: Driver<Slab = VulkanSlab, Kernel = VulkanKernel>,
    {
        self.prepare(command, Recurrence::Likely).map(|prepared| self.record(&prepared))
    }

    /// Prepares any command but a replay.
    #[inline]
    pub(super) fn prepare<D>(
        &mut self,
        command: Command<'_, D>,
        recurrence: Recurrence,
    ) -> Result<Prepared>
    where
        D: Driver<Slab = VulkanSlab, Kernel = VulkanKernel>,
    {
        match command {
            Command::Fill { dst, value } => self.prepare_fill(dst, value),
            Command::Copy { src, dst } => Ok(Prepared::Copy { src, dst }),
            Command::Launch { kernel, grid, args } => {
                self.prepare_launch(kernel, grid, args, recurrence).map(Prepared::Launch)
            }
            Command::Barrier => Ok(Prepared::Nothing),
            ref other => Err(other.unsupported()),
        }
    }

    /// Vulkan's own fill writes only whole, aligned 4-byte words, all with the same value. Whatever
    /// does not fit that is copied from a constant.
    fn prepare_fill(&mut self, dst: SlabRegion, value: Scalar) -> Result<Prepared> {
        let value = value.bytes();
        if let Some(marker) = self.device.probe.as_marker(value) {
            wait_for_stall(self.device, self.batch, marker)?;
        }
        let byte = |index: usize| value[index % value.len()];
        let repeated = |len: u64| (0..len as usize).map(byte).collect::<SmallVec<[u8; 16]>>();
        if !value.iter().enumerate().all(|(index, &it)| it == byte(index % 4)) {
            let pattern = self.batch.constant(&repeated(dst.len.min(MAX_PATTERN)))?;
            return Ok(Prepared::Repeat { pattern, dst });
        }
        // These count the bytes before the first whole word, and after the last.
        let head = (dst.offset.next_multiple_of(4) - dst.offset).min(dst.len);
        let tail = (dst.len - head) % 4;
        let mut edges = Vec::new();
        if head + tail > 0 {
            let edge = self.batch.constant(&repeated(4))?;
            let parts = [(0, head), (dst.len - tail, tail)].into_iter().filter(|it| it.1 > 0);
            edges.extend(parts.map(|(offset, len)| (edge.part(0, len), dst.part(offset, len))));
        }
        let words = dst.part(head, dst.len - head - tail);
        Ok(Prepared::Fill { words, word: u32::from_ne_bytes(std::array::from_fn(byte)), edges })
    }

    /// Prepares a launch that [`VulkanKernel::check_launch`] has accepted.
    #[inline]
    fn prepare_launch(
        &mut self,
        kernel: &Arc<Offloaded<VulkanKernel>>,
        grid: Grid,
        args: &[Arg<VulkanSlab>],
        recurrence: Recurrence,
    ) -> Result<PreparedLaunch> {
        let device = self.device;
        let layout = &kernel.shader.layout;
        let pipeline = kernel.pipeline(self.device_id, device)?;
        let groups = kernel.groups(grid)?.map(|it| it as u32);

        let mut bound = SmallVec::<[BoundRegion; 16]>::new();
        for (_, binding) in &layout.bindings {
            bound.push(match binding {
                Binding::Uniform(block) => {
                    let region = self.batch.constant(&pack(block, args))?;
                    BoundRegion { region, writes: false, is_copied: false }
                }
                Binding::Storage { argument, .. } => {
                    let Arg::Array(region, access) = args[*argument] else {
                        unreachable!("checked at launch")
                    };
                    let is_copied = is_bound_as_copy(&device.adapter.limits, region, access);
                    BoundRegion { region, writes: access.writes(), is_copied }
                }
            });
        }

        // Give each argument that must be copied a place in scratch memory, and bind that instead.
        let mut copies = Vec::new();
        let room = |at: &SlabRegion| at.len.max(1).next_multiple_of(ALIGNMENT);
        let needed: u64 = bound.iter().filter(|it| it.is_copied).map(|it| room(&it.region)).sum();
        let scratch = (needed > 0)
            .then(|| self.history.argument_scratch.room_for(device, needed))
            .transpose()?;
        if let Some(scratch) = &scratch {
            let mut offset = 0;
            for binding in bound.iter_mut().filter(|it| it.is_copied) {
                let original = binding.region;
                // An empty argument is bound to one byte. That is too small for any element, so the
                // kernel still sees an empty array.
                let copy = scratch.whole.part(offset, original.len.max(1));
                offset += room(&original);
                if original.len > 0 {
                    copies.push(ArgumentCopy { original, copy, written: binding.writes });
                }
                binding.region = copy;
            }
        }

        let mut set = vk::DescriptorSet::null();
        if !bound.is_empty() {
            let regions = bound.iter().map(|it| it.region);
            let batch_sets =
                (recurrence == Recurrence::Unlikely).then_some(&mut self.batch.own_sets);
            let (found, pool) = self.history.descriptors.set(
                device,
                pipeline,
                &layout.bindings,
                regions,
                batch_sets,
            )?;
            pool.into_iter().for_each(|pool| self.batch.keep(pool));
            set = found;
        }
        self.batch.keep(kernel);
        scratch.iter().for_each(|scratch| self.batch.keep(scratch));
        let push_constants = layout.push_constants.as_ref().map(|block| pack(block, args));
        let access = |it: &BoundRegion| RegionAccess { region: it.region, writes: it.writes };
        Ok(PreparedLaunch {
            pipeline: pipeline.raw,
            layout: pipeline.layout,
            set,
            push_constants: push_constants.unwrap_or_default(),
            groups,
            accesses: bound.iter().map(access).collect(),
            copies,
        })
    }
}
