//! How far a stream's caller may run ahead of its device.

use std::collections::VecDeque;

use ebbtide_runtime_core::Tick;

/// A stream's unfinished commands, as far as its submitters know.
///
/// They read the real count only when the window looks full, so its cache line stays with the
/// thread that completes.
#[derive(Default)]
pub(crate) struct RunAhead {
    pub(crate) completed: Tick,
    /// The bytes of the buffers that each command was the stream's first to use.
    charges: VecDeque<(Tick, u64)>,
    bytes: u64,
}

impl RunAhead {
    pub(crate) fn advance(&mut self, completed: Tick) {
        self.completed = completed;
        while let Some((_, bytes)) = self.charges.pop_front_if(|(tick, _)| *tick <= completed) {
            self.bytes -= bytes;
        }
    }

    #[inline]
    pub(crate) fn charge(&mut self, tick: Tick, bytes: u64) {
        if bytes > 0 {
            self.charges.push_back((tick, bytes));
            self.bytes += bytes;
        }
    }

    /// The tick to wait for before issuing `next` with a charge of `bytes`, if there is no room.
    #[inline]
    pub(crate) fn blocker(&self, next: Tick, bytes: u64, limits: RunAheadLimits) -> Option<Tick> {
        if next - self.completed > limits.commands {
            // Waiting for half the window, not one command, spares a wake-up per launch.
            return Some(next - 1 - limits.commands / 2);
        }
        let too_much = bytes > 0 && self.bytes.saturating_add(bytes) > limits.bytes;
        self.charges.front().filter(|_| too_much).map(|&(tick, _)| tick)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct RunAheadLimits {
    pub(crate) commands: u64,
    pub(crate) bytes: u64,
}
