//! What a bundle does on the machine that it has been copied to.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use self::Kind::*;
use crate::bench::{self, BUNDLE_ONLY};
use crate::pjrt;
use crate::python::count_passes;
use crate::shell::{count_tests, prepend, python};

/// A device whose name contains one of these is not hardware.
const SOFTWARE: [&str; 3] = ["llvmpipe", "SwiftShader", "stand-in"];
/// The time for all checks, which leaves a margin within eight minutes.
const TOTAL: Duration = Duration::from_secs(470);

/// What to make of a program that has ended well.
#[derive(Clone, Copy)]
enum Kind {
    Example,
    Tests,
    /// Tests that need two devices.
    TestsOfTwo,
    /// Tests that need XLA's CUDA plugin, and a real GPU.
    TestsOfPlugin,
    Pytest,
    /// A benchmark, with the prefix of its groups.
    Bench(&'static str),
}

#[derive(Clone, Copy)]
struct Check<'a> {
    name: &'a str,
    kind: Kind,
    /// The program and its arguments. A word that starts with `+` is no argument, but names a module
    /// that Python must have for this check.
    words: &'a str,
    /// The longest that it may take.
    seconds: u64,
}

const fn check<'a>(name: &'a str, kind: Kind, words: &'a str, seconds: u64) -> Check<'a> {
    Check { name, kind, words, seconds }
}

/// On each platform, the checks that are cheap or tell most come first.
#[rustfmt::skip]
const CHECKS: &[(&str, &[Check])] = &[
    ("cuda", &[
        check("digits", Tests, "test-digits it_reaches", 40),
        check("gc on a stream of one's own", Example, "own-cuda", 20),
        check("benchmarks", Bench("cuda"), "bench-cuda --bench --warm-up-time 0.5 --measurement-time 2", 60),
        check("StableHLO on XLA's CUDA plugin", TestsOfPlugin, "test-pjrt cuda::on_a_gpu", 40),
        check("conformance and kernels", Tests,
            "test-cuda --test-threads=1 --skip stand_in --skip two_gpus --skip the_checkout", 180),
        check("copies between two GPUs", TestsOfTwo, "test-cuda --test-threads=1 two_gpus", 40),
        check("Python", Pytest,
            "python +numpy +pytest -m pytest -q python/tests --platforms cuda --gpu-only", 90),
        check("Python beside its peers", Bench(BUNDLE_ONLY),
            "python +torch +cupy python/benches/compare.py cuda", 50),
    ]),
    ("vulkan", &[
        check("digits", Tests, "test-digits it_reaches", 40),
        check("gc on a queue of one's own", Example, "own-vulkan", 20),
        // The next check prints its figure.
        check("the benchmark of a graph", Example,
            "bench-vulkan-graph --bench --warm-up-time 0.5 --measurement-time 2", 20),
        check("benchmarks", Bench("vulkan"),
            "bench-vulkan --bench --warm-up-time 0.5 --measurement-time 2", 60),
        check("conformance and kernels, with no layer", Tests,
            "test-vulkan --test-threads=4 --skip on_lavapipe --skip the_layer", 180),
    ]),
];

/// The modules that `words` names and Python lacks.
fn missing_modules(words: &str) -> Vec<&str> {
    let lacks = |module: &&str| {
        let check =
            format!("import importlib.util as it, sys; sys.exit(not it.find_spec({module:?}))");
        !python().args(["-c", &check]).output().is_ok_and(|it| it.status.success())
    };
    words.split(' ').filter_map(|word| word.strip_prefix('+')).filter(lacks).collect()
}

struct Bundle {
    folder: PathBuf,
    deadline: Instant,
    cuda_plugin: Option<PathBuf>,
    rows: Vec<[String; 3]>,
    failures: usize,
}

