//! How the parameters and the workgroups of a kernel follow from its SPIR-V.

use ebbtide::ErrorKind::{Compile, InvalidArgument, LimitExceeded, Unsupported};
use ebbtide::{Access, Arg, DType, Param, Result, Topology};
use ebbtide_testkit::assert_fails;
use ebbtide_testkit::conformance::ramp;

use crate::devices::{on_device, on_plain_device};
use crate::{Y, build, glsl, glsl_text, run, spirv};

const TYPES: &str = "EXT_shader_explicit_arithmetic_types";

#[test]
fn sets_views_and_arrays_of_buffers_are_parameters_in_every_version_of_spirv() -> Result<()> {
    let globals = "layout(set = 3, binding = 0) readonly buffer Pair { uint x[]; } pair[2];
        layout(set = 0, binding = 9) buffer Y { uint y[]; };
        layout(set = 0, binding = 9) readonly buffer Wide { uvec4 wide[]; };
        layout(set = 1, binding = 9) readonly buffer Unused { float unused[]; };
        layout(set = 2, binding = 1) uniform K { uint k; };";
    let body = "y[i] = wide.length() * 1000 + k * pair[0].x[i] + pair[1].x[i];";
    let text = glsl_text(&[], globals, body);
    on_plain_device(|stream| {
        let floats = stream.zeros::<f32>([1])?;
        let [low, high] = [1, 5].map(|first| stream.put(ramp(first, 4), [4]).unwrap());
        let args = [(&floats).into(), 10u32.into(), (&low).into(), (&high).into()];
        for version in ["1.0", "1.1", "1.2", "1.3"] {
            let module = build("glslc", &[&format!("--target-env=vulkan{version}")], &text);
            let read = |dtype| Param::array(dtype, Access::Read);
            let written = Param::array(DType::U32, Access::ReadWrite);
            assert_eq!(
                stream.client().kernel(spirv(&module))?.params(),
                [
                    written,
                    read(DType::F32),
                    Param::Scalar(DType::U32),
                    read(DType::U32),
                    read(DType::U32)
                ]
            );
            assert_eq!(run(stream, spirv(&module), 4, &args)?, [1015, 1026, 1037, 1048]);
        }
        Ok(())
    })
}

#[test]
fn blocks_take_the_components_of_arrays_and_of_matrices_in_either_order() -> Result<()> {
    let globals = format!(
        "{Y} layout(binding = 1) uniform U {{ float f[2]; mat2x3 a; layout(row_major) mat2x3 b[1]; }};
         layout(binding = 2) uniform Table {{ uvec4 table[100]; }};
         layout(push_constant) uniform P {{ layout(offset = 16) uint p[2]; }};"
    );
    let body = "if (i > 0) return;
        for (int at = 0; at < 6; at++) {
            y[2 + at] = uint(a[at / 3][at % 3]);
            y[8 + at] = uint(b[0][at / 3][at % 3]);
        }
        y[0] = uint(f[0]); y[1] = uint(f[1]); y[14] = table[3].z; y[15] = p[0]; y[16] = p[1];";
    on_plain_device(|stream| {
        let table = stream.put(ramp(0, 400), [400])?;
        let mut args: Vec<_> = (0..14).map(|it| Arg::from(it as f32)).collect();
        args.extend([(&table).into(), 15u32.into(), Arg::from(16u32)]);
        assert_eq!(run(stream, glsl(&[], &globals, body), 17, &args)?, ramp(0, 17));
        Ok(())
    })
}

#[test]
fn specialization_constants_of_every_type_are_set() -> Result<()> {
    let globals = format!(
        "{Y} layout(constant_id = 1) const bool on = false;
         layout(constant_id = 2) const bool off = true;
         layout(constant_id = 3) const int8_t small = int8_t(0);
         layout(constant_id = 4) const uint64_t large = 0ul;
         layout(constant_id = 5) const float16_t brief = 0.0hf;
         layout(constant_id = 6) const double exact = 0.0lf;
         layout(constant_id = 7) const float unbounded = 0.0;"
    );
    let body = "y[0] = uint(on); y[1] = uint(off); y[2] = uint(-int(small)); y[3] = uint(large >> 32);
        y[4] = uint(float(brief) * 2); y[5] = uint(exact - 1e15lf); y[6] = floatBitsToUint(unbounded);";
    on_plain_device(|stream| {
        let source = || glsl(&[TYPES], &globals, body);
        let set = source().constant("on", true).constant(2, false).constant("small", -128);
        let set = set.constant(4, u64::MAX).constant("brief", 2.5).constant("exact", 1e15 + 3.0);
        let expected = [1, 0, 128, u32::MAX, 5, 3, f32::INFINITY.to_bits()];
        assert_eq!(run(stream, set.constant(7, f32::INFINITY), 7, &[])?, expected);
        assert_fails(stream.client().kernel(source().constant(3, 128)), InvalidArgument, "int8");
        assert_fails(stream.client().kernel(source().constant(5, 1e5)), InvalidArgument, "float16");
        Ok(())
    })
}

