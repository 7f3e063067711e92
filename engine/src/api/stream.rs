//! The client level's stream.

use std::sync::Arc;
use std::time::Instant;

use ebbtide_runtime_core::client::{self, Arg, Callback, HostData, Producer, Span};
use ebbtide_runtime_core::driver::{Driver, Queue};
use ebbtide_runtime_core::kernel::{Access, Grid};
use ebbtide_runtime_core::observer::Purpose;
use ebbtide_runtime_core::{
    ErrorKind, Future, MemoryId, MemoryKind, Offloaded, RawMemory, Reach, Result, Scalar,
    ValueType, ensure, error,
};

use super::kernel::Kernel;
use crate::buffer::{Backing, Buffer};
use crate::runtime::Handle;
use crate::sequencer::{Op, Sequencer, Work};
use crate::support::points_of;
use crate::transfer::on_host;

pub(crate) struct Stream<D: Driver> {
    pub(crate) sequencer: Arc<Sequencer<D>>,
    /// Whether the sequencer goes back to the roster with this handle.
    pub(crate) release_on_drop: bool,
    pub(crate) runtime: Handle<D>,
}

impl<D: Driver> Drop for Stream<D> {
    fn drop(&mut self) {
        if self.release_on_drop {
            self.runtime.stream_table.release(self.sequencer.clone());
        }
    }
}

impl<D: Driver> Stream<D> {
    fn memory(&self, kind: MemoryKind) -> MemoryId {
        MemoryId { device: self.sequencer.device, kind }
    }

    pub(crate) fn new_buffer(&self, memory: MemoryId, bytes: u64) -> Result<Arc<Buffer<D>>> {
        Buffer::allocate(&self.runtime, memory, bytes, Some(&*self.sequencer), Backing::Pooled)
            .map(Buffer::into_movable)
    }

    /// The host follows only our own ticks, so it takes one that stands for other code's work too.
    fn follow_foreign_work(&self) -> Result<()> {
        if self.sequencer.is_shared() {
            self.sequencer.issue(Work::Device(Op::Barrier), &[], &[])?;
        }
        Ok(())
    }

    fn put_bytes(&self, memory: MemoryId, data: &[u8]) -> Result<Arc<Buffer<D>>> {
        let (buffer, transfer) = Buffer::from_bytes(&self.runtime, memory, data, Purpose::Array)?;
        if let Some(transfer) = transfer {
            client::Stream::wait_for(self, &transfer)?;
        }
        Ok(buffer)
    }

    fn put_lent(&self, memory: MemoryId, host: RawMemory) -> Result<Arc<Buffer<D>>> {
        match Buffer::import(&self.runtime, memory, host, false) {
            Ok(src) => {
                let dst = self.new_buffer(memory, src.len)?;
                self.copy_spans(src.whole(), dst.whole())?;
                Ok(dst)
            }
            Err((error, host)) if error.kind() == ErrorKind::Unsupported => {
                // SAFETY: `host` keeps its bytes valid and unchanged.
                let data =
                    unsafe { std::slice::from_raw_parts(host.address(), host.size_in_bytes()) };
                self.put_bytes(memory, data)
            }
            Err((error, _)) => Err(error),
        }
    }

    fn put_shared(&self, memory: MemoryId, host: RawMemory) -> Result<Buffer<D>> {
        ensure!(
            self.runtime.space(memory)?.info.host_visible,
            Unsupported,
            "{} memory of {} cannot alias host memory; copy it instead",
            memory.kind,
            self.runtime.info.name
        );
        Buffer::import(&self.runtime, memory, host, false).map_err(|(error, _)| error)
    }

    fn put_native(&self, memory: MemoryId, host: RawMemory) -> Result<Buffer<D>> {
        let buffer =
            Buffer::import(&self.runtime, memory, host, true).map_err(|(error, _)| error)?;
        if buffer.reach != Reach::None {
            // This stands for the other code's writes, which only this stream is ordered after.
            let written = [Arg::Array(buffer.whole(), Access::Overwrite)];
            self.sequencer.issue(Work::Device(Op::Barrier), &written, &[])?;
        }
        Ok(buffer)
    }

    fn copy_spans(&self, src: Span<'_>, dst: Span<'_>) -> Result<Future> {
        let from = Buffer::<D>::of(&src)?;
        let to = Buffer::<D>::of(&dst)?;
        let runtime = &self.runtime;
        let device = self.sequencer.device;
        let local = from.memory.device == device;
        if from.reach.copies_with(to.reach) {
            if local || runtime.driver.reaches_peer(device, from.memory) {
                return self.runtime.retry_after_trim(|| self.sequencer.copy(src, dst));
            }
        } else if local || runtime.known_space(from.memory).info.host_visible {
            self.follow_foreign_work()?;
            return on_host::copy(runtime, &self.sequencer, src, dst);
        }
        let spaces = runtime.devices[device].spaces.iter().map(|space| space.info);
        let visible = spaces.filter(|space| space.host_visible);
        let via = visible.min_by_key(|space| space.kind != MemoryKind::PinnedHost);
        let via = via.expect("every device has a host-visible space").kind;
        self.copy_spans(Buffer::relay(runtime, self.memory(via), src)?.whole(), dst)
    }
}

