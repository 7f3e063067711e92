//! The data of a buffer: where its bytes are, whose memory that is, and who is using it.
//!
//! Other modules have the larger operations: `moves/allocate.rs` allocates a buffer, `release.rs`
//! frees one, and `api/buffer.rs` implements the client level's trait.

use std::any::Any;
use std::mem;
use std::sync::Arc;

use ebbtide_gc::Block;
use ebbtide_runtime_core::client::{self, Span};
use ebbtide_runtime_core::driver::{Driver, Region};
use ebbtide_runtime_core::sync::{Mutex, MutexGuard, Rank};
use ebbtide_runtime_core::{
    Frontier, MemoryId, MemoryKind, Point, RawMemory, Reach, Result, ensure, error,
};

use crate::hazards::Hazards;
use crate::runtime::Handle;
use crate::support::{MoveStats, Sharing, Usage};

/// A range of memory with its hazards. Users reach the memory only through this, so it can move.
pub(crate) struct Buffer<D: Driver> {
    pub(crate) runtime: Handle<D>,
    /// The space that it belongs to, even while it is spilled.
    pub(crate) memory: MemoryId,
    pub(crate) len: u64,
    /// What the device can do with that space, copied here to spare a look-up.
    pub(crate) reach: Reach,
    state: Mutex<BufferState<D>>,
    /// Stands in for the address as the lock order, since a loom model must take the same steps in
    /// every run.
    #[cfg(ebbtide_loom)]
    serial: usize,
}

/// What a buffer's lock guards.
pub(crate) struct BufferState<D: Driver> {
    /// Where the bytes are now. A buffer may move, so each use must read this under the lock.
    pub(crate) region: Region<D::Slab>,
    pub(crate) hazards: Hazards,
    /// Whether it has been deleted or donated, after which every use is refused.
    pub(crate) deleted: bool,
    /// How many exports are alive. Each keeps the memory in place, even after a delete.
    pub(crate) pins: usize,
    pub(crate) sharing: Sharing,
    /// Whether an allocation is waiting to move it. See Note [Move requests] in
    /// `moves/make_room.rs`.
    pub(crate) move_requested: bool,
    pub(crate) usage: Usage,
    pub(crate) backing: Backing<D>,
    pub(crate) host_copy: Option<Box<HostCopy<D>>>,
}

pub(crate) type BufferGuard<'a, D> = MutexGuard<'a, BufferState<D>>;

/// The host block that a spilled buffer was restored from. If the buffer is spilled again
/// unchanged, it goes back to this block and needs no copy.
pub(crate) struct HostCopy<D: Driver> {
    pub(crate) block: Block<D::Slab>,
    /// The buffer's version when it was restored.
    pub(crate) version: u64,
}

/// Whose memory a buffer has, and so what becomes of it when the buffer is deleted.
pub(crate) enum Backing<D: Driver> {
    /// A block of its own space's pool, which goes to that space's collector.
    Pooled(Block<D::Slab>),
    /// A block of its [spill space](Buffer::spill_space). The host may read the buffer there, and
    /// an execution in segments may also write it. It is restored before any other command uses it.
    Spilled(Block<D::Slab>),
    /// A block for a part of a transfer. It goes straight back to the pool, so that no collector
    /// can hold up the transfer's next part.
    Staging(Block<D::Slab>),
    /// The user's memory.
    Imported(Imported<D>),
    /// Nothing to free: the memory is another buffer's, or has been given up already.
    Nothing,
}

/// The user's memory, and the slab that the driver has wrapped it in.
pub(crate) struct Imported<D: Driver> {
    driver: Arc<D>,
    slab: D::Slab,
    _memory: RawMemory,
}

impl<D: Driver> Drop for Imported<D> {
    fn drop(&mut self) {
        // SAFETY: the slab came from this driver and is freed only here. A collector drops this
        // value only once all uses of the memory have completed.
        unsafe { self.driver.free(self.slab) }
    }
}

/// The first `len` bytes of `block`.
#[inline]
pub(crate) fn region_of<S: Copy>(block: &Block<S>, len: u64) -> Region<S> {
    Region { slab: *block.slab(), offset: block.offset(), len }
}

