//! What WGSL and checked GLSL can express: constants, uniforms, workgroup memory and subgroups.

use ebbtide::ErrorKind::{Compile, InvalidArgument};
use ebbtide::{
    Access, Arg, CompileCache, DType, F16, Graph, LoadOptions, Param, Result, Source, Stream,
    Topology,
};
use ebbtide_testkit::assert_fails;
use ebbtide_testkit::conformance::ramp;

use crate::devices::{on_device_without, on_plain_device};

const OUT: &str = "@group(0) @binding(0) var<storage, read_write> out: array<u32>;";

/// A kernel with the array `out` and with `globals`, in which `i` numbers a workgroup's four
/// invocations.
fn wgsl(directives: &str, globals: &str, body: &str) -> Source {
    Source::wgsl(&format!(
        "{directives} {OUT} {globals}
         @compute @workgroup_size(4) fn main(@builtin(local_invocation_index) i: u32) {{ {body} }}"
    ))
}

/// Runs one workgroup of `source` on an array of `len` zeros and on `args`, and returns the array.
fn run(stream: &Stream, source: Source, len: usize, args: &[Arg<'_>]) -> Result<Vec<u32>> {
    let out = stream.zeros::<u32>([len])?;
    let args = [&[Arg::from(&out)], args].concat();
    stream.launch(&stream.client().kernel(source)?, 1, &args[..])?;
    out.to_vec()
}

fn with_overrides() -> Source {
    Source::wgsl(&format!(
        "{OUT} override width: u32; @id(7) override scale = 1.0; override negate = false;
         var<workgroup> tile: array<u32, width>;
         @compute @workgroup_size(width) fn main(@builtin(local_invocation_index) i: u32) {{
             tile[i] = u32(select(scale, -scale, negate) * f32(i));
             workgroupBarrier();
             out[i] = tile[width - 1 - i];
         }}"
    ))
}

#[test]
fn a_barrier_of_glsl_spans_the_workgroup_whose_size_is_a_constant() -> Result<()> {
    const REVERSE: &str = "#version 450
        layout(local_size_x = 128) in;
        layout(binding = 0) buffer Out { uint y[]; };
        shared uint tile[128];
        void main() {
            uint i = gl_LocalInvocationID.x;
            tile[i] = i;
            barrier();
            y[i] = tile[gl_WorkGroupSize.x - 1 - i];
        }";
    on_plain_device(|stream| {
        assert_eq!(run(stream, Source::glsl(REVERSE), 128, &[])?, Vec::from_iter((0..128).rev()));
        Ok(())
    })
}

#[test]
fn constants_are_set_by_name_or_by_id() -> Result<()> {
    const GLSL: &str = "#version 450
        layout(local_size_x = 1) in;
        layout(constant_id = 3) const uint first = 5;
        layout(binding = 0) buffer Out { uint y[]; };
        void main() { y[0] = first; }";
    on_plain_device(|stream| {
        let run = |source| run(stream, source, 4, &[]);
        let three = || with_overrides().constant("width", 3);
        assert_eq!(run(three())?, [2, 1, 0, 0]);
        assert_eq!(run(three().constant(7, 2.5))?, [5, 2, 0, 0]);
        assert_eq!(run(three().constant("scale", -3).constant("negate", true))?, [6, 3, 0, 0]);
        assert_eq!(run(Source::glsl(GLSL))?[0], 5);
        assert_eq!(run(Source::glsl(GLSL).constant("first", 8))?[0], 8);
        assert_eq!(run(Source::glsl(GLSL).constant(3, 9u8))?[0], 9);
        Ok(())
    })
}

#[test]
fn a_constant_that_does_not_fit_is_explained() -> Result<()> {
    on_plain_device(|stream| {
        let width = |value: i64| with_overrides().constant("width", value);
        for (source, kind, text) in [
            (with_overrides(), Compile, "`width` needs a default"),
            (width(0), Compile, "constants"),
            (width(-1), InvalidArgument, "`width` is uint32, and cannot be -1"),
            (width(1 << 32), InvalidArgument, "cannot be 4294967296"),
            (with_overrides().constant("width", 2.0), InvalidArgument, "cannot be 2.0"),
            (width(1).constant("negate", 2), InvalidArgument, "is bool"),
            (width(1).constant(7, 1e300), InvalidArgument, "`scale` (id 7) is float32"),
            (width(1).constant(7, f32::NAN), InvalidArgument, "finite"),
            (width(1).constant(7, 1).constant("scale", 1), InvalidArgument, "by name and by id"),
            (width(1).constant("hight", 1), InvalidArgument, "no constant `hight` to set; it has"),
            (
                Source::closure("f", |_: std::ops::Range<usize>| ()).constant(0, 1),
                InvalidArgument,
                "has no constants",
            ),
        ] {
            assert_fails(stream.client().kernel(source), kind, text);
        }
        Ok(())
    })
}

#[test]
fn constants_tell_sources_apart_in_a_batch_in_the_cache_and_in_a_stored_graph() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let cache = CompileCache::new(folder.path(), 1 << 30);
    let topology = Topology::new("vulkan", "vulkan1.2")?.with_compile_cache(cache);
    on_plain_device(|stream| {
        for scales in [[1, 2], [3, 1]] {
            let mut graph = Graph::new("scaled");
            for scale in scales {
                let out = graph.temporary::<u32>([2])?;
                graph.launch(with_overrides().constant("width", 2).constant(7, scale), 1, &out);
                graph.result(&out);
            }
            let bytes = topology.compile(&graph)?.serialize()?;
            // SAFETY: the bytes were compiled from WGSL, which is safe.
            let loaded =
                unsafe { stream.client().deserialize_executable(&bytes, LoadOptions::new()) }?;
            for (out, scale) in stream.execute(&loaded, &[])?.outputs.iter().zip(scales) {
                assert_eq!(out.to_vec::<u32>()?, [scale, 0]);
            }
        }
        Ok(())
    })
}

