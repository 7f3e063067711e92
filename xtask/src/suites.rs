//! The test suites, and the table that `cargo xtask test` ends with.

use std::process::Command;
use std::sync::Mutex;
use std::time::Instant;
use std::{iter, thread};

use anyhow::{Result, ensure};

use crate::cuda::StandIn;
use crate::mpi::{self, workspace};
use crate::pjrt::XlaCpu;
use crate::python::Venv;
use crate::shell::{
    self, cargo, has, has_c_compiler, holding_back, loom, root, run, run_tests, scrubbed, target,
};
use crate::vulkan::Lavapipe;

/// The examples that need no driver or plugin.
const EXAMPLES: &[&str] = &[
    "interpreter",
    "futures",
    "own_queue",
    "bytes",
    "raw_queue",
    "manual_clock",
    "plan_graph",
    "print_module",
    "write_profile",
    "print_kernel",
    "lower_module",
    "list_devices",
    "devices",
    "own_driver",
    "digits",
];

/// The tests that compile C have this in their names.
const C_SOURCE: &str = "c_source";

/// The tests of the bundle's runner, which need xz and Python, have this in their names.
const BUNDLE: &str = "bundle::tests::";

/// The packages with loom models. The testkit has those of the engine and the facade.
pub(crate) const MODELLED: &str = "-p ebbtide-refmgr -p ebbtide-runtime-core -p ebbtide-gc \
    -p ebbtide-backend-cpu -p ebbtide-backend-cuda -p ebbtide-backend-pjrt -p ebbtide-testkit";

