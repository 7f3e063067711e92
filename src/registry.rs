//! The objects of one kind that are alive, in shards so that threads do not contend.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Weak};

use ebbtide_runtime_core::sync::{Mutex, Padded, Rank};

const SHARDS: usize = if cfg!(ebbtide_loom) { 1 } else { 32 };

pub(crate) struct Registry<T>(Vec<Padded<Mutex<Shard<T>>>>);

struct Shard<T> {
    slots: Vec<Weak<T>>,
    vacant: Vec<usize>,
}

/// Where an object is registered.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    shard: usize,
    index: usize,
}

fn this_threads_shard() -> usize {
    std::thread_local!(static SHARD: usize = {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(std::thread::current().id());
        hash as usize
    });
    SHARD.try_with(|hash| hash.checked_rem(SHARDS)).ok().flatten().unwrap_or(0)
}

impl<T> Registry<T> {
    pub(crate) fn new() -> Self {
        let shard = || Shard { slots: Vec::new(), vacant: Vec::new() };
        Self((0..SHARDS).map(|_| Padded(Mutex::new(Rank::Leaf, shard()))).collect())
    }

    /// Makes and registers an object, which must [`remove`](Self::remove) its slot when dropped.
    /// `make` runs under a lock, so that whoever takes that lock next finds the object whole.
    pub(crate) fn create(&self, make: impl FnOnce(Slot) -> T) -> Arc<T> {
        let number = this_threads_shard();
        let mut shard = self.0[number].lock();
        Arc::new_cyclic(|object| {
            let index = shard.vacant.pop().unwrap_or_else(|| {
                shard.slots.push(Weak::new());
                shard.slots.len() - 1
            });
            shard.slots[index] = object.clone();
            make(Slot { shard: number, index })
        })
    }

    pub(crate) fn remove(&self, Slot { shard, index }: Slot) {
        let mut shard = self.0[shard].lock();
        shard.slots[index] = Weak::new();
        shard.vacant.push(index);
    }

    pub(crate) fn live(&self) -> Vec<Arc<T>> {
        let mut live = Vec::new();
        self.0.iter().for_each(|it| live.extend(it.lock().slots.iter().filter_map(Weak::upgrade)));
        live
    }
}
