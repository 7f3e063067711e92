//! The list of checks, and how they share the time and the tests.

use std::time::Duration;

use anyhow::{Result, ensure};

use self::Need::*;
use self::Work::*;
use crate::bench::BUNDLE_ONLY;

/// The sum of all checks' seconds. With the unpacking, a run then ends within ten minutes.
pub(super) const TOTAL_SECONDS: u32 = 540;

#[derive(Clone, Copy)]
pub(super) struct Check {
    pub(super) platform: &'static str,
    pub(super) name: &'static str,
    /// Its share of the time. See [`allowance`].
    pub(super) seconds: u32,
    pub(super) needs: &'static [Need],
    pub(super) work: Work,
}

/// What a check does. A command is split at spaces, and its first word is `python` or one of the
/// bundle's programs.
#[derive(Clone, Copy)]
pub(super) enum Work {
    /// Finds the platform's devices. The other checks depend on it.
    Devices,
    Example(&'static str),
    /// Runs tests of a Rust program. See [`Check::owns`].
    Tests {
        program: &'static str,
        patterns: &'static [&'static str],
        processes: usize,
    },
    Pytest(&'static str),
    /// A command that saves criterion's results, and the prefixes of its groups.
    Bench(&'static str, &'static [&'static str]),
    /// A command that prints lines of the form `figures of WORK: FIGURES`, and `not run: WHAT` for
    /// what it has to leave out.
    Figures(&'static str),
}

/// What a check needs besides a device. Without it, the check's row says why it was not run.
#[derive(Clone, Copy)]
pub(super) enum Need {
    PythonModule(&'static str),
    TwoDevices,
    /// XLA's CUDA plugin, and a real GPU.
    CudaPlugin,
    /// Something that no bundle has.
    Absent(&'static str),
}

pub(super) const fn check(
    platform: &'static str,
    name: &'static str,
    seconds: u32,
    work: Work,
) -> Check {
    Check { platform, name, seconds, needs: &[], work }
}

const fn tests(program: &'static str, patterns: &'static [&'static str]) -> Work {
    Tests { program, patterns, processes: 1 }
}

/// Vulkan's scenarios each make a device, which is slow, so several run at once.
const fn vulkan_tests(patterns: &'static [&'static str]) -> Work {
    Tests { program: "test-vulkan", patterns, processes: 4 }
}

const PYTEST: &[Need] = &[PythonModule("numpy"), PythonModule("pytest")];
const OTHER_COLLECTORS: &[&str] = &["::immediate::", "::default_stream::", "::side_stream::"];

/// The checks run in this order. The long ones come last, so they get the time that others leave.
#[rustfmt::skip]
pub(super) const CHECKS: &[Check] = &[
    check("cuda", "devices", 20, Devices),
    check("vulkan", "devices", 20, Devices),

    check("cuda", "stand-in", 0, tests("test-cuda", &["stand_in::"]))
        .needing(&[Absent("the stand-in for the driver")]),
    check("cuda", "checkout", 0, tests("test-cuda", &["the_checkout"]))
        .needing(&[Absent("the repository's files")]),
    check("vulkan", "lavapipe", 0, vulkan_tests(&["on_lavapipe", "the_layer"]))
        .needing(&[Absent("lavapipe, or the validation layer")]),
    check("vulkan", "matrices", 0, tests("test-shaders", &["cooperative_matrices"]))
        .needing(&[Absent("lavapipe's cooperative matrices of 8 × 8")]),

    check("cuda", "digits", 12, tests("test-digits", &["it_reaches"])),
    check("cuda", "own-stream", 5, Example("own-cuda")),
    check("cuda", "binaries", 10, tests("test-cuda", &["version_1", "cubin", "ahead_of_time"])),
    check("cuda", "graphs", 10, tests("test-cuda", &["cuda_graph"])),
    check("cuda", "two-gpus", 10, tests("test-cuda", &["two_gpus::"])).needing(&[TwoDevices]),
    check("cuda", "stablehlo", 20, tests("test-pjrt", &["cuda::on_a_gpu"])).needing(&[CudaPlugin]),
    check("vulkan", "digits", 12, tests("test-digits", &["it_reaches"])),
    check("vulkan", "own-queue", 5, Example("own-vulkan")),
    check("vulkan", "shaders", 18, Tests { program: "test-shaders", patterns: &[], processes: 4 }),

    check("cuda", "benchmarks", 35, Bench("bench-cuda", &["cuda"])),
    check("cuda", "python-benchmarks", 20, Bench("python python/compare.py cuda", &[BUNDLE_ONLY]))
        .needing(&[PythonModule("torch"), PythonModule("cupy")]),
    check("cuda", "traces", 28, Figures("python python/cuda_traces.py traces"))
        .needing(&[PythonModule("numpy")]),
    check("cuda", "jax-speed", 50, Figures("python python/jax_speed.py cuda"))
        .needing(&[PythonModule("jax"), CudaPlugin]),
    check("vulkan", "graph-benchmark", 10, Bench("bench-vulkan-graph", &["vulkan_graph"])),
    check("vulkan", "benchmarks", 25, Bench("bench-vulkan", &[
        "vulkan_dependent", "vulkan_independent", "vulkan_round_trip", "vulkan_churn",
        "vulkan_enqueue",
    ])),

    check("cuda", "python", 30, Pytest("python/tests --gpu-only --platforms cuda")).needing(PYTEST),
    check("vulkan", "python", 30, Pytest("python/tests --gpu-only --platforms vulkan"))
        .needing(PYTEST),
    check("cuda", "conformance", 40, tests("test-cuda", &[])),
    check("vulkan", "conformance", 50, vulkan_tests(&[])),
    check("cuda", "other-collectors", 35, tests("test-cuda", OTHER_COLLECTORS)),
    check("vulkan", "other-collectors", 45, vulkan_tests(OTHER_COLLECTORS)),
];

impl Check {
    pub(super) const fn needing(self, needs: &'static [Need]) -> Self {
        Self { needs, ..self }
    }

    /// Whether this check is the one that runs `test` of its program. A test belongs to the first
    /// of `all` with a pattern that is in its name, or else to the check that has no patterns. So
    /// a new test runs without being listed, and none runs twice.
    pub(super) fn owns(&self, test: &str, all: &[Check]) -> bool {
        let Tests { program: own_program, patterns: own_patterns, .. } = self.work else {
            return false;
        };
        let claims = |other: &&Check| match other.work {
            Tests { program, patterns, .. } => {
                (other.platform, program) == (self.platform, own_program)
                    && patterns.iter().any(|it| test.contains(it))
            }
            _ => false,
        };
        all.iter().find(claims).map_or(own_patterns.is_empty(), |first| first.name == self.name)
    }
}

/// The checks of `all` that have one of these platforms and names, with each platform's search for
/// devices. An empty list allows any.
pub(super) fn choose(all: &[Check], platforms: &[String], names: &[String]) -> Result<Vec<Check>> {
    let allows = |list: &[String], word: &str| list.is_empty() || list.iter().any(|it| it == word);
    let offered: Vec<_> = all.iter().filter(|it| allows(platforms, it.platform)).collect();
    for name in names {
        let known: Vec<_> = offered.iter().map(|it| [it.platform, it.name].join(" ")).collect();
        ensure!(
            offered.iter().any(|it| it.name == name),
            "there is no check {name:?}. The checks are:\n{}",
            known.join("\n")
        );
    }
    let is_named = |check: &Check| allows(names, check.name);
    let is_needed = |check: &Check| {
        matches!(check.work, Devices)
            && offered.iter().any(|it| it.platform == check.platform && is_named(it))
    };
    Ok(offered.iter().filter(|it| is_named(it) || is_needed(it)).map(|&&it| it).collect())
}

/// How long a check with the share `own` may take, when the checks after it have the share `later`
/// and there is `left` for them all. So a check that hangs takes nothing from those after it, and
/// what a check does not use is divided among them.
pub(super) fn allowance(left: Duration, own: u32, later: u32) -> Duration {
    left * own / (own + later).max(1)
}
