//! Which queue has which instance of a sequence's graph.
//!
//! Note [Instances]: the launches of one executable graph run one after another, even on different
//! streams. So a queue never gets an instance that another's unfinished work uses.

use ebbtide_runtime_core::sync::{Mutex, Rank};

/// The most that one sequence keeps.
const KEPT: usize = if cfg!(ebbtide_loom) { 1 } else { 16 };

/// Instances `T`, each with the queue that used it last, from the least recent on.
pub struct Instances<T>(Mutex<Vec<(usize, T)>>);

impl<T> Default for Instances<T> {
    fn default() -> Self {
        Self(Mutex::new(Rank::Leaf, Vec::new()))
    }
}

impl<T> Instances<T> {
    /// Takes that of `queue`, or else, if there is no room for more, one that is idle.
    pub fn take(&self, queue: usize, is_idle: impl Fn(&mut T) -> bool) -> Option<T> {
        let mut kept = self.0.lock();
        let mut found = kept.iter().rposition(|(owner, _)| *owner == queue);
        if found.is_none() && kept.len() == KEPT {
            found = kept.iter_mut().position(|(_, instance)| is_idle(instance));
        }
        found.map(|index| kept.remove(index).1)
    }

    /// Keeps `instance` for `queue`, and returns the one that had to make room.
    pub fn put(&self, queue: usize, instance: T) -> Option<T> {
        let mut kept = self.0.lock();
        kept.push((queue, instance));
        (kept.len() > KEPT).then(|| kept.remove(0).1)
    }
}