impl Bundle {
    /// Returns what the program printed.
    fn run(&self, platform: &str, check: Check) -> Result<String> {
        let Check { name, kind, words, seconds } = check;
        let log =
            Path::new("logs").join(format!("{platform} {name}.txt").replace([' ', ',', '\''], "-"));
        let file = File::create(self.folder.join(&log))?;
        let mut words = words.split(' ').filter(|word| !word.starts_with('+'));
        let mut command = match words.next().unwrap_or_default() {
            "python" => python(),
            program => Command::new(self.folder.join("bin").join(program)),
        };
        prepend(&mut command, "PYTHONPATH", &self.folder.join("python"));
        command.args(words).current_dir(&self.folder).stdin(Stdio::null());
        command.envs([("DIGITS_TEST_PLATFORM", platform), ("VULKAN_TEST_NO_LAYER", "1")]);
        command.env("CRITERION_HOME", self.folder.join("logs/criterion"));
        if let TestsOfPlugin = kind
            && let Some(plugin) = &self.cuda_plugin
        {
            pjrt::provide(&mut command, "xla-cuda", plugin);
        }
        let mut child = command.stdout(file.try_clone()?).stderr(file).spawn()?;
        let deadline = self.deadline.min(Instant::now() + Duration::from_secs(seconds));
        while child.try_wait()?.is_none() {
            if Instant::now() >= deadline {
                child.kill()?;
                bail!("it ran out of time; see {}", log.display());
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        let status = child.wait()?;
        ensure!(status.success(), "{status}; see {}", log.display());
        Ok(String::from_utf8_lossy(&fs::read(self.folder.join(log))?).into_owned())
    }

    fn note(&mut self, platform: &str, what: &str, result: Result<String>) {
        self.failures += usize::from(result.is_err());
        let result = result.unwrap_or_else(|error| format!("FAILED: {error:#}"));
        eprintln!("{platform}, {what}: {result}");
        self.rows.push([platform.to_owned(), what.to_owned(), result]);
    }

    /// Returns whether there was a device to check.
    fn check(&mut self, platform: &'static str, checks: &[Check], rehearse: bool) -> Result<bool> {
        let listing =
            self.run(platform, check("devices", Example, &format!("devices {platform}"), 30))?;
        let is_device = |line: &&str| {
            line.starts_with(&format!("{platform}:")) && !line.starts_with(&format!("{platform}: "))
        };
        let devices: Vec<_> = listing.lines().filter(is_device).collect();
        let real =
            devices.first().is_some_and(|first| !SOFTWARE.iter().any(|it| first.contains(it)));
        let usable = real || (rehearse && !devices.is_empty());
        let found = listing.trim().replace('\n', "; ");
        self.note(
            platform,
            "devices",
            Ok(if usable { found } else { format!("no GPU, so nothing ran ({found})") }),
        );
        for &check @ Check { name, kind, words, .. } in checks.iter().filter(|_| usable) {
            let missing = missing_modules(words);
            let passed = |count| format!("{count} passed");
            let result = match kind {
                _ if !missing.is_empty() => {
                    Ok(format!("not run: Python lacks {}", missing.join(", ")))
                }
                TestsOfTwo if devices.len() < 2 => Ok("not run: there is one".to_owned()),
                TestsOfPlugin if !real || self.cuda_plugin.is_none() => {
                    Ok("not run: it needs a GPU, and JAX's CUDA plugin".to_owned())
                }
                Tests | TestsOfTwo | TestsOfPlugin => {
                    self.run(platform, check).and_then(|log| count_tests(&log)).map(passed)
                }
                Pytest => self.run(platform, check).and_then(|log| count_passes(&log)).map(passed),
                Example | Bench(_) => self.run(platform, check).map(|_| "ran".to_owned()),
            };
            let prefix = match kind {
                Bench(prefix) if result.is_ok() && missing.is_empty() => prefix,
                _ => {
                    self.note(platform, name, result);
                    continue;
                }
            };
            for (work, figures) in bench::figures(&[self.folder.join("logs/criterion")], prefix) {
                let shown = |it: bench::Figures| {
                    if real { it.to_string() } else { "measured, but not on a GPU".to_owned() }
                };
                self.note(platform, work, figures.map(shown));
            }
        }
        Ok(usable)
    }
}

/// A rehearsal accepts software devices, and prints no figure of theirs.
pub(crate) fn run(folder: PathBuf, rehearse: bool) -> Result<()> {
    let logs = folder.join("logs");
    if logs.exists() {
        fs::remove_dir_all(&logs)?;
    }
    fs::create_dir(logs)?;
    let deadline = Instant::now() + TOTAL;
    let cuda_plugin = pjrt::find_cuda_plugin();
    let mut bundle = Bundle { folder, deadline, cuda_plugin, rows: Vec::new(), failures: 0 };
    let mut any = false;
    for (platform, checks) in CHECKS {
        match bundle.check(platform, checks, rehearse) {
            Ok(checked) => any |= checked,
            Err(error) => bundle.note(platform, "devices", Err(error)),
        }
    }
    println!("\n| Platform | Check | Result |\n|---|---|---|");
    bundle.rows.iter().for_each(|row| println!("| {} |", row.join(" | ")));
    ensure!(bundle.failures == 0, "{} of the checks failed", bundle.failures);
    ensure!(any, "this machine has no GPU that Ebbtide can use");
    Ok(())
}
