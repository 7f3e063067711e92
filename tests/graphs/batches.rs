//! Compiling many kernels at once, for a graph or for `Client::kernels`.

use std::ops::Range;
use std::path::PathBuf;
use std::{env, fs, thread};

use ebbtide::ErrorKind::{Compile, Interrupted, Unsupported};
use ebbtide::{
    Client, CompileCache, Executable, Graph, Kernel, LoadOptions, Result, Source, Topology,
};
use ebbtide_program::compile_kernels;
use ebbtide_runtime_core::kernel::{self, Code};
use ebbtide_testkit::{alone, assert_fails};

use crate::cpu;

/// C code whose entry, `f`, writes `value`. `before` is at the top level.
fn code(before: &str, value: impl std::fmt::Display) -> String {
    format!(
        "#include <math.h>\n#include <stddef.h>\n{before}\n\
         void f(size_t begin, size_t end, int *out) {{ *out = {value}; }}"
    )
}

fn source(before: &str, value: impl std::fmt::Display) -> Source {
    // SAFETY: each launch has one item, and an array with the one element that the kernel writes.
    unsafe { Source::c(&code(before, value)) }.entry("f")
}

fn numbered(numbers: Range<i32>) -> impl Iterator<Item = Source> {
    numbers.map(|number| source("", number))
}

/// Launches each of `kernels`, and returns what they wrote.
fn results(client: &Client, kernels: &[Kernel]) -> Result<Vec<i32>> {
    let out = client.zeros::<i32>([kernels.len()])?;
    for (index, kernel) in kernels.iter().enumerate() {
        client.current_stream()?.launch(kernel, 1, &out.slice(index..=index)?)?;
    }
    out.to_vec()
}

/// A graph with a result for each of `kernels`.
fn graph_of(kernels: impl IntoIterator<Item = impl Into<ebbtide::GraphKernel>>) -> Result<Graph> {
    let mut graph = Graph::new("batch");
    for kernel in kernels {
        let out = graph.temporary::<i32>([])?;
        graph.launch(kernel, 1, &out);
        graph.result(&out);
    }
    Ok(graph)
}

fn outputs(client: &Client, executable: &Executable) -> Result<Vec<i32>> {
    let outputs = client.load(executable, LoadOptions::new())?.execute(&[])?.outputs;
    outputs.iter().map(|output| Ok(output.to_vec::<i32>()?[0])).collect()
}

/// A script that stands for the C compiler, and notes each of its runs.
struct Wrapper(PathBuf);

impl Wrapper {
    /// Runs `test` in a process that has the wrapper as its compiler, and an empty cache.
    fn with(test: impl FnOnce(&Client, &Self) -> Result<()>) {
        let folder = tempfile::tempdir().unwrap();
        let [cache, script] = ["cache", "cc.sh"].map(|it| folder.path().join(it));
        let variables = [
            ("EBBTIDE_CACHE_DIR", cache.to_str().unwrap()),
            ("EBBTIDE_CACHE_SIZE", ""),
            // With more folders of headers, a build is followed by another run of the preprocessor.
            ("CPATH", ""),
            ("C_INCLUDE_PATH", ""),
            ("CC", &format!("sh {}", script.display())),
            ("REAL_CC", &env::var("CC").unwrap_or("cc".to_owned())),
        ];
        alone(&variables, || {
            let cache = PathBuf::from(env::var("EBBTIDE_CACHE_DIR").unwrap());
            let wrapper = Self(cache.parent().unwrap().to_owned());
            wrapper.install("");
            test(&cpu()?, &wrapper)
        });
    }

    /// Replaces the script with one that runs the shell command `before_build` before each build.
    fn install(&self, before_build: &str) {
        let log = self.0.join("runs");
        let script = format!(
            "case \"$*\" in *-shared*) printf b >> {log:?}; {before_build}\n;; \
             *) printf p >> {log:?};; esac; exec $REAL_CC \"$@\""
        );
        fs::write(self.0.join("cc.sh"), script).unwrap();
    }

    /// How many builds, and how many other runs, there have been since the last call.
    fn take_runs(&self) -> (usize, usize) {
        let log = fs::read_to_string(self.0.join("runs")).unwrap_or_default();
        fs::write(self.0.join("runs"), "").unwrap();
        (log.matches('b').count(), log.matches('p').count())
    }
}

#[test]
fn one_kernel_takes_two_runs_of_the_compiler_and_a_cache_hit_takes_one() {
    Wrapper::with(|client, wrapper| {
        for expected in [(1, 1), (0, 1)] {
            let kernel = client.kernel(source("#if 1\n#endif", 7))?;
            assert_eq!((results(client, &[kernel])?, wrapper.take_runs()), (vec![7], expected));
        }
        Ok(())
    });
}

