//! Tests of the CPU backend's kernels: Rust closures, C functions and C source.

#[path = "printed/mod.rs"]
mod printed_c_source;

use std::collections::HashSet;
use std::ffi::c_void;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{env, fs, thread};

use ebbtide::ErrorKind::{
    Compile, Interrupted, InvalidArgument, KernelFailed, Unsupported, WouldDeadlock,
};
use ebbtide::{
    Access, Client, Complex, DType, Executable, Graph, Grid, Kernel, LoadOptions, Param, Result,
    Source, Stream, Topology,
};
use ebbtide_backend_cpu::CpuDriver;
use ebbtide_runtime_core::driver::Driver;
use ebbtide_testkit::{Gate, TIMEOUT, alone, assert_fails, eventually, on_drop};

fn cpu() -> (Client, Stream) {
    let client = Client::builder().platform("cpu").threads(3).build().unwrap();
    let stream = client.stream().unwrap();
    (client, stream)
}

fn run_printed(test: impl FnOnce(&printed_c_source::Backend)) {
    test(&printed_c_source::Backend { client: cpu().0, target: ebbtide_kernel::Target::C });
}

/// Compiles and loads C source, with `size_t` declared for it.
fn c(client: &Client, code: &str) -> Result<Kernel> {
    // SAFETY: these tests launch their kernels only with arrays of the right size.
    client.kernel(unsafe { Source::c(&format!("#include <stddef.h>\n{code}")) })
}

#[test]
fn a_closure_gets_every_item_once_with_its_share_on_several_threads() -> Result<()> {
    let (client, stream) = cpu();
    let threads = Arc::new(Mutex::new(HashSet::new()));
    let seen = threads.clone();
    let rows = client.kernel(Source::closure(
        "rows",
        move |rows: Range<usize>, out: &mut [u64], base: u64| {
            seen.lock().unwrap().insert(thread::current().id());
            thread::sleep(Duration::from_millis(1));
            rows.zip(out.chunks_mut(3))
                .for_each(|(row, out)| out.iter_mut().for_each(|it| *it += base + row as u64));
        },
    ))?;
    for items in [1, 2, 47, 100_003] {
        let out = stream.zeros::<u64>([items, 3])?;
        stream.launch(&rows, items, (&out, 5u64))?;
        assert!(out.to_vec::<u64>()?.into_iter().eq((5..).take(items).flat_map(|it| [it; 3])));
    }
    assert_eq!(threads.lock().unwrap().len(), 3);
    let uneven = stream.zeros::<u64>([10])?;
    assert_fails(stream.launch(&rows, 4, (&uneven, 0u64)), InvalidArgument, "shared evenly");
    assert_fails(
        stream.launch(&rows, Grid::Groups([1; 3]), (&uneven, 0u64)),
        Unsupported,
        "workgroups",
    );
    Ok(())
}

#[test]
fn a_kernel_that_fills_every_core_does_not_hold_up_another_stream() -> Result<()> {
    let (client, busy) = cpu();
    let gate = Gate::default();
    let pass = gate.pass();
    let (started, shares) = mpsc::channel();
    let long = Source::closure("long", move |_: Range<usize>| (_ = started.send(()), pass()).1);
    busy.launch(&client.kernel(long)?, 3, ())?;
    assert_eq!(shares.iter().take(3).count(), 3);
    let short = client.kernel(Source::closure("short", |_: Range<usize>| ()))?;
    client.stream()?.launch(&short, 1000, ())?.wait_timeout(TIMEOUT)
}

#[test]
fn bools_are_bytes_to_a_kernel_and_valid_when_read() -> Result<()> {
    let (client, stream) = cpu();
    let kernel = Source::closure("bytes", |_: Range<usize>, out: &mut [u8], on: bool| {
        out[0] = 200 * u8::from(on)
    });
    let flags = stream.zeros::<bool>([2])?;
    stream.launch(&client.kernel(kernel)?, 1, (&flags, true))?;
    let mut slice = [false; 2];
    flags.read_into(&mut slice)?;
    for read in [flags.to_vec()?, flags.read()?.wait()?, slice.to_vec()] {
        // SAFETY: `read` has two bools, and each is one initialised byte.
        assert_eq!(unsafe { read.as_ptr().cast::<[u8; 2]>().read() }, [1, 0]);
    }
    Ok(())
}