#[test]
fn expressions_of_constants_size_workgroups_and_their_memory() -> Result<()> {
    let globals = format!(
        "{Y} layout(constant_id = 0) const uint width = 4; layout(constant_id = 1) const int n = 1;
         const uvec2 swapped = gl_WorkGroupSize.yx;
         const int rows = n > 0 ? (n << 2) - n / 2 + n % 3 : -n;
         shared uint tile[swapped.y * uint(rows)];"
    );
    let text = glsl_text(
        &[],
        &globals,
        "tile[i % width] = width; barrier(); y[i] = tile[0] + tile.length();",
    );
    on_plain_device(|stream| {
        let module = build("glslc", &["--target-env=vulkan1.2"], &text);
        // SAFETY: it is never launched.
        let not_vouched = unsafe { ebbtide::Source::spirv(&module) }.constant("width", 3);
        assert_fails(stream.client().kernel(not_vouched), InvalidArgument, "`allow_constants`");
        let with = |width: i32, n: i32| spirv(&module).constant("width", width).constant("n", n);
        let y = stream.zeros::<u32>([7])?;
        stream.launch(&stream.client().kernel(with(3, -2))?, 4, &y)?;
        assert_eq!(y.to_vec::<u32>()?, [9, 9, 9, 9, 9, 9, 0]);
        for (source, kind, text) in [
            (with(8, 10_000), LimitExceeded, "the shader has 1120032,"),
            (with(8, 0), Compile, "not positive"),
            (with(5000, 1), LimitExceeded, "size in x: the shader has 5000"),
            (glsl(&[], Y, "").constant(0, 0), Compile, "[0, 1, 1]"),
        ] {
            assert_fails(stream.client().kernel(source), kind, text);
        }
        Ok(())
    })
}

/// Two entry points, each with a buffer of its own. The second has its size as ids.
const TWO_ENTRIES: &str = r#"
    OpCapability Shader
    OpMemoryModel Logical GLSL450
    OpEntryPoint GLCompute %first "first" %a
    OpEntryPoint GLCompute %second "second" %b %id
    OpExecutionMode %first LocalSize 1 1 1
    OpExecutionModeId %second LocalSizeId %width %one %one
    OpDecorate %width SpecId 0
    OpDecorate %id BuiltIn GlobalInvocationId
    OpDecorate %words ArrayStride 4
    OpDecorate %block Block
    OpMemberDecorate %block 0 Offset 0
    OpDecorate %a DescriptorSet 0
    OpDecorate %a Binding 0
    OpDecorate %place DescriptorSet 1
    OpDecorate %place Binding 5
    %place = OpDecorationGroup
    OpGroupDecorate %place %b
    %void = OpTypeVoid
    %entry = OpTypeFunction %void
    %int = OpTypeInt 32 1
    %ivec3 = OpTypeVector %int 3
    %zero = OpConstant %int 0
    %one = OpConstant %int 1
    %width = OpSpecConstant %int 1
    %words = OpTypeRuntimeArray %int
    %block = OpTypeStruct %words
    %block_pointer = OpTypePointer StorageBuffer %block
    %word_pointer = OpTypePointer StorageBuffer %int
    %id_pointer = OpTypePointer Input %ivec3
    %a = OpVariable %block_pointer StorageBuffer
    %b = OpVariable %block_pointer StorageBuffer
    %id = OpVariable %id_pointer Input
    %first = OpFunction %void None %entry
    %1 = OpLabel
    %2 = OpAccessChain %word_pointer %a %zero %zero
    OpStore %2 %one
    OpReturn
    OpFunctionEnd
    %second = OpFunction %void None %entry
    %3 = OpLabel
    %4 = OpLoad %ivec3 %id
    %5 = OpCompositeExtract %int %4 0
    %6 = OpAccessChain %word_pointer %b %zero %5
    OpStore %6 %5
    OpReturn
    OpFunctionEnd
