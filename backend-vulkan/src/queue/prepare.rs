//! The part of issuing a command that can fail: finding it memory and a descriptor set.
//!
//! Preparing writes nothing into the command buffer. So after an error the batch runs exactly what
//! it would have run without the command, as `Queue::submit` requires.

use std::mem;
use std::sync::Arc;

use ash::vk;
use ebbtide_runtime_core::driver::{Arg, Command, Driver};
use ebbtide_runtime_core::kernel::Grid;
use ebbtide_runtime_core::{Offloaded, Result, Scalar};
use smallvec::{SmallVec, smallvec};

use super::command::{ArgumentCopy, Prepared, PreparedLaunch};
use super::hazards::RegionAccess;
use super::record::Recorder;
use super::scratch::ALIGNMENT;
use super::stall::wait_for_stall;
use crate::device::Device;
use crate::kernel::{VulkanKernel, array_of};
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

/// Lays out the arguments that belong to a uniform block or to the push constants.
fn pack(device: &Device, block: &Block, args: &[Arg<VulkanSlab>]) -> SmallVec<[u8; 128]> {
    let mut bytes = smallvec![0; block.size as usize];
    for &(argument, offset) in &block.fields {
        let value = match args[argument] {
            Arg::Scalar(value) => value,
            Arg::Array(at, _) => {
                let info = vk::BufferDeviceAddressInfo::default().buffer(at.slab.buffer);
                // SAFETY: a shader with pointers loads only on a device that has buffer addresses,
                // and there every slab is created with the usage that gives it one.
                Scalar::new(unsafe { device.raw.get_buffer_device_address(&info) } + at.offset)
            }
        };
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
        let Command::Launch { kernel, grid, args } = command else {
            return self.prepare(command, Recurrence::Likely).map(|it| self.record(&it));
        };
        // Recording needs the whole batch, so the list is out of it meanwhile.
        let mut recent = mem::take(&mut self.batch.recent);
        let recorded = match recent.find(kernel, grid, args) {
            Some(prepared) => {
                self.launch(prepared);
                Ok(())
            }
            None => self.prepare_launch(kernel, grid, args, Recurrence::Likely).map(|prepared| {
                self.launch(&prepared);
                recent.add(kernel, grid, args, prepared);
            }),
        };
        self.batch.recent = recent;
        recorded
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

    /// Prepares a launch. It is checked again here, because a graph's launches are checked only for
    /// some of the lengths that its calls may give to their arrays.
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
        let dispatch = kernel.check_launch(&device.adapter, grid, args)?;
        let pipeline = kernel.pipeline(self.device_id, device, dispatch.is_corrected)?;
        let mut copies = Vec::new();
        let with_copies = self.place_copies(kernel, args, &mut copies)?;
        let placed = with_copies.as_deref().unwrap_or(args);

        let mut regions = SmallVec::<[SlabRegion; 16]>::new();
        for (_, binding) in &layout.bindings {
            regions.push(match *binding {
                Binding::Storage { argument, .. } => array_of(placed, argument).0,
                Binding::Uniform(ref block) => self.batch.constant(&pack(device, block, placed))?,
                Binding::UniformArray { argument, size } => {
                    array_of(placed, argument).0.part(0, size.into())
                }
            });
        }
        if dispatch.is_corrected {
            regions.push(self.batch.constant(&kernel.corrections(&dispatch, args))?);
        }

        let mut set = vk::DescriptorSet::null();
        if !regions.is_empty() {
            let batch_sets =
                (recurrence == Recurrence::Unlikely).then_some(&mut self.batch.own_sets);
            let (found, pool) = self.history.descriptors.set(
                device,
                pipeline,
                regions.iter().copied(),
                batch_sets,
            )?;
            pool.into_iter().for_each(|pool| self.batch.keep(pool));
            set = found;
        }
        self.batch.keep(kernel);
        let push_constants = layout.push_constants.as_ref().map(|it| pack(device, it, placed));
        let arrays = placed.iter().filter_map(Arg::array);
        let accesses = arrays.map(|(region, how)| RegionAccess { region, writes: how.writes() });
        Ok(PreparedLaunch {
            pipeline: pipeline.raw,
            layout: pipeline.layout,
            set,
            push_constants: push_constants.unwrap_or_default(),
            groups: dispatch.groups,
            accesses: accesses.collect(),
            copies,
        })
    }

    /// Gives a place in scratch memory to each argument that needs one, and adds to `copies` those
    /// that are not empty. Returns the arguments with their new places, or `None` if none has one.
    #[inline]
    fn place_copies(
        &mut self,
        kernel: &VulkanKernel,
        args: &[Arg<VulkanSlab>],
        copies: &mut Vec<ArgumentCopy>,
    ) -> Result<Option<SmallVec<[Arg<VulkanSlab>; 16]>>> {
        let device = self.device;
        let moved = kernel.arrays.iter().filter_map(|&(argument, passing)| {
            let (at, how) = array_of(args, argument);
            passing.uses_scratch(&device.adapter.limits, at, how).then_some((argument, at, how))
        });
        let room = |at: SlabRegion| at.len.max(1).next_multiple_of(ALIGNMENT);
        let needed: u64 = moved.clone().map(|(_, at, _)| room(at)).sum();
        if needed == 0 {
            return Ok(None);
        }
        let scratch = self.history.argument_scratch.room_for(device, needed)?;
        self.batch.keep(&scratch);
        let mut placed = SmallVec::from_slice(args);
        let mut offset = 0;
        for (argument, original, how) in moved {
            // An empty argument is bound to one byte. If that could pass for an element, the launch
            // has corrections.
            let copy = scratch.whole.part(offset, original.len.max(1));
            offset += room(original);
            if original.len > 0 {
                copies.push(ArgumentCopy { original, copy, written: how.writes() });
            }
            placed[argument] = Arg::Array(copy, how);
        }
        Ok(Some(placed))
    }
}
