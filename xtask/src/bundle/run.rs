//! What a bundle does on the machine that it has been copied to.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Result, anyhow, ensure};

use super::checks::{self, CHECKS, Check, Need, TOTAL_SECONDS, Work};
use super::harness::Harness;
use super::machine::{self, Machine, NVIDIA, Setup};
use super::process::{self, Finished};
use super::report::{self, Outcome, Report, Row};
use crate::python::count_passes;
use crate::shell::{prepend, python};
use crate::{bench, pjrt};

/// How long one test may take on a GPU before it is taken to hang, and how long on software.
const TEST_LIMIT: Duration = Duration::from_secs(30);
const SOFTWARE_TEST_LIMIT: Duration = Duration::from_secs(180);

const CRITERION: &str = "--bench --warm-up-time 0.2 --measurement-time 0.8 --nresamples 1001";
const PYTEST: &str = "python -m pytest --verbose --tb=short -p report_at_once";
const DESCRIBE_MACHINE: &str = "uname -srm; nproc; cat /etc/os-release; nvidia-smi; \
    ls /dev/nvidia* /dev/dri /etc/vulkan/icd.d /usr/share/vulkan/icd.d /usr/local/nvidia/lib*; \
    ldconfig -p | grep -E 'vulkan|nvidia|libcuda|nvrtc|EGL'";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The unpacked bundle
    #[arg(hide = true)]
    pub(super) folder: PathBuf,
    /// The folder that gets table.md and logs.tar.gz
    #[arg(long, value_name = "DIR", default_value = "ebbtide-results")]
    pub(super) out: PathBuf,
    /// Only this platform
    #[arg(long, value_delimiter = ',', value_parser = ["cuda", "vulkan"])]
    pub(super) platform: Vec<String>,
    /// Only these checks, by their names in the table, with commas between
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    pub(super) check: Vec<String>,
    /// The time that the chosen checks share
    #[arg(long, value_name = "N", default_value_t = TOTAL_SECONDS)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) seconds: u32,
    /// Accept software devices too, and print no figures for them
    #[arg(long)]
    pub(super) rehearse: bool,
}

/// A platform that has a device to check.
struct Platform {
    setup: Setup,
    devices: Vec<String>,
}

impl Platform {
    fn is_hardware(&self) -> bool {
        machine::is_hardware(&self.devices[0])
    }
}

struct Runner<'a> {
    options: &'a Options,
    /// Every check, chosen or not.
    all: &'a [Check],
    machine: Machine<'a>,
    folder: PathBuf,
    vendors: BTreeSet<&'static str>,
    platforms: BTreeMap<&'static str, Platform>,
    cuda_plugin: Option<PathBuf>,
}

