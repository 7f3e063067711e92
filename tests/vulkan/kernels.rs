//! Tests of shaders: their languages, their layouts and their limits.

use ebbtide::ErrorKind::{Compile, InvalidArgument, LimitExceeded, Unsupported};
use ebbtide::{Access, DType, F16, Grid, Param, Result, Source};
use ebbtide_testkit::assert_fails;
use ebbtide_testkit::conformance::{Target, ramp};

use crate::target::on_vulkan;

const WGSL: &str = "
    struct Terms { factor: f32, range: vec2u }
    @group(1) @binding(0) var<storage, read_write> y: array<f32>;
    @group(0) @binding(7) var<storage, read> x: array<f32>;
    var<immediate> terms: Terms;
    override width = 32;
    @compute @workgroup_size(width) fn scale(@builtin(global_invocation_id) id: vec3u) {
        if id.x >= terms.range.x && id.x < terms.range.y { y[id.x] = terms.factor * x[id.x]; }
    }";

const GLSL: &str = "#version 450
    #define WIDTH 32
    layout(local_size_x = WIDTH) in;
    layout(binding = 2) readonly buffer X { float x[]; };
    layout(binding = 5) buffer Y { float y[]; };
    layout(push_constant) uniform Terms { float factor; uvec2 range; };
    void main() {
        uint i = gl_GlobalInvocationID.x;
        if (i >= range.x && i < range.y) y[i] = factor * x[i];
    }";

/// [`GLSL`], compiled to SPIR-V with no bounds checks.
fn spirv() -> Vec<u8> {
    use naga::valid::{Capabilities, ValidationFlags, Validator};
    let module = naga::front::glsl::Frontend::default()
        .parse(&naga::ShaderStage::Compute.into(), GLSL)
        .unwrap();
    let info =
        Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
    let options = naga::back::spv::Options { lang_version: (1, 3), ..Default::default() };
    naga::back::spv::write_vec(&module, &info, &options, None)
        .unwrap()
        .into_iter()
        .flat_map(u32::to_le_bytes)
        .collect()
}

/// A kernel with `body`, a writable array `x` of `element`, and workgroups of four invocations,
/// which `i` numbers.
fn wgsl(element: &str, body: &str) -> Source {
    let prefix = match element {
        "f16" => "enable f16;",
        "f64" => "enable wgpu_f64;",
        _ => "",
    };
    Source::wgsl(&format!(
        "{prefix} @group(0) @binding(0) var<storage, read_write> x: array<{element}>;
         @compute @workgroup_size(4) fn main(@builtin(local_invocation_index) i: u32) {{\n{body} }}"
    ))
}

#[test]
fn each_language_gives_the_same_layout_and_result() -> Result<()> {
    on_vulkan(|_, stream| {
        // SAFETY: the launch below keeps the kernel within its arrays.
        for source in [Source::wgsl(WGSL), Source::glsl(GLSL), unsafe { Source::spirv(&spirv()) }] {
            let kernel = stream.client().kernel(source)?;
            let arrays =
                [Access::Read, Access::ReadWrite].map(|access| Param::array(DType::F32, access));
            assert_eq!(
                kernel.params(),
                [&arrays[..], &[DType::F32, DType::U32, DType::U32].map(Param::Scalar)].concat()
            );
            let x = stream.put([3f32; 100], [100])?;
            let y = stream.zeros::<f32>([100])?;
            stream.launch(&kernel, 100, (&x, &y, 0.5f32, 1u32, 99u32))?;
            assert_eq!(y.to_vec::<f32>()?, [&[0.0][..], &[1.5; 98], &[0.0]].concat());
        }
        Ok(())
    })
}

