//! The client level's `Stream` trait. Each method chooses how its operation is to be done, and
//! issues the commands for it.

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

use ebbtide_runtime_core::client::{self, Arg, Callback, HostData, Producer, Span};
use ebbtide_runtime_core::contract::timing::Timestamps;
use ebbtide_runtime_core::driver::{Driver, Queue};
use ebbtide_runtime_core::kernel::{Access, Grid};
use ebbtide_runtime_core::observer::Purpose;
use ebbtide_runtime_core::{
    ErrorKind, Future, MemoryId, MemoryKind, Offloaded, RawMemory, Reach, Result, Scalar,
    ValueType, ensure, error,
};

use super::kernel::Kernel;
use super::library::Library;
use crate::buffer::{Backing, Buffer};
use crate::runtime::Handle;
use crate::sequencer::{Op, Sequencer, Work};
use crate::support::points_of;
use crate::transfer::on_host;

/// The user's handle to a stream.
pub(crate) struct Stream<D: Driver> {
    pub(crate) sequencer: Arc<Sequencer<D>>,
    /// Whether dropping this handle gives the stream back to the table for reuse. It is false for a
    /// device's permanent streams.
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

    /// Allocates a movable buffer for use on this stream.
    pub(crate) fn new_buffer(&self, memory: MemoryId, bytes: u64) -> Result<Arc<Buffer<D>>> {
        let stream = Some(&*self.sequencer as _);
        Ok(Buffer::allocate(&self.runtime, memory, bytes, stream, Backing::Pooled)?.into_movable())
    }

    /// Makes the next command on the host follow what other code has queued on the native stream.
    ///
    /// Work on the host waits only for the stream's earlier ticks, and other code's work has none.
    /// So if the stream is shared, this issues a barrier, whose tick completes after that work.
    fn follow_foreign_work(&self) -> Result<()> {
        if self.sequencer.is_shared() {
            self.sequencer.issue(Work::Device(Op::Barrier), &[], &[])?;
        }
        Ok(())
    }

    /// Launches a kernel that the driver has not loaded, and that must therefore be a library call.
    #[inline(never)]
    fn launch_library(
        &self,
        kernel: &dyn client::Kernel,
        grid: Grid,
        args: &[Arg<'_>],
    ) -> Result<Future> {
        Library::of(kernel)
            .ok_or_else(|| error!(InvalidArgument, "the kernel belongs to another backend"))?
            .launch(&self.runtime, &self.sequencer, grid, args)
    }

    /// Copies `data` into a new buffer. The stream's later work follows the transfer.
    fn put_bytes(&self, memory: MemoryId, data: &[u8]) -> Result<Arc<Buffer<D>>> {
        let (buffer, transfer) = Buffer::from_bytes(&self.runtime, memory, data, Purpose::Array)?;
        if let Some(transfer) = transfer {
            client::Stream::wait_for(self, &transfer)?;
        }
        Ok(buffer)
    }

    /// Copies `host` into a new buffer in stream order, and releases it when the copy has
    /// completed. If the driver cannot use the memory in place, the bytes are read during the call
    /// instead.
    fn put_lent(&self, memory: MemoryId, host: RawMemory) -> Result<Arc<Buffer<D>>> {
        match Buffer::import(&self.runtime, memory, host, false) {
            Ok(src) => {
                let dst = self.new_buffer(memory, src.len)?;
                self.copy_spans(src.whole(), dst.whole())?;
                Ok(dst)
            }
            Err((error, host)) if error.kind() == ErrorKind::Unsupported => {
                // SAFETY: `host` keeps its bytes valid, and whoever lends it leaves them unchanged
                // until it is released.
                let data =
                    unsafe { std::slice::from_raw_parts(host.address(), host.size_in_bytes()) };
                self.put_bytes(memory, data)
            }
            Err((error, _)) => Err(error),
        }
    }

    /// Makes a buffer that aliases the host memory `host`.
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

    /// Makes a buffer over memory that other code has allocated in the space `memory`.
    fn put_native(&self, memory: MemoryId, host: RawMemory) -> Result<Buffer<D>> {
        let buffer =
            Buffer::import(&self.runtime, memory, host, true).map_err(|(error, _)| error)?;
        if buffer.reach != Reach::None {
            // Other code may still be writing the memory, and only this stream is ordered after
            // those writes. Recording a barrier as the buffer's last write makes other streams
            // follow them too.
            let written = [Arg::Array(buffer.whole(), Access::Overwrite)];
            self.sequencer.issue(Work::Device(Op::Barrier), &written, &[])?;
        }
        Ok(buffer)
    }

    /// Issues a copy by the first of these ways that is possible: on the device, as a job on the
    /// host, or through a relay in this device's host-visible memory.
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
        let Some(kernel) = (kernel as &dyn Any).downcast_ref::<Kernel<D>>() else {
            return self.launch_library(kernel, grid, args);
        };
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
                // SAFETY: the job's hazards give it sole use of the region, and the caller
                // guarantees that the producer gives as many bytes as the region has.
                unsafe { on_host::write(runtime, producer()?.as_bytes(), to, dst) }
            });
            self.sequencer.issue(job, &[Arg::Array(dst, Access::ReadWrite)], &after)
        })
    }

    fn wait_for(&self, future: &Future) -> Result<Future> {
        let after = points_of(future);
        // Refuse a future that was inherited through a fork.
        after.iter().try_for_each(|point| point.timeline().workers().generation().check())?;
        self.sequencer.issue(Work::Device(Op::Barrier), &[], &after)
    }

    fn timestamp(&self, timestamps: &Arc<Timestamps>) -> Result<Future> {
        let device = self.sequencer.device;
        ensure!(
            self.runtime.driver.has_clock(device),
            Unsupported,
            "{}:{device} has no clock that its streams can read",
            self.runtime.info.name
        );
        self.sequencer.issue(Work::Device(Op::Timestamp(timestamps)), &[], &[])
    }

    fn obstacles_to_commands(&self, commands: u64, bytes: u64) -> Result<Vec<Future>> {
        self.sequencer.obstacles_to_commands(commands, bytes)
    }

    fn obstacles_to_allocation(&self, memory: MemoryKind, bytes: u64) -> Result<Vec<Future>> {
        self.runtime.obstacles_to_allocation(self.memory(memory), bytes)
    }

    fn native_handle(&self) -> Result<u64> {
        // The barrier makes sure that there is a queue. Once it has been submitted, the native
        // stream has all the work issued so far.
        let issued = self.sequencer.issue(Work::Device(Op::Barrier), &[], &[])?;
        let handle = self.sequencer.queue().expect("a command has made it").native_handle()?;
        self.sequencer.share();
        points_of(&issued).iter().try_for_each(|it| self.sequencer.wait_until_submitted(it))?;
        Ok(handle)
    }

    fn synchronize(&self, deadline: Option<Instant>) -> Result<()> {
        // On a shared stream, a barrier makes the wait cover other code's work too. Two errors of
        // the barrier are ignored: a closed client has no more work to wait for, and a lost device
        // is reported below.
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
