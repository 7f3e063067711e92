//! Which queue families, memory types and extensions the driver uses of a device.
//!
//! These are pure functions of what the device reports. So the tests can give them the tables of
//! real GPUs, on a machine that has none.

#[cfg(test)]
mod tests;

use std::ffi::CStr;

use ash::vk::{self, MemoryPropertyFlags as Memory, PhysicalDeviceType as Type, QueueFlags};
use ash::{ext, khr};
use ebbtide_runtime_core::{MemoryInfo, MemoryKind};

/// The most hardware queues that the driver takes from one queue family.
const MAX_QUEUES: u32 = 8;
/// Vulkan lets no device ask for more alignment than this, whether for a binding or for a flush.
pub(crate) const MAX_ALIGNMENT: u64 = 256;

/// A queue family that the driver uses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Family {
    pub(crate) index: u32,
    /// How many of the family's hardware queues the driver takes.
    pub(crate) queues: u32,
    /// Whether its queues can run kernels. If not, they can only copy and fill.
    pub(crate) computes: bool,
}

/// Chooses every family that can compute, followed by the first one that is just for transfers.
pub(crate) fn choose_families(families: &[vk::QueueFamilyProperties]) -> Vec<Family> {
    // A family of copy engines may have these too. Any other flag marks an engine that is meant
    // for something else, such as video.
    let incidental = QueueFlags::SPARSE_BINDING | QueueFlags::PROTECTED;
    let describe = |(index, family): (u32, &vk::QueueFamilyProperties)| {
        let computes = family.queue_flags.contains(QueueFlags::COMPUTE);
        let copies = family.queue_flags & !incidental == QueueFlags::TRANSFER;
        let queues = family.queue_count.min(if computes { MAX_QUEUES } else { 1 });
        (queues > 0 && (computes || copies)).then_some(Family { index, queues, computes })
    };
    let (mut chosen, copying): (Vec<_>, Vec<_>) =
        (0..).zip(families).filter_map(describe).partition(|family| family.computes);
    chosen.extend(copying.first());
    chosen
}

/// Chooses the device extensions to turn on, of those that the device `has`.
pub(crate) fn choose_extensions(has: impl Fn(&CStr) -> bool) -> Vec<&'static CStr> {
    // A device that implements only a subset of Vulkan, as MoltenVK does, must be opened with the
    // extension that says so. All that the subset may lack is for drawing, apart from events, which
    // the driver does not use.
    let wanted = [ext::memory_budget::NAME, khr::portability_subset::NAME];
    wanted.into_iter().filter(|name| has(name)).collect()
}

/// Returns the index of the memory type that best suits the memory space `kind`.
///
/// `allowed` has a bit set for each type that may be chosen. If `visible` is true, the type must be
/// one that the host can map.
pub(crate) fn choose_memory_type(
    types: &[vk::MemoryType],
    allowed: u32,
    kind: MemoryKind,
    visible: bool,
) -> Option<u32> {
    let ordinary =
        Memory::DEVICE_LOCAL | Memory::HOST_VISIBLE | Memory::HOST_COHERENT | Memory::HOST_CACHED;
    let usable = |&(index, it): &(u32, &vk::MemoryType)| {
        allowed >> index & 1 == 1
            && ordinary.contains(it.property_flags)
            && (!visible || it.property_flags.contains(Memory::HOST_VISIBLE))
    };
    // Arrays compare element by element, so the worst drawback is listed first.
    let drawbacks = |&(_, it): &(u32, &vk::MemoryType)| {
        let has = |flag| it.property_flags.contains(flag);
        [
            has(Memory::DEVICE_LOCAL) != (kind == MemoryKind::Device),
            // A discrete card may let the host map only a small part of its memory. That part is
            // best left alone unless mapping is needed.
            has(Memory::HOST_VISIBLE) != visible,
            visible && !has(Memory::HOST_CACHED),
            visible && !has(Memory::HOST_COHERENT),
        ]
    };
    (0..).zip(types).filter(usable).min_by_key(drawbacks).map(|(index, _)| index)
}

/// Whether the host can map memory of this type, but has to flush what it writes there.
fn needs_flushing(memory: &vk::MemoryType) -> bool {
    let flags = memory.property_flags;
    flags.contains(Memory::HOST_VISIBLE) && !flags.contains(Memory::HOST_COHERENT)
}

/// Whether the host should map the memory space `device`, and access it directly. Otherwise the
/// engine stages transfers through pinned memory.
///
/// Reading memory that the host does not cache is many times slower than having the device copy it
/// to memory that is cached. So even an integrated GPU stages, if only its pinned memory is cached.
pub(crate) fn is_unified(device: Type, types: &[vk::MemoryType]) -> bool {
    let mapped = |kind| {
        let index = choose_memory_type(types, u32::MAX, kind, true);
        index.map_or(Memory::empty(), |index| types[index as usize].property_flags)
    };
    let own = mapped(MemoryKind::Device);
    let pinned = mapped(MemoryKind::PinnedHost);
    let staging_is_faster =
        pinned.contains(Memory::HOST_CACHED) && !own.contains(Memory::HOST_CACHED);
    [Type::INTEGRATED_GPU, Type::CPU].contains(&device) && !staging_is_faster
}

/// Describes a device's memory spaces. No slab may have more than `largest_slab` bytes, and
/// `unified` says whether the host maps the space `device`.
pub(crate) fn describe_spaces(
    memory: &vk::PhysicalDeviceMemoryProperties,
    limits: &vk::PhysicalDeviceLimits,
    largest_slab: u64,
    unified: bool,
) -> Vec<MemoryInfo> {
    let types = memory.memory_types_as_slice();
    let describe = |&kind| {
        let visible = unified || kind != MemoryKind::Device;
        let index = choose_memory_type(types, u32::MAX, kind, visible)?;
        let heap = memory.memory_heaps[types[index as usize].heap_index as usize];
        let mut space = MemoryInfo::new(kind, heap.size);
        // A slab may have just this size, and must be whole aligned units. The device's own limit
        // need not be: RADV's is 4 bytes short of 4 GiB.
        let most = largest_slab.min(heap.size);
        space.max_allocation = most - most % MAX_ALIGNMENT;
        space.host_visible = visible;
        // With this alignment, a whole array can be bound to a kernel without being copied, and
        // can be flushed without touching the array next to it.
        space.alignment =
            limits.min_storage_buffer_offset_alignment.max(limits.non_coherent_atom_size).max(64);
        // The host flushes and invalidates whole atoms, which may hold bytes of another view.
        // Which type a slab gets is known only when it is made, so any type counts.
        if visible && types.iter().any(needs_flushing) {
            space.granule = limits.non_coherent_atom_size;
        }
        Some(space)
    };
    MemoryKind::ALL.iter().filter_map(describe).collect()
}
