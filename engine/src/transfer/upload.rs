//! Making a new buffer whose contents come from the host.

use std::sync::Arc;

use ebbtide_runtime_core::client::Span;
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::observer::Purpose;
use ebbtide_runtime_core::{Future, MemoryId, Result};

use super::staging::Staging;
use crate::accounts::Charged;
use crate::buffer::{Backing, Buffer};
use crate::host_read::HostRead;
use crate::runtime::Handle;

impl<D: Driver> Buffer<D> {
    /// A new buffer that holds `data`, which has been read by the time this returns. If the host
    /// cannot see `memory`, the transfer may still be running, and its future is returned too.
    pub(crate) fn from_bytes(
        runtime: &Handle<D>,
        memory: MemoryId,
        data: &[u8],
        purpose: Purpose,
    ) -> Result<(Arc<Self>, Option<Future>)> {
        let buffer = Self::allocate(runtime, memory, data.len() as u64, None, Backing::Pooled)?;
        if runtime.known_space(memory).info.host_visible {
            buffer.initialise(data)?;
            return Ok((buffer.into_movable(), None));
        }
        // The buffer is not an array yet. Charge it during the transfer, so that a profile's peak
        // shows it beside its staging memory.
        let buffer = Charged::new(Arc::new(buffer), purpose);
        let mut transfer = None;
        Staging::new(runtime, memory.device, &mut transfer).upload(data, &buffer)?;
        buffer.allow_moves();
        Ok((Arc::clone(&buffer), transfer))
    }

    /// Makes a *relay*, which carries data between devices that cannot reach each other: a new
    /// buffer in the host-visible space `memory`, which a worker fills with `src` once that is
    /// ready. The worker's write is in the relay's hazards, so the caller can issue a copy from it
    /// at once.
    pub(crate) fn relay(
        runtime: &Handle<D>,
        memory: MemoryId,
        src: Span<'_>,
    ) -> Result<Charged<D>> {
        let relay = Self::for_staging(runtime, memory, src.len)?;
        let host_read = HostRead::begin(Self::of(&src)?, src.offset, src.len)?;
        let promise = host_read.promise();
        let mut state = relay.lock();
        state.hazards.record_write(promise.outcome(), |_| false);
        let region = state.region;
        let driver = runtime.driver.clone();
        drop(state);
        host_read.in_background(promise, move |host_read| {
            let mut bytes = Vec::<u8>::new();
            bytes.try_reserve_exact(region.len as usize).map_err(|cause| {
                ebbtide_runtime_core::error!(OutOfMemory, "a copy through the host failed: {cause}")
            })?;
            // SAFETY: the vector has room for the bytes of `src`, and the relay's region is as
            // long. Every other use of the relay's block, and its reuse, waits for the promise.
            unsafe {
                host_read.copy_to(bytes.as_mut_ptr())?;
                driver.write(bytes.as_ptr(), region)
            }
        });
        Ok(relay)
    }
}
