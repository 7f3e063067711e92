//! Timelines that follow a queue which the runtime does not own.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::{Source, State, Tick, Timeline};
use crate::contract::{Result, catch_panic};
use crate::error;
use crate::support::process;
use crate::time::{Offloaded, Workers, sync};

const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// The progress of your own CUDA stream, Vulkan queue or other ordered work.
///
/// Number your submissions from 1, with a timeline semaphore or a ring of events, say.
pub trait ExternalTimeline: Send + Sync + 'static {
    /// The tick of the latest submission, even one that is still gathered on the host. It is read
    /// when garbage is handed over, so it should be a plain load.
    fn issued(&self) -> Tick;

    /// The latest tick whose work has finished, without blocking. It is never called under a lock
    /// of the runtime. An error means that the device is lost.
    fn completed(&self) -> Result<Tick>;

    /// Someone is about to wait for `tick`. A queue that gathers work before it submits any must now
    /// start what it has up to there, without waiting for it. Any thread may call this, under no lock
    /// of the runtime. The default does nothing, which suits a queue that starts all work at once.
    fn request_flush(&self, _tick: Tick) {}
}

impl<T: ExternalTimeline> ExternalTimeline for Arc<T> {
    fn issued(&self) -> Tick {
        T::issued(self)
    }

    fn completed(&self) -> Result<Tick> {
        T::completed(self)
    }

    fn request_flush(&self, tick: Tick) {
        T::request_flush(self, tick);
    }
}

impl Timeline {
    /// A timeline that follows `source`. One of `workers` polls it, at most a millisecond apart,
    /// but only while something waits on it.
    pub fn external(workers: &Workers, source: impl ExternalTimeline) -> Arc<Self> {
        Self::with_source(workers, Source::External(Offloaded::new(Box::new(source), workers)))
    }

    /// Asks an external source how far it has got. Other timelines are always up to date.
    pub fn refresh(&self) {
        let Source::External(source) = &self.source else { return };
        match catch_panic(|| source.completed()) {
            Ok(Ok(tick)) => self.complete(tick),
            Ok(Err(error)) => self.lose(&error),
            Err(panic) => self.lose_to_panic(&panic),
        }
    }

    /// Asks an external source to start its work up to `tick`.
    pub(super) fn request_flush(&self, tick: Tick) {
        if let Source::External(source) = &self.source
            && !self.is_settled(tick)
            && let Err(panic) = catch_panic(|| source.request_flush(tick))
        {
            self.lose_to_panic(&panic);
        }
    }

    fn lose_to_panic(&self, panic: &str) {
        self.lose(&error!(DeviceLost, "an external timeline panicked: {panic}"));
    }

    pub(super) fn ensure_polling(self: &Arc<Self>, state: &mut State) {
        if matches!(self.source, Source::External(_)) && !mem::replace(&mut state.polling, true) {
            let timeline = self.clone();
            self.workers.spawn(move || timeline.poll());
        }
    }

    fn poll(&self) {
        let mut pause = FIRST_PAUSE;
        while !process::is_exiting() {
            let before = self.completed();
            self.refresh();
            let mut state = self.state.lock();
            if state.watches.is_empty() || state.loss.is_some() {
                state.polling = false;
                return;
            }
            drop(state);
            pause = if self.completed() > before { FIRST_PAUSE } else { pause * 2 };
            pause = pause.min(LONGEST_PAUSE);
            sync::sleep(pause);
        }
    }
}
