//! A queue's descriptor sets, kept by what they bind.
//!
//! The pool hands the same blocks out again and again, so most launches find their set here. That
//! needs no extension, and on lavapipe takes half as long as pushing descriptors.

use std::collections::HashMap;
use std::sync::Arc;

use ash::vk;
use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::driver::Region;
use ebbtide_runtime_core::process::NativeCall;
use smallvec::SmallVec;

use crate::device::Device;
use crate::kernel::Pipeline;
use crate::shader::Binding;
use crate::{VulkanSlab, failed};

const SETS_PER_POOL: u32 = 256;
const DESCRIPTORS_PER_POOL: u32 = 2048;
/// With this many pools full, the cache starts afresh.
const MAX_POOLS: usize = 16;
/// The most sets that a batch has of its own.
const MAX_SPARES: usize = 1024;

/// It lasts while the cache or an unfinished batch holds it.
pub(crate) struct DescriptorPool {
    raw: vk::DescriptorPool,
    device: Arc<Device>,
}

impl Drop for DescriptorPool {
    fn drop(&mut self) {
        let Ok(_call) = NativeCall::begin() else { return };
        // SAFETY: no batch holds it, so none of its sets is in use.
        unsafe { self.device.raw.destroy_descriptor_pool(self.raw, None) }
    }
}

#[derive(Default)]
pub(crate) struct Descriptors {
    /// By the serial numbers of the pipeline and the slabs, which unlike handles never recur.
    sets: HashMap<Box<[u64]>, (vk::DescriptorSet, usize)>,
    pools: Pools,
}

impl Descriptors {
    /// The set that gives each of `bindings` its region, and the pool that must outlive its use
    /// unless it is one of `spares`. The regions are live, aligned, not empty and within the
    /// device's limits.
    #[inline]
    pub(crate) fn set(
        &mut self,
        device: &Arc<Device>,
        pipeline: &Pipeline,
        bindings: &[(u32, Binding)],
        regions: impl Iterator<Item = Region<VulkanSlab>> + Clone,
        spares: Option<&mut SpareSets>,
    ) -> Result<(vk::DescriptorSet, Option<&Arc<DescriptorPool>>)> {
        let mut key = SmallVec::<[u64; 49]>::new();
        key.push(pipeline.serial);
        regions.clone().for_each(|at| key.extend([at.slab.serial, at.offset, at.len]));
        if let Some(&(set, pool)) = self.sets.get(&key[..]) {
            return Ok((set, Some(&self.pools.all[pool])));
        }

        let count = bindings.len() as u32;
        let spare = spares.map_or(Ok(None), |it| it.take(device, pipeline, count))?;
        let (set, pool) = if let Some(set) = spare {
            (set, None)
        } else {
            if self.pools.all.len() == MAX_POOLS && !self.pools.has_room(count) {
                *self = Self::default();
            }
            let set = self.pools.allocate(device, pipeline.set_layout, count)?;
            self.sets.insert(key[..].into(), (set, self.pools.all.len() - 1));
            (set, self.pools.all.last())
        };
        let describe = |at: Region<VulkanSlab>| {
            [vk::DescriptorBufferInfo { buffer: at.slab.buffer, offset: at.offset, range: at.len }]
        };
        let buffers: SmallVec<[_; 16]> = regions.map(describe).collect();
        let writes = bindings.iter().zip(&buffers).map(|((number, binding), buffer)| {
            let write = vk::WriteDescriptorSet::default().dst_set(set).dst_binding(*number);
            write.descriptor_type(binding.descriptor_type()).buffer_info(buffer)
        });
        // SAFETY: nothing uses the set yet, and it has these bindings.
        unsafe { device.raw.update_descriptor_sets(&writes.collect::<SmallVec<[_; 16]>>(), &[]) };
        Ok((set, pool))
    }
}

/// A batch's own sets, for regions that are unlikely to recur. They are written again when the batch
/// is used again, which on lavapipe is far cheaper than making a set.
#[derive(Default)]
pub(crate) struct SpareSets {
    /// By the pipeline's serial, with how many are in use.
    sets: HashMap<u64, (Vec<vk::DescriptorSet>, usize)>,
    pools: Pools,
    made: usize,
}

impl SpareSets {
    /// A set of the pipeline's that nothing uses, unless the batch has too many.
    fn take(
        &mut self,
        device: &Arc<Device>,
        pipeline: &Pipeline,
        descriptors: u32,
    ) -> Result<Option<vk::DescriptorSet>> {
        if self.made == MAX_SPARES && !self.sets.contains_key(&pipeline.serial) {
            return Ok(None);
        }
        let (sets, used) = self.sets.entry(pipeline.serial).or_default();
        if *used == sets.len() && self.made < MAX_SPARES {
            sets.push(self.pools.allocate(device, pipeline.set_layout, descriptors)?);
            self.made += 1;
        }
        Ok(sets.get(*used).copied().inspect(|_| *used += 1))
    }

    /// Frees them for use again, once the batch has finished.
    pub(crate) fn rewind(&mut self) {
        let used: usize = self.sets.values_mut().map(|it| std::mem::take(&mut it.1)).sum();
        // The idle ones may be for kernels that are gone.
        if self.made == MAX_SPARES && used < MAX_SPARES / 2 {
            *self = Self::default();
        }
    }
}

#[derive(Default)]
struct Pools {
    all: Vec<Arc<DescriptorPool>>,
    /// The sets and descriptors that the last has left.
    room: (u32, u32),
}

impl Pools {
    fn has_room(&self, descriptors: u32) -> bool {
        self.room.0 > 0 && self.room.1 >= descriptors
    }

    /// A set from the last pool.
    fn allocate(
        &mut self,
        device: &Arc<Device>,
        layout: vk::DescriptorSetLayout,
        descriptors: u32,
    ) -> Result<vk::DescriptorSet> {
        if !self.has_room(descriptors) {
            let types = [vk::DescriptorType::STORAGE_BUFFER, vk::DescriptorType::UNIFORM_BUFFER];
            let sizes = types
                .map(|ty| vk::DescriptorPoolSize { ty, descriptor_count: DESCRIPTORS_PER_POOL });
            let info =
                vk::DescriptorPoolCreateInfo::default().max_sets(SETS_PER_POOL).pool_sizes(&sizes);
            // SAFETY: the description is valid.
            let raw = unsafe { device.raw.create_descriptor_pool(&info, None) }
                .map_err(failed("vkCreateDescriptorPool"))?;
            self.all.push(Arc::new(DescriptorPool { raw, device: device.clone() }));
            self.room = (SETS_PER_POOL, DESCRIPTORS_PER_POOL);
        }
        self.room = (self.room.0 - 1, self.room.1 - descriptors);
        let (pool, layouts) = (&self.all[self.all.len() - 1], [layout]);
        let info = vk::DescriptorSetAllocateInfo::default()
            .descriptor_pool(pool.raw)
            .set_layouts(&layouts);
        // SAFETY: only we allocate from the pool, which has room.
        Ok(unsafe { device.raw.allocate_descriptor_sets(&info) }
            .map_err(failed("vkAllocateDescriptorSets"))?[0])
    }
}
