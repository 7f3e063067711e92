//! Which queue gets which instance of a sequence's graph.
//!
//! Note [Instances]: CUDA runs the launches of one executable graph one after another, even on
//! different streams. If two queues shared a graph, a slow one would delay the other. So a sequence
//! has several copies of its graph, called instances, and a queue never gets an instance that
//! another queue's unfinished work uses.

use ebbtide_runtime_core::sync::Rank;
use ebbtide_runtime_core::sync::parking::Mutex;

/// The most instances that one sequence keeps.
const MAX_KEPT: usize = if cfg!(ebbtide_loom) { 1 } else { 16 };

/// The instances that a sequence keeps between replays, least recently used first. `T` is a
/// parameter so that a loom model can use numbers.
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
    /// Takes out the instance that `queue` used last. If it has none and there is no room for
    /// another, takes one for which `is_idle` holds. With no result, the caller builds a new
    /// instance.
    pub fn take(&self, queue: usize, is_idle: impl Fn(&mut T) -> bool) -> Option<T> {
        let mut kept = self.0.lock();
        let mut found = kept.iter().rposition(|it| it.owner == queue);
        if found.is_none() && kept.len() == MAX_KEPT {
            found = kept.iter_mut().position(|it| is_idle(&mut it.instance));
        }
        found.map(|index| kept.remove(index).instance)
    }

    /// Keeps `instance` for `queue`. If there are then too many, returns the least recently used
    /// one.
    pub fn put(&self, queue: usize, instance: T) -> Option<T> {
        let mut kept = self.0.lock();
        kept.push(Kept { owner: queue, instance });
        (kept.len() > MAX_KEPT).then(|| kept.remove(0).instance)
    }
}