#[test]
fn a_uniform_takes_the_components_of_its_arrays_and_matrices_in_order() -> Result<()> {
    let globals = "struct Row { first: u32, rest: vec2u }
        struct All { wide: mat3x2f, @align(16) rows: array<Row, 2>, tall: mat2x3f }
        @group(0) @binding(1) var<uniform> all_of: All;";
    let body = "if i > 0 { return; }
        for (var at = 0; at < 6; at++) {
            out[at] = u32(all_of.wide[at / 2][at % 2]);
            let row = all_of.rows[at / 3];
            out[6 + at] = vec3(row.first, row.rest)[at % 3];
            out[12 + at] = u32(all_of.tall[at / 3][at % 3]);
        }";
    on_plain_device(|stream| {
        let arg =
            |it: u32| if (6..12).contains(&it) { Arg::from(it) } else { Arg::from(it as f32) };
        let args: Vec<_> = (0..18).map(arg).collect();
        assert_eq!(run(stream, wgsl("", globals, body), 18, &args)?, ramp(0, 18));
        Ok(())
    })
}

#[test]
fn a_large_uniform_takes_an_array_at_any_offset() -> Result<()> {
    let globals = "@group(0) @binding(1) var<uniform> table: array<vec4u, 100>;";
    let source = || wgsl("", globals, "out[i] = table[98 + i].w;");
    on_plain_device(|stream| {
        let params = stream.client().kernel(source())?.params().to_vec();
        assert_eq!(params[1..], [Param::array(DType::U32, Access::Read)]);
        let values = stream.put(ramp(0, 500), [500])?;
        let from = |start: usize| run(stream, source(), 4, &[(&values.slice(start..)?).into()]);
        assert_eq!(from(0)?, [395, 399, 0, 0]);
        assert_eq!(from(1)?, [396, 400, 0, 0]);
        assert_fails(from(101), InvalidArgument, "1596 bytes, and needs 1600");
        Ok(())
    })
}

