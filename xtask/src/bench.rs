//! Runs the criterion benchmarks, and sets each median against its baseline's from the same run.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};

use crate::pjrt::XlaCpu;
use crate::python::Venv;
use crate::shell::{cargo, run, target};
use crate::vulkan::Lavapipe;

/// A group, our function and the baseline's in it, what they time, and the target for their ratio.
type Comparison = (&'static str, [&'static str; 2], &'static str, Option<f64>);

const PLAIN: [&str; 2] = ["ebbtide", "baseline"];
const IN_FLIGHT: [&str; 2] = ["in_flight", "baseline"];
const WGPU: [&str; 2] = ["ebbtide", "wgpu"];
const JAX: [&str; 2] = ["ebbtide", "jax"];
const TORCH: [&str; 2] = ["ebbtide", "torch"];
const CUPY: [&str; 2] = ["ebbtide", "cupy"];
const ALLOWED: [&str; 2] = ["ebbtide", "allowed"];
const ASH: [&str; 2] = ["ebbtide", "ash"];

const COMPARISONS: &[Comparison] = &[
    ("refmgr_1", PLAIN, "refmgr add and collect, one thread", Some(1.0)),
    ("refmgr_2", PLAIN, "refmgr add and collect, two producers", Some(0.4)),
    ("pool_10000", PLAIN, "pool free and allocate, 10,000 live", Some(2.0)),
    ("pool_100000", PLAIN, "pool free and allocate, 100,000 live", Some(2.0)),
    ("pool_10000", IN_FLIGHT, "the same with frees in flight, 10,000", Some(2.0)),
    ("pool_100000", IN_FLIGHT, "the same with frees in flight, 100,000", Some(2.0)),
    ("launches", PLAIN, "tiny launches, to completion", Some(1.5)),
    ("round_trip", PLAIN, "launch and wait", Some(2.0)),
    ("round_trip_idle", PLAIN, "launch and wait after 1 ms idle", None),
    ("put", PLAIN, "256 MiB put from a slice", Some(1.1)),
    ("read", PLAIN, "256 MiB read into a slice", Some(1.1)),
    ("saxpy", PLAIN, "saxpy over 256 MiB", Some(1.1)),
    ("graph_enqueue", PLAIN, "enqueue a graph of 100 kernels, against launches", Some(0.2)),
    ("graph_loop", PLAIN, "host time of a loop of 3 kernels, against launches", Some(0.2)),
    ("graph_compile", PLAIN, "compile and load 10,000 nodes, against 1,000", Some(15.0)),
    ("graph_compile_narrow", PLAIN, "the same with short lifetimes", Some(15.0)),
    ("pjrt_execute", PLAIN, "PJRT: tiny execute and wait, against the C API", Some(1.25)),
    ("vulkan_dependent", WGPU, "1,000 dependent dispatches, against wgpu", None),
    ("vulkan_independent", WGPU, "1,000 independent dispatches, against wgpu", None),
    ("vulkan_dependent", ASH, "1,000 dependent dispatches, against ash", Some(1.05)),
    ("vulkan_independent", ASH, "1,000 independent dispatches, against ash", Some(1.05)),
    ("vulkan_round_trip", WGPU, "launch and wait, against wgpu", None),
    ("vulkan_churn", WGPU, "1,000 × allocate, use and drop, against wgpu", None),
    ("vulkan_enqueue", WGPU, "host time to enqueue 1,000 dispatches, against wgpu", Some(1.0)),
    ("vulkan_enqueue_new", WGPU, "the same with a new output each time", Some(1.0)),
    (
        "vulkan_graph",
        PLAIN,
        "enqueue a graph of 100 kernels on Vulkan, against launches",
        Some(0.2),
    ),
    (
        "python_launch",
        ["in_place", "jax"],
        "Python: launch and wait, against jax.jit",
        Some(1.0 / 3.0),
    ),
    ("python_launch", JAX, "Python: the same with a new output each time", Some(0.2)),
    ("python_put", JAX, "Python: small put, against jax.device_put", Some(1.0 / 30.0)),
    ("python_vulkan", WGPU, "Python: 200 dispatches, against wgpu-py", Some(1.0 / 3.0)),
    ("python_import", JAX, "Python: import and CPU client, against jax", Some(1.0 / 30.0)),
    ("python_release", ALLOWED, "Python: a lent array's release while idle", Some(1.0)),
    ("python_interrupt", ALLOWED, "Python: the answer to Ctrl-C", Some(1.0)),
    ("python_execute", JAX, "Python: tiny module and wait, against jax.jit", Some(1.0 / 1.5)),
    ("python_block", JAX, "Python: transformer block, against jax.jit", Some(1.05)),
    (
        "python_call_site",
        ["ebbtide", "walk_stack"],
        "Python: a stack of 20 frames, against walk_stack",
        Some(0.5),
    ),
    ("python_live_arrays", JAX, "Python: live_arrays at 100,000, against jax", Some(1.0)),
    ("python_heap_profile", JAX, "Python: heap_profile at 100,000, against jax", Some(1.0 / 3.0)),
    ("cuda_launches", PLAIN, "1,000 empty launches, against cuLaunchKernel", Some(1.15)),
    ("cuda_wait_50us", PLAIN, "a kernel of 50 µs to completion, against raw calls", None),
    ("cuda_wait_150us", PLAIN, "a kernel of 150 µs to completion, against raw calls", None),
    ("cuda_wait_500us", PLAIN, "a kernel of 500 µs to completion, against raw calls", None),
    ("cuda_fill_large", PLAIN, "256 MiB fill of 8-byte values, against a 4-byte memset", None),
    ("cuda_fill_small", PLAIN, "4 KiB fill of 8-byte values, against a 4-byte memset", None),
    ("cuda_graph", PLAIN, "enqueue a graph on CUDA, against launches", Some(0.2)),
    ("cuda_allocate", PLAIN, "allocate and free, against cuMemAllocAsync", Some(1.0 / 3.0)),
    ("cuda_upload", PLAIN, "256 MiB from pinned memory, against a raw copy", Some(1.0 / 0.95)),
    ("cuda_download", PLAIN, "256 MiB to pinned memory, against a raw copy", Some(1.0 / 0.95)),
    (
        "cuda_overlap",
        ["ebbtide", "upload|compute"],
        "upload with compute, against the longer alone",
        Some(1.1),
    ),
    ("cuda_python_launch", TORCH, "Python: launch and wait, against PyTorch", None),
    ("cuda_python_launch", CUPY, "Python: launch and wait, against CuPy", None),
    ("cuda_python_put", TORCH, "Python: small put, against PyTorch", None),
    ("cuda_python_put", CUPY, "Python: small put, against CuPy", None),
];