#[test]
fn a_kernel_that_overruns_cannot_touch_its_neighbours() -> Result<()> {
    let overrun = "var seen = 0u;
        for (var at = -2000; at < 2000; at++) { seen |= x[at]; }
        for (var at = -2000; at < 2000; at++) { x[at] = seen | 1u; }";
    let glsl = "#version 450
        layout(local_size_x = 1) in; layout(binding = 0) buffer X { uint x[]; };
        void main() { for (int at = -2000; at < 2000; at++) x[at] = 1u; }";
    for source in [wgsl("u32", overrun), Source::glsl(glsl)] {
        // Only a fresh pool is sure to place the arrays side by side.
        on_vulkan(|_, stream| {
            let kernel = stream.client().kernel(source)?;
            let arrays = [(); 3].map(|()| stream.put([8u32; 64], [64]).unwrap());
            let [before, x, after] =
                arrays.each_ref().map(|it| it.export().unwrap().native_buffer().unwrap());
            assert_eq!(
                [(x.0, x.1 - 256), (x.0, x.1 + 256)],
                [before, after],
                "they are not neighbours"
            );
            for range in [0..3, 17..20, 32..32] {
                let slice = arrays[1].slice(range)?;
                stream.fill(&slice, 0u32)?;
                stream.launch(&kernel, 1, &slice)?;
            }
            let mut expected = [8u32; 64];
            [0, 1, 2, 17, 18, 19].into_iter().for_each(|index| expected[index] = 1);
            assert_eq!(
                arrays.each_ref().map(|it| it.to_vec::<u32>().unwrap()),
                [[8; 64], expected, [8; 64]]
            );
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn atomics_work_on_arrays_and_stay_within_them() -> Result<()> {
    on_vulkan(|_, stream| {
        let count = stream.client().kernel(wgsl("atomic<u32>", "atomicAdd(&x[i * i], 1u);"))?;
        let bins = stream.zeros::<u32>([16])?;
        stream.launch(&count, 4000, &bins.slice(..6)?)?;
        assert_eq!(bins.to_vec::<u32>()?, [[1000, 1000, 0, 0, 1000, 1000, 0, 0], [0; 8]].concat());
        assert_fails(stream.launch(&count, 4, &bins.slice(..0)?), InvalidArgument, "needs 4");
        Ok(())
    })
}

#[test]
fn long_and_deep_expressions_within_the_limits_compile() -> Result<()> {
    on_vulkan(|_, stream| {
        let chain = format!("1u{}", " + x[0]".repeat(90));
        let x = stream.put([1u32], [1])?;
        let nested = format!("x[i] = {}{chain}{};", "(".repeat(60), ")".repeat(60));
        stream.launch(&stream.client().kernel(wgsl("u32", &nested))?, 1, &x)?;
        assert_eq!(x.to_vec::<u32>()?, [91]);
        let glsl = |body: String| {
            let head = "#version 450\nlayout(local_size_x = 1) in; layout(binding = 0) buffer X { uint x; };";
            stream.client().kernel(Source::glsl(&format!("{head} void main() {{ {body} }}")))
        };
        let deep = format!("x = {}x{}{};", "(".repeat(120), " + 1u".repeat(4000), ")".repeat(120));
        stream.launch(&glsl(deep)?, 1, &x)?;
        assert_eq!(x.to_vec::<u32>()?, [4091]);
        Ok(())
    })
}

#[test]
fn more_argument_lists_than_the_descriptor_cache_holds_all_get_their_own() -> Result<()> {
    on_vulkan(|_, stream| {
        let mark = stream.client().kernel(wgsl("u32", "if i == 0 { x[0] += arrayLength(&x); }"))?;
        let rows = stream.zeros::<u32>([5000, 64])?;
        for index in (0..5000).chain(0..10) {
            stream.launch(&mark, 1, &rows.slice(index..=index)?)?;
        }
        let firsts = rows.to_vec::<u32>()?.into_iter().step_by(64);
        assert!(firsts.eq([128; 10].into_iter().chain([64; 4990])));
        Ok(())
    })
}

#[test]
fn arguments_may_overlap_only_where_they_are_bound_in_place() -> Result<()> {
    on_vulkan(|target, stream| {
        // SAFETY: each item reads and writes only its own element, so overlapping arguments cannot
        // race.
        let add = stream.client().kernel(unsafe { target.add().allow_overlap() })?;
        let x = stream.put([1u32; 4], [4])?;
        stream.launch(&add, 4, (&x, &x, &x))?;
        let tail = x.slice(1..)?;
        assert_fails(stream.launch(&add, 3, (&tail, &tail, &tail)), Unsupported, "cannot overlap");
        assert_eq!(x.to_vec::<u32>()?, [2; 4]);
        Ok(())
    })
}

#[test]
fn a_slice_at_any_element_offset_is_an_argument() -> Result<()> {
    on_vulkan(|target, stream| {
        let add = stream.client().kernel(target.add())?;
        let x = stream.put(ramp(0, 100_100), [100_100])?;
        let out = stream.zeros::<u32>([100_100])?;
        let mut expected = vec![0; 100_100];
        for (start, len) in (0..70).map(|start| (start, 9)).chain([(77, 100_000)]) {
            let part = |array: &ebbtide::Array, start| array.slice(start..start + len);
            stream.launch(&add, len, (&part(&x, start)?, &part(&x, 1)?, &part(&out, start)?))?;
            (0..len).for_each(|index| expected[start + index] = (start + 2 * index + 1) as u32);
        }
        assert!(out.to_vec::<u32>()? == expected);
        Ok(())
    })
}

#[test]
fn halves_wide_numbers_and_subgroups_work_on_lavapipe() -> Result<()> {
    on_vulkan(|_, stream| {
        let run = |source, x: ebbtide::Array| {
            stream.launch(&stream.client().kernel(source)?, 4, &x).map(|_| x)
        };
        assert_fails(stream.client().kernel(wgsl("u32", "x[u64(i)] = 1;")), Compile, "32 bits");
        let halves = run(wgsl("f16", "x[i] *= 1.5h;"), stream.put([F16::from_f32(3.0); 3], [3])?)?;
        assert_eq!(halves.to_vec::<F16>()?, [F16::from_f32(4.5); 3]);
        assert_eq!(
            run(wgsl("f64", "x[i] += 1.0lf;"), stream.put([1e15f64], [1])?)?.to_vec::<f64>()?,
            [1e15 + 1.0]
        );
        assert_eq!(
            run(wgsl("u64", "x[i] <<= 40u;"), stream.put([3u64], [1])?)?.to_vec::<u64>()?,
            [3 << 40]
        );
        assert_eq!(
            run(wgsl("u32", "x[i] = subgroupAdd(i);"), stream.zeros::<u32>([4])?)?
                .to_vec::<u32>()?,
            [6; 4]
        );
        Ok(())
    })
}

#[test]
fn a_grid_can_have_several_axes_and_its_limits_are_stated() -> Result<()> {
    on_vulkan(|target, stream| {
        let tiles = stream.client().kernel(Source::wgsl(
            "@group(0) @binding(0) var<storage, read_write> x: array<u32, 24>;
             @compute @workgroup_size(2, 2) fn tiles(@builtin(global_invocation_id) id: vec3u) {
                 x[6 * id.y + id.x] = 6 * id.y + id.x;
             }",
        ))?;
        let x = stream.empty::<u32>([24])?;
        stream.launch(&tiles, Grid::Groups([3, 2, 1]), &x)?;
        assert_eq!(x.to_vec::<u32>()?, ramp(0, 24));
        assert_fails(stream.launch(&tiles, 24, &x), InvalidArgument, "2×2×1");
        assert_fails(
            stream.launch(&tiles, Grid::Groups([1; 3]), &x.slice(1..)?),
            InvalidArgument,
            "92 bytes, and needs 96",
        );
        assert_fails(
            stream.launch(&tiles, Grid::Groups([1, u32::MAX, 1]), &x),
            LimitExceeded,
            "allows 65535",
        );
        let increase = stream.client().kernel(target.increase())?;
        assert_fails(stream.launch(&increase, usize::MAX, (&x, 1u32)), LimitExceeded, "workgroups");
        stream.synchronize()
    })
}

#[test]
fn a_binding_past_the_limit_is_refused_on_lavapipe() -> Result<()> {
    on_vulkan(|target, stream| {
        let increase = stream.client().kernel(target.increase())?;
        let huge = stream.empty::<u32>([(1 << 28) + 1])?;
        assert_fails(stream.launch(&increase, 1, (&huge, 1u32)), LimitExceeded, "binds at most");
        stream.synchronize()
    })
}

#[test]
fn a_bad_shader_is_explained() -> Result<()> {
    on_vulkan(|_, stream| {
        let entry = |name: &str, size| format!("@compute @workgroup_size({size}) fn {name}() {{}}");
        let using = |global: &str, usage: &str| {
            Source::wgsl(&format!("{global} @compute @workgroup_size(1) fn f() {{ {usage}; }}"))
        };
        let with = |global| using(global, "_ = g");
        let calls =
            (1..40).map(|n| format!("fn f{n}() {{ f{0}(); f{0}(); }}", n - 1)).collect::<String>();
        // SAFETY: the modules made with this are invalid, and are refused before they reach Vulkan.
        let binary = |bytes: &[u8]| unsafe { Source::spirv(bytes) };
        let doubling = (0..40).map(|n| format!("#define M{n} M{0} M{0}\n", n + 1));
        let macros = doubling.collect::<String>() + "M0";
        let cases = [
            (wgsl("u32", "x[i] = oops;"), Compile, "3 │ x[i] = oops;"),
            (wgsl("u32", "x[i] = 1.5f;"), Compile, "x[i] = 1.5f;"),
            (Source::glsl(&GLSL.replace("factor * x", "oops * x")), Compile, "9 │"),
            (Source::wgsl(""), Compile, "0 compute entry points"),
            (Source::wgsl(&(entry("f", 1) + &entry("g", 1))), Compile, r#"["f", "g"]"#),
            (Source::wgsl(&entry("f", 1)).entry("h"), Compile, r#"["f"]"#),
            (Source::wgsl(&entry("f", 4096)), LimitExceeded, "4096"),
            (with("override g: u32;"), Compile, "needs a default"),
            (
                using("var<workgroup> g: array<u32, 100000>;", "g[0] = 1"),
                LimitExceeded,
                "workgroup memory",
            ),
            (
                with("@group(0) @binding(0) var g: texture_2d<f32>;"),
                Unsupported,
                "neither a buffer",
            ),
            (binary(b"not SPIR-V"), Compile, "SPIR-V"),
            (binary(&spirv()[..200]), Compile, ""),
            (
                Source::closure("f", |_: std::ops::Range<usize>| ()),
                Unsupported,
                "not a Rust closure",
            ),
            (Source::wgsl(&" ".repeat(2 << 20)), LimitExceeded, "1048576"),
            (Source::glsl(&"(".repeat(100_000)), LimitExceeded, "nests"),
            (Source::glsl(&"(/*)*/".repeat(100_000)), LimitExceeded, "nests"),
            (Source::glsl(&"(/*//*/".repeat(100_000)), LimitExceeded, "nests"),
            (
                wgsl("u32", &format!("x[i] = i{};", "+ i".repeat(100_000))),
                LimitExceeded,
                "operators",
            ),
            (Source::glsl(&"if (true) ".repeat(100_000)), LimitExceeded, "branches"),
            (Source::glsl(&macros), LimitExceeded, "macros"),
            (Source::glsl("#define D(x) x x"), Unsupported, "`D` has parameters"),
            (
                Source::glsl(&format!("#define L (((\n#define R )))\n{}", "L ".repeat(99))),
                LimitExceeded,
                "nests",
            ),
            (Source::glsl(&"(\n#if 0\n)\n#endif\n".repeat(999)), LimitExceeded, "nests"),
            (
                wgsl("u32", &format!("x[i] = i{};", "+max(i,i)".repeat(9999))),
                LimitExceeded,
                "operators",
            ),
            (
                wgsl("u32", "var a: array<u32, 100000000>; x[i] = a[i];"),
                LimitExceeded,
                "local data",
            ),
            (using(&format!("fn f0() {{}} {calls}"), "f39()"), LimitExceeded, "inlines"),
        ];
        cases.into_iter().for_each(|(source, kind, text)| {
            assert_fails(stream.client().kernel(source), kind, text)
        });
        Ok(())
    })
}
