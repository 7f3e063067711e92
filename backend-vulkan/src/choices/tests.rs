//! The choices for real devices.
//!
//! The tables of RADV, Intel's driver in Mesa and MoltenVK follow those drivers' sources. NVIDIA's
//! follow the output of `vulkaninfo` and libplacebo on GeForce cards. The sizes are examples.

use super::*;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

// The flags of memory types, as numbers that constants can combine.
const LOCAL: u32 = Memory::DEVICE_LOCAL.as_raw();
const VISIBLE: u32 = Memory::HOST_VISIBLE.as_raw();
const COHERENT: u32 = VISIBLE | Memory::HOST_COHERENT.as_raw();
const CACHED: u32 = VISIBLE | Memory::HOST_CACHED.as_raw();
const LAZY: u32 = Memory::LAZILY_ALLOCATED.as_raw();
const PROTECTED: u32 = Memory::PROTECTED.as_raw();
/// Memory that bypasses an AMD GPU's caches, and needs a feature that the driver leaves off.
const AMD: u32 = Memory::DEVICE_COHERENT_AMD.as_raw() | Memory::DEVICE_UNCACHED_AMD.as_raw();

// The flags of queue families.
const COPY: u32 = QueueFlags::TRANSFER.as_raw();
const COMPUTE: u32 = COPY | QueueFlags::COMPUTE.as_raw();
const GENERAL: u32 = COMPUTE | QueueFlags::GRAPHICS.as_raw();
const SPARSE: u32 = QueueFlags::SPARSE_BINDING.as_raw();
const SECURE: u32 = QueueFlags::PROTECTED.as_raw();
const DECODE: u32 = QueueFlags::VIDEO_DECODE_KHR.as_raw();
const ENCODE: u32 = QueueFlags::VIDEO_ENCODE_KHR.as_raw();

/// What a device reports of its memory.
struct Table {
    kind: Type,
    heaps: &'static [u64],
    /// The flags and the heap of each memory type.
    types: &'static [(u32, u32)],
}

/// What the driver makes of a [`Table`].
#[derive(Debug, PartialEq)]
struct Chosen {
    /// The memory type of the space `device`.
    device: u32,
    /// The memory type of both spaces of the host.
    host: u32,
    /// The capacity of the space `device`.
    capacity: u64,
    /// Whether transfers to and from the space `device` are staged.
    staged: bool,
}

impl Table {
    fn memory(&self) -> vk::PhysicalDeviceMemoryProperties {
        let heap = |&size| vk::MemoryHeap::default().size(size);
        let memory_type = |&(flags, heap_index)| vk::MemoryType {
            property_flags: Memory::from_raw(flags),
            heap_index,
        };
        vk::PhysicalDeviceMemoryProperties::default()
            .memory_heaps(&self.heaps.iter().map(heap).collect::<Vec<_>>())
            .memory_types(&self.types.iter().map(memory_type).collect::<Vec<_>>())
    }

    /// The spaces of the device, if its atoms have 128 bytes and it allocates as much as RADV does.
    fn spaces(&self) -> Vec<MemoryInfo> {
        let memory = self.memory();
        let limits = vk::PhysicalDeviceLimits::default().non_coherent_atom_size(128);
        let unified = is_unified(self.kind, memory.memory_types_as_slice());
        describe_spaces(&memory, &limits, 4 * GIB - 4, unified)
    }

    fn chosen(&self) -> Chosen {
        let memory = self.memory();
        let spaces = self.spaces();
        let [device, pinned, unpinned] = [0, 1, 2].map(|index| {
            let MemoryInfo { kind, host_visible, .. } = spaces[index];
            assert_eq!(kind, MemoryKind::ALL[index]);
            choose_memory_type(memory.memory_types_as_slice(), u32::MAX, kind, host_visible)
                .unwrap()
        });
        assert_eq!(pinned, unpinned);
        let capacity = spaces[0].capacity;
        Chosen { device, host: pinned, capacity, staged: !spaces[0].host_visible }
    }
}

/// Without resizable BAR, the host can map only a small heap of the card's memory. This is the
/// table of older drivers, which have a type without flags for each kind of image.
const NVIDIA_SMALL_BAR: Table = Table {
    kind: Type::DISCRETE_GPU,
    heaps: &[6 * GIB, 12 * GIB, 246 * MIB],
    types: &[
        (0, 1),
        (0, 1),
        (0, 1),
        (0, 1),
        (0, 1),
        (0, 1),
        (0, 1),
        (LOCAL, 0),
        (COHERENT, 1),
        (COHERENT | CACHED, 1),
        (LOCAL | COHERENT, 2),
    ],
};

const NVIDIA_RESIZABLE_BAR: Table = Table {
    kind: Type::DISCRETE_GPU,
    heaps: &[16 * GIB, 32 * GIB],
    types: &[(0, 1), (LOCAL, 0), (COHERENT, 1), (COHERENT | CACHED, 1), (LOCAL | COHERENT, 0)],
};

