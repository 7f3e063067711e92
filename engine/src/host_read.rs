//! Reading a buffer on the host.
//!
//! Note [Host reads]: a read is a use like any other, on a timeline of its own. So it sees the value
//! as of the call, waits for nothing but the last write, and keeps later writes and the reuse of the
//! block off until it has ended.

use ebbtide_runtime_core::driver::{Driver, Region};
use ebbtide_runtime_core::{Frontier, Future, MemoryId, Outcome, Point, Promise, Result};

use crate::buffer::{Buffer, BufferState};
use crate::runtime::Handle;
use crate::support::points_of;

/// A read that has its place among the buffer's uses. See Note [Host reads].
pub(crate) struct HostRead<D: Driver> {
    pub(crate) runtime: Handle<D>,
    pub(crate) memory: MemoryId,
    pub(crate) region: Region<D::Slab>,
    pub(crate) writes: Frontier,
    pub(crate) producer: Option<Outcome>,
    /// Finished when the memory is no longer read.
    pub(crate) in_progress: Option<Promise>,
    /// The last copy into staging memory, which may outlive an abandoned read.
    pub(crate) copy: Option<Future>,
}

impl<D: Driver> HostRead<D> {
    pub(crate) fn begin(buffer: &Buffer<D>, offset: u64, len: u64) -> Result<Self> {
        buffer.runtime.check_usable(buffer.memory.device)?;
        Ok(Self::begin_locked(buffer, &mut *buffer.lock_live()?, offset, len))
    }

    /// A spilled buffer is read where it is.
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
        hazards.reads.condense(&runtime.workers);
        let in_progress = Promise::new(&runtime.workers, &hazards.writes);
        hazards.record_read(in_progress.outcome());
        Self {
            writes: hazards.writes.clone(),
            producer: hazards.producer.clone(),
            runtime: runtime.clone(),
            memory,
            region: state.region.part(offset, len),
            in_progress: Some(in_progress),
            copy: None,
        }
    }

    /// Has the device copy the bytes, whose last write has completed, to `dst`. Returns the copy, and
    /// the point at which the read ends.
    pub(crate) fn copy_on_device(mut self, dst: &Buffer<D>) -> Result<DeviceCopy> {
        // The hold stands for this copy among the real buffer's hazards.
        let src = Buffer::unordered(&self.runtime, self.memory, self.region);
        let transfer = &self.runtime.devices[self.memory.device].transfer;
        let future = self.copy.insert(transfer.copy(src.whole(), dst.whole())?).clone();
        let read_end = self.in_progress.as_ref().expect("taken only by the drop").point();
        Ok(DeviceCopy { future, read_end })
    }
}

impl<D: Driver> Drop for HostRead<D> {
    fn drop(&mut self) {
        let Some(in_progress) = self.in_progress.take() else { return };
        match self.copy.as_ref().and_then(|copy| points_of(copy).pop()) {
            Some(copy) => in_progress.follow(vec![copy]),
            None => in_progress.finish(Ok(())),
        }
    }
}

pub(crate) struct DeviceCopy {
    pub(crate) future: Future,
    pub(crate) read_end: Point,
}
