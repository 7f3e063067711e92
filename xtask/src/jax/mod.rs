//! Runs JAX's programs on Ebbtide, and compares their results with those of JAX's CPU backend.
//! The Python files in this folder have the programs.

use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::cuda::{self, StandIn};
use crate::python::{Venv, count_passes};
use crate::shell::{capture, run};
use crate::vulkan::{self, Lavapipe};

const PLATFORMS: [&str; 3] = ["cpu", "vulkan", "cuda"];

/// Python with these `words`, where Ebbtide's plugin takes `platform`.
fn python_on(venv: &Venv, words: &str, platform: &str) -> Result<Command> {
    let mut command = venv.python(words);
    let missing = |remedy| format!("{platform} cannot be tested here; to enable it: {remedy}");
    match platform {
        "cpu" => &mut command,
        "vulkan" => {
            Lavapipe::install()?.with_context(|| missing(vulkan::REMEDY))?.validate(&mut command)
        }
        "cuda" => StandIn::install()?.with_context(|| missing(cuda::REMEDY))?.provide(&mut command),
        _ => bail!("the platform must be one of {}", PLATFORMS.join(", ")),
    };
    command.env("EBBTIDE_PLATFORM", platform).env("TF_CPP_MIN_LOG_LEVEL", "3");
    Ok(command)
}

fn comparison(venv: &Venv, platform: &str) -> Result<Command> {
    python_on(venv, "../xtask/src/jax/run.py", platform)
}

/// Runs the programs in the folder `models` on one platform.
pub(crate) fn models(platform: &str) -> Result<()> {
    let venv = Venv::for_models()?;
    venv.install_wheel()?;
    let words = "-m pytest -s -p no:cacheprovider ../xtask/src/jax/models";
    run(&mut python_on(&venv, words, platform)?)
}

/// Times JAX's programs on the CPU and on Vulkan, each beside its peer.
pub(crate) fn bench() -> Result<()> {
    let venv = Venv::with_iree()?;
    venv.install_wheel()?;
    println!("\n== cpu, against JAX's CPU backend");
    run(&mut venv.python("benches/jax_speed.py cpu"))?;
    println!("\n== vulkan, against IREE");
    let mut script = venv.python("benches/jax_speed.py vulkan");
    // Lavapipe is added to the machine's own drivers, and used only if there is no GPU.
    if let Some(lavapipe) = Lavapipe::install()? {
        lavapipe.offer(&mut script);
    }
    run(&mut script)
}

/// Runs the cases that `options` choose on one platform, and prints the table.
pub(crate) fn compare(platform: &str, options: &[String]) -> Result<()> {
    let venv = Venv::required()?;
    venv.install_for_tests()?;
    run(comparison(&venv, platform)?.args(options))
}

/// Runs a different sample on each platform, one with the `newest` JAX, and every variant of the
/// tuned kernels. Returns how many cases passed.
pub(crate) fn samples(venv: &Venv, newest: &Venv) -> Result<usize> {
    venv.install_for_tests()?;
    newest.install_build_for(venv)?;
    let runs = [(venv, "cpu", 130), (venv, "vulkan", 50), (venv, "cuda", 15), (newest, "cpu", 40)];
    let mut passed = 0;
    for (seed, (venv, platform, size)) in runs.into_iter().enumerate() {
        let options = [format!("--sample={size}"), format!("--seed={seed}")];
        passed += count_passes(&capture(comparison(venv, platform)?.args(options))?)?;
    }
    for platform in ["cpu", "vulkan"] {
        let rows = ["--only=^rows/", "--programs=30"];
        passed += count_passes(&capture(comparison(venv, platform)?.args(rows))?)?;
    }
    // Timing would choose only the variants that suit this machine.
    for (platform, variant) in
        [0, 1, 2, 3, 4].map(|it| ("vulkan", it)).into_iter().chain([("cuda", 0)])
    {
        let mut tuned = comparison(venv, platform)?;
        tuned.arg("--only=^tuned/").env("EBBTIDE_TEST_VARIANT", variant.to_string());
        passed += count_passes(&capture(&mut tuned)?)?;
    }
    let mut plugin = newest.python("-m pytest --quiet tests/test_jax.py --platforms cpu");
    Ok(passed + count_passes(&capture(&mut plugin)?)?)
}
