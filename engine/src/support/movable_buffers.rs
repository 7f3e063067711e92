//! x

use std::sync::{Arc, Weak};

use ebbtide_runtime_core::sync::{Mutex, Padded, Rank};

const SHARDS: usize = if cfg!(ebbtide_loom) { 1 } else { 8 };

type Shard<B> = Vec<Weak<B>>;

/// A drop does not come here: a list forgets the buffers that have gone when it is full.
pub(crate) struct MovableBuffers<B>([Padded<Mutex<Shard<B>>>; SHARDS]);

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
        // Allocators give threads large heaps of their own, so this mostly keeps threads apart.
        let shard = (Arc::as_ptr(buffer).addr() >> 26).checked_rem(SHARDS).unwrap_or(0);
        let mut shard = self.0[shard].lock();
        if shard.len() == shard.capacity() {
            prune(&mut shard);
        }
        shard.push(Arc::downgrade(buffer));
    }

    /// Frees what is left of the buffers that have gone.
    pub(crate) fn prune(&self) {
        self.0.iter().for_each(|shard| prune(&mut shard.lock()));
    }

    pub(crate) fn buffers(&self) -> Vec<Arc<B>> {
        let mut buffers = Vec::new();
        self.0.iter().for_each(|it| buffers.extend(it.lock().iter().filter_map(Weak::upgrade)));
        buffers
    }
}