impl Runner<'_> {
    fn log(&self, check: &Check) -> PathBuf {
        self.folder.join(format!("logs/{}-{}.txt", check.platform, check.name))
    }

    fn command(&self, check: &Check, words: &str) -> Command {
        let mut words = words.split_whitespace();
        let mut command = match words.next().unwrap_or_default() {
            "python" => python(),
            program => Command::new(self.folder.join("bin").join(program)),
        };
        command.args(words).current_dir(&self.folder);
        prepend(&mut command, "PYTHONPATH", &self.folder.join("python"));
        prepend(&mut command, "PATH", &self.folder.join("compilers/bin"));
        command.env("PYTHONUNBUFFERED", "1").env("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1");
        command.env("DIGITS_TEST_PLATFORM", check.platform).env("VULKAN_TEST_NO_LAYER", "1");
        command.env("CRITERION_HOME", self.folder.join("logs/criterion"));
        command.env("EBBTIDE_CACHE_DIR", self.folder.join("compile-cache"));
        if let Some(platform) = self.platforms.get(check.platform) {
            platform.setup.apply(&mut command);
        }
        if let Some(plugin) = &self.cuda_plugin
            && check.needs.iter().any(|need| matches!(need, Need::CudaPlugin))
        {
            pjrt::provide(&mut command, "xla-cuda", plugin);
        }
        command
    }

    /// Tries each setup until one reaches a GPU. Returns that, or else the first that has a software
    /// device, together with the output of the attempts.
    fn search(&self, check: &Check, deadline: Instant) -> Result<(Option<Platform>, Finished)> {
        let setups = machine::setups(check.platform, &self.machine, &self.folder)?;
        let mut best: Option<Platform> = None;
        let mut first_failure = None;
        let mut output = String::new();
        let mut ending = process::Ending::OutOfTime;
        for (index, setup) in setups.iter().enumerate() {
            let mut command = self.command(check, &format!("devices {}", check.platform));
            setup.apply(command.env("VK_LOADER_DEBUG", "error,warn"));
            // An attempt that hangs leaves half of the time to those after it.
            let left = deadline.saturating_duration_since(Instant::now());
            let kept = if index + 1 < setups.len() { left / 2 } else { Duration::ZERO };
            let attempt = process::run(command, &self.log(check), deadline - kept)?;
            let last_line = attempt.output.lines().last().unwrap_or_default();
            output += &format!("With {}, {}: {last_line}\n", setup.name, attempt.ending);
            ending = attempt.ending;
            let devices = machine::listed_devices(check.platform, &attempt.output);
            if devices.is_empty() {
                if !ending.is_success() {
                    first_failure.get_or_insert(attempt);
                }
                continue;
            }
            let found = Platform { setup: setup.clone(), devices };
            if found.is_hardware() {
                return Ok((Some(found), attempt));
            }
            best.get_or_insert(found);
        }
        if let Some(failure) = first_failure {
            ending = failure.ending;
            output = failure.output + &output;
        }
        Ok((best, Finished { ending, output }))
    }

    /// Looks for the devices of a platform, and requires it to reach the GPUs that it should.
    fn find_devices(&mut self, check: &Check, deadline: Instant) -> Result<Outcome> {
        let (found, Finished { ending, output }) = self.search(check, deadline)?;
        let is_cuda = check.platform == "cuda";
        let reached_gpu = found.as_ref().is_some_and(Platform::is_hardware);
        if is_cuda && reached_gpu {
            self.vendors.insert(NVIDIA);
        }
        let vendors = self.vendors.iter().copied();
        let expected: Vec<_> = vendors.filter(|&it| !is_cuda || it == NVIDIA).collect();
        let vendors = expected.join(" and ");
        let usable = found.filter(|_| reached_gpu || self.options.rehearse);
        let listing =
            usable.as_ref().map(|it| format!("{}, with {}", it.devices.join("; "), it.setup.name));
        self.platforms.extend(usable.map(|it| (check.platform, it)));

        let failed = |summary| Outcome::failed(summary, &output);
        Ok(match listing {
            _ if !reached_gpu && !expected.is_empty() => {
                failed(format!("a GPU of {vendors} is present, but was not reached"))
            }
            _ if !ending.is_success() => failed(ending.to_string()),
            Some(listing) if expected.len() > 1 && !self.machine.has_chosen_driver => {
                failed(format!(
                    "GPUs of {vendors} are present, but only the first of these is tested: \
                     {listing}. Run once for each, with VK_DRIVER_FILES naming its driver"
                ))
            }
            Some(listing) => Outcome::Passed(listing),
            None if self.options.platform.is_empty() => {
                Outcome::NotRun("the machine has no GPU for it".to_owned())
            }
            None => failed("it was asked for, but has no GPU".to_owned()),
        })
    }

    /// Why `check` cannot run here, if it cannot.
    fn obstacle(&self, check: &Check) -> Option<String> {
        let Some(platform) = self.platforms.get(check.platform) else {
            return Some("there is no device".to_owned());
        };
        let has_module = |name| {
            let mut find = python();
            let code = "import importlib.util as it, sys; \
                sys.exit(sys.version_info < (3, 11) or not it.find_spec(sys.argv[1]))";
            find.args(["-c", code, name]);
            let deadline = Instant::now() + Duration::from_secs(10);
            let finished = process::run(find, &self.folder.join("logs/needs.txt"), deadline);
            finished.is_ok_and(|it| it.ending.is_success())
        };
        let lacking = check.needs.iter().filter_map(|need| match *need {
            Need::PythonModule(name) => {
                (!has_module(name)).then(|| format!("Python 3.11 or later with {name}"))
            }
            Need::TwoDevices => (platform.devices.len() < 2).then(|| "two devices".to_owned()),
            Need::CudaPlugin => (!platform.is_hardware() || self.cuda_plugin.is_none())
                .then(|| "a GPU, and JAX's CUDA plugin".to_owned()),
            Need::Absent(what) => Some(what.to_owned()),
        });
        let lacking: Vec<_> = lacking.collect();
        (!lacking.is_empty()).then(|| format!("it needs {}", lacking.join(" and ")))
    }

    /// Runs a check. A benchmark that fails still adds the figures that it has to `figures`.
    fn perform(
        &mut self,
        check: &Check,
        deadline: Instant,
        figures: &mut Vec<(String, String)>,
    ) -> Result<Outcome> {
        let log = self.log(check);
        let on_hardware = self.platforms.get(check.platform).is_some_and(Platform::is_hardware);
        let mut add_figures = |work: &str, measured: String| {
            let shown = if on_hardware { measured } else { "not shown without a GPU".to_owned() };
            figures.push((work.to_owned(), shown));
        };
        let run = |words: &str| process::run(self.command(check, words), &log, deadline);
        let (finished, summary) = match check.work {
            Work::Devices => return self.find_devices(check, deadline),
            Work::Tests { program, processes, .. } => {
                let harness = Harness {
                    program: &|| self.command(check, program),
                    log: &log,
                    deadline,
                    test_limit: if on_hardware { TEST_LIMIT } else { SOFTWARE_TEST_LIMIT },
                };
                let mut names = harness.list()?;
                names.retain(|name| check.owns(name, self.all));
                return harness.run(&names, processes);
            }
            Work::Example(words) => (run(words)?, Ok("ran".to_owned())),
            Work::Pytest(arguments) => {
                let finished = run(&format!("{PYTEST} {arguments}"))?;
                let last_line = finished.output.lines().last().unwrap_or_default();
                let counts = last_line.trim_matches(['=', ' ']);
                let summary = count_passes(counts).map(|_| counts.to_owned());
                (finished, summary)
            }
            Work::Bench(words, prefixes) => {
                let options = if words.starts_with("python") { "" } else { CRITERION };
                let finished = run(&format!("{words} {options}"))?;
                let results = [self.folder.join("logs/criterion")];
                let mut summary = Ok("ran".to_owned());
                for (work, result) in prefixes.iter().flat_map(|it| bench::figures(&results, it)) {
                    match result {
                        Ok(measured) => add_figures(work, measured.to_string()),
                        Err(missing) => summary = summary.and(Err(missing)),
                    }
                }
                (finished, summary)
            }
            Work::Figures(words) => {
                let finished = run(words)?;
                let lines = finished.output.lines();
                let found: Vec<_> = lines
                    .filter_map(|it| it.strip_prefix("figures of ")?.split_once(": "))
                    .collect();
                for (work, measured) in &found {
                    add_figures(work, (*measured).to_owned());
                }
                let left_out = finished.output.lines().filter(|it| it.starts_with("not run: "));
                let summary = match found.len() {
                    0 => Err(anyhow!("it printed no figures")),
                    _ => Ok(left_out.fold("ran".to_owned(), |all, line| all + "; " + line)),
                };
                (finished, summary)
            }
        };
        let Finished { ending, output } = finished;
        Ok(match summary {
            _ if !ending.is_success() => Outcome::failed(ending.to_string(), &output),
            Ok(summary) => Outcome::Passed(summary),
            Err(error) => Outcome::failed(format!("{error:#}"), &output),
        })
    }

    /// Runs the unfinished checks among the first `count` of `chosen`, each in its part of the time
    /// until `end`. The rows of `report` are those of `chosen`.
    fn run_first(
        &mut self,
        count: usize,
        chosen: &[Check],
        report: &mut Report,
        end: Instant,
    ) -> Result<()> {
        let is_waiting = |row: &Row| matches!(row.outcome, Outcome::Unfinished);
        for (index, check) in chosen.iter().enumerate().take(count) {
            if !is_waiting(&report.rows[index]) {
                continue;
            }
            let later = chosen.iter().zip(&report.rows).skip(index + 1);
            let later = later.filter(|(_, row)| is_waiting(row)).map(|(it, _)| it.seconds).sum();
            let start = Instant::now();
            let allowed = checks::allowance(end - start, check.seconds, later);
            let row = &mut report.rows[index];
            let outcome = self.perform(check, start + allowed, &mut row.figures);
            row.outcome = outcome.unwrap_or_else(|it| Outcome::failed(format!("{it:#}"), ""));
            row.took = Some(start.elapsed());
            // The run goes on if nobody is listening any more, as when a connection has dropped.
            // Such a write would also get past the capture of this file's tests.
            if !cfg!(test) {
                let _ = write!(std::io::stderr(), "{}", row.markdown());
            }
            report.save()?;
        }
        Ok(())
    }

    fn run_all(&mut self, chosen: &[Check], report: &mut Report, end: Instant) -> Result<()> {
        let mut describe = Command::new("/bin/sh");
        describe.args(["-c", DESCRIBE_MACHINE]);
        let soon = Instant::now() + (end - Instant::now()) / 50;
        process::run(describe, &self.folder.join("logs/machine.txt"), soon)?;

        // The checks that cannot run are found next, so that the others get their time.
        let searches = chosen.iter().take_while(|it| matches!(it.work, Work::Devices)).count();
        self.run_first(searches, chosen, report, end)?;
        for (check, row) in chosen.iter().zip(&mut report.rows).skip(searches) {
            if let Some(obstacle) = self.obstacle(check) {
                row.outcome = Outcome::NotRun(obstacle);
            }
        }
        report.save()?;
        self.run_first(chosen.len(), chosen, report, end)
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let has_chosen_driver = env::var_os("VK_DRIVER_FILES").is_some();
    run_on(Machine { root: Path::new("/"), has_chosen_driver }, CHECKS, options)
}

