//! Sharing a buffer's memory with code outside the runtime.

use std::sync::Arc;

use ebbtide_runtime_core::client::Export;
use ebbtide_runtime_core::driver::{Driver, Queue};
use ebbtide_runtime_core::{Point, Result, error};

use crate::buffer::Buffer;
use crate::sequencer::Sequencer;

struct Pin<D: Driver>(Arc<Buffer<D>>);

impl<D: Driver> Drop for Pin<D> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.pins -= 1;
        self.0.discard_if_unused(state);
    }
}

/// Makes other code follow `uses`: the host if it can see the buffer, and otherwise `consumer`.
///
/// # Safety
/// `consumer` is a valid native stream.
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
            // SAFETY: the caller's promise, and the wait above has flushed the tick.
            unsafe { queue.precede(point.tick(), consumer) }?;
        }
    }
    Ok(())
}

/// # Safety
/// `consumer` is a valid native stream.
pub(crate) unsafe fn export<D: Driver>(
    buffer: Arc<Buffer<D>>,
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
    // The consumer may write, so no copy that was made before now counts as current afterwards.
    state.hazards.version += 1;
    let region = state.region;
    let writes = state.hazards.writes.clone();
    let producer = state.hazards.producer.clone();
    drop(state);
    drop(move_guard);
    let pin = Box::new(Pin(buffer.clone()));

    // SAFETY: the caller's promise.
    unsafe { follow(&buffer, &writes, consumer) }?;
    if let Some(failure) = producer.and_then(|producer| producer.failure()) {
        return Err(failure.observe());
    }
    let native = exporter.native_buffer(region.slab).map(|buffer| (buffer, region.offset));
    let mut export = Export::new(exporter.address(region.slab)? + region.offset as usize, pin);
    export.native = native;
    Ok(export)
}
