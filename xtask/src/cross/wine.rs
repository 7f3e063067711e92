//! The Windows build, which MinGW links and Wine runs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{CPU_TESTS, PACKAGES, cargo_for, configure, folder, leave_out, require};
use crate::shell::{install_once, run, run_tests, rust_sources};
use crate::vulkan::Lavapipe;

const TRIPLE: &str = "x86_64-pc-windows-gnu";
const LINKER: &str = "x86_64-w64-mingw32-gcc";

/// conda-forge's GCC for Windows, which compiles the tests' C kernels inside Wine.
const KERNEL_COMPILER: &str = "m2w64-gcc=5.3";

/// Rust's standard library takes its random numbers from a DLL that Wine 8 lacks. This is the
/// source of one, which passes the call on to an older function.
const RANDOM_DLL: &str = "
unsigned char SystemFunction036(void *bytes, unsigned long count);
__declspec(dllexport) int ProcessPrng(void *bytes, __SIZE_TYPE__ count) {
    return SystemFunction036(bytes, count);
}";

const NEEDS_SHELL: &str = "its compiler is a shell script";
const ROUGH_REFERENCE: &str =
    "its reference is the C library, which there is less exact than we are";

const LEFT_OUT: &[(&str, &str)] = &[
    ("c_source_for_a_portable_target", "GCC 5.3 does not know the levels of x86-64"),
    ("c_source_is_compiled_again_just_when", NEEDS_SHELL),
    ("a_graph_takes_one_build_for_each_core", NEEDS_SHELL),
    ("a_library_is_not_cached_if_a_header_changed", NEEDS_SHELL),
    ("equal_sources_are_compiled_once", NEEDS_SHELL),
    ("kernels_that_were_printed_from_the_ir_are_merged", NEEDS_SHELL),
    ("merged_sources_may_use_the_same_names", NEEDS_SHELL),
    ("one_kernel_takes_two_runs_of_the_compiler", NEEDS_SHELL),
    ("a_stored_graph_holds_its_library_once", "its sources are compiled one by one there"),
    ("floats_keep_nans_infinities_and_signed_zeros", ROUGH_REFERENCE),
    ("are_within_four_ulp", ROUGH_REFERENCE),
];

/// Builds what a program needs besides the standard library: the two objects that Rust links into
/// each, and the DLL above. Returns their folder.
fn build_startup_files() -> Result<PathBuf> {
    let startup = folder().join("startup");
    let sources = rust_sources()?.join("rtstartup");
    install_once(&startup, RANDOM_DLL, || {
        fs::create_dir(&startup)?;
        for name in ["rsbegin.rs", "rsend.rs"] {
            let mut rustc = Command::new("rustc");
            rustc.args(["--target", TRIPLE, "--emit", "obj", "--out-dir"]).arg(&startup);
            run(rustc.arg(sources.join(name)).env("RUSTC_BOOTSTRAP", "1"))?;
        }
        fs::write(startup.join("random.c"), RANDOM_DLL)?;
        let words = ["-shared", "-o", "bcryptprimitives.dll", "random.c", "-ladvapi32"];
        run(Command::new(LINKER).args(words).current_dir(&startup))
    })?;
    Ok(startup)
}

/// Installs [`KERNEL_COMPILER`], and returns the folder of its programs.
fn install_kernel_compiler() -> Result<PathBuf> {
    let prefix = folder().join("gcc");
    install_once(&prefix, KERNEL_COMPILER, || {
        let mut create = Command::new("micromamba");
        create.args(["create", "--yes", "--quiet", "--channel", "conda-forge"]);
        run(create.args(["--platform", "win-64", KERNEL_COMPILER, "--prefix"]).arg(&prefix))
    })?;
    Ok(prefix.join("Library/mingw-w64/bin"))
}

/// Gives `command` a Wine of its own, apart from the user's, which searches `path` for programs and
/// libraries.
fn provide_wine(command: &mut Command, path: &[&Path]) {
    let path: Vec<_> = path.iter().map(|it| format!("Z:{}", it.display())).collect();
    command.env("WINEPATH", path.join(";").replace('/', "\\"));
    command.env("WINEPREFIX", folder().join("wine")).env("WINEDEBUG", "-all");
    // These would offer downloads, add to the desktop's menus, or wait for a click after a crash.
    command.env("WINEDLLOVERRIDES", "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=");
}

/// Cargo, about to run the test programs that `tests` names through `runner`. The arguments that
/// are added next go to those programs.
fn cargo_test(tests: &str, runner: &[&str]) -> Result<Command> {
    require(&[LINKER, "wine"], "gcc-mingw-w64-x86-64-win32 wine wine64")?;
    let startup = build_startup_files()?;
    let mut test = cargo_for(TRIPLE, &format!("test --quiet --no-fail-fast {PACKAGES} {tests}"))?;
    let for_rustc = format!("-L{}", startup.display());
    let for_linker = format!("-Clink-arg=-B{}", startup.display());
    configure(&mut test, TRIPLE, "rustflags", &[&for_rustc, &for_linker]);
    configure(&mut test, TRIPLE, "runner", runner);
    provide_wine(&mut test, &[&startup, &install_kernel_compiler()?]);
    test.arg("--");
    Ok(test)
}

pub(super) fn test_cpu() -> Result<usize> {
    let mut test = cargo_test(CPU_TESTS, &["wine"])?;
    leave_out(&mut test, LEFT_OUT);
    run_tests(&mut test)
}

/// Runs the conformance suite on lavapipe, to which Wine passes Vulkan's calls. It does that only
/// if there is a display, and it hides the validation layer.
pub(super) fn test_vulkan() -> Result<usize> {
    require(&["xvfb-run", "xauth"], "xvfb xauth")?;
    let lavapipe = Lavapipe::install()?.context(crate::vulkan::REMEDY)?;
    // The driver is set through the runner, so that the compiler and linker keep the system's
    // libraries.
    let mut driver = Command::new("wine");
    let settings = lavapipe.provide(&mut driver).get_envs();
    let settings: Vec<_> = settings
        .map(|(name, value)| format!("{}={}", name.display(), value.unwrap_or_default().display()))
        .collect();
    let mut runner = vec!["xvfb-run", "--auto-servernum", "env"];
    runner.extend(settings.iter().map(String::as_str).chain(["wine"]));
    let mut test = cargo_test("--test vulkan", &runner)?;
    run_tests(test.args(["direct::", "staged::"]).env("VULKAN_TEST_NO_LAYER", "1"))
}