#[test]
fn kernels_that_were_printed_from_the_ir_are_merged() {
    use ebbtide_kernel::{Builder, DType, Launch, Target};

    Wrapper::with(|client, wrapper| {
        let print = |number: i32| {
            let b = Builder::new(Target::C, Launch::Items(1));
            let out = b.output(DType::I32, 1);
            let angle = out.load(0).count_ones().convert(DType::F64);
            out.store(0, (angle.cos().sqrt() * number).floor().convert(DType::I32));
            let printed = b.finish()?.source("same name")?;
            // SAFETY: each launch has an array of one element, and the flags are the printer's.
            Ok(unsafe {
                printed.flags.iter().fold(Source::from_code(printed.code), |sum, it| sum.flag(it))
            })
        };
        let kernels = client.kernels((0..7).map(print).collect::<Result<Vec<_>>>()?)?;
        assert_eq!(results(client, &kernels)?, [0, 1, 2, 3, 4, 5, 6]);
        assert_eq!(wrapper.take_runs(), (1, 1));
        Ok(())
    });
}

#[test]
fn a_graph_takes_one_build_for_each_core_until_a_source_flag_or_compiler_changes() {
    Wrapper::with(|client, wrapper| {
        let libraries = thread::available_parallelism().unwrap().get().min(2);
        let compile = |last: i32, flag: &str| {
            let sources = (0..7).chain([last]).map(|number| {
                // SAFETY: the flag only defines a macro.
                unsafe { source("", format!("BASE + {number}")).flag(flag) }
            });
            let outputs = outputs(client, &client.compile(&graph_of(sources)?)?)?;
            Ok((outputs[0], outputs[7], wrapper.take_runs()))
        };
        assert_eq!(compile(7, "-DBASE=10")?, (10, 17, (libraries, 1)));
        assert_eq!(compile(7, "-DBASE=10")?, (10, 17, (0, 1)));
        assert_eq!(compile(8, "-DBASE=10")?, (10, 18, (1, 1)));
        assert_eq!(compile(7, "-DBASE=20")?, (20, 27, (libraries, 1)));
        wrapper.install(": another compiler");
        assert_eq!(compile(7, "-DBASE=10")?, (10, 17, (libraries, 1)));
        Ok(())
    });
}

#[test]
fn equal_sources_are_compiled_once_even_with_no_cache() {
    Wrapper::with(|client, wrapper| {
        client.set_compile_cache(CompileCache::off())?;
        let kernels = client.kernels((0..20).map(|_| source("#include <assert.h>", 3)))?;
        assert_eq!((results(client, &kernels)?, wrapper.take_runs()), (vec![3; 20], (1, 0)));
        Ok(())
    });
}

#[test]
fn a_library_is_not_cached_if_a_header_changed_while_it_was_built() {
    Wrapper::with(|client, wrapper| {
        let header = wrapper.0.join("value.h");
        let next = wrapper.0.join("next.h");
        wrapper.install(&format!("test -e {next:?} && mv {next:?} {header:?}"));
        fs::write(&next, "#define VALUE 2").unwrap();
        for expected in [2, 1] {
            fs::write(&header, "#define VALUE 1").unwrap();
            let kernel = client.kernel(source(&format!("#include {header:?}"), "VALUE"))?;
            assert_eq!(results(client, &[kernel])?, [expected]);
        }
        Ok(())
    });
}

#[test]
fn merged_sources_may_use_the_same_names_for_different_things() {
    Wrapper::with(|client, wrapper| {
        let sources = (1..4).map(|number| {
            let before = format!(
                "#define SCALE {number}
                typedef struct pair {{ char bytes[{number}]; }} pair;
                enum {{ CHOICE = {number} }};
                int calls;
                static const int table[] = {{ {number} }};
                int helper(void) {{ return ++calls * table[0]; }}"
            );
            source(&before, "SCALE + 10 * sizeof(pair) + 100 * CHOICE + 1000 * helper()")
        });
        let kernels = client.kernels(sources)?;
        assert_eq!(wrapper.take_runs(), (1, 1));
        assert_eq!(kernels[2].name(), "f");
        assert_eq!(results(client, &kernels)?, [1111, 2222, 3333]);
        Ok(())
    });
}

#[test]
fn what_one_source_does_to_the_language_or_a_header_reaches_no_other() -> Result<()> {
    let client = cpu()?;
    let cases = [
        ("#pragma pack(1)", "1", 1),
        ("struct padded { char a; int b; };", "sizeof(struct padded)", 8),
        ("#undef M_PI\n#define M_PI 4", "M_PI", 4),
        ("", "M_PI", 3),
        ("#define cbrt(x) 7", "cbrt(8)", 7),
        ("double cbrt(double x) { return 5; }", "5", 5),
        ("volatile double eight = 8;", "cbrt(eight)", 2),
        ("#define SEEN 1", "SEEN", 1),
        ("#ifndef SEEN\n#define SEEN 6\n#endif", "SEEN", 6),
        ("#define TEXT(x) #x", "sizeof TEXT(own)", 4),
        ("", "sizeof __func__", 2),
        ("", "__LINE__", 4),
        ("int abs(int);", "abs(-9)", 9),
    ];
    let kernels = client.kernels(cases.map(|(before, value, _)| source(before, value)))?;
    assert_eq!(results(&client, &kernels)?, cases.map(|(_, _, expected)| expected));
    Ok(())
}

