//! Slabs: one `VkDeviceMemory` with one `VkBuffer` over all of it.

use std::ptr;

use ash::vk::{self, BufferUsageFlags as Usage};
use ebbtide_runtime_core::driver::Region;
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::sync::Ordering;
use ebbtide_runtime_core::{Bytes, MemoryKind, Result, ensure, error};
use smallvec::SmallVec;

use crate::adapter::choose_memory_type;
use crate::device::Device;
use crate::failed;

/// A slab of the [`VulkanDriver`](crate::VulkanDriver).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VulkanSlab {
    pub(crate) buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    /// Null unless the host can see it.
    pub(crate) mapped: *mut u8,
    /// Set by the driver, which knows the device's id.
    pub(crate) device: u32,
    pub(crate) serial: u64,
    pub(crate) coherent: bool,
}

// SAFETY: it is only handles and an address; whoever uses them answers for the order of accesses.
unsafe impl Send for VulkanSlab {}
// SAFETY: as above.
unsafe impl Sync for VulkanSlab {}

impl Device {
    /// `bytes` is a multiple of the space's alignment.
    pub(crate) fn allocate(&self, kind: MemoryKind, bytes: u64) -> Result<VulkanSlab> {
        let _call = NativeCall::begin()?;
        let (buffer, memory) = (vk::Buffer::null(), vk::DeviceMemory::null());
        let mut slab = VulkanSlab {
            buffer,
            memory,
            mapped: ptr::null_mut(),
            device: 0,
            serial: self.serial(),
            coherent: true,
        };
        let count = self.allocations.fetch_add(1, Ordering::SeqCst);
        match self.build(&mut slab, kind, bytes, count) {
            Ok(()) => Ok(slab),
            Err(error) => {
                // SAFETY: nothing has used what there is of it.
                unsafe { self.free(slab) };
                Err(error)
            }
        }
    }

    fn build(&self, slab: &mut VulkanSlab, kind: MemoryKind, bytes: u64, count: u64) -> Result<()> {
        let (adapter, visible) = (&self.adapter, self.adapter.is_visible(kind));
        let most = adapter.limits.max_memory_allocation_count;
        ensure!(count < most.into(), OutOfMemory, "the device allows only {most} allocations");

        let mut usage = Usage::STORAGE_BUFFER
            | Usage::UNIFORM_BUFFER
            | Usage::TRANSFER_SRC
            | Usage::TRANSFER_DST;
        let mut flags = vk::MemoryAllocateFlagsInfo::default();
        if adapter.features.addresses && !visible {
            usage |= Usage::SHADER_DEVICE_ADDRESS;
            flags.flags = vk::MemoryAllocateFlags::DEVICE_ADDRESS;
        }
        let families: SmallVec<[_; 4]> = adapter.families.iter().map(|it| it.index).collect();
        let mut info = vk::BufferCreateInfo::default().size(bytes).usage(usage);
        if families.len() > 1 {
            info = info.sharing_mode(vk::SharingMode::CONCURRENT).queue_family_indices(&families);
        }
        // SAFETY: the size is within the device's limit, and the features and families are on.
        let needs = unsafe {
            slab.buffer = self.raw.create_buffer(&info, None).map_err(failed("vkCreateBuffer"))?;
            self.raw.get_buffer_memory_requirements(slab.buffer)
        };
        let types = adapter.memory.memory_types_as_slice();
        let index =
            choose_memory_type(types, needs.memory_type_bits, kind, visible).ok_or_else(|| {
                error!(Unsupported, "{} has no {kind} memory for buffers", adapter.name)
            })?;
        let chosen = types[index as usize];
        self.check_budget(chosen.heap_index as usize, needs.size)?;
        slab.coherent = chosen.property_flags.contains(vk::MemoryPropertyFlags::HOST_COHERENT);

        let info =
            vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(index);
        // SAFETY: the memory is of a type and size that the buffer asked for, and mappable if needed.
        unsafe {
            slab.memory = self
                .raw
                .allocate_memory(&info.push_next(&mut flags), None)
                .map_err(failed("vkAllocateMemory"))?;
            self.raw
                .bind_buffer_memory(slab.buffer, slab.memory, 0)
                .map_err(failed("vkBindBufferMemory"))?;
            if visible {
                let mapped =
                    self.raw.map_memory(slab.memory, 0, vk::WHOLE_SIZE, Default::default());
                slab.mapped = mapped.map_err(failed("vkMapMemory"))?.cast();
            }
        }
        Ok(())
    }

    /// Past its budget a driver may page silently, so refuse first and let the pool reclaim.
    fn check_budget(&self, heap: usize, bytes: u64) -> Result<()> {
        if self.adapter.features.budget {
            let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            // SAFETY: the device has the extension.
            unsafe {
                self.instance
                    .raw
                    .get_physical_device_memory_properties2(self.adapter.raw, &mut query)
            };
            let left = budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]);
            ensure!(
                bytes <= left,
                OutOfMemory,
                "only {} of the memory budget is left",
                Bytes(left)
            );
        }
        Ok(())
    }

    /// # Safety
    /// The slab is this device's, and is never used again.
    pub(crate) unsafe fn free(&self, slab: VulkanSlab) {
        let Ok(_call) = NativeCall::begin() else { return };
        // SAFETY: the caller's promise. Both calls accept a null handle.
        unsafe {
            self.raw.destroy_buffer(slab.buffer, None);
            self.raw.free_memory(slab.memory, None);
        }
        self.allocations.fetch_sub(1, Ordering::SeqCst);
    }

    /// The whole atoms around a region, if they need flushing. Blocks are aligned to atoms, so this
    /// stays within the region's block.
    fn atoms(
        &self,
        Region { slab, offset, len }: Region<VulkanSlab>,
    ) -> Option<[vk::MappedMemoryRange<'static>; 1]> {
        let atom = self.adapter.limits.non_coherent_atom_size;
        let (start, end) = (offset - offset % atom, (offset + len).next_multiple_of(atom));
        let range =
            vk::MappedMemoryRange::default().memory(slab.memory).offset(start).size(end - start);
        ((!slab.coherent || self.probe.memory_is_incoherent()) && len > 0).then_some([range])
    }

    /// # Safety
    /// The region is mapped, no unfinished work writes it, and `dst` has room for it.
    pub(crate) unsafe fn read(&self, src: Region<VulkanSlab>, dst: *mut u8) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(atoms) = self.atoms(src) {
                let _call = NativeCall::begin()?;
                self.raw
                    .invalidate_mapped_memory_ranges(&atoms)
                    .map_err(failed("vkInvalidateMappedMemoryRanges"))?;
            }
            ptr::copy_nonoverlapping(
                src.slab.mapped.add(src.offset as usize),
                dst,
                src.len as usize,
            );
        }
        Ok(())
    }

    /// # Safety
    /// The region is mapped, nothing else uses its atoms, and `src` has as many bytes.
    pub(crate) unsafe fn write(&self, src: *const u8, dst: Region<VulkanSlab>) -> Result<()> {
        let _call = NativeCall::begin()?;
        // SAFETY: the caller's promise.
        unsafe {
            ptr::copy_nonoverlapping(
                src,
                dst.slab.mapped.add(dst.offset as usize),
                dst.len as usize,
            );
            let flushed =
                self.atoms(dst).map_or(Ok(()), |atoms| self.raw.flush_mapped_memory_ranges(&atoms));
            flushed.map_err(failed("vkFlushMappedMemoryRanges"))
        }
    }
}
