//! A stream's clock, which is read through CUDA events that keep their time.
//!
//! CUDA gives only the time between two events, as an `f32` of milliseconds, which grows coarse
//! over a long interval. So each event is measured from the stream's previous one, and a reading is
//! the sum of those short intervals.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{CUevent_flags, CUevent_st, CUstream};
use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::contract::timing::Timestamps;

use crate::api::{Raw, call};
use crate::device::Device;

/// An event that keeps the time at which its stream reached it. Dropping it destroys it.
struct TimingEvent {
    raw: Raw<CUevent_st>,
    device: Arc<Device>,
}

impl Drop for TimingEvent {
    fn drop(&mut self) {
        if let Ok(_entered) = self.device.enter() {
            // SAFETY: nothing uses the handle any more, and the driver lets an event be destroyed
            // while it is in flight.
            let _ = unsafe { call!(cuEventDestroy_v2(self.raw.0)) };
        }
    }
}

/// The events of one timed command, and where their readings go.
pub(super) struct Readings {
    events: Vec<TimingEvent>,
    /// How many of the events have been recorded.
    taken: usize,
    timestamps: Arc<Timestamps>,
}

impl Readings {
    /// Makes the events for a command of `parts` parts.
    pub(super) fn new(
        device: &Arc<Device>,
        parts: usize,
        timestamps: &Arc<Timestamps>,
    ) -> Result<Self> {
        let _entered = device.enter()?;
        let flags = CUevent_flags::CU_EVENT_DEFAULT as u32;
        let create = |_| {
            // SAFETY: the context is current, and the call only writes one handle.
            let raw = Raw::make(|out| unsafe { call!(cuEventCreate(out, flags)) })?;
            Ok(TimingEvent { raw, device: device.clone() })
        };
        let events = (0..=parts).map(create).collect::<Result<_>>()?;
        Ok(Self { events, taken: 0, timestamps: timestamps.clone() })
    }

    /// Queues the next reading on `stream`.
    ///
    /// # Safety
    /// The stream must be live, and its context current.
    pub(super) unsafe fn take(&mut self, stream: CUstream) -> Result<()> {
        let event = self.events[self.taken].raw;
        self.taken += 1;
        // SAFETY: the event is live, and the caller promises a live stream and a current context.
        unsafe { call!(cuEventRecord(event.0, stream)) }
    }
}

/// Turns the events of one stream into readings.
#[derive(Default)]
pub(super) struct Clock {
    /// The latest event that has been read, if any has.
    latest: Option<TimingEvent>,
    /// The reading of that event.
    now: Duration,
}

impl Clock {
    /// Reports the readings of a command that has ended. Commands must come in their stream's
    /// order. If the driver fails, nothing is reported.
    pub(super) fn report(&mut self, readings: Readings) {
        let Readings { events, timestamps, .. } = readings;
        if let Ok(times) = events.into_iter().map(|event| self.read(event)).collect() {
            timestamps.report(times);
        }
    }

    fn read(&mut self, event: TimingEvent) -> Result<Duration> {
        if let Some(latest) = &self.latest {
            let _entered = event.device.enter()?;
            let mut millis = 0.0;
            // SAFETY: both events are live, and the call only writes `millis`.
            unsafe { call!(cuEventElapsedTime(&raw mut millis, latest.raw.0, event.raw.0)) }?;
            self.now += Duration::from_nanos((f64::from(millis) * 1e6).round() as u64);
        }
        self.latest = Some(event);
        Ok(self.now)
    }
}
