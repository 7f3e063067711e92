//! The list of a memory space's buffers that defragmenting and spilling may move.

use std::sync::{Arc, Weak};

use ebbtide_runtime_core::sync::{Mutex, Padded, Rank};

/// The list is split so that threads which allocate at once rarely share a lock.
const SHARDS: usize = if cfg!(ebbtide_loom) { 1 } else { 8 };

type Shard<B> = Vec<Weak<B>>;

/// Weak references to buffers of type `B`.
///
/// Dropping a buffer does not touch the list, which keeps drops cheap. Instead, a shard forgets its
/// dead entries whenever it is full.
pub(crate) struct MovableBuffers<B>([Padded<Mutex<Shard<B>>>; SHARDS]);

/// Removes the dead entries, and leaves room for at least as many new ones as are alive, so that
/// pruning takes constant time for each buffer that is added.
fn prune<B>(shard: &mut Shard<B>) {
    shard.retain(|buffer| buffer.strong_count() > 0);
    let kept = shard.len();
    shard.shrink_to(4 * kept.max(1));
    shard.reserve(kept);
}

impl<B> MovableBuffers<B> {
    pub(crate) fn new() -> Self {
        Self(std::array::from_fn(|_| Padded(Mutex::new(Rank::Leaf, Vec::new()))))
    }

    #[inline]
    pub(crate) fn add(&self, buffer: &Arc<B>) {
        // Allocators give each thread a large heap of its own, so the high bits of the address
        // mostly send different threads to different shards.
        let shard = (Arc::as_ptr(buffer).addr() >> 26).checked_rem(SHARDS).unwrap_or(0);
        let mut shard = self.0[shard].lock();
        if shard.len() == shard.capacity() {
            prune(&mut shard);
        }
        shard.push(Arc::downgrade(buffer));
    }

    /// Removes all dead entries, each of which keeps a buffer's heap allocation from being freed.
    pub(crate) fn prune(&self) {
        self.0.iter().for_each(|shard| prune(&mut shard.lock()));
    }

    /// The buffers that are still alive.
    pub(crate) fn buffers(&self) -> Vec<Arc<B>> {
        let mut buffers = Vec::new();
        self.0.iter().for_each(|it| buffers.extend(it.lock().iter().filter_map(Weak::upgrade)));
        buffers
    }
}
