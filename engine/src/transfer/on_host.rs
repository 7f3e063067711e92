//! Jobs: commands that a worker does on the host, in stream order.
//!
//! A space's `Reach` says which fills and copies the device can do there, and the rest become jobs.
//! Collectives and the host steps of graphs are jobs too. A job has a tick and hazards like any
//! other command, so while it runs, no other work conflicts with its arguments.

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

/// Wraps `job` as a command's work. A worker will call it with the command's arguments.
pub(crate) fn job<'a, D: Driver>(
    runtime: &Handle<D>,
    job: impl FnOnce(&Handle<D>, &[driver::Arg<D::Slab>]) -> Result<()> + Send + 'static,
) -> Work<'a, D> {
    // If the device is lost, the job's tick fails at once but the job keeps running. So the
    // shutdown waits for this promise too, which completes when the job ends or is discarded.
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

/// Issues `job`, which is called with the regions of `spans` once their conflicting uses have
/// completed.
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

/// The host's address for `region`, which is in a space whose reach is not full. The engine checked
/// at its start that the host can address every such space.
fn host_view<D: Driver>(runtime: &Handle<D>, region: Region<D::Slab>) -> Result<Region<HostSlab>> {
    let exporter = runtime.driver.exporter().expect("checked when the engine started");
    let slab = HostSlab::borrow(ptr::with_exposed_provenance_mut(exporter.address(region.slab)?));
    Ok(Region { slab, offset: region.offset, len: region.len })
}

/// Issues a fill of `dst`, which is in a space whose reach is not full.
pub(crate) fn fill<D: Driver>(
    runtime: &Handle<D>,
    stream: &Arc<Sequencer<D>>,
    dst: Span<'_>,
    value: Scalar,
) -> Result<Future> {
    issue(runtime, stream, [(dst, Access::Overwrite)], move |runtime, [dst]| {
        // SAFETY: the job's hazards give it sole use of the region. The caller of `Stream::fill`
        // guarantees that the region consists of whole values.
        host_view(runtime, dst).map(|dst| unsafe { dst.fill(value) })
    })
}

/// Issues a copy that the device cannot do, so the reach of at least one side is not full. `src`
/// must be host-visible or on the stream's device.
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
        // SAFETY: the job's hazards let it read `src` and give it sole use of `dst`. The caller of
        // `Stream::copy` guarantees that they have the same length and do not overlap.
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

/// Runs a staged transfer, and waits for its last copy, which may still be running even after an
/// error.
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

/// Copies `src`, a region of the space `from`, to `dst` on the host. It is for use within a job,
/// and blocks until the copy has ended.
///
/// # Safety
/// `src` must stay valid and unwritten during the call, and `dst` must be valid for writes of its
/// length.
pub(crate) unsafe fn read<D: Driver>(
    runtime: &Handle<D>,
    from: MemoryId,
    src: Region<D::Slab>,
    dst: *mut u8,
) -> Result<()> {
    // SAFETY: the caller guarantees that nothing writes `src`, and that `dst` has room for it.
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

/// Copies `data` to `dst`, a region of the space `to`. It is for use within a job, and blocks until
/// the copy has ended.
///
/// # Safety
/// `dst` must be as long as `data`, and must stay valid with no other use during the call.
pub(crate) unsafe fn write<D: Driver>(
    runtime: &Handle<D>,
    data: &[u8],
    to: MemoryId,
    dst: Region<D::Slab>,
) -> Result<()> {
    if dst.len == 0 {
        Ok(())
    } else if runtime.known_space(to).info.host_visible {
        // SAFETY: the caller guarantees that nothing else uses `dst`, and that `data` is as long.
        unsafe { runtime.driver.write(data.as_ptr(), dst) }
    } else {
        let dst = Buffer::unordered(runtime, to, dst);
        staged(runtime, to.device, |staging| staging.upload(data, &dst))
    }
}