enum Verdict {
    Passed(usize),
    /// The suite cannot run here. The text says what would enable it.
    Skipped(&'static str),
}

type Suite = fn() -> Result<Verdict>;

/// The suites that run side by side. Most of them wait a lot, or use one core. The long ones come
/// first, so that the lanes end together.
const SUITES: &[(&str, Suite)] = &[
    ("Python, on each backend", python),
    ("loom models", models_in_turn),
    ("JAX's programs, against XLA", jax),
    ("CUDA, on the stand-in", cuda),
    ("Vulkan, under the validation layer", vulkan),
    ("crates, conformance and properties", crates),
    ("Python, free-threaded", free_threaded),
    ("C kernels", c_kernels),
    ("Vulkan, with SPIR-V and unchecked GLSL", shaders),
    ("PJRT, on XLA's CPU plugin", pjrt),
    ("examples", examples),
    ("PJRT, on Ebbtide's own plugin", own_plugin),
    ("CUDA's names, in NVIDIA's driver", cuda_names),
    ("the GPU bundle's runner", bundle_runner),
];

/// How many suites run at once.
const LANES: usize = 2;

/// These suites run after the others. Open MPI polls, so beside other work each of its messages
/// would cost a time slice.
const ALONE: &[(&str, Suite)] =
    &[("MPI, on two processes", two_processes), ("Python, with mpi4py", mpi4py)];

fn tests(words: &str) -> String {
    format!("test --quiet {} {words}", workspace())
}

fn example(name: &str) -> Result<Command> {
    run(&mut cargo(&format!("build --quiet {} --example {name}", workspace())))?;
    Ok(scrubbed(target().join("debug/examples").join(name)))
}

/// Every test that needs only Rust.
fn crates() -> Result<Verdict> {
    let words = format!("--no-fail-fast -- --skip {C_SOURCE} --skip {BUNDLE}");
    run_tests(&mut cargo(&tests(&words))).map(Verdict::Passed)
}

/// Each schedule maps and unmaps its threads' stacks. With two models at once in a process, that
/// would take nearly a third of the time.
fn models_in_turn() -> Result<Verdict> {
    run_tests(models_command().env("RUST_TEST_THREADS", "1")).map(Verdict::Passed)
}

fn bundle_runner() -> Result<Verdict> {
    if !cfg!(target_os = "linux") || !has("xz") || !has(shell::python().get_program()) {
        return Ok(Verdict::Skipped("apt-get install xz-utils python3, on Linux"));
    }
    run_tests(cargo(&tests("--bin ebbtide-xtask")).arg(BUNDLE)).map(Verdict::Passed)
}

fn c_kernels() -> Result<Verdict> {
    if !has_c_compiler() {
        return Ok(Verdict::Skipped("apt-get install gcc (or set CC)"));
    }
    run_tests(cargo(&tests("--test cpu_kernels")).arg(C_SOURCE)).map(Verdict::Passed)
}

fn examples() -> Result<Verdict> {
    EXAMPLES.iter().try_for_each(|name| run(&mut example(name)?))?;
    Ok(Verdict::Passed(EXAMPLES.len()))
}

fn vulkan() -> Result<Verdict> {
    let Some(lavapipe) = Lavapipe::install()? else {
        return Ok(Verdict::Skipped(crate::vulkan::REMEDY));
    };
    run(lavapipe.provide(&mut example("own_vk_queue")?))?;
    let mut digits = lavapipe.cargo(&tests("--example digits it_reaches"));
    let digits = run_tests(digits.env("DIGITS_TEST_PLATFORM", "vulkan"))?;
    let suite = run_tests(&mut lavapipe.cargo(&tests("--test vulkan")))?;
    Ok(Verdict::Passed(1 + digits + suite))
}

fn shaders() -> Result<Verdict> {
    let Some(lavapipe) = Lavapipe::install()? else {
        return Ok(Verdict::Skipped(crate::vulkan::REMEDY));
    };
    if !crate::vulkan::has_shader_compilers() {
        return Ok(Verdict::Skipped(crate::vulkan::COMPILERS_REMEDY));
    }
    run_tests(&mut lavapipe.cargo(&tests("--test shaders"))).map(Verdict::Passed)
}

fn cuda() -> Result<Verdict> {
    let Some(stand_in) = StandIn::install()? else {
        return Ok(Verdict::Skipped(crate::cuda::REMEDY));
    };
    run(stand_in.provide(&mut example("own_stream")?))?;
    let mut digits = cargo(&tests("--example digits it_reaches"));
    let digits = run_tests(stand_in.provide(&mut digits).env("DIGITS_TEST_PLATFORM", "cuda"))?;
    let suite = run_tests(stand_in.provide(&mut cargo(&tests("--test cuda -- --test-threads=1"))))?;
    Ok(Verdict::Passed(1 + digits + suite))
}

fn cuda_names() -> Result<Verdict> {
    Ok(crate::cuda_names::check()?.map_or(Verdict::Skipped(crate::vulkan::REMEDY), Verdict::Passed))
}

fn pjrt() -> Result<Verdict> {
    let Some(plugin) = XlaCpu::install()? else {
        return Ok(Verdict::Skipped(crate::pjrt::REMEDY));
    };
    let Some(venv) = Venv::main()? else {
        return Ok(Verdict::Skipped(crate::python::REMEDY));
    };
    run(example("square")?.arg(&plugin.0))?;
    run(example("plugin_version")?.arg(&plugin.0))?;
    let mut tests = cargo(&tests("--test pjrt --example run_module -- --skip cuda::"));
    venv.provide_ffi_headers(&mut tests)?;
    Ok(Verdict::Passed(2 + run_tests(plugin.provide(&mut tests).env("TF_CPP_MIN_LOG_LEVEL", "2"))?))
}

fn own_plugin() -> Result<Verdict> {
    if !has_c_compiler() {
        return Ok(Verdict::Skipped("apt-get install gcc (or set CC)"));
    }
    run_tests(&mut cargo(&tests("--test plugin"))).map(Verdict::Passed)
}

fn two_processes() -> Result<Verdict> {
    if !mpi::is_present() {
        return Ok(Verdict::Skipped(mpi::REMEDY));
    }
    // One of the tests runs this example, so it is built first.
    example("digits")?;
    run_tests(&mut cargo(&tests("--test mpi"))).map(Verdict::Passed)
}

fn python() -> Result<Verdict> {
    match Venv::main()?.filter(|_| has_c_compiler()) {
        Some(venv) => venv.test(&["-m", "not mpi"]).map(Verdict::Passed),
        None => Ok(Verdict::Skipped(crate::python::REMEDY)),
    }
}

fn jax() -> Result<Verdict> {
    let Some(newest) = Venv::newest_jax()? else {
        return Ok(Verdict::Skipped(crate::vulkan::REMEDY));
    };
    match Venv::main()?.filter(|_| has_c_compiler()) {
        Some(venv) => crate::jax::samples(&venv, &newest).map(Verdict::Passed),
        None => Ok(Verdict::Skipped(crate::python::REMEDY)),
    }
}

fn mpi4py() -> Result<Verdict> {
    if !mpi::is_present() {
        return Ok(Verdict::Skipped(mpi::REMEDY));
    }
    match Venv::main()? {
        Some(venv) => venv.test(&["-m", "mpi"]).map(Verdict::Passed),
        None => Ok(Verdict::Skipped(crate::python::REMEDY)),
    }
}

fn free_threaded() -> Result<Verdict> {
    match Venv::free_threaded()? {
        Some(venv) => {
            // The test of exits starts a hundred processes. On the CPU alone, that is enough to
            // show how this interpreter ends.
            let chosen = [
                "-m",
                "not peers and not checkout and not mpi",
                "-k",
                "cpu or not exits_while_daemon_threads_wait",
            ];
            venv.test(&chosen).map(Verdict::Passed)
        }
        None => Ok(Verdict::Skipped(crate::vulkan::REMEDY)),
    }
}

fn models_command() -> Command {
    loom(&format!("test --quiet {MODELLED} --no-fail-fast --test loom"), &root())
}

pub(crate) fn models(filter: Option<&str>) -> Result<usize> {
    run_tests(models_command().args(filter))
}

/// Downloads while the first suite is built. A suite that needs what fails here tries again, and says so.
fn download() {
    let _ = (Lavapipe::install(), XlaCpu::install(), Venv::main(), Venv::free_threaded());
    let _ = Venv::newest_jax();
    let _ = StandIn::install_nvrtc();
    let _ = crate::cuda_names::install_drivers();
}

pub(crate) fn test(filter: &str, no_skips: bool) -> Result<()> {
    let began = Instant::now();
    if filter.is_empty() {
        println!("== building, and downloading what the suites need");
        let built = thread::scope(|scope| {
            scope.spawn(download);
            // Cargo ignores `--test NAME` beside `--tests`, so these need a command of their own.
            run(&mut cargo(&format!("build {} --examples --tests", workspace())))?;
            let by_name = "--test vulkan --test shaders --test cuda --test pjrt --test plugin";
            run(&mut cargo(&format!("build {} {by_name}", workspace())))
        });
        built?;
        println!("== testing; each suite's output is shown when it ends");
    }
    let time = |(name, suite): &(&'static str, Suite)| {
        let start = Instant::now();
        let (verdict, log) = holding_back(suite);
        println!("\n== {name}\n{log}");
        (*name, verdict, start.elapsed().as_secs())
    };
    let chosen =
        |suites: &'static [(&str, Suite)]| suites.iter().filter(|it| it.0.contains(filter));
    let waiting = Mutex::new(chosen(SUITES));
    let lane = || Vec::from_iter(iter::from_fn(|| waiting.lock().ok()?.next()).map(time));
    let mut results: Vec<_> = thread::scope(|scope| {
        let lanes = [(); LANES].map(|()| scope.spawn(lane));
        lanes.into_iter().flat_map(|it| it.join().expect("no suite panics")).collect()
    });
    results.extend(chosen(ALONE).map(time));
    results.sort_by_key(|(name, ..)| name.to_lowercase());
    ensure!(!results.is_empty(), "no suite has {filter:?} in its name");

    println!("\n{:<38}{:>7}  result", "suite", "time");
    let mut failed = 0;
    let mut skipped = 0;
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
    println!("{:<38}{:>5} s", "all, with building", began.elapsed().as_secs());
    ensure!(failed == 0, "{failed} of the suites failed");
    ensure!(skipped == 0 || !no_skips, "{skipped} of the suites were skipped, under --no-skips");
    Ok(())
}