"#;

#[test]
fn each_entry_point_takes_the_buffers_that_it_uses() -> Result<()> {
    let module = build("spirv-as", &["--target-env", "vulkan1.3"], TWO_ENTRIES);
    let swapped: Vec<_> = module.chunks(4).flat_map(|word| word.iter().rev().copied()).collect();
    on_plain_device(|stream| {
        let load = |source| stream.client().kernel(source);
        assert_fails(load(spirv(&module)), Compile, r#"["first", "second"]"#);
        let y = stream.zeros::<i32>([140_000])?;
        stream.launch(&load(spirv(&module).entry("second").constant(0, 2))?, y.size(), &y)?;
        stream.launch(&load(spirv(&swapped).entry("first"))?, 1, &y)?;
        assert!(y.to_vec::<i32>()?.into_iter().eq([1].into_iter().chain(1..140_000)));
        Ok(())
    })
}

#[test]
fn launches_are_corrected_in_every_version_of_spirv() -> Result<()> {
    let globals = format!("{Y} layout(binding = 1) readonly buffer B {{ uint8_t bytes[]; }};");
    let text = glsl_text(&[TYPES], &globals, "y[i] += gl_NumWorkGroups.x + bytes.length();");
    on_device(
        |options| options.round_bindings = true,
        |stream| {
            let bytes = stream.zeros::<u8>([5])?;
            for version in ["1.1", "1.2", "1.3"] {
                let module =
                    build("glslc", &["-g", &format!("--target-env=vulkan{version}")], &text);
                let kernel = stream.client().kernel(spirv(&module))?;
                let y = stream.zeros::<u32>([4 * 65_538])?;
                stream.launch(&kernel, 4 * 65_537, (&y, &bytes))?;
                assert!(y.to_vec::<u32>()? == [vec![65_542; 4 * 65_537], vec![0; 4]].concat());
            }
            Ok(())
        },
    )
}

#[test]
fn what_is_no_buffer_or_has_too_many_parts_is_refused() -> Result<()> {
    on_plain_device(|stream| {
        for (globals, body, kind, text) in [
            (
                "layout(binding = 0, r32f) uniform image2D picture;",
                "imageStore(picture, ivec2(0), vec4(0));",
                Unsupported,
                "`picture` is neither a buffer",
            ),
            (
                "layout(binding = 0) buffer B { uint x; } b[];",
                "b[i].x = 1;",
                Unsupported,
                "no length",
            ),
            (
                "layout(binding = 0) buffer B { uint x; } b[999];",
                "b[0].x = 1;",
                LimitExceeded,
                "256",
            ),
            ("layout(push_constant) uniform P { uint p[99999999]; };", "", LimitExceeded, "256"),
        ] {
            let source = glsl(&["EXT_nonuniform_qualifier"], globals, body);
            assert_fails(stream.client().kernel(source), kind, text);
        }
        Ok(())
    })
}

#[test]
fn a_module_that_is_cut_short_is_refused_and_a_changed_word_causes_no_panic() -> Result<()> {
    let globals = format!(
        "{Y} layout(constant_id = 1) const uint n = 2; shared vec3 tile[n * 2];
         layout(push_constant) uniform P {{ mat2 m; uint p[2]; }};"
    );
    let text = glsl_text(&[], &globals, "tile[i].x = m[0].x; y[i] = p[1];");
    let module = build("glslc", &["--target-env=vulkan1.2"], &text);
    // Compiling for a topology loads nothing, so no module here reaches Vulkan.
    let topology =
        Topology::new("vulkan", "vulkan1.2")?.with_compile_cache(ebbtide::CompileCache::off());
    let compile = |module: &[u8]| {
        let mut graph = ebbtide::Graph::new("damaged");
        graph.launch(spirv(module), 1, ());
        topology.compile(&graph).map(drop)
    };
    for len in 0..module.len() {
        assert_fails(compile(&module[..len]), Compile, "SPIR-V cannot be read");
    }
    for at in (0..module.len()).step_by(4) {
        let word = u32::from_le_bytes(module[at..at + 4].try_into().unwrap());
        for changed in [0, u32::MAX, word + 1, word.wrapping_sub(1), word ^ 0x10000] {
            let damaged = [&module[..at], &changed.to_le_bytes(), &module[at + 4..]].concat();
            // One that compiles is refused too, since the launch has no arguments.
            assert!(compile(&damaged).is_err());
        }
    }
    Ok(())
}
