//! The `gpt2` example, a package outside the workspace whose tests download a model.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::cuda::{self, StandIn};
use crate::shell::{cargo, run, run_tests, target};
use crate::vulkan::{self, Lavapipe};

const MANIFEST: &str = "examples/gpt2/Cargo.toml";
const PLATFORMS: [&str; 3] = ["cpu", "vulkan", "cuda"];

fn for_package(mut cargo: Command) -> Command {
    cargo.args(["--manifest-path", MANIFEST, "--target-dir"]).arg(target().join("gpt2"));
    cargo
}

pub(crate) fn lint() -> Result<()> {
    run(cargo("fmt --check --manifest-path").arg(MANIFEST))?;
    run(for_package(cargo("clippy --all-targets")).args(["--", "-D", "warnings"]))
}

/// The tests of the command line use the CPU, so the other platforms run all but those.
fn test_on(platform: &str) -> Result<usize> {
    const TESTS: &str = "test --quiet --test gpt2";
    let missing = |remedy| format!("{platform} cannot be tested here; to enable it: {remedy}");
    let command = match platform {
        "vulkan" => Lavapipe::install()?.with_context(|| missing(vulkan::REMEDY))?.cargo(TESTS),
        "cuda" => {
            let mut command = cargo(TESTS);
            StandIn::install()?.with_context(|| missing(cuda::REMEDY))?.provide(&mut command);
            command
        }
        _ => cargo(TESTS),
    };
    let mut command = for_package(command);
    if platform != "cpu" {
        command.args(["--", "--skip", "command::"]);
    }
    run_tests(command.env("GPT2_TEST_PLATFORM", platform))
}

/// Tests on one platform, or on all.
pub(crate) fn test(only: Option<&str>) -> Result<()> {
    let known = only.is_none_or(|it| PLATFORMS.contains(&it));
    ensure!(known, "the platform must be one of {}", PLATFORMS.join(", "));
    for platform in only.as_ref().map_or(&PLATFORMS[..], std::slice::from_ref) {
        println!("\n== gpt2 on {platform}");
        let start = Instant::now();
        let passed = test_on(platform).with_context(|| format!("gpt2 failed on {platform}"))?;
        println!("{passed} passed on {platform}, in {} s", start.elapsed().as_secs());
    }
    Ok(())
}
