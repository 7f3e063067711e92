//! Exports: sharing a buffer's memory, by address, with code outside the runtime.
//!
//! An export pins the buffer, which then neither moves nor is freed. Note [Released exports] in
//! `support/sharing.rs` says what happens after the last one is released.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ebbtide_runtime_core::client::Export;
use ebbtide_runtime_core::driver::{Driver, Queue};
use ebbtide_runtime_core::{ErrorKind, Future, Point, Result, ensure, error};

use crate::buffer::Buffer;
use crate::hazards::failure_of;
use crate::sequencer::Sequencer;
use crate::support::points_of;

/// Keeps a buffer's memory in place until the export that owns this is dropped.
struct Pin<D: Driver> {
    buffer: Arc<Buffer<D>>,
    /// Where the consumer's work ends, if it has said so.
    end: OnceLock<Vec<Point>>,
}

impl<D: Driver> Pin<D> {
    /// Notes that the consumer's work ends before `future`, once the device has been given that.
    fn end_at(&self, future: &Future) -> Result<()> {
        let Buffer { runtime, memory, .. } = &*self.buffer;
        let own = &runtime.devices[memory.device].default;
        let end = points_of(future);
        ensure!(
            end.iter().all(|point| own.classify_wait(point.clone()).peer.is_some()),
            InvalidArgument,
            "an export of {}:{} can be released only on a stream of that device and client",
            runtime.info.name,
            memory.device
        );
        // A command that the driver refuses completes without following the consumer's work, so
        // this has to see it submitted.
        for point in &end {
            Sequencer::<D>::of(point).map_or(Ok(()), |it| it.wait_until_submitted(point))?;
        }
        future.peek()?;
        self.end.get_or_init(|| end);
        Ok(())
    }
}

impl<D: Driver> Drop for Pin<D> {
    fn drop(&mut self) {
        let mut state = self.buffer.lock();
        state.pins -= 1;
        state.sharing.release(self.end.get().map(Vec::as_slice));
        self.buffer.discard_if_unused(state);
    }
}

/// Orders other code's coming work on `buffer` after `uses`.
///
/// If the host can see the buffer, the other code may touch it at once, so this blocks until the
/// uses have completed. It also blocks for a use that is on no stream. Otherwise it blocks only
/// until the uses are submitted, and makes the native stream `consumer`, if there is one, wait for
/// them. Where the consumer cannot wait, as while it is being captured, this waits in its place.
///
/// # Safety
/// `consumer`, if given, must be a valid native stream.
pub(crate) unsafe fn follow<D: Driver>(
    buffer: &Buffer<D>,
    uses: &[Point],
    consumer: Option<u64>,
) -> Result<()> {
    let host_visible = buffer.runtime.known_space(buffer.memory).info.host_visible;
    for point in uses.iter().filter(|point| !point.is_complete()) {
        let Some(stream) = Sequencer::<D>::of(point).filter(|_| !host_visible) else {
            point.wait(None)?;
            continue;
        };
        stream.wait_until_submitted(point)?;
        if let Some(consumer) = consumer
            && let Some(queue) = stream.queue()
            && !point.is_complete()
        {
            // SAFETY: the caller guarantees that `consumer` is valid, and `wait_until_submitted`
            // has seen the tick submitted and has flushed it.
            match unsafe { queue.precede(point.tick(), consumer) } {
                Err(error) if error.kind() == ErrorKind::Unavailable => point.wait(None)?,
                result => result?,
            }
        }
    }
    Ok(())
}

/// Pins `buffer`, restoring it first if it is spilled, and returns its address once the consumer is
/// ordered after the writes of `bytes`. Fails if any of those bytes is known to be marked.
///
/// # Safety
/// `consumer`, if given, must be a valid native stream.
pub(crate) unsafe fn export<D: Driver>(
    buffer: Arc<Buffer<D>>,
    bytes: Range<u64>,
    consumer: Option<u64>,
) -> Result<Export> {
    let runtime = &buffer.runtime;
    runtime.check_usable(buffer.memory.device)?;
    let exporter = runtime.driver.exporter().ok_or_else(|| {
        error!(Unsupported, "{} cannot share its memory by address", runtime.info.name)
    })?;
    let mut move_guard = None;
    let mut state = buffer.lock_live()?;
    if state.is_spilled() {
        drop(state);
        move_guard = Some(runtime.restore_spilled(&[&buffer])?);
        state = buffer.lock_live()?;
    }
    state.pins += 1;
    state.sharing.begin();
    // The consumer may write to the memory, so any copy made before now is no longer current.
    state.hazards.version += 1;
    let region = state.region;
    let writes = state.hazards.unfinished_writes(&bytes);
    let producers = state.hazards.producers(&bytes);
    drop(state);
    drop(move_guard);
    let pin = Arc::new(Pin { buffer: buffer.clone(), end: OnceLock::new() });

    // SAFETY: the caller guarantees that `consumer` is valid.
    unsafe { follow(&buffer, &writes, consumer) }?;
    if let Some(failure) = failure_of(&producers) {
        return Err(failure.observe());
    }
    let native = exporter.native_buffer(region.slab).map(|buffer| (buffer, region.offset));
    let address = exporter.address(region.slab)? + region.offset as usize;
    let mut export = Export::new(address, Box::new(pin.clone()));
    export.end_at = Some(Box::new(move |future| pin.end_at(future)));
    export.native = native;
    Ok(export)
}
