//! The optional features of Vulkan. A shader that needs one runs where the device has it, and is
//! refused by the feature's name where it has not.

use ebbtide::ErrorKind::{Compile, LimitExceeded, Unsupported};
use ebbtide::{Access, DType, F16, Graph, LoadOptions, Param, Result, Source, Stream};
use ebbtide_testkit::assert_fails;
use ebbtide_testkit::conformance::ramp;

use crate::devices::{on_device, on_device_without, on_plain_device};
use crate::{Y, build, glsl, spirv};

const TYPES: &str = "EXT_shader_explicit_arithmetic_types";

/// Requires a device that lacks any one of `features` to refuse the shader for that one.
fn assert_needs(features: &[&str], source: impl Fn() -> Source) -> Result<()> {
    features.iter().try_for_each(|feature| {
        on_device_without(feature, |stream| {
            assert_fails(stream.client().kernel(source()), Compile, feature);
            Ok(())
        })
    })
}

#[test]
fn narrow_and_wide_numbers_are_arrays_and_scalars() -> Result<()> {
    let globals = "layout(binding = 0) readonly buffer A { int8_t a[]; };
        layout(binding = 1) buffer B { uint16_t b[]; };
        layout(binding = 2) buffer C { int64_t c[]; };
        layout(push_constant) uniform P { uint8_t k; float16_t h; int64_t big; };";
    let source =
        || glsl(&[TYPES], globals, "if (i < 3) { b[i] += k; c[i] = big * a[i] + int(h * h); }");
    on_plain_device(|stream| {
        let a = stream.put([-1i8, 2, 3], [3])?;
        let b = stream.put([1000u16; 4], [4])?;
        let c = stream.zeros::<i64>([3])?;
        let args = (&a, &b.slice(..3)?, &c, 200u8, F16::from_f32(2.0), 1i64 << 40);
        stream.launch(&stream.client().kernel(source())?, 3, args)?;
        assert_eq!(b.to_vec::<u16>()?, [1200, 1200, 1200, 1000]);
        assert_eq!(c.to_vec::<i64>()?, [-1, 2, 3].map(|it| (it << 40) + 4));
        Ok(())
    })?;
    let storage = ["storageBuffer8BitAccess", "storageBuffer16BitAccess", "storagePushConstant8"];
    assert_needs(&[&storage[..], &["shaderInt16", "shaderInt64", "shaderFloat16"]].concat(), source)
}

