//! The route through the machine's compiler of GLSL.

use std::fs;

use ebbtide::ErrorKind::{Compile, LimitExceeded, Unavailable};
use ebbtide::{CompileCache, Graph, LoadOptions, Result, Source, Topology};
use ebbtide_testkit::{alone, assert_fails};

use crate::devices::on_plain_device;
use crate::{Y, glsl, glsl_text, run};

fn unchecked(text: &str) -> Source {
    // SAFETY: the tests launch their shaders only on arrays that are long enough.
    unsafe { Source::unchecked_glsl(text) }
}

/// Checks that the compiler in force builds ordinary GLSL, and that its errors name `program`.
fn check_compiler(program: &str) -> Result<()> {
    on_plain_device(|stream| {
        let written = "layout(binding = 0) writeonly buffer Y { uint y[]; }; shared uint s[4];";
        let body = "s[i] = i; memoryBarrierShared(); barrier(); y[i] = s[3 - i];";
        assert_eq!(run(stream, glsl(&[], written, body), 4, &[])?, [3, 2, 1, 0]);

        let text = glsl_text(
            &[],
            &format!("#define TWICE(x) \\\n (2 * x)\n{Y}"),
            "atomicAdd(y[0], TWICE(K));",
        );
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        // SAFETY: the flag only defines a number.
        assert_eq!(run(stream, unsafe { unchecked(&saved).flag("-DK=5u") }, 1, &[])?, [40]);

        let refusal = stream.client().kernel(glsl(&[], Y, "oops = 1;")).unwrap_err();
        let message = refusal.to_string();
        assert_eq!(refusal.kind(), Compile);
        for part in [program, "GLSL", "shader.comp:4", "oops"] {
            assert!(message.contains(part), "{message}");
        }
        assert_fails(stream.client().kernel(unchecked("")), Compile, "refused the GLSL");
        let huge = unchecked(&" ".repeat(17 << 20));
        assert_fails(stream.client().kernel(huge), LimitExceeded, "16777216");
        Ok(())
    })
}

#[test]
fn glslc_builds_what_naga_refuses() {
    alone(&[("EBBTIDE_GLSLC", "")], || check_compiler("glslc"));
}

#[test]
fn glslang_builds_what_naga_refuses() {
    alone(&[("EBBTIDE_GLSLC", "glslangValidator")], || check_compiler("glslangValidator"));
}

#[test]
fn a_missing_compiler_is_named() {
    alone(&[("EBBTIDE_GLSLC", ""), ("PATH", "/no/such/folder")], || {
        on_plain_device(|stream| {
            let loaded = stream.client().kernel(glsl(&[], Y, ""));
            assert_fails(loaded, Unavailable, "glslc or glslangValidator");
            Ok(())
        })
    });
}

#[test]
fn the_cache_notices_a_changed_include_and_a_changed_constant() -> Result<()> {
    let [includes, cached] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let cache = CompileCache::new(cached.path(), 1 << 30);
    let topology = Topology::new("vulkan", "vulkan1.2")?.with_compile_cache(cache);
    let globals = format!("#include \"base.glsl\"\nlayout(constant_id = 1) const uint k = 0; {Y}");
    on_plain_device(|stream| {
        let mut sizes = Vec::new();
        for (base, k) in [(10, 1), (10, 1), (20, 1), (20, 2)] {
            fs::write(includes.path().join("base.glsl"), format!("#define BASE {base}\n")).unwrap();
            let source = glsl(&[], &globals, "y[i] = BASE + k;").constant("k", k);
            // SAFETY: the flag only adds a folder of includes.
            let source = unsafe { source.flag(&format!("-I{}", includes.path().display())) };
            let mut graph = Graph::new("included");
            let y = graph.temporary::<u32>([4])?;
            graph.launch(source, 4, &y);
            graph.result(&y);
            let bytes = topology.compile(&graph)?.serialize()?;
            // SAFETY: the graph's only launch stays within its array.
            let loaded =
                unsafe { stream.client().deserialize_executable(&bytes, LoadOptions::new()) }?;
            assert_eq!(stream.execute(&loaded, &[])?.outputs[0].to_vec::<u32>()?, [base + k; 4]);
            sizes.push(count_files(cached.path()));
        }
        let added: Vec<_> = sizes.windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert_eq!(added, [0, 1, 1]);
        Ok(())
    })
}

fn count_files(folder: &std::path::Path) -> usize {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| if path.is_dir() { count_files(&path) } else { 1 }).sum()
}
