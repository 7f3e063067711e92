//! [`Timestamp`]: timing a span of a stream by its device's own clock.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ebbtide_runtime_core::contract::timing::Timestamps;
use ebbtide_runtime_core::{ensure, error};

use crate::{Future, Result, Stream};

/// The moment at which a device reaches one place in a stream. [`Stream::timestamp`] makes one.
#[derive(Clone)]
pub struct Timestamp {
    /// The stream whose clock is read. The readings of different streams have different origins.
    stream: Stream,
    reading: Arc<Timestamps>,
    future: Future,
}

impl Stream {
    /// Has the device read its clock once this stream's work so far has ended, and returns without
    /// waiting for that. The clock is a CUDA event, a Vulkan timestamp, or on the CPU the host's.
    ///
    /// It fails with `Unsupported` on a device that has no such clock, and on a PJRT plugin.
    ///
    /// ```
    /// # let stream = ebbtide::Client::builder().platform("cpu").build()?.stream()?;
    /// let start = stream.timestamp()?;
    /// let zeros = stream.zeros::<f32>([1 << 20])?;
    /// let end = stream.timestamp()?;
    /// println!("the fill took {:?}", end.duration_since(&start)?);
    /// # Ok::<(), ebbtide::Error>(())
    /// ```
    pub fn timestamp(&self) -> Result<Timestamp> {
        let reading = Arc::<Timestamps>::default();
        let future = self.issue("timestamp", None, || self.backend()?.timestamp(&reading))?;
        Ok(Timestamp { stream: self.clone(), reading, future })
    }
}

impl Timestamp {
    /// The future that is ready once the device has reached this place. Wait for it first to wait
    /// with a timeout, or without blocking.
    pub fn future(&self) -> &Future {
        &self.future
    }

    /// Waits for both timestamps, and returns the time between them by the device's clock. That
    /// includes any time for which the stream was idle, or waited for another stream or the host.
    ///
    /// It fails unless `earlier` is of the same stream, and no later than this one.
    pub fn duration_since(&self, earlier: &Self) -> Result<Duration> {
        ensure!(
            self.stream == earlier.stream,
            InvalidArgument,
            "the timestamps are of different streams, whose clocks cannot be compared"
        );
        let start = earlier.wait()?;
        let end = self.wait()?;
        end.checked_sub(start).ok_or_else(|| {
            let excess = start - end;
            error!(InvalidArgument, "the earlier timestamp is {excess:?} later; swap the two")
        })
    }

    fn wait(&self) -> Result<Duration> {
        self.future.wait()?;
        let reading = self.reading.readings().first().copied();
        reading.ok_or_else(|| error!(Driver, "the driver could not read the device's clock"))
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Timestamp({})", self.stream.device())
    }
}
