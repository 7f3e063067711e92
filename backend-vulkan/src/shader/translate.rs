//! The steps from WGSL or GLSL to a [`Shader`]: parse, validate, read the layout, write SPIR-V.
//!
//! naga writes the SPIR-V with bounds checks, which is what makes these languages safe to launch.

use ebbtide_runtime_core::kernel::Code;
use ebbtide_runtime_core::{Error, ErrorKind, Result, catch_panic, error};
use naga::back::pipeline_constants::{PipelineConstantError, process_overrides};
use naga::back::spv::{self, Capability, ZeroInitializeWorkgroupMemoryMode as Zeroing};
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{
    Capabilities, ModuleInfo, ShaderStages, SubgroupOperationSet, ValidationFlags, Validator,
};
use naga::{AddressSpace, Module, ShaderStage, back, front};

use super::compiled::{Shader, pick_entry};
use super::constants::{self, Constants, Declared};
use super::layout::Layout;
use super::spirv::repair::repair;
use super::text_limits::{self, Language};
use super::{module_limits, reflect};

/// What a shader may use. Whether a device has it is checked when the shader is loaded.
const ALLOWED: Capabilities = Capabilities::IMMEDIATES
    .union(Capabilities::FLOAT64)
    .union(Capabilities::SHADER_FLOAT16)
    .union(Capabilities::SHADER_INT64)
    .union(Capabilities::SHADER_INT64_ATOMIC_MIN_MAX)
    .union(Capabilities::SHADER_INT64_ATOMIC_ALL_OPS)
    .union(Capabilities::SUBGROUP)
    .union(Capabilities::SUBGROUP_BARRIER);

/// The capabilities of SPIR-V that those take. Given any more, naga would use them as shortcuts for
/// functions such as `dot4I8Packed`, which must work on every device.
const WRITTEN: [Capability; 15] = [
    Capability::Shader,
    Capability::Float16,
    Capability::Float64,
    Capability::Int64,
    Capability::Int64Atomics,
    Capability::StorageBuffer16BitAccess,
    Capability::UniformAndStorageBuffer16BitAccess,
    Capability::GroupNonUniform,
    Capability::GroupNonUniformVote,
    Capability::GroupNonUniformArithmetic,
    Capability::GroupNonUniformBallot,
    Capability::GroupNonUniformShuffle,
    Capability::GroupNonUniformShuffleRelative,
    Capability::GroupNonUniformClustered,
    Capability::GroupNonUniformQuad,
];

/// What follows each refusal of GLSL.
const OTHER_ROUTE: &str = "Checked GLSL is compiled by naga, which knows only part of the \
    language. If the shader is valid, load it without bounds checks through glslc, with \
    `Source::unchecked_glsl` or in Python with language=\"unchecked_glsl\".";

/// The error for a kind of code that this backend does not run.
pub(super) fn unsupported_code(code: &Code) -> Error {
    error!(Unsupported, "the vulkan backend runs WGSL, GLSL and SPIR-V, not {code}")
}

/// Compiles the entry point `entry` of `code`. naga recurses deeply, so the calling thread needs a
/// large stack.
pub(super) fn translate(code: &Code, entry: Option<&str>, constants: &Constants) -> Result<Shader> {
    let (text, language) = match code {
        Code::Wgsl(text) => (text, Language::Wgsl),
        Code::Glsl(text) => (text, Language::Glsl),
        _ => return Err(unsupported_code(code)),
    };
    let shader = catch_panic(|| compile(text, language, entry, constants))
        .unwrap_or_else(|panic| Err(error!(Compile, "naga gave up on the {code}: {panic}")));
    shader.map_err(|refusal| match refusal.kind() {
        kind @ (ErrorKind::Compile | ErrorKind::Unsupported) if language == Language::Glsl => {
            Error::new(kind, format!("{refusal}\n{OTHER_ROUTE}"))
        }
        _ => refusal,
    })
}

fn rejected(report: String) -> Error {
    error!(Compile, "{}", report.trim_end())
}

/// Parses WGSL. naga has the subgroup functions, but refuses the standard directive that enables
/// them. So where it does, the extension's name is swapped for one that it knows.
fn parse_wgsl(text: &str) -> Result<Module> {
    const REFUSED: &str = "subgroups";
    // It has the same length, so that positions in errors stay right.
    const ACCEPTED: &str = "f16      ";
    const MAX_DIRECTIVES: usize = 16;
    let mut changed = text.to_owned();
    let mut swaps = 0;
    loop {
        let refusal = match front::wgsl::parse_str(&changed) {
            Ok(module) => return Ok(module),
            Err(refusal) => refusal,
        };
        let place = refusal.labels().next().and_then(|(span, _)| span.to_range());
        let is_directive = refusal.message().contains("enable-extension") && swaps < MAX_DIRECTIVES;
        match place.filter(|it| is_directive && changed.get(it.clone()) == Some(REFUSED)) {
            Some(place) => changed.replace_range(place, ACCEPTED),
            None => return Err(rejected(refusal.emit_to_string(text))),
        }
        swaps += 1;
    }
}

