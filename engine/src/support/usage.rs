//! x

/// When a buffer is used, by a clock that counts a client's commands and allocations.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    last: u64,
    period: u64,
    /// When the period was set, and the longest gap since.
    since: u64,
    longest: u64,
}

impl Usage {
    pub(crate) fn new(now: u64) -> Self {
        Self { last: now, since: now, ..Self::default() }
    }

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

    /// See Note [Victims].
    pub(crate) fn coldness(&self, now: u64) -> u64 {
        now.abs_diff(self.last + self.period)
    }
}
