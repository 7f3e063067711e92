//! The log of the commands that are timed on their devices while the client is being recorded.
//!
//! Note [Two clocks]: a device's clock has its own origin, so each stream's readings have to be
//! placed on the host's. A reading was taken before it was reported. So of all the stream's
//! commands, the one that was reported soonest after its last reading gives the closest bound, and
//! all the stream's readings are placed by that one.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbtide_runtime_core::contract::timing::{TimedWork, Timestamps};
use ebbtide_runtime_core::sync::{AtomicBool, Mutex, Ordering, Rank};
use ebbtide_runtime_core::{Frontier, Point, Timeline};

/// The log keeps only the latest commands, which have at most this many parts together. It always
/// keeps the very latest.
const MAX_PARTS: usize = 100_000;
/// The most bytes of a part's name that are kept.
const MAX_NAME: usize = 200;

/// One client's log. It is empty unless a recording is in progress.
pub(crate) struct TimingLog {
    /// Whether `entries` is set. Its accesses are relaxed and pair with nothing, because it is only
    /// a hint: whoever finds it true checks `entries` itself, under the lock.
    is_on: AtomicBool,
    entries: Mutex<Option<Entries>>,
}

struct Entries {
    /// The commands that were issued before the recording began, and so are no part of it.
    earlier: Frontier,
    commands: VecDeque<TimedCommand>,
    /// How many parts `commands` have together.
    parts: usize,
    /// The streams that jobs have borrowed, each with the point of its job.
    borrowed: Vec<(Arc<Timeline>, Point)>,
}

struct TimedCommand {
    /// The timeline of the stream whose clock is read.
    clock: Arc<Timeline>,
    /// The point that the work is shown at: the command's own, or that of the job which issued it.
    point: Point,
    /// The name of each part. There is one more reading than there are parts.
    names: Vec<String>,
    timestamps: Arc<Timestamps>,
}

/// A reading of a stream's clock, and a time on the host's that is known to be no earlier.
#[derive(Clone, Copy)]
struct Anchor {
    reading: Duration,
    host: Instant,
}

impl Anchor {
    /// The host's time for another reading of the same clock.
    fn place(self, reading: Duration) -> Instant {
        match reading.checked_sub(self.reading) {
            Some(later) => self.host + later,
            None => self.host.checked_sub(self.reading - reading).unwrap_or(self.host),
        }
    }
}

/// The part of `name` that the log keeps.
pub(crate) fn shortened(name: &str) -> String {
    name[..name.floor_char_boundary(MAX_NAME)].to_owned()
}

impl TimingLog {
    pub(super) fn new() -> Self {
        Self { is_on: AtomicBool::new(false), entries: Mutex::new(Rank::Leaf, None) }
    }

    /// Whether commands are to be timed.
    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Relaxed)
    }

    /// Begins to log the commands that come after the points of `earlier`.
    pub(crate) fn start(&self, earlier: Frontier) {
        let fresh = Entries { earlier, commands: VecDeque::new(), parts: 0, borrowed: Vec::new() };
        let _previous = self.replace(Some(fresh));
    }

    fn replace(&self, new: Option<Entries>) -> Option<Entries> {
        let mut entries = self.entries.lock();
        self.is_on.store(new.is_some(), Ordering::Relaxed);
        std::mem::replace(&mut entries, new)
    }

    /// Counts the later commands of the stream with the timeline `borrowed` as work of the job at
    /// `job`, or if that is `None`, as their own again.
    pub(crate) fn attribute(&self, borrowed: &Arc<Timeline>, job: Option<Point>) {
        if self.is_on()
            && let Some(entries) = self.entries.lock().as_mut()
        {
            entries.borrowed.retain(|(timeline, _)| !Arc::ptr_eq(timeline, borrowed));
            entries.borrowed.extend(job.map(|job| (borrowed.clone(), job)));
        }
    }

    /// Logs the command at `point`, whose queue will fill `timestamps`.
    pub(crate) fn add(&self, point: Point, names: Vec<String>, timestamps: Arc<Timestamps>) {
        let mut guard = self.entries.lock();
        let Some(entries) = guard.as_mut() else { return };
        let clock = point.timeline().clone();
        let job = entries.borrowed.iter().find(|(timeline, _)| point.is_on(timeline));
        let point = job.map_or(point, |(_, job)| job.clone());
        if entries.earlier.covers(&point) {
            return;
        }
        entries.parts += names.len();
        while entries.parts > MAX_PARTS
            && let Some(oldest) = entries.commands.pop_front()
        {
            entries.parts -= oldest.names.len();
        }
        entries.commands.push_back(TimedCommand { clock, point, names, timestamps });
    }

    /// Ends the log, and returns the work that has ended so far, in order on each stream.
    pub(crate) fn finish(&self) -> Vec<TimedWork> {
        let Some(Entries { commands, .. }) = self.replace(None) else { return Vec::new() };
        // Find each stream's closest bound. See Note [Two clocks].
        let mut anchors = HashMap::new();
        let mut ended = Vec::new();
        for command in commands {
            let Some(host) = command.timestamps.reported_at() else { continue };
            let Some(&reading) = command.timestamps.readings().last() else { continue };
            let own = Anchor { reading, host };
            let closest = anchors.entry(Arc::as_ptr(&command.clock)).or_insert(own);
            if host < closest.place(reading) {
                *closest = own;
            }
            ended.push(command);
        }
        let mut work = Vec::new();
        for TimedCommand { clock, point, names, timestamps } in ended {
            let anchor = anchors[&Arc::as_ptr(&clock)];
            for (name, ends) in names.into_iter().zip(timestamps.readings().windows(2)) {
                let duration = ends[1].saturating_sub(ends[0]);
                work.push(TimedWork::new(point.clone(), name, anchor.place(ends[0]), duration));
            }
        }
        work
    }
}
