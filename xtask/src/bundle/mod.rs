//! One folder that checks and measures a GPU machine, which needs no toolchain and no network.
//!
//! This file makes the folder, which holds `run.sh` and one archive. The script unpacks the archive
//! and starts a copy of this very program, the *runner*, which is the rest of the module:
//!
//! | File | Its job |
//! |---|---|
//! | `checks` | The list of checks, and how they share the time |
//! | `run` | The options, and running each kind of check |
//! | `machine` | Which GPUs are present, and how to reach their drivers |
//! | `harness` | Running Rust tests past any that fail, crash or hang |
//! | `process` | Running one program with a deadline |
//! | `report` | The table and the archive of logs |

mod checks;
mod harness;
mod machine;
mod process;
mod report;
pub(crate) mod run;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use self::checks::{CHECKS, Check, Work};
use crate::bench::peers;
use crate::python::Venv;
use crate::shell::{cargo, has, has_micromamba, micromamba, root, run, target};

const MAX_BYTES: u64 = 55 << 20;

/// Every program has its own copy of the runtime. With a dictionary that reaches back over several
/// programs, xz stores most of that only once.
const COMPRESSOR: &str = "xz --threads=1 --x86 --lzma2=preset=2,dict=128MiB,nice=128,depth=24";

/// The packages of conda-forge that have [`LIBRARIES`] and [`COMPILERS`].
const PACKAGES: &str =
    "libvulkan-loader libegl xorg-libx11 xorg-libxext glslang shaderc spirv-tools";
/// The programs that the tests of shaders run.
const COMPILERS: [&str; 3] = ["glslc", "glslangValidator", "spirv-as"];
/// The Vulkan loader, and what NVIDIA's Vulkan driver needs that a container often lacks.
const LIBRARIES: [&str; 8] = [
    "libvulkan.so.1",
    "libEGL.so.1",
    "libGLdispatch.so.0",
    "libX11.so.6",
    "libXext.so.6",
    "libxcb.so.1",
    "libXau.so.6",
    "libXdmcp.so.6",
];

/// The Python scripts that checks run, besides the package's tests.
const SCRIPTS: [&str; 5] = [
    "pybind/benches/compare.py",
    "pybind/benches/jax_speed.py",
    "pybind/benches/jax_workloads.py",
    "benches/cuda_traces.py",
    "xtask/src/bundle/report_at_once.py",
];

/// Copies a program or a library without its symbols.
fn strip(from: &Path, to: &Path) -> Result<()> {
    run(Command::new("strip").arg(from).arg("-o").arg(to))
}

/// Has cargo build `programs`, and puts them in `bin`. Each is given as its name there, and then
/// the kind and the name of its target.
fn build(mut cargo: Command, programs: &[[&str; 3]], bin: &Path) -> Result<()> {
    for [_, kind, target] in programs {
        cargo.arg(format!("--{kind}={target}"));
    }
    cargo.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
    let output = cargo.output()?;
    ensure!(output.status.success(), "{cargo:?} ended with {}", output.status);
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let messages: Vec<serde_json::Value> = messages.collect::<Result<_, _>>()?;
    for [name, _, target] in programs {
        let of_target = messages.iter().filter(|it| it["target"]["name"] == *target);
        let built = of_target.filter_map(|it| it["executable"].as_str()).next_back();
        let built = built.with_context(|| format!("{cargo:?} did not build {target}"))?;
        strip(Path::new(built), &bin.join(name))?;
    }
    Ok(())
}

fn add_programs(bin: &Path) -> Result<()> {
    fs::create_dir(bin)?;
    strip(&env::current_exe()?, &bin.join("xtask"))?;
    // The tests keep their debug assertions, which check the order of locks.
    let tests = [
        ["test-cuda", "test", "cuda"],
        ["test-vulkan", "test", "vulkan"],
        ["test-shaders", "test", "shaders"],
        ["test-pjrt", "test", "pjrt"],
        ["test-digits", "example", "digits"],
        ["traces", "bench", "traces"],
    ];
    build(cargo("test --no-run --workspace"), &tests, bin)?;
    ensure_each_check_has_tests(bin)?;
    let examples = [
        ["devices", "example", "devices"],
        ["own-cuda", "example", "own_stream"],
        ["own-vulkan", "example", "own_vk_queue"],
    ];
    build(cargo("build --workspace"), &examples, bin)?;
    build(cargo("bench --no-run --package ebbtide"), &[["bench-cuda", "bench", "cuda"]], bin)?;
    let vulkan =
        [["bench-vulkan", "bench", "vulkan"], ["bench-vulkan-graph", "bench", "vulkan_graph"]];
    build(peers(cargo, "bench --no-run"), &vulkan, bin)
}

