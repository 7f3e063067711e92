//! What the order keeps for one stream: its two timelines, and the failures of its work.

use std::sync::Arc;
use std::time::Instant;

use ebbtide_runtime_core::{
    Frontier, Future, Ledger, Point, Result, Tick, Timeline, Unobserved, Workers, ensure, scope,
};

use crate::locks::{Mutex, Rank};

/// The most unfinished work that a stream may have. A caller that reaches this limit waits until
/// half of that work is done.
const RUN_AHEAD: Tick = 1024;

/// The progress of one stream. Each piece of its work has the same tick on both timelines. See
/// Note [Sent and done].
pub struct StreamOrder {
    /// The stream's device.
    pub device: usize,
    /// A tick completes here when the plugin has been given the work.
    pub(super) sent: Arc<Timeline>,
    /// A tick completes here when the work, and all before it, has ended.
    pub(super) done: Arc<Timeline>,
    pub(super) state: Mutex<StreamState>,
}

pub(super) struct StreamState {
    /// Gives each tick of `done` its outcome, in which a failure can be recorded.
    pub(super) ledger: Ledger,
    /// The last tick that was opened in the ledger.
    pub(super) last_opened: Tick,
    /// The failures that [`synchronize`] has yet to report.
    pub(super) unobserved: Unobserved,
    /// The ends of the stream's uploads. An upload makes a new buffer, so it starts at once and
    /// takes no tick.
    uploads: Frontier,
    /// The tick of the stream's latest execution, or 0. See Note [Modules with callbacks].
    pub(super) last_execution: Tick,
}

impl StreamOrder {
    pub(super) fn new(device: usize, workers: &Workers) -> Self {
        let sent = Timeline::new(workers);
        let done = Timeline::new(workers);
        let state = StreamState {
            ledger: Ledger::new(&done),
            last_opened: 0,
            unobserved: Unobserved::default(),
            uploads: Frontier::new(),
            last_execution: 0,
        };
        Self { device, sent, done, state: Mutex::new(Rank::Stream, state) }
    }

    /// The ends of all the stream's work so far: first its latest tick, and then its uploads.
    pub(super) fn latest(&self) -> Vec<Point> {
        [self.done.latest()].into_iter().chain(self.state.lock().uploads.iter().cloned()).collect()
    }

    /// Makes [`synchronize`] and a shutdown wait for an upload that ends at `end`.
    pub fn track_upload(&self, end: Point) {
        let uploads = &mut self.state.lock().uploads;
        uploads.condense(self.done.workers());
        uploads.join(&[end]);
    }

    /// Whether the stream has no unfinished work, and no failure left to report.
    pub(super) fn is_finished(&self) -> bool {
        let all_reported = self.state.lock().unobserved.is_empty();
        all_reported && self.latest().iter().all(Point::is_complete)
    }

    /// What [`wait_for_room`](Self::wait_for_room) would wait for during the next `commands` pieces
    /// of work, if anything. The future does not report the failure of the work that it stands for.
    pub fn obstacle(&self, commands: u64) -> Result<Option<Future>> {
        ensure!(
            commands <= RUN_AHEAD,
            InvalidArgument,
            "a stream never has room for {commands} commands, since its bound is {RUN_AHEAD}"
        );
        let needed = (self.done.latest_tick() + commands).saturating_sub(RUN_AHEAD);
        Ok((needed > self.done.completed()).then(|| Ledger::new(&self.done).open(needed).into()))
    }

    /// Keeps the caller within [`RUN_AHEAD`]. Callbacks and destructors are exempt, because the
    /// stream may be waiting for them.
    #[inline]
    pub(super) fn wait_for_room(&self) -> Result<()> {
        let latest = self.done.latest_tick();
        if latest < self.done.completed() + RUN_AHEAD || scope::in_runtime_code() {
            return Ok(());
        }
        self.done.point(latest - RUN_AHEAD / 2).wait(None)
    }
}

/// Waits for the work that `streams` have so far, and then reports one failure of that work which
/// nobody has seen yet.
pub fn synchronize(streams: &[Arc<StreamOrder>], deadline: Option<Instant>) -> Result<()> {
    let latest: Vec<_> = streams.iter().map(|stream| stream.latest()).collect();
    latest.iter().flatten().try_for_each(|point| point.wait(deadline))?;
    let unobserved = streams.iter().zip(&latest).find_map(|(stream, ends)| {
        let mut state = stream.state.lock();
        let last_opened = state.last_opened;
        state.ledger.tidy(last_opened);
        state.unobserved.take(ends[0].tick())
    });
    unobserved.map_or(Ok(()), Err)
}