/// RADV lists most types twice. The second of each pair has 32-bit addresses, and is not for
/// ordinary buffers.
const RADV_DISCRETE: Table = Table {
    kind: Type::DISCRETE_GPU,
    heaps: &[8 * GIB - 256 * MIB, 16 * GIB, 256 * MIB],
    types: &[
        (LOCAL, 0),
        (LOCAL, 0),
        (COHERENT, 1),
        (LOCAL | COHERENT, 2),
        (LOCAL | COHERENT, 2),
        (COHERENT | CACHED, 1),
        (COHERENT | CACHED, 1),
        (LOCAL | AMD, 0),
        (COHERENT | AMD, 1),
        (LOCAL | COHERENT | AMD, 2),
        (COHERENT | CACHED | AMD, 1),
    ],
};

/// RADV calls two thirds of an integrated GPU's memory local. A discrete card with resizable BAR
/// has the same types.
const RADV_INTEGRATED: Table = Table {
    kind: Type::INTEGRATED_GPU,
    heaps: &[3 * GIB, 6 * GIB],
    types: &[
        (LOCAL, 1),
        (LOCAL, 1),
        (COHERENT, 0),
        (LOCAL | COHERENT, 1),
        (LOCAL | COHERENT, 1),
        (COHERENT | CACHED, 0),
        (COHERENT | CACHED, 0),
        (LOCAL | AMD, 1),
        (COHERENT | AMD, 0),
        (LOCAL | COHERENT | AMD, 1),
        (COHERENT | CACHED | AMD, 0),
    ],
};

/// With its setting for a unified heap, RADV has no cached memory at all.
const RADV_UNIFIED_HEAP: Table = Table {
    kind: Type::INTEGRATED_GPU,
    heaps: &[9 * GIB],
    types: &[(LOCAL, 0), (LOCAL, 0), (LOCAL | COHERENT, 0), (LOCAL | COHERENT, 0)],
};

/// An integrated GPU that shares the processor's last cache.
const INTEL_SHARED_CACHE: Table = Table {
    kind: Type::INTEGRATED_GPU,
    heaps: &[12 * GIB],
    types: &[
        (LOCAL, 0),
        (LOCAL | COHERENT, 0),
        (LOCAL | COHERENT | CACHED, 0),
        (LOCAL | PROTECTED, 0),
    ],
};

/// An integrated GPU that does not. Its memory is cached or coherent, but not both.
const INTEL_OWN_CACHE: Table = Table {
    kind: Type::INTEGRATED_GPU,
    heaps: &[4 * GIB],
    types: &[(LOCAL | COHERENT, 0), (LOCAL | CACHED, 0)],
};

const INTEL_DISCRETE: Table = Table {
    kind: Type::DISCRETE_GPU,
    heaps: &[16 * GIB, 24 * GIB],
    types: &[(LOCAL, 0), (COHERENT | CACHED, 1), (LOCAL | COHERENT, 0)],
};

const MOLTENVK_APPLE: Table = Table {
    kind: Type::INTEGRATED_GPU,
    heaps: &[16 * GIB],
    types: &[(LOCAL, 0), (LOCAL | COHERENT | CACHED, 0), (LOCAL | LAZY, 0)],
};

/// The last type is Metal's managed storage, which keeps a copy on each side.
const MOLTENVK_DISCRETE: Table = Table {
    kind: Type::DISCRETE_GPU,
    heaps: &[4 * GIB, 16 * GIB],
    types: &[(LOCAL, 0), (COHERENT | CACHED, 1), (LOCAL | CACHED, 0)],
};

#[test]
fn a_discrete_card_keeps_arrays_in_its_large_heap_and_stages_through_cached_host_memory() {
    let staged = |device, host, capacity| Chosen { device, host, capacity, staged: true };
    let radv_resizable_bar = Table { kind: Type::DISCRETE_GPU, ..RADV_INTEGRATED };
    assert_eq!(NVIDIA_SMALL_BAR.chosen(), staged(7, 9, 6 * GIB));
    assert_eq!(NVIDIA_RESIZABLE_BAR.chosen(), staged(1, 3, 16 * GIB));
    assert_eq!(RADV_DISCRETE.chosen(), staged(0, 5, 8 * GIB - 256 * MIB));
    assert_eq!(radv_resizable_bar.chosen(), staged(0, 5, 6 * GIB));
    assert_eq!(INTEL_DISCRETE.chosen(), staged(0, 1, 16 * GIB));
    assert_eq!(MOLTENVK_DISCRETE.chosen(), staged(0, 1, 4 * GIB));
}

#[test]
fn an_integrated_gpu_stages_if_only_its_host_memory_is_cached() {
    let staged = Chosen { device: 0, host: 5, capacity: 6 * GIB, staged: true };
    assert_eq!(RADV_INTEGRATED.chosen(), staged);
}

#[test]
fn any_other_integrated_gpu_is_accessed_directly() {
    let direct = |device, capacity| Chosen { device, host: device, capacity, staged: false };
    assert_eq!(INTEL_SHARED_CACHE.chosen(), direct(2, 12 * GIB));
    assert_eq!(INTEL_OWN_CACHE.chosen(), direct(1, 4 * GIB));
    assert_eq!(MOLTENVK_APPLE.chosen(), direct(1, 16 * GIB));
    assert_eq!(RADV_UNIFIED_HEAP.chosen(), direct(2, 9 * GIB));
}

