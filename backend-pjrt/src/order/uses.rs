//! The unfinished uses of one buffer, from which new work learns what it must wait for.

use ebbtide_runtime_core::{Frontier, Future, Outcome, Promise, Result, Workers, client, scope};

use super::work::{IssuedWork, LastWrite};
use crate::locks::{Mutex, Rank};

/// What a piece of work does with a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The work passes the buffer to the plugin to read. The plugin itself waits for the last write
    /// to end, so that write only has to be sent.
    PluginRead,
    /// The work gives the buffer up to the plugin, which may reuse its memory for an output.
    Donate,
    /// The work may read the bytes on the host, so the last write has to be done.
    ReadBytes,
    /// The work writes some of the bytes, and keeps the others.
    PartialWrite,
    /// The work writes all the bytes, so a failure of the last write no longer matters.
    Overwrite,
}

/// A buffer's content, together with its uses. The content is the buffer's storage in a client, and
/// a plain cell in the loom models.
pub struct Tracked<T>(pub(super) Mutex<Uses<T>>);

pub(super) struct Uses<T> {
    /// `None` once the buffer is deleted or donated. Work that was issued earlier has its own
    /// clone.
    pub(super) content: Option<T>,
    /// The number of live exports. A pinned buffer cannot be donated.
    pub(super) pins: usize,
    last_write: Option<LastWrite>,
    /// The ends of the reads since the last write.
    reads: Frontier,
    /// The number of writes that have been issued.
    version: u64,
}

impl<T> Uses<T> {
    /// Makes `work` wait for the earlier uses that conflict with its `access`.
    #[inline]
    pub(super) fn add_waits(&self, access: Access, work: &mut IssuedWork) {
        if let Some(LastWrite { sent, done }) = &self.last_write {
            match (access, sent) {
                (Access::PluginRead | Access::Donate, Some(sent)) => {
                    work.wait_for(sent.timeline(), sent.tick())
                }
                (Access::PluginRead | Access::Donate, None) => {}
                _ => work.wait_for(done.timeline(), done.tick()),
            }
            // A failure is recorded before its tick completes. So asking in this order cannot miss
            // a write that fails between the two questions.
            if access != Access::Overwrite && (!done.is_settled() || done.failure().is_some()) {
                work.inputs.push(done.clone());
            }
        }
        if !matches!(access, Access::PluginRead | Access::ReadBytes) {
            self.reads.iter().for_each(|read| work.wait_for(read.timeline(), read.tick()));
        }
    }

    /// Notes the use by `work`, for later work to wait for.
    #[inline]
    pub(super) fn record(&mut self, access: Access, work: &IssuedWork) {
        match access {
            Access::PluginRead | Access::ReadBytes => self.add_read(&work.ticks[0].1),
            // `Order::issue` has a clone of the content, so no destructor runs here, under its
            // lock.
            Access::Donate => self.content = None,
            Access::PartialWrite | Access::Overwrite => {
                self.last_write = Some(work.as_last_write());
                self.reads = Frontier::new();
                self.version += 1;
            }
        }
    }

    #[inline]
    fn add_read(&mut self, end: &Outcome) {
        if self.reads.len() > 1 {
            self.reads.condense(end.timeline().workers());
        }
        self.reads.raise(end.timeline(), end.tick());
    }
}

impl<T> Tracked<T> {
    /// Tracks a new buffer, which is ready unless `last_write` is still producing it.
    #[inline]
    pub fn new(content: T, last_write: Option<LastWrite>) -> Self {
        let uses = Uses {
            content: Some(content),
            pins: 0,
            last_write,
            reads: Frontier::new(),
            version: 0,
        };
        Self(Mutex::new(Rank::Buffer, uses))
    }

    /// The future of the buffer's last write.
    #[inline]
    pub fn ready(&self) -> Result<Future> {
        let uses = self.0.lock();
        uses.content.as_ref().ok_or_else(client::deleted_wait)?;
        Ok(uses.last_write.as_ref().map_or_else(Future::ready, |it| it.done.clone().into()))
    }

    /// Deletes the buffer. The content is dropped after the lock has been released.
    pub fn delete(&self) {
        let content = self.0.lock().content.take();
        drop(content);
    }

    /// Calls `look`, under the buffer's lock, with the content, the number of writes so far, and
    /// whether the buffer is pinned. It fails if the buffer has been deleted.
    pub fn inspect<R>(&self, look: impl FnOnce(&T, u64, bool) -> R) -> Result<R> {
        let uses = self.0.lock();
        Ok(look(uses.content.as_ref().ok_or_else(client::deleted)?, uses.version, uses.pins > 0))
    }

    /// Whether the buffer is alive, and has no pin and no unfinished use.
    pub fn is_idle(&self) -> bool {
        let uses = self.0.lock();
        let written = uses.last_write.as_ref().is_none_or(|it| it.done.is_settled());
        uses.content.is_some() && uses.pins == 0 && written && uses.reads.is_complete()
    }

    /// The ends of the reads since the buffer's last write.
    pub fn reads(&self) -> Frontier {
        self.0.lock().reads.clone()
    }

    /// Removes a pin that `Order::read` added.
    pub fn unpin(&self) {
        self.0.lock().pins -= 1;
    }
}

impl<T: Clone> Tracked<T> {
    /// Records a read by the host. It returns `None` if the buffer has been deleted.
    pub(super) fn begin_read(&self, pin: bool, workers: &Workers) -> Option<HostRead<T>> {
        let mut uses = self.0.lock();
        let content = uses.content.clone()?;
        let last_write = uses.last_write.as_ref().map(|it| it.done.clone());
        let promise = Promise::new(workers, last_write.as_ref().map(Outcome::point).as_slice());
        uses.add_read(promise.outcome());
        uses.pins += usize::from(pin);
        Some(HostRead { content, last_write, promise })
    }
}

/// A read by the host, outside any stream. Later writes wait until its promise is finished or
/// dropped.
pub struct HostRead<T> {
    /// The content of the buffer that is read.
    pub content: T,
    /// The write that must end before the content may be read.
    pub last_write: Option<Outcome>,
    /// The reader finishes this when it has read.
    pub promise: Promise,
}

impl<T> HostRead<T> {
    /// Waits for the last write, and returns its failure if it had one.
    pub fn wait(&self) -> Result<()> {
        self.last_write.clone().map_or(Ok(()), |write| Future::from(write).wait())
    }

    /// Waits for the last write, and then calls `read` unless that write failed.
    ///
    /// Later writes are waiting for this thread meanwhile. So it waits as the task of the promise,
    /// and its interrupt hook gets `WouldDeadlock` if that waits for one of those writes.
    pub fn after_write<R>(&self, read: impl FnOnce() -> Result<R>) -> Result<R> {
        scope::as_task(Some(&self.promise.point()), || self.wait()).and_then(|()| read())
    }
}