impl<D: Driver> BufferState<D> {
    #[inline]
    pub(crate) fn is_spilled(&self) -> bool {
        matches!(self.backing, Backing::Spilled(_))
    }

    /// Whether the buffer is not deleted, and no code outside the runtime can be using its address.
    pub(crate) fn may_move(&self) -> bool {
        !self.deleted && self.pins == 0 && self.sharing.is_over()
    }

    /// Completes a move: switches the buffer to `new_block`, which already holds its contents.
    /// Returns the old block, and the unfinished uses that its reuse must follow. The caller has
    /// checked [`may_move`](Self::may_move) under the same lock.
    pub(crate) fn replace_block(
        &mut self,
        new_block: Block<D::Slab>,
        backing: fn(Block<D::Slab>) -> Backing<D>,
    ) -> (Block<D::Slab>, Frontier) {
        self.region = region_of(&new_block, self.region.len);
        self.move_requested = false;
        match mem::replace(&mut self.backing, backing(new_block)) {
            Backing::Pooled(old) | Backing::Spilled(old) => (old, self.hazards.unfinished()),
            _ => unreachable!("only pooled buffers can move"),
        }
    }

    /// Fails if other code can see the memory, so that the buffer cannot be donated.
    pub(crate) fn check_donation(&self) -> Result<()> {
        ensure!(
            self.pins == 0 && !matches!(self.backing, Backing::Imported(_)),
            InvalidArgument,
            "cannot donate an array that is exported or aliases other code's memory; donate a copy"
        );
        Ok(())
    }
}

impl<D: Driver> Buffer<D> {
    /// A buffer over `region`. Its first use must follow `inherited`, which is the work that still
    /// uses the memory on behalf of an earlier buffer.
    #[inline(always)]
    pub(crate) fn new(
        runtime: &Handle<D>,
        memory: MemoryId,
        region: Region<D::Slab>,
        backing: Backing<D>,
        inherited: Frontier,
    ) -> Self {
        let space = runtime.known_space(memory);
        let hazards = Hazards::new(region.len, space.info.granule, inherited);
        let pooled = matches!(backing, Backing::Pooled(_));
        let usage =
            Usage::new(if space.spills && pooled { runtime.advance_usage_clock() } else { 0 });
        let state = BufferState {
            region,
            hazards,
            deleted: false,
            pins: 0,
            sharing: Sharing::Private,
            move_requested: false,
            usage,
            backing,
            host_copy: None,
        };
        let state = Mutex::new(Rank::Buffer, state);
        let reach = space.info.reach;
        Self {
            runtime: runtime.clone(),
            memory,
            len: region.len,
            reach,
            state,
            #[cfg(ebbtide_loom)]
            serial: {
                // All the threads of a loom model run on one real thread, so they share this count.
                std::thread_local!(static MADE: std::cell::Cell<usize> = Default::default());
                MADE.replace(MADE.get() + 1)
            },
        }
    }

    /// A thread that locks several buffers does so in rising order of this number.
    #[inline]
    pub(crate) fn lock_order(&self) -> usize {
        #[cfg(ebbtide_loom)]
        return self.serial;
        #[cfg(not(ebbtide_loom))]
        std::ptr::from_ref(self).addr()
    }

    /// A temporary buffer over `region`, which it does not own. It has no hazards, so the caller
    /// must itself order its uses against those of the real owner.
    pub(crate) fn unordered(
        runtime: &Handle<D>,
        memory: MemoryId,
        region: Region<D::Slab>,
    ) -> Self {
        Self::new(runtime, memory, region, Backing::Nothing, Frontier::new())
    }

    /// Lists a pooled buffer as movable, if its space allows moves. From now on, every access to
    /// its memory must be recorded in its hazards.
    #[inline]
    pub(crate) fn allow_moves(self: &Arc<Self>) {
        if self.reach == Reach::Full {
            self.runtime.known_space(self.memory).movable.add(self);
        }
    }

    /// Puts a pooled buffer in an `Arc`, and [allows it to move](Self::allow_moves).
    #[inline(always)]
    pub(crate) fn into_movable(self) -> Arc<Self> {
        let buffer = Arc::new(self);
        buffer.allow_moves();
        buffer
    }

