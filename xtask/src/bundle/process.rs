//! Runs one program with a deadline, and keeps what it prints in a log.
//!
//! The program writes straight to the log's file, so its output survives whatever ends it or us.

use std::fmt;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// A program is stopped once it has printed this much, so that the archive of logs stays small.
const MAX_OUTPUT: usize = 8 << 20;
const POLL: Duration = Duration::from_millis(20);
/// How long to wait for a killed program. One that is stuck in a driver may never end.
const KILL_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ending {
    Exited(ExitStatus),
    OutOfTime,
    TooMuchOutput,
    /// The caller of [`watch`] had seen enough.
    Stopped,
}

impl Ending {
    pub(super) fn is_success(self) -> bool {
        matches!(self, Self::Exited(status) if status.success())
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(status) => write!(f, "it ended with {status}"),
            Self::OutOfTime => write!(f, "it ran out of time"),
            Self::TooMuchOutput => write!(f, "it printed more than {} MiB", MAX_OUTPUT >> 20),
            Self::Stopped => write!(f, "it was stopped"),
        }
    }
}

pub(super) struct Finished {
    pub(super) ending: Ending,
    /// Standard output and standard error together.
    pub(super) output: String,
}

/// A process group that is killed when this is dropped, or when the runner dies in any way. So
/// no test's child is left holding the GPU.
struct Group {
    /// A shell that kills its own group once its input, which only we hold open, is closed.
    leader: Child,
}

impl Group {
    fn new() -> Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", "read -r line; kill -s KILL 0"]);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { leader: spawn_in_group(&mut shell, 0)? })
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // Waiting closes the shell's input first.
        let _ = self.leader.wait();
    }
}

/// Starts `command` in the group of the process `leader`, or in a new group if that is 0.
#[cfg(unix)]
fn spawn_in_group(command: &mut Command, leader: u32) -> Result<Child> {
    std::os::unix::process::CommandExt::process_group(command, leader.try_into()?);
    command.spawn().with_context(|| format!("could not start {:?}", command.get_program()))
}

#[cfg(not(unix))]
fn spawn_in_group(_command: &mut Command, _leader: u32) -> Result<Child> {
    None.context("a bundle runs only on Linux")
}

/// Runs `command` until it ends or `deadline` passes, and adds its output to the file `log`.
pub(super) fn run(command: Command, log: &Path, deadline: Instant) -> Result<Finished> {
    watch(command, log, deadline, |_| false)
}

/// Like [`run`], but keeps calling `should_stop` with the whole lines that are new, if any.
pub(super) fn watch(
    mut command: Command,
    log: &Path,
    deadline: Instant,
    mut should_stop: impl FnMut(&str) -> bool,
) -> Result<Finished> {
    let mut writer = File::options().create(true).append(true).open(log)?;
    let arguments: Vec<_> = command.get_args().take(12).collect();
    writeln!(writer, "\n$ {:?} {arguments:?}", command.get_program())?;
    let mut reader = File::open(log)?;
    reader.seek(SeekFrom::End(0))?;
    let mut reader = reader.take(MAX_OUTPUT as u64);

    let group = Group::new()?;
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer.try_clone()?);
    let mut child = spawn_in_group(&mut command, group.leader.id())?;
    let mut output = Vec::new();
    let mut watched = 0;
    let ending = loop {
        // The status is read first, so that a program that has ended has all its output read.
        let status = child.try_wait()?;
        reader.read_to_end(&mut output)?;
        let unwatched = &output[watched..];
        let whole = unwatched.iter().rposition(|&it| it == b'\n').map_or(0, |end| end + 1);
        let stop = should_stop(&String::from_utf8_lossy(&unwatched[..whole]));
        watched += whole;
        match status {
            _ if output.len() >= MAX_OUTPUT => break Ending::TooMuchOutput,
            Some(status) => break Ending::Exited(status),
            None if stop => break Ending::Stopped,
            None if Instant::now() >= deadline => break Ending::OutOfTime,
            None => thread::sleep(POLL),
        }
    };

    drop(group);
    let killed = Instant::now();
    while child.try_wait()?.is_none() && killed.elapsed() < KILL_WAIT {
        thread::sleep(POLL);
    }
    if ending == Ending::TooMuchOutput {
        writer.set_len(reader.get_mut().stream_position()?)?;
    }
    writeln!(writer, "\n[{ending}]")?;
    Ok(Finished { ending, output: String::from_utf8_lossy(&output).into_owned() })
}