#[test]
fn a_panic_fails_the_outputs_and_skips_their_readers() -> Result<()> {
    let (client, stream) = cpu();
    let broken = Source::closure("broken", |items: Range<usize>, _: &mut [u8]| {
        assert!(!items.contains(&700), "item 700")
    });
    let reader =
        Source::closure("reader", |_: Range<usize>, _: &[u8], _: &mut [u8]| std::process::abort());
    let x = stream.zeros::<u8>([1000])?;
    let y = stream.zeros::<u8>([1])?;
    let gate = Gate::default();
    let pass = gate.pass();
    stream.launch(
        &client.kernel(Source::closure("wait", move |_: Range<usize>| pass()))?,
        1,
        (),
    )?;
    stream.launch(&client.kernel(broken)?, 1000, &x)?;
    client.stream()?.launch(&client.kernel(reader)?, 1, (&x, &y))?;
    drop(gate);
    assert_fails(y.to_vec::<u8>(), KernelFailed, "`broken` panicked: item 700");
    stream.fill(&y, 3u8)?;
    assert_eq!(y.to_vec::<u8>()?, [3]);
    client.synchronize()
}

#[test]
fn a_kernel_may_not_wait_and_its_captures_die_on_a_worker() -> Result<()> {
    let (client, stream) = cpu();
    let (sender, receiver) = mpsc::channel();
    let own = stream.clone();
    let (dropped, dropper) = mpsc::channel();
    let capture = on_drop(move || _ = dropped.send(thread::current().name().map(str::to_owned)));
    let waits = move |_: Range<usize>| _ = (&capture, sender.send(own.synchronize()));
    stream.launch(&client.kernel(Source::closure("waits", waits))?, 1, ())?;
    assert_fails(receiver.recv_timeout(TIMEOUT).unwrap(), WouldDeadlock, "a kernel may not wait");
    assert_eq!(dropper.recv_timeout(TIMEOUT).unwrap().unwrap(), "ebbtide-worker");
    Ok(())
}