#[test]
fn workgroup_memory_starts_as_zeros_with_and_without_the_help_of_the_device() -> Result<()> {
    // The struct is in both kinds of memory, and is copied whole in both directions.
    const SWAP: &str = "
        struct Item { key: u32, values: array<u32, 3> }
        @group(0) @binding(0) var<storage, read_write> items: array<Item>;
        var<workgroup> tile: array<Item, 4>;
        @compute @workgroup_size(4) fn swap(
            @builtin(global_invocation_id) id: vec3u,
            @builtin(local_invocation_index) i: u32,
        ) {
            let stale = tile[i].key + tile[i].values[2];
            tile[i] = items[id.x];
            workgroupBarrier();
            items[id.x] = tile[3 - i];
            items[id.x].key += stale;
        }";
    let check = |stream: &Stream| {
        let items = stream.put(ramp(1, 4096), [4096])?;
        stream.launch(&stream.client().kernel(Source::wgsl(SWAP))?, 1024, &items)?;
        assert!(items.to_vec::<u32>()?.into_iter().eq((0..4096).map(|it| 1 + (it ^ 12))));
        Ok(())
    };
    on_plain_device(check)?;
    on_device_without("shaderZeroInitializeWorkgroupMemory", check)
}

#[test]
fn the_directive_and_the_barrier_of_subgroups_work() -> Result<()> {
    on_plain_device(|stream| {
        let tile = "var<workgroup> tile: array<u32, 4>;";
        let body = "tile[i] = i + 1; subgroupBarrier(); out[i] = tile[3 - i];";
        assert_eq!(run(stream, wgsl("enable subgroups;", tile, body), 4, &[])?, [4, 3, 2, 1]);
        let wrong = wgsl("enable subgroups;", "", "subgroups = 1;");
        assert_fails(stream.client().kernel(wrong), Compile, "identifier: `subgroups`");
        Ok(())
    })
}

#[test]
fn a_half_can_be_a_push_constant_on_lavapipe() -> Result<()> {
    on_plain_device(|stream| {
        let source = wgsl("enable f16;", "var<immediate> k: f16;", "out[i] = u32(k);");
        assert_eq!(run(stream, source, 1, &[F16::from_f32(6.0).into()])?, [6]);
        Ok(())
    })
}

#[test]
fn a_shader_needs_only_the_features_that_it_uses() -> Result<()> {
    for (feature, body) in [
        ("shaderInt64", "out[i] = u32(u64(out[0]) << 3u);"),
        ("the subgroup operations SHUFFLE", "out[i] = subgroupShuffle(i, 1u);"),
        ("subgroups", "subgroupBarrier();"),
    ] {
        on_device_without(feature, |stream| {
            let refusal = format!("needs {feature}, which");
            assert_fails(stream.client().kernel(wgsl("", "", body)), Compile, &refusal);
            Ok(())
        })?;
    }
    on_device_without("shaderIntegerDotProduct", |stream| {
        let source = wgsl("", "", "out[i] = dot4U8Packed(i + 0x100, 0x302u);");
        assert_eq!(run(stream, source, 4, &[])?, [3, 5, 7, 9]);
        Ok(())
    })
}

#[test]
fn a_refusal_of_glsl_names_its_language_and_the_other_route() -> Result<()> {
    on_plain_device(|stream| {
        for (qualifier, body) in [("writeonly", "y[0] = 1;"), ("", "atomicAdd(y[0], 1u);")] {
            let code = format!(
                "#version 450\nlayout(local_size_x = 1) in;
                 layout(binding = 0) {qualifier} buffer Y {{ uint y[]; }}; void main() {{ {body} }}"
            );
            let refusal = stream.client().kernel(Source::glsl(&code)).unwrap_err().to_string();
            assert!(refusal.contains("glsl:") && !refusal.contains("wgsl"), "{refusal}");
            assert!(refusal.contains("Source::unchecked_glsl"), "{refusal}");
        }
        Ok(())
    })
}
