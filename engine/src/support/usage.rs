//! Predicting when a buffer will next be used, in order to choose which buffers to spill.
//!
//! Note [Choosing victims]: the best buffer to spill, the *victim*, is the one whose next use is
//! furthest off. Programs repeat themselves, so the next use is expected one *period* after the
//! last, where the period is the longest recent gap between the buffer's uses. The victim is the
//! buffer that is furthest from its expected use, in either direction. In a cyclic sweep that is
//! the buffer that was just used, so most of the others stay on the device. A buffer that is
//! overdue, or has been used only once, gets colder with age, as it would under a
//! least-recently-used policy.

/// The history of one buffer's uses. Times are those of the runtime's usage clock, which counts a
/// client's commands and allocations.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    /// The time of the last use.
    last: u64,
    /// The expected gap until the next use.
    period: u64,
    /// When `period` was last set.
    since: u64,
    /// The longest gap between uses since then.
    longest: u64,
}

impl Usage {
    pub(crate) fn new(now: u64) -> Self {
        Self { last: now, since: now, ..Self::default() }
    }

    /// Records a use. The period grows at once with a longer gap, and shrinks only when two whole
    /// periods have passed without one.
    pub(crate) fn touch(&mut self, now: u64) {
        let gap = now.saturating_sub(self.last);
        self.last = now;
        self.longest = self.longest.max(gap);
        if gap >= self.period || now.saturating_sub(self.since) > 2 * self.period {
            self.period = self.longest;
            self.since = now;
            self.longest = 0;
        }
    }

    /// How far `now` is from the expected next use. The coldest buffer is spilled first. See
    /// Note [Choosing victims].
    pub(crate) fn coldness(&self, now: u64) -> u64 {
        now.abs_diff(self.last + self.period)
    }
}
