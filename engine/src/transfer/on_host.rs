//! The fills and copies that a device cannot do. A worker does them, in stream order.

use std::sync::Arc;
use std::{ptr, slice};

use ebbtide_runtime_core::client::{Arg, Span};
use ebbtide_runtime_core::driver::{self, Driver, Region};
use ebbtide_runtime_core::kernel::Access;
use ebbtide_runtime_core::{Future, HostSlab, MemoryId, Offloaded, Promise, Reach, Result, Scalar};

use super::staging::Staging;
use crate::accounts::Caller;
use crate::buffer::Buffer;
use crate::runtime::Handle;
use crate::sequencer::{Job, Sequencer, Work};

/// A command that has a worker call `job` with its arguments.
pub(crate) fn job<'a, D: Driver>(
    runtime: &Handle<D>,
    job: impl FnOnce(&Handle<D>, &[driver::Arg<D::Slab>]) -> Result<()> + Send + 'static,
) -> Work<'a, D> {
    // The loss of the device does not stop the job, so the shutdown has to wait for it.
    let running = Promise::new(&runtime.workers, &[]);
    let own = runtime.clone();
    runtime.track_host_work(running.point());
    let caller = Caller::current(runtime);
    let job: Job<D> = Box::new(move |args| {
        let _running = running;
        caller.run(|| job(&own, args))
    });
    Work::Job(Offloaded::new(job, &runtime.workers))
}

/// Issues `job`, which gets the regions of `spans` once nothing else conflicts with their accesses.
fn issue<D: Driver, const N: usize>(
    runtime: &Handle<D>,
    stream: &Arc<Sequencer<D>>,
    spans: [(Span<'_>, Access); N],
    job: impl FnOnce(&Handle<D>, [Region<D::Slab>; N]) -> Result<()> + Send + 'static,
) -> Result<Future> {
    let work = self::job(runtime, move |runtime, args| {
        job(runtime, std::array::from_fn(|index| args[index].array().expect("all are arrays").0))
    });
    stream.issue(work, &spans.map(|(span, access)| Arg::Array(span, access)), &[])
}

/// A region of a space that is not of full reach, as the host sees it.
fn host_view<D: Driver>(runtime: &Handle<D>, region: Region<D::Slab>) -> Result<Region<HostSlab>> {
    let exporter = runtime.driver.exporter().expect("checked when the engine started");
    let slab = HostSlab::borrow(ptr::with_exposed_provenance_mut(exporter.address(region.slab)?));
    Ok(Region { slab, offset: region.offset, len: region.len })
}

pub(crate) fn fill<D: Driver>(
    runtime: &Handle<D>,
    stream: &Arc<Sequencer<D>>,
    dst: Span<'_>,
    value: Scalar,
) -> Result<Future> {
    issue(runtime, stream, [(dst, Access::Overwrite)], move |runtime, [dst]| {
        // SAFETY: the job has the region to itself, and it is made of whole values.
        host_view(runtime, dst).map(|dst| unsafe { dst.fill(value) })
    })
}

/// `src` is host-visible or on the stream's device.
pub(crate) fn copy<D: Driver>(
    runtime: &Handle<D>,
    stream: &Arc<Sequencer<D>>,
    src: Span<'_>,
    dst: Span<'_>,
) -> Result<Future> {
    let from = Buffer::<D>::of(&src)?.memory;
    let to = Buffer::<D>::of(&dst)?.memory;
    let spans = [(src, Access::Read), (dst, Access::Overwrite)];
    issue(runtime, stream, spans, move |runtime, [src, dst]| {
        if dst.len == 0 {
            return Ok(());
        }
        // SAFETY: the job may read the one and write the other, and they have one length.
        unsafe {
            if runtime.known_space(to).info.reach == Reach::Full {
                let src = host_view(runtime, src)?.start();
                write(runtime, slice::from_raw_parts(src, dst.len as usize), to, dst)
            } else {
                read(runtime, from, src, host_view(runtime, dst)?.start())
            }
        }
    })
}

/// Waits for the last copy of a staged transfer, which may go on after an error.
fn staged<D: Driver>(
    runtime: &Handle<D>,
    device: usize,
    transfer: impl FnOnce(Staging<'_, D>) -> Result<()>,
) -> Result<()> {
    let mut last = None;
    let started = transfer(Staging::new(runtime, device, &mut last));
    let ended = last.map_or(Ok(()), |last| last.wait());
    started.and(ended)
}

/// Copies a region of any space to the host, from a job.
///
/// # Safety
/// Nothing else writes `src`, and `dst` has room for it.
pub(crate) unsafe fn read<D: Driver>(
    runtime: &Handle<D>,
    from: MemoryId,
    src: Region<D::Slab>,
    dst: *mut u8,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if src.len == 0 {
            Ok(())
        } else if runtime.known_space(from).info.host_visible {
            runtime.driver.read(src, dst)
        } else {
            let src = Buffer::unordered(runtime, from, src);
            staged(runtime, from.device, |staging| staging.download(&src, dst))
        }
    }
}

/// Copies `data` to a region of any space, from a job.
///
/// # Safety
/// Nothing else uses `dst`, which is as long as the data.
pub(crate) unsafe fn write<D: Driver>(
    runtime: &Handle<D>,
    data: &[u8],
    to: MemoryId,
    dst: Region<D::Slab>,
) -> Result<()> {
    if dst.len == 0 {
        Ok(())
    } else if runtime.known_space(to).info.host_visible {
        // SAFETY: the caller's promise.
        unsafe { runtime.driver.write(data.as_ptr(), dst) }
    } else {
        let dst = Buffer::unordered(runtime, to, dst);
        staged(runtime, to.device, |staging| staging.upload(data, &dst))
    }
}
