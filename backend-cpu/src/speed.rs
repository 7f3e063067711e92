//! Learns, for one kernel, which launches are too short to gain from more threads.
//!
//! The *size* of a launch is its number of items plus the bytes of its arrays, and its time is
//! assumed to grow in proportion. A kernel's first launch of several items runs in parallel, and
//! gives the first estimate.

use std::time::Duration;

use ebbtide_runtime_core::sync::{AtomicBool, AtomicU64, Ordering};

/// A launch that takes less than this on one core gains nothing from waking other threads.
const WORTH_PARALLELISING: Duration = Duration::from_micros(60);

/// What a kernel's launches have shown about its speed.
///
/// All accesses are relaxed and pair with nothing. The fields guard no data, and a stale value at
/// worst picks the slower way to run a launch.
#[derive(Default)]
pub(crate) struct SpeedEstimate {
    /// Launches up to this size run on the stream's thread alone.
    max_short_size: AtomicU64,
    /// Whether the last launch that ran alone was slow. One slow launch may just have been
    /// preempted, so it takes two in a row to change the estimate.
    last_was_slow: AtomicBool,
}

impl SpeedEstimate {
    /// Whether a launch of this size is expected to gain from more threads.
    #[inline]
    pub(crate) fn is_long(&self, size: u64) -> bool {
        size > self.max_short_size.load(Ordering::Relaxed)
    }

    /// Notes the time of a launch that ran alone because it was expected to be short.
    #[inline]
    pub(crate) fn ran_alone(&self, size: u64, took: Duration) {
        let slow = took > 2 * WORTH_PARALLELISING;
        if slow && self.last_was_slow.load(Ordering::Relaxed) {
            self.update(size, took);
        } else if slow != self.last_was_slow.load(Ordering::Relaxed) {
            self.last_was_slow.store(slow, Ordering::Relaxed);
        }
    }

    /// Replaces the estimate, given that a launch of `size` took this long, summed over its
    /// threads. A quick launch vouches for at most four times its own size.
    pub(crate) fn update(&self, size: u64, took: Duration) {
        let scale = WORTH_PARALLELISING.div_duration_f64(took).min(4.0);
        self.max_short_size.store((size as f64 * scale) as u64, Ordering::Relaxed);
        self.last_was_slow.store(false, Ordering::Relaxed);
    }
}
