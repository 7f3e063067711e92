//! `cargo xtask`: everything that checks or measures the workspace.

mod api;
mod bench;
mod bundle;
mod cross;
mod cuda;
mod cuda_names;
mod gpt2;
mod instructions;
mod jax;
mod lint;
mod mpi;
mod mutants;
mod outside;
mod pjrt;
mod python;
mod sanitize;
mod shell;
mod suites;
mod vulkan;
mod wheel;

use anyhow::Result;
use clap::Parser;

use crate::shell::{cargo, run_tests};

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
    /// Run the linters and `cargo deny`, with warnings denied, and compare the API
    Lint,
    /// Compare the public API with the listings in xtask/api/, and prove that releases' programs work
    Api {
        /// Rewrite the listings instead
        #[arg(long)]
        update: bool,
        /// Write the files in tests/released/ for the release at this commit instead
        #[arg(long, value_name = "COMMIT", conflicts_with = "update")]
        freeze: Option<String>,
    },
    /// Run the Rust tests under AddressSanitizer and ThreadSanitizer
    Sanitize { only: Option<sanitize::Sanitizer> },
    /// Run the tests as a Windows build under Wine and an aarch64 build under QEMU, and type-check
    /// for macOS
    Cross { only: Option<cross::System> },
    /// Run eight threads with random drops and faults, and require that memory stays flat
    Soak {
        #[arg(default_value_t = 10)]
        minutes: u32,
    },
    /// Use each library alone from outside the checkout, as packaged and as last committed
    Outside,
    /// Run the benchmarks, and print each ratio beside its target
    Bench {
        /// Only the groups whose name starts with this, or `jax` for JAX's programs
        filter: Option<String>,
        /// For `pool`: a folder of allocation traces to replay, in place of the generated ones
        traces: Option<std::path::PathBuf>,
        /// Count the hot paths' instructions with callgrind instead
        #[arg(long, conflicts_with = "filter")]
        instructions: bool,
        /// Count them at this commit too, and fail if any has since risen by more than 2%
        #[arg(long, value_name = "COMMIT", requires = "instructions")]
        against: Option<String>,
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
    /// Compare JAX's programs on Ebbtide with the same on JAX's CPU backend
    Jax {
        /// cpu, vulkan or cuda
        #[arg(default_value = "cpu")]
        platform: String,
        /// Options that choose the cases; see `-- --help`
        #[arg(last = true)]
        options: Vec<String>,
    },
    /// Run Keras, Flax and models past the memory limit under JAX. It downloads a model
    JaxModels {
        /// cpu, vulkan or cuda
        #[arg(default_value = "cpu")]
        platform: String,
    },
    /// Make target/bundle, which checks and measures a GPU machine with no toolchain
    Bundle {
        /// A folder of allocation traces for it to replay, in place of the generated ones
        traces: Option<std::path::PathBuf>,
    },
    /// Checks and measures Ebbtide on this machine's GPUs
    #[command(hide = true, override_usage = "sh run.sh [OPTIONS]")]
    RunBundle(bundle::run::Options),
}

fn soak(minutes: u32) -> Result<()> {
    let mut test = cargo(&format!("test --quiet {} --test soak -- --nocapture", mpi::workspace()));
    run_tests(test.env("SOAK_SECONDS", (60 * u64::from(minutes)).to_string())).map(drop)
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Test { filter, no_skips } => suites::test(&filter.unwrap_or_default(), no_skips),
        Task::Loom { filter } => suites::models(filter.as_deref()).map(drop),
        Task::Mutants { filter } => mutants::check(&filter.unwrap_or_default()),
        Task::Lint => lint::all(),
        Task::Api { freeze: Some(commit), .. } => api::released::freeze(&commit),
        Task::Api { update, .. } => api::compare(update),
        Task::Sanitize { only } => sanitize::check(only),
        Task::Cross { only } => cross::check(only),
        Task::Soak { minutes } => soak(minutes),
        Task::Outside => outside::check(),
        Task::Bench { instructions: true, against, .. } => instructions::count(against.as_deref()),
        Task::Bench { filter: Some(filter), traces: None, .. } if filter == "jax" => jax::bench(),
        Task::Bench { filter, traces, .. } => bench::compare(&filter.unwrap_or_default(), traces),
        Task::Wheel { check } => wheel::build(check),
        Task::Gpt2 { platform } => gpt2::test(platform.as_deref()),
        Task::Jax { platform, options } => jax::compare(&platform, &options),
        Task::JaxModels { platform } => jax::models(&platform),
        Task::Bundle { traces } => bundle::make(traces),
        Task::RunBundle(options) => bundle::run::run(&options),
    }
}
