//! Slabs: allocating and freeing them, and the host's reads and writes of mapped ones.
//!
//! A slab is one `VkDeviceMemory` with one `VkBuffer` over all of it. The engine's pool cuts slabs
//! into blocks for arrays, so an array is a range of a buffer.
//!
//! Mapped memory that is not *coherent* has to be flushed after the host writes it, and invalidated
//! before the host reads it. Vulkan does both in aligned units that it calls *atoms*. The
//! space's granule is then an atom, so the engine orders any two uses that share one.

use std::ptr;

use ash::vk::{self, BufferUsageFlags as Usage};
use ebbtide_runtime_core::driver::Region;
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::sync::Ordering;
use ebbtide_runtime_core::{Bytes, MemoryKind, Result, ensure, error};
use smallvec::SmallVec;

use crate::choices::choose_memory_type;
use crate::device::Device;
use crate::error::failed;

/// A range of bytes of a slab.
pub(crate) type SlabRegion = Region<VulkanSlab>;

/// A slab of the [`VulkanDriver`](crate::VulkanDriver).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VulkanSlab {
    pub(crate) buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    /// The host's address of the first byte, or null if the slab is not mapped.
    pub(crate) mapped: *mut u8,
    /// The id of the device. [`Device::allocate`] does not know it, so the driver sets it
    /// afterwards.
    pub(crate) device: u32,
    /// Identifies the slab in caches. See [`Device::serial`].
    pub(crate) serial: u64,
    pub(crate) coherent: bool,
}

// SAFETY: a slab is only handles and an address, none of which is tied to a thread. Accessing the
// memory takes an `unsafe` call, whose caller has to order the accesses.
unsafe impl Send for VulkanSlab {}
// SAFETY: a shared reference only lets a thread copy the slab, and the slab is `Send`.
unsafe impl Sync for VulkanSlab {}

impl Device {
    /// Allocates a slab in the memory space `kind`. `bytes` must be a multiple of that space's
    /// alignment.
    pub(crate) fn allocate(&self, kind: MemoryKind, bytes: u64) -> Result<VulkanSlab> {
        let _call = NativeCall::begin()?;
        let mut slab = VulkanSlab {
            buffer: vk::Buffer::null(),
            memory: vk::DeviceMemory::null(),
            mapped: ptr::null_mut(),
            device: 0,
            serial: self.serial(),
            coherent: true,
        };
        let count = self.allocations.fetch_add(1, Ordering::SeqCst);
        match self.build(&mut slab, kind, bytes, count) {
            Ok(()) => Ok(slab),
            Err(error) => {
                // SAFETY: the half-built slab is this device's, and has not been given to anyone.
                unsafe { self.free(slab) };
                Err(error)
            }
        }
    }

    /// Fills in the handles and the mapping of `slab`. After an error, it holds those that were
    /// made so far, for the caller to free. `count` is the number of the device's other
    /// allocations.
    fn build(&self, slab: &mut VulkanSlab, kind: MemoryKind, bytes: u64, count: u64) -> Result<()> {
        let adapter = &self.adapter;
        let space = adapter.space(kind)?;
        let visible = space.host_visible;
        ensure!(
            bytes <= space.max_allocation,
            LimitExceeded,
            "{bytes} bytes is more than the {} that {} allows in one allocation",
            space.max_allocation,
            adapter.name
        );
        let most = adapter.limits.max_memory_allocation_count;
        ensure!(count < most.into(), OutOfMemory, "the device allows only {most} allocations");

        let mut usage = Usage::STORAGE_BUFFER
            | Usage::UNIFORM_BUFFER
            | Usage::TRANSFER_SRC
            | Usage::TRANSFER_DST;
        let mut flags = vk::MemoryAllocateFlagsInfo::default();
        if adapter.features.addresses {
            usage |= Usage::SHADER_DEVICE_ADDRESS;
            flags.flags = vk::MemoryAllocateFlags::DEVICE_ADDRESS;
        }
        let families: SmallVec<[_; 4]> = adapter.families.iter().map(|it| it.index).collect();
        let mut info = vk::BufferCreateInfo::default().size(bytes).usage(usage);
        // Any stream may use any slab, and concurrent sharing spares handing it from one queue
        // family to another.
        if families.len() > 1 {
            info = info.sharing_mode(vk::SharingMode::CONCURRENT).queue_family_indices(&families);
        }
        // SAFETY: the size was checked above. The device was opened with these families and, if
        // they are asked for, with buffer addresses.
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
        // SAFETY: the memory has a type and the size that the buffer asked for. If `visible`, then
        // `choose_memory_type` chose a type that can be mapped.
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

    /// Refuses an allocation that would pass the budget of `heap`, if the device reports one.
    ///
    /// Past the budget, a Vulkan driver may silently page memory out. Failing with `OutOfMemory`
    /// lets the pool reclaim memory first.
    fn check_budget(&self, heap: usize, bytes: u64) -> Result<()> {
        if self.adapter.features.budget {
            let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            // SAFETY: `features.budget` says that the device has the extension for this query.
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

    /// Frees a slab.
    ///
    /// # Safety
    /// This device must have allocated the slab, and nothing may use it now or later.
    pub(crate) unsafe fn free(&self, slab: VulkanSlab) {
        let Ok(_call) = NativeCall::begin() else { return };
        // SAFETY: the caller promises that the slab is this device's and out of use. Both calls
        // accept the null handles of a half-built slab.
        unsafe {
            self.raw.destroy_buffer(slab.buffer, None);
            self.raw.free_memory(slab.memory, None);
        }
        self.allocations.fetch_sub(1, Ordering::SeqCst);
    }

    /// Returns the whole atoms that cover a region, or `None` if it needs no flushing or
    /// invalidating. The pool aligns blocks to atoms, so the result stays within the region's
    /// block.
    fn atoms(
        &self,
        Region { slab, offset, len }: Region<VulkanSlab>,
    ) -> Option<[vk::MappedMemoryRange<'static>; 1]> {
        let atom = self.adapter.limits.non_coherent_atom_size;
        let start = offset - offset % atom;
        let end = (offset + len).next_multiple_of(atom);
        let range =
            vk::MappedMemoryRange::default().memory(slab.memory).offset(start).size(end - start);
        ((!slab.coherent || self.probe.memory_is_incoherent()) && len > 0).then_some([range])
    }

    /// Copies the region `src` to the host's memory at `dst`.
    ///
    /// # Safety
    /// The region must be mapped, no unfinished work may write it, and `dst` must have room for it.
    pub(crate) unsafe fn read(&self, src: Region<VulkanSlab>, dst: *mut u8) -> Result<()> {
        // SAFETY: the caller promises that the region is mapped and not being written, and that
        // `dst` has room for it. The atoms lie within the same mapping.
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

    /// Copies the host's memory at `src` to the region `dst`.
    ///
    /// # Safety
    /// The region must be mapped, nothing else may use its atoms, and `src` must have as many
    /// bytes.
    pub(crate) unsafe fn write(&self, src: *const u8, dst: Region<VulkanSlab>) -> Result<()> {
        let _call = NativeCall::begin()?;
        // SAFETY: the caller promises that the region is mapped, that nothing else uses its atoms,
        // and that `src` has as many bytes.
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