impl<D: Driver> client::Stream for Stream<D> {
    fn allocate(&self, memory: MemoryKind, of: &ValueType) -> Result<Arc<dyn client::Buffer>> {
        Ok(self.new_buffer(self.memory(memory), of.size_in_bytes() as u64)?)
    }

    fn put(
        &self,
        memory: MemoryKind,
        _: &ValueType,
        data: HostData<'_>,
    ) -> Result<Arc<dyn client::Buffer>> {
        let memory = self.memory(memory);
        Ok(match data {
            HostData::Borrowed(data) => self.put_bytes(memory, data),
            HostData::Lent(host) => self.put_lent(memory, host),
            HostData::Shared(host) => self.put_shared(memory, host).map(Arc::new),
            HostData::Native(host) => self.put_native(memory, host).map(Arc::new),
            _ => Err(error!(Unsupported, "the engine cannot take host data in this way")),
        }?)
    }

    unsafe fn fill(&self, dst: Span<'_>, value: Scalar) -> Result<Future> {
        if Buffer::<D>::of(&dst)?.reach != Reach::Full {
            self.follow_foreign_work()?;
            return on_host::fill(&self.runtime, &self.sequencer, dst, value);
        }
        let args = [Arg::Array(dst, Access::Overwrite), Arg::Scalar(value)];
        self.runtime.retry_after_trim(|| self.sequencer.issue(Work::Device(Op::Fill), &args, &[]))
    }

    unsafe fn copy(&self, src: Span<'_>, dst: Span<'_>) -> Result<Future> {
        self.copy_spans(src, dst)
    }

    unsafe fn launch(
        &self,
        kernel: &dyn client::Kernel,
        grid: Grid,
        args: &[Arg<'_>],
    ) -> Result<Future> {
        let kernel = Kernel::<D>::of(kernel)?;
        self.runtime.retry_after_trim(|| {
            self.runtime.driver.prepare(self.sequencer.device, &kernel.loaded)?;
            self.sequencer.issue(Work::Device(Op::Launch(&kernel.loaded, grid)), args, &[])
        })
    }

    fn call(&self, callback: Callback) -> Result<Future> {
        self.follow_foreign_work()?;
        self.sequencer.issue(
            Work::Callback(Offloaded::new(callback, &self.runtime.workers)),
            &[],
            &[],
        )
    }

    unsafe fn write_later(
        &self,
        dst: Span<'_>,
        after: &Future,
        producer: Producer,
    ) -> Result<Future> {
        let to = Buffer::<D>::of(&dst)?.memory;
        let after = points_of(after);
        self.follow_foreign_work()?;
        self.runtime.retry_after_trim(|| {
            let producer = producer.clone();
            let job = on_host::job(&self.runtime, move |runtime, args| {
                let dst = args[0].array().expect("it is an array").0;
                // SAFETY: the job has the region to itself, and the caller vouches for the length.
                unsafe { on_host::write(runtime, producer()?.as_bytes(), to, dst) }
            });
            self.sequencer.issue(job, &[Arg::Array(dst, Access::ReadWrite)], &after)
        })
    }

    fn wait_for(&self, future: &Future) -> Result<Future> {
        let after = points_of(future);
        after.iter().try_for_each(|point| point.timeline().workers().generation().check())?;
        self.sequencer.issue(Work::Device(Op::Barrier), &[], &after)
    }

    fn native_handle(&self) -> Result<u64> {
        let issued = self.sequencer.issue(Work::Device(Op::Barrier), &[], &[])?;
        let handle = self.sequencer.queue().expect("a command has made it").native_handle()?;
        self.sequencer.share();
        points_of(&issued).iter().try_for_each(|it| self.sequencer.wait_until_submitted(it))?;
        Ok(handle)
    }

    fn synchronize(&self, deadline: Option<Instant>) -> Result<()> {
        // A closed client has no more work to wait for, and a loss is reported below.
        if self.sequencer.is_shared()
            && let Err(error) = self.sequencer.fence()
            && !matches!(error.kind(), ErrorKind::Closed | ErrorKind::DeviceLost)
        {
            return Err(error);
        }
        let latest = self.sequencer.timeline.latest();
        latest.wait(deadline)?;
        let loss = self.sequencer.timeline.lost();
        loss.or_else(|| self.sequencer.take_unobserved(latest.tick(), false)).map_or(Ok(()), Err)
    }
}
