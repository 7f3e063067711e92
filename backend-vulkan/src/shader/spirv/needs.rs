//! The optional features that a module needs, by the names that `shader_features` gives them.
//!
//! They follow from the SPIR-V alone, so a stored shader need not list them.

use std::collections::BTreeSet;

use ebbtide_runtime_core::{Result, ensure, error};
use rspirv::spirv::{Capability, ExecutionMode, Op, StorageClass};

use super::module::{Instruction, Module, split_string};
use crate::shader_features::{ZEROES_WORKGROUPS, is_known_extension};

/// The SPIR-V extensions that every device with Vulkan 1.2 accepts.
const CORE_EXTENSIONS: [&str; 13] = [
    "SPV_KHR_8bit_storage",
    "SPV_KHR_16bit_storage",
    "SPV_KHR_device_group",
    "SPV_KHR_float_controls",
    "SPV_KHR_multiview",
    "SPV_KHR_physical_storage_buffer",
    "SPV_KHR_shader_draw_parameters",
    "SPV_KHR_storage_buffer_storage_class",
    "SPV_KHR_variable_pointers",
    "SPV_KHR_vulkan_memory_model",
    "SPV_EXT_descriptor_indexing",
    "SPV_EXT_shader_viewport_index_layer",
    // Drivers take this earlier name of the extension for device addresses too.
    "SPV_EXT_physical_storage_buffer",
];

/// The feature that a shader with cooperative matrices needs, because each subgroup must be full.
pub(crate) const FULL_SUBGROUPS: &str = "computeFullSubgroups";

/// Returns the features that a device must have to load the module `words`. Fails for one that the
/// driver turns on for no device.
pub(in crate::shader) fn needs_of(words: &[u32]) -> Result<BTreeSet<String>> {
    let module = Module::parse(words)?;
    let (major, minor) = module.version();
    ensure!((major, minor) <= (1, 6), Unsupported, "SPIR-V {major}.{minor} is newer than 1.6");
    let mut needs = BTreeSet::new();
    needs.extend((minor == 6).then(|| "Vulkan 1.3".to_owned()));
    for instruction in &module.instructions {
        let operands = instruction.operands;
        match instruction.op {
            Op::Capability => {
                needs.extend(of_capability(operands[0])?.iter().map(|&it| it.to_owned()));
            }
            Op::Extension => needs.extend(of_extension(split_string(operands).0)?),
            Op::ExecutionMode | Op::ExecutionModeId => needs.extend(of_mode(&operands[1..])),
            Op::Variable if operands.len() > 1 => {
                let is_shared = instruction.storage_class() == Some(StorageClass::Workgroup);
                needs.extend(is_shared.then(|| ZEROES_WORKGROUPS.to_owned()));
            }
            _ => needs.extend(of_atomic(&module, instruction)?),
        }
    }
    Ok(needs)
}

fn of_extension(name: String) -> Result<Option<String>> {
    if CORE_EXTENSIONS.contains(&name.as_str()) {
        return Ok(None);
    }
    ensure!(
        is_known_extension(&name),
        Unsupported,
        "the shader needs the extension {name}, which Ebbtide turns on for no device"
    );
    Ok(Some(name))
}

/// The feature for an execution mode, which is followed by its operands.
fn of_mode(words: &[u32]) -> Option<String> {
    use ExecutionMode::*;
    match ExecutionMode::from_u32(words[0])? {
        LocalSizeId => Some("maintenance4".to_owned()),
        mode @ (DenormPreserve
        | DenormFlushToZero
        | SignedZeroInfNanPreserve
        | RoundingModeRTE
        | RoundingModeRTZ) => Some(format!("shader{mode:?}Float{}", words.get(1)?)),
        _ => None,
    }
}

/// The feature for an atomic operation on floats or on 64 bits. Vulkan has one for each kind of
/// memory, type and operation.
fn of_atomic(module: &Module<'_>, instruction: &Instruction<'_>) -> Result<Option<String>> {
    let operation = match instruction.op {
        Op::AtomicFAddEXT => "AtomicAdd",
        Op::AtomicFMinEXT | Op::AtomicFMaxEXT => "AtomicMinMax",
        op if (Op::AtomicLoad as u32..=Op::AtomicXor as u32).contains(&(op as u32)) => "Atomics",
        _ => return Ok(None),
    };
    let (class, ty) = module.target_of(instruction.operands[0])?;
    let memory = if class == StorageClass::Workgroup { "Shared" } else { "Buffer" };
    Ok(match (ty.op, ty.operands) {
        (Op::TypeFloat, [width, ..]) => Some(format!("shader{memory}Float{width}{operation}")),
        (Op::TypeInt, [64, _]) => Some(format!("shader{memory}Int64Atomics")),
        _ => None,
    })
}

