//! Carrying bytes between the host and memory that it cannot see, in chunks of pinned host memory,
//! which both the host and the device can reach.

use std::collections::VecDeque;
use std::sync::Arc;

use ebbtide_runtime_core::client::Span;
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::observer::Purpose;
use ebbtide_runtime_core::{Future, MemoryId, MemoryKind, Result};

use crate::accounts::Charged;
use crate::buffer::{Backing, Buffer};
use crate::runtime::Handle;

/// How many chunks of one transfer are in flight at once.
const DEPTH: usize = 3;
/// The most bytes in one chunk.
const CHUNK: u64 = 4 << 20;

/// One staged transfer. Its copies run on one of the device's transfer streams. Those wait for no
/// other, so a stalled stream of the user's never holds up a transfer.
pub(crate) struct Staging<'a, D: Driver> {
    runtime: &'a Handle<D>,
    pinned: MemoryId,
    /// Where the future of the latest copies is left. They may still be running after the transfer
    /// has returned, even with an error, so the caller must keep the memory valid until they end.
    last: &'a mut Option<Future>,
}

impl<'a, D: Driver> Staging<'a, D> {
    pub(crate) fn new(runtime: &'a Handle<D>, device: usize, last: &'a mut Option<Future>) -> Self {
        Self { runtime, pinned: MemoryId { device, kind: MemoryKind::PinnedHost }, last }
    }

    /// The offset and length of each chunk of a transfer of `len` bytes. Chunks are smaller where
    /// there is little pinned memory.
    fn chunks(&self, len: u64) -> impl Iterator<Item = (u64, u64)> + use<D> {
        let capacity = self.runtime.known_space(self.pinned).info.capacity;
        let chunk = (capacity / 32).clamp(256, CHUNK) & !255;
        (0..len).step_by(chunk as usize).map(move |offset| (offset, chunk.min(len - offset)))
    }

    fn allocate(&self, len: u64) -> Result<Charged<D>> {
        Buffer::for_staging(self.runtime, self.pinned, len)
    }

    fn copy(&mut self, src: Span<'_>, dst: Span<'_>) -> Result<Future> {
        let from = Buffer::<D>::of(&src)?.memory;
        let copied = self.runtime.transfer_stream(from).copy(src, dst)?;
        Ok(self.last.insert(copied).clone())
    }

    /// Starts to fill `dst` with `data`. When it returns, `data` has been read, but the last copies
    /// may still be running.
    pub(crate) fn upload(mut self, data: &[u8], dst: &Buffer<D>) -> Result<()> {
        let mut in_flight = VecDeque::<Future>::new();
        for (offset, len) in self.chunks(dst.len) {
            if in_flight.len() == DEPTH {
                in_flight.pop_front().map_or(Ok(()), |oldest| oldest.wait())?;
            }
            let chunk = self.allocate(len)?;
            chunk.initialise(&data[offset as usize..][..len as usize])?;
            in_flight.push_back(self.copy(chunk.whole(), dst.span(offset, len))?);
            // Each chunk fails on its own, so the last one does not stand for the others.
            *self.last = Some(Future::join(in_flight.iter().cloned()));
        }
        Ok(())
    }

    /// Copies all of `src` to `dst` on the host, and blocks until that is done.
    ///
    /// # Safety
    /// `dst` must be valid for writes of `src.len` bytes.
    pub(crate) unsafe fn download(mut self, src: &Buffer<D>, dst: *mut u8) -> Result<()> {
        let mut chunks = self.chunks(src.len);
        let mut in_flight = VecDeque::<ChunkInFlight<D>>::new();
        loop {
            for (offset, len) in chunks.by_ref().take(DEPTH - in_flight.len()) {
                let chunk = self.allocate(len)?;
                let copied = self.copy(src.span(offset, len), chunk.whole())?;
                in_flight.push_back(ChunkInFlight { chunk, offset, copied });
            }
            let Some(ChunkInFlight { chunk, offset, copied }) = in_flight.pop_front() else {
                return Ok(());
            };
            copied.wait()?;
            let region = chunk.lock().region;
            // SAFETY: the copy into the chunk has completed, and nothing else uses the chunk. Its
            // offset and length lie within `src.len`, for which the caller guarantees room at
            // `dst`.
            unsafe { self.runtime.driver.read(region, dst.add(offset as usize)) }?;
        }
    }
}

/// A chunk of a download that the device has been asked to fill.
struct ChunkInFlight<D: Driver> {
    chunk: Charged<D>,
    /// Where in the source its bytes come from.
    offset: u64,
    copied: Future,
}

impl<D: Driver> Buffer<D> {
    /// Allocates a buffer in the host-visible space `memory`, to carry a part of a transfer. It
    /// never moves, and the host may write it at once.
    pub(crate) fn for_staging(
        runtime: &Handle<D>,
        memory: MemoryId,
        len: u64,
    ) -> Result<Charged<D>> {
        let buffer = Self::allocate(runtime, memory, len, None, Backing::Staging)?;
        Ok(Charged::new(Arc::new(buffer), Purpose::Staging))
    }

    /// Copies `data` into a host-visible buffer. The buffer must be new, allocated for no stream,
    /// and not yet shared.
    pub(crate) fn initialise(&self, data: &[u8]) -> Result<()> {
        assert_eq!(data.len() as u64, self.len);
        let region = self.lock().region;
        // SAFETY: `data` is as long as the region. For no stream, the pool gives only a block that
        // no work uses, and no other thread has the buffer yet.
        unsafe { self.runtime.driver.write(data.as_ptr(), region) }
    }
}
