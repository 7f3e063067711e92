//! Lets tests see what the driver does, and make it misbehave.
//!
//! A test shares a [`Probe`] with the driver through its options. The public methods are the test's
//! side, and the others are the driver's.

use ash::vk;
use ebbtide_runtime_core::sync::{AtomicBool, AtomicU64, Ordering::SeqCst};

/// Counters and switches for tests.
#[derive(Debug, Default)]
pub struct Probe {
    submits: AtomicU64,
    barriers: AtomicU64,
    recordings: AtomicU64,
    reused_steps: AtomicU64,
    lost: AtomicBool,
    incoherent: AtomicBool,
    no_recordings: AtomicBool,
    no_barriers: AtomicBool,
}

impl Probe {
    /// How many batches have been submitted.
    pub fn submits(&self) -> u64 {
        self.submits.load(SeqCst)
    }

    /// How many barriers have been placed between commands.
    pub fn barriers(&self) -> u64 {
        self.barriers.load(SeqCst)
    }

    /// How many secondary command buffers have been recorded, to be replayed.
    pub fn recordings(&self) -> u64 {
        self.recordings.load(SeqCst)
    }

    /// How many steps have run from a command buffer that an earlier replay recorded.
    pub fn reused_steps(&self) -> u64 {
        self.reused_steps.load(SeqCst)
    }

    /// Makes every device act as lost from now on.
    pub fn lose_devices(&self) {
        self.lost.store(true, SeqCst);
    }

    /// From now on, makes recording a reusable command buffer fail as if memory had run out.
    pub fn refuse_recordings(&self) {
        self.no_recordings.store(true, SeqCst);
    }

    /// From now on, has mapped memory flushed and invalidated even where it is coherent.
    pub fn distrust_coherence(&self) {
        self.incoherent.store(true, SeqCst);
    }

    /// Leaves out the barriers between commands from now on.
    ///
    /// # Safety
    /// Commands that depend on each other will race. The caller must make sure that no such race
    /// can do harm.
    pub unsafe fn omit_barriers(&self) {
        self.no_barriers.store(true, SeqCst);
    }

    pub(crate) fn count_submit(&self) {
        self.submits.fetch_add(1, SeqCst);
    }

    /// Fails if the test has called [`refuse_recordings`](Self::refuse_recordings).
    pub(crate) fn allow_recording(&self) -> Result<(), vk::Result> {
        if self.no_recordings.load(SeqCst) {
            Err(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY)
        } else {
            Ok(())
        }
    }

    pub(crate) fn count_recording(&self) {
        self.recordings.fetch_add(1, SeqCst);
    }

    pub(crate) fn count_reused(&self, steps: usize) {
        self.reused_steps.fetch_add(steps as u64, SeqCst);
    }

    /// Counts a barrier that is needed, and says whether to place it.
    pub(crate) fn place_barrier(&self) -> bool {
        self.barriers.fetch_add(1, SeqCst);
        !self.no_barriers.load(SeqCst)
    }

    pub(crate) fn device_is_lost(&self) -> bool {
        self.lost.load(SeqCst)
    }

    pub(crate) fn memory_is_incoherent(&self) -> bool {
        self.incoherent.load(SeqCst)
    }
}
