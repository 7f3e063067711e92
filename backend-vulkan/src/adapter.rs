//! Physical devices: which ones are usable, and which of their features, queue families and memory
//! types the driver chooses.
//!
//! An [`Adapter`] is only a description, and is cheap to make. The `device` module opens one.

use std::ffi::CStr;

use ash::ext;
use ash::vk::{self, MemoryPropertyFlags as Memory, PhysicalDeviceType as Type, QueueFlags};
use ebbtide_runtime_core::contract::{Feature, Limits};
use ebbtide_runtime_core::kernel::MAX_PARAMS;
use ebbtide_runtime_core::{DeviceInfo, MemoryInfo, MemoryKind, Result};
use naga::valid::SubgroupOperationSet;

use crate::error::failed;
use crate::instance::{Instance, no_device};
use crate::options::VulkanOptions;

/// The most hardware queues that the driver takes from one queue family.
const MAX_QUEUES: u32 = 8;

/// The optional features that the driver turns on where a device has them.
#[derive(Clone, Copy)]
pub(crate) struct Features {
    pub(crate) float64: bool,
    pub(crate) int64: bool,
    pub(crate) int64_atomics: bool,
    /// Arithmetic on halves, and 16-bit values in buffers.
    pub(crate) float16: bool,
    /// 16-bit values in push constants.
    pub(crate) push_constants16: bool,
    /// Subgroup operations on types of other widths than 32 bits.
    pub(crate) subgroup_types: bool,
    /// Buffers have addresses, which an export of device memory needs.
    pub(crate) addresses: bool,
    /// The device reports how much of each heap this process may still allocate.
    pub(crate) budget: bool,
}

