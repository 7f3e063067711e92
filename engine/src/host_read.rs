//! Giving a read by the host its place among a buffer's uses. `transfer/download.rs` then copies
//! the bytes to the host, or `moves` copies them to another block.
//!
//! Note [Host reads]: a read by the host is a use like any other, on a one-tick timeline of its
//! own. So it sees the value as of the call, and waits for nothing but the earlier writes of
//! its bytes. Later writes of those, and the reuse of the block, wait until the read has ended.

use ebbtide_runtime_core::driver::{Driver, Region};
use ebbtide_runtime_core::{Frontier, Future, MemoryId, Point, Promise, Result};

use crate::buffer::{Buffer, BufferState};
use crate::hazards::Producers;
use crate::runtime::Handle;
use crate::support::points_of;

/// A read that is recorded in its buffer's hazards, and lasts until this is dropped. It keeps its
/// own copy of what it needs, so the buffer may move or be dropped meanwhile. See
/// Note [Host reads].
pub(crate) struct HostRead<D: Driver> {
    pub(crate) runtime: Handle<D>,
    /// The space that `region` is in, which for a spilled buffer is the spill space.
    pub(crate) memory: MemoryId,
    pub(crate) region: Region<D::Slab>,
    /// What must complete before the bytes are read.
    pub(crate) writes: Frontier,
    /// The last writes of the bytes, whose failure is the read's.
    pub(crate) producers: Producers,
    /// Stands for this read in the buffer's hazards. It is finished when the memory is no longer
    /// being read.
    pub(crate) in_progress: Option<Promise>,
    /// The latest copy that the device was asked to make for this read. It may still be running
    /// when the read is abandoned.
    pub(crate) copy: Option<Future>,
}

impl<D: Driver> HostRead<D> {
    /// Begins a read of `len` bytes from `offset`. It does not wait.
    pub(crate) fn begin(buffer: &Buffer<D>, offset: u64, len: u64) -> Result<Self> {
        buffer.runtime.check_usable(buffer.memory.device)?;
        Ok(Self::begin_locked(buffer, &mut *buffer.lock_live()?, offset, len))
    }

    /// Like [`begin`](Self::begin), for a caller that holds the buffer's lock. A spilled buffer is
    /// read where it is, and is not restored.
    pub(crate) fn begin_locked(
        buffer: &Buffer<D>,
        state: &mut BufferState<D>,
        offset: u64,
        len: u64,
    ) -> Self {
        let runtime = &buffer.runtime;
        let memory = if state.is_spilled() { buffer.spill_space() } else { buffer.memory };
        let hazards = &mut state.hazards;
        hazards.writes.prune();
        // Each host read adds a timeline to the frontier, so keep the frontier from growing.
        hazards.reads.condense(&runtime.workers);
        let bytes = offset..offset + len;
        let writes = hazards.unfinished_writes(&bytes);
        let in_progress = Promise::new(&runtime.workers, &writes);
        hazards.record_read_of(&bytes, in_progress.outcome());
        Self {
            writes,
            producers: hazards.producers(&bytes),
            runtime: runtime.clone(),
            memory,
            region: state.region.part(offset, len),
            in_progress: Some(in_progress),
            copy: None,
        }
    }

    /// Has a transfer stream copy the bytes to `dst`. Their writes must have completed.
    pub(crate) fn copy_on_device(mut self, dst: &Buffer<D>) -> Result<DeviceCopy> {
        // `in_progress` stands for this copy in the real buffer's hazards.
        let src = Buffer::unordered(&self.runtime, self.memory, self.region);
        let transfer = self.runtime.transfer_stream(self.memory);
        let future = self.copy.insert(transfer.copy(src.whole(), dst.whole())?).clone();
        let read_end = self.in_progress.as_ref().expect("taken only by the drop").point();
        Ok(DeviceCopy { future, read_end })
    }
}

impl<D: Driver> Drop for HostRead<D> {
    fn drop(&mut self) {
        let Some(in_progress) = self.in_progress.take() else { return };
        // If the device was asked to copy, the read lasts until that copy has ended.
        match self.copy.as_ref().and_then(|copy| points_of(copy).pop()) {
            Some(copy) => in_progress.follow(vec![copy]),
            None => in_progress.finish(Ok(())),
        }
    }
}

/// A copy that [`HostRead::copy_on_device`] has started.
pub(crate) struct DeviceCopy {
    /// The result of the copy.
    pub(crate) future: Future,
    /// Completes when the read has ended, just after the copy.
    pub(crate) read_end: Point,
}
