//! Implements the `Stream` trait: making buffers, filling and copying them, and host callbacks.
//!
//! Apart from those that make a new buffer, each method issues its work to the client's
//! [`Order`](order::Order), and gives that work a closure to run once it may start.

use std::slice;
use std::sync::Arc;
use std::time::Instant;

use ebbtide_runtime_core::client::{self, Arg, Callback, HostData, Kernel, Producer, Span};
use ebbtide_runtime_core::driver::Region;
use ebbtide_runtime_core::kernel::Grid;
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::{
    Bytes, Error, Future, HostSlab, MemoryId, MemoryKind, Point, Promise, Result, Scalar,
    ValueType, ensure, error,
};

use crate::buffer::Buffer;
use crate::event::Event;
use crate::order::{self, Access, IssueOptions, IssuedWork, LastWrite, StreamOrder};
use crate::session::Session;
use crate::storage::Storage;
use crate::types;

/// Up to this many bytes, writing them on the caller's thread costs less than waking a worker.
const INLINE_BYTES: u64 = 64 << 10;

pub(crate) fn no_kernels() -> Error {
    error!(
        Unsupported,
        "a PJRT plugin runs StableHLO, but no kernels or graphs of them; \
         use the platform cpu, cuda or vulkan for those"
    )
}

pub(crate) struct Stream {
    session: Arc<Session>,
    pub(crate) order: Arc<StreamOrder>,
}

impl Stream {
    pub(crate) fn new(session: &Arc<Session>, device: usize) -> Result<Arc<Self>> {
        session.device(device)?;
        Ok(Arc::new(Self { session: session.clone(), order: session.order.new_stream(device)? }))
    }

    /// Makes storage on this stream's device, unless PJRT lacks its dtype or it is larger than the
    /// whole memory.
    fn new_storage(&self, kind: MemoryKind, value_type: &ValueType) -> Result<Storage> {
        self.session.order.check_open()?;
        types::element_type(value_type.dtype())?;
        let memory = MemoryId { device: self.order.device, kind };
        let size = value_type.size_in_bytes() as u64;
        let capacity = self.session.memory(memory)?.1.capacity;
        ensure!(
            size <= capacity,
            OutOfMemory,
            "{value_type} takes {}, but there are only {} of {kind} memory",
            Bytes(size),
            Bytes(capacity)
        );
        Ok(Storage::new(&self.session, memory, value_type))
    }

    /// Describes an upload as its buffer's last write, and makes `synchronize` wait for it. It
    /// returns `None` if the upload has already ended.
    fn track_upload(&self, upload: Event) -> Result<Option<LastWrite>> {
        if upload.is_ready() {
            return upload.wait().map(|()| None);
        }
        let promise = Promise::new(&self.session.workers, &[]);
        let session = self.session.clone();
        let done = promise.outcome().clone();
        self.order.track_upload(done.point());
        upload.then(move |result| {
            promise.finish(result);
            drop(session);
        });
        Ok(Some(LastWrite { sent: None, done }))
    }

    /// Checks that `dst` can be written. It returns the span's buffer, and whether the write covers
    /// all of that buffer or a part.
    fn write_target<'a>(dst: &Span<'a>) -> Result<(&'a Buffer, Access)> {
        let buffer = Buffer::of(dst)?;
        buffer.tracked.inspect(|storage, _, _| storage.check_writable())??;
        Ok((buffer, if dst.len == buffer.len() { Access::Overwrite } else { Access::PartialWrite }))
    }

    /// Issues work that uses no buffer, and that waits for the stream's earlier work and for
    /// `after`.
    fn issue_barrier(&self, after: &[Point]) -> Result<IssuedWork> {
        let options = IssueOptions { is_barrier: true, after, ..IssueOptions::default() };
        Ok(self.session.order.issue::<()>(&[&self.order], &[], options)?.0)
    }
}

impl client::Stream for Stream {
    fn allocate(
        &self,
        memory: MemoryKind,
        value_type: &ValueType,
    ) -> Result<Arc<dyn client::Buffer>> {
        Ok(Buffer::new(Arc::new(self.new_storage(memory, value_type)?), None))
    }

    fn put(
        &self,
        memory: MemoryKind,
        value_type: &ValueType,
        data: HostData<'_>,
    ) -> Result<Arc<dyn client::Buffer>> {
        let mut storage = self.new_storage(memory, value_type)?;
        let _call = NativeCall::begin()?;
        let last_write = match data {
            HostData::Borrowed(bytes) => self.track_upload(storage.put(bytes)?)?,
            HostData::Lent(host) => self.track_upload(storage.put_lent(host)?)?,
            HostData::Shared(host) => storage.make_alias(host, false).map(|()| None)?,
            HostData::Native(host) => storage.make_alias(host, true).map(|()| None)?,
            _ => return Err(error!(Unsupported, "a plugin cannot take host data in this way")),
        };
        Ok(Buffer::new(Arc::new(storage), last_write))
    }