fn of_capability(number: u32) -> Result<&'static [&'static str]> {
    use Capability::*;
    let unknown = |name: String| {
        error!(
            Unsupported,
            "the shader needs the capability {name}, which Ebbtide turns on for no device"
        )
    };
    Ok(match Capability::from_u32(number).ok_or_else(|| unknown(number.to_string()))? {
        // Every device has these.
        Matrix
        | Shader
        | InputAttachment
        | Sampled1D
        | Image1D
        | SampledBuffer
        | ImageBuffer
        | ImageQuery
        | DerivativeControl
        | StorageImageExtendedFormats
        | DeviceGroup
        | ShaderNonUniform => &[],
        // The execution modes tell more exactly what these need.
        DenormPreserve
        | DenormFlushToZero
        | SignedZeroInfNanPreserve
        | RoundingModeRTE
        | RoundingModeRTZ => &[],
        // So do the atomic operations.
        AtomicFloat16AddEXT
        | AtomicFloat32AddEXT
        | AtomicFloat64AddEXT
        | AtomicFloat16MinMaxEXT
        | AtomicFloat32MinMaxEXT
        | AtomicFloat64MinMaxEXT => &[],
        // These need only their SPIR-V extension, which the module declares too.
        SubgroupBallotKHR | SubgroupVoteKHR | ShaderClockKHR | FMAKHR => &[],
        Float16 => &["shaderFloat16"],
        Float64 => &["shaderFloat64"],
        Int8 => &["shaderInt8"],
        Int16 => &["shaderInt16"],
        Int64 => &["shaderInt64"],
        Int64Atomics => &["shaderBufferInt64Atomics"],
        BFloat16TypeKHR => &["shaderBFloat16Type"],
        BFloat16DotProductKHR => &["shaderBFloat16DotProduct"],
        BFloat16CooperativeMatrixKHR => &["shaderBFloat16CooperativeMatrix"],
        Float8EXT => &["shaderFloat8"],
        Float8CooperativeMatrixEXT => &["shaderFloat8CooperativeMatrix"],
        FloatControls2 => &["shaderFloatControls2"],
        StorageBuffer8BitAccess => &["storageBuffer8BitAccess"],
        UniformAndStorageBuffer8BitAccess => &["uniformAndStorageBuffer8BitAccess"],
        StoragePushConstant8 => &["storagePushConstant8"],
        StorageBuffer16BitAccess => &["storageBuffer16BitAccess"],
        UniformAndStorageBuffer16BitAccess => &["uniformAndStorageBuffer16BitAccess"],
        StoragePushConstant16 => &["storagePushConstant16"],
        StorageBufferArrayDynamicIndexing => &["shaderStorageBufferArrayDynamicIndexing"],
        UniformBufferArrayDynamicIndexing => &["shaderUniformBufferArrayDynamicIndexing"],
        StorageBufferArrayNonUniformIndexing => &["shaderStorageBufferArrayNonUniformIndexing"],
        UniformBufferArrayNonUniformIndexing => &["shaderUniformBufferArrayNonUniformIndexing"],
        RuntimeDescriptorArray => &["runtimeDescriptorArray"],
        VariablePointersStorageBuffer => &["variablePointersStorageBuffer"],
        VariablePointers => &["variablePointers"],
        PhysicalStorageBufferAddresses => &["bufferDeviceAddress"],
        VulkanMemoryModel => &["vulkanMemoryModel"],
        VulkanMemoryModelDeviceScope => &["vulkanMemoryModelDeviceScope"],
        WorkgroupMemoryExplicitLayoutKHR => &["workgroupMemoryExplicitLayout"],
        WorkgroupMemoryExplicitLayout8BitAccessKHR => &["workgroupMemoryExplicitLayout8BitAccess"],
        WorkgroupMemoryExplicitLayout16BitAccessKHR => {
            &["workgroupMemoryExplicitLayout16BitAccess"]
        }
        GroupNonUniform => &["subgroups"],
        GroupNonUniformVote => &["the subgroup operations VOTE"],
        GroupNonUniformArithmetic => &["the subgroup operations ARITHMETIC"],
        GroupNonUniformBallot => &["the subgroup operations BALLOT"],
        GroupNonUniformShuffle => &["the subgroup operations SHUFFLE"],
        GroupNonUniformShuffleRelative => &["the subgroup operations SHUFFLE_RELATIVE"],
        GroupNonUniformClustered => &["the subgroup operations CLUSTERED"],
        GroupNonUniformQuad => &["the subgroup operations QUAD"],
        GroupNonUniformRotateKHR => &["shaderSubgroupRotate"],
        DotProduct | DotProductInputAll | DotProductInput4x8Bit | DotProductInput4x8BitPacked => {
            &["shaderIntegerDotProduct"]
        }
        ExpectAssumeKHR => &["shaderExpectAssume"],
        ReplicatedCompositesEXT => &["shaderReplicatedComposites"],
        CooperativeMatrixKHR => &["cooperativeMatrix", FULL_SUBGROUPS],
        CooperativeMatrixNV => &["cooperativeMatrix of VK_NV_cooperative_matrix"],
        CooperativeMatrixReductionsNV => &["cooperativeMatrixReductions"],
        CooperativeMatrixConversionsNV => &["cooperativeMatrixConversions"],
        CooperativeMatrixPerElementOperationsNV => &["cooperativeMatrixPerElementOperations"],
        CooperativeMatrixTensorAddressingNV | TensorAddressingNV => {
            &["cooperativeMatrixTensorAddressing"]
        }
        CooperativeMatrixBlockLoadsNV => &["cooperativeMatrixBlockLoads"],
        other => return Err(unknown(format!("{other:?}"))),
    })
}