/// Adds [`LIBRARIES`] to `files` as the folder `lib`, and [`COMPILERS`] as `compilers`.
fn add_vulkan_tools(files: &Path) -> Result<()> {
    let prefix = target().join("bundle-tools");
    micromamba(&prefix, &Vec::from_iter(PACKAGES.split(' ')))?;
    for folder in ["lib", "compilers/bin", "compilers/lib"] {
        fs::create_dir_all(files.join(folder))?;
    }
    for name in LIBRARIES {
        fs::copy(prefix.join("lib").join(name), files.join("lib").join(name)).context(name)?;
    }
    for name in COMPILERS {
        let program = prefix.join("bin").join(name);
        fs::copy(&program, files.join("compilers/bin").join(name)).context(name)?;
        // Each looks for its own libraries in `../lib`, so no other program gets to see them.
        let needed = Command::new("ldd").arg(&program).output()?.stdout;
        for library in str::from_utf8(&needed)?.lines().flat_map(|it| it.split_whitespace().next())
        {
            let own = prefix.join("lib").join(library);
            if !library.contains('/') && own.exists() {
                strip(&own, &files.join("compilers/lib").join(library))?;
            }
        }
    }
    Ok(())
}

/// Fails if a check selects no test, as it would after tests were renamed.
fn ensure_each_check_has_tests(bin: &Path) -> Result<()> {
    for check in CHECKS {
        let Work::Tests { program, .. } = check.work else { continue };
        let listing = Command::new(bin.join(program)).arg("--list").output()?.stdout;
        let mut names = harness::test_names(str::from_utf8(&listing)?);
        let Check { platform, name, .. } = check;
        ensure!(names.any(|it| check.owns(it, CHECKS)), "the check {platform} {name} has no test");
    }
    Ok(())
}

/// Copies the files that lie directly in `from` to the new folder `to`.
fn copy_files(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from).with_context(|| format!("cannot read {}", from.display()))? {
        let entry = entry?;
        if entry.path().is_file() {
            fs::copy(entry.path(), to.join(entry.file_name()))?;
        }
    }
    Ok(())
}

fn add_python(package: &Path) -> Result<()> {
    let venv = Venv::required()?;
    let wheel = venv.wheel(&target().join("wheels"))?;
    run(venv.python("-m zipfile --extract").arg(wheel).arg(package))?;
    copy_files(&root().join("pybind/tests"), &package.join("tests"))?;
    for script in SCRIPTS.map(|it| root().join(it)) {
        fs::copy(&script, package.join(script.file_name().unwrap_or_default()))?;
    }
    Ok(())
}

/// Makes `bundle` from the folder `files`, and returns its bytes.
fn pack(files: &Path, bundle: &Path) -> Result<u64> {
    fs::create_dir(bundle)?;
    let archive = bundle.join("files.tar.xz");
    let mut tar = Command::new("tar");
    tar.args(["--create", "--sort=name", "--owner=0", "--group=0"]);
    tar.args(["--use-compress-program", COMPRESSOR, "--file"]).arg(&archive);
    run(tar.arg(".").current_dir(files))?;
    let script = fs::copy(root().join("xtask/src/bundle/run.sh"), bundle.join("run.sh"))?;
    let bytes = script + archive.metadata()?.len();
    ensure!(bytes < MAX_BYTES, "the bundle has {bytes} bytes; the limit is {MAX_BYTES}");
    Ok(bytes)
}

/// `traces` is a folder of allocation traces to replay in place of the seeded ones.
pub(crate) fn make(traces: Option<PathBuf>) -> Result<()> {
    // What can fail at once comes before the long builds.
    ensure!(has_micromamba(), "this needs a Vulkan loader: {}", crate::vulkan::REMEDY);
    ensure!(has("xz"), "this needs xz: apt-get install xz-utils");
    let files = target().join("bundle-files");
    let bundle = target().join("bundle");
    for folder in [&files, &bundle].into_iter().filter(|it| it.exists()) {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(&files)?;
    if let Some(traces) = &traces {
        copy_files(traces, &files.join("traces"))?;
    }
    let mut describe = Command::new("git");
    describe.args(["describe", "--always", "--dirty"]).current_dir(root());
    let commit = describe.output().ok().filter(|it| it.status.success());
    fs::write(files.join("version"), commit.map_or("an unknown commit".into(), |it| it.stdout))?;
    add_vulkan_tools(&files)?;

    add_programs(&files.join("bin"))?;
    let trace_writer = files.join("bin/traces");
    if traces.is_none() {
        run(Command::new(&trace_writer).arg("--write").arg(files.join("traces")))?;
    }
    fs::remove_file(trace_writer)?;
    add_python(&files.join("python"))?;
    let mebibytes = pack(&files, &bundle)? as f64 / f64::from(1 << 20);
    println!(
        "{} has {mebibytes:.1} MiB. Copy it to a GPU machine, and there run `sh run.sh --out DIR`.",
        bundle.display()
    );
    Ok(())
}