#[test]
fn extensions_of_glsl_run_or_are_refused_by_name() -> Result<()> {
    type Case = (&'static str, &'static [&'static str], &'static str, &'static str, [u32; 4]);
    let cases: [Case; 6] = [
        (
            "the subgroup operations BALLOT",
            &["KHR_shader_subgroup_ballot"],
            "",
            "y[i] = subgroupBallot(i != 1).x + uint(subgroupElect());",
            [14, 13, 13, 13],
        ),
        (
            "shaderBufferFloat32AtomicAdd",
            &["EXT_shader_atomic_float"],
            "layout(binding = 0) buffer F { float f[]; };",
            "atomicAdd(f[0], 0.5); y[1] = 1;",
            [2f32.to_bits(), 1, 0, 0],
        ),
        (
            "shaderSharedInt64Atomics",
            &[TYPES, "EXT_shader_atomic_int64"],
            "shared uint64_t sum;",
            "sum = 0; barrier(); atomicAdd(sum, 1ul << 32); barrier(); y[i] = uint(sum >> 32);",
            [4; 4],
        ),
        (
            "vulkanMemoryModel",
            &["KHR_memory_scope_semantics"],
            "#pragma use_vulkan_memory_model",
            "atomicAdd(y[0], 1u, gl_ScopeDevice, 0, 0);",
            [4, 0, 0, 0],
        ),
        (
            "shaderZeroInitializeWorkgroupMemory",
            &["EXT_null_initializer"],
            "shared uint sum = {};",
            "atomicAdd(sum, i); barrier(); y[i] = sum;",
            [6; 4],
        ),
        (
            "workgroupMemoryExplicitLayout",
            &["EXT_shared_memory_block"],
            "shared A { uint a[4]; }; shared B { uvec4 b; };",
            "a[i] = i; barrier(); y[i] = b[3 - i];",
            [3, 2, 1, 0],
        ),
    ];
    for (feature, extensions, globals, body, expected) in cases {
        let source = || glsl(extensions, &format!("{globals}\n{Y}"), body);
        on_plain_device(|stream| {
            let kernel = stream.client().kernel(source())?;
            let y = stream.zeros::<u32>([4])?;
            stream.launch(&kernel, 4, &y)?;
            assert_eq!(y.to_vec::<u32>()?, expected, "{feature}");
            Ok(())
        })?;
        assert_needs(&[feature], source)?;
    }
    Ok(())
}

/// An empty shader with these capabilities and extensions, and this execution mode.
fn assembled(declarations: &str, mode: &str) -> Source {
    let text = format!(
        r#"OpCapability Shader
           {declarations}
           OpMemoryModel Logical GLSL450
           OpEntryPoint GLCompute %main "main"
           OpExecutionMode %main LocalSize 1 1 1
           {mode}
           %void = OpTypeVoid
           %entry = OpTypeFunction %void
           %main = OpFunction %void None %entry
           %start = OpLabel
           OpReturn
           OpFunctionEnd"#
    );
    spirv(&build("spirv-as", &["--target-env", "vulkan1.2"], &text))
}

#[test]
fn float_controls_are_checked_for_each_width() -> Result<()> {
    let preserving = |width: u32| {
        let mode = format!("OpExecutionMode %main SignedZeroInfNanPreserve {width}");
        assembled("OpCapability SignedZeroInfNanPreserve", &mode)
    };
    on_device_without("shaderSignedZeroInfNanPreserveFloat64", |stream| {
        stream.launch(&stream.client().kernel(preserving(32))?, 1, ())?.wait()?;
        let refused = stream.client().kernel(preserving(64));
        assert_fails(refused, Compile, "needs shaderSignedZeroInfNanPreserveFloat64, which");
        Ok(())
    })
}

#[test]
fn what_no_device_is_given_is_refused_by_name() -> Result<()> {
    on_plain_device(|stream| {
        for (declaration, name) in [
            ("OpCapability RayQueryKHR", "capability RayQueryKHR"),
            ("OpExtension \"SPV_AMD_gcn_shader\"", "extension SPV_AMD_gcn_shader"),
        ] {
            assert_fails(stream.client().kernel(assembled(declaration, "")), Unsupported, name);
        }
        Ok(())
    })
}

/// `y = x + k` for the first `n` elements. `x` is read in groups of 16 aligned bytes.
fn by_address() -> Source {
    let globals = "layout(buffer_reference) readonly buffer X { uvec4 at[]; };
        layout(buffer_reference, buffer_reference_align = 4) buffer Y { uint at[]; };
        layout(binding = 0) uniform U { X x; };
        layout(push_constant) uniform P { uint k; Y y; uint n; };";
    let body = "if (i < n) { uvec4 four = x.at[i / 4]; y.at[i] = four[i % 4] + k; }";
    glsl(&["EXT_buffer_reference"], globals, body)
}

#[test]
fn a_pointer_takes_an_array_at_any_offset_and_of_any_size() -> Result<()> {
    let check = |stream: &Stream| {
        let kernel = stream.client().kernel(by_address())?;
        let array = |access| Param::array(DType::U32, access);
        let scalar = Param::Scalar(DType::U32);
        assert_eq!(
            kernel.params(),
            [array(Access::Read), scalar, array(Access::ReadWrite), scalar]
        );
        let x = stream.put(ramp(0, 16), [16])?;
        // On some devices no array can be larger than a binding.
        let limits = stream.device().limits()?;
        let past_a_binding = limits.max_binding_bytes.unwrap() + 64;
        let bytes = if past_a_binding <= limits.max_array_bytes { past_a_binding } else { 64 };
        let y = stream.empty::<u32>([bytes as usize / 4])?;
        for start in [0, 1, 4] {
            stream.launch(&kernel, 8, (&x.slice(start..)?, 100u32, &y.slice(start..)?, 8u32))?;
            assert_eq!(y.slice(start..start + 8)?.to_vec::<u32>()?, ramp(100 + start as u32, 8));
        }
        stream.launch(&kernel, 8, (&x.slice(..0)?, 0u32, &y.slice(..0)?, 0u32))?;

        // Only an argument that is less aligned than the shader assumes is copied, and only a copy
        // cannot overlap another argument.
        // SAFETY: the launches below touch no element.
        let overlapping = stream.client().kernel(unsafe { by_address().allow_overlap() })?;
        stream.launch(&overlapping, 1, (&x.slice(4..)?, 0u32, &x.slice(1..)?, 0u32))?;
        let refused = stream.launch(&overlapping, 1, (&x.slice(1..)?, 0u32, &x, 0u32));
        assert_fails(refused, Unsupported, "not aligned");
        Ok(())
    };
    on_plain_device(check)?;
    on_device(|options| options.force_staging = true, check)?;
    assert_needs(&["bufferDeviceAddress"], by_address)
}

#[test]
fn a_stored_graph_passes_the_addresses_of_each_execution() -> Result<()> {
    on_plain_device(|stream| {
        let mut graph = Graph::new("addresses");
        let mut value = graph.parameter::<u32>([8])?;
        for _ in 0..8 {
            let next = graph.temporary::<u32>([8])?;
            graph.launch(by_address(), 8, (&value, 1u32, &next, 8u32));
            value = next;
        }
        graph.result(&value);
        let bytes = stream.client().compile(&graph)?.serialize()?;
        // SAFETY: the graph's launches stay within their arrays.
        let loaded = unsafe { stream.client().deserialize_executable(&bytes, LoadOptions::new()) }?;
        let mut kept = Vec::new();
        for first in 0..5 {
            let x = stream.put(ramp(first, 8), [8])?;
            let y = stream.execute(&loaded, &[&x])?.outputs.remove(0);
            assert_eq!(y.to_vec::<u32>()?, ramp(first + 8, 8));
            kept.push((x, y));
        }
        Ok(())
    })
}

/// SPIR-V for `c += a * b` on matrices of 8 × 8. naga writes it, since older versions of `glslc`
/// have no cooperative matrices.
fn matrix_product(width: u32) -> Source {
    use naga::valid::{Capabilities, ValidationFlags, Validator};
    let module = naga::front::wgsl::parse_str(&format!(
        "enable f16; enable wgpu_cooperative_matrix;
         @group(0) @binding(0) var<storage> a: array<f16>;
         @group(0) @binding(1) var<storage> b: array<f16>;
         @group(0) @binding(2) var<storage, read_write> c: array<f32>;
         @compute @workgroup_size({width}) fn main() {{
             let left = coopLoadT<coop_mat8x8<f16, A>>(&a[0], 8u);
             let right = coopLoadT<coop_mat8x8<f16, B>>(&b[0], 8u);
             var sum = coopLoadT<coop_mat8x8<f32, C>>(&c[0], 8u);
             coopStoreT(coopMultiplyAdd(left, right, sum), &c[0], 8u);
         }}"
    ));
    let module = module.unwrap();
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    let options = naga::back::spv::Options {
        lang_version: (1, 5),
        use_storage_input_output_16: false,
        ..Default::default()
    };
    let words = naga::back::spv::write_vec(&module, &info.unwrap(), &options, None).unwrap();
    spirv(&words.into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>())
}

#[test]
fn cooperative_matrices_multiply() -> Result<()> {
    on_plain_device(|stream| {
        let width = stream.device().limits()?.subgroup_size.unwrap();
        let a: Vec<_> = (0..64).map(|it| (it % 5) as f32).collect();
        let b: Vec<_> = (0..64).map(|it| (it % 7) as f32).collect();
        let put = |all: &[f32]| {
            stream.put(all.iter().map(|&it| F16::from_f32(it)).collect::<Vec<_>>(), [64])
        };
        let c = stream.put([1f32; 64], [64])?;
        let kernel = stream.client().kernel(matrix_product(width))?;
        stream.launch(&kernel, 1, (&put(&a)?, &put(&b)?, &c))?;
        let element =
            |at: usize| (0..8).map(|k| a[at / 8 * 8 + k] * b[k * 8 + at % 8]).sum::<f32>();
        assert_eq!(c.to_vec::<f32>()?, (0..64).map(|at| 1.0 + element(at)).collect::<Vec<_>>());
        let partial = stream.client().kernel(matrix_product(width + 1));
        assert_fails(partial, LimitExceeded, "multiple of the subgroup size");
        Ok(())
    })?;
    assert_needs(&["cooperativeMatrix"], || matrix_product(64))
}
