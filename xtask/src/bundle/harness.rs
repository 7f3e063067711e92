//! Runs the tests of a Rust test program so that no test can hide the results of others.
//!
//! A test that fails may have lost the GPU for its whole process, and one that crashes or hangs
//! ends it. So after any of those, the remaining tests go on in a new process. Output is not
//! captured, because the harness would print a panic's message only when all tests have ended.

use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::process::{self, Ending};
use super::report::{Failure, Outcome};

/// How each line of the harness's JSON output about one test starts.
const EVENT: &str = r#"{ "type": "test""#;

pub(super) struct Harness<'a> {
    /// Makes a command for the test program, with no arguments.
    pub(super) program: &'a (dyn Fn() -> Command + Sync),
    pub(super) log: &'a Path,
    pub(super) deadline: Instant,
    /// A test that takes longer than this is taken to hang.
    pub(super) test_limit: Duration,
}

#[derive(Default)]
struct Tally {
    passed: usize,
    not_reached: usize,
    failures: Vec<Failure>,
}

/// What one process has reported, up to its first failure.
struct Progress {
    passed: Vec<String>,
    /// The test that has started and not passed.
    current: Option<String>,
    has_failed: bool,
    /// What has been printed since the latest test started.
    output: String,
    latest_event: Instant,
}

impl Progress {
    fn new() -> Self {
        Self {
            passed: Vec::new(),
            current: None,
            has_failed: false,
            output: String::new(),
            latest_event: Instant::now(),
        }
    }

    fn read(&mut self, line: &str) {
        if self.has_failed {
            return;
        }
        // A test may have printed a part of a line just before the event.
        let (printed, event) = line.split_at(line.find(EVENT).unwrap_or(line.len()));
        self.output.extend([printed, "\n"]);
        let Ok(event) = serde_json::from_str::<serde_json::Value>(event) else { return };
        self.latest_event = Instant::now();
        match event["event"].as_str() {
            Some("started") => {
                self.current = event["name"].as_str().map(str::to_owned);
                self.output.clear();
            }
            Some("ok") => self.passed.extend(self.current.take()),
            // This only warns that the test is slow.
            Some("timeout") => {}
            verdict => {
                let message = event["message"].as_str().or(verdict.filter(|&it| it != "failed"));
                self.output.extend(message);
                self.has_failed = true;
            }
        }
    }
}

/// The names in what a test program prints for `--list`.
pub(super) fn test_names(listing: &str) -> impl Iterator<Item = &str> {
    listing.lines().filter_map(|line| line.strip_suffix(": test"))
}

impl Harness<'_> {
    /// The names of all the program's tests.
    pub(super) fn list(&self) -> Result<Vec<String>> {
        let mut command = (self.program)();
        command.arg("--list");
        let listed = process::run(command, &self.log.with_extension("list"), self.deadline)?;
        let ending = listed.ending;
        ensure!(ending.is_success(), "listing the tests: {ending}: {:.300}", listed.output);
        Ok(test_names(&listed.output).map(str::to_owned).collect())
    }

    /// Runs the named tests, divided among so many processes at once.
    pub(super) fn run(&self, names: &[String], processes: usize) -> Result<Outcome> {
        ensure!(!names.is_empty(), "no test has a name that this check selects");
        let run_share = |index: usize| {
            let share = names.iter().skip(index).step_by(processes).collect();
            self.run_in_turn(share, &self.log.with_extension(format!("{index}.txt")))
        };
        let shares: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> =
                (0..processes).map(|index| scope.spawn(move || run_share(index))).collect();
            threads.into_iter().map(|it| it.join().expect("watching does not panic")).collect()
        });
        let mut all = Tally::default();
        for share in shares {
            let share = share?;
            all.passed += share.passed;
            all.not_reached += share.not_reached;
            all.failures.extend(share.failures);
        }
        let mut summary = format!("{} of {} passed", all.passed, names.len());
        if all.not_reached > 0 {
            summary += &format!(", and {} were not reached", all.not_reached);
        }
        Ok(Outcome::of(summary, all.failures))
    }

    fn run_in_turn(&self, mut waiting: Vec<&String>, log: &Path) -> Result<Tally> {
        let mut tally = Tally::default();
        while !waiting.is_empty() {
            let mut command = (self.program)();
            // The harness writes JSON only if it takes itself for a nightly one.
            command.env("RUSTC_BOOTSTRAP", "1").args(["-Zunstable-options", "--format=json"]);
            command.args(["--test-threads=1", "--nocapture", "--exact"]).args(&waiting);
            let mut progress = Progress::new();
            let finished = process::watch(command, log, self.deadline, |lines| {
                lines.lines().for_each(|line| progress.read(line));
                progress.has_failed || progress.latest_event.elapsed() > self.test_limit
            })?;

            let before = waiting.len();
            waiting.retain(|&name| {
                !progress.passed.contains(name) && progress.current.as_ref() != Some(name)
            });
            tally.passed += progress.passed.len();
            let cause = match finished.ending {
                _ if progress.has_failed => "it failed".to_owned(),
                Ending::Stopped => format!("it hung for {:?}", self.test_limit),
                ending => ending.to_string(),
            };
            let is_complete = waiting.is_empty() && progress.current.is_none();
            if !(is_complete && finished.ending.is_success()) {
                let test = progress.current.as_deref().unwrap_or("outside any test");
                tally.failures.push(Failure::new(format!("{test}: {cause}"), &progress.output));
            }
            if waiting.len() == before || Instant::now() >= self.deadline {
                break;
            }
        }
        tally.not_reached = waiting.len();
        Ok(tally)
    }
}
