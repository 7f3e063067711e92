//! Everything that checks the code without running it.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{cargo, has_micromamba, loom, micromamba, root, run, target};
use crate::suites::MODELLED;
use crate::{api, bench, gpt2, mpi, python, vulkan};

/// The facade's features that need nothing of the machine to build.
pub(crate) const FEATURES: [&str; 6] = ["cpu", "cuda", "half", "pjrt", "stablehlo", "vulkan"];

fn clippy(mut command: Command) -> Result<()> {
    run(command.args(["--", "-D", "warnings"]))
}

pub(crate) fn all() -> Result<()> {
    ensure!(mpi::is_present(), "this needs MPI: {}", mpi::REMEDY);
    ensure!(has_micromamba(), "this needs two programs of conda-forge: {}", vulkan::REMEDY);
    run(&mut cargo("fmt --all --check"))?;
    run(&mut cargo("fmt --manifest-path benches/peers/Cargo.toml --check"))?;
    let by_name = "--test vulkan --test shaders --test cuda --test pjrt --test plugin --test mpi \
        --bench cuda --bench pjrt --bench instructions";
    for targets in ["--all-targets", by_name] {
        clippy(cargo(&format!("clippy {} {targets}", mpi::workspace())))?;
    }
    for feature in ["", "mpi"].into_iter().chain(FEATURES) {
        clippy(cargo(&format!("clippy -p ebbtide --no-default-features --features={feature}")))?;
    }
    clippy(loom(&format!("clippy {MODELLED} --test loom"), &root()))?;
    clippy(bench::peers(cargo, "clippy --all-targets"))?;
    gpt2::lint()?;
    let doc = format!("doc {} --no-deps", mpi::workspace());
    run(cargo(&doc).env("RUSTDOCFLAGS", "-D warnings"))?;
    python::Venv::required()?.lint()?;
    api::compare(false)?;

    let programs = target().join("linters");
    micromamba(&programs, &["cargo-deny=0.19", "actionlint=1.7", "shellcheck"])?;
    let program = |name: &str| {
        let mut command = Command::new(programs.join("bin").join(name));
        crate::shell::prepend(&mut command, "PATH", &programs.join("bin")).current_dir(root());
        command
    };
    // Advisories need a database from the network, and change by the day. The workflow checks them.
    run(program("cargo-deny").args(["--locked", "check", "bans", "licenses", "sources"]))?;
    run(program("actionlint").arg(".github/workflows/ci.yml"))?;
    run(program("shellcheck").args([".ci/run", "xtask/src/bundle/run.sh"]))
}
