//! The two files that a run leaves: `table.md` and `logs.tar.gz`.
//!
//! Nothing is left to do at the end of a run, since the runner may be killed at any moment. The
//! table has every row from the start and is written again after each check, and the archive is
//! made again every few seconds. Each file replaces its predecessor in one step.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

const ARCHIVE_INTERVAL: Duration = Duration::from_secs(2);

/// A line of output that contains one of these starts the message of a failure.
const MESSAGE_STARTS: [&str; 4] =
    ["panicked at", "Traceback (most recent", "Fatal Python error", "Failure in "];
/// How many lines are quoted from the start of each message, and from the end of the output.
const QUOTED_LINES: usize = 12;

/// One thing that went wrong.
#[derive(Debug)]
pub(super) struct Failure {
    title: String,
    /// The lines of the output that explain it.
    quote: String,
}

impl Failure {
    pub(super) fn new(title: String, output: &str) -> Self {
        let lines: Vec<_> = output.lines().filter(|line| !line.trim().is_empty()).collect();
        let mut quote = String::new();
        let mut quoted_until = 0;
        for (index, line) in lines.iter().enumerate() {
            if MESSAGE_STARTS.iter().any(|it| line.contains(it)) {
                quoted_until = index + QUOTED_LINES;
            }
            if index < quoted_until || index + QUOTED_LINES >= lines.len() {
                quote += &format!("    {line:.1000}\n");
            }
        }
        Self { title, quote }
    }
}

#[derive(Debug)]
pub(super) enum Outcome {
    Unfinished,
    /// The check does not apply here, for this reason. That is no failure.
    NotRun(String),
    Passed(String),
    Failed {
        summary: String,
        failures: Vec<Failure>,
    },
}

impl Outcome {
    /// The outcome of a check that has run. It has passed unless there are `failures`.
    pub(super) fn of(summary: String, failures: Vec<Failure>) -> Self {
        if failures.is_empty() { Self::Passed(summary) } else { Self::Failed { summary, failures } }
    }

    /// A failure with one cause, which `output` may explain.
    pub(super) fn failed(summary: String, output: &str) -> Self {
        Self::of(summary.clone(), vec![Failure::new(summary, output)])
    }

    fn cell(&self) -> String {
        match self {
            Self::Unfinished => "UNFINISHED: the run ended before this check did".to_owned(),
            Self::NotRun(reason) => format!("not run: {reason}"),
            Self::Passed(summary) => summary.clone(),
            Self::Failed { summary, .. } => format!("FAILED: {summary}"),
        }
    }
}

pub(super) struct Row {
    pub(super) platform: &'static str,
    pub(super) check: &'static str,
    pub(super) outcome: Outcome,
    pub(super) took: Option<Duration>,
    /// What a benchmark has measured: the work, and its figures.
    pub(super) figures: Vec<(String, String)>,
}

impl Row {
    pub(super) fn new(platform: &'static str, check: &'static str) -> Self {
        Self { platform, check, outcome: Outcome::Unfinished, took: None, figures: Vec::new() }
    }

    pub(super) fn markdown(&self) -> String {
        let line = |cells: [&str; 4]| {
            let cells = cells.map(|it| it.trim().replace('|', "\\|").replace('\n', "; "));
            format!("| {} |\n", cells.join(" | "))
        };
        let seconds = self.took.map(|it| it.as_secs().to_string()).unwrap_or_default();
        let mut text = line([self.platform, self.check, &seconds, &self.outcome.cell()]);
        text.extend(self.figures.iter().map(|(work, figures)| line(["", work, "", figures])));
        text
    }
}

pub(super) struct Report {
    pub(super) title: String,
    pub(super) out: PathBuf,
    pub(super) rows: Vec<Row>,
}

impl Report {
    pub(super) fn table(&self) -> String {
        let mut rows: Vec<_> = self.rows.iter().collect();
        rows.sort_by_key(|row| row.platform);
        let rows: String = rows.into_iter().map(Row::markdown).collect();
        let head = "| Platform | Check | Seconds | Result |\n|---|---|---|---|";
        format!("# {}\n\n{head}\n{rows}", self.title)
    }

    /// A section for each failure, with its messages.
    pub(super) fn failures(&self) -> String {
        let mut text = String::new();
        for Row { platform, check, outcome, .. } in &self.rows {
            let Outcome::Failed { failures, .. } = outcome else { continue };
            for Failure { title, quote } in failures {
                text += &format!("\n## {platform}, {check}: {title}\n\n{quote}");
            }
        }
        text
    }

    pub(super) fn save(&self) -> Result<()> {
        let partial = self.out.join("table.partial");
        fs::create_dir_all(&self.out)
            .and_then(|()| fs::write(&partial, self.table() + &self.failures()))
            .and_then(|()| fs::rename(&partial, self.out.join("table.md")))
            .with_context(|| format!("cannot write to {}; name another --out", self.out.display()))
    }
}

/// Packs the folder `logs` within `parent`.
fn archive(parent: &Path, out: &Path) -> Result<()> {
    let partial = out.join("logs.partial");
    let mut tar = Command::new("tar");
    tar.args(["-czf", "-", "logs"]).current_dir(parent).stdout(fs::File::create(&partial)?);
    let packed = tar.output().context("could not start tar")?;
    // Status 1 means that a log grew while it was read.
    let complaint = String::from_utf8_lossy(&packed.stderr);
    ensure!(matches!(packed.status.code(), Some(0 | 1)), "tar failed: {complaint}");
    Ok(fs::rename(partial, out.join("logs.tar.gz"))?)
}

/// Runs `body`, and meanwhile and afterwards packs the folder `logs` within `parent` into `out`.
pub(super) fn archiving(
    parent: &Path,
    out: &Path,
    body: impl FnOnce() -> Result<()>,
) -> Result<()> {
    thread::scope(|scope| {
        // Nothing is sent on this channel. It disconnects when `body` returns or panics.
        let (running, ended) = mpsc::channel::<()>();
        let archiver = scope.spawn(move || {
            loop {
                // Only the last attempt has to succeed.
                let _ = archive(parent, out);
                if ended.recv_timeout(ARCHIVE_INTERVAL) != Err(RecvTimeoutError::Timeout) {
                    return archive(parent, out);
                }
            }
        });
        let result = body();
        drop(running);
        result.and(archiver.join().expect("archiving does not panic"))
    })
}