/// Many short rounds keep work and its baseline close in time, on a machine whose speed changes.
const ROUNDS: usize = 7;

/// The groups that only the bundle measures, since their peers are too large to install.
pub(crate) const BUNDLE_ONLY: &str = "cuda_python";

/// A cargo command for the package of heavy peers, which is outside the workspace.
pub(crate) fn peers(cargo: impl Fn(&str) -> Command, words: &str) -> Command {
    let mut command = cargo(words);
    command
        .args(["--manifest-path", "benches/peers/Cargo.toml", "--target-dir"])
        .arg(target().join("peers"));
    command
}

/// Our median time and the baseline's, in nanoseconds.
pub(crate) struct Figures {
    ours: f64,
    baseline: f64,
    /// The most that their ratio should be.
    target: Option<f64>,
}

impl Figures {
    fn ratio(&self) -> f64 {
        self.ours / self.baseline
    }

    fn cells(&self) -> [String; 4] {
        let duration = |nanos: f64| match nanos {
            ..1e3 => format!("{nanos:.1} ns"),
            ..1e6 => format!("{:.2} µs", nanos / 1e3),
            _ => format!("{:.1} ms", nanos / 1e6),
        };
        let &Self { ours, baseline, target } = self;
        let ratio = self.ratio();
        let verdict = |most: f64| {
            format!(
                "≤ {}{}",
                (most * 1e3).round() / 1e3,
                if ratio <= most { "" } else { ", missed" }
            )
        };
        [
            duration(ours),
            duration(baseline),
            format!("{ratio:.*}", if ratio < 0.1 { 3 } else { 2 }),
            target.map_or("none".to_owned(), verdict),
        ]
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [ours, baseline, ratio, target] = self.cells();
        write!(f, "{ours} against {baseline}: {ratio} (target {target})")
    }
}

/// A benchmark function's median time. If `functions` names several with `|` between them, it is
/// that of the slowest.
fn median_nanos(results: &Path, group: &str, functions: &str) -> Result<f64> {
    functions.split('|').try_fold(0f64, |slowest, function| {
        let path = results.join(group).join(function).join("new/estimates.json");
        let text = fs::read_to_string(&path)
            .with_context(|| format!("no result for {group}/{function}"))?;
        let estimates: serde_json::Value = serde_json::from_str(&text)?;
        Ok(slowest.max(
            estimates["median"]["point_estimate"].as_f64().context("criterion gave no median")?,
        ))
    })
}

/// Whether `group` starts with `prefix`. Those for the bundle alone have to be asked for by name.
fn is_chosen(group: &str, prefix: &str) -> bool {
    group.starts_with(prefix) && group.starts_with(BUNDLE_ONLY) == (prefix == BUNDLE_ONLY)
}

