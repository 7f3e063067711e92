//! The bound on how far a stream's caller may run ahead of its device, in commands and in bytes.
//!
//! Unfinished commands keep their buffers' memory from being reused, so without a bound a fast
//! caller could use up all memory.

use std::collections::VecDeque;

use ebbtide_runtime_core::Tick;

/// However high its run-ahead limit is, a stream forgets its finished commands this often.
const TIDY_EVERY: Tick = 1024;

/// A stream's unfinished commands, as far as the threads that issue them know.
///
/// Those threads read the timeline's real count only when the stream looks full, and now and then
/// to tidy up. So the count's cache line mostly stays with the thread that reports completions.
#[derive(Default)]
pub(crate) struct RunAhead {
    /// The latest tick that is known to have completed. It may be out of date.
    pub(crate) completed: Tick,
    /// For each unfinished command, the bytes of the buffers that it was the stream's first to use.
    /// Commands with no such bytes are left out.
    charges: VecDeque<(Tick, u64)>,
    /// The sum of `charges`.
    bytes: u64,
    /// The tick that was about to be issued when the stream last tidied up.
    tidied_at: Tick,
}

impl RunAhead {
    /// Whether the stream should forget its finished commands before it issues the tick `next`.
    #[inline]
    pub(crate) fn is_tidy_due(&self, next: Tick) -> bool {
        next - self.tidied_at >= TIDY_EVERY
    }

    /// Like [`advance`](Self::advance), and counts as tidying up before the tick `next`.
    pub(crate) fn tidy(&mut self, next: Tick, completed: Tick) {
        self.tidied_at = next;
        self.advance(completed);
    }

    /// Forgets the commands up to `completed`.
    pub(crate) fn advance(&mut self, completed: Tick) {
        self.completed = completed;
        while let Some((_, bytes)) = self.charges.pop_front_if(|(tick, _)| *tick <= completed) {
            self.bytes -= bytes;
        }
    }

    /// Counts `bytes` against the limit until `tick` has completed.
    #[inline]
    pub(crate) fn charge(&mut self, tick: Tick, bytes: u64) {
        if bytes > 0 {
            self.charges.push_back((tick, bytes));
            self.bytes += bytes;
        }
    }

    /// If there is no room to issue the tick `next` with a charge of `bytes`, returns the tick to
    /// wait for before trying again.
    #[inline]
    pub(crate) fn blocker(&self, next: Tick, bytes: u64, limits: RunAheadLimits) -> Option<Tick> {
        if next - self.completed > limits.commands {
            // Waiting until half of the commands have finished, not just one, spares a wake-up for
            // every launch.
            return Some(next - 1 - limits.commands / 2);
        }
        let too_much = bytes > 0 && self.bytes.saturating_add(bytes) > limits.bytes;
        self.charges.front().filter(|_| too_much).map(|&(tick, _)| tick)
    }
}

/// The options `run_ahead_commands` and `run_ahead_bytes`.
#[derive(Clone, Copy)]
pub(crate) struct RunAheadLimits {
    pub(crate) commands: u64,
    pub(crate) bytes: u64,
}
