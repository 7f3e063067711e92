//! The client level's `Buffer` trait: reading, deleting and exporting a buffer.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;

use ebbtide_runtime_core::client::{self, Export};
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::{Future, Point, RawMemory, Result};

use crate::buffer::{Backing, Buffer, BufferState};
use crate::host_read::HostRead;
use crate::support::Sharing;
use crate::transfer::export;

impl<D: Driver> client::Buffer for Buffer<D> {
    fn ready(&self) -> Result<Future> {
        self.ready_within(0..self.len)
    }

    fn ready_within(&self, bytes: Range<u64>) -> Result<Future> {
        let state = self.lock_live().map_err(|_| client::deleted_wait())?;
        Ok(state.hazards.ready(&bytes))
    }

    unsafe fn read(&self, offset: u64, dst: &mut [MaybeUninit<u8>]) -> Result<()> {
        let host_read = HostRead::begin(self, offset, dst.len() as u64)?;
        // SAFETY: `dst` is borrowed mutably for the call, and the read was begun with its length.
        unsafe { host_read.copy_to(dst.as_mut_ptr().cast()) }
    }

    unsafe fn read_async(&self, offset: u64, dst: RawMemory) -> Result<Future> {
        let host_read = HostRead::begin(self, offset, dst.size_in_bytes() as u64)?;
        let promise = host_read.promise();
        let future = promise.future();
        // SAFETY: the caller guarantees that `dst` is writable, and the read was begun with its
        // length. The closure owns `dst`, which keeps the memory valid.
        host_read.in_background(promise, move |host_read| unsafe {
            // Capture all of `dst`, with its owner.
            let dst = dst;
            host_read.copy_to(dst.address())
        });
        Ok(future)
    }

    fn delete(&self) {
        self.mark_deleted();
    }

    fn is_deleted(&self) -> bool {
        self.lock().deleted
    }

    fn is_spilled(&self) -> bool {
        self.lock().is_spilled()
    }

    fn is_idle(&self) -> bool {
        let BufferState { hazards, deleted, pins, .. } = &*self.lock();
        let mut uses = hazards.writes.iter().chain(hazards.reads.iter());
        !deleted && *pins == 0 && uses.all(Point::is_complete)
    }

    fn version(&self) -> Result<Option<u64>> {
        let state = self.lock_live()?;
        let shared = !matches!(state.sharing, Sharing::Private)
            || matches!(state.backing, Backing::Imported(_));
        Ok((!shared).then_some(state.hazards.version))
    }

    fn pin_for_life(&self) {
        self.lock().sharing.share_for_life();
    }

    unsafe fn follow_reads(&self, consumer: Option<u64>) -> Result<()> {
        // SAFETY: the caller guarantees that `consumer` is a valid native stream.
        unsafe { self.follow_reads_within(0..self.len, consumer) }
    }

    unsafe fn follow_reads_within(&self, bytes: Range<u64>, consumer: Option<u64>) -> Result<()> {
        let reads = self.lock_live()?.hazards.unfinished_reads(&bytes);
        // SAFETY: the caller guarantees that `consumer` is a valid native stream.
        let follow = |read| unsafe { export::follow(self, read, consumer) };
        reads.chunks(1).map(follow).try_for_each(client::unless_it_comes_later)
    }

    unsafe fn export(self: Arc<Self>, consumer: Option<u64>) -> Result<Export> {
        let bytes = 0..self.len;
        // SAFETY: the caller guarantees that `consumer` is a valid native stream.
        unsafe { export::export(self, bytes, consumer) }
    }

    unsafe fn export_within(
        self: Arc<Self>,
        bytes: Range<u64>,
        consumer: Option<u64>,
    ) -> Result<Export> {
        // SAFETY: the caller guarantees that `consumer` is a valid native stream.
        unsafe { export::export(self, bytes, consumer) }
    }
}
