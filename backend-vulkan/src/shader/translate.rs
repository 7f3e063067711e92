//! The steps from source code to a [`Shader`]: parse, validate, read the layout, write SPIR-V.
//!
//! WGSL and GLSL are rewritten by naga with bounds checks, which is what makes them safe to launch.
//! SPIR-V is parsed only to learn its layout and features, and reaches the Vulkan driver unchanged.

use ebbtide_runtime_core::kernel::Code;
use ebbtide_runtime_core::{Error, Result, ensure, error};
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::{Module, ShaderStage, back, front};

use super::compiled::Shader;
use super::features::FeatureSet;
use super::module_limits;
use super::reflect::Layout;
use super::text_limits::{self, Language};

/// The most bytes of SPIR-V that a kernel may be given as.
const MAX_SPIRV: usize = 16 << 20;

/// The error for a kind of code that this backend does not run.
pub(super) fn unsupported_code(code: &Code) -> Error {
    error!(Unsupported, "the vulkan backend runs WGSL, GLSL and SPIR-V, not {code}")
}

/// Parses `code`. Returns the module, and its text for error messages, which for SPIR-V is empty.
fn parse(code: &Code) -> Result<(Module, &str)> {
    let rejected = |report: String| error!(Compile, "{}", report.trim_end());
    match code {
        Code::Wgsl(text) => {
            let text = text_limits::check(text, Language::Wgsl)?;
            let module =
                front::wgsl::parse_str(text).map_err(|it| rejected(it.emit_to_string(text)));
            Ok((module?, text))
        }
        Code::Glsl(text) => {
            let text = text_limits::check(text, Language::Glsl)?;
            let module = front::glsl::Frontend::default().parse(&ShaderStage::Compute.into(), text);
            Ok((module.map_err(|it| rejected(it.emit_to_string(text)))?, text))
        }
        Code::SpirV(bytes) => {
            let size = bytes.len();
            ensure!(
                size <= MAX_SPIRV,
                LimitExceeded,
                "SPIR-V of {size} bytes; the limit is {MAX_SPIRV}"
            );
            let options = front::spv::Options { strict_capabilities: false, ..Default::default() };
            let module = front::spv::parse_u8_slice(bytes, &options);
            Ok((module.map_err(|cause| error!(Compile, "the SPIR-V cannot be read: {cause}"))?, ""))
        }
        _ => Err(unsupported_code(code)),
    }
}

/// Returns the index of the compute entry point called `wanted`, or with no name given, of the
/// module's only one.
fn pick_entry(module: &Module, wanted: Option<&str>) -> Result<usize> {
    let entries = module.entry_points.iter().enumerate();
    let entries = entries.filter(|(_, entry)| entry.stage == ShaderStage::Compute);
    let matching: Vec<_> =
        entries.clone().filter(|(_, it)| wanted.is_none_or(|name| name == it.name)).collect();
    if let [(index, _)] = matching[..] {
        return Ok(index);
    }
    let count = matching.len();
    let names: Vec<_> = entries.map(|(_, it)| &it.name).take(20).collect();
    Err(error!(Compile, "{count} compute entry points match; name one of {names:?}"))
}

/// Compiles the entry point `entry` of `code`. naga recurses deeply, so the calling thread needs a
/// large stack.
pub(super) fn translate(code: &Code, entry: Option<&str>) -> Result<Shader> {
    let (mut module, text) = parse(code)?;
    let (needs, info) = FeatureSet::needed_by(&module, text)?;
    let index = pick_entry(&module, entry)?;
    let entry = module.entry_points[index].name.clone();
    let is_binary = matches!(code, Code::SpirV(_));
    let (mut layout, clamps) =
        Layout::reflect(&mut module, info.get_entry_point(index), !is_binary)?;

    // Give each `override` constant its default value. The workgroup's size may depend on one.
    let stage = (ShaderStage::Compute, entry.as_str());
    let (module, info) = back::pipeline_constants::process_overrides(
        &module,
        &info,
        Some(stage),
        &Default::default(),
    )
    .map_err(|cause| error!(Compile, "every override needs a default: {cause}"))?;
    layout.measure_workgroup(&module, &entry);
    let words = match code {
        Code::SpirV(bytes) => {
            bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect()
        }
        _ => {
            module_limits::check(&module, &info)?;
            let policy = match clamps {
                true => BoundsCheckPolicy::Restrict,
                false => BoundsCheckPolicy::ReadZeroSkipWrite,
            };
            let options = back::spv::Options {
                lang_version: (1, 3),
                flags: back::spv::WriterFlags::empty(),
                bounds_check_policies: BoundsCheckPolicies {
                    index: policy,
                    buffer: policy,
                    ..Default::default()
                },
                use_storage_input_output_16: false,
                ..Default::default()
            };
            let pipeline =
                back::spv::PipelineOptions { shader_stage: stage.0, entry_point: entry.clone() };
            back::spv::write_vec(&module, &info, &options, Some(&pipeline)).map_err(|cause| {
                error!(Compile, "the shader cannot be made into SPIR-V: {cause}")
            })?
        }
    };
    Ok(Shader { words, entry, layout, needs })
}
