//! Implements the `Buffer` trait. A buffer is a [`Storage`] together with the record of its uses,
//! and its methods are the uses that belong to no stream: reads by the host, and exports.

use std::any::Any;
use std::mem::MaybeUninit;
use std::sync::Arc;

use ebbtide_runtime_core::client::{self, Export, Span};
use ebbtide_runtime_core::{
    DType, Future, MemoryKind, Outcome, RawMemory, Result, Until, ValueType, after, ensure, error,
};

use crate::order::{HostRead, LastWrite, Tracked};
use crate::session::Session;
use crate::storage::Storage;
use crate::types;

/// The fields after `tracked` are copies of facts about the storage that never change, so that they
/// can be read without a lock, and after the buffer has been deleted.
pub(crate) struct Buffer {
    pub(crate) tracked: Tracked<Arc<Storage>>,
    pub(crate) value_type: ValueType,
    pub(crate) kind: MemoryKind,
    /// Whether the bytes are other code's memory.
    pub(crate) is_alias: bool,
    /// Whether an execution can take the buffer without a copy.
    pub(crate) is_usable_by_plugin: bool,
    session: Arc<Session>,
}

impl Buffer {
    #[inline]
    pub(crate) fn new(storage: Arc<Storage>, last_write: Option<LastWrite>) -> Arc<Self> {
        Arc::new(Self {
            value_type: storage.value_type.clone(),
            kind: storage.memory.kind,
            is_alias: storage.alias.is_some(),
            is_usable_by_plugin: storage.is_usable_by_plugin(),
            session: storage.session.clone(),
            tracked: Tracked::new(storage, last_write),
        })
    }

    /// Downcasts a span's buffer to this backend's type.
    #[inline]
    pub(crate) fn of<'a>(span: &Span<'a>) -> Result<&'a Self> {
        let ours = (span.buffer as &dyn Any).downcast_ref();
        ours.ok_or_else(|| error!(InvalidArgument, "the array is not of a PJRT client"))
    }

    #[inline]
    pub(crate) fn len(&self) -> u64 {
        self.value_type.size_in_bytes() as u64
    }
}

/// Keeps exported memory alive even if its buffer is deleted, and keeps it from being donated.
struct ExportPin {
    buffer: Arc<Buffer>,
    storage: Arc<Storage>,
}

impl Drop for ExportPin {
    fn drop(&mut self) {
        self.buffer.tracked.unpin();
    }
}

impl client::Buffer for Buffer {
    fn ready(&self) -> Result<Future> {
        self.tracked.ready()
    }

    unsafe fn read(&self, offset: u64, dst: &mut [MaybeUninit<u8>]) -> Result<()> {
        let read = self.session.order.read(&self.tracked, false)?;
        let result = read.after_write(|| {
            // SAFETY: the caller promises that the range lies within the buffer, and `dst` is an
            // exclusive borrow of that length.
            unsafe { read.content.read(offset as usize, dst.as_mut_ptr().cast(), dst.len()) }
        });
        read.promise.finish(Ok(()));
        result
    }

    unsafe fn read_async(&self, offset: u64, dst: RawMemory) -> Result<Future> {
        let HostRead { content, last_write, promise } =
            self.session.order.read(&self.tracked, false)?;
        let future = promise.future();
        let workers = self.session.workers.clone();
        let write_end = last_write.as_ref().map(Outcome::point);
        let copy = move || {
            let result = match last_write.and_then(|it| it.failure()) {
                // The read fails with the write's own failure, so that it is reported only once.
                Some(failure) => Ok(_ = promise.outcome().fail(failure)),
                // SAFETY: the caller promises that the range lies within the buffer, and that `dst`
                // may be written. This closure keeps the owner of `dst` alive.
                None => unsafe {
                    content.read(offset as usize, dst.address(), dst.size_in_bytes())
                },
            };
            drop(content);
            promise.finish(result);
            drop(dst);
        };
        after(write_end.as_slice(), Until::Settled, move || workers.spawn(copy));
        Ok(future)
    }

    fn check_view(&self, dtype: DType) -> Result<()> {
        // Every other buffer keeps any bytes, and an execution copies a view of another dtype.
        let own = self.value_type.dtype();
        ensure!(
            dtype == own || (own != DType::Bool && !types::is_packed(own)),
            Unsupported,
            "a PJRT plugin does not keep {own} as plain bytes, so it cannot be viewed as {dtype}; \
             make the array as uint8, and view that as {own}"
        );
        Ok(())
    }

    fn delete(&self) {
        self.tracked.delete();
    }

    fn is_deleted(&self) -> bool {
        self.tracked.inspect(|_, _, _| ()).is_err()
    }

    fn is_idle(&self) -> bool {
        self.tracked.is_idle()
    }

    fn version(&self) -> Result<Option<u64>> {
        // Code that knows the address can write without being counted.
        self.tracked
            .inspect(|storage, version, _| (!storage.has_fixed_address()).then_some(version))
    }

    unsafe fn follow_reads(&self, _consumer: Option<u64>) -> Result<()> {
        self.tracked
            .reads()
            .iter()
            .try_for_each(|read| client::unless_it_comes_later(read.wait(None)))
    }

    unsafe fn export(self: Arc<Self>, _consumer: Option<u64>) -> Result<Export> {
        let read = self.session.order.read(&self.tracked, true)?;
        let pin = ExportPin { buffer: self, storage: read.content.clone() };
        let address = read.after_write(|| pin.storage.fix_address());
        read.promise.finish(Ok(()));
        Ok(Export::new(address?, Box::new(pin)))
    }
}
