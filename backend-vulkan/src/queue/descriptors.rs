//! Descriptor sets, through which a launch tells its kernel where the arguments are.
//!
//! Each queue has a [`DescriptorCache`], which keeps sets by the pipeline and regions that they
//! bind. The engine's memory pool hands the same blocks out again and again, so most launches find
//! their set there. This needs no extension, and on lavapipe takes half as long as push descriptors
//! do.
//!
//! Regions that are unlikely to recur would only fill the cache. They get one of the batch's own
//! sets, from [`BatchSets`].

use std::sync::Arc;

use ash::vk;
use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::process::NativeCall;
use foldhash::HashMap;
use smallvec::SmallVec;

use crate::device::Device;
use crate::error::failed;
use crate::memory::SlabRegion;
use crate::pipeline::Pipeline;

const SETS_PER_POOL: u32 = 256;
const DESCRIPTORS_PER_POOL: u32 = 2048;
/// When this many pools are full, the cache forgets all its sets and starts afresh.
const MAX_POOLS: usize = 16;
/// The most sets that a batch has of its own.
const MAX_BATCH_SETS: usize = 1024;

/// A `VkDescriptorPool`. Its owner and the unfinished batches that use its sets each hold an `Arc`
/// of it, and dropping the last one frees all the sets.
pub(super) struct DescriptorPool {
    raw: vk::DescriptorPool,
    device: Arc<Device>,
}

impl Drop for DescriptorPool {
    fn drop(&mut self) {
        let Ok(_call) = NativeCall::begin() else { return };
        // SAFETY: every batch that uses one of the pool's sets keeps the pool alive, so no set is
        // in use now.
        unsafe { self.device.raw.destroy_descriptor_pool(self.raw, None) }
    }
}

/// The descriptor sets that a queue has written, to be used again.
#[derive(Default)]
pub(super) struct DescriptorCache {
    /// Each set, with the index of its pool. The key is the pipeline's serial number, followed by
    /// the slab's serial number, the offset and the length of each region. Serial numbers never
    /// recur, unlike handles, so a set that binds a freed slab is never found again.
    sets: HashMap<Box<[u64]>, (vk::DescriptorSet, usize)>,
    pools: Pools,
}

impl DescriptorCache {
    /// Returns a set that binds each slot of `pipeline` to the corresponding one of `regions`. The
    /// regions must be live, aligned, not empty and within the device's limits.
    ///
    /// If the cache has no such set, a new one is taken from `batch_sets`, provided that it is
    /// given and has one left. Otherwise the new set joins the cache. A set of the cache's is
    /// returned with its pool, which the caller must keep alive while the set is in use.
    #[inline]
    pub(super) fn set(
        &mut self,
        device: &Arc<Device>,
        pipeline: &Pipeline,
        regions: impl Iterator<Item = SlabRegion> + Clone,
        batch_sets: Option<&mut BatchSets>,
    ) -> Result<(vk::DescriptorSet, Option<&Arc<DescriptorPool>>)> {
        // There is room on the stack for the key of a launch with 16 bindings.
        let mut key = SmallVec::<[u64; 49]>::new();
        key.push(pipeline.serial);
        regions.clone().for_each(|at| key.extend_from_slice(&[at.slab.serial, at.offset, at.len]));
        if let Some(&(set, pool)) = self.sets.get(&key[..]) {
            return Ok((set, Some(&self.pools.all[pool])));
        }

        let count = pipeline.slots.len() as u32;
        let from_batch = batch_sets.map_or(Ok(None), |it| it.take(device, pipeline, count))?;
        let (set, pool) = if let Some(set) = from_batch {
            (set, None)
        } else {
            if self.pools.all.len() == MAX_POOLS && !self.pools.has_room(count) {
                *self = Self::default();
            }
            let set = self.pools.allocate(device, pipeline.set_layout, count)?;
            self.sets.insert(key[..].into(), (set, self.pools.all.len() - 1));
            (set, self.pools.all.last())
        };
        let unit = if device.adapter.shader_features.round_bindings { 4 } else { 1 };
        let describe = |at: SlabRegion| {
            let range = at.len.next_multiple_of(unit);
            [vk::DescriptorBufferInfo { buffer: at.slab.buffer, offset: at.offset, range }]
        };
        let buffers: SmallVec<[_; 16]> = regions.map(describe).collect();
        let writes = pipeline.slots.iter().zip(&buffers).map(|(slot, buffer)| {
            let write = vk::WriteDescriptorSet::default().dst_set(set).dst_binding(slot.binding);
            write.dst_array_element(slot.element).descriptor_type(slot.kind).buffer_info(buffer)
        });
        // SAFETY: no unfinished work uses the set, which is new or was freed when its batch
        // finished. It has the pipeline's layout, and so these bindings.
        unsafe { device.raw.update_descriptor_sets(&writes.collect::<SmallVec<[_; 16]>>(), &[]) };
        Ok((set, pool))
    }
}