/// The comparisons of the groups that `prefix` chooses, each from the round with the median ratio. A
/// round without a group's folder has not run it.
pub(crate) fn figures(rounds: &[PathBuf], prefix: &str) -> Vec<(&'static str, Result<Figures>)> {
    let middle = |&(group, functions, _, target): &Comparison| {
        let of = |round: &PathBuf| {
            let [ours, baseline] = functions.map(|it| median_nanos(round, group, it));
            Ok(Figures { ours: ours?, baseline: baseline?, target })
        };
        let ran = rounds.iter().filter(|round| round.join(group).exists());
        let mut all = ran.map(of).collect::<Result<Vec<_>>>()?;
        ensure!(!all.is_empty(), "no result for {group}");
        all.sort_by(|a, b| a.ratio().total_cmp(&b.ratio()));
        Ok(all.swap_remove(all.len() / 2))
    };
    let chosen = COMPARISONS.iter().filter(|(group, ..)| is_chosen(group, prefix));
    chosen.map(|it| (it.2, middle(it))).collect()
}

/// Prints the pool's figures for the traces in `folder`, or else for generated ones.
fn replay_traces(folder: Option<PathBuf>) -> Result<()> {
    // Cargo runs a benchmark in its package's folder.
    let folder = folder.map(std::path::absolute).transpose()?;
    run(cargo("bench --quiet --package ebbtide-gc --bench traces --").args(folder))
}

pub(crate) fn compare(prefix: &str, traces: Option<PathBuf>) -> Result<()> {
    let groups = || COMPARISONS.iter().map(|it| it.0).filter(|group| is_chosen(group, prefix));
    ensure!(groups().count() > 0, "no benchmark group starts with {prefix:?}");
    if "pool".starts_with(prefix) {
        replay_traces(traces)?;
    } else {
        ensure!(traces.is_none(), "a folder of traces goes with `cargo xtask bench pool`");
    }
    // No figure may come from an earlier run.
    let results = target().join("criterion");
    if results.exists() {
        fs::remove_dir_all(&results)?;
    }
    let rounds: Vec<_> = (0..ROUNDS).map(|round| results.join(round.to_string())).collect();
    let measure = |mut bench: Command| {
        bench.args("-- --warm-up-time 0.3 --measurement-time 1 --nresamples 1001".split(' '));
        bench.arg(format!("^{prefix}"));
        rounds.iter().try_for_each(|round| run(bench.env("CRITERION_HOME", round)))
    };
    let wants = |platform| groups().any(|group| group.starts_with(platform));
    if groups()
        .any(|group| !["vulkan", "cuda", "pjrt", "python"].iter().any(|it| group.starts_with(it)))
    {
        measure(cargo("bench --package ebbtide --benches"))?;
    }
    if wants("vulkan") {
        // Lavapipe is added to the machine's own drivers, and used only if there is no GPU.
        let lavapipe = Lavapipe::install()?;
        let cargo = |words: &str| {
            lavapipe.as_ref().map_or_else(|| cargo(words), |it| it.as_fallback(words))
        };
        measure(peers(cargo, "bench --bench vulkan --bench vulkan_graph"))?;
    }
    if wants("pjrt") {
        let plugin = XlaCpu::install()?.context(crate::pjrt::REMEDY)?;
        let mut bench = cargo("bench --package ebbtide --bench pjrt");
        plugin.provide(&mut bench);
        measure(bench)?;
    }
    if wants("python") {
        let venv = Venv::required()?;
        venv.install_wheel()?;
        let mut script = venv.python("benches/compare.py cpu vulkan");
        if let Some(lavapipe) = Lavapipe::install()? {
            lavapipe.offer(&mut script);
        }
        // The script alternates with its baselines by itself, so it runs once.
        run(script.env("CRITERION_HOME", &rounds[0]))?;
    }
    let no_gpu =
        wants("cuda") && cargo("run --quiet --example devices cuda").output()?.stdout.is_empty();
    if wants("cuda") && !no_gpu {
        measure(cargo("bench --package ebbtide --bench cuda"))?;
    }

    println!("\n| Work | Ebbtide | Baseline | Ratio | Target |\n|---|---|---|---|---|");
    for (group, (work, figures)) in groups().zip(figures(&rounds, prefix)) {
        match no_gpu && group.starts_with("cuda") {
            true => println!("| {work} | not measured: no CUDA GPU | | | |"),
            false => println!("| {work} | {} |", figures?.cells().join(" | ")),
        }
    }
    Ok(())
}

#[test]
fn a_comparison_comes_whole_from_the_round_with_the_median_ratio() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let rounds = ["a", "b", "c", "not run"].map(|name| folder.path().join(name));
    for (round, nanos) in rounds.iter().zip([[30, 10], [2, 1], [9, 9]]) {
        for (function, nanos) in PLAIN.into_iter().zip(nanos) {
            let path = round.join("saxpy").join(function).join("new");
            fs::create_dir_all(&path)?;
            let estimates = serde_json::json!({"median": {"point_estimate": nanos}});
            fs::write(path.join("estimates.json"), estimates.to_string())?;
        }
    }
    let cells = figures(&rounds, "saxpy").remove(0).1?.cells();
    assert_eq!(cells, ["2.0 ns", "1.0 ns", "2.00", "≤ 1.1, missed"]);
    assert!(figures(&rounds, "put").remove(0).1.is_err());
    Ok(())
}
