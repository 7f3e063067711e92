//! Time on the device: how a queue reports readings of its clock, and how a client reports the work
//! that it has timed.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::contract::Result;
use crate::contract::driver::{Command, Driver};
use crate::time::Point;

/// Receives the readings of a queue's clock for one command. The queue fills it before it reports
/// the command's tick as complete.
///
/// A reading is the time since some moment of the queue's choice. So only the readings of one queue
/// can be compared, and those never fall.
#[derive(Debug, Default)]
pub struct Timestamps(OnceLock<(Vec<Duration>, Instant)>);

impl Timestamps {
    /// The clock for queues that run on the host. The engine reads it too, for library calls that
    /// run [there](crate::contract::library::LibraryMode::OnHost).
    pub fn host_clock() -> Duration {
        static ORIGIN: OnceLock<Instant> = OnceLock::new();
        ORIGIN.get_or_init(Instant::now).elapsed()
    }

    /// Stores the readings, in the order in which they were taken. Only the first call counts.
    pub fn report(&self, readings: Vec<Duration>) {
        let _ = self.0.set((readings, Instant::now()));
    }

    /// The readings. There are none until they have been reported.
    pub fn readings(&self) -> &[Duration] {
        self.0.get().map_or(&[], |(readings, _)| readings)
    }

    /// When the readings were reported, which was soon after the last of them was taken.
    pub fn reported_at(&self) -> Option<Instant> {
        self.0.get().map(|&(_, at)| at)
    }
}

impl<D: Driver> Command<'_, D> {
    /// Calls `take` with each *part* of the command in order, until it fails. A part is what gets
    /// timed: a fill, a copy or a launch. A replay has one for each step that has work to do, and a
    /// barrier has none.
    pub fn try_for_each_part(
        self,
        mut take: impl FnMut(Command<'_, D>) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::Barrier => Ok(()),
            Self::Replay { sequence, bindings } => {
                let mut take_work = |step: Command<'_, D>| match step {
                    Command::Barrier => Ok(()),
                    _ => take(step),
                };
                sequence.steps().iter().try_for_each(|step| step.bind(bindings, &mut take_work))
            }
            _ => take(self),
        }
    }
}

/// One kernel, fill or copy that a device has timed for a recording.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TimedWork {
    /// The command that the work belongs to. An execution's future may have a later tick, since an
    /// execution can be several commands.
    pub command: Point,
    /// The kernel's name, or `fill` or `copy`.
    pub name: String,
    /// When the work began. It is converted from the device's clock, and so is an estimate.
    pub start: Instant,
    /// How long the work took by the device's clock.
    pub duration: Duration,
}

impl TimedWork {
    /// Describes work of the command at `command`.
    pub fn new(command: Point, name: String, start: Instant, duration: Duration) -> Self {
        Self { command, name, start, duration }
    }
}