#[test]
fn only_mapped_memory_of_a_device_that_may_need_flushes_has_a_granule() {
    let granules = |table: Table| table.spaces().iter().map(|it| it.granule).collect::<Vec<_>>();
    assert_eq!(granules(INTEL_OWN_CACHE), [128, 128, 128]);
    assert_eq!(granules(MOLTENVK_DISCRETE), [1, 128, 128]);
    assert_eq!(granules(MOLTENVK_APPLE), [1, 1, 1]);
}

#[test]
fn the_largest_slab_is_aligned_and_within_its_heap() {
    let largest: Vec<_> = RADV_INTEGRATED.spaces().iter().map(|it| it.max_allocation).collect();
    assert_eq!(largest, [4 * GIB - 256, 3 * GIB, 3 * GIB]);
}

#[test]
fn a_type_that_a_buffer_does_not_allow_is_passed_over_and_a_special_one_is_never_taken() {
    let memory = RADV_DISCRETE.memory();
    let types = memory.memory_types_as_slice();
    let pinned = |allowed| choose_memory_type(types, allowed, MemoryKind::PinnedHost, true);
    assert_eq!(pinned(0b111_1010_1101), Some(5));
    assert_eq!(pinned(0b111_1000_1101), Some(2));
    assert_eq!(pinned(0b111_1000_0001), None);
}

/// Takes the flags and the number of queues of each family. Returns the index and the number of
/// queues of each family that computes, and the index of the one that only copies.
fn families(offered: &[(u32, u32)]) -> (Vec<(u32, u32)>, Option<u32>) {
    let family = |&(flags, count)| {
        let flags = QueueFlags::from_raw(flags);
        vk::QueueFamilyProperties::default().queue_flags(flags).queue_count(count)
    };
    let mut chosen = choose_families(&offered.iter().map(family).collect::<Vec<_>>());
    let copying = chosen.pop_if(|family| !family.computes);
    assert!(chosen.iter().all(|family| family.computes));
    assert!(copying.is_none_or(|family| family.queues == 1));
    let computing = chosen.iter().map(|family| (family.index, family.queues)).collect();
    (computing, copying.map(|family| family.index))
}

#[test]
fn every_compute_family_is_used_and_one_that_only_copies() {
    let nvidia = [
        (GENERAL | SPARSE, 16),
        (COPY | SPARSE, 2),
        (COMPUTE | SPARSE, 8),
        (COPY | SPARSE | DECODE, 1),
        (COPY | SPARSE | ENCODE, 1),
    ];
    assert_eq!(families(&nvidia), (vec![(0, 8), (2, 8)], Some(1)));
    let radv = [(GENERAL, 1), (COMPUTE, 4), (DECODE, 1), (ENCODE, 1), (SPARSE, 1)];
    assert_eq!(families(&radv), (vec![(0, 1), (1, 4)], None));
    let radv_with_copy_engines = [(GENERAL, 1), (COMPUTE, 4), (DECODE, 1), (COPY, 2), (SPARSE, 1)];
    assert_eq!(families(&radv_with_copy_engines), (vec![(0, 1), (1, 4)], Some(3)));
    let intel_on_i915 = [(GENERAL | SPARSE | SECURE, 1)];
    assert_eq!(families(&intel_on_i915), (vec![(0, 1)], None));
    let moltenvk = [(GENERAL, 1); 4];
    assert_eq!(families(&moltenvk), (vec![(0, 1), (1, 1), (2, 1), (3, 1)], None));
    let moltenvk_specialized =
        [(GENERAL, 1), (GENERAL & !COMPUTE | COPY, 1), (COMPUTE, 1), (COPY, 1)];
    assert_eq!(families(&moltenvk_specialized), (vec![(0, 1), (2, 1)], Some(3)));
}

#[test]
fn a_copy_engine_is_used_even_if_it_can_also_handle_protected_memory() {
    let intel_on_xe =
        [(GENERAL | SPARSE | SECURE, 1), (COMPUTE | SPARSE | SECURE, 1), (COPY | SECURE, 1)];
    assert_eq!(families(&intel_on_xe), (vec![(0, 1), (1, 1)], Some(2)));
}

#[test]
fn a_video_engine_is_not_taken_for_a_copy_engine() {
    assert_eq!(families(&[(GENERAL, 1), (COPY | DECODE, 1)]), (vec![(0, 1)], None));
}

#[test]
fn the_portability_subset_is_turned_on_just_where_it_is_offered() {
    let subset = c"VK_KHR_portability_subset";
    let chosen = |offered: &[&CStr]| choose_extensions(|name| offered.contains(&name));
    assert_eq!(chosen(&[c"VK_KHR_swapchain", subset]), [subset]);
    assert_eq!(chosen(&[c"VK_EXT_memory_budget"]), [c"VK_EXT_memory_budget"]);
}