#[test]
fn c_source_runs_and_its_signature_comes_from_its_types() -> Result<()> {
    let (client, stream) = cpu();
    let code = r#"
        #include <math.h>
        #include <stdint.h>
        #define REAL float /* void decoy(int a) { */
        #define TWO_LINES(x) \
            void also_a_decoy(int x) {
        typedef const REAL *input;
        struct pair { int a, b; };
        static inline REAL square(REAL x) { return x * x; } // "}"
        void later(size_t, size_t);
        __attribute__((hot)) void kernel(const size_t begin, size_t end, input restrict x, REAL y[static 1],
                const void *anything, struct pair *const pairs, const REAL a, int8_t b, double _Complex c) {
            (void)"{"; (void)anything; (void)pairs;
            for (size_t i = begin; i < end; i++) y[i] += a * sqrtf(square(x[i])) + b + __imag__ c;
        }"#;
    let kernel = c(&client, code)?;
    let arrays = [Some(DType::F32), Some(DType::F32), None, None].into_iter();
    let arrays = arrays
        .zip([Access::Read, Access::ReadWrite].repeat(2))
        .map(|(it, how)| Param::array(it, how));
    let expected: Vec<_> =
        arrays.chain([DType::F32, DType::I8, DType::C128].map(Param::Scalar)).collect();
    assert_eq!((kernel.name(), kernel.params()), ("kernel", &expected[..]));

    let x = stream.put(vec![-3f32; 5000], [5000])?;
    let y = stream.zeros::<f32>([5000])?;
    let other = stream.zeros::<bool>([0])?;
    let c = Complex { re: 0.0, im: 0.5 };
    stream.launch(&kernel, 5000, (&x, &y, &x, &other, 2f32, -1i8, c))?;
    assert_eq!(y.to_vec::<f32>()?, [5.5; 5000]);
    Ok(())
}

#[test]
fn bad_c_source_is_explained() {
    let (client, _) = cpu();
    let many: String = (0..300).map(|index| format!(", int p{index}")).collect();
    let cases = [
        ("void f(size_t b, size_t e) {\n oops; }", "kernel.c:3:"),
        ("void f(size_t b, size_t e) { /* open", "unterminated comment"),
        ("void f(size_t b, size_t e { }", "the C compiler failed"),
        ("void g(void); void f(size_t b, size_t e) { g(); }", "undefined reference"),
        ("int f(size_t b, size_t e) { return 0; }", "must return void"),
        ("void f(int b, int e) {}", "size_t begin, size_t end"),
        ("void f(void) {}", "size_t begin, size_t end"),
        ("struct s {}; void f(size_t b, size_t e, struct s v) {}", "parameter 3"),
        ("void f(size_t b, size_t e) {} void g(size_t b, size_t e) {}", "[f, g]"),
        ("int x;", "not 0"),
    ];
    cases.into_iter().for_each(|(code, text)| assert_fails(c(&client, code), Compile, text));
    let too_many = c(&client, &format!("void f(size_t b, size_t e{many}) {{}}"));
    assert_fails(too_many, ebbtide::ErrorKind::LimitExceeded, "256 parameters");
    assert_fails(ebbtide::interruptible(|| true, || c(&client, cases[0].0)), Interrupted, "");
}

#[test]
fn an_entry_and_flags_are_chosen_and_stay_text() -> Result<()> {
    let (client, stream) = cpu();
    let code = "void f(long long b, long long e, int *x) { *x = 1; }
        static void g(long long b, long long e, int *x) { *x = sizeof TEXT; }";
    // SAFETY: both functions write one element of an array that has one.
    let source = |entry| unsafe { Source::c(code).flag("-DTEXT=\"$(a b); c\"") }.entry(entry);
    let x = stream.zeros::<i32>([])?;
    stream.launch(&client.kernel(source("g"))?, 1, &x)?;
    assert_eq!(x.to_vec::<i32>()?, [10]);
    assert_fails(client.kernel(source("f(); int y")), Compile, "name the entry among: [f, g]");
    Ok(())
}

#[test]
fn a_c_function_runs_with_narrowed_access_and_overlap_if_allowed() -> Result<()> {
    unsafe extern "C" fn scale(begin: usize, end: usize, args: *const *mut c_void) {
        // SAFETY: the launches below pass two arrays of `size` floats, and a float.
        unsafe {
            let [x, y, factor] = args.cast::<[*mut f32; 3]>().read();
            (begin..end).for_each(|index| *y.add(index) = *factor * *x.add(index));
        }
    }
    let (client, stream) = cpu();
    let array = Param::array(DType::F32, Access::ReadWrite);
    let source = || {
        // SAFETY: `scale` takes these parameters, and touches only the elements of its own items.
        unsafe { Source::c_function("scale", scale, &[array, array, Param::Scalar(DType::F32)]) }
    };
    let plain = source();
    // SAFETY: `scale` only reads its first array.
    let narrowed = unsafe { source().access(0, Access::Read) };
    // SAFETY: each item reads and writes only its own element, so the arrays may be the same.
    let in_place = unsafe { source().allow_overlap() };
    // SAFETY: argument 2 is not an array, so this source is refused and never runs.
    let wrong = unsafe { source().access(2, Access::Read) };
    let x = stream.alias(vec![1f32, 2.0], [2])?;
    let y = stream.zeros::<f32>([2])?;
    assert_fails(
        stream.launch(&client.kernel(plain)?, 2, (&x, &y, 3f32)),
        InvalidArgument,
        "read-only",
    );
    stream.launch(&client.kernel(narrowed)?, 2, (&x, &y, 3f32))?;
    stream.launch(&client.kernel(in_place)?, 2, (&y, &y, 2f32))?;
    assert_eq!(y.to_vec::<f32>()?, [6.0, 12.0]);
    assert_fails(client.kernel(wrong), InvalidArgument, "no array argument 2");
    Ok(())
}

/// A graph whose result is `value`, a C expression that may use the header `terms.h` of `folder`.
fn constant_graph(value: &str, folder: Option<&Path>, flags: &[&str]) -> Result<Graph> {
    let header =
        folder.map(|it| format!("#include {:?}\n", it.join("terms.h"))).unwrap_or_default();
    let code = format!("{header}void f(long long b, long long e, int *x) {{ *x = {value}; }}");
    // SAFETY: the kernel writes the only element of its array, and the tests' flags are harmless.
    let source = unsafe { flags.iter().fold(Source::c(&code), |it, flag| it.flag(flag)) };
    let mut graph = Graph::new("constant");
    let x = graph.temporary::<i32>([])?;
    graph.launch(source, 1, &x);
    graph.result(&x);
    Ok(graph)
}

fn result_of(client: &Client, executable: &Executable) -> Result<i32> {
    let outputs = client.load(executable, LoadOptions::new())?.execute(&[])?.outputs;
    Ok(outputs[0].to_vec::<i32>()?[0])
}

#[test]
#[cfg(target_arch = "x86_64")]
fn c_source_for_a_portable_target_uses_its_features_and_runs_where_they_are() -> Result<()> {
    let (client, _) = cpu();
    let level = "1\n#ifdef __SSE4_2__\n+1\n#endif\n#ifdef __AVX2__\n+1\n#endif\n\
                 #ifdef __AVX512F__\n+1\n#endif\n";
    let levels = [
        ("x86-64", true),
        ("x86-64-v2", is_x86_feature_detected!("sse4.2")),
        ("x86-64-v3", is_x86_feature_detected!("avx2")),
        ("x86-64-v4", is_x86_feature_detected!("avx512vl")),
    ];
    for (expected, (target, is_here)) in (1..).zip(levels) {
        let compiled = Topology::new("cpu", target)?.compile(&constant_graph(level, None, &[])?)?;
        assert_eq!(compiled.target(), target);
        match is_here {
            true => assert_eq!(result_of(&client, &compiled)?, expected),
            false => assert_fails(result_of(&client, &compiled), Unsupported, "processor lacks"),
        }
    }
    Ok(())
}

#[test]
fn c_source_for_another_processor_is_refused_with_the_targets_that_there_are() -> Result<()> {
    let driver = CpuDriver::new(Default::default())?;
    let own = cpu().0.compile(&constant_graph("1", None, &[])?)?.target().to_owned();
    assert!(own.starts_with(&format!("{}-{}-", env::consts::ARCH, env::consts::OS)), "{own}");
    Topology::new("cpu", &own).and(driver.check_target(0, &own))?;
    let other = format!("{}0123456789abcdef", &own[..own.len() - 16]);
    for target in [&other, "sm_90", "native", ""] {
        assert_fails(Topology::new("cpu", target), Unsupported, &own);
        assert_fails(driver.check_target(0, target), Unsupported, &own);
    }
    Ok(())
}

#[test]
fn compiling_c_source_runs_none_of_it() -> Result<()> {
    let code = "#include <stdlib.h>
        __attribute__((constructor)) static void early(void) { abort(); }
        void f(long long b, long long e, int x) {}";
    let mut graph = Graph::new("never loaded");
    // SAFETY: the kernel is only compiled, never loaded, so its constructor does not run.
    graph.launch(unsafe { Source::c(code) }, 1, (5i32,));
    let own = cpu().0.compile(&Graph::new("empty"))?.target().to_owned();
    assert!(Topology::new("cpu", &own)?.compile(&graph)?.code_size() > 0);
    Ok(())
}

#[test]
fn compiled_c_source_loads_where_there_is_no_compiler() -> Result<()> {
    const FILE: &str = "CPU_TEST_EXECUTABLE";
    let (client, _) = cpu();
    let file = tempfile::NamedTempFile::new().unwrap();
    let graph = constant_graph("42", None, &[])?;
    if env::var_os(FILE).is_none() {
        fs::write(&file, client.compile(&graph)?.serialize()?).unwrap();
    }
    alone(&[(FILE, file.path().to_str().unwrap()), ("CC", "/no/such/compiler")], || {
        assert_fails(client.compile(&graph), ebbtide::ErrorKind::Unavailable, "set CC");
        // SAFETY: the parent process compiled these bytes from the graph above.
        let stored =
            unsafe { Executable::deserialize(&fs::read(env::var(FILE).unwrap()).unwrap()) };
        result_of(&client, &stored?).map(|result| assert_eq!(result, 42))
    });
    Ok(())
}

#[test]
fn c_source_with_wide_vectors_runs_however_the_stack_is_aligned() -> Result<()> {
    let (client, stream) = cpu();
    let code = "
        #define CALLED __attribute__((noinline))
        typedef float wide __attribute__((vector_size(32)));
        CALLED wide twice(wide x) { return x + x; }
        CALLED static float first_of_twice(float x) { return twice((wide){x})[0]; }
        CALLED static float below(size_t bytes, float x) {
            volatile char padding[bytes];
            padding[0] = 0;
            return first_of_twice(x) + padding[0];
        }
        void f(size_t b, size_t e, float *x) { *x = below(16 * e, *x) + below(32 * e, *x); }";
    let code = format!("#include <stddef.h>\n{code}");
    // SAFETY: the kernel uses the only element of its array.
    let kernel = client.kernel(unsafe { Source::c(&code) }.entry("f"))?;
    let x = stream.put([1f32], [1])?;
    stream.launch(&kernel, 1, &x)?;
    assert_eq!(x.to_vec::<f32>()?, [4.0]);
    Ok(())
}

#[test]
fn c_source_leaves_no_temporary_file_once_its_kernel_is_dropped() {
    let folder = tempfile::tempdir().unwrap();
    let variable = if cfg!(windows) { "TMP" } else { "TMPDIR" };
    alone(&[(variable, folder.path().to_str().unwrap())], || {
        let (client, stream) = cpu();
        stream.launch(&c(&client, "void f(size_t b, size_t e) {}")?, 1, ())?.wait()?;
        // The test itself has made a folder here too.
        let is_ours = |it: fs::DirEntry| it.file_name().to_string_lossy().starts_with("ebbtide-");
        eventually("the library's folder is gone", || {
            !fs::read_dir(env::temp_dir()).unwrap().flatten().any(is_ours)
        });
        Ok(())
    });
}

#[test]
fn c_source_is_compiled_again_just_when_its_body_flags_headers_or_compiler_change() {
    let folder = tempfile::tempdir().unwrap();
    let [cache, script] = ["cache", "cc.sh"].map(|it| folder.path().join(it).display().to_string());
    let variables = [
        ("EBBTIDE_CACHE_DIR", &*cache),
        ("EBBTIDE_CACHE_SIZE", ""),
        ("CC", &format!("sh {script}")),
        ("REAL_CC", &env::var("CC").unwrap_or("cc".to_owned())),
    ];
    alone(&variables, || {
        let client = cpu().0;
        let cache = PathBuf::from(env::var("EBBTIDE_CACHE_DIR").unwrap());
        let folder = cache.parent().unwrap();
        let write = |name, text: &str| fs::write(folder.join(name), text).unwrap();
        // Installs a script as the compiler. It adds a line to the file `builds` for each build. It
        // defines `EXTRA` only when building, so the preprocessor's output does not show it.
        let install_compiler = |extra: &str| {
            let note = format!("echo >> {:?}", folder.join("builds"));
            let build = format!("{note}; exec $REAL_CC -DEXTRA={extra} \"$@\"");
            write(
                "cc.sh",
                &format!("case \"$*\" in *-shared*) {build};; esac; exec $REAL_CC \"$@\""),
            );
        };
        // Compiles one graph twice. Returns its result, and how many builds that took.
        let twice = |value: &str, flags: &[&str]| -> Result<(i32, usize)> {
            write("builds", "");
            let graph = || constant_graph(&format!("{value} + TERM + EXTRA"), Some(folder), flags);
            let first = result_of(&client, &client.compile(&graph()?)?)?;
            assert_eq!(result_of(&client, &client.compile(&graph()?)?)?, first);
            Ok((first, fs::read(folder.join("builds")).unwrap().len()))
        };
        install_compiler("0");
        write("terms.h", "#define TERM 100");
        assert_eq!(twice("1 + FLAG", &["-DFLAG=10"])?, (111, 1));
        assert_eq!(twice("2 + FLAG", &["-DFLAG=10"])?, (112, 1));
        assert_eq!(twice("2 + FLAG", &["-DFLAG=20"])?, (122, 1));
        write("terms.h", "#define TERM 200");
        assert_eq!(twice("2 + FLAG", &["-DFLAG=20"])?, (222, 1));
        write("terms.h", "#define TERM 100");
        assert_eq!(twice("1 + FLAG", &["-DFLAG=10"])?, (111, 0));
        install_compiler("1000");
        assert_eq!(twice("1 + FLAG", &["-DFLAG=10"])?, (1111, 1));
        // The cache could not tell if a library changed, so a kernel that names one is not cached.
        assert_eq!(twice("1", &["-lc"])?, (1101, 2));
        Ok(())
    });
}