    unsafe fn fill(&self, dst: Span<'_>, value: Scalar) -> Result<Future> {
        let (buffer, access) = Self::write_target(&dst)?;
        let Span { offset, len, .. } = dst;
        let uses = [(&buffer.tracked, access)];
        let (work, storages) =
            self.session.order.issue(&[&self.order], &uses, IssueOptions::default())?;
        let future = work.future();
        work.run(self.session.host_visible && buffer.len() <= INLINE_BYTES, move |work| {
            // SAFETY: the caller promises a writable span within the buffer that holds whole
            // values. The region is exactly the bytes that `write` lends to the closure alone.
            let result = unsafe {
                storages[0].write(offset as usize, len as usize, |bytes| {
                    Region { slab: HostSlab::borrow(bytes.as_mut_ptr()), offset: 0, len }
                        .fill(value);
                    Ok(())
                })
            };
            drop(storages);
            work.finish(result);
        });
        Ok(future)
    }

    unsafe fn copy(&self, src: Span<'_>, dst: Span<'_>) -> Result<Future> {
        let source = Buffer::of(&src)?;
        let (target, access) = Self::write_target(&dst)?;
        let uses = [(&source.tracked, Access::ReadBytes), (&target.tracked, access)];
        let (work, storages) =
            self.session.order.issue(&[&self.order], &uses, IssueOptions::default())?;
        let from = src.offset as usize;
        let to = dst.offset as usize;
        let len = dst.len as usize;
        let future = work.future();
        work.run(self.session.host_visible && target.len() <= INLINE_BYTES, move |mut work| {
            let source = &storages[0];
            let target = &storages[1];
            // The plugin can copy only whole buffers, and the host is quicker with a small one that
            // it can see.
            let try_plugin = access == Access::Overwrite
                && (len as u64 > INLINE_BYTES || !target.session.host_visible);
            let copy = match try_plugin.then(|| target.copy_whole(source)).transpose() {
                Ok(copy) => copy.flatten(),
                Err(error) => return work.finish(Err(error)),
            };
            if let Some(copy) = copy {
                // The plugin's client, and any memory that the source borrows, must outlive the
                // copy.
                let kept = (target.session.clone(), source.alias.clone());
                drop(storages);
                work.mark_sent();
                let Ok(_call) = NativeCall::begin() else { return std::mem::forget((copy, kept)) };
                return copy.then(move |result| {
                    work.finish(result);
                    drop(kept);
                });
            }
            // SAFETY: the caller promises that both spans lie within their buffers, have one length
            // and do not overlap, and that `dst` is writable.
            let result =
                unsafe { target.write(to, len, |it| source.read(from, it.as_mut_ptr(), len)) };
            drop(storages);
            work.finish(result);
        });
        Ok(future)
    }

    unsafe fn launch(&self, _: &dyn Kernel, _: Grid, _: &[Arg<'_>]) -> Result<Future> {
        Err(no_kernels())
    }

    fn call(&self, callback: Callback) -> Result<Future> {
        let work = self.issue_barrier(&[])?;
        let future = work.future();
        work.run(false, |work| {
            let result = work.sent_point().run_callback(callback);
            work.finish(result);
        });
        Ok(future)
    }

    unsafe fn write_later(
        &self,
        dst: Span<'_>,
        after: &Future,
        producer: Producer,
    ) -> Result<Future> {
        let (buffer, _) = Self::write_target(&dst)?;
        let Span { offset, len, .. } = dst;
        // SAFETY: the points are only waited for, and their timelines are not touched otherwise.
        let after: Vec<_> = unsafe { after.points() }.collect();
        let uses = [(&buffer.tracked, Access::PartialWrite)];
        let options = IssueOptions { after: &after, ..IssueOptions::default() };
        let (work, storages) = self.session.order.issue(&[&self.order], &uses, options)?;
        let future = work.future();
        work.run(false, move |work| {
            // SAFETY: the caller promises a writable span within the buffer.
            let result = producer().and_then(|values| unsafe {
                storages[0].write(offset as usize, len as usize, |bytes| {
                    bytes.copy_from_slice(values.as_bytes());
                    Ok(())
                })
            });
            drop(storages);
            work.finish(result);
        });
        Ok(future)
    }

    fn obstacles_to_commands(&self, commands: u64, _bytes: u64) -> Result<Vec<Future>> {
        self.session.order.check_open()?;
        self.order.obstacle(commands).map(Vec::from_iter)
    }

    fn wait_for(&self, future: &Future) -> Result<Future> {
        // SAFETY: the points are only waited for, and their timelines are not touched otherwise.
        let points: Vec<_> = unsafe { future.points() }.collect();
        points.iter().try_for_each(|it| it.timeline().workers().generation().check())?;
        // The future may be another backend's, whose work could otherwise sit in an open batch.
        points.iter().for_each(|it| it.timeline().hasten(it.tick()));
        let work = self.issue_barrier(&points)?;
        let future = work.future();
        work.run(true, |work| work.finish(Ok(())));
        Ok(future)
    }

    fn synchronize(&self, deadline: Option<Instant>) -> Result<()> {
        order::synchronize(slice::from_ref(&self.order), deadline)
    }
}