/// A batch's own descriptor sets, for regions that are unlikely to recur.
///
/// When the batch is used again, the same sets are written with other regions. On lavapipe that is
/// far cheaper than allocating new ones.
#[derive(Default)]
pub(super) struct BatchSets {
    /// The sets for each pipeline, by its serial number.
    by_pipeline: HashMap<u64, PipelineSets>,
    pools: Pools,
    /// How many sets there are, over all pipelines.
    made: usize,
}

#[derive(Default)]
struct PipelineSets {
    sets: Vec<vk::DescriptorSet>,
    /// How many of `sets`, from the first on, the batch's commands are using.
    used: usize,
}

impl BatchSets {
    /// Takes an unused set for `pipeline`, which has `descriptors` bindings. Returns `None` if
    /// there is none and the batch may not have more.
    fn take(
        &mut self,
        device: &Arc<Device>,
        pipeline: &Pipeline,
        descriptors: u32,
    ) -> Result<Option<vk::DescriptorSet>> {
        if self.made == MAX_BATCH_SETS && !self.by_pipeline.contains_key(&pipeline.serial) {
            return Ok(None);
        }
        let PipelineSets { sets, used } = self.by_pipeline.entry(pipeline.serial).or_default();
        if *used == sets.len() && self.made < MAX_BATCH_SETS {
            sets.push(self.pools.allocate(device, pipeline.set_layout, descriptors)?);
            self.made += 1;
        }
        Ok(sets.get(*used).copied().inspect(|_| *used += 1))
    }

    /// Marks all the sets as unused. The batch must have finished.
    pub(super) fn rewind(&mut self) {
        let used: usize =
            self.by_pipeline.values_mut().map(|it| std::mem::take(&mut it.used)).sum();
        // If the batch is at its limit but most sets went unused, those may be for kernels that no
        // longer exist. Starting afresh makes room for the present ones.
        if self.made == MAX_BATCH_SETS && used < MAX_BATCH_SETS / 2 {
            *self = Self::default();
        }
    }
}

/// A growing list of descriptor pools. New sets come from the last one.
#[derive(Default)]
struct Pools {
    all: Vec<Arc<DescriptorPool>>,
    /// How many more sets the last pool can give.
    sets_left: u32,
    /// How many more descriptors the last pool can give.
    descriptors_left: u32,
}

impl Pools {
    fn has_room(&self, descriptors: u32) -> bool {
        self.sets_left > 0 && self.descriptors_left >= descriptors
    }

    /// Allocates a set of `layout`, which has `descriptors` bindings, and first adds a pool if the
    /// last one is full.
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
            // SAFETY: `info` points only to `sizes`, and none of its counts is zero.
            let raw = unsafe { device.raw.create_descriptor_pool(&info, None) }
                .map_err(failed("vkCreateDescriptorPool"))?;
            self.all.push(Arc::new(DescriptorPool { raw, device: device.clone() }));
            self.sets_left = SETS_PER_POOL;
            self.descriptors_left = DESCRIPTORS_PER_POOL;
        }
        self.sets_left -= 1;
        self.descriptors_left -= descriptors;
        let pool = &self.all[self.all.len() - 1];
        let layouts = [layout];
        let info = vk::DescriptorSetAllocateInfo::default()
            .descriptor_pool(pool.raw)
            .set_layouts(&layouts);
        // SAFETY: only this method allocates from the pool, under `&mut self`, and the pool has
        // room.
        Ok(unsafe { device.raw.allocate_descriptor_sets(&info) }
            .map_err(failed("vkAllocateDescriptorSets"))?[0])
    }
}