/// Parses GLSL. naga would make `gl_WorkGroupSize` an input, where Vulkan requires a constant. So a
/// text that has it is parsed again, with a macro of that name.
fn parse_glsl(text: &str) -> Result<Module> {
    const SIZE: &str = "gl_WorkGroupSize";
    let parse = |options: &front::glsl::Options| {
        let module = front::glsl::Frontend::default().parse(options, text);
        module.map_err(|it| rejected(it.emit_to_string(text)))
    };
    let mut options = ShaderStage::Compute.into();
    let module = parse(&options)?;
    let is_size = |it: &naga::FunctionArgument| {
        matches!(it.binding, Some(naga::Binding::BuiltIn(naga::BuiltIn::WorkGroupSize)))
    };
    let uses_size = |it: &&naga::EntryPoint| it.function.arguments.iter().any(is_size);
    let Some(entry) = module.entry_points.iter().find(uses_size) else { return Ok(module) };
    let [x, y, z] = entry.workgroup_size;
    options.defines.insert(SIZE.to_owned(), format!("uvec3({x}u, {y}u, {z}u)"));
    parse(&options)
}

/// Parses and validates `text`.
fn parse(text: &str, language: Language) -> Result<(Module, ModuleInfo)> {
    let text = text_limits::check(text, language)?;
    let (module, file) = match language {
        Language::Wgsl => (parse_wgsl(text)?, "wgsl"),
        Language::Glsl => (parse_glsl(text)?, "glsl"),
    };
    let info = Validator::new(ValidationFlags::all(), ALLOWED)
        .subgroup_stages(ShaderStages::COMPUTE | ShaderStages::FRAGMENT)
        .subgroup_operations(SubgroupOperationSet::all())
        .validate(&module)
        .map_err(|it| rejected(it.emit_to_string_with_path(text, file)))?;
    Ok((module, info))
}

/// The constants of `module` that the host may set.
fn declared_constants(module: &Module) -> Vec<Declared> {
    let overrides = module.overrides.iter().map(|(_, it)| it);
    let named = overrides.filter(|it| it.name.is_some() || it.id.is_some());
    let declare = |it: &naga::Override| {
        let dtype = reflect::dtype(module.types[it.ty].inner.scalar()?)?;
        Some(Declared { name: it.name.clone(), id: it.id.map(u32::from), dtype })
    };
    named.filter_map(declare).collect()
}

fn explain_constants(cause: PipelineConstantError, declared: &[Declared]) -> Error {
    match cause {
        PipelineConstantError::MissingValue(key) => {
            let constant = declared.iter().find(|it| it.key() == key);
            let name = constant.map_or(key, Declared::describe);
            error!(Compile, "the constant {name} needs a default, or a value from the host")
        }
        PipelineConstantError::SrcNeedsToBeFinite => {
            error!(InvalidArgument, "a constant of a checked shader must be finite")
        }
        cause => error!(Compile, "the shader is not valid with its constants' values: {cause}"),
    }
}

fn compile(
    text: &str,
    language: Language,
    entry: Option<&str>,
    given: &Constants,
) -> Result<Shader> {
    let (mut module, info) = parse(text, language)?;
    let entries = module.entry_points.iter().enumerate();
    let entries = entries.filter(|(_, entry)| entry.stage == ShaderStage::Compute);
    let index = pick_entry(entries.map(|(index, it)| (index, it.name.as_str())), entry)?;
    let entry = module.entry_points[index].name.clone();
    let uses = info.get_entry_point(index);
    let (mut layout, clamps) = Layout::reflect(&mut module, uses)?;
    let has_shared = (module.global_variables.iter())
        .any(|(handle, it)| it.space == AddressSpace::WorkGroup && !uses[handle].is_empty());

    // The workgroup's size and memory may depend on the constants.
    let declared = declared_constants(&module);
    let values: back::PipelineConstants = (constants::assign(&declared, given)?.into_iter())
        .map(|(index, value)| (declared[index].key(), value.number))
        .collect();
    let stage = ShaderStage::Compute;
    let (module, info) = process_overrides(&module, &info, Some((stage, &entry)), &values)
        .map_err(|cause| explain_constants(cause, &declared))?;
    layout.measure_workgroup(&module, &entry);
    module_limits::check(&module, &info)?;

    let policy = match clamps {
        true => BoundsCheckPolicy::Restrict,
        false => BoundsCheckPolicy::ReadZeroSkipWrite,
    };
    let write = |zeroing| {
        let options = spv::Options {
            lang_version: (1, 4),
            flags: spv::WriterFlags::empty(),
            capabilities: Some(WRITTEN.into_iter().collect()),
            bounds_check_policies: BoundsCheckPolicies {
                index: policy,
                buffer: policy,
                ..Default::default()
            },
            zero_initialize_workgroup_memory: zeroing,
            use_storage_input_output_16: false,
            ..Default::default()
        };
        let pipeline = spv::PipelineOptions { shader_stage: stage, entry_point: entry.clone() };
        let words = spv::write_vec(&module, &info, &options, Some(&pipeline))
            .map_err(|cause| error!(Compile, "the shader cannot be made into SPIR-V: {cause}"))?;
        repair(&words, layout.pushes_halves())
    };
    let words = write(Zeroing::Polyfill)?;
    let device_zeroed = has_shared.then(|| write(Zeroing::Native)).transpose()?;
    Ok(Shader { words, device_zeroed, entry, layout })
}