#[test]
fn a_source_cannot_use_what_only_another_defines() -> Result<()> {
    let client = cpu()?;
    let defines = "#define MACRO 1\nint variable;\nint function(void) { return 1; }";
    for (before, value, text) in [
        ("", "MACRO", "MACRO"),
        ("", "variable", "variable"),
        ("int function(void);", "function()", "undefined reference to `function'"),
    ] {
        let batch = client.kernels([source(defines, 1), source(before, value)]);
        assert_fails(batch.clone(), Compile, "source 1: the C compiler failed");
        assert_fails(batch, Compile, text);
    }
    Ok(())
}

#[test]
fn an_error_names_its_source_and_the_others_still_compile() -> Result<()> {
    let client = cpu()?;
    let with_bad = || numbered(0..3).chain([source("", "oops")]).chain(numbered(4..6));
    assert_fails(client.kernels(with_bad()), Compile, "source 3: the C compiler failed");
    assert_fails(client.compile(&graph_of(with_bad())?), Compile, "node 3");
    let error = client.kernels(with_bad()).unwrap_err().to_string();
    assert!(error.contains("kernel.c:4:") && !error.contains("ebbtide_"), "{error}");
    let foreign = numbered(0..2).chain([Source::wgsl("")]);
    assert_fails(client.kernels(foreign), Unsupported, "source 2: the cpu backend runs");

    let sources = ["1", "{", "oops", "4"].map(|it| kernel::Source::new(Code::C(code("", it))));
    let target = client.compile(&Graph::new("empty"))?.target().to_owned();
    let compiler = ebbtide_backend_cpu::compiler_for(&target)?;
    // SAFETY: the sources have no flags.
    let compiled =
        unsafe { compile_kernels(&*compiler, &sources.each_ref(), &CompileCache::off()) };
    assert!(compiled?.iter().map(Result::is_ok).eq([true, false, false, true]));
    Ok(())
}

#[test]
fn a_batch_may_be_empty_mixed_or_interrupted() -> Result<()> {
    let client = cpu()?;
    assert!(client.kernels([])?.is_empty());
    let closure = Source::closure("nine", |_: Range<usize>, out: &mut [i32]| out[0] = 9);
    let mut kernels = client.kernels(numbered(0..2).chain([closure]).chain(numbered(1..3)))?;
    // The library stays loaded while any of its kernels is alive.
    kernels.remove(0);
    assert_eq!(results(&client, &kernels)?, [1, 9, 1, 2]);
    let interrupted = ebbtide::interruptible(|| true, || client.kernels(numbered(0..9)));
    assert_fails(interrupted, Interrupted, "");
    Ok(())
}

#[test]
fn a_stored_graph_holds_its_library_once() -> Result<()> {
    let client = cpu()?;
    let one = client.compile(&graph_of(numbered(0..1))?)?;
    let loaded = client.kernels(numbered(0..7))?;
    let topology = Topology::new("cpu", one.target())?;
    for (executable, expected) in [
        (
            topology.compile(&graph_of(numbered(0..7).chain(numbered(2..3)))?)?,
            vec![0, 1, 2, 3, 4, 5, 6, 2],
        ),
        (client.compile(&graph_of([&loaded[5], &loaded[3]])?)?, vec![5, 3]),
    ] {
        let file = executable.serialize()?;
        // These bytes begin the table of parameters, of which each library has one.
        assert_eq!(file.windows(14).filter(|it| it == b"ebbtide:params").count(), 1);
        assert!(executable.code_size() < 2 * one.code_size());
        // SAFETY: the file was made just now.
        let stored = unsafe { Executable::deserialize(&file) }?;
        assert_eq!((outputs(&client, &stored)?, stored.serialize()?), (expected, file));
    }
    Ok(())
}

#[test]
fn shaders_compile_as_a_batch_and_equal_ones_are_stored_once() -> Result<()> {
    let shader = |value: &str| {
        Source::wgsl(&format!(
            "@group(0) @binding(0) var<storage, read_write> out: i32;
             @compute @workgroup_size(1) fn main() {{ out = {value}; }}"
        ))
    };
    let topology = Topology::new("vulkan", "vulkan1.2")?.with_compile_cache(CompileCache::off());
    let compile =
        |values: &[&str]| topology.compile(&graph_of(values.iter().map(|it| shader(it)))?);
    let one = compile(&["1"])?.code_size();
    assert_eq!(compile(&["1", "2", "1", "3", "2"])?.code_size(), 3 * one);
    assert_fails(compile(&["1", "2", "oops", "4"]), Compile, "node 2");
    Ok(())
}
