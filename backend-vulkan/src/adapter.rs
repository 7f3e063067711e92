//! Physical devices: which ones are usable, and what the driver uses of each.
//!
//! An [`Adapter`] is only a description, and is cheap to make. The `device` module opens one.

use std::ffi::CStr;

use ash::vk::{self, PhysicalDeviceType as Type};
use ash::{ext, khr};
use ebbtide_runtime_core::contract::Limits;
use ebbtide_runtime_core::kernel::MAX_PARAMS;
use ebbtide_runtime_core::{DeviceInfo, MemoryInfo, MemoryKind, Result, error};

use crate::choices::{Family, choose_extensions, choose_families, describe_spaces, is_unified};
use crate::error::failed;
use crate::instance::{Instance, no_device};
use crate::options::VulkanOptions;
use crate::shader::FULL_SUBGROUPS;
use crate::shader_features::ShaderFeatures;

/// The optional features that the driver turns on where a device has them.
#[derive(Clone, Copy)]
pub(crate) struct Features {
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
    pub(crate) shader_features: ShaderFeatures,
    pub(crate) memory: vk::PhysicalDeviceMemoryProperties,
    /// The queue families that the driver uses. Those that can compute come first.
    pub(crate) families: Vec<Family>,
    /// The device extensions that the driver turns on.
    pub(crate) extensions: Vec<&'static CStr>,
    /// The device's memory spaces, as the engine is told of them.
    spaces: Vec<MemoryInfo>,
    half_matrix_size: Option<[u32; 3]>,
    kind: Type,
}

/// Returns the most bytes that both a `VkDeviceMemory` and a `VkBuffer` of the device may have.
///
/// # Safety
/// `device` must be one of `instance`'s, with Vulkan 1.2. `limits_buffers` must be false unless it
/// has the extension `VK_KHR_maintenance4`.
unsafe fn largest_slab(
    instance: &ash::Instance,
    device: vk::PhysicalDevice,
    limits_buffers: bool,
) -> u64 {
    let mut memory = vk::PhysicalDeviceMaintenance3Properties::default();
    let mut buffers = vk::PhysicalDeviceMaintenance4Properties::default().max_buffer_size(u64::MAX);
    let mut query = vk::PhysicalDeviceProperties2::default().push_next(&mut memory);
    if limits_buffers {
        query = query.push_next(&mut buffers);
    }
    // SAFETY: the caller promises that the device knows the structures of the query.
    unsafe { instance.get_physical_device_properties2(device, &mut query) };
    memory.max_memory_allocation_size.min(buffers.max_buffer_size)
}

/// Finds [`Limits::half_matrix_size`].
///
/// # Safety
/// `device` must be one of `instance`'s, and have the extension `VK_KHR_cooperative_matrix`.
unsafe fn half_matrix_size(
    entry: &ash::Entry,
    instance: &ash::Instance,
    device: vk::PhysicalDevice,
) -> Option<[u32; 3]> {
    let functions = khr::cooperative_matrix::Instance::new(entry, instance);
    // SAFETY: the caller promises a device with the extension.
    let kinds = unsafe { functions.get_physical_device_cooperative_matrix_properties(device) };
    let is_of_halves = |it: &vk::CooperativeMatrixPropertiesKHR<'_>| {
        [it.a_type, it.b_type] == [vk::ComponentTypeKHR::FLOAT16; 2]
            && [it.c_type, it.result_type] == [vk::ComponentTypeKHR::FLOAT32; 2]
            && it.scope == vk::ScopeKHR::SUBGROUP
    };
    let sizes =
        kinds.ok()?.into_iter().filter(is_of_halves).map(|it| [it.m_size, it.n_size, it.k_size]);
    sizes.filter(|size| size.iter().all(|&side| side <= 16)).max()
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
            match Self::inspect(instance, device, options) {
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
        Instance { raw: instance, entry, .. }: &Instance,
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
        let mut v12 = vk::PhysicalDeviceVulkan12Features::default();
        let mut features = vk::PhysicalDeviceFeatures2::default().push_next(&mut v12);
        // SAFETY: the structure needs Vulkan 1.2, and older devices were refused above.
        unsafe { instance.get_physical_device_features2(raw, &mut features) };
        if v12.timeline_semaphore == vk::FALSE {
            return Err(format!("{name} has no timeline semaphores"));
        }
        // SAFETY: `raw` is this instance's, and older devices were refused above.
        let shader_features = unsafe { ShaderFeatures::query(instance, raw, has, options) };
        let features = Features {
            addresses: shader_features.has("bufferDeviceAddress"),
            budget: has(ext::memory_budget::NAME),
        };
        let unified = !options.force_staging && is_unified(kind, memory.memory_types_as_slice());
        // SAFETY: `raw` is this instance's, and older devices were refused above.
        let largest_slab = unsafe { largest_slab(instance, raw, has(khr::maintenance4::NAME)) };
        let needed = ["cooperativeMatrix", FULL_SUBGROUPS, "shaderFloat16", "vulkanMemoryModel"];
        let has_matrices = needed.iter().all(|it| shader_features.has(it));
        // SAFETY: `raw` is this instance's, and has the extension if it has the first of those features.
        let matrix_size = has_matrices.then(|| unsafe { half_matrix_size(entry, instance, raw) });
        Ok(Self {
            raw,
            half_matrix_size: matrix_size.flatten(),
            name,
            api_version: properties.api_version,
            limits: properties.limits,
            features,
            shader_features,
            memory,
            families,
            extensions: choose_extensions(has),
            spaces: describe_spaces(&memory, &properties.limits, largest_slab, unified),
            kind,
        })
    }

    /// Returns the description of the memory space `kind`.
    pub(crate) fn space(&self, kind: MemoryKind) -> Result<&MemoryInfo> {
        let space = self.spaces.iter().find(|space| space.kind == kind);
        space.ok_or_else(|| error!(Unsupported, "{} has no {kind} memory", self.name))
    }

    /// Describes the device and its memory spaces to the engine.
    pub(crate) fn describe(&self) -> DeviceInfo {
        let mut info = DeviceInfo::new(&self.name, self.spaces.clone());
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
        let offered = &self.shader_features;
        stated.subgroup_size = offered.has("subgroups").then_some(offered.subgroup_size);
        stated.half_matrix_size = self.half_matrix_size;
        stated.features = offered.stated();
    }
}
