//! The test suites, and the table that `cargo xtask test` ends with.

use std::process::Stdio;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::cuda::StandIn;
use crate::pjrt::XlaCpu;
use crate::python::Venv;
use crate::shell::{cargo, has_c_compiler, loom, root, run, run_tests};
use crate::vulkan::Lavapipe;

/// The packages with an example, and its name.
const EXAMPLES: &[(&str, &str)] = &[
    ("ebbtide-refmgr", "interpreter"),
    ("ebbtide-runtime-core", "futures"),
    ("ebbtide-gc", "own_queue"),
    ("ebbtide-engine", "bytes"),
    ("ebbtide-backend-cpu", "raw_queue"),
    ("ebbtide-testkit", "manual_clock"),
    ("ebbtide", "devices"),
    ("ebbtide", "digits"),
];

/// The tests that compile C have this in their names.
const C_SOURCE: &str = "c_source";

enum Verdict {
    Passed(usize),
    /// With what would enable it.
    Skipped(String),
}

type Suite = fn() -> Result<Verdict>;

const SUITES: &[(&str, Suite)] = &[
    ("crates, conformance and properties", || {
        let tests = "test --quiet --workspace --no-fail-fast -- --skip";
        run_tests(cargo(tests).arg(C_SOURCE)).map(Verdict::Passed)
    }),
    ("C kernels", c_kernels),
    ("examples", examples),
    ("Vulkan, under the validation layer", vulkan),
    ("CUDA, on the stand-in", cuda),
    ("PJRT, on XLA's CPU plugin", pjrt),
    ("Python, on each of those backends", python),
    ("Python, free-threaded", free_threaded),
    ("loom models", || models(None).map(Verdict::Passed)),
];

fn c_kernels() -> Result<Verdict> {
    if !has_c_compiler() {
        return Ok(Verdict::Skipped("apt-get install gcc (or set CC)".to_owned()));
    }
    run_tests(cargo("test --quiet --workspace --test cpu_kernels").arg(C_SOURCE))
        .map(Verdict::Passed)
}

fn examples() -> Result<Verdict> {
    for (package, name) in EXAMPLES {
        println!("example {name} of {package}");
        run(cargo("run --quiet --example")
            .arg(name)
            .stdout(Stdio::null())
            .args(["--package", package]))?;
    }
    Ok(Verdict::Passed(EXAMPLES.len()))
}

fn vulkan() -> Result<Verdict> {
    let Some(lavapipe) = Lavapipe::install()? else {
        return Ok(Verdict::Skipped(crate::vulkan::REMEDY.to_owned()));
    };
    run(&mut lavapipe.cargo("run --quiet --package ebbtide-backend-vulkan --example own_queue"))?;
    let mut digits = lavapipe.cargo("test --quiet --workspace --example digits it_reaches");
    let digits = run_tests(digits.env("DIGITS_TEST_PLATFORM", "vulkan"))?;
    let suite = run_tests(&mut lavapipe.cargo("test --quiet --workspace --test vulkan"))?;
    Ok(Verdict::Passed(1 + digits + suite))
}

fn cuda() -> Result<Verdict> {
    let Some(stand_in) = StandIn::install()? else {
        return Ok(Verdict::Skipped(crate::cuda::REMEDY.to_owned()));
    };
    run(stand_in
        .provide(&mut cargo("run --quiet --package ebbtide-backend-cuda --example own_stream")))?;
    let mut digits = cargo("test --quiet --workspace --example digits it_reaches");
    let digits = run_tests(stand_in.provide(&mut digits).env("DIGITS_TEST_PLATFORM", "cuda"))?;
    let suite = run_tests(
        stand_in.provide(&mut cargo("test --quiet --workspace --test cuda -- --test-threads=1")),
    )?;
    Ok(Verdict::Passed(1 + digits + suite))
}

fn pjrt() -> Result<Verdict> {
    let Some(plugin) = XlaCpu::install()? else {
        return Ok(Verdict::Skipped(crate::pjrt::REMEDY.to_owned()));
    };
    run(cargo("run --quiet --package ebbtide-backend-pjrt --example square").arg(&plugin.0))?;
    let mut tests =
        cargo("test --quiet --workspace --test pjrt --example run_module -- --skip cuda::");
    Ok(Verdict::Passed(1 + run_tests(plugin.provide(&mut tests).env("TF_CPP_MIN_LOG_LEVEL", "2"))?))
}

fn python() -> Result<Verdict> {
    match Venv::main()?.filter(|_| has_c_compiler()) {
        Some(venv) => venv.test(&[]).map(Verdict::Passed),
        None => Ok(Verdict::Skipped(crate::python::REMEDY.to_owned())),
    }
}

fn free_threaded() -> Result<Verdict> {
    match Venv::free_threaded()? {
        Some(venv) => {
            // A hundred exits on the CPU show how this interpreter ends.
            let chosen = ["-m", "not peers and not checkout", "-k", "cpu or not test_p5"];
            venv.test(&chosen).map(Verdict::Passed)
        }
        None => Ok(Verdict::Skipped(crate::vulkan::REMEDY.to_owned())),
    }
}

pub(crate) fn models(filter: Option<&str>) -> Result<usize> {
    run_tests(
        loom("test", &root())
            .args(["--workspace", "--no-fail-fast", "--test", "loom"])
            .args(filter),
    )
}

pub(crate) fn test(filter: &str, no_skips: bool) -> Result<()> {
    let time = |(name, suite): &(&'static str, Suite)| {
        println!("\n== {name}");
        let start = Instant::now();
        (*name, suite(), start.elapsed().as_secs())
    };
    let results: Vec<_> = SUITES.iter().filter(|it| it.0.contains(filter)).map(time).collect();
    ensure!(!results.is_empty(), "no suite has {filter:?} in its name");

    println!("\n{:<38}{:>7}  result", "suite", "time");
    let (mut failed, mut skipped) = (0, 0);
    for (name, verdict, seconds) in results {
        failed += usize::from(verdict.is_err());
        skipped += usize::from(matches!(verdict, Ok(Verdict::Skipped(_))));
        let result = match verdict {
            Ok(Verdict::Passed(count)) => format!("{count} passed"),
            Ok(Verdict::Skipped(remedy)) => format!("SKIPPED; to enable it: {remedy}"),
            Err(error) => format!("FAILED: {error:#}"),
        };
        println!("{name:<38}{seconds:>5} s  {result}");
    }
    ensure!(failed == 0, "{failed} of the suites failed");
    ensure!(skipped == 0 || !no_skips, "{skipped} of the suites were skipped, under --no-skips");
    Ok(())
}
