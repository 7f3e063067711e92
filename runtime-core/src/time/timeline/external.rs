//! Timelines that follow a queue which the runtime does not own.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::{Source, State, Tick, Timeline};
use crate::contract::{Result, catch_panic};
use crate::error;
use crate::support::process;
use crate::time::{Offloaded, Workers, sync};

/// The pause between polls just after progress was seen. It doubles while there is none.
const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// The progress of your own CUDA stream, Vulkan queue or other ordered work.
///
/// Number your submissions from 1, with a timeline semaphore or a ring of events, say.
pub trait ExternalTimeline: Send + Sync + 'static {
    /// The tick of the latest submission, even one that is still in a batch on the host. It is read
    /// each time that memory is handed to a collector, so it should be as cheap as an atomic load.
    fn issued(&self) -> Tick;

    /// The latest tick whose work has finished, without blocking. It is never called under a lock
    /// of the runtime. An error means that the device is lost.
    fn completed(&self) -> Result<Tick>;

    /// Called when someone is about to wait for `tick`. A queue that gathers work into batches must
    /// now start its work up to that tick, without waiting for it to finish. Any thread may call
    /// this, under no lock of the runtime. The default does nothing, which suits a queue that
    /// starts all work at once.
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

    /// Starts a worker that polls an external source, unless one is doing so. `state` is this
    /// timeline's own, locked.
    pub(super) fn ensure_polling(self: &Arc<Self>, state: &mut State) {
        if matches!(self.source, Source::External(_)) && !mem::replace(&mut state.polling, true) {
            let timeline = self.clone();
            self.workers.spawn(move || timeline.poll());
        }
    }

    /// Polls the source until nobody watches the timeline, the device is lost or the process exits.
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
