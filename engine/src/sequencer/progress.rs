//! Receiving the driver's reports: the last stage in the life of a command.
//!
//! A completion only advances the timeline. The timeline then wakes whoever waits for the tick:
//! futures, collectors, callers that ran too far ahead, and streams with held commands.

use ebbtide_runtime_core::driver::{Driver, Progress};
use ebbtide_runtime_core::sync::Ordering;
use ebbtide_runtime_core::{Error, Tick};

use super::state::Reporter;

impl<D: Driver> Progress for Reporter<D> {
    fn complete(&self, tick: Tick) {
        self.timeline.complete(tick);
    }

    fn fail(&self, tick: Tick, error: Error) {
        if let Some(stream) = self.stream.upgrade() {
            stream.fail(tick, error);
        }
    }

    fn is_doomed(&self, tick: Tick) -> bool {
        self.last_failed.load(Ordering::SeqCst) >= tick
            && self.stream.upgrade().is_some_and(|it| it.state.lock().failures.has_failed(tick))
    }

    fn lose(&self, error: Error) {
        if let Some(stream) = self.stream.upgrade() {
            stream.lose_device(&error);
        }
    }
}