/// A physical device that meets the driver's requirements.
#[derive(Clone)]
pub(crate) struct Adapter {
    pub(crate) raw: vk::PhysicalDevice,
    pub(crate) name: String,
    pub(crate) api_version: u32,
    pub(crate) limits: vk::PhysicalDeviceLimits,
    pub(crate) features: Features,
    /// The subgroup operations that a compute shader may use.
    pub(crate) subgroup_operations: SubgroupOperationSet,
    pub(crate) memory: vk::PhysicalDeviceMemoryProperties,
    /// The queue families that the driver uses. Those that can compute come first.
    pub(crate) families: Vec<Family>,
    /// Whether the host maps device memory and accesses it directly, as on an integrated GPU.
    /// Otherwise the engine stages transfers through pinned memory.
    pub(crate) unified: bool,
    kind: Type,
    max_allocation: u64,
    subgroup_size: u32,
}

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
fn choose_families(families: &[vk::QueueFamilyProperties]) -> Vec<Family> {
    let describe = |(index, family): (u32, &vk::QueueFamilyProperties)| {
        let computes = family.queue_flags.contains(QueueFlags::COMPUTE);
        let copies = family.queue_flags & !QueueFlags::SPARSE_BINDING == QueueFlags::TRANSFER;
        let queues = family.queue_count.min(if computes { MAX_QUEUES } else { 1 });
        (queues > 0 && (computes || copies)).then_some(Family { index, queues, computes })
    };
    let (mut chosen, copying): (Vec<_>, Vec<_>) =
        (0..).zip(families).filter_map(describe).partition(|family| family.computes);
    chosen.extend(copying.first());
    chosen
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

impl Adapter {
    /// Lists the usable devices, discrete ones first and software ones last. If there is none, the
    /// error says why each device was refused.
    pub(crate) fn all(instance: &Instance, options: &VulkanOptions) -> Result<Vec<Self>> {
        // SAFETY: `instance` is borrowed, so it has not been destroyed.
        let devices = unsafe { instance.raw.enumerate_physical_devices() }.map_err(|result| {
            no_device(&failed("vkEnumeratePhysicalDevices")(result).to_string())
        })?;
        let mut usable = Vec::new();
        let mut refusals = Vec::new();
        for device in devices {
            match Self::inspect(&instance.raw, device, options) {
                Ok(adapter) => usable.push(adapter),
                Err(refusal) => refusals.push(refusal),
            }
        }
        if usable.is_empty() {
            let why =
                if refusals.is_empty() { "none is listed".into() } else { refusals.join("; ") };
            return Err(no_device(&why));
        }
        let order =
            [Type::DISCRETE_GPU, Type::INTEGRATED_GPU, Type::VIRTUAL_GPU, Type::OTHER, Type::CPU];
        usable.sort_by_key(|adapter| order.iter().position(|&kind| kind == adapter.kind));
        Ok(usable)
    }

    /// Describes the physical device `raw` of `instance`, or says why it cannot be used.
    fn inspect(
        instance: &ash::Instance,
        raw: vk::PhysicalDevice,
        options: &VulkanOptions,
    ) -> Result<Self, String> {
        // SAFETY: `all` got `raw` from this instance.
        let properties = unsafe { instance.get_physical_device_properties(raw) };
        // SAFETY: `raw` is this instance's.
        let memory = unsafe { instance.get_physical_device_memory_properties(raw) };
        // SAFETY: `raw` is this instance's.
        let families = unsafe { instance.get_physical_device_queue_family_properties(raw) };
        // SAFETY: `raw` is this instance's.
        let extensions =
            unsafe { instance.enumerate_device_extension_properties(raw) }.unwrap_or_default();
        let name =
            properties.device_name_as_c_str().unwrap_or_default().to_string_lossy().into_owned();
        let kind = properties.device_type;
        let families = choose_families(&families);
        let refusals = [
            (
                kind == Type::CPU && !options.software,
                "is a software rasteriser, which only the platform \"vulkan\" picks",
            ),
            (properties.api_version < vk::API_VERSION_1_2, "is older than Vulkan 1.2"),
            (!families.iter().any(|family| family.computes), "has no compute queue"),
        ];
        if let Some((_, refusal)) = refusals.iter().find(|(applies, _)| *applies) {
            return Err(format!("{name} {refusal}"));
        }

        let has =
            |name: &CStr| extensions.iter().any(|it| it.extension_name_as_c_str() == Ok(name));
        let mut v11 = vk::PhysicalDeviceVulkan11Features::default();
        let mut v12 = vk::PhysicalDeviceVulkan12Features::default();
        let mut features =
            vk::PhysicalDeviceFeatures2::default().push_next(&mut v11).push_next(&mut v12);
        let mut v11_properties = vk::PhysicalDeviceVulkan11Properties::default();
        let mut query = vk::PhysicalDeviceProperties2::default().push_next(&mut v11_properties);
        // SAFETY: these structures need Vulkan 1.2, and older devices were refused above.
        unsafe {
            instance.get_physical_device_features2(raw, &mut features);
            instance.get_physical_device_properties2(raw, &mut query);
        }
        let core = features.features;
        let all = |flags: &[vk::Bool32]| !flags.contains(&vk::FALSE);
        if !all(&[v12.timeline_semaphore]) {
            return Err(format!("{name} has no timeline semaphores"));
        }
        let features = Features {
            float64: all(&[core.shader_float64]),
            int64: all(&[core.shader_int64]),
            int64_atomics: all(&[
                core.shader_int64,
                v12.shader_buffer_int64_atomics,
                v12.shader_shared_int64_atomics,
            ]),
            float16: all(&[
                v12.shader_float16,
                v11.storage_buffer16_bit_access,
                v11.uniform_and_storage_buffer16_bit_access,
            ]),
            push_constants16: all(&[v11.storage_push_constant16]),
            subgroup_types: all(&[v12.shader_subgroup_extended_types]),
            addresses: all(&[v12.buffer_device_address]),
            budget: has(ext::memory_budget::NAME),
        };
        // naga numbers the kinds of subgroup operation with the same bits as Vulkan does.
        let operations = v11_properties.subgroup_supported_operations.as_raw() as u8;
        let in_compute =
            v11_properties.subgroup_supported_stages.contains(vk::ShaderStageFlags::COMPUTE);
        Ok(Self {
            raw,
            name,
            api_version: properties.api_version,
            limits: properties.limits,
            features,
            subgroup_operations: SubgroupOperationSet::from_bits_truncate(if in_compute {
                operations
            } else {
                0
            }),
            memory,
            families,
            unified: !options.force_staging && [Type::INTEGRATED_GPU, Type::CPU].contains(&kind),
            kind,
            max_allocation: v11_properties.max_memory_allocation_size,
            subgroup_size: v11_properties.subgroup_size,
        })
    }

    /// Whether slabs of the memory space `kind` are mapped, so that the host can access them.
    pub(crate) fn is_visible(&self, kind: MemoryKind) -> bool {
        self.unified || kind != MemoryKind::Device
    }

    /// Describes the device and its memory spaces to the engine.
    pub(crate) fn describe(&self) -> DeviceInfo {
        let types = self.memory.memory_types_as_slice();
        let limits = &self.limits;
        let describe = |&kind| {
            let index = choose_memory_type(types, u32::MAX, kind, self.is_visible(kind))?;
            let heap = self.memory.memory_heaps[types[index as usize].heap_index as usize];
            let mut memory = MemoryInfo::new(kind, heap.size);
            memory.max_allocation = self.max_allocation.min(heap.size);
            memory.host_visible = self.is_visible(kind);
            // With this alignment, a whole array can be bound to a kernel without being copied, and
            // can be flushed without touching the array next to it.
            memory.alignment = limits
                .min_storage_buffer_offset_alignment
                .max(limits.non_coherent_atom_size)
                .max(64);
            // The host flushes and invalidates whole atoms, which may hold bytes of another view.
            // Which type a slab gets is known only when it is made, so any type counts.
            if memory.host_visible && types.iter().any(needs_flushing) {
                memory.granule = limits.non_coherent_atom_size;
            }
            Some(memory)
        };
        let memories = MemoryKind::ALL.iter().filter_map(describe).collect();
        let mut info = DeviceInfo::new(&self.name, memories);
        self.add_kernel_limits(&mut info.limits);
        info
    }

    /// Adds the limits that shaders and launches are checked against.
    fn add_kernel_limits(&self, stated: &mut Limits) {
        let limits = &self.limits;
        stated.max_workgroup_size = Some(limits.max_compute_work_group_size);
        stated.max_workgroup_threads = Some(limits.max_compute_work_group_invocations);
        stated.max_workgroup_count = Some(limits.max_compute_work_group_count);
        stated.max_shared_bytes = Some(limits.max_compute_shared_memory_size);
        let bindings =
            limits.max_per_stage_descriptor_storage_buffers.min(limits.max_per_stage_resources);
        stated.max_bindings = Some(bindings.min(MAX_PARAMS as u32));
        let range = u64::from(limits.max_storage_buffer_range);
        stated.max_binding_bytes = Some(range.min(stated.max_array_bytes));
        stated.binding_alignment = Some(limits.min_storage_buffer_offset_alignment);
        let has_subgroups = !self.subgroup_operations.is_empty();
        stated.subgroup_size = has_subgroups.then_some(self.subgroup_size);
        let features = [
            (Feature::F16, self.features.float16),
            (Feature::F64, self.features.float64),
            (Feature::I64, self.features.int64),
            (Feature::I64Atomics, self.features.int64_atomics),
            (Feature::Subgroups, has_subgroups),
        ];
        stated.features = features.into_iter().filter(|(_, has)| *has).map(|(it, _)| it).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_discrete_card_keeps_arrays_in_its_own_memory_and_stages_through_cached_host_memory() {
        let mappable = Memory::HOST_VISIBLE | Memory::HOST_COHERENT;
        let flags = [
            Memory::empty(),
            Memory::DEVICE_LOCAL | Memory::PROTECTED,
            Memory::DEVICE_LOCAL | mappable,
            Memory::DEVICE_LOCAL,
            mappable,
            mappable | Memory::HOST_CACHED,
        ];
        let types = flags.map(|property_flags| vk::MemoryType { property_flags, heap_index: 0 });
        let choose = |allowed, kind, visible| choose_memory_type(&types, allowed, kind, visible);
        assert_eq!(choose(!0, MemoryKind::Device, false), Some(3));
        assert_eq!(choose(!0, MemoryKind::Device, true), Some(2));
        assert_eq!(choose(!0, MemoryKind::PinnedHost, true), Some(5));
        assert_eq!(choose(0b11111, MemoryKind::PinnedHost, true), Some(4));
        assert_eq!(choose(0b01011, MemoryKind::PinnedHost, true), None);
    }

    #[test]
    fn every_compute_family_is_used_and_one_that_only_copies() {
        let compute = QueueFlags::COMPUTE | QueueFlags::TRANSFER;
        let copy = QueueFlags::TRANSFER;
        let offered = [
            (compute | QueueFlags::GRAPHICS, 16),
            (copy | QueueFlags::VIDEO_DECODE_KHR, 1),
            (copy | QueueFlags::SPARSE_BINDING, 2),
            (compute, 4),
            (copy, 1),
        ];
        let offered = offered.map(|(flags, count)| {
            vk::QueueFamilyProperties::default().queue_flags(flags).queue_count(count)
        });
        let chosen =
            choose_families(&offered).into_iter().map(|it| (it.index, it.queues, it.computes));
        assert_eq!(chosen.collect::<Vec<_>>(), [(0, 8, true), (3, 4, true), (2, 1, false)]);
    }
}
