//! What an allocation tries before it fails.

use std::sync::Arc;

use ebbtide_runtime_core::{ErrorKind, Frontier, Point, Result, wait_any_or};

use crate::pool::Shortage;
use crate::{Block, Collector, Pool, SlabSource, StreamOrder};

/// How often an allocation tries again because of frees that happened after it was asked for. Other
/// threads may free and take memory for ever, and this bound makes sure that the allocation still
/// reaches its hooks or its error.
const MAX_RETRIES: u32 = 1000;

impl<S: SlabSource> Pool<S> {
    /// Like [`allocate`](Self::allocate), but out of memory is the last resort.
    ///
    /// It takes the garbage from `collector`, releases idle memory, and waits for pending frees,
    /// except those that are held behind the caller or by a lost device, and unless the request
    /// could not fit beside the live blocks anyway. Then it calls each of `hooks` in turn, which may
    /// drop blocks, and does all that again. If the missing memory is held by a lost device, or the
    /// device of `stream` is lost, the error is `DeviceLost`.
    #[inline]
    pub fn allocate_or_reclaim(
        self: &Arc<Self>,
        bytes: u64,
        stream: Option<&dyn StreamOrder>,
        collector: &Collector,
        hooks: &[&dyn Fn()],
    ) -> Result<(Block<S::Slab>, Frontier)> {
        match self.allocate_quickly(bytes, stream) {
            Some(allocation) => Ok(allocation),
            None => self.reclaim(collector, hooks, || self.allocate_slowly(bytes, stream)),
        }
    }

    /// Does what [`allocate_or_reclaim`](Self::allocate_or_reclaim) does, around an `attempt` of
    /// the caller's own, which may make room by moving blocks.
    #[cold]
    #[doc(hidden)]
    pub fn reclaim<R>(
        &self,
        collector: &Collector,
        hooks: &[&dyn Fn()],
        mut attempt: impl FnMut() -> Result<R, Box<Shortage>>,
    ) -> Result<R> {
        let mut hooks = hooks.iter();
        // `earlier` is the work that held free blocks when the request was made, or when the last
        // hook returned. Waiting for that work is always worthwhile, and uses up no retry.
        let mut earlier = None;
        let mut retries = MAX_RETRIES;
        let mut least_live = u64::MAX;
        loop {
            let Shortage {
                error,
                size,
                freeing: mut wait_for,
                busy,
                pending_bytes,
                next_free,
                stats,
                loss,
            } = match attempt() {
                Ok(allocation) => return Ok(allocation),
                Err(shortage) if shortage.error.kind() == ErrorKind::OutOfMemory => *shortage,
                Err(shortage) => return Err(shortage.error),
            };
            // Moving blocks out may take many attempts. One that lowers the live bytes is progress,
            // so the count starts again.
            if !busy.is_empty() && stats.bytes_in_use < least_live {
                least_live = stats.bytes_in_use;
                retries = MAX_RETRIES;
            }
            collector.expedite()?;
            let earlier_work = earlier.get_or_insert_with(|| self.pending());
            wait_for.retain(|point| !point.is_quarantined());
            if !wait_for.iter().any(|point| earlier_work.covers(point)) {
                retries = retries.saturating_sub(1);
            }
            let next_free = next_free.filter(|_| retries > 0);
            // Something has been freed since the attempt, so the next one may succeed.
            if next_free.as_ref().is_some_and(Point::is_complete) {
                continue;
            }
            let promising = |point: &Point| pending_bytes >= size || point.is_complete();
            wait_for.retain(|it| earlier_work.covers(it) || (retries > 0 && promising(it)));
            wait_for.extend(busy.into_iter().filter(|it| retries > 0 && !it.is_quarantined()));
            match wait_any_or(&wait_for, next_free.as_ref(), None) {
                Ok(()) if !wait_for.is_empty() => {}
                Err(error) if error.kind() != ErrorKind::WouldDeadlock => return Err(error),
                _ => {
                    // There is nothing to wait for that could help. The next hook is called, and
                    // after the last one the allocation fails.
                    hooks.next().ok_or(loss.unwrap_or(error))?();
                    earlier = None;
                    retries = MAX_RETRIES;
                }
            }
        }
    }
}
