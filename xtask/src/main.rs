//! `cargo xtask`: everything that checks or measures the workspace.

mod bench;
mod bundle;
mod cuda;
mod gpt2;
mod mutants;
mod pjrt;
mod python;
mod shell;
mod suites;
mod vulkan;
mod wheel;

use anyhow::Result;
use clap::Parser;

use crate::shell::{cargo, loom, root, run};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Checks and measures the Ebbtide workspace")]
enum Task {
    /// Run every test suite, and end with a table of them
    Test {
        /// Only the suites whose name contains this
        filter: Option<String>,
        /// Fail if a suite has to be skipped
        #[arg(long)]
        no_skips: bool,
    },
    /// Run the loom models
    Loom {
        /// Only those whose name contains this
        filter: Option<String>,
    },
    /// Plant faults in a copy of the code, and require the models to find each
    Mutants {
        /// Only those whose name contains this
        filter: Option<String>,
    },
    /// Run rustfmt, clippy, rustdoc, ruff, mypy and stubtest, with warnings denied
    Lint,
    /// Run the benchmarks, and print each ratio beside its target
    Bench {
        /// Only the groups whose name starts with this
        filter: Option<String>,
    },
    /// Build the Python package's wheel and sdist in target/wheels
    Wheel {
        /// Then install it in each way, outside the checkout, and try it. Git's way takes the last commit
        #[arg(long)]
        check: bool,
    },
    /// Compare the gpt2 example with the tokens of `transformers`. It downloads the model
    Gpt2 {
        /// Only cpu, vulkan or cuda
        platform: Option<String>,
    },
    /// Make target/bundle, which checks and measures a GPU machine with no toolchain
    Bundle,
    /// What a bundle's script runs
    #[command(hide = true)]
    RunBundle {
        folder: std::path::PathBuf,
        /// Accept software devices too, and print no figures for them
        #[arg(long)]
        rehearse: bool,
    },
}

fn lint() -> Result<()> {
    run(&mut cargo("fmt --all --check"))?;
    run(&mut cargo("clippy --workspace --all-targets -- -D warnings"))?;
    let by_name = "--test vulkan --test cuda --test pjrt --bench cuda --bench pjrt";
    run(&mut cargo(&format!("clippy --workspace {by_name} -- -D warnings")))?;
    run(&mut cargo("clippy --package ebbtide --no-default-features -- -D warnings"))?;
    run(loom("clippy", &root()).args(["--workspace", "--test", "loom", "--", "-D", "warnings"]))?;
    run(&mut cargo("fmt --manifest-path peers/Cargo.toml --check"))?;
    run(bench::peers(cargo, "clippy --all-targets").args(["--", "-D", "warnings"]))?;
    gpt2::lint()?;
    run(cargo("doc --workspace --no-deps").env("RUSTDOCFLAGS", "-D warnings"))?;
    python::Venv::required()?.lint()
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Test { filter, no_skips } => suites::test(&filter.unwrap_or_default(), no_skips),
        Task::Loom { filter } => suites::models(filter.as_deref()).map(drop),
        Task::Mutants { filter } => mutants::check(&filter.unwrap_or_default()),
        Task::Lint => lint(),
        Task::Bench { filter } => bench::compare(&filter.unwrap_or_default()),
        Task::Wheel { check } => wheel::build(check),
        Task::Gpt2 { platform } => gpt2::test(platform.as_deref()),
        Task::Bundle => bundle::make(),
        Task::RunBundle { folder, rehearse } => bundle::run::run(folder, rehearse),
    }
}
