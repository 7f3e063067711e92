//! A list of the live objects of one kind, for `live_arrays`, `live_executables` and the profiler.
//!
//! Every array is added when it is made and removed when it is dropped, so both have to be cheap.
//! The list is divided into shards, each with its own lock, and a thread always adds to the same
//! shard. Threads therefore seldom contend. The references are weak, so the list keeps nothing
//! alive.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Weak};

use ebbtide_runtime_core::sync::{Mutex, Padded, Rank};

const SHARDS: usize = if cfg!(ebbtide_loom) { 1 } else { 32 };

pub(crate) struct Registry<T>(Vec<Padded<Mutex<Shard<T>>>>);

struct Shard<T> {
    /// A vacant slot holds `Weak::new()`.
    slots: Vec<Weak<T>>,
    /// The indices of the vacant slots, which are used again before `slots` grows.
    vacant: Vec<usize>,
}

/// Where an object is in its registry. The object keeps this, to remove itself on any thread.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    shard: usize,
    index: usize,
}

/// Picks a shard by hashing the thread's id. A thread whose thread-locals are gone uses the first.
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

    /// Makes an object with `make`, and registers it. The object must [`remove`](Self::remove) its
    /// slot when it is dropped.
    ///
    /// `make` runs under the shard's lock, so it must not take another lock or run user code. In
    /// return, whoever takes the lock next finds the object fully built.
    #[inline]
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

    /// The objects that are alive, in no particular order. The shards are visited one at a time, so
    /// an object that is made meanwhile may be missing.
    pub(crate) fn live(&self) -> Vec<Arc<T>> {
        let mut live = Vec::new();
        self.0.iter().for_each(|it| live.extend(it.lock().slots.iter().filter_map(Weak::upgrade)));
        live
    }
}