/// Runs those of `all` that `options` chooses.
pub(super) fn run_on(machine: Machine, all: &[Check], options: &Options) -> Result<()> {
    let end = Instant::now() + Duration::from_secs(options.seconds.into());
    let chosen = checks::choose(all, &options.platform, &options.check)?;
    let folder = path::absolute(&options.folder)?;
    let version = fs::read_to_string(folder.join("version"))?;
    let mut report = Report {
        title: format!("Ebbtide at {}", version.trim()),
        out: options.out.clone(),
        rows: chosen.iter().map(|it| Row::new(it.platform, it.name)).collect(),
    };
    report.save()?;
    fs::create_dir(folder.join("logs"))?;
    let mut runner = Runner {
        options,
        all,
        machine,
        folder: folder.clone(),
        vendors: machine::gpu_vendors(machine.root),
        platforms: BTreeMap::new(),
        cuda_plugin: pjrt::find_cuda_plugin(),
    };
    let result =
        report::archiving(&folder, &options.out, || runner.run_all(&chosen, &mut report, end));
    // The table comes last, for a reader who sees only the end of the output.
    println!("{}\n{}", report.failures(), report.table());
    println!("The table and the logs are in {}.", options.out.display());
    result?;

    let failed = report.rows.iter().filter(|row| matches!(row.outcome, Outcome::Failed { .. }));
    let failed = failed.count();
    ensure!(failed == 0, "{failed} of the checks failed");
    ensure!(!runner.platforms.is_empty(), "this machine has no GPU that Ebbtide can use");
    for name in &options.check {
        let ran = |row: &Row| row.check == name && matches!(row.outcome, Outcome::Passed(_));
        ensure!(report.rows.iter().any(ran), "the check {name} was asked for, but could not run");
    }
    Ok(())
}
