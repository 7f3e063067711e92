//! Which queue has which instance of a sequence's graph.
//!
//! Note [Instances]: the launches of one executable graph run one after another, even on different
//! streams. So a queue never gets an instance that another's unfinished work uses.

use ebbtide_runtime_core::sync::{Mutex, Rank};

/// The most that one sequence keeps.
const MAX_KEPT: usize = if cfg!(ebbtide_loom) { 1 } else { 16 };

/// Instances `T`, each with the queue that used it last, from the least recent on.
pub struct Instances<T>(Mutex<Vec<Kept<T>>>);

struct Kept<T> {
    /// The number of the queue that used the instance last.
    owner: usize,
    instance: T,
}

impl<T> Default for Instances<T> {
    fn default() -> Self {
        Self(Mutex::new(Rank::Leaf, Vec::new()))
    }
}

impl<T> Instances<T> {
    /// Takes that of `queue`, or else, if there is no room for more, one that is idle.
    pub fn take(&self, queue: usize, is_idle: impl Fn(&mut T) -> bool) -> Option<T> {
        let mut kept = self.0.lock();
        let mut found = kept.iter().rposition(|it| it.owner == queue);
        if found.is_none() && kept.len() == MAX_KEPT {
            found = kept.iter_mut().position(|it| is_idle(&mut it.instance));
        }
        found.map(|index| kept.remove(index).instance)
    }

    /// Keeps `instance` for `queue`, and returns the one that had to make room.
    pub fn put(&self, queue: usize, instance: T) -> Option<T> {
        let mut kept = self.0.lock();
        kept.push(Kept { owner: queue, instance });
        (kept.len() > MAX_KEPT).then(|| kept.remove(0).instance)
    }
}
