//! Explaining a request that the pool cannot meet.

use ebbtide_runtime_core::sync::MutexGuard;
use ebbtide_runtime_core::{Bytes, Error, MemoryStats, Point, error};

use super::order::Pending;
use super::state::State;
use super::{Pool, SlabSource};

/// Why an allocation failed, and which points are worth waiting for before trying again.
#[derive(Debug)]
pub struct Shortage {
    /// What to tell the user if nothing helps.
    pub error: Error,
    /// The request, rounded up.
    pub size: u64,
    /// The pool's statistics at the moment of the failure.
    pub stats: MemoryStats,
    /// For each timeline, the first point that frees a block. It is empty unless the request could
    /// fit beside the live blocks.
    pub freeing: Vec<Point>,
    /// The pool leaves this empty. A caller that can move live blocks adds the work that keeps them
    /// from moving, and [`Pool::reclaim`] waits for that too.
    pub busy: Vec<Point>,
    /// The bytes of the free blocks that unfinished work still uses.
    pub(crate) pending_bytes: u64,
    /// Completes when the next block is freed or handed to a collector. It is `None` unless the
    /// request could fit beside the live blocks.
    pub next_free: Option<Point>,
    /// What to tell the user in place of `error`, if a lost device is the real cause.
    pub(crate) loss: Option<Error>,
}

impl Shortage {
    /// What the user is told, now that nothing has helped.
    pub(crate) fn into_error(self) -> Error {
        self.loss.unwrap_or(self.error)
    }
}

impl From<Error> for Box<Shortage> {
    fn from(error: Error) -> Self {
        Self::new(Shortage {
            error,
            size: 0,
            stats: MemoryStats::default(),
            freeing: Vec::new(),
            busy: Vec::new(),
            pending_bytes: 0,
            next_free: None,
            loss: None,
        })
    }
}

impl<S: SlabSource> Pool<S> {
    /// Describes the failure of a request for `size` bytes. `refusal` is the source's error, if it
    /// has refused, and `stream_loss` is the loss of the requesting stream's device, if it is lost.
    pub(super) fn shortage(
        &self,
        size: u64,
        mut state: MutexGuard<'_, State<S::Slab>>,
        pending: Pending,
        refusal: Option<Error>,
        stream_loss: Option<Error>,
    ) -> Box<Shortage> {
        let stats = state.snapshot(&pending);
        let could_fit = size <= stats.bytes_limit - stats.bytes_in_use;
        state.awaited |= could_fit;
        let next_free = self.frees.point(self.frees.completed() + 1);
        drop(state);

        let cached = stats.bytes_reserved - stats.bytes_in_use - stats.bytes_pending;
        let cause = match refusal {
            Some(refusal) => format!("the driver refused ({refusal})"),
            None => format!("the limit is {}", Bytes(stats.bytes_limit)),
        };
        let name = &self.options.name;
        let facts = format!(
            "{} requested, but {cause}; {} is live, {} pending and {} cached, with a largest free \
             block of {}",
            Bytes(size),
            Bytes(stats.bytes_in_use),
            Bytes(stats.bytes_pending),
            Bytes(cached),
            Bytes(stats.largest_free_block_bytes),
        );
        let mut shortage = Box::<Shortage>::from(error!(
            OutOfMemory,
            "out of memory in {name}: {facts}. Drop some arrays, or raise the memory limit"
        ));
        // A lost device is the cause only if the request would fit beside the live blocks, and all
        // the pending ones are held by lost devices.
        let is_hopeless = could_fit && pending.earliest.iter().all(Point::is_quarantined);
        let holder = pending.earliest.first().filter(|_| is_hopeless);
        let holder_loss = holder.and_then(|point| point.timeline().loss(point.tick()));
        shortage.loss = stream_loss.or(holder_loss).map(|loss| {
            error!(
                DeviceLost,
                "cannot allocate in {name}, because a device was lost ({loss}): {facts}. The memory \
                 that a lost device was using comes back only when that device is destroyed"
            )
        });
        shortage.size = size;
        shortage.stats = stats;
        if could_fit {
            shortage.next_free = Some(next_free);
            shortage.freeing = pending.earliest;
            shortage.pending_bytes = pending.bytes;
        }
        shortage
    }
}