    /// The space that the buffer is spilled to: its device's pinned host memory.
    pub(crate) fn spill_space(&self) -> MemoryId {
        MemoryId { kind: MemoryKind::PinnedHost, ..self.memory }
    }

    pub(crate) fn move_stats(&self) -> &MoveStats {
        &self.runtime.known_space(self.memory).move_stats
    }

    /// A buffer that uses `host` in place. If `native`, other code allocated that memory in the
    /// space `memory` itself; otherwise it is ordinary host memory. On failure, the memory is
    /// handed back with the error, so that the caller can copy it instead.
    pub(crate) fn import(
        runtime: &Handle<D>,
        memory: MemoryId,
        host: RawMemory,
        native: bool,
    ) -> Result<Self, (ebbtide_runtime_core::Error, RawMemory)> {
        let len = host.size_in_bytes() as u64;
        let slab = runtime.check_usable(memory.device).and_then(|()| {
            runtime.space(memory)?;
            let name = &runtime.info.name;
            let importer = runtime.driver.importer().ok_or_else(|| {
                error!(
                    Unsupported,
                    "{name} cannot use other code's memory in place; copy it instead"
                )
            })?;
            // SAFETY: `host` keeps its bytes valid, and `Imported` keeps `host` until it has freed
            // the slab.
            unsafe {
                match native {
                    true => importer.import_native(memory, host.address(), len),
                    false => importer.import(memory, host.address(), len),
                }
            }
        });
        let slab = match slab {
            Ok(slab) => slab,
            Err(error) => return Err((error, host)),
        };
        let imported = Imported { driver: runtime.driver.clone(), slab, _memory: host };
        let region = Region { slab, offset: 0, len };
        Ok(Self::new(runtime, memory, region, Backing::Imported(imported), Frontier::new()))
    }

    /// Downcasts a span's buffer to the engine's type. Fails if it belongs to another backend.
    #[inline]
    pub(crate) fn of<'a>(span: &Span<'a>) -> Result<&'a Self> {
        (span.buffer as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| error!(InvalidArgument, "the array belongs to another backend"))
    }

    pub(crate) fn span(&self, offset: u64, len: u64) -> Span<'_> {
        Span { buffer: self, offset, len }
    }

    pub(crate) fn whole(&self) -> Span<'_> {
        self.span(0, self.len)
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, BufferState<D>> {
        self.state.lock()
    }

    #[inline]
    pub(crate) fn state_mut(&mut self) -> &mut BufferState<D> {
        self.state.get_mut()
    }

    /// Locks the buffer, and fails if it has been deleted.
    #[inline]
    pub(crate) fn lock_live(&self) -> Result<MutexGuard<'_, BufferState<D>>> {
        Some(self.lock()).filter(|state| !state.deleted).ok_or_else(client::deleted)
    }

    /// Deletes this buffer, and returns a new one that takes over its memory and its hazards.
    /// `state` is this buffer's, and has passed [`check_donation`](BufferState::check_donation).
    pub(crate) fn donate(&self, state: &mut BufferState<D>) -> Self {
        let hazards = Hazards::default();
        let backing = Backing::Nothing;
        let sharing = Sharing::Private;
        let deleted =
            BufferState { hazards, backing, sharing, deleted: true, host_copy: None, ..*state };
        let state = Mutex::new(Rank::Buffer, mem::replace(state, deleted));
        Self { runtime: self.runtime.clone(), state, ..*self }
    }

    /// Frees the buffer's [`HostCopy`], if it has one. A host read that began while the buffer was
    /// spilled may still be using that block, so it is freed with the buffer's unfinished uses.
    pub(crate) fn free_host_copy(&self) {
        let mut state = self.lock();
        let copy = state.host_copy.take();
        let uses = state.hazards.unfinished();
        drop(state);
        if let Some(copy) = copy {
            copy.block.free(uses);
        }
    }

    /// A point after all that other code has queued on the buffer's device so far. See
    /// Note [Released exports] in `support/sharing.rs`.
    pub(crate) fn after_foreign_work(&self) -> Point {
        self.runtime.after_foreign_work(self.memory.device)
    }
}
