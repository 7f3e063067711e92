//! The optional features that a device offers to shaders. The driver turns on every one that it
//! knows and that the device has.
//!
//! A feature goes by its name in the Vulkan specification, such as `shaderInt8`, so that an error
//! can be looked up there. SPIR-V extensions and subgroup operations are names in the same set.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use ash::vk::{self, StructureType as Type, SubgroupFeatureFlags as Subgroup};
use ebbtide_runtime_core::contract::Feature;

use crate::options::VulkanOptions;

/// A device extension that serves shaders.
struct Extension {
    name: &'static CStr,
    /// The SPIR-V extensions that it lets a module declare.
    spirv: &'static [&'static str],
    /// The type of its structure of features, unless `features` is empty.
    structure: Type,
    /// The first flags of that structure, in order. Any later ones stay off.
    features: &'static [&'static str],
}

/// The types that are given as numbers are newer than the `ash` crate.
const EXTENSIONS: &[Extension] = &[
    Extension {
        name: c"VK_KHR_zero_initialize_workgroup_memory",
        spirv: &[],
        structure: Type::PHYSICAL_DEVICE_ZERO_INITIALIZE_WORKGROUP_MEMORY_FEATURES,
        features: &[ZEROES_WORKGROUPS],
    },
    Extension {
        name: c"VK_KHR_maintenance4",
        spirv: &[],
        structure: Type::PHYSICAL_DEVICE_MAINTENANCE_4_FEATURES,
        features: &["maintenance4"],
    },
    Extension {
        name: c"VK_EXT_subgroup_size_control",
        spirv: &[],
        structure: Type::PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES,
        features: &["subgroupSizeControl", "computeFullSubgroups"],
    },
    Extension {
        name: c"VK_KHR_cooperative_matrix",
        spirv: &["SPV_KHR_cooperative_matrix"],
        structure: Type::PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR,
        features: &["cooperativeMatrix"],
    },
    Extension {
        name: c"VK_NV_cooperative_matrix",
        spirv: &["SPV_NV_cooperative_matrix"],
        structure: Type::PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_NV,
        features: &["cooperativeMatrix of VK_NV_cooperative_matrix"],
    },
    Extension {
        name: c"VK_NV_cooperative_matrix2",
        spirv: &["SPV_NV_cooperative_matrix2", "SPV_NV_tensor_addressing"],
        structure: Type::from_raw(1_000_593_000),
        features: &[
            "cooperativeMatrixWorkgroupScope",
            "cooperativeMatrixFlexibleDimensions",
            "cooperativeMatrixReductions",
            "cooperativeMatrixConversions",
            "cooperativeMatrixPerElementOperations",
            "cooperativeMatrixTensorAddressing",
            "cooperativeMatrixBlockLoads",
        ],
    },
    Extension {
        name: c"VK_KHR_shader_bfloat16",
        spirv: &["SPV_KHR_bfloat16"],
        structure: Type::from_raw(1_000_141_000),
        features: &[
            "shaderBFloat16Type",
            "shaderBFloat16DotProduct",
            "shaderBFloat16CooperativeMatrix",
        ],
    },
    Extension {
        name: c"VK_EXT_shader_float8",
        spirv: &["SPV_EXT_float8"],
        structure: Type::from_raw(1_000_567_000),
        features: &["shaderFloat8", "shaderFloat8CooperativeMatrix"],
    },
    Extension {
        name: c"VK_KHR_shader_integer_dot_product",
        spirv: &["SPV_KHR_integer_dot_product"],
        structure: Type::PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES,
        features: &["shaderIntegerDotProduct"],
    },
    Extension {
        name: c"VK_KHR_shader_float_controls2",
        spirv: &["SPV_KHR_float_controls2"],
        structure: Type::PHYSICAL_DEVICE_SHADER_FLOAT_CONTROLS_2_FEATURES_KHR,
        features: &["shaderFloatControls2"],
    },
    Extension {
        name: c"VK_KHR_shader_fma",
        spirv: &["SPV_KHR_fma"],
        structure: Type::from_raw(1_000_579_000),
        features: &["shaderFmaFloat16", "shaderFmaFloat32", "shaderFmaFloat64"],
    },
    Extension {
        name: c"VK_EXT_shader_atomic_float",
        spirv: &["SPV_EXT_shader_atomic_float_add"],
        structure: Type::PHYSICAL_DEVICE_SHADER_ATOMIC_FLOAT_FEATURES_EXT,
        features: &[
            "shaderBufferFloat32Atomics",
            "shaderBufferFloat32AtomicAdd",
            "shaderBufferFloat64Atomics",
            "shaderBufferFloat64AtomicAdd",
            "shaderSharedFloat32Atomics",
            "shaderSharedFloat32AtomicAdd",
            "shaderSharedFloat64Atomics",
            "shaderSharedFloat64AtomicAdd",
        ],
    },
    Extension {
        name: c"VK_EXT_shader_atomic_float2",
        spirv: &["SPV_EXT_shader_atomic_float_min_max", "SPV_EXT_shader_atomic_float16_add"],
        structure: Type::PHYSICAL_DEVICE_SHADER_ATOMIC_FLOAT_2_FEATURES_EXT,
        features: &[
            "shaderBufferFloat16Atomics",
            "shaderBufferFloat16AtomicAdd",
            "shaderBufferFloat16AtomicMinMax",
            "shaderBufferFloat32AtomicMinMax",
            "shaderBufferFloat64AtomicMinMax",
            "shaderSharedFloat16Atomics",
            "shaderSharedFloat16AtomicAdd",
            "shaderSharedFloat16AtomicMinMax",
            "shaderSharedFloat32AtomicMinMax",
            "shaderSharedFloat64AtomicMinMax",
        ],
    },
    Extension {
        name: c"VK_KHR_workgroup_memory_explicit_layout",
        spirv: &["SPV_KHR_workgroup_memory_explicit_layout"],
        structure: Type::PHYSICAL_DEVICE_WORKGROUP_MEMORY_EXPLICIT_LAYOUT_FEATURES_KHR,
        features: &[
            "workgroupMemoryExplicitLayout",
            "workgroupMemoryExplicitLayoutScalarBlockLayout",
            "workgroupMemoryExplicitLayout8BitAccess",
            "workgroupMemoryExplicitLayout16BitAccess",
        ],
    },
    Extension {
        name: c"VK_KHR_shader_subgroup_rotate",
        spirv: &["SPV_KHR_subgroup_rotate"],
        structure: Type::PHYSICAL_DEVICE_SHADER_SUBGROUP_ROTATE_FEATURES_KHR,
        features: &["shaderSubgroupRotate", "shaderSubgroupRotateClustered"],
    },
    Extension {
        name: c"VK_KHR_shader_subgroup_uniform_control_flow",
        spirv: &["SPV_KHR_subgroup_uniform_control_flow"],
        structure: Type::PHYSICAL_DEVICE_SHADER_SUBGROUP_UNIFORM_CONTROL_FLOW_FEATURES_KHR,
        features: &["shaderSubgroupUniformControlFlow"],
    },
    Extension {
        name: c"VK_KHR_shader_maximal_reconvergence",
        spirv: &["SPV_KHR_maximal_reconvergence"],
        structure: Type::PHYSICAL_DEVICE_SHADER_MAXIMAL_RECONVERGENCE_FEATURES_KHR,
        features: &["shaderMaximalReconvergence"],
    },
    Extension {
        name: c"VK_KHR_shader_expect_assume",
        spirv: &["SPV_KHR_expect_assume"],
        structure: Type::PHYSICAL_DEVICE_SHADER_EXPECT_ASSUME_FEATURES_KHR,
        features: &["shaderExpectAssume"],
    },
    Extension {
        name: c"VK_KHR_shader_clock",
        spirv: &["SPV_KHR_shader_clock"],
        structure: Type::PHYSICAL_DEVICE_SHADER_CLOCK_FEATURES_KHR,
        features: &["shaderSubgroupClock", "shaderDeviceClock"],
    },
    Extension {
        name: c"VK_EXT_shader_replicated_composites",
        spirv: &["SPV_EXT_replicated_composites"],
        structure: Type::from_raw(1_000_564_000),
        features: &["shaderReplicatedComposites"],
    },
    Extension {
        name: c"VK_KHR_shader_relaxed_extended_instruction",
        spirv: &["SPV_KHR_relaxed_extended_instruction"],
        structure: Type::from_raw(1_000_558_000),
        features: &["shaderRelaxedExtendedInstruction"],
    },
    Extension::plain(c"VK_KHR_shader_non_semantic_info", &["SPV_KHR_non_semantic_info"]),
    Extension::plain(c"VK_EXT_shader_subgroup_ballot", &["SPV_KHR_shader_ballot"]),
    Extension::plain(c"VK_EXT_shader_subgroup_vote", &["SPV_KHR_subgroup_vote"]),
    Extension::plain(c"VK_GOOGLE_decorate_string", &["SPV_GOOGLE_decorate_string"]),
    Extension::plain(c"VK_GOOGLE_hlsl_functionality1", &["SPV_GOOGLE_hlsl_functionality1"]),
    Extension::plain(c"VK_GOOGLE_user_type", &["SPV_GOOGLE_user_type"]),
];

