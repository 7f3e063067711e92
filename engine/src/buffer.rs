//! Buffers: handles to memory, and what happens to it when they go.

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

pub(crate) struct Buffer<D: Driver> {
    pub(crate) runtime: Handle<D>,
    pub(crate) memory: MemoryId,
    pub(crate) len: u64,
    pub(crate) reach: Reach,
    state: Mutex<BufferState<D>>,
    /// Stands in for its address, since a model must take the same steps in every run.
    #[cfg(ebbtide_loom)]
    serial: usize,
}

pub(crate) struct BufferState<D: Driver> {
    /// Read under the lock, at each use, since a buffer may move.
    pub(crate) region: Region<D::Slab>,
    pub(crate) hazards: Hazards,
    pub(crate) deleted: bool,
    /// Exports that are alive.
    pub(crate) pins: usize,
    pub(crate) sharing: Sharing,
    /// An allocation is waiting to move it. See Note [Wanted].
    pub(crate) move_requested: bool,
    pub(crate) usage: Usage,
    pub(crate) backing: Backing<D>,
    pub(crate) host_copy: Option<Box<HostCopy<D>>>,
}

pub(crate) type BufferGuard<'a, D> = MutexGuard<'a, BufferState<D>>;

/// The block that a buffer has come back from, which saves a copy if it spills again unchanged.
pub(crate) struct HostCopy<D: Driver> {
    pub(crate) block: Block<D::Slab>,
    pub(crate) version: u64,
}

/// Whose memory it is.
pub(crate) enum Backing<D: Driver> {
    Pooled(Block<D::Slab>),
    /// A block of its [refuge](Buffer::refuge). The host may read it there, but no command uses it.
    Spilled(Block<D::Slab>),
    /// Returned straight to the pool, so that no collector can hold a transfer up.
    Staging(Block<D::Slab>),
    Imported(Imported<D>),
    /// Someone else's, or given up already.
    Nothing,
}

/// The user's memory as a slab.
pub(crate) struct Imported<D: Driver> {
    driver: Arc<D>,
    slab: D::Slab,
    _memory: RawMemory,
}

impl<D: Driver> Drop for Imported<D> {
    fn drop(&mut self) {
        // SAFETY: a collector drops this only once its uses have completed.
        unsafe { self.driver.free(self.slab) }
    }
}

#[inline]
pub(crate) fn region_of<S: Copy>(block: &Block<S>, len: u64) -> Region<S> {
    Region { slab: *block.slab(), offset: block.offset(), len }
}

impl<D: Driver> BufferState<D> {
    #[inline]
    pub(crate) fn is_spilled(&self) -> bool {
        matches!(self.backing, Backing::Spilled(_))
    }

    /// Whether it is alive, and no other code can be using its address.
    pub(crate) fn may_move(&self) -> bool {
        !self.deleted && self.sharing.is_over()
    }

    /// Gives a buffer that may move a block that has its value. Returns the old one, with its uses.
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
    pub(crate) fn new(
        runtime: &Handle<D>,
        memory: MemoryId,
        region: Region<D::Slab>,
        backing: Backing<D>,
        inherited: Frontier,
    ) -> Self {
        let hazards = Hazards { writes: inherited, ..Hazards::default() };
        let space = runtime.known_space(memory);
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
                // All the threads of a model run on one real thread.
                std::thread_local!(static MADE: std::cell::Cell<usize> = Default::default());
                MADE.replace(MADE.get() + 1)
            },
        }
    }

    /// Several buffers are locked in the rising order of this.
    #[inline]
    pub(crate) fn lock_order(&self) -> usize {
        #[cfg(ebbtide_loom)]
        return self.serial;
        #[cfg(not(ebbtide_loom))]
        std::ptr::from_ref(self).addr()
    }

    /// A second buffer over `region`, with no hazards: its user answers for the order of accesses.
    pub(crate) fn unordered(
        runtime: &Handle<D>,
        memory: MemoryId,
        region: Region<D::Slab>,
    ) -> Self {
        Self::new(runtime, memory, region, Backing::Nothing, Frontier::new())
    }

    /// Lets a pooled buffer move. From here on, every access to it must be among its hazards.
    #[inline]
    pub(crate) fn allow_moves(self: &Arc<Self>) {
        if self.reach == Reach::Full {
            self.runtime.known_space(self.memory).movable.add(self);
        }
    }

    /// Shares a pooled buffer, and [lets it move](Self::let_move).
    #[inline]
    pub(crate) fn into_movable(self) -> Arc<Self> {
        let buffer = Arc::new(self);
        buffer.allow_moves();
        buffer
    }

    /// The space that it spills to.
    pub(crate) fn spill_space(&self) -> MemoryId {
        MemoryId { kind: MemoryKind::PinnedHost, ..self.memory }
    }

    pub(crate) fn move_stats(&self) -> &MoveStats {
        &self.runtime.known_space(self.memory).move_stats
    }

    /// A buffer that is `host` itself, which is `native` if it was allocated in `memory`. On failure
    /// the memory comes back.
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
            // SAFETY: `Imported` keeps the memory until it has freed the slab.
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

    /// The engine's own type behind a span's buffer.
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

    /// Locks a buffer that must not have been deleted.
    #[inline]
    pub(crate) fn lock_live(&self) -> Result<MutexGuard<'_, BufferState<D>>> {
        Some(self.lock()).filter(|state| !state.deleted).ok_or_else(client::deleted)
    }

    /// Deletes this buffer, whose `state` allows a donation, and returns a new one with its memory and
    /// its uses.
    pub(crate) fn donate(&self, state: &mut BufferState<D>) -> Self {
        let hazards = Hazards::default();
        let backing = Backing::Nothing;
        let sharing = Sharing::Private;
        let deleted =
            BufferState { hazards, backing, sharing, deleted: true, host_copy: None, ..*state };
        let state = Mutex::new(Rank::Buffer, mem::replace(state, deleted));
        Self { runtime: self.runtime.clone(), state, ..*self }
    }

    pub(crate) fn free_host_copy(&self) {
        let mut state = self.lock();
        let copy = state.host_copy.take();
        let uses = state.hazards.unfinished();
        drop(state);
        if let Some(copy) = copy {
            copy.block.free(uses);
        }
    }

    /// See Note [Released exports].
    pub(crate) fn after_foreign_work(&self) -> Point {
        self.runtime.after_foreign_work(self.memory.device)
    }
}
