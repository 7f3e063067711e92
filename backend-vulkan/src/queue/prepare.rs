//! The part of a command that can fail: finding it memory and a descriptor set.
//!
//! It records nothing, so after an error the batch runs just what it would have.

use std::sync::Arc;

use ash::vk;
use ebbtide_runtime_core::driver::{Arg, Command, SharedKernel};
use ebbtide_runtime_core::kernel::{Access, Grid};
use ebbtide_runtime_core::{Result, Scalar};
use smallvec::{SmallVec, smallvec};

use super::record::{Range, Recorder};
use super::replay::Recorded;
use super::scratch::ALIGNMENT;
use crate::kernel::needs_stand_in;
use crate::shader::{Binding, Block};
use crate::{VulkanDriver, VulkanSlab};

/// The most of a pattern that a fill takes from the host; the device repeats it from there.
const SEED: u64 = 4096;

/// A command that only has to be recorded, in the batch that it was prepared for.
#[expect(clippy::large_enum_variant, reason = "a launch is the usual one, and must not allocate")]
pub(super) enum Prepared {
    Nothing,
    Copy {
        src: Range,
        dst: Range,
    },
    /// A fill with a value that `seed` holds, repeated.
    Repeat {
        seed: Range,
        dst: Range,
    },
    /// A fill of whole words, and copies for what lies either side of them.
    Fill {
        words: Range,
        word: u32,
        edges: Vec<(Range, Range)>,
    },
    Launch(Launch),
    Recorded(Arc<Recorded>),
}

pub(super) struct Launch {
    pub(super) pipeline: vk::Pipeline,
    pub(super) layout: vk::PipelineLayout,
    /// Null if it has no bindings.
    pub(super) set: vk::DescriptorSet,
    pub(super) push_constants: SmallVec<[u8; 128]>,
    pub(super) groups: [u32; 3],
    /// What each binding gets, and whether it is written.
    pub(super) accesses: SmallVec<[(Range, bool); 6]>,
    /// Each copied argument, its stand-in, and whether that is written.
    pub(super) copies: Vec<(Range, Range, bool)>,
}

#[inline]
pub(super) fn is_bound_as_copy(limits: &vk::PhysicalDeviceLimits, at: Range, how: Access) -> bool {
    at.len == 0 || needs_stand_in(limits, at, how)
}

fn pack(block: &Block, args: &[Arg<VulkanSlab>]) -> SmallVec<[u8; 128]> {
    let mut bytes = smallvec![0; block.size as usize];
    for &(argument, offset) in &block.fields {
        let Arg::Scalar(value) = &args[argument] else { unreachable!("checked at launch") };
        bytes[offset as usize..][..value.bytes().len()].copy_from_slice(value.bytes());
    }
    bytes
}

impl Recorder<'_> {
    /// For any command but a replay. With `fleeting`, its regions are unlikely to recur.
    #[inline]
    pub(super) fn prepare(
        &mut self,
        command: Command<'_, VulkanDriver>,
        fleeting: bool,
    ) -> Result<Prepared> {
        match command {
            Command::Fill { dst, value } => self.prepare_fill(dst, value),
            Command::Copy { src, dst } => Ok(Prepared::Copy { src, dst }),
            Command::Launch { kernel, grid, args } => {
                self.prepare_launch(kernel, grid, args, fleeting).map(Prepared::Launch)
            }
            Command::Barrier => Ok(Prepared::Nothing),
            ref other => Err(other.unsupported()),
        }
    }

    /// Vulkan fills only whole, aligned words with one word. The rest is done by copies.
    fn prepare_fill(&mut self, dst: Range, value: Scalar) -> Result<Prepared> {
        let value = value.bytes();
        let byte = |index: usize| value[index % value.len()];
        let repeated = |len: u64| (0..len as usize).map(byte).collect::<SmallVec<[u8; 16]>>();
        if !value.iter().enumerate().all(|(index, &it)| it == byte(index % 4)) {
            let seed = self.batch.constant(&repeated(dst.len.min(SEED)))?;
            return Ok(Prepared::Repeat { seed, dst });
        }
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

    /// `check_launch` has accepted it.
    #[inline]
    fn prepare_launch(
        &mut self,
        kernel: &SharedKernel<VulkanDriver>,
        grid: Grid,
        args: &[Arg<VulkanSlab>],
        fleeting: bool,
    ) -> Result<Launch> {
        let (device, layout) = (self.device, &kernel.shader.layout);
        let (pipeline, groups) =
            (kernel.pipeline(self.device_id, device)?, kernel.groups(grid)?.map(|it| it as u32));

        // What each binding gets, whether it is written, and whether that has yet to be given a copy.
        let mut bound = SmallVec::<[(Range, bool, bool); 16]>::new();
        for (_, binding) in &layout.bindings {
            bound.push(match binding {
                Binding::Uniform(block) => (self.batch.constant(&pack(block, args))?, false, false),
                Binding::Storage { argument, .. } => {
                    let Arg::Array(at, access) = args[*argument] else {
                        unreachable!("checked at launch")
                    };
                    (at, access.writes(), is_bound_as_copy(&device.adapter.limits, at, access))
                }
            });
        }
        let mut copies = Vec::new();
        let room = |at: &Range| at.len.max(1).next_multiple_of(ALIGNMENT);
        let needed: u64 = bound.iter().filter(|it| it.2).map(|it| room(&it.0)).sum();
        let scratch =
            (needed > 0).then(|| self.history.stand_ins.room_for(device, needed)).transpose()?;
        if let Some(scratch) = &scratch {
            let mut offset = 0;
            for (at, writes, _) in bound.iter_mut().filter(|it| it.2) {
                // A binding cannot be empty, but one byte holds no element.
                let stand_in = scratch.whole.part(offset, at.len.max(1));
                offset += room(at);
                copies.extend((at.len > 0).then_some((*at, stand_in, *writes)));
                *at = stand_in;
            }
        }
        let mut set = vk::DescriptorSet::null();
        if !bound.is_empty() {
            let regions = bound.iter().map(|it| it.0);
            let spares = fleeting.then_some(&mut self.batch.spare_sets);
            let (found, pool) = self.history.descriptors.set(
                device,
                pipeline,
                &layout.bindings,
                regions,
                spares,
            )?;
            pool.into_iter().for_each(|pool| self.batch.keep(pool));
            set = found;
        }
        self.batch.keep(kernel);
        scratch.iter().for_each(|scratch| self.batch.keep(scratch));
        let push_constants = layout.push_constants.as_ref().map(|block| pack(block, args));
        Ok(Launch {
            pipeline: pipeline.raw,
            layout: pipeline.layout,
            set,
            push_constants: push_constants.unwrap_or_default(),
            groups,
            accesses: bound.iter().map(|&(at, writes, _)| (at, writes)).collect(),
            copies,
        })
    }
}