/// The feature with which the device itself zeroes a variable in workgroup memory.
pub(crate) const ZEROES_WORKGROUPS: &str = "shaderZeroInitializeWorkgroupMemory";

impl Extension {
    /// An extension that has no structure of features.
    const fn plain(name: &'static CStr, spirv: &'static [&'static str]) -> Self {
        Self { name, spirv, structure: Type::from_raw(0), features: &[] }
    }
}

/// Whether a module may declare the SPIR-V extension `name`, on some device.
pub(crate) fn is_known_extension(name: &str) -> bool {
    EXTENSIONS.iter().any(|extension| extension.spirv.contains(&name))
}

/// Stands for the structure of features of any extension. Each is a header and a row of flags, and
/// none of those in [`EXTENSIONS`] has more flags than this.
#[repr(C)]
struct Flags {
    structure: Type,
    next: *mut c_void,
    flags: [vk::Bool32; 16],
}

// SAFETY: it begins like every Vulkan structure, and is at least as large as the one that it names.
unsafe impl vk::ExtendsPhysicalDeviceFeatures2 for Flags {}
// SAFETY: as above, and every structure of features may be passed to `vkCreateDevice`.
unsafe impl vk::ExtendsDeviceCreateInfo for Flags {}

impl Flags {
    fn of(extension: &Extension) -> Self {
        Self { structure: extension.structure, next: ptr::null_mut(), flags: [vk::FALSE; 16] }
    }
}

/// Features and extensions, in the form in which Vulkan reports them and is asked for them.
#[derive(Default)]
pub(crate) struct FeatureRequest {
    core: vk::PhysicalDeviceFeatures,
    v11: vk::PhysicalDeviceVulkan11Features<'static>,
    pub(crate) v12: vk::PhysicalDeviceVulkan12Features<'static>,
    pub(crate) extensions: Vec<*const c_char>,
    structures: Vec<(&'static Extension, Flags)>,
}

impl FeatureRequest {
    /// A request for `extensions`, with every feature off.
    fn new(extensions: &[&'static Extension]) -> Self {
        let with_features = extensions.iter().filter(|it| !it.features.is_empty());
        Self {
            extensions: extensions.iter().map(|it| it.name.as_ptr()).collect(),
            structures: with_features.map(|&it| (it, Flags::of(it))).collect(),
            ..Self::default()
        }
    }

    /// The flag of each feature that the driver knows, with its name.
    fn flags(&mut self) -> Vec<(&'static str, &mut vk::Bool32)> {
        let Self { core, v11, v12, structures, .. } = self;
        let mut flags = vec![
            ("shaderFloat64", &mut core.shader_float64),
            ("shaderInt64", &mut core.shader_int64),
            ("shaderInt16", &mut core.shader_int16),
            (
                "shaderStorageBufferArrayDynamicIndexing",
                &mut core.shader_storage_buffer_array_dynamic_indexing,
            ),
            (
                "shaderUniformBufferArrayDynamicIndexing",
                &mut core.shader_uniform_buffer_array_dynamic_indexing,
            ),
            ("storageBuffer16BitAccess", &mut v11.storage_buffer16_bit_access),
            (
                "uniformAndStorageBuffer16BitAccess",
                &mut v11.uniform_and_storage_buffer16_bit_access,
            ),
            ("storagePushConstant16", &mut v11.storage_push_constant16),
            ("variablePointersStorageBuffer", &mut v11.variable_pointers_storage_buffer),
            ("variablePointers", &mut v11.variable_pointers),
            ("storageBuffer8BitAccess", &mut v12.storage_buffer8_bit_access),
            ("uniformAndStorageBuffer8BitAccess", &mut v12.uniform_and_storage_buffer8_bit_access),
            ("storagePushConstant8", &mut v12.storage_push_constant8),
            ("shaderBufferInt64Atomics", &mut v12.shader_buffer_int64_atomics),
            ("shaderSharedInt64Atomics", &mut v12.shader_shared_int64_atomics),
            ("shaderFloat16", &mut v12.shader_float16),
            ("shaderInt8", &mut v12.shader_int8),
            (
                "shaderStorageBufferArrayNonUniformIndexing",
                &mut v12.shader_storage_buffer_array_non_uniform_indexing,
            ),
            (
                "shaderUniformBufferArrayNonUniformIndexing",
                &mut v12.shader_uniform_buffer_array_non_uniform_indexing,
            ),
            ("runtimeDescriptorArray", &mut v12.runtime_descriptor_array),
            ("scalarBlockLayout", &mut v12.scalar_block_layout),
            ("uniformBufferStandardLayout", &mut v12.uniform_buffer_standard_layout),
            ("shaderSubgroupExtendedTypes", &mut v12.shader_subgroup_extended_types),
            ("subgroupBroadcastDynamicId", &mut v12.subgroup_broadcast_dynamic_id),
            ("bufferDeviceAddress", &mut v12.buffer_device_address),
            ("vulkanMemoryModel", &mut v12.vulkan_memory_model),
            ("vulkanMemoryModelDeviceScope", &mut v12.vulkan_memory_model_device_scope),
            (
                "vulkanMemoryModelAvailabilityVisibilityChains",
                &mut v12.vulkan_memory_model_availability_visibility_chains,
            ),
        ];
        for (extension, structure) in structures {
            flags.extend(extension.features.iter().copied().zip(&mut structure.flags));
        }
        flags
    }

    /// Adds the features and the extensions to `info`.
    pub(crate) fn add_to<'a>(
        &'a mut self,
        info: vk::DeviceCreateInfo<'a>,
    ) -> vk::DeviceCreateInfo<'a> {
        let info = info.enabled_extension_names(&self.extensions).enabled_features(&self.core);
        let info = info.push_next(&mut self.v11).push_next(&mut self.v12);
        self.structures.iter_mut().fold(info, |info, (_, structure)| info.push_next(structure))
    }
}

/// What one device offers to shaders.
#[derive(Clone, Default)]
pub(crate) struct ShaderFeatures {
    names: BTreeSet<&'static str>,
    extensions: Vec<&'static Extension>,
    /// The default number of invocations in a subgroup.
    pub(crate) subgroup_size: u32,
    /// For tests: see [`VulkanOptions::round_bindings`].
    pub(crate) round_bindings: bool,
}

impl ShaderFeatures {
    /// Asks the device `raw` for its features. `has_extension` tells which extensions it lists.
    ///
    /// # Safety
    /// The device must belong to `instance`, and have Vulkan 1.2 or later.
    pub(crate) unsafe fn query(
        instance: &ash::Instance,
        raw: vk::PhysicalDevice,
        has_extension: impl Fn(&CStr) -> bool,
        options: &VulkanOptions,
    ) -> Self {
        let extensions: Vec<_> = EXTENSIONS.iter().filter(|it| has_extension(it.name)).collect();
        let mut found = FeatureRequest::new(&extensions);
        let features = vk::PhysicalDeviceFeatures2::default();
        let features = features.push_next(&mut found.v11).push_next(&mut found.v12);
        let mut features =
            found.structures.iter_mut().fold(features, |all, (_, it)| all.push_next(it));
        let mut v11 = vk::PhysicalDeviceVulkan11Properties::default();
        let mut v12 = vk::PhysicalDeviceVulkan12Properties::default();
        let mut properties =
            vk::PhysicalDeviceProperties2::default().push_next(&mut v11).push_next(&mut v12);
        // SAFETY: the caller promises a device of Vulkan 1.2, and every other structure is that of
        // an extension which the device lists.
        unsafe {
            instance.get_physical_device_features2(raw, &mut features);
            instance.get_physical_device_properties2(raw, &mut properties);
        }
        found.core = features.features;
        let is_newer = properties.properties.api_version >= vk::API_VERSION_1_3;

        let flags = found.flags().into_iter().map(|(name, flag)| (name, *flag));
        let flags = flags.chain(float_controls(&v12)).filter(|(_, flag)| *flag != vk::FALSE);
        let mut names: BTreeSet<_> = flags.map(|(name, _)| name).collect();
        names.extend(extensions.iter().flat_map(|it| it.spirv));
        names.extend(subgroup_operations(&v11));
        names.extend(is_newer.then_some("Vulkan 1.3"));
        names.retain(|name| !options.hidden_features.iter().any(|hidden| hidden == name));
        // The memory model without that scope would forbid the atomics of all other shaders.
        if !names.contains("vulkanMemoryModelDeviceScope") {
            names.retain(|name| !name.starts_with("vulkanMemoryModel"));
        }
        let round_bindings = options.round_bindings;
        Self { names, extensions, subgroup_size: v11.subgroup_size, round_bindings }
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    /// The features that a device's limits list.
    pub(crate) fn stated(&self) -> Vec<Feature> {
        let halves =
            ["shaderFloat16", "storageBuffer16BitAccess", "uniformAndStorageBuffer16BitAccess"];
        let atomics = ["shaderInt64", "shaderBufferInt64Atomics", "shaderSharedInt64Atomics"];
        let features: [(_, &[_]); 6] = [
            (Feature::F16, &halves),
            (Feature::F64, &["shaderFloat64"]),
            (Feature::I64, &["shaderInt64"]),
            (Feature::I64Atomics, &atomics),
            (Feature::Subgroups, &["subgroups"]),
            (Feature::SubgroupArithmetic, &["the subgroup operations ARITHMETIC"]),
        ];
        let offered = features.into_iter().filter(|(_, names)| names.iter().all(|it| self.has(it)));
        offered.map(|(feature, _)| feature).collect()
    }

    /// The request that turns all of them on.
    pub(crate) fn request(&self) -> FeatureRequest {
        let mut request = FeatureRequest::new(&self.extensions);
        for (name, flag) in request.flags() {
            *flag = self.has(name).into();
        }
        request
    }
}

/// The ways of treating floats that a shader may ask for. They need no turning on.
fn float_controls(has: &vk::PhysicalDeviceVulkan12Properties) -> [(&'static str, vk::Bool32); 15] {
    [
        ("shaderDenormPreserveFloat16", has.shader_denorm_preserve_float16),
        ("shaderDenormPreserveFloat32", has.shader_denorm_preserve_float32),
        ("shaderDenormPreserveFloat64", has.shader_denorm_preserve_float64),
        ("shaderDenormFlushToZeroFloat16", has.shader_denorm_flush_to_zero_float16),
        ("shaderDenormFlushToZeroFloat32", has.shader_denorm_flush_to_zero_float32),
        ("shaderDenormFlushToZeroFloat64", has.shader_denorm_flush_to_zero_float64),
        ("shaderSignedZeroInfNanPreserveFloat16", has.shader_signed_zero_inf_nan_preserve_float16),
        ("shaderSignedZeroInfNanPreserveFloat32", has.shader_signed_zero_inf_nan_preserve_float32),
        ("shaderSignedZeroInfNanPreserveFloat64", has.shader_signed_zero_inf_nan_preserve_float64),
        ("shaderRoundingModeRTEFloat16", has.shader_rounding_mode_rte_float16),
        ("shaderRoundingModeRTEFloat32", has.shader_rounding_mode_rte_float32),
        ("shaderRoundingModeRTEFloat64", has.shader_rounding_mode_rte_float64),
        ("shaderRoundingModeRTZFloat16", has.shader_rounding_mode_rtz_float16),
        ("shaderRoundingModeRTZFloat32", has.shader_rounding_mode_rtz_float32),
        ("shaderRoundingModeRTZFloat64", has.shader_rounding_mode_rtz_float64),
    ]
}

/// The kinds of subgroup operation that a compute shader may use.
fn subgroup_operations(has: &vk::PhysicalDeviceVulkan11Properties) -> Vec<&'static str> {
    let kinds = [
        (Subgroup::BASIC, "subgroups"),
        (Subgroup::VOTE, "the subgroup operations VOTE"),
        (Subgroup::ARITHMETIC, "the subgroup operations ARITHMETIC"),
        (Subgroup::BALLOT, "the subgroup operations BALLOT"),
        (Subgroup::SHUFFLE, "the subgroup operations SHUFFLE"),
        (Subgroup::SHUFFLE_RELATIVE, "the subgroup operations SHUFFLE_RELATIVE"),
        (Subgroup::CLUSTERED, "the subgroup operations CLUSTERED"),
        (Subgroup::QUAD, "the subgroup operations QUAD"),
    ];
    let in_compute = has.subgroup_supported_stages.contains(vk::ShaderStageFlags::COMPUTE);
    let is_offered = |kind| in_compute && has.subgroup_supported_operations.contains(kind);
    kinds.into_iter().filter(|(kind, _)| is_offered(*kind)).map(|(_, name)| name).collect()
}
