//! What a request is ordered after, and the work that still uses free blocks.

use std::sync::Arc;

use ebbtide_runtime_core::{Frontier, Point, Tick, Timeline};

/// The stream that a block is wanted for. A [`Timeline`] is one that follows only its own work.
pub trait StreamOrder {
    /// The stream's timeline.
    fn timeline(&self) -> &Arc<Timeline>;

    /// The points of other timelines that the stream's next work will follow in any case.
    fn ordered_after(&self) -> Frontier {
        Frontier::new()
    }
}

impl StreamOrder for Arc<Timeline> {
    #[inline]
    fn timeline(&self) -> &Arc<Timeline> {
        self
    }
}

/// All the work that a request is ordered after. It may be given memory that only this work still
/// uses.
pub(super) struct Ordered(Frontier);

impl Ordered {
    /// The order of the host, which may use only what has completed.
    pub(super) const HOST: Self = Self(Frontier::new());

    pub(super) fn new(stream: Option<&dyn StreamOrder>) -> Self {
        stream.map_or(Self::HOST, |stream| {
            let mut after = stream.ordered_after();
            after.raise(stream.timeline(), Tick::MAX);
            Self(after)
        })
    }

    pub(super) fn follows(&self, point: &Point) -> bool {
        self.0.covers(point)
    }

    /// Whether the request may have memory that has these uses.
    pub(super) fn follows_all(&self, uses: &Frontier) -> bool {
        uses.iter().all(|point| self.follows(point) || point.is_complete())
    }
}

/// A summary of the free blocks that unfinished work may still use.
#[derive(Default)]
pub(super) struct Pending {
    pub(super) bytes: u64,
    pub(super) blocks: u64,
    /// For each timeline, the first point whose completion brings a block closer to reuse.
    pub(super) earliest: Vec<Point>,
}

impl Pending {
    pub(super) fn add(&mut self, bytes: u64, uses: &[Point]) {
        self.bytes += bytes;
        self.blocks += 1;
        for point in uses {
            match self.earliest.iter_mut().find(|known| known.is_on(point.timeline())) {
                Some(known) if known.tick() > point.tick() => *known = point.clone(),
                Some(_) => {}
                None => self.earliest.push(point.clone()),
            }
        }
    }
}
