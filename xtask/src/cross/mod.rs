//! The tests on other systems, from an x86-64 Linux machine: a Windows build under Wine, an aarch64
//! build under QEMU, and a type check for macOS.
//!
//! The standard library is built from its sources, so the toolchain needs no other target.

mod qemu;
mod wine;

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::shell::{LIBRARIES, cargo, run, rust_sources, target};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum System {
    Windows,
    Aarch64,
    Macos,
}

/// Every test command names the same packages, so that their dependencies are built only once.
const PACKAGES: &str = "-p ebbtide -p ebbtide-testkit -p ebbtide-runtime-core -p ebbtide-program \
    -p ebbtide-backend-cpu";

/// The conformance suite on the CPU and the simulator, and the tests of what differs between
/// systems: the exit, C kernels, stored graphs and the compile cache.
const CPU_TESTS: &str = "--lib --test conformance --test exit --test cpu_kernels --test graphs";

/// A line of the final table: its system, its name, and a check that returns what it has shown.
type Check = (System, &'static str, fn() -> Result<String>);

const CHECKS: [Check; 4] = [
    (System::Windows, "Windows under Wine, CPU", || wine::test_cpu().map(passed)),
    (System::Windows, "Windows under Wine, Vulkan", || wine::test_vulkan().map(passed)),
    (System::Aarch64, "aarch64 Linux under QEMU, CPU", || qemu::test_cpu().map(passed)),
    (System::Macos, "macOS on Apple silicon", || type_check("aarch64-apple-darwin")),
];

fn passed(count: usize) -> String {
    format!("{count} passed")
}

/// Where everything is built and installed.
fn folder() -> PathBuf {
    target().join("cross")
}

/// Cargo with these words, for the target `triple`. It builds as quickly as it can.
fn cargo_for(triple: &str, words: &str) -> Result<Command> {
    let mut command = cargo(words);
    command.args(["-Zbuild-std", "--target", triple]);
    command.env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", rust_sources()?);
    command.env("CARGO_TARGET_DIR", folder());
    command.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0").env("CARGO_PROFILE_DEV_DEBUG", "false");
    // The user's settings are for this machine's own target.
    for name in ["RUSTFLAGS", "CARGO_ENCODED_RUSTFLAGS", "CC"] {
        command.env_remove(name);
    }
    Ok(command)
}

/// Gives cargo a setting for the target `triple`, whose value is a list.
fn configure(command: &mut Command, triple: &str, name: &str, words: &[&str]) {
    command.arg("--config").arg(format!("target.{triple}.{name}={}", serde_json::json!(words)));
}

/// Tells the harness to leave out `tests`, each of which comes with the reason, and says so.
fn leave_out(command: &mut Command, tests: &[(&str, &str)]) {
    for (test, reason) in tests {
        println!("SKIPPED {test}: {reason}");
        command.args(["--skip", test]);
    }
}

/// Fails unless all of `programs` are on `PATH`. Debian has them in `packages`.
fn require(programs: &[&str], packages: &str) -> Result<()> {
    let path = env::var_os("PATH").unwrap_or_default();
    let is_missing = |name: &&&str| !env::split_paths(&path).any(|it| it.join(name).is_file());
    let missing: Vec<_> = programs.iter().filter(is_missing).collect();
    ensure!(missing.is_empty(), "this needs {missing:?}: apt-get install {packages}");
    Ok(())
}

/// Checks the libraries and the Python package's native module. Nothing is linked or run.
fn type_check(triple: &str) -> Result<String> {
    let mut check = cargo_for(triple, "check --quiet -p ebbtide-pybind")?;
    check.args(LIBRARIES.iter().flat_map(|name| ["-p", name]));
    run(check.env("PYO3_NO_PYTHON", "1"))?;
    Ok("type-checked only".to_owned())
}

pub(crate) fn check(only: Option<System>) -> Result<()> {
    ensure!(
        cfg!(all(target_os = "linux", target_arch = "x86_64")),
        "this task runs on x86-64 Linux; on another system, run `cargo xtask test` itself"
    );
    let mut table = String::new();
    let mut failed = 0;
    for (_, name, check) in CHECKS.iter().filter(|it| only.is_none_or(|only| only == it.0)) {
        println!("\n== {name}");
        let began = Instant::now();
        let result = check();
        failed += usize::from(result.is_err());
        let result = result.unwrap_or_else(|error| format!("FAILED: {error:#}"));
        table += &format!("{name:<38}{:>5} s  {result}\n", began.elapsed().as_secs());
    }
    print!("\n{:<38}{:>7}  result\n{table}", "system", "time");
    ensure!(failed == 0, "{failed} of the checks failed");
    Ok(())
}
